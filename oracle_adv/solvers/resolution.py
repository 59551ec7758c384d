"""Estimates of the error that a spectral solve owes to the modes that its grid drops.

A dropped mode evolves under L alone, so it is wrong as far as N would have acted on it. The highest
kept modes stand in for those just beyond them. Two things count, each as a share of the solution's
power:

- The power that N piles up near the cutoff, as a mean over the solve. A shock that was too thin
  leaves its mark even if it has spread out by the end. Power that the input or the forcing put
  there does not count, since L alone treats that correctly.
- The power near or beyond the cutoff at the end, as far as N acts on it before L damps it.

The constants are fitted to the true errors of Burgers, Navier-Stokes, Kuramoto-Sivashinsky,
Korteweg-de Vries and reaction-diffusion solves. `benchmarks/resolution.py` measures the fit.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Inexact

from ..core.norms import nonzero, norm
from .fourier_grid import Field, FourierGrid, Spectrum
from .reductions import largest_magnitude, sums

Scalar = Float[Array, ""]

_SHARPNESS = 8  # A mode counts as near the cutoff by this power of its share of the cutoff.
_RATE_PER_STEP = 3.0  # How fast N acts on the highest modes, in units of the longest stable step.
_ERROR_PER_AMPLITUDE = 0.6  # The relative error, over the square root of the share of the power.
_ROUNDING = 1e-5  # A smaller relative response of N may be rounding.


class Crowding(NamedTuple):
    """What a solve has recorded for the estimate, up to some time.

    Attributes:
        piled_up: The share of the power that N has piled up near the cutoff, integrated over time.
        stable_step: The longest stable step from the latest state. It tells how fast N acts.
    """

    piled_up: Scalar
    stable_step: Scalar


class DroppedModes(NamedTuple):
    """The modes above the cutoff, laid out as a complex FFT gives them. The others are zero.

    Attributes:
        modes: Their coefficients at the final time.
        linear: The symbol of L.
    """

    modes: Spectrum
    linear: Inexact[Array, " *modes"]


class CutoffWatch(eqx.Module):
    """Watches the highest kept modes during one solve. Nothing here has a derivative.

    Attributes:
        grid: The grid of the solve.
        damping: The rate at which L damps each mode.
        start: The amplitude of each mode at time 0.
        forcing: The amplitude of each mode of the forcing, if there is one.
    """

    grid: FourierGrid
    damping: Float[Array, " *modes"]
    start: Float[Array, " *modes"]
    forcing: Float[Array, " *modes"] | None

    def __init__(
        self,
        grid: FourierGrid,
        u_hat: Spectrum,
        linear: Inexact[Array, "..."],
        source: Spectrum | None,
    ):
        self.grid = grid
        self.start = _amplitudes(u_hat)
        self.damping = _damping(linear, like=self.start)
        self.forcing = None if source is None else _like(_amplitudes(source), self.start)

    def powers(
        self, power: Float[Array, " *modes"], scale: Scalar, t: Scalar
    ) -> tuple[Float[Array, " *modes"], Float[Array, " *modes"]]:
        """What each mode adds to the power that N has piled up, and to that of the whole state.

        Args:
            power: The squared amplitudes of the state, after it was multiplied by `scale`.
            scale: That factor.
            t: The time of the state.
        """
        without_n = self.start * jnp.exp(-self.damping * t)
        if self.forcing is not None:
            without_n = without_n + self.forcing * t / jnp.maximum(1, self.damping * t)
        piled_up = power - (scale * without_n) ** 2
        return self._near_cutoff * piled_up, self._multiplicity * power

    def error(
        self,
        crowding: Crowding,
        u_hat: Spectrum,
        dropped: DroppedModes,
        *,
        time: float,
        couples_modes: Bool[Array, ""] | bool,
    ) -> Scalar:
        """The estimate of the relative error of a finished solve.

        Args:
            crowding: What the solve recorded.
            u_hat: The kept modes at the end.
            dropped: The dropped modes at the end.
            time: The final time.
            couples_modes: Whether N moves power between modes. If not, the kept ones are exact.
        """
        kept = _amplitudes(u_hat)
        lost = _amplitudes(dropped.modes) / self.grid.num_points**self.grid.num_dims
        scale = 1 / nonzero(jnp.maximum(largest_magnitude(kept), largest_magnitude(lost)))

        def moved_by_n(amplitudes: Array, damping: Array) -> Array:
            lifetime = 1 / (damping + 1 / time)
            share = 1 / (1 + crowding.stable_step / (_RATE_PER_STEP * lifetime))
            return share * (scale * amplitudes) ** 2

        near, kept_total = sums(
            (
                self._near_cutoff * moved_by_n(kept, self.damping),
                self._multiplicity * (scale * kept) ** 2,
            )
        )
        beyond, dropped_total = sums(
            (moved_by_n(lost, _damping(dropped.linear, like=lost)), (scale * lost) ** 2)
        )
        total = nonzero(kept_total + dropped_total)
        from_kept = jnp.where(couples_modes, crowding.piled_up / time + near / total, 0)
        return _ERROR_PER_AMPLITUDE * jnp.sqrt(from_kept + beyond / total)

    @property
    def _multiplicity(self) -> Float[Array, " *modes"]:
        return _like(_multiplicity(self.grid), self.start)

    @property
    def _near_cutoff(self) -> Float[Array, " *modes"]:
        """Weights that rise towards the cutoff. Along an axis they sum to a quarter of it."""
        cutoff = self.grid.cutoff
        profile = np.linspace(0, 1, cutoff + 1) ** _SHARPNESS
        profile *= cutoff / 4 / profile.sum()
        return _like(profile[self.grid.highest_mode] * _multiplicity(self.grid), self.start)


def couples_modes(
    nonlinear: Callable[[Spectrum], Spectrum], u_hat: Spectrum, grid: FourierGrid
) -> Bool[Array, ""]:
    """Whether N fills the modes at the cutoff from the lower ones, at states of this size.

    It does not in a linear equation with constant coefficients, even if N holds some of its terms.
    """
    u_hat = jax.lax.stop_gradient(u_hat)
    at_cutoff = np.broadcast_to(grid.highest_mode == grid.cutoff, u_hat.shape)
    # A spike gives every lower mode some power, whichever of them the solution has.
    spike = largest_magnitude(jnp.abs(u_hat)) / math.prod(grid.highest_mode.shape)
    probe = jnp.where(at_cutoff, 0, u_hat + spike.astype(u_hat.dtype))
    response = _amplitudes(nonlinear(probe))
    filled = largest_magnitude(jnp.where(at_cutoff, response, 0))
    is_diagonal = filled <= _ROUNDING * largest_magnitude(response)
    # With a cutoff of 1 the probe is uniform, and can show nothing.
    return ~(is_diagonal & jnp.isfinite(response).all() & (grid.cutoff > 1))


def dropped_share(field: Field, grid: FourierGrid) -> Scalar:
    """The norm of the part of a field above the grid's cutoff, over the norm of the field.

    The field may have more points than the grid.
    """
    field = jax.lax.stop_gradient(field)
    same_cutoff = FourierGrid(grid.num_dims, field.shape[-1], grid.length, cutoff=grid.cutoff)
    kept = same_cutoff.to_physical(same_cutoff.to_spectral(field))
    return norm(field - kept) / nonzero(norm(field))


def _multiplicity(grid: FourierGrid) -> np.ndarray:
    """How many modes each entry of a spectrum stands for: the last axis omits the negative ones."""
    return np.where(np.arange(grid.cutoff + 1) == 0, 1, 2)


def _amplitudes(modes: Inexact[Array, "..."]) -> Float[Array, "..."]:
    return jnp.abs(jax.lax.stop_gradient(modes))


def _damping(linear: Inexact[Array, "..."], like: Array) -> Float[Array, "..."]:
    return _like(jnp.maximum(-jnp.real(jax.lax.stop_gradient(linear)), 0), like)


def _like(values: Array | np.ndarray, like: Array) -> Array:
    return jnp.broadcast_to(values.astype(like.dtype), like.shape)
