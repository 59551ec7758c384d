"""How a batch of inputs varies: its principal axes, and the range of each entry.

This is NumPy, on the host. A batch is read a few columns at a time, so the only large array that
is made is that of the axes, which is no larger than the batch.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

FEWEST_SAMPLES = 8  # With fewer, an entry's range and deviation say too little.

_BLOCK_ENTRIES = 2**22
MOST_SAMPLES = 2048  # The axes come from at most this many, if an input has more entries too.
MOST_COLUMNS = 64  # A longer vector is no row of a table.
_TAIL_SHARE = 0.1
WIDEST_COUNT = 32  # Whole numbers that lie further apart are round values of a real quantity.
# An axis that is shorter than this share of the longest counts as no variation. Along it, a point's
# coordinate would be lost in the rounding of float32.
SHORTEST_AXIS = 3e-5
ABOVE_ROUNDING = 4  # Variation counts if it is this many times what rounding could cause.

Columns = Float[np.ndarray, " size"]
Table = Float[np.ndarray, "samples entries"]


class EntryStatistics(NamedTuple):
    """What each entry of an input does across a batch.

    Attributes:
        mean: Its mean.
        deviation: Its standard deviation. It is zero if the entry varies only by rounding.
        rounding: The size of its rounding errors.
        lower: A bound somewhat below its smallest value.
        upper: A bound somewhat above its largest value.
        stepped: Whether it varies among a few whole numbers, as a count or a category does.
    """

    mean: Columns
    deviation: Columns
    rounding: Columns
    lower: Columns
    upper: Columns
    stepped: Bool[np.ndarray, " size"]


def entry_statistics(tables: Sequence[Table]) -> EntryStatistics:
    """The statistics of a batch, which is given as matrices with a row for each sample."""
    return _joined([_of_array(table) for table in tables])


def _joined(parts: list[EntryStatistics]) -> EntryStatistics:
    return EntryStatistics(*map(np.concatenate, zip(*parts, strict=True)))


def _of_array(table: Table) -> EntryStatistics:
    found = _joined([_statistics_of(block) for _, block in _blocks([table])])
    # In a field that was stored as whole numbers, the entries that vary little are no categories.
    if table.shape[1] > MOST_COLUMNS and np.any((found.deviation > 0) & ~found.stepped):
        return found._replace(stepped=np.zeros_like(found.stepped))
    return found


def _statistics_of(block: Table) -> EntryStatistics:
    values = np.sort(block, axis=0).astype(float)
    smallest, largest = values[0], values[-1]
    rounding = np.finfo(block.dtype).eps * np.sqrt(np.mean(values**2, axis=0))
    deviation = values.std(axis=0, ddof=1)
    varies = (smallest < largest) & (deviation > ABOVE_ROUNDING * rounding)

    is_whole = np.all(values == np.round(values), axis=0)

    # A bound lies as far past the extreme as that lies past the outer tenth of the values. So a
    # thin tail gets a wide margin, and values that pile up at a physical limit get none.
    tail = math.ceil(_TAIL_SHARE * len(values))
    lower = 2 * smallest - values[tail]
    upper = 2 * largest - values[-1 - tail]
    return EntryStatistics(
        mean=values.mean(axis=0),
        deviation=np.where(varies, deviation, 0),
        rounding=rounding,
        lower=np.where(smallest >= 0, np.maximum(lower, smallest / 2), lower),
        upper=np.where(largest <= 0, np.minimum(upper, largest / 2), upper),
        stepped=varies & is_whole & (largest - smallest <= WIDEST_COUNT),
    )


def _blocks(tables: Sequence[Table]) -> Iterator[tuple[slice, Table]]:
    """A few columns at a time, each time with their place among the columns of all the tables."""
    offset = 0
    for table in tables:
        width = max(1, _BLOCK_ENTRIES // len(table))
        for start in range(0, table.shape[1], width):
            block = table[:, start : start + width]
            yield slice(offset, offset + block.shape[1]), block
            offset += block.shape[1]


class PrincipalAxes(NamedTuple):
    """The eigenvectors of a covariance as rows, and the roots of its eigenvalues, largest first."""

    axes: Float[np.ndarray, "rank size"]
    lengths: Float[np.ndarray, " rank"]


def principal_axes(
    tables: Sequence[Table], statistics: EntryStatistics, scale: Columns, most: int | None = None
) -> PrincipalAxes:
    """The axes along which a batch varies by more than rounding, with each entry over its scale.

    Each axis is a combination of the samples' differences from their mean. So it has every linear
    property that all those differences share, such as a mean of zero.

    Args:
        tables: The batch, as for `entry_statistics`.
        statistics: Those of the batch.
        scale: The unit of each entry. Zero leaves an entry out.
        most: The most axes to return. By default there is no limit.
    """
    num_samples, size = len(tables[0]), len(scale)
    weight = np.divide(1, scale, out=np.zeros(size), where=scale > 0)
    if num_samples > size:
        found = _from_covariance(tables, statistics.mean, weight, most)
    else:
        stride = math.ceil(num_samples / MOST_SAMPLES)
        found = _from_gram_matrix([table[::stride] for table in tables], weight, most)

    # Random errors have a largest axis that exceeds their size by this factor (Marchenko-Pastur).
    inflation = 1 + math.sqrt(np.count_nonzero(scale) / min(num_samples, MOST_SAMPLES))
    rounding = weight * statistics.rounding
    noise = inflation * np.array([np.linalg.norm(axis * rounding) for axis in found.axes])
    is_real = found.lengths > ABOVE_ROUNDING * noise
    return found if is_real.all() else _take(found, is_real)


def _take(found: PrincipalAxes, kept: Bool[np.ndarray, " rank"]) -> PrincipalAxes:
    return PrincipalAxes(axes=found.axes[kept], lengths=found.lengths[kept])


def _from_covariance(
    tables: Sequence[Table], mean: Columns, weight: Columns, most: int | None
) -> PrincipalAxes:
    """For more samples than entries."""
    num_samples, size = len(tables[0]), len(mean)
    height = max(1, _BLOCK_ENTRIES // size)
    covariance = np.zeros((size, size))
    for start in range(0, num_samples, height):
        rows = (np.hstack([table[start : start + height] for table in tables]) - mean) * weight
        covariance += rows.T @ rows
    vectors, lengths = _leading_eigenvectors(covariance / (num_samples - 1), most)
    axes = np.where(weight > 0, vectors, 0)
    return PrincipalAxes(axes=axes.astype(np.result_type(*tables)), lengths=lengths)


def _from_gram_matrix(tables: Sequence[Table], weight: Columns, most: int | None) -> PrincipalAxes:
    """For more entries than samples. It is the method of snapshots, which forms no covariance."""
    num_samples = len(tables[0])

    def centred_blocks() -> Iterator[tuple[slice, Table]]:
        for columns, block in _blocks(tables):
            centred = block - block.mean(axis=0, dtype=float)
            yield columns, centred * (weight[columns] / math.sqrt(num_samples - 1))

    gram = np.zeros((num_samples, num_samples))
    for _, block in centred_blocks():
        gram += block @ block.T
    combinations, lengths = _leading_eigenvectors(gram, most)
    combinations = combinations / lengths[:, None]
    axes = np.empty((len(lengths), len(weight)), np.result_type(*tables))
    for columns, block in centred_blocks():
        axes[:, columns] = combinations @ block
    return PrincipalAxes(axes=axes, lengths=lengths)


def _leading_eigenvectors(matrix: Float[np.ndarray, "n n"], most: int | None) -> PrincipalAxes:
    values, vectors = np.linalg.eigh(matrix)
    kept = np.flatnonzero(values > SHORTEST_AXIS**2 * values[-1])[::-1][:most]
    return PrincipalAxes(axes=vectors.T[kept], lengths=np.sqrt(values[kept]))
