"""Runs a function of one sample over a batch, in chunks of one compiled size."""

import contextlib
import math
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Int, PyTree

from ..core import trees
from ..core.arguments import check_count
from ..core.batches import batch_size, sample_size
from ..core.errors import ArgumentError
from ..core.status import failed_unless
from .cores import count_side_by_side, is_debugging, run_each
from .devices import (
    Devices,
    as_mesh,
    count,
    everywhere,
    gather,
    home_device,
    on_shards,
    only_on,
    place,
    unplaced,
)
from .jaxprs import summarise
from .memory import TooLargeError, least_bytes, require_room
from .stages import compile_in_stages, compile_whole
from .switches import has_direct_host, host_switches, only_if
from .tracing import cache_for, collector_paused, is_transforming, separate_arrays, trace_scope

_CPU_ENTRIES = 2**13  # Input entries in a chunk whose working set stays in a CPU's cache.
_ACCELERATOR_ENTRIES = 2**20  # Input entries in a chunk that fills an accelerator.
_PARALLEL_HOST_ENTRIES = 2**18  # Input entries in a chunk that should hold the whole batch.
_LARGE_BATCH = 256


class _Rows(NamedTuple):
    """Each sample's own arguments, for a whole batch or for one chunk.

    Attributes:
        xs: The inputs.
        rest: The further arguments.
        real: False for padding, which is a copy of a real row whose result is thrown away.
    """

    xs: PyTree[Array]
    rest: tuple[PyTree[Array], ...]
    real: Bool[Array | np.ndarray, " rows"]


def default_chunk_size(xs: PyTree[Array], shared: Any = None) -> int:
    """A chunk that stays in cache on a CPU, and fills an accelerator.

    On a CPU it is the same for most batch sizes, so that they share one compilation. It is small
    enough for a usual batch to reach several cores. Host code in `shared` takes its chunks in turn
    anyway, so it gets larger ones, with a sample for each of its workers. If it has several, it
    gets the whole batch as far as memory allows, since they idle at the end of each chunk's step.
    """
    size, entries = batch_size(xs, "xs"), sample_size(xs)
    switches = host_switches(shared)
    if jax.default_backend() != "cpu":
        # Powers of two let similar batches share one compilation.
        fits = math.floor(math.log2(_ACCELERATOR_ENTRIES / entries))
        chunk = 2 ** max(0, min(math.ceil(math.log2(size)), fits))
    elif size == 1:
        chunk = 1
    else:
        fits = 2 ** max(0, round(math.log2(_CPU_ENTRIES / entries)))
        usual = 16 if switches else 8
        chunk = min(fits, usual if size <= _LARGE_BATCH else _LARGE_BATCH)
    if any(switch.takes_all for switch in switches):
        whole_batch = 2 ** math.ceil(math.log2(size))  # Padding costs the solver nothing.
        chunk = max(chunk, min(whole_batch, _PARALLEL_HOST_ENTRIES // entries))
    workers = max((switch.workers for switch in switches), default=1)
    return max(chunk, min(workers, size))


@trace_scope()
def map_samples[T](
    fn: Callable[..., T],
    shared: Any,
    xs: PyTree[Array],
    *rest: PyTree,
    chunk_size: int | None,
    devices: Devices = None,
    fixed_size: bool = False,
    real: Bool[Array | np.ndarray, " batch"] | None = None,
    on_host: bool = False,
    staged: bool = True,
) -> T:
    """Computes `fn(shared, x, *rest)` for each sample, and stacks the results.

    Args:
        fn: A function at the top level of one of our modules, since its trace is kept for good.
        shared: What all samples have in common. It may hold user code.
        xs: The inputs, with the batch on the leading axis.
        *rest: More arguments with that axis.
        chunk_size: The samples that one core or device takes at once, or `None` for the default.
            On a single device it is lowered if the compiled program would not fit in memory.
        devices: To share the samples between.
        fixed_size: Whether every call will have a batch of this size. A chunk is then no larger
            than it needs to be.
        real: False for rows that are the caller's own padding. Host code skips them. Their
            results mean nothing, and every status among those is `INVALID_INPUT`.
        on_host: Whether to leave the results as NumPy arrays, which spares a copy of them.
        staged: Whether to share the compiled solver with other programs, as `stages.py` describes.
            Without that, the first call takes longer and later ones are a little quicker.
    """
    size, mesh = batch_size(xs, "xs"), as_mesh(devices)
    batch = _Rows(xs, rest, np.ones(size, bool) if real is None else real)
    is_traced = is_transforming((shared, batch))
    if mesh is not None and not mesh.is_multi_process and not is_traced and has_direct_host(shared):
        mesh = None  # Devices could reach the host only by callbacks, and only one at a time.

    share = math.ceil(size / count(mesh))
    if chunk_size is not None:
        check_count("chunk_size", chunk_size)
    chunk = chunk_size or default_chunk_size(xs, shared)
    if is_traced or fixed_size:
        chunk = min(chunk, share)
    elif mesh is not None and chunk_size is None:
        chunk = min(chunk, 2 ** math.ceil(math.log2(share)))

    def rows_of(chunk: int) -> Int[np.ndarray, "chunks width"]:
        width = chunk * count(mesh)
        return np.arange(math.ceil(size / width) * width, dtype=np.int32).reshape(-1, width)

    with explaining_scalar_samples(xs):
        if is_traced:
            results = _map_traced(fn, shared, batch, rows_of(chunk), mesh)
            return results if real is None else failed_unless(real, results)
        while True:
            try:
                results = _map_from_host(fn, shared, batch, rows_of(chunk), mesh, staged=staged)
                break
            except TooLargeError as error:
                chunk = error.smaller(chunk)
    if real is not None:
        results = failed_unless(real, results)
    return results if on_host else jax.device_put(results)


@contextlib.contextmanager
def explaining_scalar_samples(xs: PyTree[Array]) -> Iterator[None]:
    """Explains a failure on inputs with one axis, which are often one sample and not a batch."""
    try:
        yield
    except ArgumentError:
        raise
    except Exception as error:
        is_table = isinstance(xs, dict) and len(xs) > 1  # Its columns are meant to be scalars.
        if is_table or any(leaf.ndim > 1 for leaf in jax.tree.leaves(xs)):
            raise
        raise ValueError(
            "`xs` has one axis, which is the batch axis, so each sample is a scalar. For a single "
            "sample pass `x[None]`, and for a list of samples `np.stack` it. "
            f"On a scalar this went wrong: {error}"
        ) from error


def _run_chunk[T](fn: Callable[..., T], shared: Any, chunk: _Rows, mesh: Mesh | None) -> T:
    def run_sample(shared: Any, sample: _Rows) -> T:
        result = fn(only_if(sample.real, shared), sample.xs, *sample.rest)
        if not host_switches(shared):
            return result
        # Host code has skipped the padding, whose NaN would set off `jax.debug_nans`.
        return trees.where(sample.real, result, jax.tree.map(jnp.zeros_like, result))

    def run_rows(shared: Any, rows: _Rows) -> T:
        return jax.vmap(lambda sample: run_sample(shared, sample))(rows)

    return on_shards(run_rows, mesh, shared, chunk)


def _take_chunk(batch: _Rows, rows: Int[Array | np.ndarray, " width"]) -> _Rows:
    """These rows of a batch. Those past its end become padding."""
    inside = rows < len(batch.real)
    chunk = trees.take(batch, rows.clip(max=len(batch.real) - 1))
    return chunk._replace(real=chunk.real & inside)


def _map_traced[T](
    fn: Callable[..., T], shared: Any, batch: _Rows, rows: np.ndarray, mesh: Mesh | None
) -> T:
    """Inside the caller's own transformation, the loop over chunks is part of their program."""
    batch, cache = jax.tree.map(jnp.asarray, batch), cache_for(shared)
    results = jax.lax.map(
        lambda rows: cache.call(_run_chunk, fn, shared, _take_chunk(batch, rows), mesh), rows
    )
    return jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:])[: len(batch.real)], results)


def _map_from_host[T](
    fn: Callable[..., T],
    shared: Any,
    batch: _Rows,
    rows: np.ndarray,
    mesh: Mesh | None,
    *,
    staged: bool,
) -> T:
    """Keeps the batch and the results on the host, so that a device holds one chunk at a time."""
    cache, device = cache_for(shared), home_device((shared, batch))
    batch = jax.tree.map(_on_host, batch)
    shared = unplaced(shared, keep=everywhere(mesh) if mesh else only_on(device))

    if mesh is not None or is_debugging():
        # One program lets JAX see no intermediate values, which hold infinities on purpose.
        workers = 1

        def run(chunk: _Rows) -> T:
            return gather(cache.call(_run_host_chunk, fn, shared, chunk, mesh), mesh)

    else:
        can_shrink = rows.shape[1] > 1
        with collector_paused():
            traced = cache.trace(_run_host_chunk, fn, shared, _take_chunk(batch, rows[0]), mesh)
            staged = staged or summarise(traced.jaxpr).has_host_call
            if can_shrink:
                require_room(least_bytes(traced.jaxpr), device)
            program = (compile_in_stages if staged else compile_whole)(traced.jaxpr, device)
        if can_shrink:
            require_room(program.working_bytes, device)
        workers = count_side_by_side(summarise(traced.jaxpr), program.working_bytes)
        shared_arrays = place(separate_arrays(shared)[1], device)

        def run(chunk: _Rows) -> T:
            results = program(*shared_arrays, *place(jax.tree.leaves(chunk), device))
            static, arrays = traced.out_tree.unflatten(map(np.asarray, results))
            return static.fill(arrays)

    results = _Results(len(batch.real))
    run_each(lambda i: results.store(rows[i], run(_take_chunk(batch, rows[i]))), len(rows), workers)
    return results.values


class _Results:
    """The results of a whole batch, into which each chunk's are written as they arrive."""

    def __init__(self, size: int):
        self.size = size
        self.values: Any = None
        self.lock = threading.Lock()

    def store(self, rows: Int[np.ndarray, " width"], chunk: PyTree[np.ndarray]) -> None:
        with self.lock:
            if self.values is None:
                self.values = jax.tree.map(self._allocate, chunk)
        rows = rows[rows < self.size]
        trees.put(self.values, rows, trees.take(chunk, slice(len(rows))))

    def _allocate(self, like: np.ndarray) -> np.ndarray:
        return np.empty((self.size, *like.shape[1:]), like.dtype)


class _KeyData(eqx.Module):
    """Random keys as plain integers, which NumPy can index."""

    data: Any
    kind: Any = eqx.field(static=True)


def _on_host(leaf: Array) -> np.ndarray | _KeyData:
    if trees.is_key(leaf):
        return _KeyData(np.asarray(jax.random.key_data(leaf)), jax.random.key_impl(leaf))
    return np.asarray(leaf)


def _run_host_chunk[T](fn: Callable[..., T], shared: Any, chunk: _Rows, mesh: Mesh | None) -> T:
    def restore(node: Any) -> Any:
        is_key = isinstance(node, _KeyData)
        return jax.random.wrap_key_data(node.data, impl=node.kind) if is_key else node

    chunk = jax.tree.map(restore, chunk, is_leaf=lambda node: isinstance(node, _KeyData))
    return _run_chunk(fn, shared, chunk, mesh)
