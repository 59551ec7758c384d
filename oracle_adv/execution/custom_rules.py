"""Telling apart functions with equal traces, whose custom rules differ.

A trace shows what `jax.custom_vjp`, `jax.custom_jvp` and `custom_vmap` compute, but not what their
rules do. To see that, the trace is differentiated or batched, and the result is summarised.
"""

import functools
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.extend.core import jaxpr_as_fun
from jaxtyping import Array

from .jaxprs import Source, Summary, like_variable, summarise


def summarise_derivative(source: Source, num_arguments: int) -> Summary | None:
    """The summary of a trace's derivative, or `None` if it has no custom rules or no derivative.

    Args:
        source: A trace whose last inputs are the function's arguments. The others are weights.
        num_arguments: How many inputs are arguments.
    """
    if source.summary.operations.isdisjoint({"custom_jvp_call", "custom_vjp_call"}):
        return None
    for derivative in (_gradient, _tangent):  # Each mode fails on some functions.
        summary = _summarise_transformed(source, num_arguments, derivative)
        if summary is not None:
            return summary
    return None


def summarise_batching(source: Source, num_arguments: int) -> Summary | None:
    """The summary of a trace under `vmap`, or `None` if it has no custom rules for that."""
    if "custom_vmap_call" not in source.summary.operations:
        return None
    return _summarise_transformed(source, num_arguments, _batch_of_two)


def _summarise_transformed(
    source: Source, num_arguments: int, transformation: Callable
) -> Summary | None:
    shapes = list(map(like_variable, source.jaxpr.invars))
    num_weights = len(shapes) - num_arguments

    def evaluate(weights: list[Array], arguments: list[Array]) -> list[Array]:
        outputs = jaxpr_as_fun(source.jaxpr)(*weights, *arguments)
        return [output for output in outputs if eqx.is_inexact_array(output)]

    def transformed(*arrays: Array) -> object:
        function = functools.partial(evaluate, list(arrays[:num_weights]))
        return transformation(function, list(arrays[num_weights:]))

    try:
        return summarise(jax.make_jaxpr(transformed)(*shapes))
    except Exception:  # If the work that follows needs this transformation, it raises there.
        return None


def _gradient(function: Callable, arguments: list[Array]) -> object:
    outputs, pullback = eqx.filter_vjp(function, arguments)
    return pullback(jax.tree.map(jnp.ones_like, outputs))


def _tangent(function: Callable, arguments: list[Array]) -> object:
    return eqx.filter_jvp(function, (arguments,), (eqx.filter(arguments, eqx.is_inexact_array),))


def _batch_of_two(function: Callable, arguments: list[Array]) -> object:
    return jax.vmap(function)([jnp.stack([argument, argument]) for argument in arguments])
