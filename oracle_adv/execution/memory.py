"""Keeping a chunk within a device's memory.

The size of the inputs says little about that: eight parameters may be decoded to a large field.
"""

import math
from typing import Any

from jax.extend.core import Jaxpr

from .jaxprs import summarise

_CPU_BYTES = 2**31
_ACCELERATOR_SHARE = 0.5  # The rest is for the data, the optimiser and any other framework.


class TooLargeError(Exception):
    """A chunk's program needs `excess` times the memory that it may have."""

    def __init__(self, excess: float):
        self.excess = excess

    def smaller(self, chunk: int) -> int:
        """The largest power of two that should fit, in place of this many samples."""
        return 2 ** max(0, math.floor(math.log2(chunk / self.excess)))


def require_room(needed: int, device: Any) -> None:
    """Raises `TooLargeError` if a program that needs so many bytes is too large for the device."""
    limit = (device.memory_stats() or {}).get("bytes_limit")
    allowed = _CPU_BYTES if limit is None else _ACCELERATOR_SHARE * limit
    if needed > allowed:
        raise TooLargeError(needed / allowed)


def least_bytes(jaxpr: Jaxpr) -> int:
    """The operand and the result of a program's largest operation, which is known before compiling.

    To tune its kernels for a GPU, XLA runs them. So merely compiling can exhaust the memory.
    """
    return 2 * summarise(jaxpr).largest_bytes
