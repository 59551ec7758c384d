"""The weights of PyTorch models, in files."""

import contextlib
import json
import os
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors
from jaxtyping import PyTree

from ..core.errors import Argument, ArgumentError
from ..external.torch_calls import to_numpy
from ..external.torch_model import TorchModel, autograd_of, copy_of
from ..external.torch_modes import import_torch
from ..storage.atomic import write_atomically
from ..storage.tensors import FileKind

_FILE = FileKind("oracle_adv.state_dict", version=1, writer="save_model")
_START_OF_ZIP = b"PK\x03\x04"  # `torch.save` writes a zip archive.
_CHECKPOINT_ENTRIES = ("state_dict", "model_state_dict", "model")


def save_state_dict(path: str | os.PathLike, model: TorchModel) -> None:
    """Writes a file that PyTorch can load without this library."""
    from safetensors.torch import save

    # Safetensors refuses tensors that share their memory, as tied weights do.
    tensors = {name: tensor.cpu().contiguous().clone() for name, tensor in _state(model).items()}
    metadata = {"format": "pt", _FILE.key: json.dumps({"format_version": _FILE.version})}
    write_atomically(Path(path), save(tensors, metadata))


def load_state_dict(path: str | os.PathLike, like: TorchModel) -> TorchModel:
    """A copy of the model with the weights of a state dict, which any program may have written."""
    if _is_torch_file(path):
        return _with_state(like, _read_torch_file(path), path)
    try:
        with safetensors.safe_open(path, "pt") as file:
            if _FILE.key in (file.metadata() or {}):
                _FILE.header(path, file.metadata())
            names = file.keys()
            tensors = {name: file.get_tensor(name) for name in names}
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is cut short, or not a safetensors file: {error}") from error
    return _with_state(like, tensors, path)


def _is_torch_file(path: str | os.PathLike) -> bool:
    """Whether a file starts as those of `torch.save` do, whatever its name."""
    with open(path, "rb") as file:
        return file.read(len(_START_OF_ZIP)) == _START_OF_ZIP


def _read_torch_file(path: str | os.PathLike) -> dict[str, Any]:
    """The state dict that `torch.save` wrote, alone or as an entry of a checkpoint."""
    advice = "Save the weights alone, with `torch.save(network.state_dict(), path)`."
    try:
        saved = import_torch().load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError) as error:
        raise ValueError(
            f"{path} is damaged, or holds objects besides tensors, which are never loaded. {advice}"
        ) from error
    if not isinstance(saved, Mapping):
        raise ValueError(f"{path} holds a {type(saved).__name__}, not a state dict. {advice}")
    nested = [saved[key] for key in _CHECKPOINT_ENTRIES if isinstance(saved.get(key), Mapping)]
    return dict(nested[0] if nested else saved)


def refuse_state_dict(path: str | os.PathLike) -> None:
    """Raises if this is one of our state dicts, which only a PyTorch template can load."""
    with (
        contextlib.suppress(safetensors.SafetensorError),  # The reader that follows reports it.
        safetensors.safe_open(path, "numpy") as file,
    ):
        if _FILE.key in (file.metadata() or {}):
            raise ArgumentError(
                f"{path} is the state dict of a PyTorch module. Build that module, and give it as ",
                Argument("like"),
                ".",
            )


def with_states_as_arrays(model: PyTree) -> PyTree:
    """A larger model, with a dictionary of arrays in the place of each PyTorch network."""

    def convert(node: Any) -> Any:
        return to_numpy(_state(node)) if _is_network(node) else node

    return jax.tree.map(convert, model, is_leaf=_is_network)


def with_states_loaded(arrays: PyTree, like: PyTree, path: str | os.PathLike) -> PyTree:
    """The inverse of `with_states_as_arrays`, on copies of the networks of `like`."""

    def convert(node: Any, state: Any) -> Any:
        if not _is_network(node):
            return state
        tensors = {name: import_torch().from_numpy(np.array(a)) for name, a in state.items()}
        return _with_state(node, tensors, path)

    return jax.tree.map(convert, like, arrays, is_leaf=_is_network)


def _is_network(node: Any) -> bool:
    return isinstance(node, TorchModel) and autograd_of(node).call.network is not None


def _network(model: TorchModel) -> Any:
    """The module whose state is meant. A compiled one would add a prefix to every name."""
    network = autograd_of(model).call.network
    if network is None:
        raise ValueError("This `TorchModel` holds a function, whose weights cannot be reached.")
    return dict(network.named_children()).get("_orig_mod", network)


def _state(model: TorchModel) -> dict[str, Any]:
    """The tensors of the state dict. `neuraloperator` also puts its arguments there."""
    state = _network(model).state_dict()
    return {name: value for name, value in state.items() if import_torch().is_tensor(value)}


def _with_state(like: TorchModel, tensors: dict[str, Any], path: str | os.PathLike) -> TorchModel:
    expected = _state(like)
    others = {name: v for name, v in _network(like).state_dict().items() if name not in expected}
    model = copy_of(like)
    try:
        _network(model).load_state_dict(others | tensors)
    except RuntimeError as error:
        cause = " ".join(str(error).split())
        raise ValueError(f"{path} does not fit the model: {cause}") from error
    return model
