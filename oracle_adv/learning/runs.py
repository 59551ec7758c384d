"""What is known when the next solves are chosen: the runs so far, and those under way."""

import dataclasses
from collections.abc import Callable

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, PyTree

from ..core import trees
from ..core.batches import finite_rows
from ..core.output_errors import Against, fit_measure
from ..execution.chunks import map_samples
from ..oracles.calls import checked_solve
from ..oracles.error_operator import as_oracle
from ..oracles.protocol import AbstractOracle, prepare
from .pairs import rows_of


@dataclasses.dataclass(frozen=True)
class Runs:
    """Batches on the host.

    Attributes:
        inputs: The inputs of the runs that succeeded.
        outputs: Their outputs.
        failed: The inputs at which the solver failed.
        pending: The inputs whose results have not come back yet.
    """

    inputs: PyTree[np.ndarray]
    outputs: PyTree[np.ndarray]
    failed: PyTree[np.ndarray]
    pending: PyTree[np.ndarray]

    @staticmethod
    def of(inputs: PyTree, outputs: PyTree, pending: PyTree = None) -> Runs:
        """Sorts runs into those that succeeded and those whose output holds NaN or infinity."""
        ok = finite_rows(outputs)
        return Runs(
            inputs=trees.take(inputs, ok),
            outputs=trees.take(outputs, ok),
            failed=trees.take(inputs, ~ok),
            pending=trees.take(inputs, slice(0)) if pending is None else pending,
        )

    @property
    def all_inputs(self) -> PyTree[np.ndarray]:
        """Every input that must not be proposed again."""
        return trees.concatenate([self.inputs, self.failed, self.pending])

    def are_new(self, candidates: PyTree[np.ndarray]) -> Bool[np.ndarray, " count"]:
        """Which candidates equal neither a known input nor an earlier candidate."""
        # Adding zero turns -0.0 into 0.0.
        seen = {row.tobytes() for row in rows_of(self.all_inputs) + 0.0}
        is_new = []
        for row in rows_of(candidates) + 0.0:
            is_new.append(row.tobytes() not in seen)
            seen.add(row.tobytes())
        return np.array(is_new)


@dataclasses.dataclass(frozen=True)
class OutputUnits:
    """Makes the errors of all outputs comparable, as the default measure of an audit does.

    Attributes:
        scale: Divides each entry, so that the norm of an error counts each output as a share of
            its spread. It is infinite for entries that do not count.
        log_floors: For a scalar that spans decades, a value of its sign below all that were seen.
            It is zero for the other entries.
    """

    scale: PyTree[np.ndarray]
    log_floors: PyTree[np.ndarray]

    @staticmethod
    def of(outputs: PyTree[np.ndarray], weights: PyTree = None, grid_axes: int = 0) -> OutputUnits:
        """The units that a batch of finite outputs shows. See `fit_measure` for the rest."""
        measure = fit_measure(outputs, weights=weights, grid_axes=grid_axes)
        scale = jax.tree.map(lambda leaf: np.full(leaf.shape[1:], np.inf), outputs)
        floors = jax.tree.map(np.zeros_like, scale)
        for part, kind, divisor in zip(measure.parts, measure.kinds, measure.divisors, strict=True):
            block = tuple(slice(*limits) for limits in part.ranges)
            if kind is Against.RELATIVE:
                values = np.ravel(part.of(outputs))
                jax.tree.leaves(floors)[part.leaf][block] = values[np.abs(values).argmin()] / 10
                divisor = np.abs(values).mean()
            jax.tree.leaves(scale)[part.leaf][block] = divisor * np.sqrt(part.size)
        if measure.counted is not None:
            scale = jax.tree.map(lambda s, kept: np.where(kept, s, np.inf), scale, measure.counted)
        return OutputUnits(scale, floors)

    def rows(self, outputs: PyTree[np.ndarray]) -> Float[np.ndarray, "batch size"]:
        """A batch as a matrix in these units, with the logarithm of what spans decades."""
        values = rows_of(outputs)
        scale, floors = (rows_of(trees.take(part, None)) for part in (self.scale, self.log_floors))
        logarithms = np.log(np.maximum(values / np.where(floors != 0, floors, 1), 1))
        return np.where(floors != 0, logarithms, values / scale)


def predictions_of(model: Callable, xs: PyTree, *, chunk_size: int | None) -> PyTree[np.ndarray]:
    """The outputs of any model for a batch, in inference mode."""
    prepared = prepare(as_oracle(model), xs)
    return map_samples(_predict, prepared, xs, chunk_size=chunk_size, on_host=True)


def _predict(model: AbstractOracle, x: PyTree[Array]) -> PyTree[Array]:
    return trees.cast(checked_solve(model, x).value, trees.dtype_of(x))
