"""Testing a VJP by integration: along a line, its slopes must add up to the change of the output.

A difference at one point cannot show that a tree or a `round` is missing from a derivative, since
they are flat there. And it needs a short step, which a large offset, noise or the kinks of a ReLU
network spoil. An integral across the whole allowed set has neither weakness.
"""

import enum
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from ..core.batches import as_rows
from .rows import OutputRows, RowOracle, from_rows, quantities
from .surroundings import Segment

Weights = Float[np.ndarray, " outputs"]


class Outcome(enum.Enum):
    """What one line shows about a VJP."""

    AGREES = enum.auto()  # As far as rounding and noise let one see.
    DIFFERS = enum.auto()
    NOT_FINITE = enum.auto()  # The output is finite, but the VJP is not.
    FLAT = enum.auto()  # The output does not change, and the VJP is zero.
    UNDECIDED = enum.auto()


class Comparison(NamedTuple):
    """The outcome on one line, with two figures that are shares of the output's change there.

    Attributes:
        outcome: What it shows.
        gap: How far the integral is from the change.
        blur: How large a gap rounding and noise could hide.
    """

    outcome: Outcome
    gap: float = 0.0
    blur: float = 0.0


def compare_integral(
    function: RowOracle,
    segment: Segment,
    rng: np.random.Generator,
    *,
    tolerance: float,
    resolutions: tuple[int, ...],
) -> Comparison:
    """Integrates the slope of <w, output> along a line by the trapezoidal rule, for a random w.

    Args:
        function: What is tested. Each point takes two calls: a solve, and a solve with its VJP.
        segment: The line.
        rng: Draws w.
        tolerance: The share of the change that the integral may miss.
        resolutions: The numbers of points to try in turn, until the two agree. The first is too
            coarse to tell a steep rise from a jump, so it refutes nothing.
    """
    w = None
    comparison = Comparison(Outcome.UNDECIDED)
    for count in resolutions:
        points = as_rows(from_rows(segment.at(np.linspace(0, 1, count)), function.input))
        outputs = function.solve(points)
        if not np.isfinite(outputs).all():
            break
        if w is None:
            w = _draw_weights(outputs, function, rng)
        gradients = np.where(segment.start != segment.end, function.gradients(points, w), 0)
        if not np.isfinite(gradients).all():
            return Comparison(Outcome.NOT_FINITE)

        steps = np.diff(points, axis=0)
        from_left = np.sum(gradients[:-1] * steps, axis=1)
        from_right = np.sum(gradients[1:] * steps, axis=1)
        claimed = (from_left + from_right) / 2
        size = max(np.linalg.norm(w * np.ptp(outputs, axis=0)), abs(claimed.sum()))
        if size == 0:
            return Comparison(Outcome.FLAT)

        misses = (np.diff(outputs, axis=0) @ w - claimed) / size
        gap = abs(misses.sum())
        rounding = float(2 * function.eps * np.linalg.norm(w * outputs[0]) / size)
        if gap <= tolerance + rounding:
            return Comparison(Outcome.AGREES, gap, blur=rounding)
        # Noise shows in every interval, so the median sees it. Jumps and a steady drift, which
        # are what a VJP may lack, leave the median deviation alone.
        blur = rounding + 6 * np.median(np.abs(misses - np.median(misses)))
        quadrature_error = np.linalg.norm(from_right - from_left) / size
        if gap > tolerance + blur + quadrature_error and count != resolutions[0]:
            return Comparison(Outcome.DIFFERS, gap, blur)
        is_noise = gap <= tolerance + blur and quadrature_error <= tolerance
        comparison = Comparison(Outcome.AGREES if is_noise else Outcome.UNDECIDED, gap, blur)
    return comparison


def _draw_weights(outputs: OutputRows, function: RowOracle, rng: np.random.Generator) -> Weights:
    """Normal weights, by which the change of each quantity counts alike, whatever its units."""
    w = rng.normal(size=outputs.shape[1])
    for indices in quantities(function.output):
        change = np.linalg.norm(np.ptp(outputs[:, indices], axis=0))
        size = np.linalg.norm(outputs[0, indices])
        # A change that is mostly rounding must not drown those of the other quantities.
        w[indices] /= (change + 100 * function.eps * size) if change else (size or 1)
    return w
