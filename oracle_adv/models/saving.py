"""Models as safetensors files, with their architecture as JSON metadata."""

import inspect
import json
import os
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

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
        path: Where to write, by convention `*.safetensors`.
        model: A pytree, such as an Equinox module.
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
    """Reads a file from `save_model`. It runs no code from the file.

    Args:
        path: The file.
        like: A model of the same structure, whose weights are replaced. Needed only for your own
            classes and functions.
    """
    tensors, header = _FILE.read(path)
    if like is None:
        if header["architecture"] is None:
            raise ValueError(
                f"The model in {path} has classes or functions of its own. Build one like it, "
                "and pass that as `load_model(path, like=...)`."
            )
        like = eqx.filter_eval_shape(lambda: _build(header["architecture"]))
    return restore(tensors, like, path, "the model")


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
