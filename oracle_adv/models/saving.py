"""Models as safetensors files, with their architecture as JSON metadata."""

import inspect
import os
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from ..core.errors import Argument, ArgumentError
from ..core.frameworks import is_torch
from ..core.sharing import find_sharing, with_sharing
from ..external.torch_model import TorchModel
from ..storage.tensors import FileKind, as_numpy, named_leaves, restore
from . import state_dicts
from .adapted import Adapted, Affine
from .deeponet import DeepONet
from .description import describe, first_difference
from .fno import FNO
from .recurrent import Recurrent

_FILE = FileKind("oracle_adv.model", version=1, writer="save_model")

# A file can name only these classes. Each has an attribute for every argument but `key`.
_CLASSES: dict[str, Callable] = {
    cls.__name__: cls for cls in (Adapted, Affine, DeepONet, FNO, Recurrent)
}


def save_model(path: str | os.PathLike, model: PyTree) -> None:
    """Writes a model's weights, normalisers and architecture to one file.

    The file replaces any other at that path in one step. A model that holds your own classes or
    functions is saved without its architecture, and needs `like=` to load. A `TorchModel` is saved
    as its module's state dict, which `safetensors.torch.load_file` also reads.

    Example:
        ```python
        model = oa.Adapted(oa.Affine(scale=2.0), post=oa.Affine(shift=1.0))
        oa.save_model("model.safetensors", model)
        print(oa.load_model("model.safetensors")(jnp.ones(2)))  # -> [3. 3.]
        ```

    Args:
        path: Where to write. By convention its name ends in `.safetensors`.
        model: A pytree of weights, such as an Equinox module; or a `TorchModel`.
    """
    if isinstance(model, str | os.PathLike):
        raise TypeError("`save_model` takes the path first, and then the model.")
    if is_torch(model):
        model = TorchModel(model)
    if isinstance(model, TorchModel):
        state_dicts.save_state_dict(path, model)
        return
    arrays = state_dicts.with_states_as_arrays(model)
    if not named_leaves(arrays):
        raise ValueError(
            "`model` holds no arrays to save. Weights that a function closes over cannot be "
            "reached: keep them in an `equinox.Module`."
        )
    header = {"architecture": _architecture(model), "description": describe(model)}
    _FILE.write(path, arrays, header)


def load_model(path: str | os.PathLike, *, like: PyTree = None, strict: bool = True) -> Any:
    """Reads a model that [`save_model`][oracle_adv.save_model] wrote.

    It also reads a state dict from `torch.save`. It runs no code from the file.

    Args:
        path: The file to read.
        like: A model of the same structure, whose weights are replaced by the file's in a copy. For
            a state dict it is a `TorchModel` or a PyTorch module. By default the model is built
            from the file alone, which works unless it holds your own classes or functions.
        strict: Whether to refuse a `like` with other classes, settings or activation functions
            than the saved model had, as by default. A state dict does not record those.

    Returns:
        The model with the file's weights. If `like` is given, it has that one's type, and `like`
        itself is unchanged.
    """
    if is_torch(like):
        return state_dicts.load_state_dict(path, TorchModel(like)).module
    if isinstance(like, TorchModel):
        return state_dicts.load_state_dict(path, like)
    state_dicts.refuse_state_dict(path)
    tensors, header = _FILE.read(path)
    if like is None:
        if header["architecture"] is None:
            raise ArgumentError(
                f"The model in {path} has classes or functions of its own. Build one with the "
                "same structure, and give it as ",
                Argument("like"),
                ".",
            )
        skeleton = _skeleton(header["architecture"])
        # Every leaf of a built-in model is a JAX array, and this way none takes a compilation.
        return restore(jax.device_put(tensors), skeleton, path, "the model")

    if "description" in header:
        arrays = restore(tensors, state_dicts.with_states_as_arrays(like), path, "the model")
        model = state_dicts.with_states_loaded(arrays, like, path)
    else:  # Release 0.1.0 wrote no description, and no weights of PyTorch networks.
        model = restore(tensors, like, path, "the model")
    difference = first_difference(header.get("description", {}), describe(model))
    if strict and difference is not None:
        raise ArgumentError(
            Argument("like"),
            f" computes something else than the model in {path}: {difference}. Build it as that "
            "one was built. If the change is meant, give `load_model` the argument `strict=False`.",
        )
    return _with_sharing_of(like, model)


def _with_sharing_of(like: PyTree, model: PyTree) -> PyTree:
    """The model with the shared layers of its template, unless the file's copies of them differ."""
    sharing = find_sharing(like)
    if not sharing:
        return model
    shared = with_sharing(model, sharing)
    pairs = zip(named_leaves(model).values(), named_leaves(shared).values(), strict=True)
    return shared if all(np.array_equal(as_numpy(a), as_numpy(b)) for a, b in pairs) else model


def _architecture(model: PyTree) -> Any:
    """A JSON description from which `_build` makes the model's structure, or `None`."""
    try:
        description = _describe(model)
    except _NotBuiltIn:
        return None
    # A model that was edited after it was made is no longer what its arguments say.
    return description if _same_layout(_skeleton(description), model) else None


def _same_layout(first: PyTree, second: PyTree) -> bool:
    same_structure = jax.tree.structure(first) == jax.tree.structure(second)
    return same_structure and all(
        np.shape(a) == np.shape(b)
        for a, b in zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True)
    )


class _NotBuiltIn(Exception):
    """A model holds something that a file cannot name."""


def _describe(value: Any) -> Any:
    """A built-in model, or one of its arguments, as JSON. An array is described by its shape."""
    if isinstance(value, jax.Array):
        return {"shape": list(value.shape)}
    if isinstance(value, np.generic):
        return _describe(value.item())
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, tuple | list) and all(np.isscalar(item) for item in value):
        return [_describe(item) for item in value]
    if type(value) not in _CLASSES.values():
        raise _NotBuiltIn
    names = inspect.signature(type(value).__init__).parameters.keys() - {"self", "key"}
    arguments = {name: _describe(getattr(value, name)) for name in sorted(names)}
    return {"class": type(value).__name__, "arguments": arguments}


def _skeleton(description: Any) -> PyTree:
    """The described model with shapes in place of its weights, so that none are drawn."""
    return eqx.filter_eval_shape(lambda: _build(description))


def _build(description: Any) -> Any:
    """The inverse of `_describe`, apart from the values of the arrays."""
    if not isinstance(description, dict):
        return description
    if "shape" in description:
        return jnp.zeros(description["shape"])
    cls = _CLASSES.get(description["class"])
    if cls is None:
        raise ValueError(f"This release has no model `{description['class']}`. Upgrade oracle-adv.")
    arguments = {name: _build(value) for name, value in description["arguments"].items()}
    if "key" in inspect.signature(cls.__init__).parameters:
        arguments["key"] = jax.random.key(0)
    return cls(**arguments)
