"""A JAX function as an oracle."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from ..core.status import Solution
from ..execution.callables import snapshot
from ..external.host import calls_host
from .protocol import AbstractJaxOracle


class FunctionOracle(AbstractJaxOracle):
    """Wraps a JAX function of one sample.

    It is compiled with the values that it closes over. If those change, wrap it again.

    Args:
        function: From one input to one output. NaN or infinity in the output is a failure.
        vjp: Whether JAX can differentiate it in reverse mode. Pass `False` for a black box.
        jvp: Whether JAX can differentiate it in forward mode; by default, the same as `vjp`. Pass
            `False` for a `jax.custom_vjp` or a Diffrax solve with the default adjoint, or pass a
            twin of `function` that is written for forward mode.
        has_status: If true, `function` returns `(output, status)`, where the status is a
            [`Status`][oracle_adv.Status] code or a boolean that is true on success.
        noise: The relative noise of the output beyond rounding, such as a solver's tolerance. It
            sets the finite-difference step when there is no VJP.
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
        self.function = snapshot(function)
        self.forward_function = snapshot(jvp) if callable(jvp) else None
        self.has_vjp = vjp
        self.has_jvp = vjp if jvp is None else jvp is not False
        self.has_status = has_status
        self._noise = noise

    @property
    def noise(self) -> float:
        return self._noise

    @property
    def skips_nan(self) -> bool:  # pyright: ignore
        return calls_host(self.function)

    def evaluate(self, x: PyTree[Array], *, forward_mode: bool) -> Solution:
        twin = forward_mode and self.forward_function
        output = (twin or self.function)(x)
        value, *status = output if self.has_status else (output,)
        return Solution(jax.tree.map(jnp.asarray, value), *status)
