"""Measuring the noise in a function's output: the part that no smooth curve follows.

As in Moré and Wild's ECnoise, the function is evaluated at evenly spaced points on a line, and a
polynomial is removed. What remains may be noise, or a kink, or detail that the points lie too far
apart to resolve. So the roughest interval is then divided again. Kinks and detail shrink with the
spacing, while random noise, rounded digits and the jumps of a loose tolerance keep their size.
"""

import jax
import numpy as np
from jaxtyping import Float

from ..core.batches import as_row
from .rows import InputRows, OutputRows, RowOracle, from_rows, quantities
from .surroundings import Segment

_POINTS = 9
_DEGREE = 3
_MAX_TABLES = 4
MOST_SOLVES = _MAX_TABLES * _POINTS

_ROUNDING = 10  # Noise of up to this many epsilons is rounding, which differences expect anyway.
_AGREEMENT = 4  # The most by which noise may fall from one table to the next.
_ALL_NOISE = 0.3  # An output that is this noisy is zero but for its noise, and so sets no step.

_POWERS = np.vander(np.linspace(-1, 1, _POINTS), _DEGREE + 1)


def measure_noise(function: RowOracle, segment: Segment) -> float | None:
    """The relative noise along a line, to one digit. It takes at most `MOST_SOLVES` solves.

    That is the standard deviation of the noise over the size of the output, in the noisiest of its
    quantities. It is zero if there is only rounding, and `None` if solves failed.
    """
    level = None
    for _ in range(_MAX_TABLES):
        points = _evenly_spaced(segment, function)
        outputs = function.solve(points)
        if not np.isfinite(outputs).all():
            level = None
            interval = _POINTS // 2  # The middle of the line is nearest to an input that solves.
        else:
            wider = level  # That of the previous table.
            level, noisiest = _noisiest(outputs, function)
            if level <= _ROUNDING * function.eps:
                return 0.0
            if wider is not None and wider <= _AGREEMENT * level:
                return one_digit(max(wider, level))
            interval = _roughest_interval(noisiest)
        segment = Segment(points[interval], points[interval + 1])
    return None if level is None else one_digit(level)


def one_digit(level: float) -> float:
    """The level of noise is part of what is compiled, so similar measurements should give one."""
    return float(f"{level:.0e}")


def _evenly_spaced(segment: Segment, function: RowOracle) -> InputRows:
    """Points that the input's dtype holds exactly, since rounding them would look like noise."""
    largest = np.maximum(np.abs(segment.start), np.abs(segment.end))
    leaves = from_rows(largest[None], function.input)
    grid = as_row(jax.tree.map(np.spacing, leaves))
    start = np.round(segment.start / grid) * grid
    spacing = np.trunc((segment.end - segment.start) / (_POINTS - 1) / grid) * grid
    return segment.clip(start + np.arange(_POINTS)[:, None] * spacing)


def _noisiest(outputs: OutputRows, function: RowOracle) -> tuple[float, OutputRows]:
    """The relative noise of the noisiest quantity in a table, and that quantity's columns."""
    tables = [outputs[:, indices] for indices in quantities(function.output)]
    levels = np.array([_relative_noise(table) for table in tables])
    if np.any(levels < _ALL_NOISE):
        levels[levels >= _ALL_NOISE] = 0
    return float(levels.max()), tables[levels.argmax()]


def _relative_noise(table: OutputRows) -> float:
    deviation = _misfit(_POWERS, table) / np.sqrt(_POINTS - _DEGREE - 1)
    return deviation / (np.linalg.norm(table) / np.sqrt(_POINTS) or 1)


def _roughest_interval(table: OutputRows) -> int:
    """The inner interval in which a jump would explain the most of what the polynomial does not.

    The two at the ends are passed over. A logarithm near the bound of its range looks alike at
    every scale, and so would pass for noise.
    """
    jumps = np.tril(np.ones((_POINTS, _POINTS - 1)), -1).T[1:-1]
    misfits = [_misfit(np.column_stack([_POWERS, jump]), table) for jump in jumps]
    return 1 + int(np.argmin(misfits))


def _misfit(curves: Float[np.ndarray, "points curves"], table: OutputRows) -> float:
    """The norm of what a least-squares fit of these curves leaves of a table's columns."""
    basis, _ = np.linalg.qr(curves)
    changes = table - table[0]
    return float(np.linalg.norm(changes - basis @ (basis.T @ changes)))
