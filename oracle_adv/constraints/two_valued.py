"""Learning which flips are plausible from a batch of two-valued arrays."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from ..core import trees
from .flips import Flips

_SHARE = 0.1  # Of the entries in which two samples differ on average, this many may flip.
# Along an axis of a grid, neighbours differ at most this often, compared with two samples.
_SMOOTH = 0.5


class TwoValued(eqx.Module):
    """What a batch shows about an array whose entries all have one of two values.

    Attributes:
        low: The smaller value.
        high: The larger value.
        count: The flips that a radius of 1 allows.
        varies: The entries that have each value in some sample.
        grid_axes: The axes along which the values form patches.
    """

    low: Float[Array, ""] = eqx.field(converter=trees.parameter)
    high: Float[Array, ""] = eqx.field(converter=trees.parameter)
    count: Float[Array, ""] = eqx.field(converter=trees.parameter)
    varies: Bool[np.ndarray, " *shape"]
    grid_axes: tuple[int, ...] = eqx.field(static=True)

    def flips(self, x: Float[Array, " *shape"], free: Bool[Array, " *shape"]) -> Flips:
        """The flips around one clean array. In a field of patches, they move the patches' edges."""
        free = free & self.varies
        on_edge = jnp.zeros(x.shape, bool)
        for axis in self.grid_axes:
            on_edge |= _differs_from_neighbour(x, axis)
        has_edges = jnp.any(on_edge & free)
        return Flips(self.count, self.low, self.high, mask=free & (on_edge | ~has_edges))


def _differs_from_neighbour(x: Float[Array, " *shape"], axis: int) -> Bool[Array, " *shape"]:
    positions = np.arange(x.shape[axis])
    before = jnp.take(x, np.maximum(positions - 1, 0), axis=axis)
    after = jnp.take(x, np.minimum(positions + 1, positions[-1]), axis=axis)
    return (x != before) | (x != after)


def as_two_valued(batch: Float[np.ndarray, "batch *shape"]) -> TwoValued | None:
    """What a batch of one array shows, or `None` unless it has two values and varies."""
    low, high = batch.min(), batch.max()
    is_high = batch == high
    if not np.all(is_high | (batch == low)):
        return None
    share_high = is_high.mean(axis=0)
    disagreement = 2 * share_high * (1 - share_high)  # The chance that two samples differ.
    if not disagreement.any():
        return None
    grid_axes = tuple(
        axis
        for axis, length in enumerate(batch.shape[1:])
        if length > 1 and np.diff(is_high, axis=axis + 1).mean() < _SMOOTH * disagreement.mean()
    )
    return TwoValued(
        low=low,
        high=high,
        count=max(1, round(_SHARE * disagreement.sum())),
        varies=np.asarray(disagreement > 0),
        grid_axes=grid_axes,
    )
