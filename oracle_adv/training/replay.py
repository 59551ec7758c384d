"""Earlier pairs, kept so that one solve serves several updates."""

from typing import TypedDict

import jax
import numpy as np
from jaxtyping import ArrayLike, Bool, Int, UInt32

from ..core import trees
from ..core.status import Status
from ..oracles.labels import Labelled

_EPOCHS_KEPT = 8
_MAX_BYTES = 2**30  # Fewer epochs are kept if they do not fit in this.


class ReplayState(TypedDict):
    """The ring of pairs, and the number that were ever added. Checkpoints hold these by name."""

    pairs: Labelled
    added: Int[np.ndarray, ""]


class Replay:
    """A ring buffer of the latest valid pairs, on the host.

    Args:
        like: A batch of pairs with the shapes and dtypes of those to keep.
        num_samples: The pairs in one epoch.
        repeats: How many earlier pairs go with each new one.
    """

    def __init__(self, like: Labelled, *, num_samples: int, repeats: int):
        pair_bytes = sum(leaf[:1].nbytes for leaf in jax.tree.leaves(like))
        self.capacity = max(1, min(_EPOCHS_KEPT * num_samples, _MAX_BYTES // pair_bytes))
        self.repeats = repeats
        pairs = jax.tree.map(lambda a: np.zeros((self.capacity, *a.shape[1:]), a.dtype), like)
        self.state = ReplayState(pairs=pairs, added=np.zeros((), np.int64))

    def add(self, pairs: Labelled) -> None:
        """Keeps those of the pairs that are valid, in place of the oldest."""
        rows = np.flatnonzero(pairs.ok)[-self.capacity :]
        slots = (self.state["added"] + np.arange(len(rows))) % self.capacity
        trees.put(self.state["pairs"], slots, trees.take(pairs, rows))
        self.state["added"] += len(rows)

    def sample(self, real: Bool[np.ndarray, " batch"], seed: UInt32[ArrayLike, " n"]) -> Labelled:
        """Picks `repeats` random pairs for each row of a batch.

        Those that go with padding are marked as failed, as all are while the buffer is empty.
        """
        held = min(int(self.state["added"]), self.capacity)
        wanted = np.repeat(real, self.repeats)
        slots = np.random.default_rng(np.asarray(seed)).integers(max(held, 1), size=len(wanted))
        status = np.where(wanted & (held > 0), Status.OK, Status.INVALID_INPUT).astype(np.int32)
        return trees.replace(trees.take(self.state["pairs"], slots), status=status)
