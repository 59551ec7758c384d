"""Workers that are processes, each of which can be stopped with the programs that it started.

Loky starts them: as fresh interpreters, since JAX does not survive a fork, and without running the
user's script again, so that it needs no `if __name__ == "__main__"`. Pools cannot send a derivative
to the very worker that holds its state, so the jobs are dealt out here.
"""

import collections
import contextlib
import dataclasses
import itertools
import math
import os
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing import connection, util
from typing import Any

import cloudpickle
from loky.backend import get_context

from . import remote
from .workers import AbstractWorkers, Finished, Functions, Job, Result, State

_IDLE_SECONDS = 60  # Workers that have had no job for so long are ended.


def _start_process(target: Callable, *arguments: Any) -> tuple[Any, Any]:
    """A new process that runs `target(connection, *arguments)`, and our end of that connection."""
    ours, theirs = connection.Pipe()
    context: Any = get_context("loky")
    process = context.Process(target=remote.ByValue(target), args=(theirs, *arguments))
    process.start()
    theirs.close()
    return process, ours


class _Guard:
    """Sees to it that no worker outlives Python, whether that exits or is killed."""

    def __init__(self):
        self._pids: set[int] = set()
        self._process: Any = None
        self._connection: Any = None
        self._lock = threading.RLock()

    def watch(self, pid: int) -> None:
        with self._lock:
            self._pids.add(pid)
            if self._process is None or not self._process.is_alive():
                self._process, self._connection = _start_process(remote.guard, os.getpid())
                # This runs before `multiprocessing` waits for its children. Unlike `atexit`, it
                # does so in a process that `multiprocessing` has started too.
                util.Finalize(None, self._close, exitpriority=0)
            self._tell_guard()

    def kill(self, pids: list[int]) -> None:
        with self._lock:
            remote.kill_workers(pids)
            self._pids.difference_update(pids)
            self._tell_guard()

    def _tell_guard(self) -> None:
        with contextlib.suppress(ConnectionError):  # If it was killed, the next worker replaces it.
            self._connection.send(list(self._pids))

    def _close(self) -> None:
        self.kill(list(self._pids))
        if self._process.is_alive():
            remote.kill_trees({self._process.pid})


_GUARD = _Guard()


class _Worker:
    """One process, and the job that it is running.

    Attributes:
        index: The place of that job in its list, or `None` while it is idle.
        has_started: Whether the user's function has been entered.
        deadline: When the job is to be stopped.
        released: The tokens of the states that nothing needs any more.
    """

    def __init__(self):
        self.process, self.connection = _start_process(remote.serve)
        _GUARD.watch(self.process.pid)
        self.index: int | None = None
        self.has_started = False
        self.deadline = math.inf
        self.released: collections.deque[int] = collections.deque()
        self.is_ended = False
        self.new_state: _HeldState | None = None
        self._functions: bytes | None = None
        self._tokens = itertools.count()

    def start(self, index: int, job: Job, functions: bytes) -> None:
        self.index, self.has_started, self.deadline = index, False, math.inf
        self.new_state = _HeldState(next(self._tokens), self) if job.name == "record" else None
        state = self.new_state or job.state
        message = (
            None if functions == self._functions else functions,
            [self.released.popleft() for _ in range(len(self.released))],
            job.name,
            job.arguments,
            None if state is None else state.value,
        )
        self._functions = functions
        try:
            self.connection.send_bytes(cloudpickle.dumps(message))
        except ConnectionError:
            self.process.join()  # It has died, which the wait for its reply will report.


@dataclasses.dataclass(eq=False)
class _HeldState(State):
    """A state that stays in its worker. Its `value` is the token by which the worker knows it."""

    worker: _Worker

    @property
    def is_lost(self) -> bool:
        return self.worker.is_ended

    def __del__(self) -> None:
        self.worker.released.append(self.value)


class InProcesses(AbstractWorkers):
    """Runs jobs in processes that are started when needed, and kept from one batch to the next."""

    def __init__(self, functions: Functions, count: int, timeout: float | None):
        super().__init__(functions, count)
        self._most_workers = count
        self._timeout = math.inf if timeout is None else timeout
        self._workers: list[_Worker] = []
        # The jobs that only one worker can run, and under `None` those that any can.
        self._waiting: dict[_Worker | None, collections.deque[tuple[int, Job]]] = {}
        self._surroundings: tuple = ()
        self._idle_timer: threading.Timer | None = None

    def _begin(self, jobs: list[Job]) -> None:
        if self._idle_timer is not None:
            self._idle_timer.cancel()
            self._idle_timer.join()
        # A worker keeps the surroundings that it was started in, where a thread would see ours.
        surroundings = (os.getcwd(), dict(os.environ), list(sys.path))
        has_moved, self._surroundings = surroundings != self._surroundings, surroundings
        self._kill([w for w in self._workers if has_moved or not w.process.is_alive()])

        for index, job in enumerate(jobs):
            holder = job.state.worker if isinstance(job.state, _HeldState) else None
            self._waiting.setdefault(holder, collections.deque()).append((index, job))

    def _start_jobs(self) -> None:
        functions = self.pickled_functions()
        # All are started before any is spoken to, so that they boot side by side.
        busy = sum(worker.index is not None for worker in self._workers)
        needed = min(self._most_workers, busy + len(self._waiting.get(None, ())))
        while len(self._workers) < needed:
            self._workers.append(_Worker())
        for worker in self._workers:
            jobs = self._waiting.get(worker) or self._waiting.get(None)
            if worker.index is None and jobs:
                worker.start(*jobs.popleft(), functions)

    def _collect(self, finished: Finished, seconds: float) -> None:
        busy = {worker.index: worker for worker in self._workers if worker.index is not None}
        if busy:
            until_deadline = min(worker.deadline for worker in busy.values()) - time.monotonic()
            connections = [worker.connection for worker in busy.values()]
            connection.wait(connections, max(0, min(seconds, until_deadline)))
        for index, worker in busy.items():
            result = self._result_of(worker)
            if result is not None:
                finished[index] = result
                worker.index, worker.new_state = None, None
        for holder in [holder for holder in self._waiting if holder and holder.is_ended]:
            for index, _ in self._waiting.pop(holder):
                finished[index] = Result(error="the end of its state's process.", is_lost=True)

    def _result_of(self, worker: _Worker) -> Result | None:
        """The result of a worker's job, or `None` if that is still running."""
        is_alive = worker.process.is_alive()  # A program of its own may hold its connection open.
        try:
            while worker.connection.poll():
                result = Result.of(cloudpickle.loads(worker.connection.recv_bytes()))
                if worker.has_started:
                    return result._replace(state=worker.new_state)
                if result.error is not None:
                    raise RuntimeError(f"A worker process cannot load the solver: {result.error}")
                worker.has_started, worker.deadline = True, time.monotonic() + self._timeout
        except EOFError, ConnectionError:
            is_alive = False

        if not is_alive:
            worker.process.join(1)
            self._kill([worker])
            code = worker.process.exitcode
            how = f"on signal {-code}" if code < 0 else f"with status {code}"
            return Result(
                error=f"a crash: its process ended {how}.", is_lost=not worker.has_started
            )
        if time.monotonic() >= worker.deadline:
            self._kill([worker])
            late = f"It ran for more than `timeout={self._timeout}` seconds, and was stopped."
            return Result(error=f"TimeoutError: {late}")
        return None

    def _abort(self) -> None:
        self._kill(self._workers)

    def _end(self) -> None:
        self._waiting = {}
        self._idle_timer = threading.Timer(_IDLE_SECONDS, self._abort)
        self._idle_timer.daemon = True
        self._idle_timer.start()

    def _kill(self, workers: list[_Worker]) -> None:
        if not workers:
            return
        _GUARD.kill([worker.process.pid for worker in workers])
        for worker in workers:
            worker.is_ended = True
            worker.process.join()
            worker.connection.close()
        self._workers = [worker for worker in self._workers if not worker.is_ended]
