"""Keeping padding and finished samples away from a user's own callbacks."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.custom_batching
import jax.numpy as jnp
from jax.extend.core import jaxpr_as_fun
from jaxtyping import Array, Bool, PyTree

from ..core import trees
from ..core.status import Solution
from ..execution.switches import HostSwitch, host_switches
from ..execution.tracing import Static, has_user_code, separate_arrays
from .calls import Pullback
from .protocol import AbstractOracle, prepare
from .tasks import AbstractWrapper


class Skipping(AbstractWrapper):
    """Calls an oracle only for the samples that are wanted and finite. The others get zeros."""

    oracle: AbstractOracle
    switch: HostSwitch

    def __init__(self, oracle: AbstractOracle):
        self.oracle = oracle
        self.switch = HostSwitch()

    def solve(self, x: PyTree[Array]) -> Solution:
        return _call_if(self.switch, lambda oracle, x: oracle.solve(x), self.oracle, x)

    def solve_vjp(self, x: PyTree[Array]) -> tuple[Solution, Pullback]:
        solution, pullback = _call_if(
            self.switch, lambda oracle, x: oracle.solve_vjp(x), self.oracle, x
        )
        return solution, _SkippingPullback(pullback, self.switch)

    def solve_jvp(self, x: PyTree[Array], v: PyTree[Array]) -> tuple[Solution, Solution]:
        return _call_if(self.switch, lambda oracle, x, v: oracle.solve_jvp(x, v), self.oracle, x, v)


@prepare.register
def _already_prepared(oracle: Skipping, xs: PyTree[Array]) -> AbstractOracle:
    return oracle


class _SkippingPullback(eqx.Module):
    pullback: Pullback
    switch: HostSwitch

    def __call__(self, w: PyTree[Array]) -> Solution:
        return _call_if(self.switch, lambda pullback, w: pullback(w), self.pullback, w)


def _call_if[T](switch: HostSwitch, fn: Callable[..., T], owner: Any, *vectors: PyTree[Array]) -> T:
    """`fn(owner, *vectors)` if the switch is on and the vectors are finite, and zeros if not."""
    if switch.on is None:
        return fn(owner, *vectors)
    static, arrays = separate_arrays((owner, *vectors))

    def on_arrays(*arrays: Array) -> tuple[Static, list[Array]]:
        return separate_arrays(fn(*static.fill(list(arrays))))

    jaxpr, (result, shapes) = jax.make_jaxpr(on_arrays, return_shape=True)(*arrays)

    def evaluate(arrays: list[Array]) -> list[Array]:
        return jaxpr_as_fun(jaxpr)(*arrays)

    @jax.custom_vjp
    def evaluate_if(wanted: Bool[Array, ""], arrays: list[Array]) -> list[Array]:
        one_row = jax.tree.map(lambda array: jnp.asarray(array)[None], (wanted, arrays))
        return trees.take(_for_wanted_rows(evaluate, shapes)(*one_row), 0)

    # A user may differentiate `label` or a metric, and `custom_vmap` has no reverse mode.
    def forward(wanted: Bool[Array, ""], arrays: list[Array]) -> tuple[list[Array], Callable]:
        zeros = trees.zeros_like(shapes)
        return jax.vjp(lambda arrays: trees.where(wanted, evaluate(arrays), zeros), arrays)

    evaluate_if.defvjp(forward, lambda pullback, cotangents: (None, *pullback(cotangents)))
    return result.fill(evaluate_if(switch.on & trees.all_finite(vectors), arrays))


def _for_wanted_rows(evaluate: Callable[[list[Array]], list[Array]], shapes: list) -> Callable:
    """A function of a batch of rows, which calls `evaluate` only for the wanted ones.

    Under a plain `vmap`, `lax.cond` runs both its branches for every row. The rule below instead
    folds each further batch axis into the rows, so that the condition stays a real one.
    """

    def one_row(row: tuple[Bool[Array, ""], list[Array]]) -> list[Array]:
        wanted, arrays = row
        return jax.lax.cond(wanted, evaluate, lambda _: trees.zeros_like(shapes), arrays)

    @jax.custom_batching.custom_vmap
    def rows(wanted: Bool[Array, " rows"], arrays: list[Array]) -> list[Array]:
        # With every row wanted, a callback that takes a whole batch still gets one.
        return jax.lax.cond(
            wanted.all(),
            jax.vmap(evaluate),
            lambda arrays: jax.lax.map(one_row, (wanted, arrays)),
            arrays,
        )

    @rows.def_vmap
    def fold_batch_axis(size: int, is_batched: list[PyTree], *args: PyTree) -> tuple[list, list]:
        wanted, arrays = trees.broadcast_unbatched(list(args), is_batched, size)
        results = rows(wanted.ravel(), [jax.lax.collapse(array, 0, 2) for array in arrays])
        count = wanted.shape[1]
        unfolded = [result.reshape(size, count, *result.shape[1:]) for result in results]
        return unfolded, [True] * len(unfolded)

    return rows


@prepare.register
def prepare_any(oracle: AbstractOracle, xs: PyTree[Array]) -> AbstractOracle:
    """A user's own subclass of `AbstractOracle` is likely to call a costly solver."""
    if has_user_code(oracle) and not host_switches(oracle):
        return Skipping(oracle)
    return oracle
