"""Stored outputs: whether they are the oracle's, and pairs made from them."""

import dataclasses

import jax
import numpy as np
from jaxtyping import Array, Float, PyTree

from ..core import trees
from ..core.arguments import check_count, check_positive
from ..core.batches import as_batch, batch_size
from ..oracles.labels import Labelled, describe_failures, label
from ..oracles.protocol import AbstractOracle


@dataclasses.dataclass(frozen=True)
class DatasetCheck:
    """How stored outputs compare with the oracle's. Print it for the verdict in words.

    Attributes:
        ok: Whether the two solve the same problem.
        indices: The samples that were solved.
        gaps: The norm of the difference over that of the oracle's output, for each. Outputs near
            zero are measured against a tenth of the typical norm. NaN where the solve failed.
        message: The verdict and, on a mismatch, its likely cause.
    """

    ok: bool
    indices: np.ndarray
    gaps: Float[np.ndarray, " samples"]
    message: str

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return self.message


def check_dataset(
    oracle: AbstractOracle,
    inputs: PyTree,
    outputs: PyTree,
    *,
    samples: int = 8,
    tolerance: float = 0.01,
) -> DatasetCheck:
    """Solves a few stored inputs, spread over the set, and compares with the stored outputs.

    Args:
        oracle: The solver that the data is meant to come from.
        inputs: With the batch on the leading axis.
        outputs: Their stored targets.
        samples: How many to solve.
        tolerance: The largest mean relative gap that passes.
    """
    check_count("samples", samples)
    check_positive("tolerance", tolerance)
    inputs = as_batch(inputs, "inputs")
    outputs, size = as_outputs(outputs, inputs), batch_size(inputs, "inputs")
    indices = np.linspace(0, size - 1, min(samples, size)).round().astype(int)
    inputs, stored = trees.take(jax.device_get((inputs, outputs)), indices)
    solved = jax.device_get(label(oracle, inputs))
    shapes = [trees.shapes(trees.take(batch, 0)) for batch in (stored, solved.labels)]
    if shapes[0] != shapes[1]:
        raise ValueError(
            f"A sample of `outputs` has shape {shapes[0]}, but the oracle's has {shapes[1]}."
        )
    if not solved.ok.any():
        failures = describe_failures(oracle, inputs, solved.status)
        message = f"The oracle cannot solve the stored inputs: {failures}"
        return DatasetCheck(False, indices, np.full(len(indices), np.nan), message)

    ours, theirs = _rows(solved.labels), _rows(stored)
    sizes = np.linalg.norm(ours, axis=1)
    sizes = np.maximum(sizes, 0.1 * np.nanmedian(sizes))
    gaps = np.linalg.norm(theirs - ours, axis=1) / np.where(sizes == 0, 1, sizes)
    gap, count = float(np.nanmean(gaps)), np.count_nonzero(solved.ok)
    message = (
        f"`outputs` differ from the oracle's by {gap:.{1 + 2 * (gap < 0.01)}%} on {count} samples"
    )
    if gap <= tolerance:
        return DatasetCheck(True, indices, gaps, f"{message}, so they match.")
    cause = _likely_cause(oracle, *trees.take((inputs, solved.labels, stored), solved.ok))
    return DatasetCheck(False, indices, gaps, f"{message}, so they solve another problem. {cause}")


def _rows(batch: PyTree) -> Float[np.ndarray, "batch size"]:
    return np.hstack([np.reshape(a, (len(a), -1)) for a in jax.tree.leaves(batch)], dtype=float)


def _likely_cause(oracle: AbstractOracle, inputs: PyTree, ours: PyTree, theirs: PyTree) -> str:
    a, b, grid = _rows(ours), _rows(theirs), oracle.grid
    factor = np.sum(a * b) / (np.sum(a * a) or 1)
    if np.linalg.norm(b - factor * a) < 0.1 * np.linalg.norm(b - a):
        return f"They are close to {factor:.3g} times the oracle's: check units and source terms."
    if grid and grid.periodic and np.allclose(theirs[..., 0], theirs[..., -1], 1e-6, 1e-12):
        return "Their grid stores both end points: load them with `drop_endpoint=True`."
    if grid and not grid.periodic and not np.any(ours[..., -1]):
        edge = np.abs(theirs[..., -1]).max() / (np.abs(theirs).max() or 1)
        if edge > 0.01:
            return "They are not zero on the last edge, so their grid may leave out the boundary."
    return (
        "Check the oracle's parameters, length and time. A viscosity is often stored times pi, "
        "and a coarse grid alone can leave a gap: see `Resampled`."
    )


def as_outputs(outputs: PyTree, xs: PyTree[Array]) -> PyTree[Array]:
    """Converts and checks the stored targets of a batch."""
    outputs = as_batch(outputs, "outputs")
    if (count := batch_size(outputs, "outputs")) != (size := batch_size(xs, "xs")):
        raise ValueError(f"`outputs` has {count} samples, but the inputs have {size}.")
    return trees.cast(outputs, trees.dtype_of(xs))


def stored_pairs(
    oracle: AbstractOracle | None, xs: PyTree[Array], outputs: PyTree[Array], count: int
) -> tuple[Labelled, int]:
    """The first pairs with stored targets, and the solves that they took. A mismatch raises."""
    check = None if oracle is None else check_dataset(oracle, xs, outputs)
    xs, outputs = trees.take((xs, outputs), slice(count))
    if oracle is None or check is None:
        return Labelled(xs, outputs, np.zeros(count, np.int32)), 0  # pyright: ignore
    if not check.ok:
        raise ValueError(f"{check} Leave out `outputs` to use the oracle's own.")
    feeder = oracle.inputs_only()
    fed = label(feeder, xs)
    solves = len(check.indices) + count * feeder.calls_solver
    return Labelled(fed.model_inputs, outputs, fed.status), solves
