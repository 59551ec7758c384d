"""The Kuramoto-Sivashinsky equation."""

import dataclasses
from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from .fourier_grid import FourierGrid, Spectrum
from .spectral import AbstractSpectralPDE


class KuramotoSivashinsky(AbstractSpectralPDE):
    """The Kuramoto-Sivashinsky equation on a periodic line, as a map from u(0) to u(`time`).

    ```text
    du/dt = -u_xx - u_xxxx - u u_x
    ```

    At the default length it is chaotic, and it keeps the mean of u. The input and the output have
    shape `(num_points,)`. The method is pseudo-spectral in space, and ETDRK4 in time.

    Example:
        ```python
        oracle = oa.KuramotoSivashinsky(64, length=30.0, time=1.0)
        u0 = oa.random_field(jax.random.key(0), (64,), oa.GaussianSpectrum(0.1))
        u1 = oracle(u0)
        ```

    Attributes:
        num_points: The number of grid points. The default is 32.
        length: The period. The default is 22.
        time: The final time. The default is 0.5.
        dt: The time step. With the default, `None`, each input gets the steps that it needs.
        tolerance: With `dt=None`, the largest relative error estimate of a block of four steps.
            The default is 1e-6.
        grid_tolerance: With `dt=None`, the largest estimate of the relative error that is due to
            the grid. A solve above it gets the status `UNDER_RESOLVED`. The default is 0.05.
        max_steps: The most time steps in one solve. The default is 200,000.
        checkpoints: How many states a gradient keeps in memory. The default, `None`, keeps 64.
    """

    num_dims: ClassVar[int] = 1

    num_points: int = eqx.field(default=32, static=True)
    _: dataclasses.KW_ONLY
    length: float = eqx.field(default=22.0, static=True)
    time: float = eqx.field(default=0.5, static=True)

    def linear(self, grid: FourierGrid) -> Float[Array, " modes"]:
        """The symbol of the terms that feed long waves and damp short ones."""
        return grid.k_squared - grid.k_squared**2

    def nonlinear(self, u_hat: Spectrum, grid: FourierGrid) -> Spectrum:
        """The modes of -u u_x."""
        return -0.5 * grid.derivative() * grid.pointwise(jnp.square, u_hat)
