"""One model's guided search, as an audit runs it: on one batch of inputs after another."""

import jax
import numpy as np
from jaxtyping import Float, PRNGKeyArray, PyTree

from ..attacks.result import AttackResult
from ..core import trees
from ..core.keys import sample_keys
from ..core.output_errors import Against
from ..core.status import Status
from ..execution.snapshots import values_only
from ..learning.climbing import Points
from ..learning.guided import Guide, best_earlier_points, choose_guide
from ..learning.pairs import Pairs, earlier_evaluations
from ..learning.regions import Regions
from ..learning.trials import Trials, rows_where
from ..metrics.scores import Cases, worst_of_each
from ..oracles.error_operator import ErrorOperator, Evaluation, prepare_operator
from ..oracles.labels import Labelled
from .attacks import Screening
from .clean import Clean
from .gradient_search import WorstOutput
from .limits import Limits
from .sampling import Design, designed_points
from .setup import Indices, Setup
from .stopping import Stopping
from .stored import stored_before

_MOST_AIMS = 8  # Beyond this many outputs, several share one climb.


class Pursuit:
    """Holds one model's stand-in and worst cases, and solves nothing more once the model fails.

    Args:
        name: The model's name in the setup.
        setup: The models, the oracle and the inputs.
        limits: The audit's limits.
        clean: What the clean inputs showed.
        stopping: Says when the model has failed, and when the search has levelled off.
        key: A random key. Models that share it share their random changes, and so those solves.

    Attributes:
        worst: The worst case so far at or around each clean input.
        is_out_of_room: Whether a limit on the time or the solves has stopped the search.
    """

    def __init__(
        self,
        name: str,
        setup: Setup,
        limits: Limits,
        clean: Clean,
        stopping: Stopping,
        key: PRNGKeyArray,
    ):
        self._model, self._clean_cases = setup.models[name], clean.cases[name]
        self._setup, self._limits, self._clean, self._stopping = setup, limits, clean, stopping
        self._random_key, self._guide_key = jax.random.split(key)
        with values_only(setup.xs):
            error = ErrorOperator(self._model, setup.oracle, clean.judge.output_scale)
            self._error = prepare_operator(error, setup.xs)
        self._objective = WorstOutput.of_all(clean.judge.measure)
        self._guide: Guide | None = None
        self._stored: Evaluation | None = None
        self._samples: Indices = np.zeros(0, int)
        self._trials: Trials
        self._random_counts = np.zeros(setup.num_inputs, int)
        self._random: Cases | None = None
        self._screened: list[tuple[Cases, np.ndarray]] = []
        self.worst = self._clean_cases
        self.is_out_of_room = False

    @property
    def has_failed(self) -> bool:
        """Whether the model's output was not finite somewhere, or an error is above the limit."""
        scores = self.worst.scores
        return bool(scores.overflows.any()) or self._stopping.has_failed(scores.errors)

    @property
    def rounds(self) -> int:
        """The points at each input of the present batch, the clean one among them."""
        return len(self._trials)

    @property
    def num_random(self) -> int:
        """The most random changes that any input has had."""
        return int(self._random_counts.max())

    @property
    def has_levelled_off(self) -> bool:
        """Whether more rounds on the present batch have stopped finding larger errors."""
        return not self._trials.active.any() or self._stopping.has_levelled_off(self._trials.values)

    @property
    def is_decided(self) -> bool:
        """Whether more solves would not change the verdict."""
        if self.has_failed or not self._trials.active.any():
            return True
        largest = float(np.fmax.reduce(self.worst.scores.error))
        return self.has_levelled_off and not self._stopping.can_still_fail(largest)

    @property
    def screening(self) -> Screening | None:
        """What the screening and the random changes found, or `None` if there were none."""
        if self._random is None or not self._screened:
            return None
        worst, status = trees.concatenate(self._screened)
        worst, status = trees.take((worst, status), np.argsort(worst.sample))
        return Screening(random=self._random, worst=worst, status=status)

    @property
    def failed_share(self) -> float:
        """The share of the present batch's changed inputs at which the oracle failed."""
        return float(self._trials.num_rejected.mean()) / max(self.rounds - 1, 1)

    def result(self) -> AttackResult:
        """What the search found around the present batch."""
        return self._trials.result()

    def turn_to(self, samples: Indices) -> None:
        """Makes these inputs the present batch, each with its worst case so far."""
        if np.array_equal(samples, self._samples):
            return
        setup, self._samples = self._setup, samples
        regions = Regions(
            setup.constraint_at(samples),
            setup.inputs_at(samples),
            setup.radii[samples],
            setup.chunk_size,
            setup.devices,
        )
        clean, worst = self._clean_cases.at(samples), self.worst.at(samples)
        self._trials = Trials(
            regions, self._error, self._objective, history=True, solved=_solves_of(clean)
        )
        if np.any(worst.scores.badness > clean.scores.badness):
            self._trials.add_solved(worst.inputs, _solves_of(worst))
        if self._guide is not None:
            self._guide.turn_to(self._trials)

    def screen(self, samples: Indices, rounds: int) -> None:
        """Gives a new batch its first rounds."""
        self.turn_to(samples)
        self._begin(stage="screening")
        self.climb(max(rounds, self.rounds + 1), stage="screening")
        if self.rounds > 1:
            # So few solves may often fail by chance. It is a gap only if all of them did.
            is_blind = self._trials.num_rejected == self.rounds - 1
            status = np.where(is_blind, self._trials.status, np.int32(Status.OK))
            self._screened.append((self.worst.at(samples), status))

    def _begin(self, stage: str) -> None:
        """Solves one smooth random change of each input, and any better one from the store."""
        if not self._can_go_on():
            return
        trials = self._trials
        self._solve(trials.regions.random_points(self._random_keys()), stage, is_random=True)
        if self._guide is None and self._can_go_on():
            self._stored = self._read_store()
        if self._stored is not None and self._can_go_on():
            known, is_better = best_earlier_points(trials, self._stored)
            if is_better.any():
                others = trials.regions.random_points(self._random_keys())
                self._solve(rows_where(is_better, known, others), stage)

    def wander(self, design: Design, max_rounds: int) -> None:
        """Like `climb`, with the design's random changes. They find what no stand-in expects."""
        while self.rounds < max_rounds and self._can_go_on():
            numbers = self._random_counts[self._samples]
            regions, keys = self._trials.regions, self._random_keys()
            zs = designed_points(regions, design, self._samples, numbers, keys)
            self._solve(zs, stage="random changes", is_random=True)

    def climb(self, max_rounds: int, stage: str = "the attack") -> None:
        """Solves what the stand-in proposes, until the batch has had so many rounds."""
        if self.rounds >= max_rounds or not self._can_go_on():
            return
        if self._guide is None:
            self._guide = self._make_guide()
        for zs in self._guide.proposals(max_rounds):
            if self._can_go_on():  # The stand-in may have used up the time.
                self._solve(zs, stage)
            if not self._can_go_on(will_solve=self.rounds < max_rounds):
                return

    def _can_go_on(self, *, will_solve: bool = True) -> bool:
        num_active = int(self._trials.active.sum())
        if self.has_failed or not num_active:
            return False
        if will_solve and num_active > self._limits.solves_left():
            self.is_out_of_room = True
        return not self.is_out_of_room

    def _solve(self, zs: Points, stage: str, *, is_random: bool = False) -> None:
        was_active = self._trials.active
        self._trials.add(zs)
        self._limits.record(stage, int(was_active.sum()))
        found = self._trials.recent[-1].evaluation
        pairs = Labelled(model_inputs=found.model_input, labels=found.target, status=found.status)
        cases = self._clean.judge.compare(self._samples, found.input, pairs, found.prediction)
        cases = trees.take(cases, was_active)
        self.worst = worst_of_each(self.worst, cases)
        if is_random:
            self._random = cases if self._random is None else worst_of_each(self._random, cases)
            self._random_counts[self._samples] += 1

    def _random_keys(self) -> PRNGKeyArray:
        """A key for each input of the batch, which is new for each round."""
        key = jax.random.fold_in(self._random_key, int(self._random_counts.sum()))
        return sample_keys(jax.random.fold_in(key, self.rounds), len(self._samples))

    def _read_store(self) -> Evaluation | None:
        """Each of several processes would read its own pairs, so those read none."""
        account = self._limits.account
        if not account.counts_calls:
            return None
        return earlier_evaluations(
            self._error,
            None,
            self._trials.clean.evaluation,
            chunk_size=self._setup.chunk_size,
            stored=stored_before(self._setup.oracle, account.ledger, self._trials.recent[-1]),
        )

    def _make_guide(self) -> Guide:
        cases = self._clean_cases
        others = trees.take(cases, cases.ok & ~np.isin(cases.sample, self._samples))
        earlier = Pairs(others.inputs, others.predictions, others.labels)
        if self._stored is not None:
            earlier = trees.concatenate([earlier, Pairs.of(self._stored)])
        return choose_guide(
            self._model,
            self._trials,
            earlier if earlier.size else None,
            self._guide_key,
            scale=_learning_scale(self._clean),
            aims=self._objective.in_groups(_MOST_AIMS),
        )


def _solves_of(cases: Cases) -> Labelled:
    """The oracle's part of some cases. It succeeded where only the model failed."""
    status = np.where(cases.scores.overflows, np.int32(Status.OK), cases.status)
    return Labelled(model_inputs=cases.model_inputs, labels=cases.labels, status=status)  # pyright: ignore


def _learning_scale(clean: Clean) -> PyTree[Float[np.ndarray, "..."]]:
    """Divisors for one output, with which a stand-in weighs the outputs as the measure does.

    In the user's own units, it would learn only the output with the largest numbers.
    """
    measure, like = clean.judge.measure, trees.take(clean.targets, 0)
    given = 1 if clean.judge.output_scale is None else clean.judge.output_scale
    scale = jax.tree.map(np.array, trees.broadcast_like(given, like, "output_scale"))
    scaled = jax.tree.map(lambda targets, divisors: targets / divisors[None], clean.targets, scale)
    leaves = jax.tree.leaves(scale)
    for part, kind, divisor in zip(measure.parts, measure.kinds, measure.divisors, strict=True):
        if kind in (Against.RELATIVE, Against.FUNCTION):
            divisor = np.std(part.of(scaled), dtype=float) or 1
        leaves[part.leaf][tuple(slice(*span) for span in part.ranges)] *= divisor
    return trees.cast(scale, trees.dtype_of(like))
