"""Euclidean projection onto an Lp ball cut by bounds, and the ball's steepest directions."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from ..core.norms import dual_exponent, nonzero, norm, normalise

Vector = Float[Array, " size"]


class Bounds(NamedTuple):
    """The smallest and the largest value of each entry of an array."""

    lower: Float[Array, " *shape"]
    upper: Float[Array, " *shape"]


def bounds_on_z(bounds: Bounds, entries: Vector, unit: Vector) -> Bounds:
    """Bounds on an input as bounds on z, given its clean entries. Fixed entries get none."""
    return Bounds(
        lower=jnp.where(unit > 0, (bounds.lower - entries) / nonzero(unit), -math.inf),
        upper=jnp.where(unit > 0, (bounds.upper - entries) / nonzero(unit), math.inf),
    )


def steepest_direction(g: Vector, p: float) -> Vector:
    """The vector of unit p-norm that has the largest inner product with g. It is zero if g is."""
    if p == math.inf:
        return jnp.sign(g)
    if p == 1:
        return jnp.sign(g) * jax.nn.one_hot(jnp.argmax(jnp.abs(g)), g.size, dtype=g.dtype)
    # With the largest entry scaled to 1, the power cannot overflow, however close p is to 1.
    magnitudes = jnp.abs(normalise(g, math.inf))
    return normalise(jnp.sign(g) * magnitudes ** (1 / (p - 1)), p)


def project(z: Vector, radius: Float[Array, ""], p: float, bounds: Bounds | None) -> Vector:
    """The nearest point to z with p-norm at most `radius`, within bounds that contain zero."""
    clipped = z if bounds is None else jnp.clip(z, bounds.lower, bounds.upper)
    if p == math.inf:
        return jnp.clip(clipped, -radius, radius)

    # Projection keeps each entry's sign, so it is enough to project the magnitudes.
    magnitudes = jnp.abs(z) / nonzero(radius)
    if bounds is not None or p != 2:
        caps = jnp.abs(clipped) / nonzero(radius)
        magnitudes = _project_magnitudes(magnitudes, caps, p)
    # For the plain 2-ball this scaling is the whole projection. Otherwise it removes rounding.
    projected = jnp.sign(z) * radius * (magnitudes / jnp.maximum(norm(magnitudes, p), 1))
    return jnp.where(norm(clipped, p) <= radius, clipped, projected)


def _project_magnitudes(magnitudes: Vector, caps: Vector, p: float) -> Vector:
    """Projects a vector with no negative entry onto the unit ball, with no entry above its cap.

    Given a Lagrange multiplier c for the norm, the entries are independent: each is the s that
    solves s + c s^(p - 1) = magnitude, or its cap if that is smaller. The norm falls as c grows,
    so bisection finds the c at which it is 1. The dual norm of the magnitudes is a large enough c,
    but the right one may be many orders smaller, so the bisection is on its logarithm.
    """

    def shrink(log_multiplier: Float[Array, ""]) -> Vector:
        multiplier = jnp.exp(log_multiplier)
        if p == 1:
            return jnp.clip(magnitudes - multiplier, 0, caps)
        if p == 2:
            return jnp.minimum(magnitudes / (1 + multiplier), caps)

        def is_too_small(entries: Vector) -> Bool[Array, " size"]:
            return entries + multiplier * entries ** (p - 1) < magnitudes

        # An entry above 1 is outside the ball anyway, so the search can stop at 2.
        return _bisect(is_too_small, lower=jnp.zeros_like(magnitudes), upper=jnp.minimum(caps, 2))

    def is_outside(log_multiplier: Float[Array, ""]) -> Bool[Array, ""]:
        return norm(shrink(log_multiplier), p) > 1

    large_enough = jnp.log(2 * nonzero(norm(magnitudes, dual_exponent(p))))
    return shrink(_bisect(is_outside, lower=large_enough - 60, upper=large_enough))


def _bisect(
    is_too_small: Callable[[Float[Array, " *shape"]], Bool[Array, " *shape"]],
    lower: Float[Array, " *shape"],
    upper: Float[Array, " *shape"],
) -> Float[Array, " *shape"]:
    """For each entry, the least value that is not too small, or `upper` if all of them are."""

    def halve(_: int, bracket: Bounds) -> Bounds:
        middle = (bracket.lower + bracket.upper) / 2
        go_up = is_too_small(middle)
        return Bounds(
            lower=jnp.where(go_up, middle, bracket.lower),
            upper=jnp.where(go_up, bracket.upper, middle),
        )

    # One halving for each bit of precision, and a few more since a bracket may be wider than 1.
    halvings = jnp.finfo(lower.dtype).nmant + 8
    return jax.lax.fori_loop(0, halvings, halve, Bounds(lower, upper)).upper
