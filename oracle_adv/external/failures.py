"""Telling users which of their samples made their solver fail, and why."""

import collections
import hashlib
import logging

import jax
import numpy as np
from jaxtyping import PyTree

from ..core import integers, trees
from ..core.batches import as_rows, batch_size

_LOG = logging.getLogger("oracle_adv")
_MOST_LOGGED = 5  # Failures that are logged for each batch that a driver is given.
_MOST_KEPT = 1024


class FailureLog:
    """The latest errors of one solver, by the input that caused each."""

    def __init__(self):
        self._errors: collections.deque[tuple[bytes, str]] = collections.deque(maxlen=_MOST_KEPT)
        self._batch: PyTree[np.ndarray] = None
        self._digests: set[bytes] = set()
        self._logged = 0

    def note_batch(self, xs: PyTree[np.ndarray]) -> None:
        """Remembers a driver's batch, so that a failure can name its sample."""
        # A driver hands on parts of its batch, whose samples keep the numbers of the whole.
        is_known = input_digest(trees.take(xs, 0)) in self._digests
        if is_known and batch_size(xs, "xs") <= batch_size(self._batch, "xs"):
            return
        self._batch, self._logged = xs, 0
        self._digests = set(map(input_digest, zip(*jax.tree.leaves(xs), strict=True)))

    def report(self, function_name: str, x: PyTree, cause: str, *, is_quiet: bool) -> None:
        """Keeps an error, and logs the first few of a batch."""
        message = f"`{function_name}` failed with {cause}"
        self._errors.append((input_digest(x), message))
        if is_quiet:
            return
        self._logged += 1
        if self._logged <= _MOST_LOGGED:
            ending = " Further failures are not logged." if self._logged == _MOST_LOGGED else ""
            _LOG.warning("%s%s%s", self._locate(x), message, ending)

    def last_error(self, x: PyTree) -> str:
        """What went wrong at this input, or else at the latest one that failed."""
        key = input_digest(x)
        for digest, message in reversed(self._errors):
            if digest == key:
                return message
        return f"At its last failure: {self._errors[-1][1]}" if self._errors else ""

    def _locate(self, x: PyTree) -> str:
        """Names the sample of the driver's batch that is nearest to x."""
        if self._batch is None or trees.shapes(trees.take(self._batch, 0)) != trees.shapes(x):
            return ""
        gaps = as_rows(jax.tree.map(np.subtract, *integers.as_floats((self._batch, x))))
        distances = np.nan_to_num(np.abs(gaps).sum(axis=1), nan=np.inf)
        row = distances.argmin()
        return f"At an input closest to sample {row}: " if distances[row] else f"At sample {row}: "


def input_digest(x: PyTree) -> bytes:
    """A hash of an input's bytes."""
    leaves = jax.tree.leaves(x)
    return hashlib.sha256(b"".join(np.asarray(leaf).tobytes() for leaf in leaves)).digest()
