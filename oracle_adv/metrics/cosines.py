"""The smoothest directions of an input, along which a Jacobian is probed when it has no VJP."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from ..core import integers, trees


def smoothest_directions(x: PyTree[Array], count: int) -> Float[Array, "count inputs"]:
    """The `count` lowest modes of an orthonormal cosine basis of x, or all if there are fewer.

    Each floating-point leaf has its own modes, which are zero on the other leaves.
    """
    leaves = jax.tree.leaves(x)
    shapes = [leaf.shape or (1,) for leaf in leaves]
    squared_wavenumbers = [np.sum(np.indices(shape) ** 2, axis=0).ravel() for shape in shapes]
    by_smoothness = np.argsort(np.concatenate(squared_wavenumbers), kind="stable")
    chosen = by_smoothness[~integers.entries(x)[by_smoothness]][:count]

    columns = []
    start = 0
    for shape, leaf in zip(shapes, leaves, strict=True):
        in_leaf = (chosen >= start) & (chosen < start + leaf.size)
        indices = np.where(in_leaf, chosen - start, 0)
        columns.append(_modes(shape, indices, in_leaf, trees.dtype_of(x)))
        start += leaf.size
    return jnp.concatenate(columns, axis=1)


def _modes(
    shape: tuple[int, ...],
    indices: Int[np.ndarray, " count"],
    wanted: Bool[np.ndarray, " count"],
    dtype: np.dtype,
) -> Float[Array, "count size"]:
    """The cosine modes of a grid that have these flat indices, or zero where not `wanted`."""
    # The outer products are left to JAX, so that the program holds only each axis's cosines.
    modes = jnp.asarray(wanted[:, None], dtype)
    for wavenumbers, points in zip(np.unravel_index(indices, shape), shape, strict=True):
        cosines = np.cos(np.pi * np.outer(wavenumbers, np.arange(points) + 0.5) / points)
        cosines /= np.linalg.norm(cosines, axis=1, keepdims=True)
        modes = (modes[:, :, None] * cosines[:, None].astype(dtype)).reshape(len(indices), -1)
    return modes
