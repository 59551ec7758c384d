"""Projection onto a flat ellipsoid that is cut by bounds on each entry.

Clipping to the bounds would leave the ellipsoid's subspace, and so break what that conserves.
Here the point stays in the subspace throughout, and an iteration moves it inside the bounds.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from ..core.norms import nonzero, norm
from .projections import Bounds, Vector

Coefficients = Float[Array, " rank"]

_MOST_ITERATIONS = 400
_RELAXATION = 1.7
_PENALTY = 10.0
# The iteration aims this far inside the bounds, as a share of an entry's reach. The margin grows
# with each iteration, so it soon covers whatever error is left, and easy cases lose least to it.
_FIRST_MARGIN = 1e-4
_MARGIN_GROWTH = 1.03
_LARGEST_MARGIN = 0.02


class Frame(NamedTuple):
    """The ellipsoid of the points `synthesise(lengths * w)`, for all w of 2-norm at most 1.

    Attributes:
        analyse: The coefficients of a vector along the ellipsoid's axes, which are orthonormal.
        synthesise: The transpose of that map.
        lengths: The length of each semi-axis, or one length for all.
        reach: About how far each entry can move within the ellipsoid.
    """

    analyse: Callable[[Vector], Coefficients]
    synthesise: Callable[[Coefficients], Vector]
    lengths: Float[Array, " #rank"]
    reach: Float[Array, " #size"]

    def point(self, w: Coefficients) -> Vector:
        """The vector that the round coordinates w stand for."""
        return self.synthesise(self.lengths * w)


def nearest_allowed(
    frame: Frame,
    target: Coefficients,
    radius: Float[Array, ""],
    bounds: Bounds | None,
    start: Vector,
) -> Vector:
    """The allowed point that is nearest to a target, in the ellipsoid's own metric.

    It is exact unless a bound is in the way. It is then close to the nearest point, and it is
    allowed in any case.

    Args:
        frame: The ellipsoid of radius 1.
        target: The target, in the round coordinates of `Frame.point`.
        radius: The factor by which that ellipsoid is scaled.
        bounds: Bounds that contain zero, or `None`.
        start: An allowed point, towards which to retreat if the iteration finds no other.
    """
    target = target / nonzero(radius)
    point = frame.point(_into_unit_ball(target))
    if bounds is None:
        return radius * point
    # Rounding must not count as a violation. `apply` clips off what this lets through.
    slack = 16 * jnp.finfo(point.dtype).eps * frame.reach
    scaled = Bounds(lower=bounds.lower / nonzero(radius), upper=bounds.upper / nonzero(radius))
    loose = Bounds(lower=scaled.lower - slack, upper=scaled.upper + slack)
    point = _iterate(frame, target, point, scaled, done=_is_inside(point, loose))
    return radius * _retreat(point, start / nonzero(radius), loose)


class _Iterate(NamedTuple):
    """The state of the alternating direction method of multipliers.

    It keeps two copies of the solution, one in the ball and one within the bounds, and a scaled
    multiplier for each. `point` is their compromise, which is in the ellipsoid.
    """

    in_ball: Coefficients
    ball_multiplier: Coefficients
    in_bounds: Vector
    bounds_multiplier: Vector
    point: Vector
    iterations: Int[Array, ""]
    done: Bool[Array, ""]


def _iterate(
    frame: Frame, target: Coefficients, first: Vector, bounds: Bounds, done: Bool[Array, ""]
) -> Vector:
    """Minimises the distance to the target over the unit ball and the bounds, by ADMM."""
    lengths = frame.lengths
    # A far target bends the objective that much more on the sphere, so the penalties follow it.
    ball_penalty = jnp.maximum(norm(target), 1)
    ratio = _PENALTY / jnp.max(lengths) ** 2
    room = (bounds.upper - bounds.lower) / 4

    def step(state: _Iterate) -> _Iterate:
        pull = lengths * frame.analyse(state.in_bounds - state.bounds_multiplier)
        w = (state.in_ball - state.ball_multiplier + ratio * pull) / (1 + ratio * lengths**2)
        point = frame.point(w)

        share = _FIRST_MARGIN * _MARGIN_GROWTH ** state.iterations.astype(point.dtype)
        share = jnp.minimum(share, _LARGEST_MARGIN)
        margin = jnp.minimum(share * frame.reach, room)
        for_ball = _relaxed(w, state.in_ball) + state.ball_multiplier
        for_bounds = _relaxed(point, state.in_bounds) + state.bounds_multiplier
        in_ball = _into_unit_ball((target + ball_penalty * for_ball) / (1 + ball_penalty))
        in_bounds = jnp.clip(for_bounds, bounds.lower + margin, bounds.upper - margin)

        has_settled = norm(in_ball - state.in_ball) < 10 * share
        return _Iterate(
            in_ball=in_ball,
            ball_multiplier=for_ball - in_ball,
            in_bounds=in_bounds,
            bounds_multiplier=for_bounds - in_bounds,
            point=point / jnp.maximum(norm(w), 1),
            iterations=state.iterations + 1,
            done=has_settled & _is_inside(point, bounds),
        )

    start = _Iterate(
        in_ball=_into_unit_ball(target),
        ball_multiplier=jnp.zeros_like(target),
        in_bounds=jnp.clip(first, bounds.lower, bounds.upper),
        bounds_multiplier=jnp.zeros_like(first),
        point=first,
        iterations=jnp.int32(0),
        done=done,
    )

    def goes_on(state: _Iterate) -> Bool[Array, ""]:
        return ~state.done & (state.iterations < _MOST_ITERATIONS)

    return jax.lax.while_loop(goes_on, step, start).point


def _relaxed(new: Array, old: Array) -> Array:
    return old + _RELAXATION * (new - old)


def _into_unit_ball(w: Coefficients) -> Coefficients:
    return w / jnp.maximum(norm(w), 1)


def _is_inside(point: Vector, bounds: Bounds) -> Bool[Array, ""]:
    """Whether no entry is outside. NaN is not, so a failed sample keeps no other waiting."""
    return ~jnp.any((point < bounds.lower) | (point > bounds.upper))


def _retreat(point: Vector, start: Vector, bounds: Bounds) -> Vector:
    """The last point within the bounds on the line from `start` to `point`."""
    clipped = jnp.clip(point, bounds.lower, bounds.upper)
    shares = jnp.where(clipped == point, 1, (clipped - start) / nonzero(point - start))
    share = jnp.maximum(jnp.min(shares), 0)
    return jnp.where(share < 1, start + share * (point - start), point)
