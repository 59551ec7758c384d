"""How far stored outputs lie from solved ones, for each output on its own."""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float, PyTree

from ..core import trees
from ..core.batches import as_rows, batch_size
from ..core.measures import floor_for, relative_error
from ..core.output_errors import Against, fit_measure
from ..core.outputs import Part
from ..core.precision import chance_narrowing, resolution

Rows = Float[np.ndarray, "samples size"]

_ROUNDINGS = 8  # Two right solvers may differ by this many units in the last place.
_ENOUGH_VALUES = 8  # The spread of fewer values than this may be small by chance.


class Gaps(NamedTuple):
    """The differences in one output.

    Attributes:
        values: The difference at each sample, as a share of what it is measured `against`.
        part: The output, or `None` for all of them together.
        against: `"spread"` or `"size"`.
    """

    values: Float[np.ndarray, " samples"]
    part: Part | None
    against: str


def largest_gaps(
    stored: PyTree[np.ndarray],
    solved: PyTree[np.ndarray],
    *,
    population: PyTree[np.ndarray],
    grid_axes: int,
    noise: float,
) -> Gaps:
    """The gaps of the output that differs most on average.

    Args:
        stored: The stored outputs of some samples.
        solved: The oracle's outputs for the same samples, all finite.
        population: Stored outputs from all over the set, which show how much each output varies.
        grid_axes: How many of each leaf's last axes are known to be a grid.
        noise: The oracle's relative tolerance.
    """
    # The solved outputs count too, since wrong stored ones may not vary at all.
    measure = fit_measure(trees.concatenate([population, solved]), "spread", grid_axes=grid_axes)
    count = batch_size(population, "outputs")
    # One fill value in the population would inflate a spread, but cannot hide this difference.
    candidates = [Gaps(_relative_gaps(as_rows(stored), as_rows(solved)), None, "size")]
    for part, kind, divisor in zip(measure.parts, measure.kinds, measure.divisors, strict=True):
        ours, theirs = as_rows(part.of(solved)), as_rows(part.of(stored))
        if _is_a_rounded_zero(part, stored, solved):
            continue
        if kind is Against.SPREAD and count * part.size < _ENOUGH_VALUES:
            size = max(_rms(ours).mean(), divisor)
            divisor /= max(chance_narrowing(count * part.size), divisor / size)
        rounding = max(_resolution(part.of(stored)), _resolution(part.of(solved)))
        explained = np.maximum(_ROUNDINGS * rounding, noise * _rms(ours))
        values = np.maximum(_rms(theirs - ours) - explained, 0) / divisor
        candidates.append(Gaps(values, part, "spread" if kind is Against.SPREAD else "size"))
    return max(candidates, key=lambda gaps: gaps.values.mean())


def _rms(rows: Rows) -> Float[np.ndarray, " samples"]:
    return np.sqrt(np.mean(rows**2, axis=1))


def _relative_gaps(stored: Rows, solved: Rows) -> Float[np.ndarray, " samples"]:
    target_norms = _rms(solved)
    return relative_error(_rms(stored - solved), target_norms, floor_for(target_norms))


def _resolution(values: np.ndarray) -> float:
    """Values that were once stored as float32 keep its rounding in any dtype."""
    with np.errstate(over="ignore"):
        single = values.astype(np.float32)
    return max(resolution(values), resolution(single) if np.array_equal(single, values) else 0)


def _is_a_rounded_zero(part: Part, stored: PyTree, solved: PyTree) -> bool:
    """Whether one side has zero where the other has rounding left over, as from sin(pi)."""
    smaller, larger = sorted(float(np.abs(part.of(side)).max()) for side in (stored, solved))
    leaf = np.asarray(jax.tree.leaves(solved)[part.leaf], float)
    variation = np.ptp(leaf, axis=0).max() if len(leaf) > 1 else np.abs(leaf).max()
    eps = float(np.finfo(np.float32).eps)
    return smaller <= eps * larger and larger <= _ROUNDINGS * eps * variation
