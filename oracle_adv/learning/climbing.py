"""Choosing the next solves by gradient ascent on a network's prediction of the error.

There are three moves, and each gets a share of the solves that follows what it has gained lately:

- **Explore** climbs from a random point, or now and then tries the opposite of the best point.
  A network that starts blank would mislead, so there the first random points are solved as they
  are, and half of the later ones.
- **Refine** climbs from the best point so far, within a trust region.
- **Probe** solves a few random steps from the best point, and then climbs on those solves alone.
  It needs no network, so it takes over where the network has stopped helping.
"""

import enum
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Key, PRNGKeyArray, PyTree

from ..attacks.adaptive import Adaptive
from ..attacks.exploring import rule_for
from ..attacks.objectives import AbstractObjective, value_of
from ..attacks.rules import Probe
from ..constraints.protocol import Region, Scalar, Vector
from ..core import integers, trees
from ..core.keys import numpy_generator, sample_keys
from ..oracles import tasks
from ..oracles.calls import checked_solve
from ..oracles.protocol import AbstractOracle
from .correction import Correction, fit_correction
from .pairs import Pairs, rows_of
from .regions import random_point, random_step
from .stand_in import Learner, StandIn
from .trials import Trial, Trials

Points = Float[np.ndarray, "batch size"]

_STEPS = 16  # The gradient steps of one climb.
_UPDATES = 80  # The updates of the network each time that it learns.
_GROWTH = 1.15  # It learns again when the solves have grown by this factor.
_IMITATED = 1024  # The inputs at which a new network imitates the model,
_IMITATED_ENTRIES = 2**24  # as far as they fit in so many entries.
_OPENING = 8  # So many rounds follow a fixed order, before gains decide.
_PROBES = 4
_LEAST_SHARE = 0.12  # Of the solves, for each move. Without it a move could never win them back.
_REACH_BOUNDS = (0.02, 2.0)  # Of a trust region, in radii. The largest holds a whole ball.


class _Move(enum.IntEnum):
    EXPLORE = 0
    REFINE = 1
    PROBE = 2


class _Schedule:
    """Shares the solves between the moves, by their recent gains for each solve."""

    def __init__(self, opening: tuple[_Move, ...]):
        self._opening = opening
        self._gains = np.full(len(_Move), np.nan)
        self._credit = np.zeros(len(_Move))

    def choose(self, rounds: int, rounds_left: int) -> _Move:
        if rounds < _OPENING:
            return self._opening[rounds % len(self._opening)]
        if rounds_left <= 1:
            return _Move.REFINE
        can_probe = rounds_left > _PROBES + 1
        return _Move(np.argmax(self._credit[: None if can_probe else _Move.PROBE]))

    def record(self, move: _Move, gain: float, solves: int) -> None:
        self._gains[move] = np.nanmean([self._gains[move], gain / solves])
        gains = np.nan_to_num(self._gains)
        shares = gains / gains.sum() if gains.any() else np.full(len(_Move), 1 / len(_Move))
        self._credit += solves * (_LEAST_SHARE + (1 - len(_Move) * _LEAST_SHARE) * shares)
        self._credit[move] -= solves


class Climbing:
    """Proposes points for fields and other large inputs.

    Args:
        model: The user's model.
        trials: The solves so far. The caller adds each proposal to them before it takes the next.
        earlier: More pairs to learn from, if there are any.
        key: A random key.
        scale: Divides one output while the network learns. It may be `None`.
        aims: The objectives that climbs from random points take in turn.
    """

    def __init__(
        self,
        model: Callable,
        trials: Trials,
        earlier: Pairs | None,
        key: PRNGKeyArray,
        *,
        scale: PyTree,
        aims: Sequence[AbstractObjective],
    ):
        reads_input = tasks.model_reads_input(trials.error.oracle)
        self._is_blank = not reads_input  # Such a network knows nothing of the model.
        self._aims = itertools.cycle(aims)
        self.turn_to(trials)
        self._key, network_key = jax.random.split(key)
        self._rng = numpy_generator(key)

        solved = [Pairs.of(trial.evaluation) for trial in trials.recent]
        self._learner = Learner.for_model(
            model,
            self._predict_nearby if reads_input else None,
            trees.concatenate(solved),
            scale,
            has_vjp=trials.error.model.has_vjp,
            key=network_key,
            rng=self._rng,
            chunk_size=self._regions.chunk_size,
        )
        self._has_earlier = earlier is not None
        for pairs in solved if earlier is None else [earlier, *solved]:
            self._learner.add(pairs)
        self._num_points, self._learned_at = len(trials) * len(self._regions), 0

    def turn_to(self, trials: Trials) -> None:
        """Goes on with the same network around other inputs, whose rounds so far it knows."""
        self._trials, self._regions, self._rounds_seen = trials, trials.regions, len(trials)
        opening = (_Move.EXPLORE,) if self._is_blank else (_Move.EXPLORE, _Move.REFINE)
        self._schedule = _Schedule(opening)
        self._mirror_at = math.inf if self._regions.constraint.discrete else _OPENING
        self._predicted: list[tuple[Trial, np.ndarray]] = []
        self._reach = {
            _Move.REFINE: np.full(len(self._regions), _REACH_BOUNDS[1]),
            _Move.PROBE: np.full(len(self._regions), 0.5),
        }

    def proposals(self, max_rounds: int) -> Iterator[Points]:
        """The points of each round, until there have been `max_rounds` in all.

        Once these are solved, the caller may add rounds of its own, and then ask for more.
        """
        trials, schedule = self._trials, self._schedule
        self._take_new_rounds()
        while len(trials) < max_rounds:
            rounds, before = len(trials), trials.best.value
            move = schedule.choose(rounds, max_rounds - rounds)
            for zs in self._rounds_of(move):
                yield zs
                self._take_new_rounds()
            gain = np.nansum(trials.best.value - before, dtype=float)
            schedule.record(move, gain, solves=len(trials) - rounds)

    def _take_new_rounds(self) -> None:
        for trial in self._trials.since(self._rounds_seen):
            self._learner.add(Pairs.of(trial.evaluation))
            self._num_points += len(self._regions)
        self._rounds_seen = len(self._trials)

    def _rounds_of(self, move: _Move) -> Iterator[Points]:
        if move is _Move.PROBE:
            for _ in range(_PROBES):
                sizes = self._in_units(np.clip(self._reach[move] / 2, 0.02, 0.3))
                yield self._regions.map(_probe, None, self._trials.best.z, sizes, self._new_keys())
            for _ in range(2):
                yield self._climb(move, stand_in=None)
                self._adapt_reach(move)
            return
        if move is _Move.EXPLORE and len(self._trials) >= self._mirror_at:
            self._mirror_at = 2 * len(self._trials)
            yield self._regions.map(_mirror, None, self._trials.best.z, self._new_keys())
            return
        if move is _Move.EXPLORE and self._is_blank:
            rounds = len(self._trials)
            if rounds < 2 * _OPENING or rounds % 2:
                yield self._regions.random_points(self._new_keys())
                return
        self._learn_if_due()
        yield self._climb(move, self._learner.stand_in)
        if move is _Move.REFINE:
            self._adapt_reach(move)

    def _learn_if_due(self) -> None:
        if self._num_points < _GROWTH * self._learned_at:
            return
        has_backlog = self._has_earlier and self._learned_at == 0
        self._learner.learn(_UPDATES * (4 if has_backlog else 1), self._rng)
        self._learned_at = self._num_points
        self._predicted = []

    def _climb(self, move: _Move, stand_in: StandIn | None) -> Points:
        explores = np.full(len(self._regions), move is _Move.EXPLORE)
        reach = self._reach.get(move, np.full(len(self._regions), _REACH_BOUNDS[1]))
        return self._regions.map(
            _climb,
            (stand_in, next(self._aims) if move is _Move.EXPLORE else self._trials.objective),
            self._trials.best,
            self._corrections(with_network=stand_in is not None),
            explores,
            self._in_units(reach),
            self._new_keys(),
        )

    def _adapt_reach(self, move: _Move) -> None:
        factors = np.where(self._trials.improved, 2, 0.5)
        reach = np.minimum(factors * self._reach[move], _REACH_BOUNDS[1])
        # If even small steps fail, only a large one can leave the local maximum.
        self._reach[move] = np.where(reach < _REACH_BOUNDS[0], 1.0, reach)

    def _corrections(self, *, with_network: bool) -> Correction:
        """For each sample, what its recent solves show of the error that the network misses."""
        rounds = [self._trials.best, *self._trials.recent]
        errors = np.stack([_errors_of(trial) for trial in rounds], axis=1)
        if with_network:
            self._predicted = [(trial, self._predicted_errors(trial)) for trial in rounds]
            errors -= np.stack([predicted for _, predicted in self._predicted], axis=1)
        points = np.stack([trial.z for trial in rounds], axis=1)
        is_valid = np.isfinite(errors).all(axis=2)
        corrections = map(fit_correction, points, errors, is_valid, strict=True)
        return trees.stack(corrections)

    def _predicted_errors(self, trial: Trial) -> Float[np.ndarray, "batch outputs"]:
        """The network's prediction for a round. It is kept until the network learns again."""
        for known, predicted in self._predicted:
            if known is trial:
                return predicted
        return rows_of(self._learner.errors_at(self._regions.map(_input, None, trial.z)))

    def _predict_nearby(self) -> Pairs:
        clean = self._trials.clean.evaluation
        entries = sum(leaf.size for leaf in jax.tree.leaves((clean.input, clean.target)))
        rounds = max(1, min(_IMITATED // len(self._regions), _IMITATED_ENTRIES // entries))
        batches = [Pairs.of(clean)]
        for _ in range(rounds):
            inputs, output = self._regions.map(
                _predict_at_random, self._trials.error.model, self._new_keys()
            )
            batches.append(trees.take(Pairs(inputs, output.value, output.value), output.ok))
        return trees.concatenate(batches)

    def _in_units(self, radii: Float[np.ndarray, " batch"]) -> Float[np.ndarray, " batch"]:
        return (radii * self._regions.radii).astype(self._regions.radii.dtype)

    def _new_keys(self) -> Key[Array, " batch"]:
        self._key, key = jax.random.split(self._key)
        return sample_keys(key, len(self._regions))


def _errors_of(trial: Trial) -> Float[np.ndarray, "batch outputs"]:
    return rows_of(trial.evaluation.prediction) - rows_of(trial.evaluation.target)


def _input(region: Region, _: None, z: Vector) -> PyTree[Array]:
    return region.input(z)


def _probe(region: Region, _: None, z: Vector, size: Scalar, key: PRNGKeyArray) -> Vector:
    return random_step(region, z, size, key)


def _mirror(region: Region, _: None, z: Vector, key: PRNGKeyArray) -> Vector:
    """Where the error is nearly linear, its norm has a second maximum opposite the first."""
    return jnp.where(jnp.any(z != 0), region.project(-z), random_point(region, key))


def _predict_at_random(region: Region, model: AbstractOracle, key: PRNGKeyArray) -> tuple:
    x = region.input(random_point(region, key))
    output = checked_solve(model, x)
    return x, trees.replace(output, value=trees.cast(output.value, trees.dtype_of(x)))


class _Climb(NamedTuple):
    """What one step of a climb hands to the next."""

    num_steps: Array
    z: Vector
    rule_state: Any
    top_z: Vector
    top_value: Scalar


def _climb(
    region: Region,
    shared: tuple[StandIn | None, AbstractObjective],
    best: Trial,
    correction: Correction,
    explores: Bool[Array, ""],
    reach: Scalar,
    key: PRNGKeyArray,
) -> Vector:
    """The point with the largest predicted objective that a climb finds within reach."""
    stand_in, objective = shared
    start_key, steps_key, spare_key = jax.random.split(key, 3)
    rule = rule_for(region, Adaptive())
    if region.constraint.discrete:
        reach = jnp.maximum(reach, 2)  # Moving one flip changes two entries.

    def predicted_value(x: PyTree[Array], z: Vector) -> Scalar:
        errors = correction(z) if stand_in is None else correction(z) + trees.flatten(stand_in(x))
        target = best.evaluation.target
        prediction = trees.add(target, trees.unflatten(errors, target))
        return value_of(objective, trees.replace(best.evaluation, input=x, prediction=prediction))

    def step(state: _Climb) -> _Climb:
        z = state.z
        value, pullback = integers.vjp(predicted_value, region.input(z), z)
        by_input, by_z = pullback(jnp.ones_like(value))
        gradient = jnp.nan_to_num(trees.flatten(by_input) * region.unit_at(z) + by_z)
        is_trusted = explores | (region.constraint.norm(z - best.z) <= reach)
        value = jnp.where(is_trusted & jnp.isfinite(value), value, -jnp.inf)
        probe = Probe(z=z, value=value, gradient=gradient, weight=jnp.ones_like(value))
        step_key = jax.random.fold_in(steps_key, state.num_steps)
        proposal, rule_state = rule.step(region, probe, state.rule_state, step_key)
        return _Climb(
            num_steps=state.num_steps + 1,
            z=region.project(proposal),
            rule_state=rule_state,
            top_z=jnp.where(value > state.top_value, z, state.top_z),
            top_value=jnp.maximum(value, state.top_value),
        )

    start = jnp.where(explores, random_point(region, start_key), best.z)
    first = _Climb(
        num_steps=jnp.int32(0),
        z=start,
        rule_state=rule.init(region, _STEPS),
        top_z=start,
        top_value=jnp.full_like(reach, -jnp.inf),
    )
    z = jax.lax.while_loop(lambda state: state.num_steps < _STEPS, step, first).top_z

    # Solving the best point again would teach nothing.
    is_new = region.constraint.norm(z - best.z) > region.radius / 1000
    return jnp.where(is_new, z, random_step(region, best.z, reach / 4, spare_key))
