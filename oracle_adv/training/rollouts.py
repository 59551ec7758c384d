"""What `train` does with a `horizon`: it trains on the states that the model's rollouts reach."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from ..constraints.protocol import AbstractConstraint, Region, Vector
from ..core import integers, trees
from ..core.arguments import check_count, check_type
from ..core.errors import Argument, ArgumentError
from ..core.norms import norm
from ..core.unrolling import Feedback, Output, State, next_state
from ..fitting.losses import Loss
from ..models.recurrent import Recurrent
from ..oracles.calls import checked_solve
from ..oracles.error_operator import ErrorOperator, residual
from ..oracles.labels import Labelled, label_one
from ..oracles.protocol import AbstractOracle
from ..oracles.trajectory import Trajectory
from .sources import AbstractSource, Draw, Reuse

_UNROLLED = 4  # The most steps that one loss goes through.
_MOST_GROWTH = 1.5  # Of the largest entry, on the way to the first draw.
_LOST = 0.5  # With a larger relative error over those steps, a rollout begins again.


class RolloutTraining(NamedTuple):
    """The arguments of `train` that a `horizon` changes."""

    oracle: AbstractOracle | None
    source: AbstractSource | None
    replay: int | None
    outputs: PyTree


def for_horizon(
    given: RolloutTraining,
    constraint: AbstractConstraint | None,
    *,
    horizon: int | None,
    feedback: Feedback,
    max_solves: int | None,
) -> RolloutTraining:
    """Turns the user's arguments, which are about one step, into those of a run on rollouts."""
    if horizon is None:
        if feedback is not None:
            raise ArgumentError(
                Argument("feedback"), " is for rollouts, so it needs ", Argument("horizon"), "."
            )
        return given
    check_count("horizon", horizon)
    if given.oracle is None:
        raise ArgumentError(Argument("horizon"), " needs an oracle, to label the later steps.")

    steps = min(horizon, _UNROLLED)
    oracle = Trajectory(given.oracle, steps, feedback)
    if constraint is None:
        return given._replace(oracle=oracle, outputs=None)
    source = AlongRollouts(Unsettled() if given.source is None else given.source, int(horizon))
    replay = 1 if given.replay is None else given.replay
    return RolloutTraining(oracle=oracle, source=source, replay=replay, outputs=None)


class Unrolling(eqx.Module):
    """Makes a model take so many steps, or with `None` leaves it as it is."""

    steps: int | None = eqx.field(default=None, static=True)
    feedback: Feedback = None

    def __call__(self, model: Callable) -> Callable:
        if self.steps is None:
            return model
        return Recurrent(model, self.steps, all_frames=True, feedback=self.feedback)


def unrolling_of(oracle: AbstractOracle | None) -> Unrolling:
    """What makes a model take the same steps as this oracle."""
    is_unrolled = isinstance(oracle, Trajectory)
    return Unrolling(oracle.steps, oracle.feedback) if is_unrolled else Unrolling()


def first_steps(pairs: Labelled) -> Labelled:
    """The one-step pairs with which a batch of trajectories begins."""
    return trees.replace(pairs, labels=jax.tree.map(lambda leaf: leaf[:, 0], pairs.labels))


class StepwiseLoss(eqx.Module):
    """The mean of a one-step loss over the steps of a trajectory, which lie on axis 0."""

    loss: Loss

    def __call__(self, prediction: Output, target: Output) -> Float[Array, ""]:
        return jnp.mean(jax.vmap(self.loss)(prediction, target), axis=0)


class Unsettled(AbstractSource):
    """The default source along rollouts. It draws a state itself, and then perturbations of it.

    With exact gradients those are the steps of an attack. Without them they are random, since
    finite differences would spend nine solves on one pair.
    """

    def init(self, region: Region) -> Vector:
        return region.origin

    def draw(self, error: ErrorOperator, region: Region, memory: Vector, key: PRNGKeyArray) -> Draw:
        if error.has_vjp:
            return Reuse(reset=0.0).draw(error, region, memory, key)
        x = trees.nan_unless(region.valid, region.input(memory))
        return Draw(
            pair=label_one(error.oracle, x),
            input=x,
            num_solves=jnp.int32(1),
            memory=_random_point(region, key),
        )


def _random_point(region: Region, key: PRNGKeyArray) -> Vector:
    direction_key, size_key, box_key = jax.random.split(key, 3)
    share = jax.random.uniform(size_key, (), region.radius.dtype) ** 0.25
    smaller = Region(region.constraint, region.x, share * region.radius)
    z = smaller.boundary(region.random_direction(direction_key), steepest=False)
    if region.ranged is None:
        return z
    return jnp.where(region.ranged, region.spread(jax.random.uniform(box_key, z.shape, z.dtype)), z)


class Position(eqx.Module):
    """How far the rollout from one clean input has come. Checkpoints hold these fields by name.

    Attributes:
        state: The state that the model has reached.
        step: The steps that it took to there, or -1 before the first draw.
        moves_on: Whether the next draw is around a later state.
        memory: What the source keeps about this state.
    """

    state: State
    step: Int[Array, ""]
    moves_on: Bool[Array, ""]
    memory: Any


class AlongRollouts(AbstractSource):
    """Rolls the model out from each clean input, and has a source draw around where it has come.

    A rollout advances by a few steps from one epoch to the next, so neither the time nor the memory
    of an epoch grows with the horizon. Only the first draw goes far: to a random step, so that even
    a short run sees all of them. A rollout goes on from the unperturbed state. Otherwise the
    perturbations would add up, and carry constant parameters out of the allowed set.

    Attributes:
        source: Draws a pair around one state.
        horizon: The steps after which a rollout begins again.
        stay: The chance that the next draw is around the same state, so that an attack builds up.
    """

    source: AbstractSource
    horizon: int = eqx.field(static=True)
    stay: Float[Array, ""] = eqx.field(default=0.5, converter=trees.parameter)

    def __check_init__(self):
        check_type("source", self.source, AbstractSource, "Attacked()")
        if self.source.keeps_label:
            raise ArgumentError(
                f"{type(self.source).__name__} keeps the clean inputs' labels, so it cannot label "
                "the states that ",
                Argument("horizon"),
                " reaches.",
            )

    def init(self, region: Region) -> Position:
        return _at(region, jnp.int32(-1), self.source)

    def most_solves(self, error: ErrorOperator, size: int) -> int:
        return self.source.most_solves(error, size)

    def draw(
        self, error: ErrorOperator, region: Region, memory: Position, key: PRNGKeyArray
    ) -> Draw:
        trajectory = error.oracle
        if not isinstance(trajectory, Trajectory):
            raise TypeError("Rollouts need the oracle that `train` makes for a `horizon`.")
        draw_key, stay_key, start_key = jax.random.split(key, 3)

        is_first = memory.step < 0
        anywhere = jax.random.randint(start_key, (), 0, self.horizon, jnp.int32)
        step = jnp.maximum(memory.step, 0)
        goal = jnp.where(is_first, anywhere, jnp.where(memory.moves_on, step + trajectory.steps, 0))
        # Nothing checks the first stretch against the solver, so it ends if the state grows much.
        most = jnp.where(is_first, _MOST_GROWTH * _peaks(region.x), jnp.inf)
        state, step = _advance(error.model, trajectory, region, memory.state, step, goal, most)

        here = Region(region.constraint, state, region.radius)
        kept = trees.where(step == memory.step, memory.memory, self.source.init(here))
        draw = self.source.draw(error, here, kept, draw_key)

        moves_on = jax.random.uniform(stay_key, (), jnp.float32) >= jnp.float32(self.stay)
        has_ended = moves_on & (step + trajectory.steps >= self.horizon)
        following = trees.where(
            _follows(error, draw) & ~has_ended,
            Position(state=state, step=step, moves_on=moves_on, memory=draw.memory),
            _at(region, jnp.int32(0), self.source),
        )
        return trees.replace(draw, memory=following)


def _at(region: Region, step: Int[Array, ""], source: AbstractSource) -> Position:
    return Position(state=region.x, step=step, moves_on=jnp.bool(False), memory=source.init(region))


class _Walk(NamedTuple):
    state: State
    step: Int[Array, ""]
    is_stuck: Bool[Array, ""]


def _advance(
    model: AbstractOracle,
    trajectory: Trajectory,
    region: Region,
    state: State,
    step: Int[Array, ""],
    goal: Int[Array, ""],
    most: Float[Array, " leaves"],
) -> tuple[State, Int[Array, ""]]:
    """Rolls the model out up to the step `goal`, and returns the state with its step.

    It stops before a state that the constraint cannot take, or that has a peak above `most`.
    """

    def feed(state: State, output: Output) -> tuple[State, None]:
        return next_state(state, output, trajectory.feedback), None

    def has_room(walk: _Walk) -> Bool[Array, ""]:
        return ~walk.is_stuck & (walk.step + trajectory.steps <= goal)

    def take_steps(walk: _Walk) -> _Walk:
        state, _ = jax.lax.scan(feed, walk.state, checked_solve(model, walk.state).value)
        ahead = _within_bounds(region, state)
        further = _Walk(ahead.x, walk.step + trajectory.steps, jnp.bool(False))
        is_fit = ahead.valid & jnp.all(_peaks(ahead.x) <= most)
        return trees.where(is_fit, further, walk._replace(is_stuck=jnp.bool(True)))

    last = jax.lax.while_loop(has_room, take_steps, _Walk(state, step, jnp.bool(False)))
    return last.state, last.step


def _peaks(state: State) -> Float[Array, " leaves"]:
    return trees.flatten([jnp.abs(leaf).max() for leaf in integers.other_leaves(state)])


def _within_bounds(region: Region, state: State) -> Region:
    """The region around another state, which is first clipped to the constraint's bounds."""
    bounds = Region(region.constraint, state, region.radius).constraint.bounds(state)
    entries = trees.flatten(state)
    entries = jnp.clip(entries, *trees.cast(bounds, entries.dtype))
    state = integers.restore(trees.unflatten(entries, state), state)
    return Region(region.constraint, state, region.radius)


def _follows(error: ErrorOperator, draw: Draw) -> Bool[Array, ""]:
    """Whether the model still roughly follows the solver. Beyond, it would reach only nonsense."""
    prediction = checked_solve(error.model, draw.input).value
    gap = norm(residual(prediction, draw.pair.labels))
    return draw.pair.ok & (gap <= _LOST * norm(draw.pair.labels))
