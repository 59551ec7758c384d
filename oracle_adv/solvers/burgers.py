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
from .fourier_grid import FourierGrid
from .spectral import AbstractSpectralPDE, Spectrum


class Burgers(AbstractSpectralPDE):
    """u_t + u u_x = viscosity u_xx on a periodic interval: from u(0) to u(time).

    By default each input gets the steps that it needs to stay within 1e-4 (relative) of the
    converged solution on the same grid. A given `dt` runs plain ETDRK4 at that step.
    [`AbstractSpectralPDE`][oracle_adv.AbstractSpectralPDE] describes the other keywords.

    Attributes:
        viscosity: The kinematic viscosity, in length^2 / time.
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
        return -jnp.asarray(self.viscosity, grid.length.dtype) * grid.k_squared

    def nonlinear(self, u_hat: Spectrum, grid: FourierGrid) -> Spectrum:
        # After dealiasing (u^2 / 2)_x equals u u_x, and takes two transforms instead of three.
        return -0.5 * grid.derivative() * grid.pointwise(jnp.square, u_hat)

    def max_step(self, u_hat: Spectrum, grid: FourierGrid) -> Float[Array, ""]:
        speed = jnp.max(jnp.abs(grid.to_physical(u_hat)))
        viscosity = jnp.asarray(self.viscosity, speed.dtype)
        # Shocks far thinner than a cell make the discrete flow chaotic, which amplifies errors.
        cell_reynolds = speed * grid.length / (grid.num_points * viscosity)
        courant = jnp.clip(20 / cell_reynolds, 0.3, 2.7)
        # A step is stable if it meets the CFL condition, or if viscosity damps the modes that
        # break it.
        return jnp.maximum(courant / (speed * grid.k[0][-1]), 4.6 * viscosity / speed**2)

    def drift(self, u_hat: Spectrum, grid: FourierGrid) -> tuple[Spectrum, Spectrum]:
        # The equation is Galilean invariant. Shocks barely move in the frame of the mean, and the
        # top speed is lowest in that of the mid-range, so take a frame between the two. Rounding
        # its offset from the mean keeps that piecewise constant in the input, like the steps.
        u = jax.lax.stop_gradient(grid.to_physical(u_hat))
        grain = jnp.exp2(jnp.floor(jnp.log2(nonzero(jnp.ptp(u))) - 4.6))
        offset = grain * jnp.round(((u.max() + u.min()) / 2 - u.mean()) / (2 * grain))
        speed = u_hat[0] + offset.astype(u_hat.dtype)
        return jnp.zeros_like(u_hat).at[0].set(speed), -grid.derivative() * speed
