"""Oracles that are written in JAX, whose derivatives follow by automatic differentiation."""

import abc
import functools
from collections.abc import Callable, Hashable
from typing import ClassVar

import equinox as eqx
import jax
import jax.custom_batching
import jax.numpy as jnp
from jaxtyping import Array, Int, PyTree

from ..core import integers, trees
from ..core.status import Solution, first_failure
from ..execution.snapshots import values_only
from ..execution.tracing import AbstractStamped
from .autodiff import call_natively
from .calls import Pullback, input_status
from .protocol import AbstractOracle, prepare, prepare_for_one
from .tasks import AbstractWrapper


class AbstractJaxOracle(AbstractOracle):
    """The base class for a solver that is written in JAX and has parameters or methods of its own.

    Implement `evaluate`, and declare `has_vjp` and `has_jvp`. The solve and both its derivatives
    then follow by automatic differentiation. `jax.grad` of a call also reaches the oracle's own
    fields, such as a viscosity. For a plain function, [`FunctionOracle`][oracle_adv.FunctionOracle]
    is enough.

    Example:
        ```python
        class Decay(oa.AbstractJaxOracle):
            rate: jax.Array

            has_vjp = True
            has_jvp = True

            def evaluate(self, x, *, forward_mode):
                return oa.Solution(x * jnp.exp(-self.rate))


        print(jax.grad(lambda rate: Decay(rate)(jnp.ones(3)).sum())(0.0))  # -> -3.0
        ```

    Attributes:
        skips_nan: Whether `evaluate` returns at once for an input that holds NaN, as an input does
            after an earlier failure. The default is false. `evaluate` then gets another sample of
            the batch in place of such an input, on which a solver might raise or loop for ever.
    """

    skips_nan: ClassVar[bool] = False

    @abc.abstractmethod
    def evaluate(self, x: PyTree[Array], *, forward_mode: bool) -> Solution:
        """G(x), written for `jax.jvp` if `forward_mode` is true, and for `jax.vjp` otherwise."""

    def solve(self, x: PyTree[Array]) -> Solution:
        value, status = self._value_and_status(x, forward_mode=False)
        return Solution(value, status)

    def solve_vjp(self, x: PyTree[Array]) -> tuple[Solution, Pullback]:
        evaluate = functools.partial(self._value_and_status, forward_mode=False)
        value, pullback, status = integers.vjp(evaluate, x, has_aux=True)
        return Solution(value, status), jax.tree_util.Partial(_as_solution, pullback)

    def solve_jvp(self, x: PyTree[Array], v: PyTree[Array]) -> tuple[Solution, Solution]:
        evaluate = functools.partial(self._value_and_status, forward_mode=True)
        value, tangent, status = integers.jvp(evaluate, (x,), (v,), has_aux=True)
        return Solution(value, status), Solution(tangent)

    def __call__(self, x: PyTree[Array]) -> PyTree[Array]:
        if not self.has_vjp:
            return super().__call__(x)
        with values_only(x):
            oracle, x = prepare_for_one(self, x)
        return call_natively(oracle, x)

    def _value_and_status(
        self, x: PyTree[Array], *, forward_mode: bool
    ) -> tuple[PyTree[Array], Int[Array, ""]]:
        evaluate = functools.partial(self.evaluate, forward_mode=forward_mode)
        solution = evaluate(x) if self.skips_nan else _avoiding_nan(evaluate, x)
        return solution.value, solution.status


def _as_solution(pullback: Callable, w: PyTree[Array]) -> Solution:
    (gradient,) = pullback(w)
    return Solution(gradient)


def _avoiding_nan(evaluate: Callable[[PyTree[Array]], Solution], x: PyTree[Array]) -> Solution:
    """Evaluates at a finite input. If the whole batch has none, it does not evaluate at all."""
    safe = finite_or_substitute(x)
    traced = eqx.filter_closure_convert(evaluate, safe)
    blank = trees.zeros_like(jax.eval_shape(lambda: traced(safe)))
    any_is_finite = trees.all_finite(_finite_sample(jax.lax.stop_gradient(x)))
    solution = jax.lax.cond(any_is_finite, lambda x: traced(x), lambda _: blank, safe)
    return Solution(solution.value, first_failure(input_status(x), solution.status))


def finite_or_substitute(x: PyTree[Array]) -> PyTree[Array]:
    """x if it is finite. Otherwise, under `vmap`, a sample of the batch that is."""
    return trees.where(trees.all_finite(x), x, _finite_sample(jax.lax.stop_gradient(x)))


@jax.custom_batching.custom_vmap
def _finite_sample(x: PyTree[Array]) -> PyTree[Array]:
    """x itself. Under `vmap`, one sample for the whole batch: a finite one if there is any."""
    return x


@_finite_sample.def_vmap
def _finite_sample_of_batch(
    size: int, is_batched: list[PyTree], xs: PyTree[Array]
) -> tuple[PyTree[Array], PyTree[bool]]:
    xs = trees.broadcast_unbatched(xs, is_batched[0], size)
    first_finite = jnp.argmax(jax.vmap(trees.all_finite)(xs))
    x = _finite_sample(trees.take(xs, first_finite))
    return x, jax.tree.map(lambda _: False, x)


class StampedOracle(AbstractWrapper, AbstractStamped):
    """An oracle of a user's own class, with a stamp of how it behaves right now."""

    oracle: AbstractOracle
    stamp: Hashable = eqx.field(static=True)

    def __init__(self, oracle: AbstractOracle, stamp: Hashable):
        self.oracle = oracle
        self.stamp = stamp


@prepare.register
def _already_prepared(oracle: StampedOracle, xs: PyTree[Array]) -> AbstractOracle:
    return oracle
