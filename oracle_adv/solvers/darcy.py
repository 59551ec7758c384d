"""Steady Darcy flow on the unit square."""

import dataclasses
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
from jaxtyping import Array, Float

from ..core import trees
from ..core.arguments import check_count, check_positive, check_type
from ..core.measures import relative_error
from ..core.norms import norm
from ..core.status import Solution, Status, first_failure, require
from ..fields.resampling import resample
from ..oracles.jax_oracle import AbstractJaxOracle
from ..oracles.protocol import AbstractGridOracle, GridLayout, check_input_shape
from ..oracles.wrappers import Resampled
from .conjugate_gradients import ConjugateGradients
from .linear_solves import solve_definite
from .poisson import inverse_laplacian

Field = Float[Array, "points points"]
Interior = Float[Array, "points-2 points-2"]


def _diffusion(a: Field, u: Field) -> Interior:
    """-div(a grad u) at the interior points, with a averaged onto the faces between them."""
    flux_x = (a[1:, 1:-1] + a[:-1, 1:-1]) * (u[1:, 1:-1] - u[:-1, 1:-1])
    flux_y = (a[1:-1, 1:] + a[1:-1, :-1]) * (u[1:-1, 1:] - u[1:-1, :-1])
    outflow = (flux_x[:-1] - flux_x[1:]) + (flux_y[:, :-1] - flux_y[:, 1:])
    num_cells = len(u) - 1
    return outflow * (0.5 * num_cells**2)  # The half completes the averages of a.


def _max_contrast(a: Field) -> float:
    """The highest max(a) / min(a) that the dtype of a can solve for, which is 1e8 in float32.

    Rounding leaves a relative error of about eps sqrt(contrast) / 8.
    """
    return (1.2e-3 / float(jnp.finfo(a.dtype).eps)) ** 2


class Darcy(AbstractJaxOracle, AbstractGridOracle):
    """Steady flow through a porous medium, as a map from the permeability a to the pressure u.

    ```text
    -div(a grad u) = source   inside the unit square
                 u = 0        on its boundary
    ```

    The input and the output have shape `(num_points, num_points)`. Axis 0 is x, and the grid
    includes the boundary. The stencil has five points, with the arithmetic mean of a on the faces
    between them. Derivatives are implicit: each VJP or JVP is one more linear solve.

    The coefficient a must be positive everywhere, and its contrast, max(a) / min(a), may be at
    most 1e8 in float32. Any other input gets the status `INVALID_INPUT`. A linear solve that fails
    gets `NOT_CONVERGED`. Neither affects the other samples of a batch.

    Example:
        ```python
        import lineax

        oracle = oa.Darcy(num_points=33)
        a = jnp.full((33, 33), 3.0).at[8:20, 8:20].set(12.0)
        u = oracle(a)
        gradient = jax.grad(lambda a: jnp.mean(oracle(a)))(a)

        direct = oa.Darcy(num_points=33, linear_solver=lineax.Cholesky())
        ```

    Attributes:
        num_points: The number of grid points on each axis. The default is 85.
        source: The right-hand side. It is a number, or an array on the grid whose boundary values
            are not used. `jax.grad` can differentiate with respect to it. The default is 1.
        tolerance: The relative error to stay within. The default, `None`, means 1e-5 in float32
            and 1e-12 in float64. Rounding adds up to 2e-4 at float32's highest contrast.
        max_steps: The most iterations of the default linear solver. The default is 2000.
        linear_solver: Any Lineax solver, such as `lineax.CG(rtol=1e-4, atol=1e-4)` or
            `lineax.Cholesky()`. Its result is refined until it meets `tolerance`, which takes at
            least two solves. The default, `None`, is a faster form of conjugate gradients that
            takes one. Iterative solvers are preconditioned by the problem with a constant a, so
            their iterations depend on the contrast and not on the grid.
    """

    has_vjp: ClassVar[bool] = True
    has_jvp: ClassVar[bool] = True
    skips_nan: ClassVar[bool] = True

    num_points: int = eqx.field(default=85, static=True)
    source: Float[Array, "..."] = eqx.field(default=1.0, converter=trees.parameter)
    _: dataclasses.KW_ONLY
    tolerance: float | None = eqx.field(default=None, static=True)
    max_steps: int = eqx.field(default=2000, static=True)
    linear_solver: lx.AbstractLinearSolver | None = None

    def __check_init__(self):
        check_count("num_points", self.num_points, least=3)
        check_count("max_steps", self.max_steps)
        if self.tolerance is not None:
            check_positive("tolerance", self.tolerance)
        if self.linear_solver is not None:
            example = "lineax.CG(rtol=1e-4, atol=1e-4)"
            check_type("linear_solver", self.linear_solver, lx.AbstractLinearSolver, example)
        if self.source.shape not in ((), self.shape):
            raise ValueError(
                f"`source` must be a number or have shape {self.shape}, not {self.source.shape}."
            )
        if not trees.is_traced(self.source) and not np.isfinite(np.asarray(self.source)).all():
            raise ValueError("`source` contains NaN or infinity.")

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of one input, and of one output."""
        return (self.num_points, self.num_points)

    @property
    def grid(self) -> GridLayout:
        return GridLayout(2, self.num_points, periodic=False)

    def finer(self) -> Darcy:
        """The same problem with half the grid spacing."""
        num_points = 2 * self.num_points - 1
        source = self.source
        if source.ndim > 0:
            source = resample(source, (num_points, num_points), periodic=False)
        return dataclasses.replace(self, num_points=num_points, source=source)

    def refined(self) -> Resampled:
        return Resampled(self.finer(), self.num_points)

    def evaluate(self, x: Field, *, forward_mode: bool) -> Solution:
        check_input_shape(self, x, self.shape)
        positive = jnp.all((x > 0) & jnp.isfinite(x))
        valid = positive & (x.max() / x.min() <= _max_contrast(x))
        # An invalid input is replaced by a trivial problem, which does not hold up its batch.
        source = jnp.where(valid, self._interior_source(x), 0)
        a = jnp.where(valid, x, 1)
        scale = jax.lax.stop_gradient(a.min())
        scaled_u = self._solve_interior(a / scale, source)
        status = first_failure(
            require(valid, Status.INVALID_INPUT),
            require(trees.all_finite(scaled_u), Status.NOT_CONVERGED),
        )
        return Solution(jnp.pad(scaled_u / scale, 1), status)

    def _solve_interior(self, a: Field, source: Interior) -> Interior:
        """The pressure for a coefficient whose minimum is 1, or NaN if the solve fails."""
        tolerance = self.tolerance or (1e-5 if jnp.finfo(a.dtype).bits <= 32 else 1e-12)
        solver = self.linear_solver
        if solver is None:
            # At a high contrast convergence is slow, so the error is many times the last update.
            contrast = jax.lax.stop_gradient(a.max())
            margin = jnp.clip(2 / jnp.sqrt(contrast), 0.01, 1)
            solver = ConjugateGradients(tolerance=tolerance * margin, max_steps=self.max_steps)

        def matvec(u: Interior) -> Interior:
            return _diffusion(a, jnp.pad(u, 1))

        return solve_definite(
            matvec, source, solver=solver, preconditioner=inverse_laplacian, tolerance=tolerance
        )

    def _interior_source(self, like: Field) -> Interior:
        return trees.broadcast_like(self.source, like, "source")[1:-1, 1:-1]

    def residual(self, a: Field, u: Field) -> Interior:
        """-div(a grad u) - source at the interior points, by the solver's own stencil.

        Args:
            a: A permeability.
            u: A pressure, such as a model's prediction for `a`.
        """
        check_input_shape(self, a, self.shape)
        check_input_shape(self, u, self.shape)
        u = jnp.asarray(u)
        return _diffusion(jnp.asarray(a), u) - self._interior_source(u)

    def physics_loss(self, a: Field, u: Field) -> Float[Array, ""]:
        """How far a pressure is from solving the problem, measured without a solve.

        It is the norm of the residual relative to that of the source, plus the root mean square
        of u on the boundary.

        Args:
            a: A permeability.
            u: A pressure, such as a model's prediction for `a`.
        """
        source = self._interior_source(jnp.asarray(u))
        equation_error = relative_error(norm(self.residual(a, u)), norm(source))
        boundary = jnp.concatenate([u[0], u[-1], u[1:-1, 0], u[1:-1, -1]])
        return equation_error + norm(boundary) / boundary.size**0.5

    def advice(self, x: Field, status: Status) -> str:
        if status == Status.INVALID_INPUT:
            return (
                "The coefficient must be finite and positive everywhere, with a contrast of at "
                f"most {_max_contrast(x):.0e} in {x.dtype}."
            )
        if status != Status.NOT_CONVERGED:
            return ""
        contrast = float(np.max(x) / np.min(x))
        if self.linear_solver is None:
            return f"A contrast of {contrast:.3g} needs more than `max_steps={self.max_steps}`."
        return (
            f"At a contrast of {contrast:.3g}, {type(self.linear_solver).__name__} failed or did "
            "not reach `tolerance`. Change its own tolerances or step limit, or use "
            "`linear_solver=None`."
        )
