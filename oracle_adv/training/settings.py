"""A run's arguments as text, so that a checkpoint never resumes another run.

Checkpoints hold this text. So the way in which a value is described may never change, unless
`first_difference` goes on accepting the old description.
"""

import dataclasses
import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

import equinox as eqx
import jax
import numpy as np

from ..oracles.function import FunctionOracle
from ..storage.tensors import as_numpy

# Text describes an argument, and must match exactly. Numbers are what a function returned on trial
# inputs, and may differ by rounding.
Fingerprint = Mapping[str, str | list[float]]


def describe(name: str, value: Any) -> dict[str, str]:
    """Each part of a value by its path: numbers as text, arrays as digests, the rest by name."""
    return {path: _text(part) for path, part in _parts(name, value)}


def holds_function(value: Any) -> bool:
    """Whether some part of a value is a plain function, of which `describe` sees only the name."""
    parts = (part for _, part in _parts("", value))
    return any(callable(part) and not dataclasses.is_dataclass(part) for part in parts)


def _parts(path: str, value: Any, in_function_oracle: bool = False) -> Iterator[tuple[str, Any]]:
    """A value and all that is inside it, each with a path such as `source.rule.step_size`."""
    # A wrapper such as `jax.jit` is described as what it wraps, except that the plain functions
    # of a FunctionOracle go by their own names.
    is_leaf = jax.tree_util.all_leaves([value])
    if not (in_function_oracle and is_leaf and getattr(value, "__name__", None)):
        value = getattr(value, "__wrapped__", value)

    if value is None:
        yield path, value
    elif dataclasses.is_dataclass(value):
        yield path, value
        inside = in_function_oracle or isinstance(value, FunctionOracle)
        for field in dataclasses.fields(value):
            if field.metadata.get("derived", False):  # It follows from the other fields.
                continue
            part = getattr(value, field.name, None)
            is_static = field.metadata.get("static", False)
            yield from _parts(f"{path}.{field.name}", part, inside and not is_static)
    elif children := _children(value):
        yield path, value
        for key_path, child in children:
            if key_path:
                yield from _parts(path + jax.tree_util.keystr(key_path), child, in_function_oracle)


def _children(value: Any) -> list[tuple[Any, Any]]:
    """One level of a pytree, with each child's key path. A leaf gives itself, with no path."""
    return jax.tree.leaves_with_path(value, is_leaf=lambda node: node is not value)


def _text(part: Any) -> str:
    if part is None or isinstance(part, bool | int | float | str):
        return repr(part).removesuffix(".0")
    if eqx.is_array(part):
        array = as_numpy(part)
        if array.size == 1:
            return repr(array.item())
        return f"{array.shape} array {hashlib.sha256(array.tobytes()).hexdigest()[:16]}"
    if isinstance(part, frozenset):
        return repr(sorted(part))
    if dataclasses.is_dataclass(part):
        return type(part).__name__
    return getattr(part, "__name__", f"{type(part).__name__} of {len(_children(part))}")


def first_difference(saved: Fingerprint, current: Fingerprint) -> str | None:
    """Says which of a checkpoint's settings has changed, or returns `None` if all still hold.

    Settings that only `current` has are passed over, since an older release did not record them.
    """
    for name, old in saved.items():
        new = current.get(name)
        if isinstance(old, str):
            if old != new and not _is_obsolete(name, old):
                return f"`{name}` was {old}, and is now {new}"
        elif not _are_close(old, new):
            return f"the {name} differ"
    return None


def _is_obsolete(name: str, text: str) -> bool:
    """Whether this is an entry of release 0.1.0 that has no counterpart now.

    That release listed the floats that a source's functions closed over. It also wrapped the
    functions of a FunctionOracle, and recorded the wrapper for one inside `equinox.filter_vmap`.
    """
    is_closure = name.startswith("source") and name.endswith(".numbers") and text.startswith("[")
    return is_closure or text == "_Snapshot of 1"


def _are_close(old: list[float], new: str | list[float] | None) -> bool:
    if not isinstance(new, list) or len(new) != len(old):
        return False
    return bool(np.allclose(old, new, rtol=1e-3, atol=0, equal_nan=True))
