"""Two-dimensional incompressible flow, in vorticity form."""

import dataclasses
from collections.abc import Callable
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Complex, Float

from ..core import trees
from ..core.arguments import check_positive
from ..core.norms import nonzero
from .fourier_grid import FourierGrid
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
        n, cutoff = grid.num_points, grid.cutoff
        square = jnp.fft.fft2(_carried_velocity(u_hat, grid) ** 2)
        _, square, _ = jnp.split(square, [cutoff + 2, 3 * cutoff + 3])  # The carrier has doubled.
        positive, _, negative = jnp.split(square, [cutoff + 1, n - cutoff], 1)
        opposite = _reflect(jnp.concatenate([negative, positive[:, :1]], 1))
        factor = _wavenumbers(grid) ** 2 * (0.25j / n**2)
        return _rotate(jnp.conj(factor) * positive + factor * opposite, cutoff)

    def max_step(self, u_hat: Spectrum, grid: FourierGrid) -> Float[Array, ""]:
        carrier = np.exp(2j * np.pi * (grid.cutoff + 1) * np.fft.fftfreq(grid.num_points))
        velocity = _carried_velocity(u_hat, grid) * carrier.conj()[:, None].astype(u_hat.dtype)
        speed = jnp.max(jnp.abs(velocity.real) + jnp.abs(velocity.imag))
        # RK4's limit of 2.8 would hold if the top speed were everywhere. Solves fail from 3.5.
        return 3.2 / (speed * grid.k[1][0, -1])


def _carried_velocity(w_hat: Spectrum, grid: FourierGrid) -> Complex[Array, "points points"]:
    """u + iv on the grid, times the wave of mode `cutoff + 1` along x.

    With that carrier the modes along x lie in one piece, in which -m mirrors m. That saves copies.
    """
    n, k = grid.num_points, _wavenumbers(grid)
    scale = n**2 / nonzero(k.real**2 + k.imag**2)
    symbol = jax.lax.complex(k.real * scale, k.imag * scale)
    w_hat = _rotate(w_hat, grid.cutoff + 1)
    gap, zeros = n - len(w_hat), lambda *shape: jnp.zeros(shape, w_hat.dtype)
    negative = _reflect((-jnp.conj(symbol) * w_hat)[:, 1:])
    rows = jnp.concatenate([symbol * w_hat, zeros(len(w_hat), gap), negative], 1)
    return jnp.fft.ifft2(jnp.concatenate([zeros(1, n), rows, zeros(gap - 1, n)]))


def _wavenumbers(grid: FourierGrid) -> Spectrum:
    """kx + i ky, with kx in rising order."""
    return jax.lax.complex(*jnp.broadcast_arrays(_rotate(grid.k[0], grid.cutoff + 1), grid.k[1]))


def _rotate(modes: Array, first: int) -> Array:
    return jnp.concatenate(jnp.split(modes, [first])[::-1])


def _reflect(modes: Spectrum) -> Spectrum:
    return jnp.conj(jnp.flip(modes))
