"""Amplitude spectra of Gaussian random fields.

Each maps |m|, the length of a mode's integer index vector, to the standard deviation of that
mode's coefficient. Any function of |m| serves as well.
"""

import math

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

Modes = Float[Array, " *modes"]


class GaussianSpectrum(eqx.Module):
    """exp(-(2 pi m length)^2 / 2): white noise smoothed by a Gaussian.

    Attributes:
        length: The Gaussian's standard deviation, as a share of the domain.
    """

    length: float

    def __call__(self, m: Modes) -> Modes:
        return jnp.exp(-((2 * math.pi * self.length * m) ** 2) / 2)


class MaternSpectrum(eqx.Module):
    """(1 + (length m)^2)^(-(smoothness + num_dims / 2) / 2).

    Attributes:
        length: The reciprocal of the mode where the decay sets in.
        smoothness: The Matern parameter nu.
        num_dims: The field's number of axes.
    """

    length: float
    smoothness: float
    num_dims: int = 1

    def __call__(self, m: Modes) -> Modes:
        return PowerLawSpectrum(self.smoothness + self.num_dims / 2, 1 / self.length)(m)


class PowerLawSpectrum(eqx.Module):
    """(1 + (m / corner)^2)^(-alpha / 2).

    Attributes:
        alpha: The exponent of the decay.
        corner: The mode where it sets in.
    """

    alpha: float
    corner: float

    def __call__(self, m: Modes) -> Modes:
        return (1 + (m / self.corner) ** 2) ** (-self.alpha / 2)


class LaplacianSpectrum(eqx.Module):
    """tau^(alpha - 1) ((wavenumber m)^2 + tau^2)^(-alpha / 2), with no constant mode.

    The covariance is proportional to (tau^2 - Laplacian)^-alpha on the unit domain.

    Attributes:
        alpha: The exponent.
        tau: The inverse correlation length.
        wavenumber: That of mode 1: 2 pi for a periodic field, and pi for the cosine basis.
    """

    alpha: float
    tau: float
    wavenumber: float = 2 * math.pi

    def __call__(self, m: Modes) -> Modes:
        decay = PowerLawSpectrum(self.alpha, self.tau / self.wavenumber)(m)
        return jnp.where(m > 0, decay / self.tau, 0)
