"""A correction that makes a predicted error agree with one sample's own solves.

A solve gives a whole vector of errors, not only its norm. So the solves around the best point show
how the error changes in every combination of their directions, and none of that is lost when the
search moves on. Finite differences of the norm would have to start again at each step.
"""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float
from scipy.spatial.distance import cdist

from ..constraints.protocol import Vector
from ..core.matrices import product
from .gaussian_process import matern
from .trials import REMEMBERED_ROUNDS

MOST_POINTS = REMEMBERED_ROUNDS + 1  # The best point may be older than those rounds.
_LENGTH = 3.0  # The kernel's length, in typical distances from the best point.
_NOISE = 1e-5  # It bounds the weights, so that float32 can sum them.


class Correction(eqx.Module):
    """A Gaussian process through some points, whose prior mean is its value at the best of them."""

    points: Float[Array | np.ndarray, "points size"]
    weights: Float[Array | np.ndarray, "points outputs"]
    mean: Float[Array | np.ndarray, " outputs"]
    length: Float[Array | np.ndarray, ""]

    def __call__(self, z: Vector) -> Float[Array, " outputs"]:
        squares = jnp.sum(((self.points - z[None]) / self.length) ** 2, axis=1)
        # The root has no slope at zero, where the kernel's own slope is zero.
        distances = jnp.where(squares > 0, jnp.sqrt(jnp.where(squares > 0, squares, 1)), 0)
        return product(matern(distances, jnp), jnp.asarray(self.weights)) + self.mean


def fit_correction(
    points: Float[np.ndarray, "count size"],
    values: Float[np.ndarray, "count outputs"],
    is_valid: Bool[np.ndarray, " count"],
) -> Correction:
    """The correction through the valid points, the first of which is the best.

    Its arrays have room for `MOST_POINTS`, so that all corrections share one compilation.
    """
    dtype = points.dtype
    all_points = np.zeros((MOST_POINTS, points.shape[1]), dtype)
    weights = np.zeros((MOST_POINTS, values.shape[1]), dtype)
    mean, length = values[0], 1.0

    points, values = points[is_valid], values[is_valid]
    distances = cdist(points, points)
    if distances.any():
        length = _LENGTH * np.median(distances[0, distances[0] > 0])
        covariance = matern(distances / length) + _NOISE * np.eye(len(points))
        all_points[: len(points)] = points
        weights[: len(points)] = np.linalg.solve(covariance, values - mean[None])
    return Correction(all_points, weights, mean.astype(dtype), np.asarray(length, dtype))
