"""Spreading a batch over several devices, on one host or on many."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import equinox as eqx
import jax
import numpy as np
from jax.extend.core import jaxpr_as_fun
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
    """`fn(shared, *rows)` of each device's own rows. The results stay where they were made."""
    if mesh is None:
        return fn(shared, *batches)
    return _spread(fn, mesh, shared, batches, lambda rows: rows, PartitionSpec(AXIS))


def sum_over_shards(
    fn: Callable[..., tuple[T, Any]], mesh: Mesh | None, shared: Any, *batches: Any
) -> tuple[T, Any]:
    """The same for a function with two results: the first is summed, and the second joined."""
    if mesh is None:
        return fn(shared, *batches)
    merge = lambda pair: (
        jax.lax.psum(pair[0], AXIS),
        jax.lax.all_gather(pair[1], AXIS, tiled=True),
    )
    return _spread(fn, mesh, shared, batches, merge, PartitionSpec())


def _spread(
    fn: Callable, mesh: Mesh, shared: Any, batches: tuple, merge: Callable, out: PartitionSpec
) -> Any:
    arrays, rest = eqx.partition(shared, eqx.is_array)
    plain = lambda a, parts=1: jax.ShapeDtypeStruct(
        (len(a) // parts, *a.shape[1:]) if a.ndim else (),
        a.dtype,
        weak_type=jax.typeof(a).weak_type,
    )
    # It is traced as for one device. Inside `shard_map`, Diffrax's checkpoints refuse their own
    # arguments, whose types have come to name the mesh.
    trace = jax.make_jaxpr(lambda a, rows: fn(eqx.combine(a, rest), *rows), return_shape=True)
    program, like = trace(
        jax.tree.map(plain, arrays), jax.tree.map(lambda a: plain(a, mesh.size), batches)
    )

    def shard(*args: Any) -> Any:
        results = jaxpr_as_fun(program)(*jax.tree.leaves(args))
        return merge(jax.tree.structure(like).unflatten(results))

    specs = {"in_specs": (PartitionSpec(), PartitionSpec(AXIS)), "out_specs": out}
    return jax.shard_map(shard, mesh=mesh, check_vma=False, **specs)(arrays, batches)


def replicate(tree: T, mesh: Mesh | None) -> T:
    """The tree with a copy of each array on every device."""
    if mesh is None:
        return tree
    arrays, rest = eqx.partition(tree, eqx.is_array)
    everywhere = NamedSharding(mesh, PartitionSpec())
    return eqx.combine(jax.jit(_identity, out_shardings=everywhere)(arrays), rest)


def _identity(tree: T) -> T:
    return tree


def gather(tree: T, mesh: Mesh) -> T:
    """Sharded results as NumPy arrays, in every process.

    Devices never wait for each other in a program that solves. XLA ends the process if CPU devices
    reach an exchange more than 40 s apart, as uneven solves may.
    """
    if mesh.is_multi_process:
        tree = replicate(jax.block_until_ready(tree), mesh)
    return jax.device_get(tree)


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
