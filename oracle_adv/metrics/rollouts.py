"""Rolling models out beside the solver, and noting how each rollout goes."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int, PyTree

from ..core import trees
from ..core.batches import batch_size
from ..core.unrolling import Output, State
from .stepping import Block, Stepper, block_lengths
from .yardstick import BLOW_UP_FACTOR, Gaps, PerStep, Yardstick

LONG_RUN = 10  # Blow-ups are looked for over this many horizons.

_KEPT_FRAMES = 8  # Of each clean rollout, to fit the measure to.


class Spectra(NamedTuple):
    """The mean power spectra over the second half of the horizon, of rollouts that stay bounded."""

    model: Float[np.ndarray, " modes"]
    solver: Float[np.ndarray, " modes"]


@dataclasses.dataclass(frozen=True)
class Rollouts:
    """One model's rollouts from a batch of starts. Column 0 of each curve is step 1.

    Attributes:
        sample: The clean input that each start is, or lies near.
        starts: The first states.
        error: The error of the worst output at each step, in the audit's measure. It is infinite
            from a blow-up on, and otherwise NaN from a failed solve on.
        correlation: That of the worst output with the solver's, at each step.
        drift: How far the worst output's mean is from the solver's, as a share of the spread.
        valid_steps: The steps before the model lost the solver, passed the limit on the error or
            blew up. It is the horizon if none of that happened, and NaN if the solver failed first.
            A model has lost the solver if an error is over the spread, or over a tenth of it at a
            correlation under 0.8.
        blow_up_step: The step at which the model blew up, or 0 if it did not within ten horizons.
        may_be_growth: Whether that was after the horizon, and the solver was growing so fast that
            it might be about as large by then.
        status: The status of the solver's first failure, or `OK`.
        spectra: The model's and the solver's, or `None` if there is no field or no such rollout.
    """

    sample: Int[np.ndarray, " batch"]
    starts: PyTree[np.ndarray]
    error: PerStep
    correlation: PerStep
    drift: PerStep
    valid_steps: Float[np.ndarray, " batch"]
    blow_up_step: Int[np.ndarray, " batch"]
    may_be_growth: Bool[np.ndarray, " batch"]
    status: Int[np.ndarray, " batch"]
    spectra: Spectra | None

    @property
    def worst_errors(self) -> Float[np.ndarray, " batch"]:
        """The largest error that was measured in each rollout, or NaN if none was."""
        return np.fmax.reduce(self.error, axis=1)


def soonest_first(*batches: Rollouts) -> Int[np.ndarray, " rows"]:
    """The rows of these batches together, from that which fails soonest. Errors break ties."""
    valid_steps = np.concatenate([batch.valid_steps for batch in batches])
    errors = np.concatenate([batch.worst_errors for batch in batches])
    return np.lexsort((-errors, valid_steps))


class Survey(NamedTuple):
    """What the solver's own rollouts look like.

    Attributes:
        targets: Some of their outputs, from all over the horizon, as one batch. It may be empty.
        extremes: The least and the largest value of each entry of an output, as a batch of two.
        first_status: The status of each start's first step.
    """

    targets: Output
    extremes: Output
    first_status: Int[np.ndarray, " batch"]


def survey(solver: Stepper, starts: State, horizon: int) -> Survey:
    """Rolls the solver out alone."""
    lengths = _lengths(solver, horizon)
    kept_every = -(-len(lengths) // _KEPT_FRAMES)
    targets, extremes, statuses = [], [], []
    for number, block in enumerate(solver.blocks(starts, lengths)):
        is_solved = block.status == 0
        solved = trees.take(block.outputs, is_solved)
        extremes = [jax.tree.map(_extremes_of, solved, *extremes)]
        statuses.append(block.status[:, 0])
        if number % kept_every == 0:
            targets.append(trees.take(block.outputs, (is_solved[:, -1], -1)))
    return Survey(trees.concatenate(targets), extremes[0], statuses[0])


def _extremes_of(*batches: np.ndarray) -> Float[np.ndarray, "2 ..."]:
    values = np.concatenate(batches, dtype=float)
    return np.stack([pick.reduce(values, initial=np.nan) for pick in (np.fmin, np.fmax)])


class Comparison(NamedTuple):
    """The result of `Course.compare`, by the models' names.

    Attributes:
        rollouts: Each model's rollouts.
        departures: The solver's own rollouts after each model's first step, if they were asked for.
    """

    rollouts: dict[str, Rollouts]
    departures: dict[str, Rollouts]


@dataclasses.dataclass(frozen=True)
class Course:
    """What all rollouts of an audit are compared with, and how.

    Attributes:
        solver: Makes the true rollouts.
        yardstick: Measures each step.
        horizon: The steps that are compared.
        max_error: The error at which a rollout stops being valid, or `None`.
    """

    solver: Stepper
    yardstick: Yardstick
    horizon: int
    max_error: float | None

    def compare(
        self,
        models: Mapping[str, Stepper],
        starts: State,
        sample: Int[np.ndarray, " batch"],
        *,
        departures: int = 0,
    ) -> Comparison:
        """Rolls the models out beside one rollout of the solver, and then further without it.

        From the first `departures` starts, the solver also takes over after each model's first
        step. How it then departs from its own rollout is what that one error leads to by itself.
        """
        lengths = _lengths(self.solver, self.horizon)
        beyond = block_lengths((LONG_RUN - 1) * self.horizon, self.solver.block_length)
        logs = {
            name: _Log(self, starts, sample, model.blocks(starts, lengths + beyond))
            for name, model in models.items()
        }
        first_starts, first_samples = trees.take((starts, sample), slice(departures))
        twins = {
            name: _Log(self, first_starts, first_samples, self._after(model, first_starts, lengths))
            for name, model in models.items()
            if departures
        }
        for truth in self.solver.blocks(starts, lengths):
            for log in logs.values():
                log.compare_with(truth)
            for log in twins.values():
                log.compare_with(trees.take(truth, slice(departures)))
        for log in logs.values():
            log.look_for_blow_ups()
        return Comparison(
            rollouts={name: log.result() for name, log in logs.items()},
            departures={name: log.result(is_solver=True) for name, log in twins.items()},
        )

    def lines(self, stepper: Stepper, start: State) -> Float[np.ndarray, "steps points"]:
        """One rollout along a line through space, for a picture. The start has a batch axis."""
        blocks = stepper.blocks(start, _lengths(self.solver, self.horizon))
        return np.concatenate([self.yardstick.lines(block.outputs)[0] for block in blocks])

    def _after(self, model: Stepper, starts: State, lengths: list[int]) -> Iterator[Block]:
        first = model.advance(starts, lengths[0])
        yield first
        yield from self.solver.blocks(first.states, lengths[1:])


def _lengths(solver: Stepper, horizon: int) -> list[int]:
    """The first step is a block of its own, since the solver may take over after it."""
    return [1, *block_lengths(horizon - 1, solver.block_length)]


class _Log:
    """Follows one model's rollouts, as their blocks come."""

    def __init__(self, course: Course, starts: State, sample: np.ndarray, blocks: Iterable[Block]):
        self.course = course
        self.starts = starts
        self.sample = sample
        self.blocks = iter(blocks)
        self.steps = 0
        self.gaps: list[Gaps] = []
        self.spectra: list[Spectra] = []
        self.blow_up_step = np.zeros(batch_size(starts, "xs"), int)
        self.status = np.zeros(len(self.blow_up_step), np.int32)
        # From a changed start the solver may go further than from any clean one.
        self.solver_sizes = np.ones((len(self.status), len(course.yardstick.ranges)))
        self.solver_peaks: dict[int, np.ndarray] = {}  # In each block, by the step that ends it.

    def compare_with(self, truth: Block) -> None:
        block, yardstick = next(self.blocks), self.course.yardstick
        reached = np.fmax.reduce(yardstick.sizes(truth.outputs), axis=1)
        self.solver_sizes = np.fmax(self.solver_sizes, reached)
        self._note_blow_ups(block)
        self.solver_peaks[self.steps] = reached
        length = truth.status.shape[1]
        first_failure = truth.status[np.arange(len(self.status)), (truth.status != 0).argmax(1)]
        self.status = np.where(self.status == 0, first_failure, self.status)

        # Every block gets the same shape, so that the measure is compiled once.
        steps = (slice(None), np.minimum(np.arange(self.course.solver.block_length), length - 1))
        gaps = yardstick.compare(*trees.take((block.outputs, truth.outputs), steps))
        self.gaps.append(trees.take(gaps, (slice(None), slice(length))))

        is_bounded = (self.blow_up_step == 0) & (self.status == 0)
        if 2 * self.steps > self.course.horizon and is_bounded.any():
            last = trees.take((block.outputs, truth.outputs), (is_bounded, -1))
            ours, theirs = map(yardstick.spectra, last)
            if ours is not None and theirs is not None:
                self.spectra.append(Spectra(ours.mean(axis=0), theirs.mean(axis=0)))

    def look_for_blow_ups(self) -> None:
        while not self.blow_up_step.all() and (block := next(self.blocks, None)) is not None:
            self._note_blow_ups(block)

    def _note_blow_ups(self, block: Block) -> None:
        has_blown_up = self.course.yardstick.has_blown_up(block.outputs, self.solver_sizes)
        is_new = has_blown_up.any(axis=1) & (self.blow_up_step == 0)
        self.blow_up_step[is_new] = self.steps + 1 + has_blown_up.argmax(axis=1)[is_new]
        self.steps += has_blown_up.shape[1]

    def _may_be_growth(self) -> Bool[np.ndarray, " batch"]:
        """Extrapolates the solver's growth in the second half of the horizon to each blow-up."""
        horizon, peaks = self.course.horizon, self.solver_peaks
        middle = max(step for step in peaks if step <= max(1, horizon / 2))
        early = np.fmax.reduce([peak for step, peak in peaks.items() if step <= middle])
        late = np.fmax.reduce(list(peaks.values()))
        further_steps = (self.blow_up_step - horizon)[:, None]
        with np.errstate(all="ignore"):
            expected = late * (late / early) ** (further_steps / (horizon - middle))
        is_near = expected > BLOW_UP_FACTOR / 2 * self.solver_sizes
        return (is_near & (further_steps > 0)).any(axis=1)

    def result(self, *, is_solver: bool = False) -> Rollouts:
        """With `is_solver`, what looks like a blow-up is a failed solve, and nothing is known."""
        horizon, max_error = self.course.horizon, self.course.max_error
        gaps = jax.tree.map(lambda *blocks: np.concatenate(blocks, axis=1), *self.gaps)
        blow_up_step = self.blow_up_step[:, None]
        has_blown_up = (blow_up_step > 0) & (blow_up_step <= np.arange(1, horizon + 1))
        lost = np.nan if is_solver else np.inf
        error = np.where(has_blown_up, lost, gaps.error)

        has_failed = np.isinf(error) | gaps.is_lost
        if max_error is not None:
            has_failed |= error > max_error
        has_ended = has_failed | np.isnan(error)
        end = has_ended.argmax(axis=1)
        valid_steps = np.where(has_failed[np.arange(len(end)), end], end, np.nan)
        spectra = None
        if self.spectra:
            spectra = Spectra(*np.mean(self.spectra, axis=0))
        return Rollouts(
            sample=self.sample,
            starts=self.starts,
            error=error,
            correlation=np.where(has_blown_up, np.nan, gaps.correlation),
            drift=np.where(has_blown_up, lost, gaps.drift),
            valid_steps=np.where(has_ended.any(axis=1), valid_steps, horizon),
            blow_up_step=self.blow_up_step,
            may_be_growth=self._may_be_growth(),
            status=self.status,
            spectra=spectra,
        )
