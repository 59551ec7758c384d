"""A steady problem, given by its residual."""

from collections.abc import Callable
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
import optimistix as optx
from jaxtyping import Array, Float, PyTree

from ..core import trees
from ..core.arguments import check_count, check_positive
from ..core.norms import nonzero, norm
from ..core.status import Solution, Status, require
from ..oracles.protocol import AbstractJaxOracle
from .linear_solves import inverse, solve_linear

Vector = Float[Array, " size"]


class ImplicitOracle(AbstractJaxOracle):
    """The u with residual(u, x) = 0, by Newton's method, differentiated implicitly in both modes.

    The units of u and of the residual do not matter. Newton's method is not damped: where it does
    not converge from the guess, the status is `NOT_CONVERGED`.

    Attributes:
        residual: A JAX function of (u, x), with as many entries as u.
        guess: Where Newton's method starts: a value of u, or a function of x.
        tolerance: The relative size of the last update at which to stop. The default is 1e-4 in
            float32 and 1e-9 in float64; the error is far smaller, since Newton's method squares it.
        max_steps: The most Newton steps.
        linear_solver: Any Lineax solver for square systems, whose tolerances count as relative.
            The default is LU up to 2048 unknowns, and matrix-free BiCGStab above that. To
            precondition, apply the preconditioner to the residual.
    """

    has_vjp: ClassVar[bool] = True
    has_jvp: ClassVar[bool] = True

    residual: Callable[[PyTree[Array], PyTree[Array]], PyTree[Array]]
    guess: PyTree[Array] | Callable[[PyTree[Array]], PyTree[Array]]
    tolerance: float | None = eqx.field(default=None, static=True, kw_only=True)
    max_steps: int = eqx.field(default=50, static=True, kw_only=True)
    linear_solver: lx.AbstractLinearSolver | None = eqx.field(default=None, kw_only=True)

    def __check_init__(self):
        check_count("max_steps", self.max_steps)
        if self.tolerance is not None:
            check_positive("tolerance", self.tolerance)

    def evaluate(self, x: PyTree[Array], *, forward_mode: bool) -> Solution:
        guess = self.guess(x) if callable(self.guess) else self.guess
        guess = jax.lax.stop_gradient(trees.cast(guess, trees.dtype_of(x)))
        start = trees.flatten(guess)
        single = jnp.finfo(start.dtype).bits <= 32
        tolerance = self.tolerance or (1e-4 if single else 1e-9)

        def residual(u: Vector) -> Vector:
            r = trees.flatten(self.residual(trees.unflatten(u, guess), x)).astype(u.dtype)
            if r.size != u.size:
                raise ValueError(f"`residual` has {r.size} entries, but `guess` has {u.size}.")
            return r

        def find_root(residual: Callable[[Vector], Vector], u: Vector) -> Vector:
            def newton(u: Vector) -> Vector:
                r, jacobian = jax.linearize(residual, u)
                return u - inverse(jacobian, r, self.linear_solver)(r)

            # As a fixed point it ends on the update alone. The residual has no natural scale, and
            # on a fine grid rounding keeps it large. The first step sets the scale of u.
            u = newton(u)
            size = nonzero(norm(u, jnp.inf))
            found = optx.fixed_point(
                lambda v, _: newton(size * v) / size,
                optx.FixedPointIteration(tolerance, tolerance, _max_norm),
                u / size,
                max_steps=self.max_steps,
                throw=False,
            )
            return trees.nan_unless(found.result == optx.RESULTS.successful, size * found.value)

        tangent_solve = lambda jacobian, b: solve_linear(jacobian, b, self.linear_solver)
        u = jax.lax.custom_root(residual, start, find_root, tangent_solve)
        status = require(trees.all_finite(u), Status.NOT_CONVERGED)
        return Solution(trees.unflatten(u, guess), status)

    def advice(self, x: PyTree[Array], status: Status) -> str:
        if status != Status.NOT_CONVERGED:
            return ""
        return "There may be no root near the guess. Try a better `guess` or `linear_solver`."


def _max_norm(v: Vector) -> Float[Array, ""]:
    """Optimistix keeps this in the default dtype, which need not be the problem's."""
    return norm(v, jnp.inf).astype(float)
