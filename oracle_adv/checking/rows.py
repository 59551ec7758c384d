"""An oracle as a function of flat float64 rows on the host, which counts its solves."""

from collections.abc import Callable

import jax
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from ..core import trees
from ..core.batches import as_rows
from ..core.status import Solution
from ..execution.chunks import default_chunk_size, map_samples
from ..oracles.calls import checked_solve, checked_vjp
from ..oracles.protocol import AbstractOracle, prepare

InputRows = Float[np.ndarray, "count inputs"]
OutputRows = Float[np.ndarray, "count outputs"]

_USUAL_BATCH = 32
_MAX_CHANNELS = 8  # An axis of at most this length is taken to list different quantities.


class RowOracle:
    """Makes the solver calls of a check, for inputs that are shaped like one sample.

    Every call is a batch in chunks of one size, even a call for a single input. That is how
    attacks and metrics call the solver, so it is what needs testing, and it is compiled only once.

    Attributes:
        prepared: The solver, ready for such inputs.
        input: The sample.
        output: The output of the latest solve, which shows the shapes and dtypes of all.
        num_solves: The solver calls so far.
    """

    def __init__(self, oracle: AbstractOracle, x: PyTree, chunk_size: int | None):
        self.prepared = prepare(oracle, repeat(x, 1))
        self.input = x
        self.output: PyTree = None
        self.num_solves = 0
        if chunk_size is None:
            chunk_size = default_chunk_size(repeat(x, _USUAL_BATCH), self.prepared)
        self._chunk_size = chunk_size

    @property
    def eps(self) -> float:
        """The precision of the coarsest dtype among the input and the output."""
        dtypes = [leaf.dtype for leaf in jax.tree.leaves((self.input, self.output))]
        return max(float(np.finfo(dtype).eps) for dtype in dtypes if dtype.kind == "f")

    def solutions(self, xs: PyTree) -> Solution:
        """The outputs for a batch of inputs, in the oracle's own shapes."""
        solutions = self.map(checked_solve, xs)
        self.output = trees.take(solutions.value, 0)
        return solutions

    def solve(self, points: InputRows) -> OutputRows:
        """The output at each point. It is NaN where the solve fails."""
        return as_rows(self.solutions(from_rows(points, self.input)).value)

    def gradients(self, points: InputRows, w: Float[np.ndarray, " outputs"]) -> InputRows:
        """J^T w at each point. Each entry is as the adjoint gave it, which may be NaN."""
        ws = from_rows(np.tile(w, (len(points), 1)), self.output)
        return as_rows(self.map(_pull, from_rows(points, self.input), ws).value)

    def map(self, fn: Callable[..., Solution], xs: PyTree, *vectors: PyTree) -> Solution:
        """`fn(oracle, x, *vectors)` for each sample, where each call makes one solve."""
        solutions = map_samples(fn, self.prepared, xs, *vectors, chunk_size=self._chunk_size)
        self.num_solves += len(solutions.status)
        return jax.device_get(solutions)


def _pull(oracle: AbstractOracle, x: PyTree[Array], w: PyTree[Array]) -> Solution:
    _, pullback = checked_vjp(oracle, x)
    return pullback.entrywise(w)


def repeat(sample: PyTree, count: int) -> PyTree[np.ndarray]:
    """A batch that holds one sample `count` times."""
    return jax.tree.map(lambda leaf: np.broadcast_to(leaf, (count, *leaf.shape)), sample)


def from_rows(rows: Float[np.ndarray, "count size"], like: PyTree) -> PyTree[np.ndarray]:
    """The inverse of `as_rows`: a batch whose samples have the shapes and dtypes of `like`."""
    leaves, structure = jax.tree.flatten(like)
    return structure.unflatten(
        rows[:, indices].astype(leaf.dtype)
        for indices, leaf in zip(leaf_indices(like), leaves, strict=True)
    )


def leaf_indices(sample: PyTree) -> list[Int[np.ndarray, "..."]]:
    """For each leaf of a sample, and in its shape, where its entries lie in a row."""
    leaves = jax.tree.leaves(sample)
    ends = np.cumsum([leaf.size for leaf in leaves])
    pairs = zip(leaves, ends, strict=True)
    return [np.arange(end - leaf.size, end).reshape(leaf.shape) for leaf, end in pairs]


def quantities(output: PyTree) -> list[Int[np.ndarray, " entries"]]:
    """Where each leaf of an output lies in a row, or each channel if it has a short outer axis.

    These may differ in their units, so each must be judged against its own size.
    """
    groups = []
    for indices in leaf_indices(output):
        indices = np.atleast_1d(np.squeeze(indices))
        if indices.shape[0] <= _MAX_CHANNELS:
            groups.extend(np.ravel(channel) for channel in indices)
        elif indices.shape[-1] <= _MAX_CHANNELS:
            groups.extend(np.ravel(channel) for channel in np.moveaxis(indices, -1, 0))
        else:
            groups.append(indices.ravel())
    return groups
