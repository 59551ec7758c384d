"""The viscous Burgers equation."""

import dataclasses
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ..core import trees
from ..core.arguments import check_positive
from ..core.norms import nonzero
from .fourier_grid import FourierGrid, Spectrum
from .reductions import extremes, largest_magnitude
from .spectral import AbstractSpectralPDE


class Burgers(AbstractSpectralPDE):
    """The viscous Burgers equation on a periodic interval, as a map from u(0) to u(`time`).

    ```text
    du/dt + u du/dx = viscosity d^2u/dx^2
    ```

    The input and the output have shape `(num_points,)`. Entry j is the value at
    x = j `length` / `num_points`, so the end point is left out. The method is pseudo-spectral in
    space, with the 2/3 rule against aliasing, and ETDRK4 in time.

    The flow steepens into shocks, whose width is about the viscosity over the speed. Where they
    are far thinner than a cell, the solve gets the status `UNDER_RESOLVED`. If you lower the
    viscosity or raise the amplitude, add points.

    Example:
        ```python
        oracle = oa.Burgers(num_points=128, viscosity=1e-2)
        u0 = jnp.sin(2 * jnp.pi * jnp.arange(128) / 128)
        u1 = oracle(u0)  # The state at time 1.
        gradient = jax.grad(lambda u0: jnp.sum(oracle(u0) ** 2))(u0)
        ```

    Attributes:
        num_points: The number of grid points. The default is 1024.
        viscosity: The kinematic viscosity, in length^2 / time. It must be positive, and `jax.grad`
            can differentiate with respect to it. The default is 1e-3.
        length: The period of the interval. The default is 2.
        time: The final time. The default is 1.
        dt: The time step. With the default, `None`, each input gets the steps that it needs. A
            number runs plain ETDRK4 with the fewest equal steps that are no longer than it, and
            an input for which they are too long gets the status `UNSTABLE`.
        tolerance: With `dt=None`, the largest relative error estimate of a block of four steps.
            The default, 2e-4, keeps the result within 1e-4 (relative) of the converged solution
            on the same grid.
        grid_tolerance: With `dt=None`, the largest estimate of the relative error that is due to
            the grid. A solve above it gets the status `UNDER_RESOLVED`. The default is 0.05, and
            `None` turns the check off.
        max_steps: The most time steps in one solve. An input that needs more gets the status
            `MAX_STEPS`. The default is 200,000.
        checkpoints: How many states a gradient keeps in memory. The steps between them are
            computed again. The default, `None`, keeps 64.
    """

    num_dims: ClassVar[int] = 1

    num_points: int = eqx.field(default=1024, static=True)
    _: dataclasses.KW_ONLY
    viscosity: Float[Array, ""] = eqx.field(default=1e-3, converter=trees.parameter)
    length: float = eqx.field(default=2.0, static=True)
    time: float = eqx.field(default=1.0, static=True)
    tolerance: float = eqx.field(default=2e-4, static=True)

    def __check_init__(self):
        check_positive("viscosity", self.viscosity)

    def linear(self, grid: FourierGrid) -> Float[Array, " modes"]:
        """The symbol of the diffusion."""
        return -jnp.asarray(self.viscosity, grid.length.dtype) * grid.k_squared

    def nonlinear(self, u_hat: Spectrum, grid: FourierGrid) -> Spectrum:
        """The modes of the advection, -u du/dx."""
        # After dealiasing (u^2 / 2)_x equals u u_x, and takes two transforms instead of three.
        return -0.5 * grid.derivative() * grid.pointwise(jnp.square, u_hat)

    def max_step(self, u_hat: Spectrum, grid: FourierGrid) -> Float[Array, ""]:
        """The longest step that meets the CFL condition, or whose unstable modes are damped."""
        speed = largest_magnitude(grid.to_physical(u_hat))
        viscosity = jnp.asarray(self.viscosity, speed.dtype)
        # Shocks far thinner than a cell make the discrete flow chaotic, which amplifies errors.
        cell_reynolds = speed * grid.length / (grid.num_points * viscosity)
        courant = jnp.clip(20 / cell_reynolds, 0.3, 2.7)
        highest_wavenumber = grid.k[0][-1]
        advective_limit = courant / (speed * highest_wavenumber)
        viscous_limit = 4.6 * viscosity / speed**2
        return jnp.maximum(advective_limit, viscous_limit)

    def drift(self, u_hat: Spectrum, grid: FourierGrid) -> tuple[Spectrum, Spectrum]:
        """A frame that moves with the flow, which the equation's Galilean invariance allows.

        Shocks barely move in the frame of the mean of u, and the top speed is lowest in the frame
        of its mid-range. This frame lies halfway between the two.
        """
        lowest, highest = extremes(grid.to_physical(u_hat))
        mid_range = (lowest + highest) / 2
        mean = jax.lax.stop_gradient(u_hat[0].real)
        # Rounding keeps the offset from the mean piecewise constant in the input, like the steps.
        # Its unit is a power of two, from 1/48 to 1/24 of the range of u.
        unit = jnp.exp2(jnp.floor(jnp.log2(nonzero(highest - lowest)) - 4.6))
        offset = unit * jnp.round((mid_range - mean) / (2 * unit))
        speed = u_hat[0] + offset.astype(u_hat.dtype)
        uniform_flow = jnp.zeros_like(u_hat).at[0].set(speed)
        return uniform_flow, -grid.derivative() * speed

    def _couples_modes(self, u_hat: Spectrum, grid: FourierGrid) -> bool:
        return True
