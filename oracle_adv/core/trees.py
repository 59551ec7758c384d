"""Small operations on pytrees of arrays."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, ArrayLike, Bool, Float, PyTree

from . import integers
from .precision import check_sample


def is_traced(tree: PyTree) -> bool:
    """Whether any leaf is a tracer, so that its value cannot be read now."""
    return any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(tree))


def is_concrete(tree: PyTree) -> bool:
    """Whether every leaf has values that can be read now, unlike a tracer or a mere shape."""
    return not any(isinstance(a, Tracer | jax.ShapeDtypeStruct) for a in jax.tree.leaves(tree))


def is_key(array: Any) -> bool:
    """Whether this is an array of random keys, which NumPy cannot hold."""
    return isinstance(array, jax.Array) and jnp.issubdtype(array.dtype, jax.dtypes.prng_key)


def like(array: Any) -> jax.ShapeDtypeStruct:
    """The shape and the type that JAX would give an array, without its values or its device."""
    aval = jax.typeof(array)
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type)


def like_sample(batch: PyTree) -> PyTree[jax.ShapeDtypeStruct]:
    """The shapes and dtypes of one sample of a batch."""
    return jax.tree.map(lambda leaf: like(leaf).update(shape=leaf.shape[1:]), batch)


def like_batch(sample: PyTree) -> PyTree[jax.ShapeDtypeStruct]:
    """The shapes and dtypes of a batch that holds only this sample."""
    return jax.tree.map(lambda leaf: like(leaf).update(shape=(1, *leaf.shape)), sample)


def instances[T](tree: PyTree, kind: type[T]) -> list[T]:
    """The nodes of a tree that are of this class. It does not look inside those."""
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, kind))
    return [node for node in nodes if isinstance(node, kind)]


def zeros_like[T](tree: T) -> T:
    """Zeros in the shapes and dtypes of a tree's leaves."""
    return jax.tree.map(jnp.zeros_like, tree)


def broadcast_unbatched[T](tree: T, is_batched: PyTree[bool], size: int) -> T:
    """Gives every leaf a batch axis. It is for the rules of `jax.custom_batching.custom_vmap`."""

    def broadcast(leaf: Array, has_axis: bool) -> Array:
        return leaf if has_axis else jnp.broadcast_to(leaf, (size, *leaf.shape))

    return jax.tree.map(broadcast, tree, is_batched)


def parameter(value: Any) -> Array:
    """A number as an array leaf. It stays float64 until it is cast to an input's dtype."""
    return jnp.asarray(value) if is_traced(value) else np.asarray(value, np.float64)  # pyright: ignore


def parameters[T](tree: T) -> T:
    """`parameter` of every leaf. A list of numbers counts as one array."""

    def is_list_of_numbers(node: Any) -> bool:
        return isinstance(node, list) and all(map(np.isscalar, jax.tree.leaves(node)))

    return jax.tree.map(parameter, tree, is_leaf=is_list_of_numbers)


def as_floats(tree: PyTree, name: str) -> PyTree[Array]:
    """Converts a user's arrays to JAX, and refuses those that are unfit to compute with."""
    check_sample(tree, name)
    integers.check_range(tree, name)
    tree = jax.tree.map(jnp.asarray, tree)
    check_floats(tree, name)
    return tree


def check_floats(tree: PyTree[Array], name: str) -> None:
    """Raises unless the leaves hold real floating-point values. Some, not all, may be integers."""
    for leaf in integers.other_leaves(tree) or jax.tree.leaves(tree):
        if not jnp.issubdtype(leaf.dtype, jnp.floating):
            raise TypeError(
                f"`{name}` has dtype {leaf.dtype}, but must hold real floating-point values. "
                "Convert it to the physical values first, for instance with `.astype('float32')`."
            )


def shapes(tree: PyTree) -> PyTree:
    """The tree with each leaf replaced by its shape, for comparisons and messages."""
    return jax.tree.map(jnp.shape, tree)


def all_finite(tree: PyTree[Array]) -> Bool[Array, ""]:
    """Whether no entry is NaN or infinite."""
    return jnp.all(jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)], bool))


def nan_unless[T](condition: Bool[ArrayLike, ""], tree: T) -> T:
    """The tree, or NaN. It multiplies, so that derivatives become NaN too. Integers stay."""

    def of_leaf(leaf: Array) -> Array:
        if integers.is_integer(leaf):
            return leaf
        return leaf * jnp.where(condition, 1, jnp.nan).astype(leaf.dtype)

    return jax.tree.map(of_leaf, tree)


def where[T](condition: Bool[ArrayLike, ""], if_true: T, if_false: T) -> T:
    """Picks one of two trees of the same structure."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def take[T](tree: T, index: Any) -> T:
    """Indexes the leading axis of every leaf."""
    return jax.tree.map(lambda leaf: leaf[index], tree)


def put[T](tree: T, index: Any, values: T) -> None:
    """Writes into the leading axis of every leaf, which must be a NumPy array."""
    jax.tree.map(lambda leaf, new: operator.setitem(leaf, index, new), tree, values)


def concatenate[T](batches: Sequence[T]) -> T:
    """Joins batches on the host, where any number of them takes no compilation."""
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *batches)


def stack[T](samples: Iterable[T], axis: int = 0) -> T:
    """Joins trees along a new axis, on the host."""
    return jax.tree.map(lambda *leaves: np.stack(leaves, axis), *samples)


def add[T](*terms: T) -> T:
    """The sum of trees of the same structure."""
    return jax.tree.map(lambda first, *rest: sum(rest, first), *terms)


def dtype_of(tree: PyTree[Array]) -> np.dtype:
    """The widest of the leaves' dtypes. Integers beside floating-point values do not count."""
    return integers.dtype_of_others(tree)


def coarsest_eps(tree: PyTree[Array]) -> float:
    """The relative rounding of the least precise floating-point leaf."""
    return max(float(jnp.finfo(leaf.dtype).eps) for leaf in integers.other_leaves(tree))


def cast[T](tree: T, dtype: np.dtype) -> T:
    """Every leaf in one real dtype."""
    if any(jnp.iscomplexobj(leaf) for leaf in jax.tree.leaves(tree)):
        raise TypeError(
            "A model or an oracle returned complex values. Return the real and imaginary parts "
            "instead, for instance as `jnp.stack([y.real, y.imag])`."
        )
    return jax.tree.map(lambda leaf: jnp.asarray(leaf).astype(dtype), tree)


def flatten(tree: PyTree[Array]) -> Float[Array, " size"]:
    """All entries as one vector, in the widest of the leaves' dtypes."""
    return jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(cast(tree, dtype_of(tree)))])


def split_by_leaf(vector: Array, like: PyTree) -> list[Array]:
    """A flat vector in pieces, one for each leaf of `like`."""
    return jnp.split(vector, np.cumsum([leaf.size for leaf in jax.tree.leaves(like)])[:-1])


def unflatten[T](vector: Float[Array, " size"], like: T) -> T:
    """The inverse of `flatten`, except that integer leaves stay floating-point."""
    leaves, structure = jax.tree.flatten(integers.floats_like(like))
    pairs = zip(split_by_leaf(vector, leaves), leaves, strict=True)
    return structure.unflatten([p.reshape(leaf.shape).astype(leaf.dtype) for p, leaf in pairs])


def broadcast_like[T](value: PyTree, like: T, name: str) -> T:
    """Spreads a scalar, an array or a prefix tree over one sample's shapes and dtypes."""

    def spread(v: ArrayLike, leaf: Array) -> Array:
        if np.ndim(v) not in (0, leaf.ndim):  # Which axis it meant would be a guess.
            raise ValueError("It must be a number, or have as many axes as a sample.")
        return jnp.broadcast_to(jnp.asarray(v).astype(leaf.dtype), leaf.shape)

    try:
        return jax.tree.map(spread, jax.tree.broadcast(value, like), integers.floats_like(like))
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"`{name}` has shape {shapes(value)}, which does not fit one sample of shape "
            f"{shapes(like)}."
        ) from error


def replace[T](module: T, **fields: Any) -> T:
    """A copy of a module with some fields changed, static ones too, without its `__init__`."""
    # `copy.copy` would call Equinox's `__new__`, which holds the copy until an `__init__` ends.
    changed = object.__new__(type(module))
    vars(changed).update(vars(module), **fields)
    return changed


class Frozen(eqx.Module):
    """Marks a part of a model that training leaves alone.

    Attributes:
        value: Any pytree.
    """

    value: Any
