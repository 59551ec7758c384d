"""Two-dimensional incompressible flow, in vorticity form."""

import dataclasses
from collections.abc import Callable
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Complex, DTypeLike, Float

from ..core import trees
from ..core.arguments import check_positive
from ..core.norms import nonzero
from .fourier_grid import Field, FourierGrid, Spectrum
from .resolution import dropped_share
from .spectral import AbstractSpectralPDE


# Checkpoints record the name of this function.
def _diagonal_waves(x: Field, y: Field) -> Field:
    return 0.1 * (jnp.sin(2 * jnp.pi * (x + y)) + jnp.cos(2 * jnp.pi * (x + y)))


def _as_forcing(forcing: ArrayLike | Callable | None) -> Array | Callable | None:
    return forcing if forcing is None or callable(forcing) else trees.parameter(forcing)


class NavierStokes(AbstractSpectralPDE):
    """Incompressible flow on a periodic square, as a map from the vorticity w(0) to w(`time`).

    ```text
    dw/dt + v . grad w = viscosity laplacian w + forcing
    v = (d psi/dy, -d psi/dx),   -laplacian psi = w
    ```

    Here v is the velocity and psi the stream function. The input and the output have shape
    `(num_points, num_points)`. Axis 0 is x, and both axes leave out their end point. The method is
    pseudo-spectral in space, with the 2/3 rule against aliasing, and ETDRK4 in time.

    Example:
        ```python
        oracle = oa.NavierStokes(num_points=32, viscosity=1e-3, time=2.0)
        w0 = oa.random_field(jax.random.key(0), (32, 32), oa.LaplacianSpectrum(2.5, 7))
        w2 = oracle(w0)  # The vorticity at time 2.
        frames = oracle.frames(w0, interval=1.0)  # At times 0, 1 and 2.
        ```

    Attributes:
        num_points: The number of grid points on each axis. The default is 256.
        viscosity: The kinematic viscosity, in length^2 / time. It may be zero, and `jax.grad` can
            differentiate with respect to it. The default is 1e-5.
        forcing: A source of vorticity that is constant in time. It is an array on the grid, a
            function `f(x, y)` of coordinates that run from 0 to 1, or `None` for no forcing. Only
            the modes that the 2/3 rule keeps are forced, and a forcing that would lose more than
            `grid_tolerance` of its norm is refused. The default is
            0.1 (sin(2 pi (x + y)) + cos(2 pi (x + y))).
        length: The period of each axis. The default is 1.
        time: The final time. The default is 19.
        dt: The time step. With the default, `None`, the steps follow the speed of each flow. A
            number runs plain ETDRK4 with the fewest equal steps that are no longer than it, and
            an input for which they are too long gets the status `UNSTABLE`.
        tolerance: With `dt=None`, the largest relative error estimate of a block of four steps.
            The default, 2e-5, keeps the benchmark's flows within 5e-4 (relative) of the converged
            solution on the same grid at time 19.
        grid_tolerance: With `dt=None`, the largest estimate of the relative error that is due to
            the grid. A solve above it gets the status `UNDER_RESOLVED`. With any `dt`, it is also
            the largest share of the forcing that may lie above the cutoff. The default is 0.05,
            and `None` turns both checks off.
        max_steps: The most time steps in one solve. An input that needs more gets the status
            `MAX_STEPS`. The default is 200,000.
        checkpoints: How many states a gradient keeps in memory. The steps between them are
            computed again. The default, `None`, keeps twice `num_points` or 128, whichever is
            more, within 64 MiB a sample.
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
        if not trees.is_traced(self.forcing) and not np.isfinite(np.asarray(self.forcing)).all():
            raise ValueError("`forcing` contains NaN or infinity.")

    def linear(self, grid: FourierGrid) -> Float[Array, "kx ky"]:
        """The symbol of the diffusion."""
        return -jnp.asarray(self.viscosity, grid.length.dtype) * grid.k_squared

    def source(self, grid: FourierGrid) -> Spectrum | None:
        """The modes of the forcing."""
        if self.forcing is None:
            return None
        return grid.to_spectral(self._forcing_field(self.num_points, grid.length.dtype))

    def nonlinear(self, u_hat: Spectrum, grid: FourierGrid) -> Spectrum:
        """The modes of the advection, -v . grad w.

        In Basdevant's form it needs only vx^2 - vy^2 and 2 vx vy, which are the real and the
        imaginary part of (vx + i vy)^2. So two complex transforms do the work of five real ones.
        """
        n, cutoff = grid.num_points, grid.cutoff
        square_hat = jnp.fft.fft2(_shifted_velocity(u_hat, grid) ** 2)
        # Squaring has doubled the shift, so mode 0 along x is now in row 2 (cutoff + 1).
        _, kept_rows, _ = jnp.split(square_hat, [cutoff + 2, 3 * cutoff + 3], axis=0)
        positive, _, negative = jnp.split(kept_rows, [cutoff + 1, n - cutoff], axis=1)
        # The modes at k and at -k together give those of the real and the imaginary part.
        opposite = _reflect(jnp.concatenate([negative, positive[:, :1]], axis=1))
        factor = _complex_wavenumbers(grid) ** 2 * (0.25j / n**2)
        advection = jnp.conj(factor) * positive + factor * opposite
        return _start_at_row(advection, cutoff)

    def max_step(self, u_hat: Spectrum, grid: FourierGrid) -> Float[Array, ""]:
        """The longest step that meets the CFL condition."""
        shift = np.exp(2j * np.pi * (grid.cutoff + 1) * np.fft.fftfreq(grid.num_points))
        velocity = _shifted_velocity(u_hat, grid) * shift.conj()[:, None].astype(u_hat.dtype)
        speed = jnp.max(jnp.abs(velocity.real) + jnp.abs(velocity.imag))
        highest_wavenumber = grid.k[1][0, -1]
        # RK4's limit of 2.8 would hold if the top speed were everywhere. Solves fail from 3.5.
        return 3.2 / (speed * highest_wavenumber)

    def _couples_modes(self, u_hat: Spectrum, grid: FourierGrid) -> bool:
        return True

    @property
    def _checks_forcing(self) -> bool:
        fits_any_grid = self.forcing is None or self.forcing is _diagonal_waves
        return super()._checks_forcing and not fits_any_grid

    def _dropped_forcing(self, grid: FourierGrid) -> Float[Array, ""]:
        # On the solver's own points, a high mode of a function would pass for a low one.
        return dropped_share(self._forcing_field(3 * self.num_points, grid.length.dtype), grid)

    def _forcing_field(self, num_points: int, dtype: DTypeLike) -> Field:
        """The forcing as an array. A function is evaluated at this many points on each axis."""
        forcing = self.forcing
        if callable(forcing):
            points = jnp.arange(num_points, dtype=dtype) / num_points
            x, y = jnp.meshgrid(points, points, indexing="ij")
            forcing = forcing(x, y)
        return jnp.asarray(forcing).astype(dtype)


def _shifted_velocity(w_hat: Spectrum, grid: FourierGrid) -> Complex[Array, "points points"]:
    """The field vx + i vy on the grid, with its modes along x shifted up by `cutoff + 1`.

    An FFT keeps the negative modes at the far end of an axis. After the shift they lie in one
    piece with the positive ones, in rising order, where a flip exchanges m and -m. That saves
    copies. On the grid, the shift is a factor exp(2 pi i (cutoff + 1) x / length).
    """
    n = grid.num_points
    k = _complex_wavenumbers(grid)
    scale = n**2 / nonzero(k.real**2 + k.imag**2)
    velocity_symbol = jax.lax.complex(k.real * scale, k.imag * scale)

    w_hat = _start_at_row(w_hat, grid.cutoff + 1)
    num_kept = len(w_hat)
    positive = velocity_symbol * w_hat
    negative = _reflect((-jnp.conj(velocity_symbol) * w_hat)[:, 1:])
    dropped = jnp.zeros((num_kept, n - num_kept), w_hat.dtype)
    kept_rows = jnp.concatenate([positive, dropped, negative], axis=1)

    rows_before = jnp.zeros((1, n), w_hat.dtype)
    rows_after = jnp.zeros((n - num_kept - 1, n), w_hat.dtype)
    return jnp.fft.ifft2(jnp.concatenate([rows_before, kept_rows, rows_after], axis=0))


def _complex_wavenumbers(grid: FourierGrid) -> Spectrum:
    """The numbers kx + i ky of the kept modes, with kx in rising order."""
    kx, ky = jnp.broadcast_arrays(_start_at_row(grid.k[0], grid.cutoff + 1), grid.k[1])
    return jax.lax.complex(kx, ky)


def _start_at_row(modes: Array, row: int) -> Array:
    """Rolls the rows so that this one comes first."""
    before, after = jnp.split(modes, [row])
    return jnp.concatenate([after, before])


def _reflect(modes: Spectrum) -> Spectrum:
    """The conjugates of the modes at -k, for modes that lie in rising order."""
    return jnp.conj(jnp.flip(modes))
