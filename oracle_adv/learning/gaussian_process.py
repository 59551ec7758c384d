"""Gaussian processes in float64 on the host, whose outputs all share one kernel."""

import dataclasses
import math

import numpy as np
from jaxtyping import Float
from scipy import linalg, optimize
from scipy.spatial.distance import cdist

Features = Float[np.ndarray, "count features"]
Outputs = Float[np.ndarray, "count outputs"]

_USUAL_LENGTH = 4.0  # The centre of the prior on each length, in standard deviations of the inputs.
_LENGTH_BOUNDS = (0.02, 200.0)
_NOISE_BOUNDS = (1e-8, 1.0)
_ITERATIONS = 15


def matern[T](scaled_distance: T, numpy=np) -> T:
    """The Matérn 5/2 kernel, for distances in units of its length. `numpy` may be JAX's."""
    root = math.sqrt(5) * numpy.asarray(scaled_distance)
    return (1 + root + root**2 / 3) * numpy.exp(-root)


@dataclasses.dataclass(frozen=True)
class Kernel:
    """A Matérn kernel of variance 1.

    Attributes:
        lengths: The length of each feature.
        noise: The variance that no smooth function explains, such as the steps of a tree.
    """

    lengths: Float[np.ndarray, " features"]
    noise: float

    @staticmethod
    def initial(num_features: int) -> Kernel:
        return Kernel(np.full(num_features, _USUAL_LENGTH), noise=1e-3)

    def __call__(self, a: Features, b: Features) -> Float[np.ndarray, "a b"]:
        return matern(cdist(a / self.lengths, b / self.lengths))

    def fitted(self, features: Features, outputs: Outputs) -> tuple[Kernel, float]:
        """The likeliest kernel near this one, and its cost: minus the log of its posterior.

        Costs can be compared between outputs in the same units.
        """
        centred = outputs - outputs.mean(axis=0)
        start = np.log([*self.lengths, self.noise])
        result = optimize.minimize(
            _cost,
            start,
            args=(features, centred @ centred.T),
            jac=True,
            method="L-BFGS-B",
            bounds=np.log([*[_LENGTH_BOUNDS] * len(self.lengths), _NOISE_BOUNDS]),
            options={"maxfun": _ITERATIONS},
        )
        return Kernel(np.exp(result.x[:-1]), noise=math.exp(result.x[-1])), float(result.fun)


def _cost(
    parameters: Float[np.ndarray, " parameters"], features: Features, outer: np.ndarray
) -> tuple[float, Float[np.ndarray, " parameters"]]:
    """The cost and its gradient in the logarithms of the lengths and the noise.

    The variance is set to its best value. Outputs are rarely independent, so they count as one.
    """
    count = len(features)
    scaled, noise = features / np.exp(parameters[:-1]), math.exp(parameters[-1])
    distances = cdist(scaled, scaled)
    factor = linalg.cho_factor(matern(distances) + noise * np.eye(count))
    inverse = linalg.cho_solve(factor, np.eye(count))
    energy = max(np.sum(inverse * outer), np.finfo(float).tiny)
    from_prior = parameters[:-1] - math.log(_USUAL_LENGTH)
    cost = (
        count / 2 * math.log(energy)
        + np.log(np.diag(factor[0])).sum()
        + from_prior @ from_prior / 4
    )

    by_entry = (inverse - count * (inverse @ outer @ inverse) / energy) / 2
    root = math.sqrt(5) * distances
    weights = by_entry * 5 / 3 * (1 + root) * np.exp(-root)
    # This is the sum of weights[i, j] * (scaled[i] - scaled[j]) ** 2 over i and j.
    by_length = 2 * (weights.sum(axis=1) @ scaled**2 - np.sum(scaled * (weights @ scaled), axis=0))
    return cost, np.append(by_length + from_prior / 2, noise * np.trace(by_entry))


class GaussianProcess:
    """The posterior after some observations. Each output has its own mean and variance."""

    def __init__(self, kernel: Kernel, features: Features, outputs: Outputs):
        self._kernel, self._features = kernel, features
        self._mean = outputs.mean(axis=0)
        covariance = kernel(features, features) + kernel.noise * np.eye(len(features))
        self._factor = linalg.cholesky(covariance, lower=True)
        centred = outputs - self._mean
        self._weights = linalg.cho_solve((self._factor, True), centred)
        self._variances = np.mean(centred * self._weights, axis=0).clip(min=0)

    def predict(self, features: Features) -> tuple[Outputs, Outputs]:
        """The mean and the standard deviation of each output at some points."""
        covariances = self._kernel(features, self._features)
        explained = linalg.solve_triangular(self._factor, covariances.T, lower=True)
        share = (1 - np.sum(explained**2, axis=0)).clip(min=0)
        return self._mean + covariances @ self._weights, np.sqrt(np.outer(share, self._variances))
