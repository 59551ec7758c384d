"""Comparing input directions: of attacks, of J^T e, and of singular vectors."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from ..core import trees
from ..core.matrices import orthonormal, product, svd
from ..core.norms import angle, normalise


def direction_similarity(first: PyTree, second: PyTree) -> Float[Array, " batch"]:
    """Measures how nearly two directions lie on one line, for each sample of a batch.

    Use it to see whether two attacks found the same change, or whether a local metric predicted the
    change that an attack found.

    Example:
        ```python
        first = np.array([[1.0, 0.0], [1.0, 0.0]])
        second = np.array([[-2.0, 0.0], [0.0, 3.0]])
        print(oa.direction_similarity(first, second))  # -> [1. 0.]
        ```

    Args:
        first: A batch of directions, such as an attack's perturbations.
        second: Another of the same shape, such as the `direction` of a `JacobianError`.

    Returns:
        The absolute cosine of each angle, which is 1 for parallel or opposite directions and 0 for
        orthogonal ones. It is NaN if either direction is zero.
    """
    a, b = _unit_vectors(first, second, leading_axes=1)
    return jnp.minimum(jnp.abs(jnp.sum(a * b, axis=-1)), 1)


def rank_angles(first: PyTree, second: PyTree) -> Float[Array, "batch k"]:
    """Compares two sets of singular vectors, the first with the first, and so on.

    Use it to see whether a model responds to the same directions as its solver. Vectors whose
    singular values lie close together can swap places or mix, which
    [`subspace_similarity`][oracle_adv.subspace_similarity] allows for.

    Args:
        first: The `right` or `left` of a [`SingularTriplets`][oracle_adv.SingularTriplets].
        second: The vectors of the same side of another, with the same shape.

    Returns:
        The acute angle in degrees, for each sample and each rank.
    """
    a, b = _unit_vectors(first, second, leading_axes=2)
    angles = jax.vmap(jax.vmap(angle))(a, b)
    return jnp.minimum(angles, 180 - angles)


def subspace_similarity(first: PyTree, second: PyTree) -> Float[Array, "batch k"]:
    """Measures how far the spans of two sets of leading singular vectors agree.

    Unlike [`rank_angles`][oracle_adv.rank_angles], it does not depend on the order of the vectors
    within a span.

    Args:
        first: The `right` or `left` of a [`SingularTriplets`][oracle_adv.SingularTriplets].
        second: The vectors of the same side of another, with the same shape.

    Returns:
        An array of shape `(batch, k)`. Column j is the mean cosine of the principal angles between
        the spans of the first j + 1 vectors. It is 1 for equal spans, and 0 for orthogonal ones.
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
