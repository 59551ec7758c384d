"""Running many calls of one compiled program on all the cores of a CPU.

XLA runs a thread's programs one after another, and a solver's small kernels on one core.
"""

import os
import re
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax

_WORKING_BYTES = 2**30  # Calls run side by side as far as their memory fits in this.
_SIDE_BY_SIDE: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


def count_workers() -> int:
    """The cores that this process may use, or one on an accelerator and while debugging."""
    debugging = ("jax_disable_jit", "jax_debug_nans", "jax_debug_infs")
    if jax.default_backend() != "cpu" or any(getattr(jax.config, name) for name in debugging):
        return 1
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def map_calls(program: Any, arguments: Callable[[int], tuple], count: int) -> list:
    """`program(*arguments(i))` for each i below `count`, as NumPy arrays.

    `program` comes from `equinox.filter_jit`, and its arguments must keep their shapes.
    """
    if (workers := min(count, count_workers())) > 1:
        # It is compiled here, since JAX's context managers do not reach other threads.
        lowered = program.lower(*arguments(0))
        compiled, x64 = lowered.compile(), jax.enable_x64.value
        workers = min(workers, _side_by_side(lowered.lowered, compiled.compiled))

        def call(index: int) -> Any:
            with jax.enable_x64(x64):
                return jax.device_get(compiled(*arguments(index)))

        if workers > 1:
            with ThreadPoolExecutor(workers) as pool:
                return list(pool.map(call, range(count)))
    return [jax.device_get(program(*arguments(index))) for index in range(count)]


def _side_by_side(lowered: jax.stages.Lowered, compiled: jax.stages.Compiled) -> int:
    """How many calls may run at once: one, if the program calls out of XLA.

    A user's Python or native code need not be thread-safe, and a batched LAPACK call can deadlock.
    """
    if (module := lowered.compiler_ir()) not in _SIDE_BY_SIDE:
        calls = re.findall(r"custom_call @.*", lowered.as_text())
        safe = all(re.search(r'@lapack_.*num_batch_dims = "0"', call) for call in calls)
        memory: Any = compiled.memory_analysis()
        _SIDE_BY_SIDE[module] = _WORKING_BYTES // max(memory.temp_size_in_bytes, 1) if safe else 1
    return _SIDE_BY_SIDE[module]
