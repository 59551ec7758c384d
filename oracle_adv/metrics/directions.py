"""Comparing input directions: of attacks, of J^T e, and of singular vectors."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from ..core import trees
from ..core.matrices import orthonormal, product, svd
from ..core.norms import angle, normalise


def direction_similarity(first: PyTree, second: PyTree) -> Float[Array, " batch"]:
    """The absolute cosine between two directions, for each sample. It is NaN if either is zero.

    Args:
        first: A batch of directions, such as an attack's perturbations.
        second: Another of the same shape, such as the `direction` of a `JacobianError`.
    """
    a, b = _unit_vectors(first, second, leading_axes=1)
    return jnp.minimum(jnp.abs(jnp.sum(a * b, axis=-1)), 1)


def rank_angles(first: PyTree, second: PyTree) -> Float[Array, "batch k"]:
    """The acute angle, in degrees, between singular vectors of the same rank.

    Args:
        first: The `right` or `left` of a [`SingularTriplets`][oracle_adv.SingularTriplets].
        second: The vectors of the same side of another, with the same shape.
    """
    a, b = _unit_vectors(first, second, leading_axes=2)
    angles = jax.vmap(jax.vmap(angle))(a, b)
    return jnp.minimum(angles, 180 - angles)


def subspace_similarity(first: PyTree, second: PyTree) -> Float[Array, "batch k"]:
    """How far the spans of two sets of leading singular vectors agree, from 0 to 1.

    Column j is the mean cosine of the principal angles between the spans of the first j + 1.

    Args:
        first: The `right` or `left` of a [`SingularTriplets`][oracle_adv.SingularTriplets].
        second: The vectors of the same side of another, with the same shape.
    """
    a, b = _unit_vectors(first, second, leading_axes=2)
    overlap = product(jax.vmap(orthonormal)(a), jax.vmap(orthonormal)(b).mT)
    # The cosines for the first j vectors are the singular values of the overlap's leading j by j
    # corner. Filling each corner up with zeros gives all of them one shape, and adds no cosine.
    ranks = jnp.arange(1, overlap.shape[-1] + 1, dtype=overlap.dtype)
    is_leading = ranks[None] <= ranks[:, None]
    in_corner = is_leading[:, :, None] & is_leading[:, None, :]
    corners = jnp.where(in_corner[None], overlap[:, None], 0)
    cosines = jax.vmap(jax.vmap(svd))(corners)[1]
    return jnp.minimum(cosines.sum(axis=-1) / ranks[None], 1)


def _unit_vectors(first: PyTree, second: PyTree, *, leading_axes: int) -> tuple[Array, Array]:
    """Flattens all but the leading axes of both, and normalises. A zero vector becomes NaN."""
    first = trees.as_floats(first, "first")
    second = trees.as_floats(second, "second")
    if trees.shapes(first) != trees.shapes(second):
        raise ValueError(f"The two must have one shape, but have {trees.shapes((first, second))}.")
    to_unit = _unit_vector
    for _ in range(leading_axes):
        to_unit = jax.vmap(to_unit)
    return trees.cast((to_unit(first), to_unit(second)), trees.dtype_of((first, second)))


def _unit_vector(tree: PyTree[Array]) -> Float[Array, " size"]:
    vector = trees.flatten(tree)
    return trees.nan_unless(jnp.any(vector != 0), normalise(vector))
