"""Estimating a gradient from probes that keep to the constraint's bounds, mask and subspace."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from ..constraints import probing
from ..constraints.projections import Bounds
from ..constraints.protocol import Region, Scalar, Vector
from ..core import trees
from ..core.matrices import orthonormal, product, svd
from ..core.norms import nonzero, norm, normalise

Directions = Float[Array, "count size"]

_LEAST_SOLVED = 1 / 3  # If a smaller share of the probes can be solved, there is no estimate.
_NEGLIGIBLE = 0.01  # What is left of a unit vector after a projection, if it is only rounding.


class _Basis(NamedTuple):
    """Unit directions, or zeros where there are too few, and the one that can best be spared."""

    directions: Directions
    spare: Int[Array, ""]


def estimate_gradient(
    region: Region,
    z: Vector,
    rises: Callable[[PyTree[Array]], Float[Array, " count"]],
    *,
    known: Vector,
    hint: Vector,
    step: Scalar,
    count: int,
    key: PRNGKeyArray,
) -> Vector:
    """The gradient's projection onto a few directions, from one probe along each. It may be NaN.

    Where some probes would cross a bound, they all start instead from a centre that lies just
    far enough inside. That centre is then solved in the place of one direction. Clipping the
    probes would not do: it would let the slopes towards the bounds, which are large and of no
    use, leak into the rest of the estimate.

    Args:
        region: The allowed points.
        z: The point.
        rises: How much the objective gains from z to each of a batch of nearby inputs.
        known: The part of the gradient that VJPs gave. The model's part and the solver's nearly
            cancel, so alone it misleads. But it is a good direction to probe.
        hint: Another good direction, such as the last gradient, or zero.
        step: The length of a probe, in the units of the radius.
        count: The number of probes.
        key: Draws the other directions.
    """
    x, unit = region.input(z), region.unit_at(z)
    bounds = probing.probe_bounds(region, x)
    room = probing.room_around(x, bounds, unit)
    basis_key, sign_key = jax.random.split(key)
    basis = _choose_basis(region, [known, z, hint], count, basis_key)
    steps = _orient(step * basis.directions, room, z, sign_key)

    crosses = jnp.any(_beyond(steps, room) != 0)
    is_centre = crosses & (jnp.arange(count, dtype=basis.spare.dtype) == basis.spare)
    steps = jnp.where(is_centre[:, None], 0, steps)
    limits = Bounds(
        lower=room.lower - steps.min(axis=0, initial=0),
        upper=room.upper - steps.max(axis=0, initial=0),
    )
    centre = probing.fit_between(region, jnp.zeros_like(z), limits)
    probes = jax.vmap(lambda change: probing.move_within(x, unit * (centre + change), bounds))(
        steps
    )

    gains = rises(probes)
    taken = jax.vmap(lambda probe: (trees.flatten(probe) - trees.flatten(x)) / nonzero(unit))(
        probes
    )
    return _fit(
        steps=taken - jnp.where(crosses, taken[basis.spare], 0)[None],
        gains=gains - jnp.where(crosses, gains[basis.spare], 0),
    )


def _choose_basis(region: Region, preferred: list[Vector], count: int, key: PRNGKeyArray) -> _Basis:
    """The movable entries, if there are few. Otherwise the preferred and random directions."""
    movable = probing.movable_entries(region)
    axes = probing.first_axes(movable, count).astype(region.radius.dtype)
    movable_parts = jax.vmap(lambda direction: probing.movable_part(region, direction))

    candidates, substitutes = axes, jnp.zeros_like(axes)
    if count < movable.size:
        random = jax.vmap(region.random_direction)(jax.random.split(key, count))
        random = jax.vmap(normalise)(movable_parts(random))
        given = jax.vmap(normalise)(movable_parts(jnp.stack(preferred)[:count]))
        given = jnp.where(jnp.any(given != 0, axis=1, keepdims=True), given, random[: len(given)])
        mixed = orthonormal(random.at[: len(given)].set(given))
        has_few = movable.sum() <= count
        candidates, substitutes = trees.where(has_few, (axes, substitutes), (mixed, random))

    # Once the directions span the whole subspace, further orthogonal ones lie outside it. So a
    # direction that the projection shortens is a combination of the others, and can be spared.
    directions = movable_parts(candidates)
    lengths = jax.vmap(norm)(directions)
    later_first = jnp.linspace(0, -_NEGLIGIBLE, count, dtype=lengths.dtype)
    is_kept = (lengths > _NEGLIGIBLE)[:, None]
    return _Basis(
        directions=jnp.where(is_kept, directions / nonzero(lengths)[:, None], substitutes),
        spare=jnp.argmin(lengths + later_first),
    )


def _orient(steps: Directions, room: Bounds, z: Vector, key: PRNGKeyArray) -> Directions:
    """Turns each step to the side with more room, and shortens it to half of each entry's range.

    With room on both sides it leans back to the clean input, where the solver is known to work.
    Failing that its side is random, so that one which fails is not tried for ever.
    """
    half_range = (room.upper - room.lower)[None] / 2
    steps = jnp.clip(steps, -half_range, half_range)
    outwards = product(steps, z)
    coin = jax.random.bernoulli(key, shape=outwards.shape)
    preference = jnp.where(outwards == 0, coin, outwards > 0)
    ahead, behind = (jnp.abs(_beyond(side, room)).sum(axis=1) for side in (steps, -steps))
    turn = jnp.where(ahead == behind, preference, ahead > behind)
    return jnp.where(turn[:, None], -steps, steps)


def _beyond(steps: Directions, room: Bounds) -> Directions:
    return steps - jnp.clip(steps, room.lower[None], room.upper[None])


def _fit(steps: Directions, gains: Float[Array, " count"]) -> Vector:
    """The shortest gradient that explains the gains. Probes that failed are left out."""
    lengths = jax.vmap(norm)(steps)
    tried = lengths > 0
    solved: Bool[Array, " count"] = tried & jnp.isfinite(gains)
    directions = jnp.where(solved[:, None], steps / nonzero(lengths)[:, None], 0)
    slopes = jnp.where(solved, gains / nonzero(lengths), 0)

    # The directions are orthogonal or redundant, so the normal equations lose no accuracy.
    vectors, values, _ = svd(product(directions, directions.T))
    is_resolved = values > _NEGLIGIBLE
    weights = product(
        vectors, jnp.where(is_resolved, product(slopes, vectors) / nonzero(values), 0)
    )
    enough = solved.sum(dtype=gains.dtype) >= _LEAST_SOLVED * tried.sum(dtype=gains.dtype)
    return trees.nan_unless(enough, product(weights, directions))
