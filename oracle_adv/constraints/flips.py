"""Flips of a two-valued field."""

from typing import ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PyTree

from ..core import integers, trees
from ..core.arguments import check_positive
from .projections import Bounds
from .protocol import AbstractConstraint, Scalar, Vector, Violations
from .settings import SettingMap, as_setting, mask_entries
from .wording import amount, limit_clauses, sentence


class _Levels(NamedTuple):
    """For each entry of an input, which of the two values it has, and which a flip gives it."""

    current: Vector
    flipped: Vector


class Flips(AbstractConstraint):
    """Allows at most `count` entries of a two-valued input to change to the other value.

    Use it for a medium of two materials, or for a mask that describes a shape. Every attacked input
    is two-valued, like the clean ones. The gradient gives an estimate of what each flip would add
    to the error. An attack makes the flips with the largest gains, and never one with no gain.

    Example:
        ```python
        flips = oa.Flips(2, low=3.0, high=12.0)
        oracle = oa.FunctionOracle(lambda x: x * jnp.array([1.0, 4.0, 2.0, 3.0]))
        result = oa.attack(lambda x: x, oracle, np.full((1, 4), 3.0), flips, key=jax.random.key(0))
        print(result.inputs.tolist())  # -> [[3.0, 12.0, 3.0, 12.0]]
        ```

    Args:
        count: The most flips: one whole number, or one per sample. It is this constraint's
            radius, and step sizes count flips too.
        low: The smaller of the two values. The default is 0.
        high: The larger of the two values. The default is 1.
        mask: True for the entries that may flip, shaped like one sample, or with a batch axis too,
            or a function of the clean input. By default all may.
    """

    radius: Float[Array, " *batch"]
    low: Float[Array, ""]
    high: Float[Array, ""]
    mask: PyTree
    discrete: ClassVar[bool] = True

    def __init__(
        self, count: ArrayLike, low: ArrayLike = 0.0, high: ArrayLike = 1.0, *, mask: PyTree = None
    ):
        check_positive("count", count, or_zero=True)
        if not trees.is_traced(count) and np.any(np.asarray(count) % 1):
            raise ValueError(f"`count` is a whole number of entries, not a share, but is {count}.")
        if not trees.is_traced((low, high)) and not np.asarray(low) < np.asarray(high):
            raise ValueError(f"`low` must be less than `high`, but they are {low} and {high}.")
        self.radius = trees.parameter(count)
        self.low = trees.parameter(low)
        self.high = trees.parameter(high)
        self.mask = as_setting(mask)

    def map_settings(self, fn: SettingMap, x: PyTree) -> Self:
        return trees.replace(self, mask=fn(self.mask, x, "mask"))

    def unit(self, x: PyTree[Array]) -> Vector:
        mask = mask_entries(self.mask, x)
        change = self._levels(x).flipped - trees.flatten(x)
        return jnp.where(mask != 0, change, 0)

    def norm(self, z: Vector) -> Scalar:
        return jnp.sum(jnp.abs(z))

    def project(self, x: PyTree[Array], z: Vector) -> Vector:
        wanted = (self.unit(x) != 0) & (z > 0.5)
        return _mark_largest(jnp.where(wanted, z, 0), self.radius)

    def move(self, x: PyTree[Array], z: Vector, g: Vector, size: Scalar, steepest: bool) -> Vector:
        # All flips are equally large, so raw and steepest steps rank them alike.
        available = (self.unit(x) != 0) & (z == 0)
        count = jnp.minimum(jnp.ceil(size), self.radius - z.sum())
        return z + _mark_largest(jnp.where(available, g, 0), count)

    def improve(self, x: PyTree[Array], z: Vector, g: Vector, size: Scalar) -> Vector:
        """Undoes the least useful flips until `size` are free, then makes the most useful ones."""
        # Only positive scores can be kept, so the shift makes that of every existing flip positive.
        usefulness = jnp.where(z > 0, g - g.min() + jnp.finfo(g.dtype).tiny, 0)
        kept = _mark_largest(usefulness, jnp.floor(self.radius) - jnp.ceil(size))
        return self.move(x, kept, g, size, True)

    def apply(self, x: PyTree[Array], z: Vector) -> PyTree[Array]:
        # Selecting gives exactly the other value, where adding `unit * z` would round.
        unflipped = jnp.where(jnp.isnan(z), z, trees.flatten(x))
        return trees.unflatten(jnp.where(z > 0.5, self._levels(x).flipped, unflipped), x)

    def bounds(self, x: PyTree[Array]) -> Bounds:
        levels = self._levels(x)
        return Bounds(lower=jnp.minimum(*levels), upper=jnp.maximum(*levels))

    def violations(self, x: PyTree[Array]) -> Violations:
        levels = self._levels(x)
        tolerance = 1e-6 * jnp.abs(levels.flipped - levels.current)
        gaps = integers.fill(jnp.abs(trees.flatten(x) - levels.current), x, 0)
        has_third_value = jnp.any(gaps > tolerance)
        return {
            "is not binary: `Flips` needs every entry to equal `low` or `high`": has_third_value,
            "cannot change: `mask` frees nothing": jnp.all(self.unit(x) == 0),
        }

    def describe(self) -> str:
        return self.describe_for("Each input")

    def describe_for(self, subject: str) -> str:
        start = (
            f"{subject} may flip at most {amount(np.floor(self.radius))} of its entries between "
            f"{amount(self.low)} and {amount(self.high)}"
        )
        return sentence(start, limit_clauses(lower=None, upper=None, mask=self.mask))

    def _levels(self, x: PyTree[Array]) -> _Levels:
        entries = trees.flatten(x)
        low, high = trees.cast((self.low, self.high), entries.dtype)
        is_high = entries > (low + high) / 2
        return _Levels(current=jnp.where(is_high, high, low), flipped=jnp.where(is_high, low, high))


class _Cutoff(NamedTuple):
    """The state of the search for the smallest score that is still chosen."""

    bits: Int[Array, ""]  # Its leading bits, as far as they are known. The others are zero.
    next_bit: Int[Array, ""]  # A mask of the one bit to decide next.
    num_passing: Int[Array, ""]  # How many positive scores are at least `bits`.


def _mark_largest(scores: Vector, count: Scalar) -> Vector:
    """Ones at the `count` largest positive scores, and zeros elsewhere. Of ties, the first win.

    `jax.lax.top_k` needs a static count, and a sort would cost more than a Darcy solve. But
    positive floats are ordered like their bit patterns read as integers. So the cutoff can be
    built from its highest bit down: a bit is set if enough scores still pass with it. That takes
    one cheap pass over the scores for each bit, and stops once exactly `count` pass.
    """
    width = 8 * scores.dtype.itemsize
    integer = jnp.dtype(f"int{width}")
    bits = jax.lax.bitcast_convert_type(jnp.where(scores > 0, scores, 0), integer)
    count = jnp.floor(count).astype(jnp.int32)

    def too_many_pass(cutoff: _Cutoff) -> Bool[Array, ""]:
        return (cutoff.next_bit > 0) & (cutoff.num_passing > count)

    def decide_next_bit(cutoff: _Cutoff) -> _Cutoff:
        raised = cutoff.bits | cutoff.next_bit
        num_passing = jnp.sum(bits >= raised, dtype=jnp.int32)
        enough = num_passing >= count
        return _Cutoff(
            bits=jnp.where(enough, raised, cutoff.bits),
            next_bit=cutoff.next_bit >> 1,
            num_passing=jnp.where(enough, num_passing, cutoff.num_passing),
        )

    start = _Cutoff(
        bits=jnp.zeros((), integer),
        next_bit=jnp.asarray(1 << (width - 2), integer),  # The highest bit but the sign.
        num_passing=jnp.sum(bits > 0, dtype=jnp.int32),
    )
    cutoff = jax.lax.while_loop(too_many_pass, decide_next_bit, start).bits

    above = bits > cutoff
    tied = (bits == cutoff) & (bits > 0)
    room_for_ties = count - jnp.sum(above, dtype=jnp.int32)
    first_ties = tied & (jnp.cumsum(tied, dtype=jnp.int32) <= room_for_ties)
    return (above | first_ties).astype(scores.dtype)
