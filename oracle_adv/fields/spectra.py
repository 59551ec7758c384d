"""Amplitude spectra of Gaussian random fields.

Each maps |m|, the length of a mode's integer index vector, to the standard deviation of that
mode's coefficient. Any function of |m| serves as well.
"""

import math

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

Modes = Float[Array, " *modes"]
Number = float | Float[Array, ""]


class GaussianSpectrum(eqx.Module):
    """The spectrum of white noise that is smoothed by a Gaussian. Its fields are very smooth.

    ```text
    amplitude(m) = exp(-(2 pi m length)^2 / 2)
    ```

    Pass it as the `spectrum` of [`random_field`][oracle_adv.random_field]. Here m is the length of
    a mode's integer index vector.

    Attributes:
        length: The Gaussian's standard deviation, as a share of the domain.
    """

    length: Number

    def __call__(self, m: Modes) -> Modes:
        return jnp.exp(-((2 * math.pi * self.length * m) ** 2) / 2)


class MaternSpectrum(eqx.Module):
    """The spectrum of a Matern field, whose smoothness you can choose.

    ```text
    amplitude(m) = (1 + (length m)^2)^(-(smoothness + num_dims / 2) / 2)
    ```

    Pass it as the `spectrum` of [`random_field`][oracle_adv.random_field]. Here m is the length of
    a mode's integer index vector.

    Attributes:
        length: The reciprocal of the mode where the decay sets in.
        smoothness: The Matern parameter nu. Larger values give smoother fields.
        num_dims: The field's number of axes. By default it is that of the field being drawn.
    """

    length: Number
    smoothness: Number
    num_dims: int | None = None

    def __call__(self, m: Modes) -> Modes:
        num_dims = max(jnp.ndim(m), 1) if self.num_dims is None else self.num_dims
        alpha = self.smoothness + num_dims / 2
        return PowerLawSpectrum(alpha=alpha, corner=1 / self.length)(m)


class PowerLawSpectrum(eqx.Module):
    """A spectrum that is flat at first, and then decays as a power of the mode.

    ```text
    amplitude(m) = (1 + (m / corner)^2)^(-alpha / 2)
    ```

    Pass it as the `spectrum` of [`random_field`][oracle_adv.random_field]. Here m is the length of
    a mode's integer index vector.

    Attributes:
        alpha: The exponent of the decay. Larger values give smoother fields.
        corner: The mode where the decay sets in.
    """

    alpha: Number
    corner: Number

    def __call__(self, m: Modes) -> Modes:
        return (1 + (m / self.corner) ** 2) ** (-self.alpha / 2)


class LaplacianSpectrum(eqx.Module):
    """The spectrum of the usual inputs of neural operator benchmarks.

    ```text
    amplitude(m) = tau^(alpha - 1) ((wavenumber m)^2 + tau^2)^(-alpha / 2),    amplitude(0) = 0
    ```

    Pass it as the `spectrum` of [`random_field`][oracle_adv.random_field]. Here m is the length of
    a mode's integer index vector. The field has a mean of zero, and its covariance is proportional
    to (tau^2 - Laplacian)^-alpha on the unit domain.

    Attributes:
        alpha: The exponent of the decay. Larger values give smoother fields.
        tau: The inverse correlation length.
        wavenumber: The wavenumber of mode 1. The default, 2 pi, is for a periodic field. Use pi
            with `periodic=False`.
    """

    alpha: Number
    tau: Number
    wavenumber: float = 2 * math.pi

    def __call__(self, m: Modes) -> Modes:
        decay = PowerLawSpectrum(alpha=self.alpha, corner=self.tau / self.wavenumber)(m)
        return jnp.where(m > 0, decay / self.tau, 0)
