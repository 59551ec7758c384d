"""A steady problem, given by its residual."""

from collections.abc import Callable
from typing import ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
from jaxtyping import Array, Bool, Float, Int, PyTree

from ..core import trees
from ..core.arguments import check_count, check_positive
from ..core.norms import norm
from ..core.status import Solution, Status, require
from ..execution.snapshots import snapshot
from ..oracles.function import prepare_own_class
from ..oracles.jax_oracle import AbstractJaxOracle
from ..oracles.protocol import AbstractOracle, prepare
from .linear_solves import LinearMap, approximate_inverse, solve_linear

Vector = Float[Array, " size"]


class _Newton(NamedTuple):
    """The state of Newton's method. The size of an update is that of its largest entry."""

    u: Vector
    update: Float[Array, ""]
    first_update: Float[Array, ""]
    converged: Bool[Array, ""]
    steps: Int[Array, ""]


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

        It stops on the size of its update, relative to the current u. A library's root finder
        would also want a small residual, or an absolute tolerance. But the residual has no natural
        scale, and neither the guess nor the first step need be anywhere near the size of the root.
        """
        limits = jnp.finfo(guess.dtype)
        tolerance = self.tolerance or (1e-4 if limits.bits <= 32 else 1e-9)

        def unfinished(state: _Newton) -> Bool[Array, ""]:
            return ~state.converged & (state.steps < self.max_steps) & trees.all_finite(state.u)

        def newton_step(old: _Newton) -> _Newton:
            value, jacobian = jax.linearize(residual, old.u)
            inverse = approximate_inverse(jacobian, like=value, solver=self.linear_solver)
            u = old.u - inverse(value)
            update = norm(u - old.u, jnp.inf)
            first_update = jnp.where(old.steps == 0, update, old.first_update)
            # No update is small beside a root of zero. There, they stop shrinking at the rounding.
            is_rounding = (update >= old.update) & (update <= 10 * limits.eps * first_update)
            return _Newton(
                u=u,
                update=update,
                first_update=first_update,
                converged=(update <= tolerance * norm(u, jnp.inf)) | is_rounding,
                steps=old.steps + 1,
            )

        no_update = jnp.full((), jnp.inf, guess.dtype)
        start = _Newton(
            u=guess,
            update=no_update,
            first_update=no_update,
            converged=jnp.array(False),
            steps=jnp.int32(0),
        )
        last = jax.lax.while_loop(unfinished, newton_step, start)
        return trees.nan_unless(last.converged, last.u)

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
