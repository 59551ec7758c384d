"""Calls of an oracle whose values are NaN exactly on failure, and JAX's derivatives of them."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PyTree

from ..core import trees
from ..core.status import Solution, Status, require

if TYPE_CHECKING:
    from .protocol import AbstractOracle

Pullback = Callable[[PyTree[Array]], Solution]


@eqx.filter_jit
def checked_solve(oracle: "AbstractOracle", x: PyTree[Array]) -> Solution:
    """`oracle.solve`, with NaN exactly where the status is a failure."""
    return oracle.solve(x).checked(input_status(x))


@eqx.filter_jit
def checked_vjp(oracle: "AbstractOracle", x: PyTree[Array]) -> tuple[Solution, Pullback]:
    """`oracle.solve_vjp`, with NaN exactly where the status is a failure."""
    if not oracle.has_vjp:
        raise NotImplementedError(f"This {type(oracle).__name__} has no VJP: `has_vjp` is false.")
    solution, pullback = oracle.solve_vjp(x)
    solution = solution.checked(input_status(x))
    return solution, _CheckedPullback(pullback, solution)


@eqx.filter_jit
def checked_jvp(
    oracle: "AbstractOracle", x: PyTree[Array], v: PyTree[Array]
) -> tuple[Solution, Solution]:
    """`oracle.solve_jvp`, with NaN exactly where the status is a failure."""
    if not oracle.has_jvp:
        raise NotImplementedError(f"This {type(oracle).__name__} has no JVP: `has_jvp` is false.")
    solution, tangent = oracle.solve_jvp(x, v)
    solution = solution.checked(input_status(x))
    return solution, tangent.checked(solution.status, nonfinite=Status.GRADIENT_FAILED)


def input_status(x: PyTree[Array]) -> Int[Array, ""]:
    return require(trees.all_finite(x), Status.INVALID_INPUT)


def conform(vector: PyTree, like: PyTree[Array], name: str) -> PyTree[Array]:
    if trees.shapes(vector) != trees.shapes(like):
        raise ValueError(
            f"The {name} has shape {trees.shapes(vector)}, but must have {trees.shapes(like)}."
        )
    return jax.tree.map(lambda v, leaf: jnp.asarray(v).astype(leaf.dtype), vector, like)


class _CheckedPullback(eqx.Module):
    pullback: Pullback
    solution: Solution

    @eqx.filter_jit
    def __call__(self, w: PyTree[Array]) -> Solution:
        gradient = self.pullback(conform(w, self.solution.value, "cotangent"))
        return gradient.checked(self.solution.status, nonfinite=Status.GRADIENT_FAILED)


@eqx.filter_jit
def call_directly(oracle: "AbstractOracle", x: PyTree[Array]) -> PyTree[Array]:
    solution = checked_solve(oracle, x)
    # A solver that masks bad input has derivative zero there. This term makes it NaN.
    flat = trees.flatten(x)
    poison = jnp.sum(flat - jax.lax.stop_gradient(flat)) * jnp.where(solution.ok, 0, jnp.nan)
    return jax.tree.map(lambda y: y + poison.astype(y.dtype), solution.value)


@eqx.filter_custom_jvp
def call_in_both_modes(x: PyTree[Array], *, oracle: "AbstractOracle") -> PyTree[Array]:
    return checked_solve(oracle, x).value


@call_in_both_modes.def_jvp
def _call_tangent(primals: tuple[PyTree], tangents: tuple[PyTree], *, oracle: "AbstractOracle"):
    (x,), (v,) = primals, tangents
    solution, pullback = checked_vjp(oracle, x)
    zeros = lambda tree: jax.tree.map(jnp.zeros_like, tree)
    v = eqx.combine(v, zeros(x))
    nothing = 0 * trees.flatten(v)[0]  # JAX transposes only what depends on the tangent.
    blank = jax.tree.map(
        lambda y: jnp.broadcast_to(nothing.astype(y.dtype), y.shape), solution.value
    )
    # This is JAX's one public way to name both a linear map and its transpose. It needs a square
    # map, so both act on pairs of an input and an output.
    _, tangent = jax.lax.custom_linear_solve(
        lambda pair: pair,
        (v, blank),
        solve=lambda _, pair: (zeros(x), checked_jvp(oracle, x, pair[0])[1].value),
        transpose_solve=lambda _, pair: (pullback(pair[1]).value, zeros(solution.value)),
    )
    return solution.value, tangent


@eqx.filter_custom_vjp
def call_by_protocol(x: PyTree[Array], oracle: "AbstractOracle") -> PyTree[Array]:
    return checked_solve(oracle, x).value


@call_by_protocol.def_fwd
def _call_forward(_perturbed: PyTree, x: PyTree[Array], oracle: "AbstractOracle"):
    solution, pullback = checked_vjp(oracle, x)
    return solution.value, pullback


@call_by_protocol.def_bwd
def _call_backward(pullback: _CheckedPullback, w: PyTree, *_):
    # Outputs that the caller does not use get `None` as their cotangent.
    dense = lambda leaf, part: jnp.zeros_like(leaf) if part is None else part
    return pullback(jax.tree.map(dense, pullback.solution.value, w)).value
