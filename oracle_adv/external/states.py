"""The states that solves leave for their derivatives, kept for the latest batches only."""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree

from .workers import State


class Saved(NamedTuple):
    """The state of one sample. A batched call leaves one state for all its samples.

    Attributes:
        state: From the call that solved it.
        inputs: All the samples of that call, which its derivative must be given again.
        position: This sample's place among them.
    """

    state: State
    inputs: list[PyTree[np.ndarray]]
    position: int


# The states of one batch by the digests of their inputs. An input that it repeats has several.
States = dict[bytes, list[Saved]]


@dataclasses.dataclass
class _Batch:
    states: States
    is_used: bool = False


class RecentStates:
    """States may be large, so only those of a few batches are kept.

    Attributes:
        depth: How many batches each device solves before it differentiates the first.
    """

    def __init__(self):
        self.depth = 1
        self._batches: list[_Batch] = []

    def start_batch(self) -> States:
        """Makes room for a batch, at the cost of one that was differentiated if possible."""
        while len(self._batches) >= self.depth * jax.local_device_count():
            used = [index for index, batch in enumerate(self._batches) if batch.is_used]
            del self._batches[used[0] if used else 0]
        self._batches.append(_Batch({}))
        return self._batches[-1].states

    def use(self, digest: bytes) -> list[Saved]:
        """The states of this input in the latest batch that still has any."""
        for batch in reversed(self._batches):
            found = [saved for saved in batch.states.get(digest, ()) if not saved.state.is_lost]
            if found:
                batch.is_used = True
                return found
        return []
