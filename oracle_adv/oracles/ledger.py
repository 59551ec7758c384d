"""The solves of one audit or training run, held in memory."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree

from ..core import trees
from ..core.batches import as_batch, batch_size
from ..storage.encoding import encode
from ..storage.solves import Failed, Solved

Outcome = Solved | Failed

_MOST_BYTES = 2**30
_BYTES_OF_AN_ENTRY = 1000  # Python's own share, beyond the numbers.


class _Entry(NamedTuple):
    x: PyTree[np.ndarray]
    outcome: Outcome

    @property
    def size(self) -> int:
        arrays = (self.x, self.outcome.output if isinstance(self.outcome, Solved) else None)
        return _BYTES_OF_AN_ENTRY + sum(leaf.nbytes for leaf in jax.tree.leaves(arrays))


class Ledger:
    """What a solver outside JAX has solved since `keeping_solves` began.

    Attributes:
        num_calls: The real calls of the user's `forward`, failed ones too. A batched call counts
            once for each of its samples. It is `None` for a solver in JAX.
        max_solves: The limit on `num_calls`, or `None`.
        num_refused: The solves that failed only because that limit had been reached.
        num_recalled: The solves that a store answered, and that therefore took no call.
        num_dropped: The oldest solves, which were forgotten to stay within a gibibyte.
    """

    def __init__(
        self,
        *,
        counts: bool,
        accepts_outputs: bool,
        max_solves: int | None,
        on_solve: Callable[[int], None] | None,
    ):
        self.num_calls: int | None = 0 if counts else None
        self.max_solves = max_solves
        self.num_refused = 0
        self.num_recalled = 0
        self.num_dropped = 0
        self._accepts_outputs = accepts_outputs
        self._on_solve = on_solve
        self._given: dict[bytes, Solved] = {}
        self._entries: dict[bytes, _Entry] = {}
        self._size = 0

    @property
    def calls_left(self) -> int | None:
        """How many more calls `max_solves` allows, or `None` if there is no limit or no count."""
        if self.max_solves is None or self.num_calls is None:
            return None
        return max(0, self.max_solves - self.num_calls)

    def remember(self, xs: PyTree, outputs: PyTree) -> bool:
        """Takes the user's own pairs, so that they are not solved again, and says whether it could.

        It cannot for a solver in JAX, or where the outputs are not the solver's, as in a `Rollout`.
        """
        if not self._accepts_outputs:
            return False
        xs, outputs = jax.tree.map(np.asarray, (as_batch(xs, "xs"), outputs))
        for row in range(batch_size((xs, outputs), "outputs")):
            self._given[key_of(trees.take(xs, row))] = Solved(trees.take(outputs, row))
        return True

    def pairs(self) -> tuple[PyTree[np.ndarray], PyTree[np.ndarray]] | None:
        """The inputs and the outputs of the solves that succeeded, or `None` if there are none.

        They include those that came from the store, but not those given to `remember`. Outputs
        have the solver's own dtype, and zeros for missing entries that the output mask covers. In
        a `Rollout` each pair is one step. Pairs with other shapes than the first are left out.
        """
        pairs = [(x, y.output) for x, y in self._entries.values() if isinstance(y, Solved)]
        if not pairs:
            return None
        shapes = trees.shapes(pairs[0])
        pairs = [pair for pair in pairs if trees.shapes(pair) == shapes]
        return jax.tree.map(lambda *rows: np.nan_to_num(np.stack(rows), posinf=0, neginf=0), *pairs)

    def entries(self) -> list[tuple[PyTree[np.ndarray], Outcome]]:
        """Each input that was solved, or that failed, with its outcome. The oldest come first."""
        return list(self._entries.values())

    def find(self, key: bytes) -> Outcome | None:
        """The outcome at the input with this key, if it is known."""
        if key in self._given:
            return self._given[key]
        return self._entries[key].outcome if key in self._entries else None

    def add(self, key: bytes, x: PyTree[np.ndarray], outcome: Outcome) -> None:
        """Notes an outcome, unless its input has one already."""
        if key in self._entries:
            return
        self._entries[key] = _Entry(jax.tree.map(np.array, x), outcome)
        self._size += self._entries[key].size
        while self._size > _MOST_BYTES:
            self._size -= self._entries.pop(next(iter(self._entries))).size
            self.num_dropped += 1

    def count(self, calls: int) -> None:
        """Notes that so many more calls have finished."""
        self.num_calls = (self.num_calls or 0) + calls
        if self._on_solve is not None:
            self._on_solve(self.num_calls)


def key_of(x: PyTree[np.ndarray]) -> bytes:
    """A hash that two inputs share only if their structures, dtypes, shapes and bits are equal."""
    return encode(x).digest()
