"""The library's calls of an oracle: compiled, and with NaN exactly where the status is a failure.

A solver's author reports failures in whatever way is convenient, as a status or as NaN. Everything
above this file can rely on the two agreeing.
"""

from collections.abc import Callable
from typing import Protocol

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PyTree

from ..core import integers, trees
from ..core.status import Solution, Status, first_failure, require
from ..execution.tracing import TraceCache, cache_for, call_compiled

Pullback = Callable[[PyTree[Array]], Solution]


class Solver(Protocol):
    """The part of `AbstractOracle` that is called here."""

    @property
    def has_vjp(self) -> bool: ...

    @property
    def has_jvp(self) -> bool: ...

    def solve(self, x: PyTree[Array]) -> Solution: ...

    def solve_vjp(self, x: PyTree[Array]) -> tuple[Solution, Pullback]: ...

    def solve_jvp(self, x: PyTree[Array], v: PyTree[Array]) -> tuple[Solution, Solution]: ...


def checked_solve(oracle: Solver, x: PyTree[Array]) -> Solution:
    """The oracle's output at x."""
    return cache_for(oracle).call(_solve, oracle, x, separate=True)


def checked_vjp(oracle: Solver, x: PyTree[Array]) -> tuple[Solution, "CheckedPullback"]:
    """The oracle's output at x, and the function from a cotangent w to J^T w."""
    if not oracle.has_vjp:
        raise NotImplementedError(f"This {type(oracle).__name__} has no VJP: `has_vjp` is false.")
    cache = cache_for(oracle)
    solution, pullback = cache.call(_solve_vjp, oracle, x, separate=True)
    return solution, CheckedPullback(pullback, solution, cache)


def checked_jvp(oracle: Solver, x: PyTree[Array], v: PyTree[Array]) -> tuple[Solution, Solution]:
    """The oracle's output at x, and J v."""
    if not oracle.has_jvp:
        raise NotImplementedError(f"This {type(oracle).__name__} has no JVP: `has_jvp` is false.")
    return cache_for(oracle).call(_solve_jvp, oracle, x, v, separate=True)


class CheckedPullback(eqx.Module):
    """An oracle's pullback. Its result is a failure if the solve was, or if it is not finite."""

    pullback: Pullback
    solution: Solution
    cache: TraceCache = eqx.field(static=True)

    def __call__(self, w: PyTree[Array]) -> Solution:
        return call_compiled(_checked_gradient, self.entrywise(w))

    def entrywise(self, w: PyTree[Array]) -> Solution:
        """The same, but an entry that is not finite is no failure, and spreads to no other.

        An adjoint may return anything for an input that is pinned. The caller knows which those
        are, and must check the rest.
        """
        w = conform(w, self.solution.value, "cotangent")
        return self.cache.call(_pull_back, self.pullback, self.solution.status, w, separate=True)


def entrywise(pullback: CheckedPullback) -> Pullback:
    """The method `entrywise` of a pullback, as a pytree."""
    return jax.tree_util.Partial(CheckedPullback.entrywise, pullback)


def input_status(x: PyTree[Array]) -> Int[Array, ""]:
    """`INVALID_INPUT` unless every entry is finite."""
    return require(trees.all_finite(x), Status.INVALID_INPUT)


def conform(vector: PyTree, like: PyTree[Array], name: str) -> PyTree[Array]:
    """A tangent or a cotangent in the dtypes of `like`, whose shapes it must have."""
    if trees.shapes(vector) != trees.shapes(like):
        raise ValueError(
            f"The {name} has shape {trees.shapes(vector)}, but must have {trees.shapes(like)}."
        )
    like = integers.floats_like(like)
    return jax.tree.map(lambda v, leaf: jnp.asarray(v).astype(leaf.dtype), vector, like)


def _solve(oracle: Solver, x: PyTree[Array]) -> Solution:
    return oracle.solve(x).checked(input_status(x))


def _solve_vjp(oracle: Solver, x: PyTree[Array]) -> tuple[Solution, Pullback]:
    solution, pullback = oracle.solve_vjp(x)
    return solution.checked(input_status(x)), pullback


def _pull_back(pullback: Pullback, status: Int[Array, ""], w: PyTree[Array]) -> Solution:
    gradient = pullback(w)
    status = first_failure(status, gradient.status)
    return Solution(trees.nan_unless(status == 0, gradient.value), status)


def _checked_gradient(gradient: Solution) -> Solution:
    return gradient.checked(nonfinite=Status.GRADIENT_FAILED)


def _solve_jvp(oracle: Solver, x: PyTree[Array], v: PyTree[Array]) -> tuple[Solution, Solution]:
    solution, tangent = oracle.solve_jvp(x, v)
    solution = solution.checked(input_status(x))
    return solution, tangent.checked(solution.status, nonfinite=Status.GRADIENT_FAILED)
