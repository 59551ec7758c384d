"""What a model is besides its weights, so that a file can tell whether a template is the same."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PyTree

from ..core.frameworks import flax_attributes, inference
from ..external.torch_model import TorchModel

# Text for a class or a setting, and for a function its values at `_TRIAL_INPUT` or else its name.
Description = dict[str, str | list[float]]

_TRIAL_INPUT = np.float32([-7.0, -2.0, -0.5, 0.25, 1.0, 2.5, 8.0])


def describe(model: PyTree) -> Description:
    """The model's classes, settings and activation functions, by their paths."""
    return dict(_entries("model", inference(model)))


def first_difference(saved: Description, current: Description) -> str | None:
    """Says how two models differ. What only one of them has may be due to a library's upgrade."""
    for path, old in saved.items():
        new = current.get(path, old)
        if isinstance(old, str) and isinstance(new, str):
            if old != new:
                return f"`{path}` was {old}, and is {new}"
        elif isinstance(old, str) or isinstance(new, str) or not _are_close(old, new):
            return f"`{path}` is another function"
    return None


def _are_close(old: list[float], new: list[float]) -> bool:
    return len(old) == len(new) and np.allclose(old, new, rtol=1e-4, atol=1e-6)


def _entries(path: str, node: Any) -> Iterator[tuple[str, str | list[float]]]:
    if isinstance(node, TorchModel):
        return
    attributes = flax_attributes(node)
    if isinstance(node, eqx.Module):  # Its static fields are not among its leaves.
        attributes = {f.name: getattr(node, f.name, None) for f in dataclasses.fields(node)}

    if attributes is not None:
        yield path, type(node).__name__
        for name, value in attributes.items():
            yield from _entries(f"{path}.{name}", value)
    elif isinstance(node, tuple | list | dict):
        for key, value in node.items() if isinstance(node, dict) else enumerate(node):
            yield from _entries(f"{path}[{key!r}]", value)
    elif node is None or isinstance(node, str):
        yield path, repr(node)
    elif isinstance(node, int | float):
        yield path, f"{node:.7g}" if isinstance(node, float) else str(node)
    elif callable(node):
        yield path, _behaviour(node)


def _behaviour(function: Callable) -> str | list[float]:
    """A function's name says little about a lambda, so an activation is known by its values."""
    try:
        # Tracing comes first, so that nothing but JAX code is given the made-up input.
        if jax.eval_shape(function, _TRIAL_INPUT).size <= 4 * _TRIAL_INPUT.size:
            values = np.asarray(function(jax.device_put(_TRIAL_INPUT)), np.float32)
            return np.nan_to_num(values).ravel().tolist()
    except Exception:  # It takes other arguments.
        pass
    return getattr(function, "__name__", type(function).__name__)
