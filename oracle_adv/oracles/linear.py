"""Linear solves that never raise, never hide a failure, and do not depend on the units.

Derivatives come from `jax.lax.custom_linear_solve`. Lineax's own rule raises when a tangent or
adjoint solve fails, so that one bad sample would abort its batch.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import lineax as lx
import optimistix as optx
from jaxtyping import Array, ArrayLike

from .. import trees
from ..norms import nonzero, norm

Linear = Callable[[Array], Array]

_DENSE_LIMIT = 2048
_RESIDUAL_SLACK = 300.0


def inverse(matvec: Linear, like: Array, solver: lx.AbstractLinearSolver | None) -> Linear:
    """A function that solves matvec(y) = b roughly, or gives NaN. Calls share one factorisation."""
    if solver is None and like.size > _DENSE_LIMIT:
        # In float32 Lineax's GMRES stalls and its BiCGStab breaks down on a plain Laplacian.
        tolerance = float(jnp.finfo(like.dtype).eps) ** 0.75
        solve = lambda b: jax.scipy.sparse.linalg.bicgstab(
            matvec, b, tol=tolerance, maxiter=20_000
        )[0]
    else:
        solver, operator = solver or lx.LU(), _operator(matvec, like)
        state = solver.init(operator, {})
        solve = lambda b: lx.linear_solve(operator, b, solver, state=state, throw=False).value

    def checked(b: Array) -> Array:
        y = solve(b)
        return trees.nan_unless(norm(matvec(y) - b) < 0.5, y)

    return lambda b: _at_unit_size(checked, b)


def solve_linear(matvec: Linear, b: Array, solver: lx.AbstractLinearSolver | None) -> Array:
    """Solves matvec(y) = b, or gives NaN, and differentiates implicitly in both modes."""

    def solve(matvec: Linear, b: Array) -> Array:
        # A small residual says little when the problem is ill-conditioned. A round of refinement
        # measures the error, and squares it.
        solve_roughly = inverse(matvec, b, solver)
        y = solve_roughly(b)
        correction = solve_roughly(b - matvec(y))
        return trees.nan_unless(norm(correction) <= 0.03 * norm(y), y + correction)

    return jax.lax.custom_linear_solve(matvec, b, solve, solve)


def solve_definite(
    matvec: Linear, b: Array, preconditioner: Linear, tolerance: ArrayLike, max_steps: int
) -> Array:
    """`solve_linear` by preconditioned conjugate gradients, for a positive definite problem.

    It stops when the last update is below `tolerance` relative to the solution, and the residual
    is below `_RESIDUAL_SLACK` times that relative to b.
    """

    def solve(matvec: Linear, b: Array) -> Array:
        # One step of steepest descent gives the size of the solution. Lineax has one `atol` for
        # the update and the residual, so scale the problem until that suits both.
        z = preconditioner(b)
        length = nonzero(jnp.sum(b * z)) / nonzero(jnp.sum(z * matvec(z)))
        unit = nonzero(norm(length * z)) / _RESIDUAL_SLACK
        # Lineax takes a small p.Ap / r.z for a breakdown, by a bound that grows with the number
        # of unknowns. Scaling the preconditioner raises that ratio and changes no iterate.
        gain = 1e3 * b.size * length / unit
        tag = lx.positive_semidefinite_tag
        options = {
            "preconditioner": _operator(lambda r: gain * preconditioner(r), b, tag),
            "y0": length / unit * z,
        }
        solver = lx.CG(0, tolerance * _RESIDUAL_SLACK, optx.two_norm, None, max_steps)  # pyright: ignore
        operator = _operator(lambda y: unit * matvec(y), b, tag)
        solution = lx.linear_solve(operator, b, solver, options=options, throw=False)
        # NaN in the problem reads as success to Lineax, but it has already spread through `unit`.
        return trees.nan_unless(solution.result == lx.RESULTS.successful, solution.value * unit)

    scaled = lambda matvec, b: _at_unit_size(lambda b: solve(matvec, b), b)
    return jax.lax.custom_linear_solve(matvec, b, scaled, symmetric=True)


def _at_unit_size(solve: Linear, b: Array) -> Array:
    """Makes absolute tolerances relative: a cotangent can have any size."""
    size = norm(b)
    return jnp.where(size == 0, 0, size * solve(b / nonzero(size)))


def _operator(fn: Linear, like: Array, *tags: object) -> lx.AbstractLinearOperator:
    return lx.FunctionLinearOperator(fn, jax.ShapeDtypeStruct(like.shape, like.dtype), tags)
