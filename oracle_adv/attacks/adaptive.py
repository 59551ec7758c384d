"""The default step rule."""

from typing import ClassVar

import equinox as eqx
import equinox.internal as eqxi
import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from ..constraints.protocol import Region, Scalar, Vector
from ..core import trees
from ..core.norms import normalise
from .rules import AbstractRule, Probe

_FIRST_CLIMB = 12  # The fewest gradients for the climb from the start.
_LATER_CLIMB = 3  # And for each restart.
_HORIZON = 8  # A climb goes on while this many more steps at its pace would beat the best
_MARGIN = 1.02  # by this factor.


class _Climb(eqx.Module):
    """One ascent from one starting point."""

    top: Probe
    size: Scalar  # Of its next step.
    pace: Scalar  # A running mean of its gain a step.
    trend: Vector  # A running mean of its unit gradients.
    age: Scalar


class _State(eqx.Module):
    current: _Climb
    best: _Climb
    restarts: Scalar
    steps_left: Scalar
    reserve: Scalar  # Steps kept for refining the best climb.


class Adaptive(AbstractRule):
    """The default rule, with nothing to tune. The attack returns the best point that it saw.

    Each sample's step grows by half after a gain. After a loss the search returns to its best
    point and the step shrinks to a third. A climb that no longer promises to beat the best gives
    way to a restart: first from the opposite of the best perturbation, then from smooth random
    ones. The last steps refine the best climb.

    On a discrete constraint one gradient predicts a whole flip poorly. There it ranks moves by a
    jittered running mean of gradients, and lets the true objective pick among them.
    """

    returns_best: ClassVar[bool] = True

    def init(self, region: Region, steps: int) -> _State:
        number = lambda value: jnp.full_like(region.radius, value)
        reserve = max(8, steps * (0.5 if region.constraint.discrete else 0.2))
        return _State(_fresh(region), _fresh(region), number(0), number(steps), number(reserve))

    def step(
        self, region: Region, probe: Probe, state: _State, key: PRNGKeyArray
    ) -> tuple[Vector, _State]:
        climb = _advance(region, state.current, probe)
        # A step that lands where it began has reached a corner from which no gradient leads on.
        cornered = (climb.age > 1) & jnp.all(probe.z == state.current.top.z)
        leading = climb.top.value >= state.best.top.value
        best, left = trees.where(leading, climb, state.best), state.steps_left - 1

        grown = climb.age > jnp.where(state.restarts == 0, _FIRST_CLIMB, _LATER_CLIMB)
        spent = grown & (climb.top.value + _HORIZON * climb.pace < _MARGIN * best.top.value)
        restart = spent & (left > state.reserve + _LATER_CLIMB)
        if not region.constraint.discrete:
            restart |= cornered
        climb = trees.where(spent | (left <= state.reserve / 2), best, climb)

        g, opposite = climb.top.gradient, -best.top.z
        if region.constraint.discrete:
            noise = jax.random.normal(jax.random.fold_in(key, 1), g.shape, g.dtype)
            g = jnp.where(cornered, noise, climb.trend * jnp.exp(0.3 * noise))
            opposite = -best.top.gradient
        wanted = eqxi.unvmap_any(restart & (state.restarts > 0))  # Few steps need the draw.
        random = jax.lax.cond(wanted, lambda: region.random_direction(key), lambda: opposite)
        start = jnp.where(state.restarts == 0, opposite, random)
        z = jnp.where(restart, region.origin, climb.top.z)
        size = jnp.where(restart, region.radius, climb.size)
        z = region.improve(z, jnp.where(restart, start, g), size)

        climb = trees.where(restart, _fresh(region), climb)
        restarts = jnp.where(restart, state.restarts + 1, state.restarts)
        return z, _State(climb, best, restarts, left, state.reserve)


def _fresh(region: Region) -> _Climb:
    zero = jnp.zeros_like(region.radius)
    top = Probe(region.origin, zero - jnp.inf, region.origin, zero)
    return _Climb(top, region.radius, zero, region.origin, zero)


def _advance(region: Region, climb: _Climb, probe: Probe) -> _Climb:
    gained, first = probe.value > climb.top.value, climb.age == 0
    largest = region.radius * (1 if region.constraint.discrete else 8)
    size = jnp.minimum(jnp.where(gained, 1.5 * climb.size, climb.size / 3), largest)
    gain = jnp.where(gained & ~first, probe.value - climb.top.value, 0)
    pace = jnp.where(climb.age > 1, (climb.pace + gain) / 2, gain)
    direction = normalise(probe.gradient)
    trend = jnp.where(first, direction, 0.8 * climb.trend + 0.2 * direction)
    return _Climb(trees.where(gained, probe, climb.top), size, pace, trend, climb.age + 1)
