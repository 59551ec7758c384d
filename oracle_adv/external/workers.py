"""Running calls of a user's functions: what all kinds of workers share, and the plainest kind."""

import abc
import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import jax
import numpy as np

from ..core.errors import Argument, ArgumentError
from . import remote

PATIENCE = 0.2  # The longest wait in seconds, since Ctrl-C cannot interrupt every kind of wait.


class Functions(NamedTuple):
    """A user's solver.

    `record` is `forward` with a state, which the derivatives take last. It also stands in for a
    `forward` that is `None`.
    """

    forward: Callable | None
    record: Callable | None
    vjp: Callable | None
    jvp: Callable | None


@dataclasses.dataclass(eq=False)
class State:
    """What a solve has left for its derivatives."""

    value: Any

    @property
    def is_lost(self) -> bool:
        """Whether it has ended with the process that held it."""
        return False


class Job(NamedTuple):
    """One call of the function with this name in `Functions`. A derivative may take a state."""

    name: str
    arguments: tuple
    state: State | None = None


class Result(NamedTuple):
    """How a job ended.

    Attributes:
        output: What the function returned.
        state: The state from `record`.
        error: Why it failed, or `None` if it did not.
        traceback: The user's traceback, if their function raised.
        is_lost: Whether the workers failed, and not the function.
    """

    output: Any = None
    state: State | None = None
    error: str | None = None
    traceback: str = ""
    is_lost: bool = False

    @staticmethod
    def of(attempt: remote.Attempt) -> Result:
        output, state, error = attempt
        if error is not None:
            return Result(error=error[0], traceback=error[1])
        return Result(output, State(state))


Finished = dict[int, Result]  # By the places of the jobs in their list.


class AbstractWorkers(abc.ABC):
    """Somewhere to run jobs. One thread uses it at a time, and only that one sees the results.

    Attributes:
        functions: The user's.
        count: How many jobs may run at once, or `None` if that is up to an executor.
    """

    def __init__(self, functions: Functions, count: int | None):
        self.functions = functions
        self.count = count
        self._pickled: bytes | None = None

    def run(self, jobs: list[Job], deliver: Callable[[Finished], None]) -> None:
        """Runs the jobs, and delivers their results as they finish.

        A worker gets its next job only after that, so a kill loses at most one job of each. Ctrl-C
        delivers the successes that are in hand, and stops the rest. It delivers no failures, since
        it may have caused them.
        """
        if not jobs:
            return
        finished: Finished = {}
        remaining = len(jobs)
        try:
            self._begin(jobs)
            while remaining:
                self._start_jobs()
                self._collect(finished, PATIENCE)
                if finished:
                    deliver(finished)
                    remaining -= len(finished)
                    finished = {}
        except BaseException as error:
            try:
                if isinstance(error, KeyboardInterrupt):
                    self._collect(finished, 0)
                    deliver({i: done for i, done in finished.items() if done.error is None})
            finally:
                self._abort()
            raise
        finally:
            self._end()

    def refresh(self) -> None:
        """Has other processes see the functions as they are now, with the values that they read."""
        self._pickled = None

    def pickled_functions(self) -> bytes:
        """The functions in the form in which other processes get them."""
        if self._pickled is None:
            try:
                self._pickled = cloudpickle.dumps(self.functions._asdict())
            except Exception as error:
                raise ArgumentError(
                    "With ",
                    Argument("timeout"),
                    ", ",
                    Argument("processes"),
                    " or ",
                    Argument("executor"),
                    f" the solver runs in other processes, but it cannot be pickled: {error}. Make "
                    "that object inside the function, or define both in a module that you import.",
                ) from error
        return self._pickled

    def call_here(self, job: Job) -> Result:
        """Runs a job in the calling thread."""
        result = Result.of(remote.attempt(self.functions._asdict(), job.name, arguments_of(job)))
        # A solver may write its next output into the same buffer.
        return result._replace(output=jax.tree.map(_own_copy, result.output))

    @abc.abstractmethod
    def _begin(self, jobs: list[Job]) -> None:
        """Takes on these jobs."""

    @abc.abstractmethod
    def _start_jobs(self) -> None:
        """Starts as many of the waiting jobs as there is room for."""

    @abc.abstractmethod
    def _collect(self, finished: Finished, seconds: float) -> None:
        """Adds the results that have arrived. It waits so long for the first."""

    @abc.abstractmethod
    def _abort(self) -> None:
        """Stops the jobs that are running, as far as that is possible."""

    @abc.abstractmethod
    def _end(self) -> None:
        """Lets go of the jobs, however they ended."""


class InThisThread(AbstractWorkers):
    """Makes one call after another, in the caller's own thread."""

    def __init__(self, functions: Functions):
        super().__init__(functions, count=1)
        self._waiting: list[tuple[int, Job]] = []
        self._finished: Finished = {}
        self._earlier_programs: set[int] = set()

    def _begin(self, jobs: list[Job]) -> None:
        self._earlier_programs = programs_of([threading.current_thread()])
        self._waiting = list(enumerate(jobs))[::-1]

    def _start_jobs(self) -> None:
        index, job = self._waiting.pop()
        self._finished[index] = self.call_here(job)

    def _collect(self, finished: Finished, seconds: float) -> None:
        finished.update(self._finished)
        self._finished = {}

    def _abort(self) -> None:
        remote.kill_trees(programs_of([threading.current_thread()]) - self._earlier_programs)

    def _end(self) -> None:
        self._waiting, self._finished = [], {}


def arguments_of(job: Job) -> tuple:
    """All that the function is called with, where its state is not held by a worker process."""
    return job.arguments if job.state is None else (*job.arguments, job.state.value)


def programs_of(threads: Iterable[threading.Thread]) -> set[int]:
    """The running processes that these threads have started. Only Linux tells which they are."""
    pids = set()
    for thread in threads:
        with contextlib.suppress(OSError):
            listed = Path(f"/proc/self/task/{thread.native_id}/children").read_text()
            pids.update(map(int, listed.split()))
    return pids


def _own_copy(leaf: Any) -> Any:
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf
