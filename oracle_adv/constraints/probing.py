"""Where finite differences may go: a little past the radius, but within the bounds and the mask."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PyTree

from ..core import integers, trees
from ..core.norms import nonzero, norm
from .projections import Bounds
from .protocol import Region, Vector

_MAX_PROJECTIONS = 200
_PROJECTION_TOLERANCE = 1e-4


def free_entries(region: Region) -> Bool[Array, " size"]:
    """The entries that neither the mask nor two equal bounds pin."""
    bounds = region.constraint.bounds(region.x)
    return (region.unit != 0) & (bounds.lower < bounds.upper)


def movable_entries(region: Region) -> Bool[Array, " size"]:
    """The free entries that may change by a small step."""
    return free_entries(region) & region.constraint.continuous(region.x)


def first_axes(chosen: Bool[Array, " size"], count: int) -> Bool[Array, "count size"]:
    """The unit vectors of the first `count` chosen entries, and then zeros if there are fewer."""
    rank = jnp.cumsum(chosen, dtype=jnp.int32) - 1
    return chosen[None] & (rank[None] == jnp.arange(count, dtype=jnp.int32)[:, None])


def probe_bounds(region: Region, x: PyTree[Array]) -> Bounds:
    """The smallest and the largest value of each entry, in a probe near the allowed input x."""
    entries = trees.flatten(x)
    bounds = trees.cast(region.constraint.bounds(region.x), entries.dtype)
    movable = movable_entries(region)
    return Bounds(
        lower=jnp.where(movable, jnp.minimum(bounds.lower, entries), entries),
        upper=jnp.where(movable, jnp.maximum(bounds.upper, entries), entries),
    )


def room_around(x: PyTree[Array], bounds: Bounds, unit: Vector) -> Bounds:
    """How far each entry of x is from its bounds, in these units. A unit may be negative."""
    ends = [(bound - trees.flatten(x)) / nonzero(unit) for bound in bounds]
    return Bounds(lower=jnp.minimum(*ends), upper=jnp.maximum(*ends))


def move_within(x: PyTree[Array], change: Vector, bounds: Bounds) -> PyTree[Array]:
    """x + change, which not even rounding takes outside the bounds."""
    entries = trees.flatten(x)
    moved = jnp.clip(entries + change, bounds.lower, bounds.upper)
    return integers.restore(trees.unflatten(jnp.where(change == 0, entries, moved), x), x)


def movable_part(region: Region, z: Vector) -> Vector:
    """The part of a change that lies in the constraint's subspace and on movable entries."""
    movable = movable_entries(region)
    allowed = region.constraint.allowed_part(region.x, jnp.where(movable, z, 0))
    return jnp.where(movable, allowed.astype(z.dtype), 0)


class _Alternation(NamedTuple):
    z: Vector
    settled: Bool[Array, ""]
    rounds: Int[Array, ""]


def fit_between(region: Region, z: Vector, limits: Bounds) -> Vector:
    """A change near z that is within the limits, and in the constraint's subspace if it can be.

    It projects onto the two sets in turn. The limits come last, so they hold in any case.
    """

    def unsettled(state: _Alternation) -> Bool[Array, ""]:
        return ~state.settled & (state.rounds < _MAX_PROJECTIONS)

    def project_on_both(state: _Alternation) -> _Alternation:
        in_subspace = movable_part(region, state.z)
        within = jnp.clip(in_subspace, limits.lower, limits.upper)
        apart = norm(within - in_subspace) > _PROJECTION_TOLERANCE * norm(within)
        still_moves = norm(within - state.z) > _PROJECTION_TOLERANCE**2 * norm(within)
        return _Alternation(within, settled=~(apart & still_moves), rounds=state.rounds + 1)

    start = _Alternation(z, settled=jnp.array(False), rounds=jnp.int32(0))
    return jax.lax.while_loop(unsettled, project_on_both, start).z
