"""Integer and boolean arrays in an input, such as a mesh's connectivity or a solver's mode.

They reach the model and the solver as they were given. In a flat vector they are pinned entries,
and in a direction or a gradient they are floating-point zeros.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

_LARGEST_IN_FLOAT64 = 2**53  # Checks hold whole inputs in float64, which is exact up to here.


def is_integer(leaf: Any) -> bool:
    """Whether an array holds integers or booleans."""
    return jnp.issubdtype(leaf.dtype, jnp.integer) or leaf.dtype == bool


def has_any(tree: PyTree) -> bool:
    """Whether any array of the tree holds integers or booleans."""
    return any(map(is_integer, jax.tree.leaves(tree)))


def other_leaves(tree: PyTree) -> list:
    """The arrays that hold neither integers nor booleans."""
    return [leaf for leaf in jax.tree.leaves(tree) if not is_integer(leaf)]


def dtype_of_others(tree: PyTree) -> np.dtype:
    """The widest dtype of the other arrays, or of all if there is no other."""
    leaves = other_leaves(tree) or jax.tree.leaves(tree)
    return np.result_type(*(leaf.dtype for leaf in leaves))


def as_floats[T](tree: T) -> T:
    """The tree with its integers in the dtype of its other arrays. Large ones may be rounded."""
    if not has_any(tree):
        return tree
    dtype = dtype_of_others(tree)
    return jax.tree.map(lambda leaf: leaf.astype(dtype) if is_integer(leaf) else leaf, tree)


def floats_like[T](tree: T) -> T:
    """A tree with the shapes and dtypes of `as_floats(tree)`. It may be given mere shapes too."""
    if not has_any(tree):
        return tree
    dtype = dtype_of_others(tree)
    return jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(leaf.shape, dtype) if is_integer(leaf) else leaf, tree
    )


def restore[T](moved: T, x: T) -> T:
    """A changed input, with the integers of the input x that it came from."""
    return jax.tree.map(lambda new, old: old if is_integer(old) else new, moved, x)


def zero_in[T](gradient: T, x: T) -> T:
    """A gradient with zeros for the integers of the input x, whatever it held there."""
    return jax.tree.map(lambda g, leaf: jnp.zeros_like(g) if is_integer(leaf) else g, gradient, x)


def fill(vector: Float[Array, " size"], x: PyTree, value: float) -> Float[Array, " size"]:
    """A vector that has an entry for each of x, with this value for those that are integers."""
    return jnp.where(entries(x), value, vector) if has_any(x) else vector


def entries(x: PyTree) -> np.ndarray:
    """Which entries of the flattened input are integers."""
    return np.concatenate([np.full(leaf.size, is_integer(leaf)) for leaf in jax.tree.leaves(x)])


def check_range(tree: PyTree, name: str) -> None:
    """Raises if a NumPy integer is too large for JAX, which would wrap it round in silence."""
    for path, leaf in jax.tree.leaves_with_path(tree):
        if not isinstance(leaf, np.ndarray | np.integer) or leaf.dtype.kind not in "iu":
            continue
        limits = np.iinfo(jax.dtypes.canonicalize_dtype(leaf.dtype.newbyteorder("=")))
        lowest = max(limits.min, -_LARGEST_IN_FLOAT64)
        highest = min(limits.max, _LARGEST_IN_FLOAT64)
        if int(leaf.min(initial=0)) < lowest or int(leaf.max(initial=0)) > highest:
            raise ValueError(
                f"`{name}{jax.tree_util.keystr(path)}` holds an integer outside the range from "
                f"{lowest} to {highest}, which would not reach the solver unchanged. Pass an "
                "index into a table of such values instead."
            )


def vjp(fn: Callable, *primals: PyTree, has_aux: bool = False) -> tuple:
    """`jax.vjp`, where the cotangent of an integer is a floating-point zero and not a `float0`."""
    if not has_any(primals):
        return jax.vjp(fn, *primals, has_aux=has_aux)
    on_floats = _on_floats(fn, primals, has_aux)
    _, pullback, result = jax.vjp(on_floats, *as_floats(primals), has_aux=True)
    return (result[0], pullback, result[1]) if has_aux else (result, pullback)


def jvp(fn: Callable, primals: tuple, tangents: tuple, has_aux: bool = False) -> tuple:
    """`jax.jvp`, where the tangent of an integer may be anything, and is ignored."""
    if not has_any(primals):
        return jax.jvp(fn, primals, tangents, has_aux=has_aux)
    floats = as_floats(primals)
    tangents = jax.tree.map(lambda tangent, leaf: tangent.astype(leaf.dtype), tangents, floats)
    _, tangent, result = jax.jvp(_on_floats(fn, primals, has_aux), floats, tangents, has_aux=True)
    return (result[0], tangent, result[1]) if has_aux else (result, tangent)


def _on_floats(fn: Callable, primals: tuple, has_aux: bool) -> Callable:
    """`fn` from floats to floats. What it really returned comes second."""

    def on_floats(*floats: PyTree) -> tuple[PyTree, Any]:
        result = fn(*restore(floats, primals))
        return as_floats(result[0] if has_aux else result), result

    return on_floats
