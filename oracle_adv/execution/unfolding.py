"""The plain jaxpr that an operation stands for, so that `stages.py` can cut inside it."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, jaxpr_as_fun
from jaxtyping import Array

from . import loops
from .jaxprs import constants_of, expand, like_variable, with_variables


def _scan_as_while(equation: JaxprEqn) -> Jaxpr:
    body, length, reverse = (equation.params[name] for name in ("jaxpr", "length", "reverse"))

    # The parameters that count the operands differ between versions of JAX, but the ranks tell too.
    def count_unstacked(outside: list[Any], inside: list[Any]) -> int:
        return sum(a.aval.ndim == b.aval.ndim for a, b in zip(outside, inside, strict=True))

    state_size = count_unstacked(equation.outvars, body.outvars)
    items_start = count_unstacked(equation.invars, body.invars)
    state_start = items_start - state_size

    def in_order(stacks: Any) -> list[Array]:
        return [stack[::-1] if reverse else stack for stack in stacks]

    def scan(*arrays: Array) -> list[Array]:
        def step(state: list[Array], item: tuple[Array, list[Array]]) -> tuple[list, list]:
            results = list(jaxpr_as_fun(body)(*arrays[:state_start], *state, *item[1]))
            return results[:state_size], results[state_size:]

        items = (jnp.arange(length), in_order(arrays[items_start:]))  # There may be no others.
        state, outputs = loops.scan(step, list(arrays[state_start:items_start]), items)
        return [*state, *in_order(outputs)]

    return jax.make_jaxpr(scan)(*map(like_variable, equation.invars))


UNFOLDINGS: dict[str, Callable[[JaxprEqn], Jaxpr]] = {
    "jit": lambda equation: equation.params["jaxpr"],
    "custom_jvp_call": lambda equation: equation.params["call_jaxpr"],
    "custom_vjp_call": lambda equation: equation.params["call_jaxpr"],
    "custom_vmap_call": lambda equation: equation.params["call"],
    "custom_linear_solve": expand,
    "scan": _scan_as_while,
}


def unfold(equation: JaxprEqn, outputs: list[Any]) -> Jaxpr:
    """A jaxpr from the inputs of one of the `UNFOLDINGS` to these of its outputs."""
    jaxpr = UNFOLDINGS[equation.primitive.name](equation)
    inside = dict(zip(equation.outvars, jaxpr.outvars, strict=True))
    return with_variables(
        jaxpr,
        inputs=jaxpr.invars,
        equations=jaxpr.eqns,
        outputs=[inside[variable] for variable in outputs],
        constants=constants_of(jaxpr),
    )
