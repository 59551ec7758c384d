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
from ..execution.snapshots import snapshot
from ..oracles.function import prepare_own_class
from ..oracles.jax_oracle import AbstractJaxOracle
from ..oracles.protocol import AbstractOracle, prepare
from .linear_solves import LinearMap, approximate_inverse, solve_linear

Vector = Float[Array, " size"]


class ImplicitOracle(AbstractJaxOracle):
    """A steady problem, as a map from x to the u that solves `residual(u, x) = 0`.

    Newton's method finds u, and derivatives are implicit: each VJP or JVP is one more linear
    solve. The units of u and of the residual do not matter. The method is not damped, so it needs
    a fair guess. Where it does not converge, the status is `NOT_CONVERGED`.

    Example:
        ```python
        cube_root = oa.ImplicitOracle(lambda u, x: u**3 - x, guess=jnp.ones(2))
        print(np.asarray(cube_root(jnp.array([8.0, 27.0]))).round(3))  # -> [2. 3.]
        ```

    Attributes:
        residual: A JAX function of (u, x) that returns as many entries as u has. Both arguments
            may be pytrees.
        guess: Where Newton's method starts. It is a value of u, or a function from x to one.
        tolerance: The method stops when its last update is below this, relative to u. The error
            is far smaller, since each step squares it. The default, `None`, means 1e-4 in float32
            and 1e-9 in float64.
        max_steps: The most Newton steps. The default is 50.
        linear_solver: Any Lineax solver for square systems. Its tolerances count as relative. The
            default, `None`, is LU up to 2048 unknowns, and matrix-free BiCGStab above that. To
            precondition it, apply the preconditioner inside `residual`.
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
        guess = _first_guess(self.guess, x)

        def flat_residual(u: Vector) -> Vector:
            value = trees.flatten(self.residual(trees.unflatten(u, guess), x)).astype(u.dtype)
            if value.size != u.size:
                raise ValueError(f"`residual` has {value.size} entries, but `guess` has {u.size}.")
            return value

        def tangent_solve(jacobian: LinearMap, b: Vector) -> Vector:
            return solve_linear(jacobian, b, self.linear_solver)

        u = jax.lax.custom_root(
            flat_residual, trees.flatten(guess), solve=self._find_root, tangent_solve=tangent_solve
        )
        status = require(trees.all_finite(u), Status.NOT_CONVERGED)
        return Solution(trees.unflatten(u, guess), status)

    def _find_root(self, residual: Callable[[Vector], Vector], guess: Vector) -> Vector:
        """The root that Newton's method finds from the guess, or NaN.

        The method is written as a fixed-point iteration, so that it stops on the size of its
        update alone. A root finder would also want a small residual. But the residual has no
        natural scale, and on a fine grid rounding keeps it large.
        """
        tolerance = self.tolerance or (1e-4 if jnp.finfo(guess.dtype).bits <= 32 else 1e-9)

        def newton_step(u: Vector) -> Vector:
            value, jacobian = jax.linearize(residual, u)
            inverse = approximate_inverse(jacobian, like=value, solver=self.linear_solver)
            return u - inverse(value)

        # The guess may be zero, so the first step sets the scale of u.
        first = newton_step(guess)
        scale = nonzero(norm(first, jnp.inf))

        def scaled_step(scaled_u: Vector, args: None) -> Vector:
            return newton_step(scale * scaled_u) / scale

        found = optx.fixed_point(
            scaled_step,
            optx.FixedPointIteration(rtol=tolerance, atol=tolerance, norm=_max_norm),
            y0=first / scale,
            max_steps=self.max_steps,
            throw=False,
        )
        return trees.nan_unless(found.result == optx.RESULTS.successful, scale * found.value)

    def advice(self, x: PyTree[Array], status: Status) -> str:
        if status != Status.NOT_CONVERGED:
            return ""
        return "There may be no root near the guess. Try a better `guess` or `linear_solver`."


@prepare.register
def _prepare_implicit(oracle: ImplicitOracle, xs: PyTree[Array]) -> AbstractOracle:
    if type(oracle) is not ImplicitOracle:
        return prepare_own_class(oracle, xs)
    x = trees.like_sample(xs)
    guess = snapshot(oracle.guess, x) if callable(oracle.guess) else oracle.guess
    u = jax.eval_shape(lambda x: _first_guess(guess, x), x)
    return trees.replace(oracle, residual=snapshot(oracle.residual, u, x), guess=guess)


def _first_guess(guess: PyTree[Array] | Callable, x: PyTree[Array]) -> PyTree[Array]:
    value = guess(x) if callable(guess) else guess
    return jax.lax.stop_gradient(trees.cast(value, trees.dtype_of(x)))


def _max_norm(v: Vector) -> Float[Array, ""]:
    """The largest entry, in JAX's default dtype, as Optimistix needs whatever the problem's."""
    return norm(v, jnp.inf).astype(float)
