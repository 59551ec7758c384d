"""A user's function as it behaves right now: its trace, with the arrays that it read."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun
from jaxtyping import Array, PyTree

from ..core import trees
from .jaxprs import Source, digest, like_variable, summarise, with_variables
from .tracing import AbstractStamped, Static, has_user_code, separate_arrays, trace_scope


@dataclasses.dataclass(frozen=True)
class _Program:
    """A trace without any of the arrays that it read. Equal ones can share compiled code.

    Attributes:
        source: Takes every array as an input: those closed over, then the function's own leaves,
            and then its arguments.
        derivative: The summary of its gradient, if custom rules make that depend on more.
        outputs: The function's result, without its arrays.
    """

    source: Source
    derivative: Hashable = dataclasses.field(repr=False)
    outputs: Static = dataclasses.field(repr=False)


class Snapshot(eqx.Module):
    """A function for arguments of one shape, as a pure function of the arrays that it read.

    Those arrays are its leaves. New weights are then new arguments to the same compiled code.
    """

    arrays: list[Array]
    program: _Program = eqx.field(static=True)

    def __call__(self, *args: PyTree[Array]) -> Any:
        jaxpr, arrays = self.program.source.jaxpr, [*self.arrays, *jax.tree.leaves(args)]
        assert list(map(jnp.shape, arrays)) == [aval.shape for aval in jaxpr.in_avals]
        return self.program.outputs.fill(jaxpr_as_fun(jaxpr)(*arrays))


def calls_back(fn: Callable) -> bool:
    """Whether this is the snapshot of a function that has Python compute some of its values."""
    return isinstance(fn, Snapshot) and fn.program.source.summary.calls_back


def snapshot(fn: Callable, *like: PyTree) -> Callable:
    """Traces `fn` for arguments shaped like these. Our own code is returned as it is.

    So is every function under `jax.disable_jit`, to let a debugger step through it.
    """
    if jax.config.jax_disable_jit or not has_user_code(fn):  # pyright: ignore
        return fn
    program, closed_over = _trace(fn, like)
    return Snapshot([*closed_over, *separate_arrays(fn)[1]], program)


class Stamp(NamedTuple):
    """The trace of a probe, and the values of the arrays that it closed over."""

    program: _Program
    closed_over: Hashable

    @property
    def calls_back(self) -> bool:
        """Whether the probe has Python compute some of its values."""
        return self.program.source.summary.calls_back


def stamp(probe: Callable, *like: PyTree) -> Stamp:
    """A value that changes whenever the behaviour of `probe` on such arguments does.

    It serves where user code cannot be replaced by a `Snapshot`. The probe is a cheap function that
    calls all of that code, and the stamp goes into the cache key of the large program.
    """
    program, closed_over = _trace(probe, like)
    return Stamp(program, _by_value(closed_over))


class Stamped(AbstractStamped):
    """Any pytree, with the stamp that vouches for its user code."""

    value: Any
    stamp: Hashable = eqx.field(static=True)


def _by_value(arrays: list[Array]) -> Hashable:
    # A tracer has no value to compare, so the stamp then equals no other.
    return object() if trees.is_traced(arrays) else tuple(map(digest, arrays))


def _trace(fn: Callable, like: tuple[PyTree, ...]) -> tuple[_Program, list[Array]]:
    """The program of a call, and the arrays that it closes over. It traces once in a scope."""
    static, arrays = separate_arrays((fn, like))
    shapes = tuple(map(trees.like, arrays))
    with trace_scope() as cache:
        if (static, shapes) in cache.snapshots:
            return cache.snapshots[static, shapes]
        program, closed_over = _trace_afresh(static, shapes)
        if not trees.is_traced(closed_over):
            cache.snapshots[static, shapes] = program, closed_over
        return program, closed_over


def _trace_afresh(static: Static, shapes: tuple) -> tuple[_Program, list[Array]]:
    def call(*arrays: Array) -> tuple[Static, list[Array]]:
        fn, args = static.fill(list(arrays))
        return separate_arrays(fn(*args))

    closed, (outputs, _) = jax.make_jaxpr(call, return_shape=True)(*shapes)
    jaxpr = with_variables(
        closed.jaxpr,
        inputs=[*closed.jaxpr.constvars, *closed.jaxpr.invars],
        equations=closed.jaxpr.eqns,
        outputs=closed.jaxpr.outvars,
    )
    source = Source.of(jaxpr)
    derivative = _summarise_derivative(jaxpr) if source.summary.has_custom_derivatives else None
    return _Program(source, derivative, outputs), list(closed.consts)


def _summarise_derivative(jaxpr: ClosedJaxpr) -> Hashable:
    """Tells apart functions with equal values, whose `custom_vjp` or `custom_jvp` rules differ."""

    def gradient(*arrays: Array) -> Any:
        evaluate = functools.partial(_floating_outputs, jaxpr)
        outputs, pullback = eqx.filter_vjp(evaluate, arrays)
        return pullback(jax.tree.map(jnp.ones_like, outputs))

    try:
        return summarise(jax.make_jaxpr(gradient)(*map(like_variable, jaxpr.jaxpr.invars)))
    except Exception:
        # It may never be differentiated, or only in part. With nothing to compare, it is taken to
        # differ from every other function.
        return object()


def _floating_outputs(jaxpr: ClosedJaxpr, arrays: tuple[Array, ...]) -> list[Array]:
    return [output for output in jaxpr_as_fun(jaxpr)(*arrays) if eqx.is_inexact_array(output)]
