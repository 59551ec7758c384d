"""Comparing input directions: of attacks, of J^T e, and of singular vectors."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from ..core import trees
from ..core.matrices import orthonormal, product, svd
from ..core.norms import angle, normalise


def _unit_vectors(first: PyTree, second: PyTree, leading: int) -> tuple[Array, Array]:
    """Both as flat unit vectors on their leading axes. A zero vector becomes NaN."""
    pair = trees.as_floats(first, "first"), trees.as_floats(second, "second")
    if trees.shapes(pair[0]) != trees.shapes(pair[1]):
        raise ValueError(f"The two must have one shape, but have {trees.shapes(pair)}.")

    def unit(tree: PyTree[Array]) -> Array:
        v = trees.flatten(tree)
        return trees.nan_unless(jnp.any(v != 0), normalise(v))

    for _ in range(leading):
        unit = jax.vmap(unit)
    return trees.cast((unit(pair[0]), unit(pair[1])), trees.dtype_of(pair))


def direction_similarity(first: PyTree, second: PyTree) -> Float[Array, " batch"]:
    """The absolute cosine between two batches of directions. NaN where either is zero."""
    a, b = _unit_vectors(first, second, 1)
    return jnp.minimum(jnp.abs(jnp.sum(a * b, axis=-1)), 1)


def rank_angles(first: PyTree, second: PyTree) -> Float[Array, "batch k"]:
    """The acute angle, in degrees, between singular vectors of the same rank.

    Args:
        first: The `right` or `left` of a [`SingularTriplets`][oracle_adv.SingularTriplets].
        second: The same of another.
    """
    angles = jax.vmap(jax.vmap(angle))(*_unit_vectors(first, second, 2))
    return jnp.minimum(angles, 180 - angles)


def subspace_similarity(first: PyTree, second: PyTree) -> Float[Array, "batch k"]:
    """Column j is the mean principal cosine between the spans of the leading j + 1 vectors.

    Args:
        first: The `right` or `left` of a [`SingularTriplets`][oracle_adv.SingularTriplets].
        second: The same of another.
    """
    a, b = map(jax.vmap(orthonormal), _unit_vectors(first, second, 2))
    overlap = product(a, b.mT)
    ranks = jnp.arange(1, overlap.shape[-1] + 1, dtype=overlap.dtype)
    inside = ranks[None] <= ranks[:, None]
    corners = jnp.where((inside[:, :, None] & inside[:, None])[None], overlap[:, None], 0)
    return jnp.minimum(jax.vmap(jax.vmap(svd))(corners)[1].sum(axis=-1) / ranks[None], 1)
