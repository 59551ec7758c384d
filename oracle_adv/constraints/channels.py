"""The channels of an input's arrays, for sentences about what is conserved or has changed."""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Int, PyTree

from .wording import name_of

FEW_ENTRIES = 8  # An axis of at most this length lists quantities, and is no grid.


class Channel(NamedTuple):
    """Entries of an input that hold one quantity: a whole field, or one number.

    Attributes:
        name: What to call it, such as "channel 1 of `u`".
        entries: Its places in the flat input, in the shape of its grid.
    """

    name: str
    entries: Int[np.ndarray, " *grid"]

    def split(self, axis: int) -> list["Channel"]:
        """A channel for each index along one axis."""
        kind = "entry" if self.entries.ndim == 1 else "channel"
        return [
            Channel(f"{kind} {index} of {self.name}", np.asarray(part))
            for index, part in enumerate(np.moveaxis(self.entries, axis, 0))
        ]


def channels_of(sample: PyTree) -> list[Channel]:
    """The channels of one sample, of which only the shapes are used.

    An array is split along its first or its last axis, if that is short.
    """
    channels = []
    start = 0
    for path, leaf in jax.tree.leaves_with_path(sample):
        entries = np.squeeze(start + np.arange(leaf.size).reshape(leaf.shape))
        start += leaf.size
        channels += _split(name_of(path), entries)
    return channels


def _split(name: str, entries: Int[np.ndarray, " *shape"]) -> list[Channel]:
    if entries.ndim == 0:
        return [Channel(name, entries)]
    axis = 0 if entries.shape[0] <= entries.shape[-1] else -1
    is_square = entries.ndim > 1 and len(set(entries.shape)) == 1
    if entries.shape[axis] > FEW_ENTRIES or is_square:
        return [Channel(name, entries)]
    return Channel(name, entries).split(axis)
