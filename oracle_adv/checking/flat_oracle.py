"""An oracle around one input, as functions of flat float64 vectors. It makes every solver call."""

from collections.abc import Callable

import jax
import numpy as np
from jaxtyping import Array, Float, PyTree

from ..core import trees
from ..core.batches import as_rows
from ..core.status import Solution
from ..execution.chunks import default_chunk_size, map_samples
from ..execution.loops import map_in_turn
from ..oracles.calls import checked_jvp, checked_solve, checked_vjp
from ..oracles.protocol import AbstractOracle, prepare

InputRows = Float[np.ndarray, "count inputs"]
OutputRows = Float[np.ndarray, "count outputs"]

_USUAL_BATCH = 32


class FlatOracle:
    """Solves and differentiates at and near one input, and counts the solves.

    Every call is a batch in chunks of one size, even a call for a single input. That is how
    attacks and metrics call the solver, so it is what needs testing, and it is compiled only once.

    Attributes:
        oracle: The solver.
        prepared: The solver, ready for inputs like x.
        x: The input.
        solution: The output at x, with its status.
        flat_x: All the entries of x.
        flat_y: All the entries of the output.
        num_solves: The solver calls so far.
    """

    def __init__(self, oracle: AbstractOracle, x: PyTree[Array], chunk_size: int | None):
        self.oracle = oracle
        self.prepared = prepare(oracle, _repeat(x, 1))
        self.x = x
        self.num_solves = 0
        if chunk_size is None:
            chunk_size = default_chunk_size(_repeat(x, _USUAL_BATCH), self.prepared)
        self._chunk_size = chunk_size
        self.solution: Solution = trees.take(self._map(checked_solve, _repeat(x, 1)), 0)
        self.flat_x = as_rows(_repeat(x, 1))[0]
        self.flat_y = as_rows(_repeat(self.solution.value, 1))[0]

    def solve(self, changes: InputRows) -> OutputRows:
        """The output at x plus each change. It is NaN where the solve fails."""
        xs = _unflatten_rows(self.flat_x + changes, self.x)
        return as_rows(self._map(checked_solve, xs).value)

    def jvp(self, vs: InputRows) -> Solution:
        """J v for each v, as a batch in the oracle's own shapes. Each takes a solve."""
        return self._map(_push, _repeat(self.x, len(vs)), _unflatten_rows(vs, self.x))

    def vjp(self, ws: OutputRows) -> Solution:
        """J^T w for each w, as a batch in the oracle's own shapes. They share one solve."""
        cotangents = _unflatten_rows(ws, self.solution.value)
        return trees.take(self._map(_pull_each, _repeat(self.x, 1), _repeat(cotangents, 1)), 0)

    def _map(self, fn: Callable[..., Solution], xs: PyTree, *vectors: PyTree) -> Solution:
        solutions = map_samples(fn, self.prepared, xs, *vectors, chunk_size=self._chunk_size)
        self.num_solves += len(solutions.status)
        return jax.device_get(solutions)


def _push(oracle: AbstractOracle, x: PyTree[Array], v: PyTree[Array]) -> Solution:
    _, tangent = checked_jvp(oracle, x, v)
    return tangent


def _pull_each(oracle: AbstractOracle, x: PyTree[Array], ws: PyTree[Array]) -> Solution:
    _, pullback = checked_vjp(oracle, x)
    return map_in_turn(pullback, ws)


def _repeat(sample: PyTree, count: int) -> PyTree[np.ndarray]:
    """A batch that holds one sample `count` times."""
    return jax.tree.map(lambda leaf: np.broadcast_to(leaf, (count, *leaf.shape)), sample)


def _unflatten_rows(rows: Float[np.ndarray, "count size"], like: PyTree) -> PyTree[np.ndarray]:
    """The inverse of `as_rows`: a batch whose samples have the shapes and dtypes of `like`."""
    leaves, structure = jax.tree.flatten(like)
    parts = np.split(rows, np.cumsum([leaf.size for leaf in leaves])[:-1], axis=1)
    return structure.unflatten(
        part.reshape(len(rows), *leaf.shape).astype(leaf.dtype)
        for part, leaf in zip(parts, leaves, strict=True)
    )
