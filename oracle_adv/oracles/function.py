"""A JAX function as an oracle."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from ..core import trees
from ..core.arguments import check_positive
from ..core.status import Solution, Status
from ..execution.snapshots import calls_back, snapshot
from ..execution.tracing import has_user_code
from .jax_oracle import AbstractJaxOracle
from .protocol import AbstractOracle, prepare
from .skipping import Skipping, prepare_any
from .tasks import AbstractTask, grid_of, model_reads_input


class FunctionOracle(AbstractJaxOracle):
    """Makes a solver that is written in JAX an oracle.

    Write the function for one sample. The library batches, compiles and differentiates it. For
    NumPy code or another program, use [`ExternalOracle`][oracle_adv.ExternalOracle].

    The function may read global variables and close over arrays. Each call into the library sees
    their current values, and new values in those arrays need no new compilation.

    Example:
        ```python
        oracle = oa.FunctionOracle(lambda x: jnp.cumsum(x**2))
        y, pullback = oracle.vjp(jnp.array([1.0, 2.0]))
        print(y)  # -> [1. 5.]
        print(pullback(jnp.ones(2)))  # -> [4. 4.]
        ```

    Args:
        function: Maps one input to one output. Each is an array, or a pytree of arrays. NaN or
            infinity in the output fails that sample.
        vjp: Whether JAX can differentiate it in reverse mode. The default is true. With `False`,
            attacks and metrics use finite differences, which take more solves.
        jvp: Whether JAX can differentiate it in forward mode; by default, the same as `vjp`. Pass
            `False` for a `jax.custom_vjp` or a Diffrax solve with the default adjoint, or pass a
            twin of `function` that is written for forward mode.
        has_status: If true, `function` returns `(output, status)`, where the status is a
            [`Status`][oracle_adv.Status] code or a boolean that is true on success. By default it
            returns the output alone.
        noise: The relative noise of the output beyond rounding, such as a solver's tolerance. It
            sets the step of finite differences when there is no VJP. The default is 0.
    """

    function: Callable
    forward_function: Callable | None
    has_vjp: bool = eqx.field(static=True)
    has_jvp: bool = eqx.field(static=True)
    has_status: bool = eqx.field(static=True)
    _noise: float = eqx.field(static=True)

    def __init__(
        self,
        function: Callable,
        *,
        vjp: bool = True,
        jvp: bool | Callable | None = None,
        has_status: bool = False,
        noise: float = 0.0,
    ):
        if not callable(function):
            raise TypeError(f"`function` must be callable, but is a {type(function).__name__}.")
        check_positive("noise", noise, or_zero=True)
        # Equinox would warn that the weights inside a `jax.vmap(module)` cannot be trained, which
        # is of no concern in a solver.
        vars(self).update(function=function, forward_function=jvp if callable(jvp) else None)
        self.has_vjp = vjp
        self.has_jvp = vjp if jvp is None else jvp is not False
        self.has_status = has_status
        self._noise = noise

    @property
    def noise(self) -> float:
        return self._noise

    def evaluate(self, x: PyTree[Array], *, forward_mode: bool) -> Solution:
        if forward_mode and self.forward_function is not None:
            output = self.forward_function(x)
        else:
            output = self.function(x)
        value, status = output if self.has_status and output is not None else (output, Status.OK)
        if not jax.tree.leaves(value):
            raise TypeError(
                f"The oracle returned `{value}` and no numbers. Does it lack a `return`?"
            )
        return Solution(jax.tree.map(jnp.asarray, value), status)


@prepare.register
def _prepare_function(oracle: FunctionOracle, xs: PyTree[Array]) -> AbstractOracle:
    if type(oracle) is not FunctionOracle:
        return prepare_own_class(oracle, xs)
    x = trees.like_sample(xs)
    function, twin = snapshot(oracle.function, x), oracle.forward_function
    traced = trees.replace(
        oracle, function=function, forward_function=None if twin is None else snapshot(twin, x)
    )
    return Skipping(traced) if calls_back(function) else traced


@prepare.register
def prepare_own_class(oracle: AbstractJaxOracle, xs: PyTree[Array]) -> AbstractOracle:
    """Traces a user's `evaluate` like a plain function, if that is all that drivers need of it."""
    if not has_user_code(oracle):
        return oracle
    is_plain = model_reads_input(oracle) and not isinstance(oracle, AbstractTask)
    if not is_plain or grid_of(oracle) is not None or replaces_solves(oracle):
        return prepare_any(oracle, xs)
    forward_mode = jax.tree_util.Partial(_evaluate, oracle, True)
    as_function = FunctionOracle(
        jax.tree_util.Partial(_evaluate, oracle, False),
        vjp=oracle.has_vjp,
        jvp=forward_mode if oracle.has_jvp else False,
        has_status=True,
        noise=oracle.noise,
    )
    return prepare(as_function, xs)


def replaces_solves(oracle: AbstractJaxOracle) -> bool:
    """Whether its class has replaced one of the methods that follow from `evaluate`."""
    names = ("solve", "solve_vjp", "solve_jvp")
    return any(getattr(type(oracle), n) is not getattr(AbstractJaxOracle, n) for n in names)


def _evaluate(oracle: AbstractJaxOracle, forward_mode: bool, x: PyTree[Array]) -> tuple:
    solution = oracle.evaluate(x, forward_mode=forward_mode)
    return solution.value, solution.status
