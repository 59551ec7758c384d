"""Solvers in threads, in processes and on a cluster.

Solvers are defined inside their tests, so that a worker gets them by value and imports no JAX.
"""

import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import Executor, Future, ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest
from helpers import gap

import oracle_adv as oa

KEY = jax.random.key(0)
FAILED = oa.Status.FAILED


def numbered(count):
    return np.arange(count, dtype=np.float32)[:, None]


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_a_late_call_and_its_programs_end_before_the_next_call(tmp_path):
    pid_file = tmp_path / "pids"

    def solver(x):
        if x[0] == 1:  # The first `sleep` loses its parent at once.
            script = '(sleep 600 & echo $! > "$0"); echo $$ >> "$0"; exec sleep 600'
            subprocess.run(["sh", "-c", script, pid_file])
        if x[0] == 2:
            for pid in map(int, pid_file.read_text().split()):
                assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == "zombie"
        return 10 * x

    oracle = oa.ExternalOracle(solver, timeout=1.5)
    pairs = oa.label(oracle, numbered(4))
    np.testing.assert_array_equal(pairs.labels[:, 0], [0, np.nan, 20, 30])
    assert len(pid_file.read_text().split()) == 2
    assert "timeout=1.5" in oracle.explain(numbered(4)[1])


def test_the_clock_starts_once_the_solver_is_loaded():
    class SlowToLoad:
        def __reduce__(self):
            return time.sleep, (1.5,)

    licence = SlowToLoad()
    oracle = oa.ExternalOracle(lambda x: x + (licence is None), timeout=1)
    assert oa.label(oracle, numbered(2)).labels.tolist() == [[1], [2]]


def test_a_segmentation_fault_fails_one_sample():
    def solver(x):
        if x[0] == 1:
            import resource

            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            os.kill(os.getpid(), signal.SIGSEGV)
        return 2 * x

    oracle = oa.ExternalOracle(solver, processes=True, workers=2)
    pairs = oa.label(oracle, numbered(4))
    np.testing.assert_array_equal(pairs.labels[:, 0], [0, np.nan, 4, 6])
    assert pairs.status[1] == FAILED and f"signal {signal.SIGSEGV}" in oracle.explain(
        numbered(4)[1]
    )


def test_a_state_that_cannot_be_pickled_stays_in_its_process():
    oracle = oa.ExternalOracle(
        lambda x: (np.sin(x), (np.cos(x), threading.Lock())),
        lambda x, w, state: state[0] * w,
        has_state=True,
        output=1,
        processes=True,
        workers=2,
    )
    xs = numbered(5)
    assert gap(jax.vmap(jax.grad(lambda x: oracle(x).sum()))(xs), np.cos(xs)) < 1e-6


def test_mistakes_in_the_choice_of_workers_are_named():
    lock = threading.Lock()
    with pytest.raises(ValueError, match="cannot be pickled"):
        oa.label(oa.ExternalOracle(lambda x: x + lock.locked(), timeout=5), numbered(2))
    with pytest.raises(ValueError, match="own limits"):
        oa.ExternalOracle(np.sin, timeout=5, executor=Executor())
    with pytest.raises(TypeError, match="get_executor"):
        oa.ExternalOracle(np.sin, executor=4)


INTERRUPTED = """
import pathlib, signal, subprocess, sys
import numpy as np, oracle_adv as oa

def solver(x):
    if x[0] >= 3:
        program = subprocess.Popen(["sleep", "600"])
        pathlib.Path(f"{program.pid}.pid").touch()
        program.wait()
    return 2 * x

signal.signal(signal.SIGINT, signal.default_int_handler)  # A job in the background ignores it.
oracle = oa.ExternalOracle(solver, workers=2, processes=sys.argv[1] == "processes", store="solves")
oa.label(oracle, np.arange(8, dtype=np.float32)[:, None])
"""


def test_python_exits_in_silence_and_takes_its_workers_along():
    code = (
        "import os, numpy as np, oracle_adv as oa\n"
        "oracle = oa.ExternalOracle(lambda x: x + os.getpid(), processes=True)\n"
        "print(int(oracle(np.float32(0))))"
    )
    ended = subprocess.run([sys.executable, "-c", code], capture_output=True, timeout=120)
    assert ended.returncode == 0 and not ended.stderr and not is_running(int(ended.stdout))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells a thread's programs")
@pytest.mark.parametrize(
    ("kind", "ending"), [("threads", signal.SIGINT), ("processes", signal.SIGKILL)]
)
def test_an_interrupted_run_keeps_its_solves_and_leaves_nothing_running(kind, ending, tmp_path):
    with subprocess.Popen([sys.executable, "-c", INTERRUPTED, kind], cwd=tmp_path) as python:
        try:
            wait_until(lambda: len(list(tmp_path.glob("*.pid"))) == 2 or python.poll())
            descendants = psutil.Process(python.pid).children(recursive=True)
            python.send_signal(ending)
            assert python.wait(60) == -ending  # A shell reports SIGINT as the status 130.
        finally:
            python.kill()
    assert len(descendants) >= 2
    wait_until(lambda: not any(is_running(process.pid) for process in descendants))
    assert sorted(oa.load_dataset(tmp_path / "solves").outputs[:, 0]) == [0, 2, 4]


def test_an_executor_gets_the_solves_of_all_samples_together():
    meeting = threading.Barrier(40, timeout=60)  # More than any usual chunk holds.

    def solver(x):
        meeting.wait()
        return np.sin(x)

    xs = 1 + numbered(40) / 40
    with ThreadPoolExecutor(40) as executor:
        oracle = oa.ExternalOracle(solver, lambda x, w: np.cos(x) * w, executor=executor)
        assert oa.label(oracle, xs).ok.all()
        result = oa.attack(jnp.tanh, oracle, xs, oa.LpBall(0.5), key=KEY, steps=2)
    assert result.ok.all()


def test_a_job_that_an_executor_cancels_is_not_kept_as_a_failure(tmp_path):
    class CancelsSecondJob(Executor):
        jobs = 0

        def submit(self, function):
            future, self.jobs = Future(), self.jobs + 1
            if self.jobs == 2:
                future.cancel()
            else:
                future.set_result(function())
            return future

    executor = CancelsSecondJob()
    oracle = oa.ExternalOracle(np.sin, output=1, executor=executor, store=tmp_path)
    assert oa.label(oracle, numbered(3)).ok.tolist() == [True, False, True]
    assert oa.label(oracle, numbered(3)).ok.all() and executor.jobs == 4


@pytest.mark.slow
def test_a_dask_cluster_that_loses_a_worker_solves_every_input(tmp_path):
    from distributed import Client, LocalCluster

    def solver(x):
        with open(tmp_path / "calls", "a") as calls:
            print(int(x[0]), file=calls)
        if x[0] == 5 and not (tmp_path / "killed").exists():
            (tmp_path / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        if x[0] == 9:
            raise KeyError("no such mesh")
        return np.sin(x)

    cluster = LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        local_directory=tmp_path,
    )
    xs = numbered(12)
    with cluster, Client(cluster) as client:
        oracle = oa.ExternalOracle(
            solver, executor=client.get_executor(), store=tmp_path / "solves"
        )
        pairs = oa.label(oracle, xs)

    np.testing.assert_array_equal(pairs.labels, np.where(xs == 9, np.nan, np.sin(xs)))
    assert "no such mesh" in oracle.explain(xs[9])
    calls = (tmp_path / "calls").read_text().split()
    assert calls.count("5") == 2
    assert len(oa.load_dataset(tmp_path / "solves").inputs) == 11


def test_plain_calls_reach_the_solver_in_the_callers_thread():
    """In one of XLA's threads a solver can deadlock, and misses Ctrl-C and `jax.enable_x64`."""
    threads = set()

    def noted(value):
        threads.add(threading.current_thread())
        return value

    oracle = oa.ExternalOracle(lambda x: noted(np.sin(x)), lambda x, w: noted(np.cos(x) * w))
    xs = np.linspace(0, 1, 2 * 256**2, dtype=np.float32).reshape(2, 256, 256)
    _, pullback = oracle.vjp(xs[0])
    assert gap(pullback(xs[1]), np.cos(xs[0]) * xs[1]) < 1e-6
    assert oa.attack(jnp.tanh, oracle, xs, oa.LpBall(1.0), key=KEY, steps=2).ok.all()
    for dtype in (np.float32, np.float64):
        with jax.enable_x64(dtype is np.float64):
            labels = oa.label(oracle, xs.astype(dtype)).labels
        assert labels.dtype == dtype and np.array_equal(labels, np.sin(xs.astype(dtype)))
    assert threads == {threading.current_thread()}


def test_a_solver_inside_loops_and_branches_gives_what_numpy_does():
    sine = oa.ExternalOracle(np.sin, output=1)

    def step(state, shift):
        state = jax.lax.cond(shift > 1, sine, jnp.cos, state + shift)
        return state, state

    def solver(x):
        return jax.lax.scan(step, x, jnp.arange(4, dtype=x.dtype), reverse=True)[1]

    states, expected = numbered(3), np.zeros((3, 4, 1))
    for shift in (3, 2, 1, 0):
        expected[:, shift] = states = (np.sin if shift > 1 else np.cos)(states + shift)
    oracle = oa.FunctionOracle(solver, vjp=False, jvp=False)
    assert gap(oa.label(oracle, numbered(3)).labels, expected) < 1e-6
