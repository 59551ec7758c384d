"""Settings with a value for each entry of an input, such as masks, scales and bounds.

Each may be given in four ways, which cannot be mistaken for each other:

- A number holds for every entry.
- An array with as many axes as one sample holds for every sample.
- An array with one more axis, as `xs` has, holds a row for each sample.
- A function is called with the clean input, and returns one of the first two.

If an input is a pytree, a setting may be a prefix of that tree with one of these at each leaf.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, PyTree

from ..core import integers, trees

# Is given a setting, the part of one sample that it applies to, and its name. It returns a setting.
SettingMap = Callable[[PyTree, PyTree, str], PyTree]


def as_setting(setting: PyTree) -> PyTree:
    """A user's setting, with its numbers as arrays."""

    def is_leaf(node: Any) -> bool:
        return callable(node) or isinstance(node, list)

    def convert(leaf: Any) -> Any:
        return leaf if callable(leaf) else trees.parameters(leaf)

    return jax.tree.map(convert, setting, is_leaf=is_leaf)


def evaluated(setting: PyTree, x: PyTree[Array]) -> PyTree:
    """The setting, with each function replaced by its value at the clean input x."""
    return jax.tree.map(lambda leaf: leaf(x) if callable(leaf) else leaf, setting, is_leaf=callable)


def for_each_entry(
    setting: PyTree, x: PyTree[Array], *, name: str, default: float
) -> Float[Array, " size"]:
    """A setting, or the default for `None`, as a flat vector with a value for each entry of x.

    Integer and boolean entries never change, so they get the default whatever the setting says.
    """
    value = default if setting is None else evaluated(setting, x)
    return integers.fill(trees.flatten(trees.broadcast_like(value, x, name)), x, default)


def mask_entries(mask: PyTree, x: PyTree[Array]) -> Float[Array, " size"]:
    """A mask as a flat vector, which is zero for integer and boolean entries too."""
    return integers.fill(for_each_entry(mask, x, name="mask", default=1), x, 0)


def has_rows(leaf: Any, part: PyTree) -> bool:
    """Whether one leaf of a setting has a row for each sample, given its part of one sample."""
    extra_axes = {np.ndim(leaf) - array.ndim for array in jax.tree.leaves(part)}
    return not callable(leaf) and extra_axes == {1}


def map_leaves(fn: Callable[[Any, PyTree], Any], setting: PyTree, x: PyTree, name: str) -> PyTree:
    """Calls `fn` with each leaf of a setting and the part of the sample x that it applies to."""
    if setting is None:
        return None
    leaves, structure = jax.tree.flatten(setting, is_leaf=callable)
    try:
        parts = structure.flatten_up_to(x)
    except ValueError as error:
        raise ValueError(
            f"`{name}` has shape {trees.shapes(setting)}, which does not fit one sample of shape "
            f"{trees.shapes(x)}."
        ) from error
    return structure.unflatten(map(fn, leaves, parts, strict=True))


def shared_entries(setting: PyTree, x: PyTree, *, name: str, default: float) -> PyTree[np.ndarray]:
    """A setting's values in the shapes of x, with the default wherever samples may differ."""

    def spread(leaf: Any, part: PyTree) -> PyTree[np.ndarray]:
        value = default if callable(leaf) or has_rows(leaf, part) else leaf
        jax.eval_shape(lambda: trees.broadcast_like(value, part, name))  # It checks the shapes.
        return jax.tree.map(lambda array: np.broadcast_to(value, array.shape), part)

    return map_leaves(spread, default if setting is None else setting, x, name)
