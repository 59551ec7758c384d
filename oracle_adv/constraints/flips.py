"""Flips of a two-valued field."""

from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, PyTree

from ..core import trees
from ..core.arguments import check_positive
from .protocol import AbstractConstraint, Scalar, Vector


class Flips(AbstractConstraint):
    """At most `count` entries of a two-valued input change to the other value.

    Every attacked input is two-valued. Gradients rank the flips by their first-order
    gain, and a flip with no gain is never made.

    Args:
        count: One number, or one per sample. Step sizes count flips too.
        low: One of the two values.
        high: The other.
        mask: True for the entries that may flip, shaped like one sample.
    """

    radius: Float[Array, " *batch"]
    low: Float[Array, ""]
    high: Float[Array, ""]
    mask: PyTree
    discrete: ClassVar[bool] = True

    def __init__(
        self, count: ArrayLike, low: float = 0.0, high: float = 1.0, *, mask: PyTree = None
    ):
        check_positive("count", count, or_zero=True)
        if not trees.is_traced(count) and np.any(np.asarray(count) % 1):
            raise ValueError(f"`count` is a whole number of entries, not a share, but is {count}.")
        if not trees.is_traced((low, high)) and not low < high:
            raise ValueError(f"`low` must be less than `high`, but they are {low} and {high}.")
        self.radius, self.mask = trees.parameter(count), trees.parameters(mask)
        self.low, self.high = trees.parameter(low), trees.parameter(high)

    def _levels(self, x: PyTree[Array]) -> tuple[Vector, Vector, Vector]:
        """Each entry, the value that it stands for, and the other value."""
        v = trees.flatten(x)
        low, high = trees.cast((self.low, self.high), v.dtype)
        is_high = v > (low + high) / 2
        return v, jnp.where(is_high, high, low), jnp.where(is_high, low, high)

    def unit(self, x: PyTree[Array]) -> Vector:
        v, _, other = self._levels(x)
        free = trees.broadcast_like(1 if self.mask is None else self.mask, x, "mask")
        return jnp.where(trees.flatten(free) != 0, other - v, 0)

    def norm(self, z: Vector) -> Scalar:
        return jnp.sum(jnp.abs(z))

    def project(self, x: PyTree[Array], z: Vector) -> Vector:
        return _largest(jnp.where((self.unit(x) != 0) & (z > 0.5), z, 0), self.radius)

    def move(self, x: PyTree[Array], z: Vector, g: Vector, size: Scalar, steepest: bool) -> Vector:
        # All flips are equally large, so raw and steepest steps rank them alike.
        count = jnp.minimum(jnp.ceil(size), self.radius - z.sum())
        return z + _largest(jnp.where((self.unit(x) != 0) & (z == 0), g, 0), count)

    def improve(self, x: PyTree[Array], z: Vector, g: Vector, size: Scalar) -> Vector:
        """Gives up the `size` least useful flips, and spends what is free on the most useful."""
        usefulness = jnp.where(z > 0, g - g.min() + jnp.finfo(g.dtype).tiny, 0)
        kept = _largest(usefulness, jnp.floor(self.radius) - jnp.ceil(size))
        return self.move(x, kept, g, size, True)

    def apply(self, x: PyTree[Array], z: Vector) -> PyTree[Array]:
        v, _, other = self._levels(x)
        return trees.unflatten(jnp.where(z > 0.5, other, jnp.where(jnp.isnan(z), z, v)), x)

    def violations(self, x: PyTree[Array]) -> dict[str, Bool[Array, ""]]:
        v, level, other = self._levels(x)
        return {
            "is not binary: `Flips` needs every entry to equal `low` or `high`": jnp.any(
                jnp.abs(v - level) > 1e-6 * jnp.abs(other - level)
            ),
            "cannot change: `mask` frees nothing": jnp.all(self.unit(x) == 0),
        }


def _largest(scores: Vector, count: Scalar) -> Vector:
    """Ones at the `count` largest positive scores, the first among equals."""
    # Positive floats are ordered like their bits, so the cut can be built bit by bit. That takes
    # a few passes over the scores, where a sort would cost more than a Darcy solve.
    integer = jnp.dtype(f"int{8 * scores.dtype.itemsize}")
    bits = jax.lax.bitcast_convert_type(jnp.where(scores > 0, scores, 0), integer)
    count = jnp.floor(count).astype(jnp.int32)

    def refine(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        cut, bit, reached = carry
        left = jnp.sum(bits >= (cut | bit), dtype=jnp.int32)
        cut, reached = trees.where(left >= count, (cut | bit, left), (cut, reached))
        return cut, bit >> 1, reached

    top = jnp.asarray(1 << (8 * integer.itemsize - 2), integer)
    start = (jnp.zeros_like(top), top, jnp.sum(bits > 0, dtype=jnp.int32))
    cut, *_ = jax.lax.while_loop(lambda carry: (carry[1] > 0) & (carry[2] > count), refine, start)
    above, tied = bits > cut, (bits == cut) & (bits > 0)
    room = count - jnp.sum(above, dtype=jnp.int32)
    return (above | (tied & (jnp.cumsum(tied, dtype=jnp.int32) <= room))).astype(scores.dtype)
