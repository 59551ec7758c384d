"""Linear solves that never raise, never hide a failure, and do not depend on the units.

A failed solve gives NaN. Derivatives come from `jax.lax.custom_linear_solve`, because Lineax's own
rule raises when a tangent or adjoint solve fails, so that one bad sample would abort its batch.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import lineax as lx
from jaxtyping import Array, Bool, Int

from ..core import trees
from ..core.norms import nonzero, norm
from .conjugate_gradients import ConjugateGradients

LinearMap = Callable[[Array], Array]

_MAX_DENSE_UNKNOWNS = 2048
_MAX_REFINEMENTS = 10


def approximate_inverse(
    matvec: LinearMap, like: Array, solver: lx.AbstractLinearSolver | None
) -> LinearMap:
    """A function that solves matvec(y) = b, or gives NaN if it cannot even halve the residual.

    Its calls share one factorisation.

    Args:
        matvec: A square linear map.
        like: An array with the shape and dtype of b.
        solver: A Lineax solver. `None` picks LU for small problems and BiCGStab for large ones.
    """
    if solver is None and like.size > _MAX_DENSE_UNKNOWNS:
        # In float32 Lineax's GMRES stalls and its BiCGStab breaks down on a plain Laplacian.
        tolerance = float(jnp.finfo(like.dtype).eps) ** 0.75

        def solve(b: Array) -> Array:
            y, _ = jax.scipy.sparse.linalg.bicgstab(matvec, b, tol=tolerance, maxiter=20_000)
            return y

    else:
        solver = solver or lx.LU()
        operator = lx.FunctionLinearOperator(matvec, jax.ShapeDtypeStruct(like.shape, like.dtype))
        state = solver.init(operator, {})

        def solve(b: Array) -> Array:
            return lx.linear_solve(operator, b, solver, state=state, throw=False).value

    def checked_solve(b: Array) -> Array:
        y = solve(b)
        return trees.nan_unless(norm(matvec(y) - b) < 0.5, y)

    return _at_unit_norm(checked_solve)


def solve_linear(matvec: LinearMap, b: Array, solver: lx.AbstractLinearSolver | None) -> Array:
    """Solves matvec(y) = b for a square linear map, and differentiates implicitly in both modes."""

    def solve(matvec: LinearMap, b: Array) -> Array:
        # A small residual says little when the problem is ill-conditioned. A round of iterative
        # refinement measures the error, and squares it.
        inverse = approximate_inverse(matvec, b, solver)
        y = inverse(b)
        correction = inverse(b - matvec(y))
        return trees.nan_unless(norm(correction) <= 0.03 * norm(y), y + correction)

    return jax.lax.custom_linear_solve(matvec, b, solve=solve, transpose_solve=solve)


def solve_definite(
    matvec: LinearMap,
    b: Array,
    *,
    solver: lx.AbstractLinearSolver,
    preconditioner: LinearMap,
    tolerance: float,
) -> Array:
    """Solves matvec(y) = b for a positive definite map, and differentiates in both modes.

    Args:
        matvec: A symmetric, positive definite linear map.
        b: The right-hand side.
        solver: Any Lineax solver.
        preconditioner: A positive definite approximation of the inverse of `matvec`, and no
            smaller than that inverse. Direct solvers ignore it.
        tolerance: The relative error to which the result of `solver` is refined and checked.
            `ConjugateGradients` needs neither, and works to its own tolerance.
    """

    def solve(matvec: LinearMap, b: Array) -> Array:
        if isinstance(solver, ConjugateGradients):
            return _definite_inverse(matvec, b, solver, preconditioner)(b)
        inverse = _definite_inverse(matvec, b, solver, _enlarged(preconditioner, b))
        return _refine(matvec, b, _at_unit_norm(inverse), preconditioner, tolerance)

    return jax.lax.custom_linear_solve(matvec, b, solve=solve, symmetric=True)


def _definite_inverse(
    matvec: LinearMap, like: Array, solver: lx.AbstractLinearSolver, preconditioner: LinearMap
) -> LinearMap:
    """A function that runs the solver, and gives NaN where the solver reports a failure."""
    structure = jax.ShapeDtypeStruct(like.shape, like.dtype)
    tag = lx.positive_semidefinite_tag
    options = {"preconditioner": lx.FunctionLinearOperator(preconditioner, structure, tag)}
    state = solver.init(lx.FunctionLinearOperator(matvec, structure, tag), options)

    def inverse(b: Array) -> Array:
        # `lx.linear_solve` would add only its rule for derivatives, and trace the solver again.
        y, result, _ = solver.compute(state, b, options)
        return trees.nan_unless(result == lx.RESULTS.successful, y)

    return inverse


def _enlarged(preconditioner: LinearMap, like: Array) -> LinearMap:
    """The preconditioner, times a constant that keeps `lineax.CG` from seeing a breakdown.

    That solver gives up on a step longer than 1 / (200 eps unknowns). With a good preconditioner
    the steps are near 1, which is too long in float32 above 42,000 unknowns. A larger
    preconditioner shortens the steps in proportion, and leaves the iterates as they are.
    """
    factor = max(1.0, 1000 * float(jnp.finfo(like.dtype).eps) * like.size)
    return lambda residual: factor * preconditioner(residual)


class _Refinement(NamedTuple):
    y: Array
    converged: Bool[Array, ""]
    num_rounds: Int[Array, ""]


def _refine(
    matvec: LinearMap, b: Array, inverse: LinearMap, preconditioner: LinearMap, tolerance: float
) -> Array:
    """Iterative refinement: solves for the remaining error until that is within the tolerance.

    A solver's own report of success is not enough. A direct solver loses digits on an
    ill-conditioned problem, and an iterative one may stop early and return almost nothing. So a
    small correction counts only if it also removes most of the residual. Residuals are compared
    after preconditioning, since rounding alone keeps the plain ones large on a fine grid.
    """

    def unfinished(state: _Refinement) -> Bool[Array, ""]:
        return ~state.converged & trees.all_finite(state.y) & (state.num_rounds < _MAX_REFINEMENTS)

    def improve(state: _Refinement) -> _Refinement:
        residual = b - matvec(state.y)
        correction = inverse(residual)
        y = state.y + correction
        remainder = residual - matvec(correction)
        is_small = norm(correction) <= tolerance * norm(y)
        is_accurate = norm(preconditioner(remainder)) <= 0.1 * norm(preconditioner(residual))
        return _Refinement(y=y, converged=is_small & is_accurate, num_rounds=state.num_rounds + 1)

    start = _Refinement(y=jnp.zeros_like(b), converged=jnp.array(False), num_rounds=jnp.int32(0))
    last = jax.lax.while_loop(unfinished, improve, start)
    return trees.nan_unless(last.converged, last.y)


def _at_unit_norm(solve: LinearMap) -> LinearMap:
    """Makes a solver's absolute tolerances relative, since a cotangent can have any size."""

    def scaled_solve(b: Array) -> Array:
        size = norm(b)
        return jnp.where(size == 0, 0, size * solve(b / nonzero(size)))

    return scaled_solve
