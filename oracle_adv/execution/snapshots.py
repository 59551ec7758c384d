"""A user's function as it behaves right now: its trace, with the arrays that it read."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.extend.core import jaxpr_as_fun
from jaxtyping import Array, PyTree

from ..core import trees
from .custom_rules import summarise_batching, summarise_derivative
from .jaxprs import Source, digest, like_variable, with_variables
from .tracing import (
    AbstractStamped,
    Static,
    has_user_code,
    is_transforming,
    separate_arrays,
    trace_scope,
)

_NEEDS_DERIVATIVES = contextvars.ContextVar("needs_derivatives", default=True)


@dataclasses.dataclass(frozen=True)
class _Program:
    """A trace without any of the arrays that it read. Equal ones can share compiled code.

    Attributes:
        source: Takes every array as an input: those closed over, then the function's own leaves,
            and then its arguments.
        rules: What its custom rules for differentiation and batching do, which no trace shows.
        outputs: The function's result, without its arrays.
    """

    source: Source
    rules: Hashable = dataclasses.field(repr=False)
    outputs: Static = dataclasses.field(repr=False)


class Snapshot(eqx.Module):
    """A function for arguments of one shape, as a pure function of the arrays that it read.

    Those arrays are its leaves. New weights are then new arguments to the same compiled code.
    """

    arrays: list[Array]
    program: _Program = eqx.field(static=True)

    def __call__(self, *args: PyTree[Array]) -> Any:
        jaxpr, arrays = self.program.source.jaxpr, [*self.arrays, *jax.tree.leaves(args)]
        assert list(map(jnp.shape, arrays)) == [like_variable(v).shape for v in jaxpr.invars]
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


def stamp(probe: Callable, *like: PyTree) -> Stamp:
    """A value that changes whenever the behaviour of `probe` on such arguments does.

    It serves where user code cannot be replaced by a `Snapshot`. The probe is a cheap function that
    calls all of that code, and the stamp goes into the cache key of the large program.
    """
    program, closed_over = _trace(probe, like)
    return Stamp(program, _by_value(closed_over))


class Stamped(AbstractStamped):
    """Any pytree, with the stamp that vouches for its user code, or `None` if none of it runs."""

    value: Any
    stamp: Hashable = eqx.field(static=True)

    def __init__(self, value: Any, stamp: Hashable):
        self.value = value
        self.stamp = stamp


def _by_value(arrays: list[Array]) -> Hashable:
    # A tracer has no value to compare, so the stamp then equals no other.
    return object() if trees.is_traced(arrays) else tuple(map(digest, arrays))


@contextlib.contextmanager
def values_only(xs: PyTree) -> Iterator[None]:
    """For a call that takes no derivatives, unless its caller is tracing these inputs.

    Snapshots then leave out their custom derivative rules, which are slow to trace.
    """
    token = _NEEDS_DERIVATIVES.set(is_transforming(xs))
    try:
        yield
    finally:
        _NEEDS_DERIVATIVES.reset(token)


def _trace(fn: Callable, like: tuple[PyTree, ...]) -> tuple[_Program, list[Array]]:
    """The program of a call, and the arrays that it closes over. It traces once in a scope."""
    static, arrays = separate_arrays((fn, like))
    shapes = tuple(map(trees.like, arrays))
    differentiates = _NEEDS_DERIVATIVES.get() or trees.is_traced(arrays)
    key = (static, shapes, differentiates)
    with trace_scope() as cache:
        if key in cache.snapshots:
            return cache.snapshots[key]
        source, outputs, closed_over = _trace_afresh(static, shapes)
        is_traced = trees.is_traced(closed_over)
        num_arguments = len(jax.tree.leaves(like))
        rules: list[Hashable] = [summarise_batching(source, num_arguments)]
        if differentiates or is_traced:
            rules.append(summarise_derivative(source, num_arguments))
            if "custom_vjp_call" in source.summary.operations:
                # JAX calls a backward rule anew whenever it differentiates a kept trace. So such
                # a trace may serve only the function whose rule that is.
                rules.append(static)
        result = _Program(source, tuple(rules), outputs), closed_over
        if not is_traced:
            cache.snapshots[key] = result
        return result


def _trace_afresh(static: Static, shapes: tuple) -> tuple[Source, Static, list[Array]]:
    """The trace, the result without its arrays, and the arrays that were closed over."""

    def call(*arrays: Array) -> tuple[Static, list[Array]]:
        fn, args = static.fill(list(arrays))
        return separate_arrays(fn(*args))

    traced, (outputs, _) = jax.make_jaxpr(call, return_shape=True)(*shapes)
    jaxpr = with_variables(
        traced,
        inputs=[*traced.constvars, *traced.invars],
        equations=traced.eqns,
        outputs=traced.outvars,
    )
    return Source.of(jaxpr), outputs, list(traced.consts)
