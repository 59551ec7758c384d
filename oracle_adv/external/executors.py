"""Workers that are threads, or that belong to a user's `concurrent.futures.Executor`."""

import collections
import contextlib
import functools
import queue
import threading
import uuid
from collections.abc import Callable
from concurrent.futures import Executor, Future

import cloudpickle

from . import remote
from .workers import AbstractWorkers, Finished, Functions, Job, Result, arguments_of, programs_of


class OnExecutor(AbstractWorkers):
    """Submits each job to an executor, and all of them at once unless `count` limits them."""

    def __init__(self, functions: Functions, count: int | None, executor: Executor):
        super().__init__(functions, count)
        self.executor = executor
        self._waiting: collections.deque[tuple[int, Job]] = collections.deque()
        self._running: dict[Future, int] = {}
        self._done: queue.SimpleQueue[Future] = queue.SimpleQueue()

    def _begin(self, jobs: list[Job]) -> None:
        self._waiting.extend(enumerate(jobs))

    def _start_jobs(self) -> None:
        while self._waiting and (self.count is None or len(self._running) < self.count):
            index, job = self._waiting.popleft()
            future = self.executor.submit(_Task(self, job))
            self._running[future] = index
            future.add_done_callback(self._done.put)

    def _collect(self, finished: Finished, seconds: float) -> None:
        with contextlib.suppress(queue.Empty):
            while True:
                future = self._done.get(timeout=0 if finished else seconds)
                finished[self._running.pop(future)] = _result_of(future)

    def _abort(self) -> None:
        for future in self._running:
            future.cancel()

    def _end(self) -> None:
        # Jobs that were given up report to the old queue, so they never pass for later ones.
        self._waiting, self._running, self._done = collections.deque(), {}, queue.SimpleQueue()


class InThreads(OnExecutor):
    """Runs jobs in threads of our own, which last for one batch."""

    def __init__(self, functions: Functions, count: int):
        self._threads = _DaemonThreads(count)
        super().__init__(functions, count, self._threads)

    def _abort(self) -> None:
        super()._abort()
        remote.kill_trees(programs_of(self._threads.threads))

    def _end(self) -> None:
        super()._end()
        self._threads.shutdown()


class _DaemonThreads(Executor):
    """A pool of threads that Python does not wait for at its exit, unlike `ThreadPoolExecutor`."""

    def __init__(self, count: int):
        self.count = count
        self.threads: list[threading.Thread] = []
        self._tasks: queue.SimpleQueue = queue.SimpleQueue()

    def submit[**P, T](self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        future: Future = Future()
        self._tasks.put((future, functools.partial(fn, *args, **kwargs)))
        if len(self.threads) < self.count:
            thread = threading.Thread(target=self._work, args=(self._tasks,), daemon=True)
            self.threads.append(thread)
            thread.start()
        return future

    def shutdown(self, wait: bool = False, *, cancel_futures: bool = False) -> None:
        """Has each thread end after its present task. A later `submit` starts new ones."""
        for _ in self.threads:
            self._tasks.put(None)
        self.threads, self._tasks = [], queue.SimpleQueue()

    @staticmethod
    def _work(tasks: queue.SimpleQueue) -> None:
        for future, task in iter(tasks.get, None):
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(task())
                except BaseException as error:
                    future.set_exception(error)


class _Task:
    """A job as a callable. It is pickled only if the executor sends it to another process."""

    def __init__(self, workers: AbstractWorkers, job: Job):
        self.workers = workers
        self.job = job
        # Dask names a task by this, and would merge two equal ones that we mean to repeat.
        self.__name__ = f"{job.name}-{uuid.uuid4().hex}"

    def __call__(self) -> Result:
        return self.workers.call_here(self.job)

    def __reduce__(self) -> tuple:
        functions, job = self.workers.pickled_functions(), self.job
        call = functools.partial(remote.run_on_cluster, functions, job.name, arguments_of(job))
        return remote.ByValue(call).__reduce__()


def _result_of(future: Future) -> Result:
    if future.cancelled():
        return Result(error="a job that the executor cancelled.", is_lost=True)
    error = future.exception()
    if error is not None:  # The user's own errors come back as results, so this is the executor's.
        return Result(error=f"the executor's {type(error).__name__}: {error}", is_lost=True)
    result = future.result()
    return result if isinstance(result, Result) else Result.of(cloudpickle.loads(result))
