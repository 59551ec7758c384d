"""Spreading a batch over several devices, on one host or on many."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import equinox as eqx
import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

T = TypeVar("T")
Devices = Sequence[Any] | Mesh | None
AXIS = "samples"


def as_mesh(devices: Devices) -> Mesh | None:
    """A mesh with one axis, from a list of devices or from any mesh."""
    if devices is None:
        return None
    flat = np.ravel(devices.devices if isinstance(devices, Mesh) else np.array(devices, object))
    if not flat.size or not all(isinstance(device, jax.Device) for device in flat):  # pyright: ignore
        raise TypeError(
            f"`devices` must be a list such as `jax.devices()`, but is {devices!r:.80}."
        )
    return Mesh(flat, (AXIS,))


def count(mesh: Mesh | None) -> int:
    """The devices in a mesh."""
    return 1 if mesh is None else mesh.size


def on_shards(fn: Callable[..., T], mesh: Mesh | None, shared: Any, *batches: Any) -> T:
    """`fn(shared, *rows)` of each device's own rows, joined. Devices meet only at the end."""
    if mesh is None:
        return fn(shared, *batches)
    result = _shard_map(fn, mesh, PartitionSpec(AXIS), shared, batches)
    return jax.lax.with_sharding_constraint(result, NamedSharding(mesh, PartitionSpec()))


def sum_over_shards(
    fn: Callable[..., tuple[T, Any]], mesh: Mesh | None, shared: Any, *batches: Any
) -> tuple[T, Any]:
    """The same for a function with two results: the first is summed, and the second joined."""
    if mesh is None:
        return fn(shared, *batches)

    def shard(*args: Any) -> tuple[T, Any]:
        total, rows = fn(*args)
        return jax.lax.psum(total, AXIS), jax.lax.all_gather(rows, AXIS, tiled=True)

    return _shard_map(shard, mesh, PartitionSpec(), shared, batches)


def _shard_map(fn: Callable, mesh: Mesh, out: PartitionSpec, shared: Any, batches: tuple) -> Any:
    arrays, rest = eqx.partition(shared, eqx.is_array)
    body = lambda arrays, batches: fn(eqx.combine(arrays, rest), *batches)
    specs = (PartitionSpec(), PartitionSpec(AXIS))
    return jax.shard_map(body, mesh=mesh, in_specs=specs, out_specs=out, check_vma=False)(
        arrays, batches
    )


def replicate(tree: T, mesh: Mesh | None) -> T:
    """The tree with a copy of each array on every device."""
    if mesh is None:
        return tree
    arrays, rest = eqx.partition(tree, eqx.is_array)
    everywhere = NamedSharding(mesh, PartitionSpec())
    return eqx.combine(jax.jit(lambda a: a, out_shardings=everywhere)(arrays), rest)


def local(tree: T, mesh: Mesh | None) -> T:
    """The inverse of `replicate`: arrays that are tied to no device."""
    if mesh is None:
        return tree
    arrays, rest = eqx.partition(tree, lambda leaf: isinstance(leaf, jax.Array))
    return eqx.combine(jax.device_put(jax.device_get(arrays)), rest)


def agree(value: float, mesh: Mesh | None) -> float:
    """The first process's value. Processes that read their own clocks would fall out of step."""
    if mesh is None or not mesh.is_multi_process:
        return value
    from jax.experimental import multihost_utils

    digits = multihost_utils.broadcast_one_to_all(np.array([value], np.float64).view(np.int32))
    return float(np.array(digits).view(np.float64)[0])


def writes(mesh: Mesh | None) -> bool:
    """Whether this process is the one that writes files."""
    return mesh is None or not mesh.is_multi_process or jax.process_index() == 0
