"""Making jobs of samples, and outcomes of their results. An error fails only its own sample."""

import collections
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree

from ..core import integers
from ..oracles.ledger import Outcome
from ..oracles.memory import Deliver, Lost, Sample
from ..storage.solves import Failed
from .failures import input_digest
from .outputs import WrongShape, split_result
from .states import Saved, States
from .workers import AbstractWorkers, Finished, Job, Result

Review = Callable[[PyTree], Outcome]

_NOT_TRIED_ALONE = Lost("an error in its batch, and `max_solves` left no call to try it alone.")


class _Call(NamedTuple):
    """A job, and the index of the sample in each of its rows, or `None` for a filler."""

    job: Job
    indices: list[int | None]


class Caller:
    """Calls a user's functions for samples, which go by their indices throughout.

    Attributes:
        workers: Where the functions run.
        batched: Whether they take a batch.
        dtype: What they are given, or `None` for the samples' own.
        last_traceback: That of the latest exception in one of them.
    """

    def __init__(self, workers: AbstractWorkers, *, batched: bool, dtype: np.dtype | None):
        self.workers = workers
        self.batched = batched
        self.dtype = dtype
        self.last_traceback = ""

    def call(
        self,
        name: str,
        arguments: dict[int, tuple[Sample, ...]],
        review: Review,
        deliver: Deliver,
        *,
        states: States | None = None,
        max_calls: int | None = None,
    ) -> int:
        """Calls a function with each sample's arguments. `record` puts its states in `states`.

        If a batched call fails, each of its samples is tried alone, as far as `max_calls` allows.
        It returns how many were.
        """

        def call_for(group: list[int]) -> _Call:
            columns = zip(*(arguments[index] for index in group), strict=True)
            return _Call(Job(name, tuple(map(self.outward, columns))), list(group))

        def keep_state(call: _Call, result: Result) -> None:
            if states is not None and result.state is not None:
                inputs = [arguments[index][0] for index in call.indices if index is not None]
                for position, x in enumerate(inputs):
                    saved = Saved(result.state, inputs, position)
                    states.setdefault(input_digest(x), []).append(saved)

        groups = self._groups(list(arguments))
        suspects = self._run(list(map(call_for, groups)), review, deliver, keep_state)
        retried = suspects if max_calls is None else suspects[: max_calls - len(arguments)]
        if len(retried) < len(suspects):
            deliver(dict.fromkeys(suspects[len(retried) :], _NOT_TRIED_ALONE))
        self._run([call_for([index]) for index in retried], review, deliver, keep_state)
        return len(retried)

    def call_with_states(
        self,
        name: str,
        saved: dict[int, Saved],
        vectors: list[Sample],
        review: Review,
        deliver: Deliver,
    ) -> list[int]:
        """Calls a derivative, and returns the samples that need a new state of their own.

        A batched state fits only the samples that were solved together, so they stay together.
        Those that are not asked for get a vector of zeros.
        """
        uses: collections.Counter = collections.Counter()
        groups: dict[tuple, dict[int, int]] = {}  # The index at each position of one call.
        for index, (state, _, position) in saved.items():
            groups.setdefault((state, uses[state, position]), {})[position] = index
            uses[state, position] += 1

        calls = []
        for group in groups.values():
            first = next(iter(group.values()))
            state, inputs, _ = saved[first]
            indices = [group.get(position) for position in range(len(inputs))]
            zeros = jax.tree.map(np.zeros_like, vectors[first])
            rows = [zeros if index is None else vectors[index] for index in indices]
            job = Job(name, (self.outward(inputs), self.outward(rows)), state)
            calls.append(_Call(job, indices))
        return self._run(calls, review, deliver, on_success=lambda call, result: None)

    def _groups(self, indices: list[int]) -> list[list[int]]:
        """A batch is shared between the workers, unless their number is unknown."""
        count = self.workers.count
        if not self.batched or count is None or len(indices) <= count:
            return [[index] for index in indices]
        return [group.tolist() for group in np.array_split(indices, count)]

    def _run(
        self,
        calls: list[_Call],
        review: Review,
        deliver: Deliver,
        on_success: Callable[[_Call, Result], None],
    ) -> list[int]:
        """Delivers the outcomes of the calls, and returns the samples whose failure is in doubt."""
        suspects = []

        def settle(finished: Finished) -> None:
            outcomes = {}
            for number, result in finished.items():
                job, indices = call = calls[number]
                found = self._outcomes_of(result, len(indices), review)
                if isinstance(found, Failed):
                    has_lost_state = result.is_lost and job.state is not None and job.state.is_lost
                    if len(indices) > 1 or has_lost_state:
                        suspects.extend(index for index in indices if index is not None)
                        continue
                    found = [found]
                else:
                    on_success(call, result)
                pairs = zip(indices, found, strict=True)
                outcomes.update({index: outcome for index, outcome in pairs if index is not None})
            if outcomes:
                deliver(outcomes)

        self.workers.run([call.job for call in calls], settle)
        return suspects

    def _outcomes_of(self, result: Result, count: int, review: Review) -> list[Outcome] | Failed:
        """The outcome for each row of one call, or the failure of the whole."""
        if result.error is not None:
            self.last_traceback = result.traceback
            return Lost(result.error) if result.is_lost else Failed(result.error)
        try:
            outputs = split_result(result.output, count, batched=self.batched)
        except Exception as error:  # Converting a user's objects runs their code.
            return Failed(f"{type(error).__name__}: {error}")
        outcomes = list(map(review, outputs))
        return outcomes[0] if isinstance(outcomes[0], WrongShape) else outcomes

    def outward(self, samples: list[Sample] | tuple[Sample, ...]) -> PyTree:
        """The user's own copy, which they may overwrite."""

        def join(*leaves: np.ndarray) -> np.ndarray:
            dtype = None if integers.is_integer(leaves[0]) else self.dtype
            return np.array(leaves if self.batched else leaves[0], dtype)

        return jax.tree.map(join, *samples)
