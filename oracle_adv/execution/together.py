"""Making several calls of a solver or a model for one sample, such as its finite differences."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Bool, PyTree

from ..core import trees
from .loops import map_in_turn
from .switches import host_switches

# A batch for the host holds this many calls of each sample, or more if they are small.
_FEWEST_TOGETHER = 32
_ENTRIES_TOGETHER = 2**16


def map_calls[Output](
    fn: Callable[[Any, Bool[Array, ""]], Output],
    items: PyTree[Array],
    wanted: Bool[Array, " count"],
    *,
    callee: PyTree,
    entries: int,
) -> Output:
    """Computes `fn(item, wanted)` for each item, and stacks the outputs.

    Code in JAX takes the items in turn, which needs the least memory and shares the compiled
    solver. Code on the host gets them in large batches, so that all its workers have work.

    Args:
        fn: Calls `callee`, and must switch it off unless the item is wanted.
        items: What differs between the calls, on the leading axis.
        wanted: Which outputs are needed.
        callee: The solver or the model.
        entries: The size of the input in one call.
    """
    workers = [switch.workers for switch in host_switches(callee)]
    if not workers:
        return map_in_turn(lambda pair: fn(*pair), (items, wanted))
    count = len(wanted)
    num_batches = math.ceil(count / max(*workers, _FEWEST_TOGETHER, _ENTRIES_TOGETHER // entries))
    if num_batches == 1:
        return jax.vmap(fn)(items, wanted)

    rows = np.arange(num_batches * math.ceil(count / num_batches)).reshape(num_batches, -1)
    items, wanted = trees.take((items, wanted), rows.clip(max=count - 1))
    outputs = map_in_turn(lambda batch: jax.vmap(fn)(*batch), (items, wanted & (rows < count)))
    return jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 0, 2)[:count], outputs)
