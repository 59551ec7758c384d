"""Semilinear equations on periodic grids, solved in Fourier space."""

import abc
import dataclasses
import math
from typing import ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Complex, Float, Inexact, Int

from ..core import trees
from ..core.arguments import check_count, check_positive
from ..core.norms import norm
from ..core.status import Solution, Status
from ..fields.resampling import resample
from ..oracles.protocol import AbstractJaxOracle, AbstractTimeOracle, GridLayout, check_input_shape
from ..oracles.rollout import Rollout
from .etdrk4 import to_complex, to_real
from .fourier_grid import FourierGrid
from .stepping import fixed_step_count, integrate

Field = Float[Array, " *shape"]
Spectrum = Complex[Array, " *modes"]

_CHECKPOINT_BYTES = 2**26


class AbstractSpectralPDE(AbstractJaxOracle, AbstractTimeOracle):
    """The map from u(0) to u(time) for du/dt = L u + N(u) on a periodic grid, by ETDRK4.

    Subclass it with `num_dims`, `linear` and `nonlinear`, and get both derivative modes, step
    control and status. Modes that the 2/3 rule drops evolve under L alone. Axis 0 is x.

    Attributes:
        num_dims: The number of space dimensions: a class variable.
        num_species: `None` for one field; else inputs have a leading axis of this length.
        num_points: Points on each axis, without the end point.
        length: The period of each axis.
        time: The final time.
        dt: `None` gives each input the steps that it needs. A number fixes them: the fewest equal
            steps that are no longer than this.
        tolerance: With `dt=None`, the largest relative error estimate of a block of four steps.
            The final error is about proportional to it.
        max_steps: The most time steps that one solve may take.
        checkpoints: How many states a gradient keeps. Steps between them are recomputed. The
            default is 64 in one dimension; in more it is twice `num_points`, at least 128. It
            stays within 64 MiB a sample.
    """

    num_dims: eqx.AbstractClassVar[int]
    num_species: ClassVar[int | None] = None
    has_vjp: ClassVar[bool] = True
    has_jvp: ClassVar[bool] = True
    skips_nan: ClassVar[bool] = True

    num_points: int = eqx.field(static=True)
    _: dataclasses.KW_ONLY
    length: float = eqx.field(static=True)
    time: float = eqx.field(static=True)
    dt: float | None = eqx.field(default=None, static=True)
    tolerance: float = eqx.field(default=1e-6, static=True)
    max_steps: int = eqx.field(default=200_000, static=True)
    checkpoints: int | None = eqx.field(default=None, static=True)

    def __check_init__(self):
        check_count("num_points", self.num_points, least=6)
        check_count("max_steps", self.max_steps)
        for name in ("length", "time", "tolerance"):
            check_positive(name, getattr(self, name))
        if self.checkpoints is not None:
            check_count("checkpoints", self.checkpoints)
        if self.dt is not None:
            check_positive("dt", self.dt)
            if (steps := fixed_step_count(self.time, self.dt)) > self.max_steps:
                raise ValueError(
                    f"`dt={self.dt}` needs {steps} steps, more than `max_steps={self.max_steps}`."
                )

    @abc.abstractmethod
    def linear(self, grid: FourierGrid) -> Inexact[Array, "..."]:
        """The symbol of L at `grid.k`, real or complex. For diffusion, `-nu * grid.k_squared`."""

    @abc.abstractmethod
    def nonlinear(self, u_hat: Spectrum, grid: FourierGrid) -> Spectrum:
        """The modes of N(u), from the modes of u. Use `grid.to_physical` and `grid.to_spectral`."""

    def source(self, grid: FourierGrid) -> Spectrum | None:
        """The modes of an optional constant forcing, which is added to N."""
        return None

    def max_step(self, u_hat: Spectrum, grid: FourierGrid) -> Float[Array, ""]:
        """A stability limit on the step. Replace it with your own, such as a CFL condition.

        The error estimate sees only what changes, in the modes that the solution contains. A limit
        also keeps derivatives right in other directions. The default follows how fast N responds
        to u itself, as is needed once a solution has come to rest. It leaves out modes that L damps
        within a hundredth of `time`, where a large N is usually in balance with L.
        """
        damping = jnp.maximum(-jnp.real(self.linear(grid)), 0).astype(grid.length.dtype)
        weights = jnp.broadcast_to(1 / (1 + (damping * self.time / 100) ** 2), u_hat.shape)
        weights, nudge = weights.astype(u_hat.dtype), 0.01 * u_hat
        nudge = jnp.where(jnp.all(nudge == 0), 1e-4 * weights, nudge)
        change = self.nonlinear(u_hat + nudge, grid) - self.nonlinear(u_hat, grid)
        limit = 2.5 * norm(to_real(nudge)) / norm(to_real(weights * change.astype(u_hat.dtype)))
        return jnp.where(limit > 0, limit, jnp.inf).astype(grid.length.dtype)

    def drift(self, u_hat: Spectrum, grid: FourierGrid) -> tuple[Spectrum, Spectrum] | None:
        """An optional change of frame that allows longer steps, used when `dt` is `None`.

        Returns a constant part to take out before the solve and put back after it, and the
        symbol of the motion that this part causes.
        """
        return None

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one input, and of one output."""
        species = () if self.num_species is None else (self.num_species,)
        return species + (self.num_points,) * self.num_dims

    @property
    def grid(self) -> GridLayout:
        return GridLayout(self.num_dims, self.num_points, periodic=True)

    def finer(self) -> Self:
        """Array fields that are shaped like the grid, such as a forcing, are resampled."""
        shape, fine = (self.num_points,) * self.num_dims, (2 * self.num_points,) * self.num_dims
        on_grid = lambda leaf: np.shape(leaf)[-self.num_dims :] == shape
        finer = jax.tree.map(lambda leaf: resample(leaf, fine) if on_grid(leaf) else leaf, self)
        return trees.replace(
            finer,
            num_points=2 * self.num_points,
            dt=None,
            tolerance=self.tolerance / 4,
            max_steps=4 * self.max_steps,
        )

    def over(self, interval: float) -> Self:
        share = math.ceil(self._checkpoints() * min(1, interval / self.time))
        checkpoints = min(self._checkpoints(), max(share, 16))
        return trees.replace(self, time=interval, checkpoints=checkpoints)

    def evaluate(self, x: Field, *, forward_mode: bool) -> Solution:
        return self._integrate(x, forward_mode)[0]

    @eqx.filter_jit
    def num_steps(self, x: Field) -> Int[Array, ""]:
        """How many time steps this input takes, rejected ones included."""
        return self._integrate(trees.as_floats(x, "x"), False)[1]

    def frames(self, x: Field, interval: float) -> Float[Array, "frames *shape"]:
        """The states at 0, interval, 2 interval, ..., `time`, on axis 0. NaN on failure."""
        check_positive("interval", interval)
        count = round(self.time / interval)
        if not math.isclose(count * interval, self.time, rel_tol=1e-6):
            raise ValueError(f"`interval={interval}` must divide `time={self.time}`.")
        return Rollout(self, interval, inputs=range(count + 1), target=count)(x).inputs

    def advice(self, x: Field, status: Status) -> str:
        if status == Status.MAX_STEPS:
            return (
                f"This input needs more than `max_steps={self.max_steps}` time steps, or its "
                "solution blows up. Check its units, or raise the limit."
            )
        if status != Status.UNSTABLE:
            return ""
        # Only a solve can tell that a step is stable, so halve until one is.
        steps = fixed_step_count(self.time, self.dt or self.time)
        while (steps := 2 * steps) <= self.max_steps:
            dt = float(f"{self.time / steps:.2g}")
            finer = trees.replace(self, dt=dt, max_steps=2 * self.max_steps)
            if jnp.isfinite(finer(x)).all():
                return f"`dt={self.dt}` is too long for this input. Use `dt={dt}`, or `dt=None`."
        return f"No step within `max_steps={self.max_steps}` is stable for this input."

    def _checkpoints(self) -> int:
        state_bytes = 4 * math.prod(self.shape) * (2 / 3) ** self.num_dims
        most = 64 if self.num_dims == 1 else max(128, 2 * self.num_points)
        return self.checkpoints or int(np.clip(_CHECKPOINT_BYTES / state_bytes, 16, most))

    def _integrate(self, x: Field, forward_mode: bool) -> tuple[Solution, Int[Array, ""]]:
        check_input_shape(self, x, self.shape)
        grid = FourierGrid(self.num_dims, self.num_points, jnp.asarray(self.length, x.dtype))
        u_hat = grid.to_spectral(x)
        drift = self.drift(u_hat, grid) if self.dt is None else None
        source = self.source(grid)

        def nonlinear(y: Spectrum) -> Spectrum:
            term = self.nonlinear(y, grid)
            if term.shape != y.shape:
                raise ValueError(
                    f"`nonlinear` returns shape {term.shape}, but the modes have {y.shape}. "
                    "Transform a field back with `grid.to_spectral`."
                )
            return (term if source is None else term + source).astype(y.dtype)

        solution, steps = integrate(
            self.linear(grid),
            nonlinear,
            lambda y: self.max_step(to_complex(y), grid),
            to_real(u_hat if drift is None else u_hat - drift[0]),
            time=self.time,
            dt=self.dt,
            tolerance=self.tolerance,
            max_steps=self.max_steps,
            checkpoints=self._checkpoints(),
            forward_mode=forward_mode,
        )
        u_hat = to_complex(solution.value)
        if drift is not None:
            u_hat = u_hat * jnp.exp(self.time * drift[1]) + drift[0]
        value = grid.to_physical(u_hat) + self._dropped_modes(x, grid)
        return Solution(value, solution.status), steps

    def _dropped_modes(self, x: Field, grid: FourierGrid) -> Field:
        """The part of the solution above the cutoff."""
        axes = tuple(range(-self.num_dims, 0))
        complete = FourierGrid(self.num_dims, self.num_points, grid.length, complete=True)
        modes = np.abs(np.fft.fftfreq(self.num_points, 1 / self.num_points))
        dropped = np.max(np.meshgrid(*[modes] * self.num_dims), axis=0) > grid.cutoff + 0.5
        dropped = jnp.broadcast_to(dropped, x.shape)
        symbol = jnp.where(dropped, jnp.broadcast_to(self.linear(complete), x.shape), 0)
        x_hat = jnp.fft.fftn(x.astype(np.promote_types(x.dtype, np.complex64)), axes=axes)
        evolved = jnp.where(dropped, x_hat * jnp.exp(self.time * symbol).astype(x_hat.dtype), 0)
        return jnp.fft.ifftn(evolved, axes=axes).real
