"""Running many calls of one compiled program on all the cores of a CPU.

XLA runs a thread's programs one after another, and a solver's small kernels on one core.
"""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import jax

from .jaxprs import Summary

_WORKING_BYTES = 2**30  # Calls run side by side as far as their memory fits in this.


def is_debugging() -> bool:
    """Whether one of JAX's modes for debugging is on."""
    modes = ("jax_disable_jit", "jax_debug_nans", "jax_debug_infs")
    return any(getattr(jax.config, mode) for mode in modes)


def count_workers() -> int:
    """The cores that this process may use, or one on an accelerator and while debugging."""
    if jax.default_backend() != "cpu" or is_debugging():
        return 1
    if hasattr(os, "sched_getaffinity"):  # Only Linux has it.
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def count_side_by_side(program: Summary, working_bytes: int) -> int:
    """How many calls of a program may run at once.

    A user's Python or native code need not be thread-safe. A batched factorisation waits for XLA's
    own threads, and never returns if all of those are doing the same.
    """
    if program.calls_host or program.factorises_batch:
        return 1
    return max(1, min(count_workers(), _WORKING_BYTES // max(working_bytes, 1)))


def run_each(task: Callable[[int], None], count: int, workers: int) -> None:
    """Calls `task(index)` for each index below `count`, in so many threads."""
    workers = min(workers, count)
    if workers == 1:
        for index in range(count):
            task(index)
        return

    x64 = jax.enable_x64.value  # JAX's context managers do not reach other threads.

    def run_in_thread(index: int) -> None:
        with jax.enable_x64(x64):
            task(index)

    with ThreadPoolExecutor(workers) as pool:
        list(pool.map(run_in_thread, range(count)))
