"""Spreading a batch over several devices, on one host or on many."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax.extend.core import jaxpr_as_fun
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding
from jaxtyping import Array, PyTree

from ..core import trees

Devices = Sequence[Any] | Mesh | None
AXIS = "oracle_adv_samples"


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
    """The number of devices in a mesh."""
    return 1 if mesh is None else mesh.size


def _is_placed(leaf: Any) -> bool:
    """Whether this is an array that the user has put on particular devices."""
    return isinstance(leaf, jax.Array) and not trees.is_traced(leaf) and leaf.committed


def home_device(tree: PyTree) -> Any:
    """Where to work without a mesh: on the first device that an array was put on, or JAX's own."""
    for leaf in jax.tree.leaves(tree):
        if _is_placed(leaf) and not isinstance(leaf.sharding, NamedSharding):
            return leaf.device
    return jax.device_put(False).device


def place(arrays: list[Array], device: Any) -> list[Array]:
    """The arrays on one device. Those that are there already are not touched."""
    return [
        array
        if isinstance(array, jax.Array) and array.device == device
        else jax.device_put(array, device)
        for array in arrays
    ]


def unplaced[T](tree: T, keep: Sharding | None = None) -> T:
    """The tree with its arrays tied to no device, except for those with the sharding `keep`.

    JAX refuses a program whose arguments are tied to different devices, or to another mesh.
    """
    return _release(tree, lambda sharding: sharding != keep)


def off_other_meshes[T](tree: T) -> T:
    """The tree with no array on a user's own mesh, whose axes would enter the types of a trace."""

    def is_other_mesh(sharding: Sharding) -> bool:
        return isinstance(sharding, NamedSharding) and sharding.mesh.axis_names != (AXIS,)

    return _release(tree, is_other_mesh)


def _release[T](tree: T, is_unwanted: Callable[[Sharding], bool]) -> T:
    def is_tied(leaf: Any) -> bool:
        return _is_placed(leaf) and is_unwanted(leaf.sharding)

    def release(leaf: Any) -> Any:
        if not is_tied(leaf):
            return leaf
        if trees.is_key(leaf):
            data = jax.device_put(np.asarray(jax.random.key_data(leaf)))
            return jax.random.wrap_key_data(data, impl=jax.random.key_impl(leaf))
        return jax.device_put(np.asarray(leaf))

    return jax.tree.map(release, tree) if any(map(is_tied, jax.tree.leaves(tree))) else tree


@functools.cache
def only_on(device: Any) -> Sharding:
    """The sharding that keeps a whole array on one device."""
    return jax.device_put(False, device).sharding


def everywhere(mesh: Mesh) -> Sharding:
    """The sharding that gives every device a whole copy."""
    return NamedSharding(mesh, PartitionSpec())


def on_shards[T](fn: Callable[..., T], mesh: Mesh | None, shared: Any, *batches: Any) -> T:
    """Calls `fn(shared, *rows)` on each device's own rows. The results stay where they are made."""
    if mesh is None:
        return fn(shared, *batches)
    return _shard_map(fn, mesh, shared, batches, merge=_identity, out=PartitionSpec(AXIS))


def sum_over_shards[T](
    fn: Callable[..., tuple[T, Any]], mesh: Mesh | None, shared: Any, *batches: Any
) -> tuple[T, Any]:
    """`on_shards` for a function with two results: the first is summed, and the second joined."""
    if mesh is None:
        return fn(shared, *batches)

    def merge(results: tuple[T, Any]) -> tuple[T, Any]:
        summand, rows = results
        return jax.lax.psum(summand, AXIS), jax.lax.all_gather(rows, AXIS, tiled=True)

    return _shard_map(fn, mesh, shared, batches, merge=merge, out=PartitionSpec())


def _shard_map(
    fn: Callable, mesh: Mesh, shared: Any, batches: tuple, *, merge: Callable, out: PartitionSpec
) -> Any:
    shared_arrays, shared_rest = eqx.partition(shared, eqx.is_array)

    def one_shard(batch: Array) -> jax.ShapeDtypeStruct:
        like = trees.like(batch)
        return like.update(shape=(len(batch) // mesh.size, *like.shape[1:]))

    def call(arrays: Any, rows: tuple) -> Any:
        return fn(eqx.combine(arrays, shared_rest), *rows)

    # It is traced as for one device. Inside `shard_map`, Diffrax's checkpoints refuse their own
    # arguments, whose types have come to name the mesh.
    program, shapes = jax.make_jaxpr(call, return_shape=True)(
        jax.tree.map(trees.like, shared_arrays), jax.tree.map(one_shard, batches)
    )

    def run_shard(*args: Any) -> Any:
        results = jaxpr_as_fun(program)(*jax.tree.leaves(args))
        return merge(jax.tree.structure(shapes).unflatten(results))

    sharded = jax.shard_map(
        run_shard,
        mesh=mesh,
        in_specs=(PartitionSpec(), PartitionSpec(AXIS)),
        out_specs=out,
        check_vma=False,
    )
    return sharded(shared_arrays, batches)


def replicate[T](tree: T, mesh: Mesh | None) -> T:
    """The tree with a copy of each array on every device."""
    if mesh is None:
        return tree
    arrays, rest = eqx.partition(unplaced(tree), eqx.is_array)
    return eqx.combine(_copy_everywhere(arrays, mesh), rest)


def _copy_everywhere[T](arrays: T, mesh: Mesh) -> T:
    return jax.jit(_identity, out_shardings=everywhere(mesh))(arrays)


def _identity[T](tree: T) -> T:
    return tree


def gather[T](tree: T, mesh: Mesh | None) -> T:
    """Sharded results as NumPy arrays, in every process.

    Devices never wait for each other in a program that solves. XLA ends the process if CPU devices
    reach an exchange more than 40 s apart, as uneven solves may.
    """
    if mesh is not None and mesh.is_multi_process:
        tree = _copy_everywhere(jax.block_until_ready(tree), mesh)
    return jax.device_get(tree)


def local[T](tree: T, mesh: Mesh | None) -> T:
    """The inverse of `replicate`: arrays that are tied to no device."""
    return tree if mesh is None else unplaced(tree)


def agree(value: float, mesh: Mesh | None) -> float:
    """The first process's value. Processes that read their own clocks would fall out of step."""
    if mesh is None or not mesh.is_multi_process:
        return value
    from jax.experimental import multihost_utils

    # The value travels as two integers, since JAX would round a float64 to float32.
    halves = multihost_utils.broadcast_one_to_all(np.array([value], np.float64).view(np.int32))
    return float(np.array(halves).view(np.float64)[0])


def writes(mesh: Mesh | None) -> bool:
    """Whether this process is the one that writes files."""
    return mesh is None or not mesh.is_multi_process or jax.process_index() == 0
