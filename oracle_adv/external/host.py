"""Answering JAX's requests with a user's NumPy functions: in batches, and with failures kept."""

import collections
import enum
import functools
import threading

import jax
import numpy as np
from jaxtyping import Bool, Int, PyTree

from ..core import trees
from ..core.batches import finite_rows
from ..core.rounding_log import KeepsRoundingLog, RoundingLog
from ..core.status import Status
from ..oracles.ledger import Outcome
from ..oracles.memory import REFUSED, Deliver, Lost, Sample, SolveMemory
from ..storage.solves import Failed, Solved
from .ahead import SolvedAhead
from .calls import Caller, Review
from .failures import FailureLog, input_digest
from .outputs import NONFINITE, OutputMask, review, review_gradient, stack_outputs
from .states import RecentStates, Saved, States
from .workers import Functions

Batch = PyTree[np.ndarray]
Mask = Bool[np.ndarray, " batch"]
Statuses = Int[np.ndarray, " batch"]

_MOST_TRIED = 8  # Samples that are tried in order to learn the shape of the output.


class Request(enum.Enum):
    """What JAX can ask of the host. `RECORD` is a solve whose state the derivatives will need."""

    SOLVE = "solve"
    RECORD = "record"
    VJP = "vjp"
    JVP = "jvp"


class Host(KeepsRoundingLog):
    """The mutable side of an `ExternalOracle`, which works on NumPy batches.

    Attributes:
        caller: Calls the user's functions.
        memory: What remembers the solves. It is `None` for a model, whose calls are not paid for.
        failures: The latest errors.
        states: The latest states, for derivatives that take one.
        rounding: What the results were before they were rounded.
    """

    def __init__(self, caller: Caller, memory: SolveMemory | None, noise: float = 0.0):
        self.caller = caller
        self.memory = memory
        self.failures = FailureLog()
        self.states = RecentStates()
        self.rounding = RoundingLog(noise)
        self._lock = threading.RLock()  # XLA may make two calls at once.
        self._outputs: dict[str, PyTree] = {}  # One output for each shape of input.
        self._ahead = SolvedAhead()

    @property
    def functions(self) -> Functions:
        return self.caller.workers.functions

    @property
    def keeps_states(self) -> bool:
        """Whether there are derivatives that take the state of their solve."""
        _, record, vjp, jvp = self.functions
        return record is not None and (vjp is not None or jvp is not None)

    def known_output(self, x: PyTree) -> PyTree | None:
        """Arrays that are shaped like the output for x, if one has been seen."""
        return self._outputs.get(str(trees.shapes(x)))

    def note_output(self, x: PyTree, output: PyTree) -> None:
        """Remembers the shape of the output for inputs shaped like x."""
        self._outputs[str(trees.shapes(x))] = output

    def find_output(self, xs: Batch, mask: OutputMask | None, width: int) -> None:
        """Learns the shape of the output by solving `width` samples, and more if all those fail."""
        if self.known_output(trees.take(xs, 0)) is not None:
            return
        rows = np.flatnonzero(finite_rows(xs))[: max(width, _MOST_TRIED)]
        returned = []  # An output that is not finite has a shape too.

        def check(output: PyTree) -> Outcome:
            returned.append(output)
            return review(output, None, mask)

        with self._lock:
            ahead, tried = SolvedAhead(is_repeat=self._is_repeating), 0
            while not returned and tried < len(rows):
                inputs = _samples(xs, rows[tried : tried + width])
                found = self._outcomes_of(
                    inputs, check, ahead.states if self.keeps_states else None
                )
                ahead.outcomes.update(zip(map(input_digest, inputs), found, strict=True))
                tried += len(inputs)
            if returned:
                valid = [y.output for y in ahead.outcomes.values() if isinstance(y, Solved)]
                self.note_output(trees.take(xs, 0), (valid or returned)[0])
                self._ahead = ahead
            elif tried:
                error = RuntimeError(
                    f"The solver failed on all {tried} samples that were tried, so the shape of "
                    f"its output is unknown. On sample {rows[0]}, "
                    f"{self.failures.last_error(trees.take(xs, rows[0]))}"
                )
                error.add_note(self.caller.last_traceback)
                raise error

    def answer(
        self,
        request: Request,
        wanted: Mask,
        xs: Batch,
        *more: Batch,
        like: PyTree,
        mask: OutputMask | None,
    ) -> tuple[Batch, Statuses]:
        """The results for a batch, each shaped like `like`, and their statuses.

        Rows that are not wanted, or not finite, never reach the user's functions. For a derivative,
        `more` is the mask of the rows whose solve succeeded, and then the vectors.
        """
        is_derivative = request in (Request.VJP, Request.JVP)
        if request is Request.VJP:
            check, missing = functools.partial(review_gradient, like=like), np.nan
        else:
            check, missing = functools.partial(review, like=like, mask=mask), 0.0
        with self._lock:
            if is_derivative:
                solved, vectors = more
                rows = np.flatnonzero(wanted & solved & finite_rows(vectors))
                inputs, vectors = _samples(xs, rows), _samples(vectors, rows)
                outcomes = self._differentiate(request.value, inputs, vectors, check, mask)
            else:
                rows = np.flatnonzero(wanted & finite_rows(xs))
                record = request is Request.RECORD and self.keeps_states
                outcomes = self._solve(_samples(xs, rows), check, record=record)

        outputs = {}
        status = np.full(len(wanted), Status.INVALID_INPUT, np.int32)
        for row, outcome in zip(rows.tolist(), outcomes, strict=True):
            if isinstance(outcome, Solved):
                outputs[row], status[row] = outcome.output, Status.OK
            else:
                status[row] = Status.NONFINITE if outcome == NONFINITE else Status.FAILED
        if is_derivative:
            status[status != Status.OK] = Status.GRADIENT_FAILED
        elif outputs:
            results = jax.tree.map(_stack_without_gaps, *outputs.values())
            self.rounding.note(results, trees.dtype_of(like))
        return stack_outputs(outputs, len(wanted), like, missing=missing), status

    @property
    def _is_repeating(self) -> bool:
        return self.memory is not None and self.memory.repeats

    def _solve(self, inputs: list[Sample], check: Review, *, record: bool) -> list[Outcome]:
        states = self.states.start_batch() if record else None
        outcomes = self._ahead.take(inputs, states, is_repeat=self._is_repeating)
        for index, outcome in outcomes.items():
            if isinstance(outcome, Solved):  # The shape that it must have was not known then.
                outcomes[index] = check(outcome.output)
                self._report("forward", inputs[index], outcomes[index])
        rest = [index for index in range(len(inputs)) if index not in outcomes]
        found = self._outcomes_of([inputs[index] for index in rest], check, states)
        outcomes.update(zip(rest, found, strict=True))
        return [outcomes[index] for index in range(len(inputs))]

    def _outcomes_of(
        self, inputs: list[Sample], check: Review, states: States | None
    ) -> list[Outcome]:
        """Recalls or solves each input. Given `states`, it puts the state of each solve there."""
        solved_now: dict[int, Outcome] = {}

        def solve(indices: list[int], keep: Deliver) -> None:
            def deliver(finished: dict[int, Outcome]) -> None:
                keep(finished)
                solved_now.update(finished)
                for index, outcome in finished.items():
                    self._report("forward", inputs[index], outcome)

            name = "forward" if states is None else "record"
            arguments = {index: (inputs[index],) for index in indices}
            max_calls = None if self.memory is None else self.memory.calls_left
            tried_twice = self.caller.call(
                name, arguments, check, deliver, states=states, max_calls=max_calls
            )
            if tried_twice and self.memory is not None:
                self.memory.count(tried_twice)

        if self.memory is None:
            solve(list(range(len(inputs))), keep=lambda finished: None)
            return [solved_now[index] for index in range(len(inputs))]

        needs_states = states is not None
        outcomes = self.memory.outcomes_of(inputs, solve, review=check, needs_states=needs_states)
        for index, outcome in enumerate(outcomes):
            if index not in solved_now:
                self._report("forward", inputs[index], outcome)
        return outcomes

    def _differentiate(
        self,
        name: str,
        inputs: list[Sample],
        vectors: list[Sample],
        check: Review,
        mask: OutputMask | None,
    ) -> list[Outcome]:
        outcomes: dict[int, Outcome] = {}

        def deliver(finished: dict[int, Outcome]) -> None:
            outcomes.update(finished)
            for index, outcome in finished.items():
                self._report(name, inputs[index], outcome)

        if self.keeps_states:
            saved = self._states_of(inputs, mask)
            for index in self.caller.call_with_states(name, saved, vectors, check, deliver):
                for (alone,) in self._record_again([inputs[index]], mask).values():
                    self.caller.call_with_states(name, {index: alone}, vectors, check, deliver)
        else:
            arguments = dict(enumerate(zip(inputs, vectors, strict=True)))
            self.caller.call(name, arguments, check, deliver)
        no_state = Lost("the loss of its state.")
        return [outcomes.get(index, no_state) for index in range(len(inputs))]

    def _states_of(self, inputs: list[Sample], mask: OutputMask | None) -> dict[int, Saved]:
        """The state of each input, by index. Those that are no longer there are solved again."""
        digests = list(map(input_digest, inputs))
        counts = collections.Counter(digests)
        states = {digest: self.states.use(digest) for digest in counts}
        # Many vectors at one input would share its state, and so take a call each. A batched model
        # is quicker if it is run again on copies of that input.
        wants_copies = self.memory is None and self.caller.batched
        missing = [
            x
            for x, digest in zip(inputs, digests, strict=True)
            if len(states[digest]) < (counts[digest] if wants_copies else 1)
        ]
        if missing:
            if not wants_copies:
                missing = list({input_digest(x): x for x in missing}.values())
            states |= self._record_again(missing, mask)
            self.states.start_batch().update(states)

        saved = {}
        for index, digest in enumerate(digests):
            counts[digest] -= 1
            if states[digest]:
                saved[index] = states[digest][counts[digest] % len(states[digest])]
        return saved

    def _record_again(self, inputs: list[Sample], mask: OutputMask | None) -> States:
        states: States = {}
        self._outcomes_of(inputs, functools.partial(review, like=None, mask=mask), states)
        return states

    def _report(self, name: str, x: Sample, outcome: Outcome) -> None:
        """Logs a failure. NaN has a status of its own, and a driver reports its own limit."""
        if not isinstance(outcome, Failed):
            return
        cause = outcome.cause
        has_own_store = self.memory is not None and self.memory.store_path is not None
        if name == "forward" and has_own_store and not isinstance(outcome, Lost):
            cause += " The store keeps this failure until you pass `retry_failures=True`."
        self.failures.report(name, x, cause, is_quiet=outcome in (NONFINITE, REFUSED))


def _stack_without_gaps(*rows: np.ndarray) -> np.ndarray:
    """Stacks outputs. A valid value stands in for missing entries, so they widen no range."""
    values = np.array(rows)
    is_valid = np.isfinite(values)
    if is_valid.all() or not is_valid.any():
        return values
    return np.where(is_valid, values, values[is_valid][0])


def _samples(batch: Batch, rows: Int[np.ndarray, " rows"]) -> list[Sample]:
    leaves, structure = jax.tree.flatten(batch)
    return [structure.unflatten([leaf[row, ...] for leaf in leaves]) for row in rows]
