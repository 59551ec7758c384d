"""Runs a one-sample function over a batch, in chunks of one compiled size."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.custom_batching
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, ArrayLike, Int, PyTree

from ..core import trees
from ..core.batches import batch_size
from ..external.host import calls_host
from .cores import map_calls
from .devices import Devices, as_mesh, count, gather, on_shards

T = TypeVar("T")


def default_chunk_size(xs: PyTree[Array], shared: Any = None) -> int:
    """A chunk that stays in cache on a CPU, and fills an accelerator.

    On a CPU it is the same for most batch sizes, so that they share one compilation. It is small
    enough for a usual batch to reach several cores, unless host code in `shared` must take turns.
    """
    size = batch_size(xs, "xs")
    entries = sum(math.prod(leaf.shape[1:]) for leaf in jax.tree.leaves(xs))
    if jax.default_backend() != "cpu":
        return max(1, min(size, 2**20 // entries))
    fits = max(1, 2 ** round(math.log2(2**13 / entries)))
    usual = 16 if calls_host(shared) else 8
    return 1 if size == 1 else min(fits, usual if size <= 256 else 256)


def map_samples(
    fn: Callable[..., T],
    shared: Any,
    xs: PyTree[Array],
    *rest: PyTree,
    chunk_size: int | None,
    devices: Devices = None,
    fixed_size: bool = False,
) -> T:
    """Computes `fn(shared, x, *rest)` for each sample.

    Each device, or each core, takes a chunk. The last is padded with NaN, which every oracle skips.
    If every call will have this `fixed_size` of batch, a chunk is no larger than it needs to be.
    """
    size = batch_size(xs, "xs")
    if chunk_size is not None and chunk_size < 1:
        raise ValueError(f"`chunk_size` must be at least 1, but is {chunk_size}.")
    # Under `jit` even arithmetic on a constant is traced, whatever the arguments are.
    traced = trees.is_traced((shared, xs, rest, jnp.negative(0)))
    mesh, fewest = as_mesh(devices), _prepare(shared, xs)
    share = -(-size // count(mesh))
    chunk = chunk_size or max(default_chunk_size(xs, shared), min(fewest, size))
    if traced or fixed_size:
        chunk = min(chunk, share)
    elif mesh and not chunk_size:
        chunk = min(chunk, 1 << (share - 1).bit_length())
    chunk *= count(mesh)
    rows = np.arange(-(-size // chunk) * chunk, dtype=np.int32).reshape(-1, chunk)
    if traced:
        each = lambda rows: _map_chunk(fn, shared, _select((xs, rest), rows), mesh)
        return jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:])[:size], jax.lax.map(each, rows))
    batch = jax.tree.map(jnp.asarray, (xs, rest))
    arguments = lambda index: (fn, shared, _select(batch, rows[index]), mesh)
    if mesh is None:
        parts = map_calls(_map_chunk, arguments, len(rows))
    else:
        parts = [gather(_map_chunk(*arguments(index)), mesh) for index in range(len(rows))]
    return jax.device_put(trees.take(trees.concatenate(parts), slice(size)))


def _prepare(shared: Any, xs: PyTree[Array]) -> int:
    """Shows the batch to the oracles in `shared`, and gives the chunk that they ask for."""
    prepares = lambda node: isinstance(node, eqx.Module) and hasattr(node, "prepare")
    nodes = filter(prepares, jax.tree.leaves(shared, is_leaf=prepares))
    return max((node.prepare(xs) for node in nodes), default=1)


@jax.jit
def _select(batch: tuple[PyTree, PyTree], rows: Int[ArrayLike, " chunk"]) -> tuple[PyTree, PyTree]:
    size = batch_size(batch[0], "xs")
    xs, rest = trees.take(batch, jnp.minimum(rows, size - 1))
    return jax.vmap(trees.nan_unless)(jnp.less(rows, size), xs), rest


@eqx.filter_jit
def _map_chunk(
    fn: Callable[..., T], shared: Any, chunk: tuple[PyTree, PyTree], mesh: Mesh | None
) -> T:
    try:
        each = lambda shared, *rows: jax.vmap(lambda x, rest: fn(shared, x, *rest))(*rows)
        return on_shards(each, mesh, shared, *chunk)
    except (IndexError, TypeError, ValueError) as error:
        if any(leaf.ndim > 1 for leaf in jax.tree.leaves(chunk[0])):
            raise
        raise ValueError(
            "`xs` has one axis, which is the batch axis, so each sample is a scalar. For a single "
            "sample pass `x[None]`, and for a list of samples `np.stack` it. "
            f"On a scalar this went wrong: {error}"
        ) from error


@jax.custom_batching.custom_vmap
def finite_sample(x: PyTree[Array]) -> PyTree[Array]:
    """x itself. Under `vmap`, one sample for the whole batch: a finite one if there is any."""
    return x


@finite_sample.def_vmap
def _finite_sample_of_batch(size: int, batched: list[PyTree], xs: PyTree[Array]):
    spread = lambda a, is_batched: a if is_batched else jnp.broadcast_to(a, (size, *a.shape))
    xs = jax.tree.map(spread, xs, batched[0])
    x = finite_sample(trees.take(xs, jnp.argmax(jax.vmap(trees.all_finite)(xs))))
    return x, jax.tree.map(lambda _: False, x)
