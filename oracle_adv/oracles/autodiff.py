"""How `jax.grad` and `jax.jvp` pass through a direct call, `oracle(x)`."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from ..core import integers, trees
from ..execution.tracing import call_compiled
from .calls import CheckedPullback, Solver, checked_jvp, checked_solve, checked_vjp


def call_natively(oracle: Solver, x: PyTree[Array]) -> PyTree[Array]:
    """G(x) for a solver that JAX can differentiate itself, in its parameters too."""
    return call_compiled(_solve_with_nan_derivative_on_failure, oracle, x)


def call_through_protocol(oracle: Solver, x: PyTree[Array]) -> PyTree[Array]:
    """G(x) for any other solver. JAX takes its derivatives from `solve_vjp` and `solve_jvp`."""
    if oracle.has_vjp and oracle.has_jvp:
        return _call_in_both_modes(x, oracle=oracle)
    return _call_in_reverse_mode(x, oracle)


def _solve_with_nan_derivative_on_failure(oracle: Solver, x: PyTree[Array]) -> PyTree[Array]:
    solution = checked_solve(oracle, x)
    # A solver that masks a bad input has a derivative of zero there, which looks like a result.
    # This term is zero on success, and on failure makes the derivative NaN.
    flat = trees.flatten(x)
    poison = jnp.sum(flat - jax.lax.stop_gradient(flat)) * jnp.where(solution.ok, 0, jnp.nan)
    return jax.tree.map(lambda y: y + poison.astype(y.dtype), solution.value)


@eqx.filter_custom_jvp
def _call_in_both_modes(x: PyTree[Array], *, oracle: Solver) -> PyTree[Array]:
    return checked_solve(oracle, x).value


@_call_in_both_modes.def_jvp
def _tangent(
    primals: tuple[PyTree], tangents: tuple[PyTree], *, oracle: Solver
) -> tuple[PyTree[Array], PyTree[Array]]:
    (x,), (v,) = primals, tangents
    solution, pullback = checked_vjp(oracle, x)
    no_change = trees.zeros_like(integers.floats_like(x))
    v = eqx.combine(v, no_change)

    # `custom_linear_solve` is JAX's one public way to name both a linear map and its transpose. It
    # needs a square map, so both act on pairs of an input and an output.
    def push_forward(_: Any, pair: tuple[PyTree, PyTree]) -> tuple[PyTree, PyTree]:
        return no_change, checked_jvp(oracle, x, pair[0])[1].value

    def pull_back(_: Any, pair: tuple[PyTree, PyTree]) -> tuple[PyTree, PyTree]:
        return pullback.entrywise(pair[1]).value, trees.zeros_like(solution.value)

    zero = 0 * trees.flatten(v)[0]  # JAX transposes only what depends on the tangent.
    if integers.has_any(x):
        v = jax.tree.map(lambda leaf: leaf + zero.astype(leaf.dtype), v)
    blank = jax.tree.map(lambda y: jnp.broadcast_to(zero.astype(y.dtype), y.shape), solution.value)
    _, tangent = jax.lax.custom_linear_solve(  # pyright: ignore[reportGeneralTypeIssues]
        lambda pair: pair, (v, blank), solve=push_forward, transpose_solve=pull_back
    )
    return solution.value, tangent


@eqx.filter_custom_vjp
def _call_in_reverse_mode(x: PyTree[Array], oracle: Solver) -> PyTree[Array]:
    return checked_solve(oracle, x).value


@_call_in_reverse_mode.def_fwd
def _forward(_: PyTree, x: PyTree[Array], oracle: Solver) -> tuple[PyTree[Array], CheckedPullback]:
    solution, pullback = checked_vjp(oracle, x)
    return solution.value, pullback


@_call_in_reverse_mode.def_bwd
def _backward(
    pullback: CheckedPullback, w: PyTree, _: PyTree, x: PyTree[Array], oracle: Solver
) -> PyTree[Array]:
    # Outputs that the caller does not use get `None` as their cotangent.
    gradient = pullback.entrywise(eqx.combine(w, trees.zeros_like(pullback.solution.value))).value
    return eqx.filter(gradient, jax.tree.map(eqx.is_inexact_array, x))
