"""Models as safetensors files, with their architecture as JSON metadata."""

import inspect
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy
from jaxtyping import PyTree

from ..files import write_atomically
from .adapted import Adapted, Affine
from .deeponet import DeepONet
from .fno import FNO
from .recurrent import Recurrent

FORMAT_VERSION = 1
_METADATA_KEY = "oracle_adv.model"

# A file can name only these classes. Each has an attribute for every argument but `key`.
_CLASSES: dict[str, Callable] = {
    cls.__name__: cls for cls in (Adapted, Affine, DeepONet, FNO, Recurrent)
}


def save_model(path: str | os.PathLike, model: PyTree) -> None:
    """Writes a model's weights, normalisers and architecture to one file.

    The file replaces any other at that path in one step. A model that holds your own classes or
    functions is saved without its architecture, and needs `like=` to load.

    Args:
        path: Where to write, by convention `*.safetensors`.
        model: A pytree, such as an Equinox module.
    """
    if isinstance(model, str | os.PathLike):
        raise TypeError("`save_model` takes the path first, and then the model.")
    leaves = _named_leaves(model)
    if not leaves:
        raise ValueError(
            "`model` holds no arrays to save. Weights that a function closes over cannot be "
            "reached: keep them in an `equinox.Module`."
        )
    tensors = {name: _encode(leaf) for name, leaf in leaves.items()}
    header = {"format_version": FORMAT_VERSION, "architecture": _architecture(model)}
    content = safetensors.numpy.save(tensors, {_METADATA_KEY: json.dumps(header)})
    write_atomically(Path(path), content)


def load_model(path: str | os.PathLike, *, like: PyTree = None) -> Any:
    """Reads a file from `save_model`. It runs no code from the file.

    Args:
        path: The file.
        like: A model of the same structure, whose weights are replaced. Needed only for your own
            classes and functions.
    """
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = (file.metadata() or {}).get(_METADATA_KEY)
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is cut short, or not a safetensors file: {error}") from error
    if metadata is None:
        raise ValueError(f"{path} is a safetensors file, but `save_model` did not write it.")
    header = json.loads(metadata)
    if header["format_version"] > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {header['format_version']}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade oracle-adv."
        )
    if like is None:
        if header["architecture"] is None:
            raise ValueError(
                f"The model in {path} has classes or functions of its own. Build one like it, "
                "and pass that as `load_model(path, like=...)`."
            )
        like = eqx.filter_eval_shape(lambda: _build(header["architecture"]))

    leaves = _named_leaves(like)
    if odd := sorted(leaves.keys() ^ tensors.keys()):
        owner = "the model" if odd[0] in leaves else "the file"
        raise ValueError(f"{path} does not fit the model: only {owner} has `{odd[0]}`.")

    def restore(key_path: Any, leaf: Any) -> Any:
        name = _name(key_path)
        return _decode(tensors[name], leaf, f"`{name}` in {path}") if name in leaves else leaf

    return jax.tree.map_with_path(restore, like)


def _name(key_path: Any) -> str:
    return jax.tree_util.keystr(key_path).removeprefix(".")


def _named_leaves(model: PyTree) -> dict[str, Any]:
    return {
        _name(key_path): leaf
        for key_path, leaf in jax.tree.leaves_with_path(model)
        if eqx.is_array_like(leaf) or isinstance(leaf, jax.ShapeDtypeStruct)
    }


def _has_dtype(leaf: Any, kind: Any) -> bool:
    return jnp.issubdtype(getattr(leaf, "dtype", type(leaf)), kind)


def _encode(leaf: Any) -> np.ndarray:
    array = np.asarray(jax.random.key_data(leaf) if _has_dtype(leaf, jax.dtypes.prng_key) else leaf)
    parts = np.stack([np.real(array), np.imag(array)]) if np.iscomplexobj(array) else array
    return np.asarray(parts, order="C")


def _decode(array: np.ndarray, like: Any, what: str) -> Any:
    value: Any = array
    if _has_dtype(like, jax.dtypes.prng_key):
        value = jax.random.wrap_key_data(value, impl=jax.random.key_impl(like))
    elif _has_dtype(like, jnp.complexfloating) and array.shape[:1] == (2,):
        value = array[0] + 1j * array[1]
    if value.shape != np.shape(like):
        raise ValueError(f"{what} has shape {value.shape}, but the model needs {np.shape(like)}.")
    if isinstance(like, bool | int | float | complex):
        return value.item()
    return value if isinstance(like, np.ndarray) else jnp.asarray(value)


def _architecture(model: PyTree) -> Any:
    """How to build the model's structure again, or `None` if its arguments do not tell."""
    try:
        description = json.loads(json.dumps(_describe(model), default=np.generic.item))
    except TypeError:
        return None
    rebuilt = eqx.filter_eval_shape(lambda: _build(description))
    outline = lambda tree: (jax.tree.structure(tree), [np.shape(a) for a in jax.tree.leaves(tree)])
    return description if outline(rebuilt) == outline(model) else None


def _describe(value: Any) -> Any:
    if isinstance(value, jax.Array):
        return {"shape": value.shape}
    if type(value) not in _CLASSES.values():
        return value
    names = inspect.signature(type(value).__init__).parameters.keys() - {"self", "key"}
    arguments = {name: _describe(getattr(value, name)) for name in sorted(names)}
    return {"class": type(value).__name__, "arguments": arguments}


def _build(description: Any) -> Any:
    if not isinstance(description, dict):
        return description
    if "shape" in description:
        return jnp.zeros(description["shape"])
    if (cls := _CLASSES.get(description["class"])) is None:
        raise ValueError(f"This release has no model `{description['class']}`. Upgrade oracle-adv.")
    arguments = {name: _build(value) for name, value in description["arguments"].items()}
    if "key" in inspect.signature(cls.__init__).parameters:
        arguments["key"] = jax.random.key(0)
    return cls(**arguments)
