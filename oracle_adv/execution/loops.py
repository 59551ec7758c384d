"""Loops of a fixed length around calls of a solver.

`stages.py` can run a `lax.while_loop` from the host, but not a `lax.scan`, whose form in a jaxpr
differs between versions of JAX. These are `lax.scan` and `lax.map`, written as while loops.
"""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.extend.core import jaxpr_as_fun
from jaxtyping import Array, Int, PyTree

from ..core.batches import batch_size


class _Progress(eqx.Module):
    count: Int[Array, ""]
    state: Any
    outputs: PyTree[Array]


def scan[State, Output](
    step: Callable[[State, Any], tuple[State, Output]],
    state: State,
    items: PyTree[Array],
    stop: Int[Array, ""] | None = None,
) -> tuple[State, Output]:
    """Calls `step(state, item)` for each item. Returns the last state, and the outputs stacked.

    With `stop`, which may be traced, it ends before that item, and the later outputs are zero.
    """
    length, items = batch_size(items, "items"), jax.tree.map(jnp.asarray, items)

    def item(index: Int[Array, ""]) -> PyTree[Array]:
        return jax.tree.map(lambda a: jax.lax.dynamic_index_in_dim(a, index, keepdims=False), items)

    # The step is traced once, and that trace gives the shapes of its outputs.
    start = jnp.int32(0)
    traced, shapes = jax.make_jaxpr(step, return_shape=True)(state, item(start))

    def advance(old: _Progress) -> _Progress:
        results = jaxpr_as_fun(traced)(*jax.tree.leaves((old.state, item(old.count))))
        state, output = jax.tree.structure(shapes).unflatten(results)

        def store(stack: Array, new: Array) -> Array:
            return jax.lax.dynamic_update_index_in_dim(stack, new, old.count, axis=0)

        return _Progress(old.count + 1, state, jax.tree.map(store, old.outputs, output))

    blank = jax.tree.map(lambda like: jnp.zeros((length, *like.shape), like.dtype), shapes[1])
    end = length if stop is None else jnp.minimum(stop, length)
    last = jax.lax.while_loop(lambda now: now.count < end, advance, _Progress(start, state, blank))
    return last.state, last.outputs


def map_in_turn[Output](fn: Callable[[Any], Output], items: PyTree[Array]) -> Output:
    """Calls `fn` for one item after another, and stacks the outputs."""
    return scan(lambda _, item: (None, fn(item)), None, items)[1]
