"""The default step rule: projected gradient ascent with an adaptive step size and restarts.

An *ascent* is one run of gradient steps from one starting point. The rule holds two: the current
one, and the best so far, to which it can go back. Each call of `Adaptive.step` does three things:

1. It records the newest evaluation in the current ascent, which adapts that one's step size.
2. It decides whether to go on with that ascent, to go back to the best one, or to restart.
3. It takes one step from the top of the chosen ascent, or, to restart, from the clean input.
   A restart may instead jump to one of the points that `starts.py` has screened.

The samples of a batch decide differently, so each decision is a `where` and not a branch.
"""

from typing import ClassVar, NamedTuple

import equinox as eqx
import equinox.internal as eqxi
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from ..constraints.protocol import Region, Scalar, Vector
from ..core import trees
from .flip_gains import FlipGains
from .rules import AbstractRule, Probe
from .starts import Starts

# An ascent is not judged until it has had more evaluations than this.
_FIRST_ASCENT_STEPS = 12
_RESTART_STEPS = 3
# After that it goes on only while `_LOOKAHEAD` more steps, each with its recent gain, would take
# it above the best value by this share of that value's size.
_LOOKAHEAD = 8
_REQUIRED_GAIN = 0.02
# Where there are screened starts, the first ascent pauses for them after this many evaluations.
_STEPS_BEFORE_STARTS = 6
# Restarts then come in cycles of this length: screened ones while any are left, and in the last
# two places an opposite one and a random one.
_CYCLE = 5
_FLIP_NOISE = 0.5  # The standard deviation of the logarithm of a random factor on each flip's gain.
_PRESENT_FLIP_FACTOR = 0.01  # Multiplies the gain of a flip that is already made.


class _StepControl(NamedTuple):
    """How the steps of an ascent adapt."""

    growth: float  # Multiplies the step size after a step that raises the objective,
    shrinkage: float  # and divides it after one that does not.
    momentum: float  # The share of a successful step that the next one repeats.


_PLAIN = _StepControl(growth=1.5, shrinkage=3, momentum=0)
# A step of flips is noisy, so one that fails says less about its size.
_FOR_FLIPS = _StepControl(growth=1.5, shrinkage=2, momentum=0)
# With many starts to try, each ascent must converge in few steps.
_WITH_STARTS = _StepControl(growth=1.2, shrinkage=2, momentum=0.5)


class _Ascent(eqx.Module):
    """One run of gradient steps from one starting point."""

    top: Probe  # Its highest point so far, from which its next step starts.
    step_size: Scalar
    last_move: Vector  # How the last step moved the top. It is zero if that step failed.
    recent_gain: Scalar  # A running mean of how much each step has raised the top.
    flip_gains: FlipGains | None  # Only on a discrete constraint.
    num_evaluations: Scalar


class _State(eqx.Module):
    current: _Ascent
    best: _Ascent
    num_restarts: Scalar
    steps_left: Scalar
    starts: Starts | None
    # No restart begins in this many last steps, and the second half of them go to the best ascent.
    closing_steps: float = eqx.field(static=True)


class Adaptive(AbstractRule):
    """The default step rule, which has nothing to tune. The attack returns its best point.

    It is projected gradient ascent that answers the usual failures of that method.

    **No one step size suits every sample.** So each sample has its own, which starts at the
    radius. It grows after a step that raises the objective. After one that does not, the search
    returns to its highest point and the step size shrinks.

    **An ascent ends at a local maximum.** So once its recent gains no longer promise to beat the
    best value by 2%, the search restarts on the boundary: opposite the best perturbation, where a
    nearly linear error has its second maximum, or in a smooth random direction. The last steps go
    back to refine the best ascent.

    **The worst case of a hardened model is often a narrow spike,** to which no gradient at the
    clean input points. So a search of 20 steps or more first passes about a hundred localised
    changes through the model, which costs no solves, and takes most of its restarts from those that
    move the output most. It does so only for an input with an axis of 16 points or more, and not
    in a `Box`, on a discrete constraint, or in a `Rollout`, where the model's input takes a solve.

    On a discrete constraint such as `Flips`, one gradient predicts the effect of a whole flip
    poorly. There the rule ranks each flip by the slopes that it has seen at both of its ends, with
    some noise so that a rejected step is not proposed again.

    Example:
        ```python
        oracle, xs, key = oa.FunctionOracle(jnp.sin), np.ones((4, 3), "float32"), jax.random.key(0)
        ball = oa.LpBall(0.5)
        result = oa.attack(jnp.tanh, oracle, xs, ball, key=key, rule=oa.Adaptive(), steps=200)
        ```
    """

    returns_best: ClassVar[bool] = True

    def init(self, region: Region, steps: int) -> _State:
        closing_share = 0.5 if region.constraint.discrete else 0.2
        return _State(
            current=_new_ascent(region),
            best=_new_ascent(region),
            num_restarts=jnp.zeros_like(region.radius),
            steps_left=jnp.full_like(region.radius, steps),
            starts=None,
            closing_steps=max(8, steps * closing_share),
        )

    def step(
        self, region: Region, probe: Probe, state: _State, key: PRNGKeyArray
    ) -> tuple[Vector, _State]:
        control = _step_control(region, state)
        ascent = _record(region, state.current, probe, control)
        best = trees.where(ascent.top.value >= state.best.top.value, ascent, state.best)
        steps_left = state.steps_left - 1

        # A step that lands where it began has reached a corner from which no gradient leads on.
        stuck = (ascent.num_evaluations > 1) & jnp.all(probe.z == state.current.top.z)
        stalled = _has_stalled(ascent, best, is_first=state.num_restarts == 0)
        wants_restart = stalled
        if state.starts is not None:
            pauses = (state.num_restarts == 0) & (ascent.num_evaluations >= _STEPS_BEFORE_STARTS)
            # The paused ascent goes on afterwards, if it is still the best and still gains.
            wants_restart = pauses | (stalled & _gains_too_slowly(best, best))
        restart = wants_restart & (steps_left > state.closing_steps + _RESTART_STEPS)
        if not region.constraint.discrete:
            restart = restart | stuck
        back_to_best = stalled | (steps_left <= state.closing_steps / 2)
        ascent = trees.where(back_to_best, best, ascent)

        # A restart is a step too, so one projection serves both cases.
        onward = _onward_direction(ascent, stuck, key)
        kind = _restart_kind(state)
        afresh = _restart_direction(region, best, kind, restart, key)
        z = region.improve(
            z=jnp.where(restart, region.origin, ascent.top.z),
            g=jnp.where(restart, afresh, onward),
            size=jnp.where(restart, region.radius, ascent.step_size),
        )
        if state.starts is not None:
            z = jnp.where(restart, z, z + control.momentum * ascent.last_move)
            z = jnp.where(restart & kind.is_screened, state.starts[kind.num_screened], z)
        return z, _State(
            current=trees.where(restart, _new_ascent(region), ascent),
            best=best,
            num_restarts=jnp.where(restart, state.num_restarts + 1, state.num_restarts),
            steps_left=steps_left,
            starts=state.starts,
            closing_steps=state.closing_steps,
        )


class AdaptiveWithStarts(AbstractRule):
    """`Adaptive` for one sample, with the points from `screened_starts` to restart at."""

    starts: Starts
    returns_best: ClassVar[bool] = True

    def init(self, region: Region, steps: int) -> _State:
        return trees.replace(Adaptive().init(region, steps), starts=self.starts)

    def step(
        self, region: Region, probe: Probe, state: _State, key: PRNGKeyArray
    ) -> tuple[Vector, _State]:
        return Adaptive().step(region, probe, state, key)


def _new_ascent(region: Region) -> _Ascent:
    """An ascent before its first evaluation. Its top is one that any point will beat."""
    zero = jnp.zeros_like(region.radius)
    origin = region.origin
    return _Ascent(
        top=Probe(z=origin, value=jnp.full_like(zero, -jnp.inf), gradient=origin, weight=zero),
        step_size=region.radius,
        last_move=origin,
        recent_gain=zero,
        flip_gains=FlipGains.blank(origin) if region.constraint.discrete else None,
        num_evaluations=zero,
    )


def _step_control(region: Region, state: _State) -> _StepControl:
    if region.constraint.discrete:
        return _FOR_FLIPS
    return _PLAIN if state.starts is None else _WITH_STARTS


def _record(region: Region, ascent: _Ascent, probe: Probe, control: _StepControl) -> _Ascent:
    """The ascent after one more evaluation."""
    is_first = ascent.num_evaluations == 0
    improved = probe.value > ascent.top.value

    # A step of several radii is useful: its projection is close to the boundary point that the
    # gradient points at. But there is no use in changing more flips than there are.
    largest_step = region.radius * (1 if region.constraint.discrete else 8)
    grown, shrunk = control.growth * ascent.step_size, ascent.step_size / control.shrinkage
    step_size = jnp.where(improved, grown, shrunk)

    # The step out from the clean input crosses the whole radius, and is no trend to follow.
    is_trend = improved & ~is_first & jnp.any(ascent.top.z != 0)

    # A gain takes two evaluations, so its running mean starts at the second.
    gain = jnp.where(improved & ~is_first, probe.value - ascent.top.value, 0)
    return _Ascent(
        top=trees.where(improved, probe, ascent.top),
        step_size=jnp.minimum(step_size, largest_step),
        last_move=jnp.where(is_trend, probe.z - ascent.top.z, 0),
        recent_gain=jnp.where(ascent.num_evaluations > 1, (ascent.recent_gain + gain) / 2, gain),
        flip_gains=None if ascent.flip_gains is None else ascent.flip_gains.add(probe),
        num_evaluations=ascent.num_evaluations + 1,
    )


def _has_stalled(ascent: _Ascent, best: _Ascent, is_first: Bool[Array, ""]) -> Bool[Array, ""]:
    """Whether an ascent has had its chance, and gains too slowly to be worth more steps."""
    fewest = jnp.where(is_first, _FIRST_ASCENT_STEPS, _RESTART_STEPS)
    return (ascent.num_evaluations > fewest) & _gains_too_slowly(ascent, best)


def _gains_too_slowly(ascent: _Ascent, best: _Ascent) -> Bool[Array, ""]:
    """Whether it will not beat the best value. That holds for the best too, once it converges."""
    forecast = ascent.top.value + _LOOKAHEAD * ascent.recent_gain
    required = best.top.value * jnp.where(
        best.top.value < 0, 1 - _REQUIRED_GAIN, 1 + _REQUIRED_GAIN
    )
    return forecast < required


def _onward_direction(ascent: _Ascent, stuck: Bool[Array, ""], key: PRNGKeyArray) -> Vector:
    """The direction in which an ascent goes on from its top."""
    gradient = ascent.top.gradient
    if ascent.flip_gains is None:
        return gradient
    noise = jax.random.normal(jax.random.fold_in(key, 1), gradient.shape, gradient.dtype)
    gains = ascent.flip_gains.predict(ascent.top) * jnp.exp(_FLIP_NOISE * noise)
    # A step undoes the weakest flips and makes the strongest. Marking down all the present ones
    # keeps their order, and stops the step from making the same ones again if there are others.
    gains = jnp.where(ascent.top.z != 0, _PRESENT_FLIP_FACTOR * gains, gains)
    return jnp.where(stuck, noise, gains)


class _RestartKind(NamedTuple):
    """Where the next restart begins. If it is neither screened nor opposite, it is random."""

    is_screened: Bool[Array, ""]
    is_opposite: Bool[Array, ""]
    num_screened: Int[Array, ""]  # How many of the screened starts are used up.


def _restart_kind(state: _State) -> _RestartKind:
    count = state.num_restarts.astype(jnp.int32)
    if state.starts is None:
        return _RestartKind(jnp.array(False), is_opposite=count == 0, num_screened=jnp.int32(0))
    cycle, position = jnp.divmod(count, _CYCLE)
    screened_in_cycle = _CYCLE - 2
    num_screened = cycle * screened_in_cycle + position
    return _RestartKind(
        is_screened=(position < screened_in_cycle) & (num_screened < len(state.starts)),
        is_opposite=position == screened_in_cycle,
        num_screened=jnp.minimum(num_screened, len(state.starts) - 1),
    )


def _restart_direction(
    region: Region,
    best: _Ascent,
    kind: _RestartKind,
    restart: Bool[Array, ""],
    key: PRNGKeyArray,
) -> Vector:
    """The direction from the clean input in which a new ascent starts, if there is a restart."""
    # A set of flips has no opposite, so there it makes those that the gradient ranks lowest.
    opposite = -(best.top.gradient if region.constraint.discrete else best.top.z)

    # A random field costs two FFTs, and few steps need one. Under `vmap` a `cond` on one sample's
    # flag would run both branches, so this one asks whether any sample of the batch needs it.
    any_needs_random = eqxi.unvmap_any(restart & ~kind.is_screened & ~kind.is_opposite)
    random = jax.lax.cond(any_needs_random, lambda: region.random_direction(key), lambda: opposite)
    return jnp.where(kind.is_opposite, opposite, random)
