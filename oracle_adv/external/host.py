"""Running a user's NumPy functions for JAX: in batches, in parallel, and with failures kept."""

import dataclasses
import enum
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Int, PyTree

from ..core import trees
from ..core.batches import finite_rows
from ..core.status import Status
from .failures import FailureLog, describe_error, input_digest

Batch = PyTree[np.ndarray]
Rows = Int[np.ndarray, " rows"]
Mask = Bool[np.ndarray, " batch"]
Statuses = Int[np.ndarray, " batch"]

_MOST_TRIED = 8  # Samples that are tried in order to learn the shape of the output.


class Functions(NamedTuple):
    """A user's solver. `record` is `forward` with a state, which the derivatives take last."""

    forward: Callable
    record: Callable | None
    vjp: Callable | None
    jvp: Callable | None


class Request(enum.Enum):
    """What JAX can ask of the host. `RECORD` is a solve whose state the derivatives will need."""

    SOLVE = "solve"
    RECORD = "record"
    VJP = "vjp"
    JVP = "jvp"


class _Solved(NamedTuple):
    output: Batch
    state: Any


@dataclasses.dataclass
class _Recording:
    """The states of one batch by the digests of their inputs, and whether any has been used."""

    states: dict[bytes, Any] = dataclasses.field(default_factory=dict)
    is_used: bool = False


class _Recordings:
    """The states of the latest batches. They may be large, so each device keeps only one batch."""

    def __init__(self):
        self._batches: list[_Recording] = []

    def start(self) -> _Recording:
        """Makes room for a new batch, at the cost of one that was differentiated if possible."""
        if len(self._batches) >= jax.local_device_count():
            used = [index for index, batch in enumerate(self._batches) if batch.is_used]
            del self._batches[used[0] if used else 0]
        self._batches.append(_Recording())
        return self._batches[-1]

    def find(self, key: bytes) -> _Recording | None:
        """The latest batch that has the state of this input."""
        return next((batch for batch in reversed(self._batches) if key in batch.states), None)


class Host:
    """The mutable side of an `ExternalOracle`, which works on NumPy batches."""

    def __init__(
        self,
        functions: Functions,
        *,
        batched: bool,
        dtype: np.dtype | None,
        timeout: float | None,
        workers: int,
    ):
        self.functions = functions
        self.batched = batched
        self.dtype = dtype
        self.timeout = timeout
        self.workers = workers
        self.failures = FailureLog()
        self._lock = threading.RLock()  # XLA may make two calls at once.
        self._outputs: dict[str, PyTree] = {}  # One output for each shape of input.
        self._solved_ahead: dict[bytes, _Solved] = {}  # By `find_output`.
        self._batches_since = 0  # That solve serves only the next batch of each device.
        self._recordings = _Recordings()

    def known_output(self, x: PyTree) -> PyTree | None:
        """Arrays that are shaped like the output for x, if one has been seen."""
        return self._outputs.get(str(trees.shapes(x)))

    def note_output(self, x: PyTree, output: PyTree) -> None:
        """Remembers the shape of the output for inputs shaped like x."""
        self._outputs[str(trees.shapes(x))] = output

    def find_output(self, xs: Batch) -> None:
        """Learns the shape of the output, by solving the first sample that works."""
        if self.known_output(trees.take(xs, 0)) is not None:
            return
        errors = {}
        for row in np.flatnonzero(finite_rows(xs))[:_MOST_TRIED]:
            x = trees.take(xs, [row])
            try:
                solved = self._solve(x, record=True)
            except Exception as error:
                errors[row] = error
                continue
            self._solved_ahead = {input_digest(x): solved}
            self._batches_since = 0
            self.note_output(trees.take(x, 0), trees.take(solved.output, 0))
            return
        if errors:
            row = min(errors)
            raise RuntimeError(
                f"The solver failed on all {len(errors)} samples that were tried, so the shape of "
                f"its output is unknown. On sample {row} it raised {describe_error(errors[row])}"
            ) from errors[row]

    def answer(
        self, request: Request, wanted: Mask, xs: Batch, *more: Batch, like: PyTree
    ) -> tuple[Batch, Statuses]:
        """The results for a batch, each shaped like `like`, and their statuses.

        Rows that are not wanted, or not finite, never reach the user's functions. For a derivative,
        `more` is the mask of the rows whose solve succeeded, and then the vectors.
        """
        with self._lock:
            if request in (Request.VJP, Request.JVP):
                return self._differentiate(request, wanted, xs, *more, like=like)
            return self._solve_batch(wanted, xs, like, record=request is Request.RECORD)

    def _solve_batch(
        self, wanted: Mask, xs: Batch, like: PyTree, *, record: bool
    ) -> tuple[Batch, Statuses]:
        keeps_states = record and self.functions.record is not None
        recording = self._recordings.start() if keeps_states else _Recording()

        def job(rows: Rows) -> Batch:
            x = trees.take(xs, rows)
            key = input_digest(x) if keeps_states or self._solved_ahead else b""
            solved = self._solved_ahead.pop(key, None) or self._solve(x, record=record)
            if keeps_states:
                recording.states[key] = solved.state
            return solved.output

        results = self._run_rows("forward", job, xs, wanted & finite_rows(xs), like)
        self._batches_since += 1
        if self._batches_since >= jax.local_device_count():
            self._solved_ahead = {}
        return results

    def _differentiate(
        self,
        request: Request,
        wanted: Mask,
        xs: Batch,
        solved: Mask,
        vectors: Batch,
        *,
        like: PyTree,
    ) -> tuple[Batch, Statuses]:
        derivative: Any = self.functions.vjp if request is Request.VJP else self.functions.jvp
        valid = wanted & solved & finite_rows(vectors)
        vectors = jax.tree.map(np.nan_to_num, vectors)
        solved_again = {}

        def state_of(x: Batch) -> Any:
            key = input_digest(x)
            recording = self._recordings.find(key)
            if recording is None:
                solved_again[key] = self._solve(x, record=True).state
                return solved_again[key]
            recording.is_used = True
            return recording.states[key]

        def job(rows: Rows) -> Batch:
            x = trees.take(xs, rows)
            arguments = list(self._outward((x, trees.take(vectors, rows))))
            if self.functions.record is not None:
                arguments.append(state_of(x))
            return self._inward(self._timed(derivative, *arguments))

        # A batched state fits only the rows that were solved together, so they stay together.
        stay_together = self.batched and self.functions.record is not None and valid.any()
        rows = solved if stay_together else valid
        values, status = self._run_rows(request.value, job, xs, rows, like)
        if solved_again:
            self._recordings.start().states.update(solved_again)
        succeeded = valid & (status == Status.OK)
        return values, np.where(succeeded, Status.OK, Status.GRADIENT_FAILED).astype(np.int32)

    def _run_rows(
        self, name: str, job: Callable[[Rows], Batch], xs: Batch, active: Mask, like: PyTree
    ) -> tuple[Batch, Statuses]:
        """Runs a job on the active rows, in groups. An error fails only the rows that cause it."""
        values = jax.tree.map(lambda y: np.full((len(active), *y.shape), np.nan, y.dtype), like)
        status = np.where(active, Status.FAILED, Status.INVALID_INPUT).astype(np.int32)

        def run(rows: Rows) -> None:
            try:
                result = job(rows)
                self._check_shapes(result, len(rows), like)
            except Exception as error:
                if len(rows) == 1:
                    self.failures.report(name, trees.take(xs, rows[0]), error)
                    return
                for single in rows[:, None]:  # Find the samples that are to blame.
                    run(single)
            else:
                trees.put(values, rows, result)
                status[rows] = Status.OK

        rows = np.flatnonzero(active)
        count = min(self.workers, len(rows)) if self.batched else len(rows)
        groups = np.array_split(rows, count) if count else []
        if self.workers == 1:
            for group in groups:
                run(group)
        else:
            with ThreadPoolExecutor(self.workers) as pool:
                list(pool.map(run, groups))
        return values, status

    def _check_shapes(self, result: Batch, count: int, like: PyTree) -> None:
        found, expected = trees.shapes(result), jax.tree.map(lambda y: (count, *y.shape), like)
        if found == expected:
            return
        if not self.batched:  # The user's function knows nothing of a batch axis.
            found, expected = trees.shapes(trees.take(result, 0)), trees.shapes(like)
        raise ValueError(f"The result has shape {found}, but must have {expected}.")

    def _solve(self, x: Batch, *, record: bool) -> _Solved:
        if record and self.functions.record is not None:
            output, state = self._timed(self.functions.record, self._outward(x))
        else:
            output, state = self._timed(self.functions.forward, self._outward(x)), None
        return _Solved(self._inward(output), state)

    def _outward(self, batch: Batch) -> PyTree:
        """The user's own copy, which they may overwrite."""
        return jax.tree.map(lambda a: np.array(a if self.batched else a[0], self.dtype), batch)

    def _inward(self, result: Any) -> Batch:
        """What a user's function returned, as a batch of arrays."""

        def is_leaf(node: Any) -> bool:
            return node is None or (isinstance(node, list) and all(map(np.isscalar, node)))

        def convert(leaf: Any) -> np.ndarray:
            array = np.array(leaf)
            if array.dtype.kind not in "fiu":
                raise TypeError(f"The result must hold real numbers, but is {leaf!r:.80}.")
            return array if self.batched else array[None]

        return jax.tree.map(convert, result, is_leaf=is_leaf)

    def _timed(self, function: Callable, *args: Any) -> Any:
        """Calls a user's function, and raises if it passes the timeout or tries to exit."""
        future: Future = Future()

        def run() -> None:
            try:
                future.set_result(function(*args))
            except SystemExit as error:
                future.set_exception(RuntimeError(f"The solver called `sys.exit({error.code!r})`."))
            except Exception as error:
                future.set_exception(error)

        if self.timeout is None:
            run()
        else:  # A daemon, since a thread cannot be stopped, and must not keep Python from exiting.
            threading.Thread(target=run, daemon=True).start()
            if not wait([future], self.timeout).done:
                raise TimeoutError(f"It ran for more than `timeout={self.timeout}` seconds.")
        return future.result()
