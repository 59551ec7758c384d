"""Running a user's NumPy functions for JAX: in batches, in parallel, and with failures kept."""

import collections
import hashlib
import inspect
import logging
import math
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Int, PyTree

from ..core import trees
from ..core.status import Status

_LOG = logging.getLogger("oracle_adv")
_MOST_LOGGED = 5  # Failures that are logged for each batch that a driver is given.

Batch = PyTree[np.ndarray]
Rows = Int[np.ndarray, " rows"]


class Functions(NamedTuple):
    """A user's solver. `record` is `forward` with a state, which the derivatives take last."""

    forward: Callable
    record: Callable | None
    vjp: Callable | None
    jvp: Callable | None


class Host:
    """The mutable side of an `ExternalOracle`. Its methods take and give flat batches."""

    # With no `__dict__`, what changes here stays out of `snapshot` and the compilation cache.
    __slots__ = (
        *("batched", "digests", "dtype", "errors", "functions", "known", "lock", "logged"),
        *("outputs", "probed", "states", "timeout", "workers"),
    )

    def __init__(
        self, functions: Functions, batched: bool, dtype: Any, timeout: float | None, workers: int
    ):
        self.functions, self.batched, self.dtype = functions, batched, dtype
        self.timeout, self.workers = timeout, workers
        self.lock = threading.RLock()  # XLA may make two calls at once.
        self.outputs: dict[str, PyTree] = {}  # By the shapes of the input.
        self.probed: dict[bytes, Any] = {}  # The solve that found them, so that it is not lost.
        self.states: dict[bytes, Any] = {}
        self.errors: collections.deque[tuple[bytes, str]] = collections.deque(maxlen=1024)
        self.known: Batch = None  # The driver's batch, to name a failing sample.
        self.digests: set[bytes] = set()  # Of its samples.
        self.logged = 0

    def prepare(self, xs: Batch, find_output: bool) -> None:
        """Notes a driver's batch, and solves the first sample that works to learn the output."""
        # A driver hands on parts of its batch, whose samples keep the numbers of the whole.
        first, size = trees.take(xs, 0), len(jax.tree.leaves(xs)[0])
        if _digest(first) not in self.digests or size > len(jax.tree.leaves(self.known)[0]):
            self.known, self.logged = xs, 0
            self.digests = set(map(_digest, zip(*jax.tree.leaves(xs), strict=True)))
        shapes = str(trees.shapes(first))
        if not find_output or shapes in self.outputs:
            return
        causes = []
        for row in np.flatnonzero(_finite(xs))[:8]:
            x = trees.take(xs, [row])
            try:
                y, state = self._solve(x, record=True)
            except Exception as error:
                causes.append((row, error))
            else:
                self.probed = {_digest(x): (y, state)}
                self.outputs[shapes] = jax.tree.map(lambda a: np.empty(a.shape[1:], bool), y)
                return
        if causes:
            row, error = causes[0]
            raise RuntimeError(
                f"The solver failed on all {len(causes)} samples that were tried, so the shape of "
                f"its output is unknown. On sample {row} it raised {_describe(error)}"
            ) from error

    def solve(self, like: PyTree, record: bool, xs: Batch) -> tuple[Batch, np.ndarray]:
        """The outputs and their statuses. With `record`, states are kept for the derivatives."""

        def job(rows: Rows) -> Batch:
            x = trees.take(xs, rows)
            key = _digest(x) if self.probed or (record and self.functions.record) else b""
            y, state = self.probed.pop(key, None) or self._solve(x, record)
            if record and self.functions.record:
                self.states[key] = state
            return y

        with self.lock:
            if record:
                self.states = {}
            result = self._each("forward", job, xs, _finite(xs), like)
            self.probed = {}
        return result

    def derive(self, name: str, like: PyTree, xs: Batch, vs: Batch) -> tuple[Batch, np.ndarray]:
        """The `vjp` or the `jvp` of each sample, and their statuses."""
        wanted, states = _finite(vs) & _finite(xs), {}
        # A batch is differentiated as it was solved, so that its state still fits.
        whole = self.batched and self.functions.record is not None and wanted.any()
        vs = jax.tree.map(np.nan_to_num, vs)

        def job(rows: Rows) -> Batch:
            x, state = trees.take(xs, rows), ()
            if self.functions.record:
                key = _digest(x)
                states[key] = self.states[key] if key in self.states else self._solve(x, True)[1]
                state = (states[key],)
            arguments = (*self._outward((x, trees.take(vs, rows))), *state)
            return self._inward(self._timed(getattr(self.functions, name), *arguments))

        with self.lock:
            values, status = self._each(name, job, xs, _finite(xs) if whole else wanted, like)
            self.states = states or self.states
        return values, np.where(wanted & (status == 0), 0, Status.GRADIENT_FAILED).astype(np.int32)

    def last_error(self, x: PyTree) -> str:
        """What went wrong at this input, or else at the latest that failed."""
        key = _digest(x)
        own = [message for digest, message in self.errors if digest == key]
        if own or not self.errors:
            return own[-1] if own else ""
        return f"At its last failure: {self.errors[-1][1]}"

    def _each(
        self, name: str, job: Callable[[Rows], Batch], xs: Batch, active: np.ndarray, like: PyTree
    ) -> tuple[Batch, np.ndarray]:
        values = jax.tree.map(lambda s: np.full((len(active), *s.shape), np.nan, s.dtype), like)
        status = np.where(active, Status.FAILED, Status.INVALID_INPUT).astype(np.int32)

        def run(rows: Rows) -> None:
            try:
                result = job(rows)
                expected = jax.tree.map(lambda s: (len(rows), *s.shape), like)
                if trees.shapes(result) != expected:
                    got, needed = trees.shapes(result), expected
                    if not self.batched:
                        got, needed = trees.shapes(trees.take(result, 0)), trees.shapes(like)
                    raise ValueError(f"The result has shape {got}, but must have {needed}.")
            except Exception as error:
                if len(rows) == 1:
                    return self._report(name, trees.take(xs, rows[0]), error)
                for single in rows[:, None]:  # Find the samples that are to blame.
                    run(single)
            else:
                trees.put(values, rows, result)
                status[rows] = Status.OK

        rows = np.flatnonzero(active)
        count = min(self.workers, len(rows)) if self.batched else len(rows)
        groups = np.array_split(rows, count) if count else []
        if self.workers == 1:
            list(map(run, groups))
        else:
            with ThreadPoolExecutor(self.workers) as pool:
                list(pool.map(run, groups))
        return values, status

    def _solve(self, x: Batch, record: bool) -> tuple[Batch, Any]:
        if record and self.functions.record:
            y, state = self._timed(self.functions.record, self._outward(x))
            return self._inward(y), state
        return self._inward(self._timed(self.functions.forward, self._outward(x))), None

    def _outward(self, batch: Batch) -> PyTree:
        """The user's own copy, which they may overwrite."""
        return jax.tree.map(lambda a: np.array(a if self.batched else a[0], self.dtype), batch)

    def _inward(self, result: Any) -> Batch:
        def convert(leaf: Any) -> np.ndarray:
            array = np.array(leaf)
            if array.dtype.kind not in "fiu":
                raise TypeError(f"The result must hold real numbers, but is {leaf!r:.80}.")
            return array if self.batched else array[None]

        numbers = lambda node: isinstance(node, list) and all(map(np.isscalar, node))
        return jax.tree.map(convert, result, is_leaf=lambda node: node is None or numbers(node))

    def _timed(self, function: Callable, *args: Any) -> Any:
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

    def _report(self, name: str, x: PyTree, error: Exception) -> None:
        message = f"`{name}` failed with {_describe(error)}"
        self.errors.append((_digest(x), message))
        self.logged += 1
        if self.logged <= _MOST_LOGGED:
            more = " Further failures are not logged." * (self.logged == _MOST_LOGGED)
            _LOG.warning("%s%s%s", self._locate(x), message, more)

    def _distances(self, x: PyTree) -> np.ndarray:
        """From one input to each sample of the driver's batch, if that has its shape."""
        if self.known is None or trees.shapes(trees.take(self.known, 0)) != trees.shapes(x):
            return np.empty(0)
        gaps = jax.tree.map(lambda all_, a: _rows(np.abs(all_ - a)).sum(axis=1), self.known, x)
        return np.nan_to_num(np.sum(jax.tree.leaves(gaps), axis=0), nan=np.inf)

    def _locate(self, x: PyTree) -> str:
        if not (distances := self._distances(x)).size:
            return ""
        row = distances.argmin()
        return f"At an input closest to sample {row}: " if distances[row] else f"At sample {row}: "


def calls_host(tree: PyTree) -> bool:
    """Whether a model or an oracle has a part that runs outside JAX."""
    return any(isinstance(leaf, Host) for leaf in jax.tree.leaves(tree))


def _rows(array: np.ndarray) -> np.ndarray:
    return array.reshape(len(array), math.prod(array.shape[1:]))


def _finite(batch: Batch) -> Bool[np.ndarray, " batch"]:
    rows = [np.isfinite(_rows(leaf)).all(axis=1) for leaf in jax.tree.leaves(batch)]
    return np.all(rows, axis=0)


def _digest(x: PyTree) -> bytes:
    return hashlib.sha256(b"".join(np.asarray(a).tobytes() for a in jax.tree.leaves(x))).digest()


def _describe(error: Exception) -> str:
    printed = getattr(error, "stderr", None) or ""  # Of a program that `subprocess.run` started.
    printed = printed.decode(errors="replace") if isinstance(printed, bytes) else printed
    ours = (__file__, inspect.getfile(Future))
    frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename not in ours]
    where = f" ({frames[0].filename}, line {frames[0].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}{where} {printed[-500:]}".strip()
