"""An oracle around one input, as functions of flat float64 vectors."""

import numpy as np
from jaxtyping import Array, PyTree

from ..core import integers, trees
from ..core.batches import as_row, as_rows, finite_rows
from ..core.status import Solution, Status
from ..execution.loops import map_in_turn
from ..oracles.calls import checked_jvp, checked_vjp
from ..oracles.protocol import AbstractOracle
from .directions import margins_for
from .rows import InputRows, OutputRows, RowOracle, from_rows, repeat
from .surroundings import Surroundings


class FlatOracle:
    """Solves and differentiates at and near one input, and never outside its surroundings.

    Differences need room on both sides. So entries on or next to a bound are first moved a little
    inside, and all tests are made there.

    Attributes:
        oracle: The solver.
        rows: Makes the solver calls, and counts them.
        surroundings: The inputs that may be solved.
        x: The input at which it is tested.
        solution: The output at x, with its status.
        flat_x: All the entries of x.
        flat_y: All the entries of the output.
    """

    def __init__(self, oracle: AbstractOracle, surroundings: Surroundings, chunk_size: int | None):
        self.oracle = oracle
        self.surroundings = surroundings
        centre = surroundings.inside(margins_for(surroundings))
        self.x = trees.take(from_rows(centre[None], surroundings.x), 0)
        self.rows = RowOracle(oracle, self.x, chunk_size)
        self.solution: Solution = trees.take(self.rows.solutions(repeat(self.x, 1)), 0)
        self.flat_x = as_row(self.x)
        self.flat_y = as_row(self.solution.value)

    def solve(self, changes: InputRows) -> OutputRows:
        """The output at x plus each change. It is NaN where the solve fails."""
        points = np.clip(self.flat_x + changes, self.surroundings.lower, self.surroundings.upper)
        return self.rows.solve(points)

    def jvp(self, vs: InputRows) -> Solution:
        """J v for each v, as a batch in the oracle's own shapes. Each takes a solve."""
        return self.rows.map(_push, repeat(self.x, len(vs)), self._as_changes(vs))

    def vjp(self, ws: OutputRows) -> Solution:
        """J^T w for each w, as a batch in the oracle's own shapes. They share one solve.

        It is zero for a pinned entry, whatever the adjoint returns there.
        """
        cotangents = repeat(from_rows(ws, self.solution.value), 1)
        pulled = trees.take(self.rows.map(_pull_each, repeat(self.x, 1), cotangents), 0)
        values = pulled.value
        if trees.shapes(trees.take(values, 0)) == trees.shapes(self.x):  # If not, a test says so.
            values = self._as_changes(np.where(self.surroundings.movable, as_rows(values), 0))
        not_finite = pulled.ok & ~finite_rows(values)
        status = np.where(not_finite, np.int32(Status.GRADIENT_FAILED), pulled.status)
        return trees.replace(pulled, value=values, status=status)

    def _as_changes(self, rows: InputRows) -> PyTree[np.ndarray]:
        return from_rows(rows, integers.as_floats(self.x))


def _push(oracle: AbstractOracle, x: PyTree[Array], v: PyTree[Array]) -> Solution:
    _, tangent = checked_jvp(oracle, x, v)
    return tangent


def _pull_each(oracle: AbstractOracle, x: PyTree[Array], ws: PyTree[Array]) -> Solution:
    _, pullback = checked_vjp(oracle, x)
    return map_in_turn(pullback.entrywise, ws)
