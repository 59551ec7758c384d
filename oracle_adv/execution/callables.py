"""Plain callables as keys of JAX's compilation cache."""

import functools
import inspect
from collections.abc import Callable, Iterator
from types import CellType
from typing import Any

import jax
import numpy as np


class _Snapshot:
    """A callable that equals an earlier one only while the numbers that it can reach are the same.

    JAX keys compiled code on a plain callable's identity, and bakes in what it reads. Without
    this, `lambda x: network(x)` would keep its first weights after `network` was trained.
    """

    def __init__(self, fn: Callable):
        self.__wrapped__ = fn
        self.numbers = list(_numbers(fn, set(), depth=8))  # Held, so that their ids stay theirs.
        owner = (id(fn.__self__), fn.__func__) if inspect.ismethod(fn) else id(fn)
        self.key = (owner, *map(_fingerprint, self.numbers))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Snapshot) and self.key == other.key


def snapshot(tree: Any) -> Any:
    """Wraps each leaf of a pytree that is a plain callable."""
    plain = lambda leaf: callable(leaf) and not isinstance(leaf, type | _Snapshot)
    return jax.tree.map(lambda leaf: _Snapshot(leaf) if plain(leaf) else leaf, tree)


def reachable_floats(fn: Callable) -> list[float]:
    """The plain floats that a function closes over or reads as globals."""
    return [number for number in _numbers(fn, set(), depth=2) if isinstance(number, float)]


def _fingerprint(number: Any) -> Any:
    if isinstance(number, jax.Array):
        return id(number)
    return hash(np.asarray(number).tobytes())


def _numbers(value: Any, seen: set[int], depth: int) -> Iterator[Any]:
    """The floats and arrays in a value, its attributes, and what a function closes over."""
    # Flattening a dict sorts its keys, which need not be comparable.
    for leaf in jax.tree.leaves(value, is_leaf=lambda node: isinstance(node, dict)):
        if isinstance(leaf, float | np.floating | np.ndarray | jax.Array):
            yield leaf
        elif (
            depth and id(leaf) not in seen and not (inspect.ismodule(leaf) or inspect.isclass(leaf))
        ):
            seen.add(id(leaf))
            for part in _parts(leaf):
                yield from _numbers(part, seen, depth - 1)


def _parts(value: Any) -> list[Any]:
    if inspect.isfunction(value):
        if (value.__module__ or "").partition(".")[0] in ("jax", "equinox"):
            return []
        names = [value.__globals__.get(name) for name in value.__code__.co_names]
        return [*names, value.__closure__, value.__defaults__]
    if isinstance(value, CellType):
        return [] if value == CellType() else [value.cell_contents]
    if isinstance(value, dict):
        return list(value.values())
    if inspect.ismethod(value):
        return [value.__self__, value.__func__]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    return list(getattr(value, "__dict__", {}).values())
