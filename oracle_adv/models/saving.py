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
from ..storage.tensors import FileKind, named_leaves, restore
from .adapted import Adapted, Affine
from .deeponet import DeepONet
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
    functions is saved without its architecture, and needs `like=` to load.

    Args:
        path: Where to write. By convention its name ends in `.safetensors`.
        model: A pytree of weights, such as an Equinox module.
    """
    if isinstance(model, str | os.PathLike):
        raise TypeError("`save_model` takes the path first, and then the model.")
    if not named_leaves(model):
        raise ValueError(
            "`model` holds no arrays to save. Weights that a function closes over cannot be "
            "reached: keep them in an `equinox.Module`."
        )
    _FILE.write(path, model, {"architecture": _architecture(model)})


def load_model(path: str | os.PathLike, *, like: PyTree = None) -> Any:
    """Reads a model that [`save_model`][oracle_adv.save_model] wrote.

    It runs no code from the file.

    Args:
        path: The file to read.
        like: A model of the same structure. The result is a copy of it with the file's weights.
            It is needed only if the model holds your own classes or functions.
    """
    tensors, header = _FILE.read(path)
    if like is None:
        if header["architecture"] is None:
            raise ArgumentError(
                f"The model in {path} has classes or functions of its own. Build one with the "
                "same structure, and give it as ",
                Argument("like"),
                ".",
            )
        like = _skeleton(header["architecture"])
        # Every leaf of a built-in model is a JAX array, and this way none takes a compilation.
        tensors = jax.device_put(tensors)
    return restore(tensors, like, path, "the model")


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
