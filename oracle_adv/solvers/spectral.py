"""Semilinear equations on periodic grids, solved in Fourier space."""

import abc
import dataclasses
import math
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, DTypeLike, Float, Inexact, Int

from ..core import trees
from ..core.arguments import check_count, check_positive
from ..core.norms import norm
from ..core.status import Solution, Status, first_failure, require
from ..execution.snapshots import stamp
from ..execution.tracing import call_compiled, has_user_code
from ..fields.resampling import resample
from ..oracles.function import replaces_solves
from ..oracles.jax_oracle import AbstractJaxOracle, StampedOracle
from ..oracles.protocol import (
    AbstractGridOracle,
    AbstractOracle,
    AbstractTimeOracle,
    GridLayout,
    check_input_shape,
    prepare,
    prepare_for_one,
)
from ..oracles.rollout import Rollout
from ..oracles.skipping import prepare_any
from ..oracles.tasks import AbstractWrapper, model_reads_input
from ..oracles.wrappers import Resampled
from .etdrk4 import to_real
from .fourier_grid import Field, FourierGrid, Spectrum
from .resolution import CutoffWatch, DroppedModes, couples_modes, dropped_share
from .stepping import Integrated, fixed_step_count, integrate

_CHECKPOINT_BYTES = 2**26
_MIN_CHECKPOINTS = 16
_MAX_TRIAL_POINTS = 2**14  # The largest grid that advice tries, in points over all axes.


class _Outcome(NamedTuple):
    """A solve, with the steps that it tried and its estimate of the error due to the grid."""

    solution: Solution
    num_steps: Int[Array, ""]
    grid_error: Float[Array, ""] | None


class AbstractSpectralPDE(AbstractJaxOracle, AbstractTimeOracle, AbstractGridOracle):
    """The base class for an equation du/dt = L u + N(u) on a periodic grid.

    An instance is an oracle that maps u(0) to u(`time`). L is a linear operator that is diagonal
    in Fourier space, such as diffusion, and N is everything else. Give `num_dims`, `linear` and
    `nonlinear`, and the base class adds ETDRK4 time stepping, step size control, both modes of
    differentiation and a status. Axis 0 of the grid is x. The modes that the 2/3 rule drops evolve
    under L alone.

    Example:
        ```python
        class KuramotoSivashinsky(oa.AbstractSpectralPDE):
            num_dims = 1

            def linear(self, grid):
                return grid.k_squared - grid.k_squared**2

            def nonlinear(self, u_hat, grid):
                return -0.5 * grid.derivative() * grid.pointwise(jnp.square, u_hat)

        oracle = KuramotoSivashinsky(num_points=128, length=50.0, time=10.0)
        ```

    Attributes:
        num_dims: The number of space dimensions. It is a class variable.
        num_species: The number of fields, which then lie on a leading axis of the input. It is a
            class variable. The default, `None`, is one field with no such axis.
        num_points: The number of grid points on each axis. The end point is left out.
        length: The period of each axis.
        time: The final time.
        dt: The time step. With the default, `None`, each input gets the steps that it needs. A
            number gives the fewest equal steps that are no longer than it.
        tolerance: With `dt=None`, the largest relative error estimate of a block of four steps.
            The final error is about proportional to it. The default is 1e-6.
        grid_tolerance: With `dt=None`, the largest estimate of the relative error that is due to
            the grid. A solve above it gets the status `UNDER_RESOLVED`. With any `dt`, it is also
            the largest share of a forcing that may lie above the cutoff. The default is 0.05, and
            `None` turns both checks off.
        max_steps: The most time steps in one solve. The default is 200,000.
        checkpoints: How many states a gradient keeps in memory. The steps between them are
            computed again. The default, `None`, keeps 64 in one dimension. In more it keeps twice
            `num_points` or 128, whichever is more. It keeps fewer, down to 16, where those would
            take more than 64 MiB a sample.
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
    grid_tolerance: float | None = eqx.field(default=0.05, static=True)
    max_steps: int = eqx.field(default=200_000, static=True)
    checkpoints: int | None = eqx.field(default=None, static=True)

    def __check_init__(self):
        check_count("num_points", self.num_points, least=6)
        check_count("max_steps", self.max_steps)
        for name in ("length", "time", "tolerance"):
            check_positive(name, getattr(self, name))
        if self.checkpoints is not None:
            check_count("checkpoints", self.checkpoints)
        if self.grid_tolerance is not None:
            check_positive("grid_tolerance", self.grid_tolerance)
        if self.dt is not None:
            check_positive("dt", self.dt)
            steps = fixed_step_count(self.time, self.dt)
            if steps > self.max_steps:
                raise ValueError(
                    f"`dt={self.dt}` needs {steps} steps, more than `max_steps={self.max_steps}`."
                )
        if self._checks_forcing:
            self._refuse_dropped_forcing()

    @abc.abstractmethod
    def linear(self, grid: FourierGrid) -> Inexact[Array, "..."]:
        """The symbol of L at `grid.k`, real or complex. For diffusion, `-nu * grid.k_squared`."""

    @abc.abstractmethod
    def nonlinear(self, u_hat: Spectrum, grid: FourierGrid) -> Spectrum:
        """The modes of N(u), from the modes of u. Use `grid.to_physical` and `grid.to_spectral`."""

    def source(self, grid: FourierGrid) -> Spectrum | None:
        """The modes of an optional constant forcing, which is added to N.

        Make them from `grid`, as in `grid.to_spectral(field)`. This is also called with a grid
        that keeps all its modes, to measure how much of the forcing the 2/3 rule drops.
        """
        return None

    def max_step(self, u_hat: Spectrum, grid: FourierGrid) -> Float[Array, ""]:
        """The longest stable step from this state. Override it, for instance with a CFL condition.

        The error estimate sees only the modes that the solution contains, and only while they
        change. A step that it accepts can still be unstable for a perturbation, which would spoil
        the derivatives. This limit prevents that.

        The default measures how fast N responds to a change along u itself, which is what a
        solution needs once it has come to rest. It leaves out the modes that L damps within a
        hundredth of `time`, where a large N is usually in balance with L.
        """
        damping = jnp.maximum(-jnp.real(self.linear(grid)), 0).astype(grid.length.dtype)
        weights = 1 / (1 + (damping * self.time / 100) ** 2)
        weights = jnp.broadcast_to(weights, u_hat.shape).astype(u_hat.dtype)
        perturbation = 0.01 * u_hat
        perturbation = jnp.where(jnp.all(perturbation == 0), 1e-4 * weights, perturbation)
        response = self.nonlinear(u_hat + perturbation, grid) - self.nonlinear(u_hat, grid)
        response = weights * response.astype(u_hat.dtype)
        limit = 2.5 * norm(to_real(perturbation)) / norm(to_real(response))
        return jnp.where(limit > 0, limit, jnp.inf).astype(grid.length.dtype)

    def drift(self, u_hat: Spectrum, grid: FourierGrid) -> tuple[Spectrum, Spectrum] | None:
        """An optional change to a moving frame that allows longer steps, used when `dt` is `None`.

        Returns:
            `None` for no change, or a pair. The first holds the modes of a constant flow, which is
                taken out before the solve and put back after it. The second is the symbol of the
                motion that this flow causes, which is applied to the result.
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
        """The same equation with twice the points on each axis, and a tighter tolerance.

        Array fields that are shaped like the grid, such as a forcing, are resampled. If this
        equation has a fixed step, and so does not check its grid, the finer one does not either.
        """
        coarse_shape = (self.num_points,) * self.num_dims
        fine_shape = (2 * self.num_points,) * self.num_dims

        def refine(leaf: Any) -> Any:
            is_on_grid = np.shape(leaf)[-self.num_dims :] == coarse_shape
            return resample(leaf, fine_shape) if is_on_grid else leaf

        return trees.replace(
            jax.tree.map(refine, self),
            num_points=2 * self.num_points,
            dt=None,
            tolerance=self.tolerance / 4,
            grid_tolerance=self.grid_tolerance if self.dt is None else None,
            max_steps=4 * self.max_steps,
        )

    def refined(self) -> Resampled:
        return Resampled(self.finer(), self.num_points)

    def as_approximation(self) -> Self:
        return trees.replace(self, grid_tolerance=None)

    def over(self, interval: float) -> Self:
        """The same equation up to the time `interval`, with that share of the checkpoints."""
        available = self._num_checkpoints()
        share = math.ceil(available * min(1, interval / self.time))
        checkpoints = min(available, max(share, _MIN_CHECKPOINTS))
        return trees.replace(self, time=interval, checkpoints=checkpoints)

    def evaluate(self, x: Field, *, forward_mode: bool) -> Solution:
        return self._integrate(x, forward_mode=forward_mode).solution

    def num_steps(self, x: Field) -> Int[Array, ""]:
        """How many time steps this input takes, rejected ones included."""
        return call_compiled(_run_prepared, *prepare_for_one(self, x)).num_steps

    def grid_error(self, x: Field) -> Float[Array, ""]:
        """The estimate of the relative error that is due to the grid, for one input.

        It is what `grid_tolerance` limits. It takes one solve with `dt=None`, and is NaN if that
        does not reach the final time. It comes from the highest modes of that solve, so it is
        rough. For the error itself, compare with the result of `refined()`.

        Args:
            x: The initial state.
        """
        watched = trees.replace(self, dt=None, grid_tolerance=math.inf)
        outcome = call_compiled(_run_prepared, *prepare_for_one(watched, x))
        assert outcome.grid_error is not None
        return trees.nan_unless(outcome.solution.ok, outcome.grid_error)

    def frames(self, x: Field, interval: float) -> Float[Array, "frames *shape"]:
        """The states at the times 0, `interval`, 2 `interval`, ..., `time`, stacked on axis 0.

        They are NaN if the solve fails.

        Args:
            x: The initial state.
            interval: The time between frames. It must divide `time`.
        """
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
        if status == Status.UNDER_RESOLVED:
            return self._advice_on_grid(x)
        if status != Status.UNSTABLE:
            return ""
        # Only a solve can tell that a step is stable, so halve until one is.
        steps = 2 * fixed_step_count(self.time, self.dt or self.time)
        while steps <= self.max_steps:
            dt = float(f"{self.time / steps:.2g}")
            trial = trees.replace(self, dt=dt, max_steps=2 * self.max_steps)
            if jnp.isfinite(trial(x)).all():
                return f"`dt={self.dt}` is too long for this input. Use `dt={dt}`, or `dt=None`."
            steps *= 2
        return f"No step within `max_steps={self.max_steps}` is stable for this input."

    def _num_checkpoints(self) -> int:
        if self.checkpoints is not None:
            return self.checkpoints
        state_bytes = 4 * math.prod(self.shape) * (2 / 3) ** self.num_dims
        wanted = 64 if self.num_dims == 1 else max(128, 2 * self.num_points)
        return int(np.clip(_CHECKPOINT_BYTES / state_bytes, _MIN_CHECKPOINTS, wanted))

    def _integrate(self, x: Field, *, forward_mode: bool) -> _Outcome:
        """Solves up to `time`, and judges whether the grid was fine enough."""
        check_input_shape(self, x, self.shape)
        grid = self._fourier_grid(x.dtype)
        start = grid.to_spectral(x)
        drift = self.drift(start, grid) if self.dt is None else None
        if drift is None:
            final, watch = self._advance(start, grid, forward_mode)
            u_hat = final.u_hat
        else:
            constant_flow, motion = drift
            final, watch = self._advance(start - constant_flow, grid, forward_mode)
            u_hat = final.u_hat * jnp.exp(self.time * motion) + constant_flow
        dropped = self._dropped_modes(x)
        axes = tuple(range(-self.num_dims, 0))
        value = grid.to_physical(u_hat) + jnp.fft.ifftn(dropped.modes, axes=axes).real

        status, grid_error = final.status, None
        if watch is not None and final.crowding is not None:
            grid_error = watch.error(
                final.crowding,
                final.u_hat,
                dropped,
                time=self.time,
                couples_modes=self._couples_modes(final.u_hat, grid),
            )
            status = first_failure(status, self._grid_status(grid_error))
        if self._checks_forcing:  # A traced forcing could not be refused when this was made.
            status = first_failure(status, self._grid_status(self._dropped_forcing(grid)))
        return _Outcome(Solution(value, status), final.num_steps, grid_error)

    def _advance(
        self, u_hat: Spectrum, grid: FourierGrid, forward_mode: bool
    ) -> tuple[Integrated, CutoffWatch | None]:
        """The kept modes at `time`, and the watch that was kept on the highest of them, if any."""
        linear = self.linear(grid)
        source = self.source(grid)

        def forced_nonlinear(u_hat: Spectrum) -> Spectrum:
            term = self.nonlinear(u_hat, grid)
            if term.shape != u_hat.shape:
                raise ValueError(
                    f"`nonlinear` returns shape {term.shape}, but the modes have {u_hat.shape}. "
                    "Transform a field back with `grid.to_spectral`."
                )
            if source is not None:
                term = term + source
            return term.astype(u_hat.dtype)

        is_watched = self.dt is None and self.grid_tolerance is not None
        watch = CutoffWatch(grid, u_hat, linear, source) if is_watched else None
        final = integrate(
            u_hat,
            linear=linear,
            nonlinear=forced_nonlinear,
            max_step=lambda u_hat: self.max_step(u_hat, grid),
            time=self.time,
            dt=self.dt,
            tolerance=self.tolerance,
            max_steps=self.max_steps,
            checkpoints=self._num_checkpoints(),
            forward_mode=forward_mode,
            watch=watch,
        )
        return final, watch

    def _dropped_modes(self, x: Field) -> DroppedModes:
        """The part of the solution above the cutoff, which evolves under L alone."""
        complete = self._fourier_grid(x.dtype, complete=True)
        is_dropped = jnp.broadcast_to(complete.highest_mode > complete.cutoff, x.shape)
        # A kept mode may grow under L until it overflows, which would make the gradient NaN.
        symbol = jnp.where(is_dropped, jnp.broadcast_to(self.linear(complete), x.shape), 0)
        axes = tuple(range(-self.num_dims, 0))
        x_hat = jnp.fft.fftn(x.astype(np.promote_types(x.dtype, np.complex64)), axes=axes)
        evolved = x_hat * jnp.exp(self.time * symbol).astype(x_hat.dtype)
        return DroppedModes(modes=jnp.where(is_dropped, evolved, 0), linear=symbol)

    def _fourier_grid(self, dtype: DTypeLike, **options: Any) -> FourierGrid:
        length = jnp.asarray(self.length, dtype)
        return FourierGrid(self.num_dims, self.num_points, length, **options)

    def _grid_status(self, error: Float[Array, ""]) -> Int[Array, ""]:
        assert self.grid_tolerance is not None
        return require(error <= self.grid_tolerance, Status.UNDER_RESOLVED)

    def _couples_modes(self, u_hat: Spectrum, grid: FourierGrid) -> Bool[Array, ""] | bool:
        """Whether N moves power between modes. An equation that knows can save the trial."""
        return couples_modes(lambda u_hat: self.nonlinear(u_hat, grid), u_hat, grid)

    @property
    def _checks_forcing(self) -> bool:
        has_source = type(self).source is not AbstractSpectralPDE.source
        return has_source and self.grid_tolerance is not None

    def _dropped_forcing(self, grid: FourierGrid) -> Float[Array, ""]:
        """The share of the forcing's norm that lies above the cutoff."""
        wide = self._fourier_grid(grid.length.dtype, cutoff=(self.num_points - 1) // 2)
        source = self.source(wide)
        if source is None or np.shape(source)[-self.num_dims :] != wide.highest_mode.shape:
            return jnp.zeros_like(grid.length)  # It was not made from the grid that it was given.
        return dropped_share(wide.to_physical(source), grid)

    def _refuse_dropped_forcing(self) -> None:
        share = call_compiled(_measure_dropped_forcing, self)
        if not trees.is_traced(share) and float(share) > (self.grid_tolerance or math.inf):
            raise ValueError(
                f"{float(share):.0%} of the forcing lies above the modes that "
                f"`num_points={self.num_points}` keeps, and would be dropped. Raise `num_points` "
                "to over three times the forcing's highest mode, or smooth the forcing. "
                "`grid_tolerance=None` accepts the loss."
            )

    def _advice_on_grid(self, x: Field) -> str:
        points = self._points_that_resolve(x)
        remedy = "Raise `num_points`" if points is None else f"Use `num_points={points}`"
        return (
            f"A grid of {self.num_points} points is too coarse for this solution: its estimated "
            f"error is above `grid_tolerance={self.grid_tolerance}`. {remedy}, inside `Resampled` "
            "if the inputs must stay on their grid. `grid_tolerance=None` accepts the error."
        )

    def _points_that_resolve(self, x: Field) -> int | None:
        """Doubles the grid until a solve succeeds, as long as such trials are cheap."""
        if has_user_code(self):  # It may read arrays that fit no other grid.
            return None
        trial = self
        while (2 * trial.num_points) ** self.num_dims <= _MAX_TRIAL_POINTS:
            trial = trial.finer()
            if jnp.isfinite(trial(resample(x, trial.shape[-self.num_dims :]))).all():
                return trial.num_points
        return None


def _measure_dropped_forcing(equation: AbstractSpectralPDE) -> Float[Array, ""]:
    return equation._dropped_forcing(equation._fourier_grid(float))


def _run_prepared(prepared: AbstractOracle, x: Field) -> _Outcome:
    equation: Any = prepared
    while isinstance(equation, AbstractWrapper):
        equation = equation.oracle
    return equation._integrate(x, forward_mode=False)


@prepare.register
def _prepare_equation(equation: AbstractSpectralPDE, xs: Field) -> AbstractOracle:
    """Of a user's equation it is enough to trace the terms, which is far quicker than a solve."""
    if not has_user_code(equation):
        return equation
    replaces_evaluate = type(equation).evaluate is not AbstractSpectralPDE.evaluate
    if replaces_evaluate or replaces_solves(equation) or not model_reads_input(equation):
        return prepare_any(equation, xs)
    probe = jax.tree_util.Partial(_all_terms, equation)
    return StampedOracle(equation, stamp(probe, trees.like_sample(xs)))


def _all_terms(equation: AbstractSpectralPDE, x: Field) -> tuple:
    check_input_shape(equation, x, equation.shape)
    grid = equation._fourier_grid(x.dtype)
    u_hat = grid.to_spectral(x)
    terms = (equation.linear(grid), equation.nonlinear(u_hat, grid), equation.source(grid))
    if equation.dt is not None or type(equation).max_step is AbstractSpectralPDE.max_step:
        return terms, equation.drift(u_hat, grid)
    return terms, equation.drift(u_hat, grid), equation.max_step(u_hat, grid)
