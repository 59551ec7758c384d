"""Euclidean projection onto an Lp ball cut by a box, and the ball's steepest directions."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from ..core.norms import nonzero, norm, normalise

Vector = Float[Array, " size"]


def steepest_direction(g: Vector, p: float) -> Vector:
    """The v of unit p-norm with the largest <g, v>. Zero for g = 0."""
    if p == math.inf:
        return jnp.sign(g)
    if p == 1:
        return jnp.sign(g) * jax.nn.one_hot(jnp.argmax(jnp.abs(g)), g.size, dtype=g.dtype)
    return normalise(jnp.sign(g) * jnp.abs(normalise(g, math.inf)) ** (1 / (p - 1)), p)


def project(z: Vector, radius: Array, p: float, box: tuple[Vector, Vector] | None) -> Vector:
    """The nearest point to z with p-norm at most `radius`, inside a box that contains zero."""
    clipped = z if box is None else jnp.clip(z, *box)
    if p == math.inf:
        return jnp.clip(clipped, -radius, radius)
    v = jnp.abs(z) / nonzero(radius)
    cap = jnp.abs(clipped) / nonzero(radius)
    size = v if box is None and p == 2 else _project_sizes(v, cap, p)
    # This is the whole projection for p = 2. For the others it takes off their rounding.
    projected = jnp.sign(z) * radius * (size / jnp.maximum(norm(size, p), 1))
    return jnp.where(norm(clipped, p) <= radius, clipped, projected)


def _bisect(too_low: Callable[[Array], Bool[Array, "..."]], low: Array, high: Array) -> Array:
    def halve(_: int, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (ends[0] + ends[1]) / 2
        up = too_low(middle)
        return jnp.where(up, middle, ends[0]), jnp.where(up, ends[1], middle)

    return jax.lax.fori_loop(0, jnp.finfo(low.dtype).nmant + 8, halve, (low, high))[1]


def _project_sizes(v: Vector, cap: Vector, p: float) -> Vector:
    """Projects v >= 0 onto the unit ball with entries at most `cap`.

    For a multiplier c, each entry is min(cap, s) with s + c s^(p - 1) = v. The norm falls as c
    grows, and the dual norm of v is a c that is large enough.
    """

    def sizes(log_c: Array) -> Vector:
        c = jnp.exp(log_c)
        if p == 1:
            return jnp.clip(v - c, 0, cap)
        if p == 2:
            return jnp.minimum(v / (1 + c), cap)
        too_low = lambda s: s + c * s ** (p - 1) < v
        return _bisect(too_low, jnp.zeros_like(v), jnp.minimum(cap, 2))

    top = jnp.log(2 * nonzero(norm(v, math.inf if p == 1 else p / (p - 1))))
    return sizes(_bisect(lambda log_c: norm(sizes(log_c), p) > 1, top - 60, top))
