"""The default step rule: projected gradient ascent with an adaptive step size and restarts.

An *ascent* is one run of gradient steps from one starting point. The rule holds two: the current
one, and the best so far, to which it can go back. Each call of `Adaptive.step` does three things:

1. It records the newest evaluation in the current ascent, which adapts that one's step size.
2. It decides whether to go on with that ascent, to go back to the best one, or to restart.
3. It takes one step from the top of the chosen ascent, or, to restart, from the clean input.

The samples of a batch decide differently, so each decision is a `where` and not a branch.
"""

from typing import ClassVar

import equinox as eqx
import equinox.internal as eqxi
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, PRNGKeyArray

from ..constraints.protocol import Region, Scalar, Vector
from ..core import trees
from ..core.norms import normalise
from .rules import AbstractRule, Probe

# An ascent is not judged until it has had more evaluations than this.
_FIRST_ASCENT_STEPS = 12
_RESTART_STEPS = 3
# After that it goes on only while `_LOOKAHEAD` more steps, each with its recent gain, would take
# it above the best value by this share of that value's size.
_LOOKAHEAD = 8
_REQUIRED_GAIN = 0.02


class _Ascent(eqx.Module):
    """One run of gradient steps from one starting point."""

    top: Probe  # Its highest point so far, from which its next step starts.
    step_size: Scalar
    recent_gain: Scalar  # A running mean of how much each step has raised the top.
    mean_direction: Vector  # A running mean of its unit gradients, for discrete constraints.
    num_evaluations: Scalar


class _State(eqx.Module):
    current: _Ascent
    best: _Ascent
    num_restarts: Scalar
    steps_left: Scalar
    # No restart begins in this many last steps, and the second half of them go to the best ascent.
    closing_steps: float = eqx.field(static=True)


class Adaptive(AbstractRule):
    """The default step rule, which has nothing to tune. The attack returns its best point.

    It is projected gradient ascent that answers the two usual failures of that method.

    **No one step size suits every sample.** So each sample has its own, which starts at the
    radius. After a step that raises the objective it grows by half. After one that does not, the
    search returns to its highest point and the step size shrinks to a third.

    **An ascent ends at a local maximum.** So once its recent gains no longer promise to beat the
    best value by 2%, the search restarts on the boundary. The first restart is opposite the best
    perturbation: where the error is nearly linear, its norm has a second maximum there. Later ones
    are in smooth random directions. The last steps go back to refine the best ascent.

    On a discrete constraint such as `Flips`, one gradient predicts the effect of a whole flip
    poorly. There the rule ranks flips by a running mean of gradients, with some noise so that a
    rejected step is not proposed again, and lets the true objective choose among the proposals.
    """

    returns_best: ClassVar[bool] = True

    def init(self, region: Region, steps: int) -> _State:
        closing_share = 0.5 if region.constraint.discrete else 0.2
        return _State(
            current=_new_ascent(region),
            best=_new_ascent(region),
            num_restarts=jnp.zeros_like(region.radius),
            steps_left=jnp.full_like(region.radius, steps),
            closing_steps=max(8, steps * closing_share),
        )

    def step(
        self, region: Region, probe: Probe, state: _State, key: PRNGKeyArray
    ) -> tuple[Vector, _State]:
        ascent = _record(region, state.current, probe)
        best = trees.where(ascent.top.value >= state.best.top.value, ascent, state.best)
        steps_left = state.steps_left - 1

        # A step that lands where it began has reached a corner from which no gradient leads on.
        stuck = (ascent.num_evaluations > 1) & jnp.all(probe.z == state.current.top.z)
        stalled = _has_stalled(ascent, best, is_first=state.num_restarts == 0)
        restart = stalled & (steps_left > state.closing_steps + _RESTART_STEPS)
        if not region.constraint.discrete:
            restart = restart | stuck
        back_to_best = stalled | (steps_left <= state.closing_steps / 2)
        ascent = trees.where(back_to_best, best, ascent)

        # A restart is a step too, so one projection serves both cases.
        onward = _onward_direction(region, ascent, stuck, key)
        afresh = _restart_direction(region, best, restart, state.num_restarts, key)
        z = region.improve(
            z=jnp.where(restart, region.origin, ascent.top.z),
            g=jnp.where(restart, afresh, onward),
            size=jnp.where(restart, region.radius, ascent.step_size),
        )
        return z, _State(
            current=trees.where(restart, _new_ascent(region), ascent),
            best=best,
            num_restarts=jnp.where(restart, state.num_restarts + 1, state.num_restarts),
            steps_left=steps_left,
            closing_steps=state.closing_steps,
        )


def _new_ascent(region: Region) -> _Ascent:
    """An ascent before its first evaluation. Its top is one that any point will beat."""
    zero = jnp.zeros_like(region.radius)
    origin = region.origin
    return _Ascent(
        top=Probe(z=origin, value=jnp.full_like(zero, -jnp.inf), gradient=origin, weight=zero),
        step_size=region.radius,
        recent_gain=zero,
        mean_direction=origin,
        num_evaluations=zero,
    )


def _record(region: Region, ascent: _Ascent, probe: Probe) -> _Ascent:
    """The ascent after one more evaluation."""
    is_first = ascent.num_evaluations == 0
    improved = probe.value > ascent.top.value

    # A step of several radii is useful: its projection is close to the boundary point that the
    # gradient points at. But there is no use in changing more flips than there are.
    largest_step = region.radius * (1 if region.constraint.discrete else 8)
    step_size = jnp.where(improved, 1.5 * ascent.step_size, ascent.step_size / 3)

    # A gain takes two evaluations, so its running mean starts one later than that of directions.
    gain = jnp.where(improved & ~is_first, probe.value - ascent.top.value, 0)
    direction = normalise(probe.gradient)
    mean_direction = 0.8 * ascent.mean_direction + 0.2 * direction
    return _Ascent(
        top=trees.where(improved, probe, ascent.top),
        step_size=jnp.minimum(step_size, largest_step),
        recent_gain=jnp.where(ascent.num_evaluations > 1, (ascent.recent_gain + gain) / 2, gain),
        mean_direction=jnp.where(is_first, direction, mean_direction),
        num_evaluations=ascent.num_evaluations + 1,
    )


def _has_stalled(ascent: _Ascent, best: _Ascent, is_first: Bool[Array, ""]) -> Bool[Array, ""]:
    """Whether an ascent has had its chance, and gains too slowly to be worth more steps.

    The best ascent stalls too, once it has converged, since it then cannot beat its own value.
    """
    fewest = jnp.where(is_first, _FIRST_ASCENT_STEPS, _RESTART_STEPS)
    forecast = ascent.top.value + _LOOKAHEAD * ascent.recent_gain
    required = best.top.value * jnp.where(
        best.top.value < 0, 1 - _REQUIRED_GAIN, 1 + _REQUIRED_GAIN
    )
    return (ascent.num_evaluations > fewest) & (forecast < required)


def _onward_direction(
    region: Region, ascent: _Ascent, stuck: Bool[Array, ""], key: PRNGKeyArray
) -> Vector:
    """The direction in which an ascent goes on from its top."""
    gradient = ascent.top.gradient
    if not region.constraint.discrete:
        return gradient
    noise = jax.random.normal(jax.random.fold_in(key, 1), gradient.shape, gradient.dtype)
    return jnp.where(stuck, noise, ascent.mean_direction * jnp.exp(0.3 * noise))


def _restart_direction(
    region: Region,
    best: _Ascent,
    restart: Bool[Array, ""],
    num_restarts: Scalar,
    key: PRNGKeyArray,
) -> Vector:
    """The direction from the clean input in which a new ascent starts, if there is a restart."""
    # A set of flips has no opposite, so there it makes those that the gradient ranks lowest.
    opposite = -(best.top.gradient if region.constraint.discrete else best.top.z)

    # A random field costs two FFTs, and few steps need one. Under `vmap` a `cond` on one sample's
    # flag would run both branches, so this one asks whether any sample of the batch needs it.
    any_needs_random = eqxi.unvmap_any(restart & (num_restarts > 0))
    random = jax.lax.cond(any_needs_random, lambda: region.random_direction(key), lambda: opposite)
    return jnp.where(num_restarts == 0, opposite, random)
