"""Finding out whether an oracle really has the derivatives that it declares.

A JAX function is taken to have both modes. But a `jax.custom_vjp`, such as a Diffrax solve with the
default adjoint, has no forward mode, and a `lax.while_loop` has no reverse mode. JAX has no way to
ask, so this traces the derivative. A trace that succeeds is kept, and serves the work that follows.
"""

from collections.abc import Callable

import jax
from jaxtyping import Array, PyTree

from ..core import integers, trees
from ..execution.jaxprs import summarise
from ..execution.tracing import collector_paused
from .calls import checked_jvp, checked_vjp
from .protocol import AbstractOracle
from .tasks import AbstractWrapper


def why_no_jvp(oracle: AbstractOracle, x: PyTree) -> str | None:
    """The reason why JAX cannot take a JVP at inputs shaped like x, or `None` if it can."""
    return _why_not_traceable(lambda x: checked_jvp(oracle, x, integers.as_floats(x)), x)


def why_no_vjp(oracle: AbstractOracle, x: PyTree) -> str | None:
    """The reason why JAX cannot take a VJP at inputs shaped like x, or `None` if it can."""

    def gradient(x: PyTree[Array]) -> PyTree[Array]:
        solution, pullback = checked_vjp(oracle, x)
        return pullback(solution.value)

    return _why_not_traceable(gradient, x)


def with_true_jvp(oracle: AbstractOracle, x: PyTree) -> AbstractOracle:
    """The oracle, with `has_jvp` turned off if it declares a JVP that JAX cannot take."""
    if oracle.has_jvp and why_no_jvp(oracle, x) is not None:
        return _WithoutJvp(oracle)
    return oracle


@collector_paused()
def _why_not_traceable(derivative: Callable, x: PyTree) -> str | None:
    try:
        jaxpr = jax.make_jaxpr(derivative)(jax.tree.map(trees.like, x))
    except Exception as error:
        return str(error)
    # This is how JAX records the JVP of a `custom_vjp`. It fails only once it is compiled.
    if "custom_lin" in summarise(jaxpr).operations:
        return "A `jax.custom_vjp` has no forward mode."
    return None


class _WithoutJvp(AbstractWrapper):
    oracle: AbstractOracle

    def __init__(self, oracle: AbstractOracle):
        self.oracle = oracle

    @property
    def has_jvp(self) -> bool:
        return False
