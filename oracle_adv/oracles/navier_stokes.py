"""Two-dimensional incompressible flow, in vorticity form."""

import dataclasses
from collections.abc import Callable
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Complex, Float

from .. import trees
from ..checks import check_positive
from ..norms import nonzero
from .grid import FourierGrid, mirror
from .spectral import AbstractSpectralPDE, Field, Spectrum


def _diagonal_waves(x: Field, y: Field) -> Field:
    return 0.1 * (jnp.sin(2 * jnp.pi * (x + y)) + jnp.cos(2 * jnp.pi * (x + y)))


def _as_forcing(forcing: ArrayLike | Callable | None) -> Array | Callable | None:
    return forcing if forcing is None or callable(forcing) else trees.parameter(forcing)


class NavierStokes(AbstractSpectralPDE):
    """w_t + v . grad w = viscosity laplacian w + forcing on a periodic square: w(0) to w(time).

    The velocity is v = (d_y psi, -d_x psi) with -laplacian psi = w, and axis 0 is x. By default
    the steps follow the flow's speed. A given `dt` runs plain ETDRK4 at that step.
    [`AbstractSpectralPDE`][oracle_adv.AbstractSpectralPDE] describes the other keywords.

    Attributes:
        viscosity: The kinematic viscosity, in length^2 / time.
        forcing: An array on the grid, a function of the coordinates (x, y) over `length`, or
            `None`. The default is 0.1 (sin + cos)(2 pi (x + y)). As in the paper's scheme, only
            the modes that the 2/3 rule keeps are forced.
    """

    num_dims: ClassVar[int] = 2

    num_points: int = eqx.field(default=256, static=True)
    _: dataclasses.KW_ONLY
    viscosity: Float[Array, ""] = eqx.field(default=1e-5, converter=trees.parameter)
    forcing: Float[Array, "points points"] | Callable | None = eqx.field(
        default_factory=lambda: _diagonal_waves, converter=_as_forcing
    )
    length: float = eqx.field(default=1.0, static=True)
    time: float = eqx.field(default=19.0, static=True)
    tolerance: float = eqx.field(default=2e-5, static=True)

    def __check_init__(self):
        check_positive("viscosity", self.viscosity, or_zero=True)
        if self.forcing is None or callable(self.forcing):
            return
        if self.forcing.shape != self.shape:
            raise ValueError(f"`forcing` has shape {self.forcing.shape}, not {self.shape}.")
        if not trees.is_traced(self.forcing) and not np.isfinite(self.forcing).all():
            raise ValueError("`forcing` contains NaN or infinity.")

    def linear(self, grid: FourierGrid) -> Float[Array, "kx ky"]:
        return -jnp.asarray(self.viscosity, grid.length.dtype) * grid.k_squared

    def source(self, grid: FourierGrid) -> Spectrum | None:
        if (forcing := self.forcing) is None:
            return None
        if callable(forcing):
            points = jnp.arange(self.num_points, dtype=grid.length.dtype) / self.num_points
            forcing = forcing(*jnp.meshgrid(points, points, indexing="ij"))
        return grid.to_spectral(jnp.asarray(forcing).astype(grid.length.dtype))

    def nonlinear(self, u_hat: Spectrum, grid: FourierGrid) -> Spectrum:
        # Basdevant's form needs only u^2 - v^2 and 2uv, the two parts of (u + iv)^2. So two
        # complex transforms do the work of five real ones.
        velocity = _velocity(u_hat, grid)
        square = grid.narrow(jnp.fft.fft2(velocity * velocity), 0)
        n, cutoff = grid.num_points, grid.cutoff
        opposite = jnp.concatenate([square[:, :1], square[:, : n - cutoff - 1 : -1]], axis=1)
        k = jax.lax.complex(*jnp.broadcast_arrays(*grid.k))
        terms = jnp.conj(k * k) * square[:, : cutoff + 1] - k * k * mirror(opposite, (0,))
        return terms * (-0.25j / n**2)

    def max_step(self, u_hat: Spectrum, grid: FourierGrid) -> Float[Array, ""]:
        velocity = _velocity(u_hat, grid)
        speed = jnp.max(jnp.abs(velocity.real) + jnp.abs(velocity.imag))
        # RK4's limit of 2.8 would hold if the top speed were everywhere. Solves fail from 3.5.
        return 3.2 / (speed * grid.k[1][0, -1])


def _velocity(w_hat: Spectrum, grid: FourierGrid) -> Complex[Array, "points points"]:
    """u + iv on the grid."""
    scale = grid.num_points**2 / nonzero(grid.k_squared)
    symbol = jax.lax.complex(grid.k[0] * scale, grid.k[1] * scale)
    negative = mirror(-jnp.conj(symbol) * w_hat, (0,))[:, :0:-1]
    modes = jnp.concatenate([symbol * w_hat, negative], axis=1)
    return jnp.fft.ifft2(grid.widen(grid.widen(modes, 0), 1))
