"""Linear solves that never raise, never hide a failure, and do not depend on the units.

Derivatives come from `jax.lax.custom_linear_solve`. Lineax's own rule raises when a tangent or
adjoint solve fails, so that one bad sample would abort its batch.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import lineax as lx
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from ..core import trees
from ..core.norms import nonzero, norm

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
        solver = solver or lx.LU()
        operator = lx.FunctionLinearOperator(matvec, jax.ShapeDtypeStruct(like.shape, like.dtype))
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


class _Iterate(NamedTuple):
    y: Array
    residual: Array
    direction: Array
    energy: Float[Array, ""]  # residual . preconditioner(residual), one step earlier
    settled: Bool[Array, ""]
    steps: Int[Array, ""]


def solve_definite(
    matvec: Linear, b: Array, preconditioner: Linear, tolerance: ArrayLike, max_steps: int
) -> Array:
    """`solve_linear` by preconditioned conjugate gradients, for a positive definite problem.

    It stops when the last update is below `tolerance` relative to the solution, and the residual
    is below `_RESIDUAL_SLACK` times that relative to b. Lineax's CG has one absolute tolerance for
    both, and takes half as long again, partly on a preconditioning that it never uses.
    """
    dot = lambda u, v: jnp.sum(u * v)
    length = lambda v: jnp.sqrt(dot(v, v))  # b has unit size, so `norm`'s rescaling is spared.

    def step(matvec: Linear, old: _Iterate) -> _Iterate:
        z = preconditioner(old.residual)
        energy = dot(old.residual, z)
        direction = z + energy / old.energy * old.direction
        image = matvec(direction)
        alpha = energy / nonzero(dot(direction, image))
        y, residual = old.y + alpha * direction, old.residual - alpha * image
        # NaN counts as settled, and has spread to y.
        moving = jnp.abs(alpha) * length(direction) > tolerance * length(y)
        settled = ~moving & ~(length(residual) > tolerance * _RESIDUAL_SLACK)
        return _Iterate(y, residual, direction, energy, settled, old.steps + 1)

    def solve(matvec: Linear, b: Array) -> Array:
        zeros = jnp.zeros_like(b)
        start = _Iterate(zeros, b, zeros, jnp.ones((), b.dtype), jnp.array(False), jnp.int32(0))
        going = lambda now: ~now.settled & (now.steps < max_steps)
        last = jax.lax.while_loop(going, functools.partial(step, matvec), start)
        return trees.nan_unless(last.settled, last.y)

    scaled = lambda matvec, b: _at_unit_size(functools.partial(solve, matvec), b)
    return jax.lax.custom_linear_solve(matvec, b, scaled, symmetric=True)


def _at_unit_size(solve: Linear, b: Array) -> Array:
    """Makes absolute tolerances relative: a cotangent can have any size."""
    size = norm(b)
    return jnp.where(size == 0, 0, size * solve(b / nonzero(size)))
