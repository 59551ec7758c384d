"""Reductions for choosing time steps, which are quick to compile and have no derivative.

On a CPU, XLA compiles `jnp.sum(f(x))` into three kernels: one for f, and two for a tree of partial
sums. A joint reduction of several arrays becomes a single kernel, with f inside it. That kernel
visits the entries one by one, so it is used only for small arrays.

Do not look for NaN with a maximum: on a CPU, that of a large array skips it.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

_MAX_JOINT_SIZE = 1024


def sums[Arrays](arrays: Arrays) -> Arrays:
    """The sum of each leaf of a pytree. The leaves share one shape."""
    return _reduce_together(arrays, jax.lax.add, start=0)


def extremes(array: Float[Array, " *shape"]) -> tuple[Float[Array, ""], Float[Array, ""]]:
    """The lowest and the highest entry."""
    minus_lowest, highest = _reduce_together((-array, array), jax.lax.max, start=-np.inf)
    return -minus_lowest, highest


def largest_magnitude(array: Float[Array, " *shape"]) -> Float[Array, ""]:
    """The largest absolute value."""
    if array.size > _MAX_JOINT_SIZE:
        return jnp.max(jnp.abs(jax.lax.stop_gradient(array)))
    lowest, highest = extremes(array)
    return jnp.maximum(-lowest, highest)


def _reduce_together[Arrays](
    arrays: Arrays, combine: Callable[[Array, Array], Array], start: float
) -> Arrays:
    """Reduces each leaf of a pytree to a scalar, with `combine`, from the value `start`."""

    def combine_leaves(left: Arrays, right: Arrays) -> Arrays:
        return jax.tree.map(combine, left, right)

    def start_of(array: Array) -> np.ndarray:
        return np.asarray(start, array.dtype)

    arrays = jax.lax.stop_gradient(arrays)
    first = jax.tree.leaves(arrays)[0]
    axes = range(first.ndim)
    if first.size > _MAX_JOINT_SIZE:
        return jax.tree.map(lambda a: jax.lax.reduce(a, start_of(a), combine, axes), arrays)
    return jax.lax.reduce(arrays, jax.tree.map(start_of, arrays), combine_leaves, axes)
