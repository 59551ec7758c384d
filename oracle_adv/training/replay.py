"""Earlier pairs, kept so that one solve serves several updates."""

import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from ..core import trees
from ..core.status import Status
from ..oracles.labels import Labelled

_EPOCHS = 8  # Of pairs that are kept,
_BYTES = 2**30  # as far as they fit in this.


class Replay:
    """A ring of the latest valid pairs. `state` is what a checkpoint holds."""

    def __init__(self, like: Labelled, size: int):
        pair_bytes = sum(leaf[:1].nbytes for leaf in jax.tree.leaves(like))
        self.capacity = max(1, min(_EPOCHS * size, _BYTES // pair_bytes))
        blank = lambda a: np.zeros((self.capacity, *a.shape[1:]), a.dtype)
        self.state = {"pairs": jax.tree.map(blank, like), "added": np.zeros((), np.int64)}

    def add(self, pairs: Labelled) -> None:
        """Keeps the valid ones."""
        pairs = trees.take(pairs, np.flatnonzero(pairs.ok)[-self.capacity :])
        slots = (self.state["added"] + np.arange(len(pairs.status))) % self.capacity
        trees.put(self.state["pairs"], slots, pairs)
        self.state["added"] += len(slots)

    def sample(self, wanted: np.ndarray, key: PRNGKeyArray) -> Labelled:
        """A random pair for each entry of a mask. The others count as failed."""
        held = min(int(self.state["added"]), self.capacity)
        rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))
        pairs = trees.take(self.state["pairs"], rng.integers(max(held, 1), size=len(wanted)))
        status: Array = np.where(wanted & (held > 0), 0, Status.INVALID_INPUT).astype(np.int32)  # pyright: ignore
        return Labelled(pairs.model_inputs, pairs.labels, status)
