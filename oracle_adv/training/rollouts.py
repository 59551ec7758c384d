"""What `train` does with a `horizon`: it trains on the states that the model's rollouts reach."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from ..checking.steps import CHECKED_STEPS, check_stored_steps
from ..constraints.protocol import AbstractConstraint, Region, Vector
from ..core import integers, trees
from ..core.arguments import check_count, check_type
from ..core.errors import Argument, ArgumentError
from ..core.norms import norm
from ..core.unrolling import Feedback, Output, State, check_horizon, next_state
from ..external.torch_training import with_weights_loaded
from ..fitting.losses import Loss
from ..learning.regions import random_point
from ..models.recurrent import Recurrent
from ..oracles import tasks
from ..oracles.calls import checked_solve
from ..oracles.error_operator import ErrorOperator, residual
from ..oracles.labels import Labelled, label_one
from ..oracles.protocol import AbstractOracle
from ..oracles.trajectory import Trajectory
from .sensitivity import with_sensitivity
from .sources import AbstractSource, Draw, Reuse

_UNROLLED = 4  # The most steps that a loss goes through in clean training.
_FEWEST_REPLAYS, _MOST_REPLAYS = 3, 63
_PAIRS_SEEN = 2**17  # Under `max_solves`, replay brings the pairs of all updates up to about this.
_STAY = 0.5  # The chance of another draw around the same state, so that an attack builds up.
_MOST_GROWTH = 1.5  # Of the largest entry, on the way to the first draw.
_LOST = 0.5  # With a larger relative error in one step, a rollout begins again.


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
    check_horizon(horizon, feedback)
    if horizon is None:
        return given
    if given.oracle is None:
        raise ArgumentError(Argument("horizon"), " needs an oracle, to label the later steps.")

    if constraint is None:  # Only through several steps does the model then meet its own outputs.
        oracle = Trajectory(given.oracle, min(horizon, _UNROLLED), feedback)
        return given._replace(oracle=oracle, outputs=None)
    oracle = Trajectory(given.oracle, 1, feedback)
    source = AlongRollouts(Unsettled() if given.source is None else given.source, int(horizon))
    replay = _replay_for(max_solves) if given.replay is None else given.replay
    return RolloutTraining(oracle=oracle, source=source, replay=replay, outputs=None)


def _replay_for(max_solves: int | None) -> int:
    if max_solves is None:
        return _FEWEST_REPLAYS
    check_count("max_solves", max_solves)
    return min(max(_PAIRS_SEEN // max_solves - 1, _FEWEST_REPLAYS), _MOST_REPLAYS)


def calls_to_check(trajectory: AbstractOracle | None, size: int) -> int:
    """The solver calls that `check_first_steps` takes for so many inputs."""
    assert isinstance(trajectory, Trajectory)
    return min(CHECKED_STEPS, size) * tasks.calls_per_solve(trajectory.oracle)


def check_first_steps(trajectory: AbstractOracle | None, xs: State, outputs: Output) -> int:
    """Raises unless stored outputs are the solver's first steps. It returns the calls it took."""
    assert isinstance(trajectory, Trajectory)
    solves = check_stored_steps(trajectory.oracle, xs, outputs, trajectory.feedback)
    return calls_to_check(trajectory, solves)


def loss_for_rollouts(
    loss: Loss, model: Callable, clean: Labelled, trajectory: Trajectory, source: AbstractSource
) -> Loss:
    """The default loss of one step, made to stress the errors that rollouts amplify."""
    # The entries outside a mask have no meaning, and magnifying an error would mix them in.
    if not isinstance(source, AlongRollouts) or trajectory.output_mask is not None:
        return loss
    return with_sensitivity(
        loss,
        with_weights_loaded(model),
        first_steps(clean),
        horizon=source.horizon,
        feedback=trajectory.feedback,
        grid_axes=tasks.grid_axes(trajectory),
    )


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
    """Its size is drawn as that of `Reuse` is."""
    point_key, size_key = jax.random.split(key)
    share = jax.random.uniform(size_key, (), region.radius.dtype) ** 0.25
    return random_point(Region(region.constraint, region.x, share * region.radius), point_key)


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

    A rollout advances by one step at most in an epoch, so neither the time nor the memory of an
    epoch grows with the horizon. Only the first draw goes far: to a random step, so that even a
    short run sees all of them. A rollout goes on from the unperturbed state. Otherwise the
    perturbations would add up, and carry constant parameters out of the allowed set.

    Attributes:
        source: Draws a pair around one state.
        horizon: The steps after which a rollout begins again.
    """

    source: AbstractSource
    horizon: int = eqx.field(static=True)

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

        moves_on = jax.random.uniform(stay_key, (), jnp.float32) >= _STAY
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
