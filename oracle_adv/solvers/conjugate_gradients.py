"""Preconditioned conjugate gradients, as a Lineax solver."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PyTree

from ..core import trees
from ..core.norms import nonzero, norm

Vector = PyTree[Float[Array, "..."]]
Options = dict[str, Any]

# The relative residual may be this many times the tolerance. The size of the last update is the
# better measure of the error, and the residual only rules out an iteration that has stalled.
_RESIDUAL_SLACK = 300.0


class _Iterate(NamedTuple):
    y: Vector
    residual: Vector
    direction: Vector
    previous_energy: Float[Array, ""]  # residual . preconditioner(residual), one step earlier
    excess: Float[Array, ""]  # How far the update or the residual is above its limit, or NaN.
    num_steps: Int[Array, ""]


class ConjugateGradients(lx.AbstractLinearSolver[lx.AbstractLinearOperator]):
    """Conjugate gradients for a real, positive definite operator, with a relative tolerance.

    It takes a positive definite operator as the option `"preconditioner"`, as `lineax.CG` does,
    and differs from that solver in these ways:

    - It scales the right-hand side to unit norm, so the solution is linear in it at any size.
    - NaN in the operator or the right-hand side is a failure, and not a solution of zeros.
    - It does not mistake a good preconditioner on a large grid for a breakdown.
    - It applies the operator and the preconditioner only once for each step.

    Attributes:
        tolerance: It stops when the last update is below this, relative to the solution.
        max_steps: The most iterations.
    """

    tolerance: Float[ArrayLike, ""]
    max_steps: int = eqx.field(static=True)

    def init(
        self, operator: lx.AbstractLinearOperator, options: Options
    ) -> lx.AbstractLinearOperator:
        if not lx.is_positive_semidefinite(operator):
            raise ValueError(
                "Conjugate gradients need a positive definite operator. If this is one, tag it "
                "with `lineax.positive_semidefinite_tag`."
            )
        return operator

    def compute(
        self, state: lx.AbstractLinearOperator, vector: Vector, options: Options
    ) -> tuple[Vector, lx.RESULTS, dict[str, Any]]:
        precondition = options["preconditioner"].mv if "preconditioner" in options else _identity
        size = norm(vector)
        last = self._iterate(
            state.mv, precondition, jax.tree.map(lambda b: b / nonzero(size), vector)
        )
        solution = jax.tree.map(lambda y: jnp.where(size == 0, 0, size * y), last.y)

        failure = lx.RESULTS.where(
            jnp.isnan(last.excess), lx.RESULTS.breakdown, lx.RESULTS.max_steps_reached
        )
        result = lx.RESULTS.where(last.excess <= 0, lx.RESULTS.successful, failure)
        return solution, result, {"num_steps": last.num_steps, "max_steps": self.max_steps}

    def _iterate(
        self,
        matvec: Callable[[Vector], Vector],
        precondition: Callable[[Vector], Vector],
        b: Vector,
    ) -> _Iterate:
        """Runs the iteration from zero, for a right-hand side of unit norm."""

        def unfinished(iterate: _Iterate) -> Bool[Array, ""]:
            return (iterate.excess > 0) & (iterate.num_steps < self.max_steps)

        def step(old: _Iterate) -> _Iterate:
            preconditioned = precondition(old.residual)
            energy = _dot(old.residual, preconditioned)
            direction = _add_multiple(preconditioned, energy / old.previous_energy, old.direction)
            image = matvec(direction)
            step_size = energy / nonzero(_dot(direction, image))
            y = _add_multiple(old.y, step_size, direction)
            residual = _add_multiple(old.residual, -step_size, image)
            update_excess = jnp.abs(step_size) * _length(direction) - self.tolerance * _length(y)
            residual_excess = _length(residual) - self.tolerance * _RESIDUAL_SLACK
            return _Iterate(
                y=y,
                residual=residual,
                direction=direction,
                previous_energy=energy,
                excess=jnp.maximum(update_excess, residual_excess),
                num_steps=old.num_steps + 1,
            )

        zeros = jax.tree.map(jnp.zeros_like, b)
        one = jnp.ones((), trees.dtype_of(b))
        start = _Iterate(
            y=zeros,
            residual=b,
            direction=zeros,
            previous_energy=one,
            excess=one,
            num_steps=jnp.int32(0),
        )
        return jax.lax.while_loop(unfinished, step, start)

    def transpose(
        self, state: lx.AbstractLinearOperator, options: Options
    ) -> tuple[lx.AbstractLinearOperator, Options]:
        return state, options  # The operator and the preconditioner are symmetric.

    def conj(
        self, state: lx.AbstractLinearOperator, options: Options
    ) -> tuple[lx.AbstractLinearOperator, Options]:
        return state, options  # They are real too.

    def assume_full_rank(self) -> bool:
        return True


def _identity(v: Vector) -> Vector:
    return v


def _dot(u: Vector, v: Vector) -> Float[Array, ""]:
    products = jax.tree.map(lambda a, b: jnp.sum(a * b), u, v)
    return jax.tree.reduce(jnp.add, products)


def _length(v: Vector) -> Float[Array, ""]:
    """The 2-norm. The problem has unit size, so this spares the rescaling that `norm` does."""
    return jnp.sqrt(_dot(v, v))


def _add_multiple(u: Vector, factor: Float[Array, ""], v: Vector) -> Vector:
    return jax.tree.map(lambda a, b: a + factor * b, u, v)
