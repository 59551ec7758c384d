"""What is measured at each step of a rollout: the error, the correlation, and a blow-up."""

import dataclasses
from typing import NamedTuple, Self

import jax
import numpy as np
from jaxtyping import Array, Bool, Float

from ..core import trees
from ..core.output_errors import Measure
from ..core.outputs import Part
from ..core.unrolling import Output
from ..execution.tracing import call_compiled
from ..fields.power import power_spectrum

LEAST_CORRELATION = 0.8  # A rollout is valid while its correlation with the solver's is this high.
BLOW_UP_FACTOR = 100  # A rollout has blown up at this multiple of the solver's range.

# A correlation sees neither the mean nor the size of a field. So two errors, as shares of the
# spread, overrule it: one below which a rollout is valid anyway, and one above which it never is.
SLIGHT_ERROR, GROSS_ERROR = 0.1, 1.0

_ROUNDING = 1e-6  # A quantity that is this small beside the rest of its array may be rounding.
_FLAT = 0.01  # A field that varies by less than this share of its spread has no pattern to match.
_MIN_SPECTRUM_POINTS = 16  # A shorter last axis is more likely a list of quantities than a grid.
_LINE_POINTS = 256  # The most points of a line in a picture.

PerStep = Float[np.ndarray, "batch steps"]


class Gaps(NamedTuple):
    """How far some outputs are from the solver's. Each figure is that of the worst quantity.

    Attributes:
        error: In the audit's measure.
        correlation: Over the points of a field, after its mean is taken off.
        drift: The difference of the means, as a share of the spread.
        is_lost: Whether a quantity no longer resembles the solver's.
    """

    error: PerStep
    correlation: PerStep
    drift: PerStep
    is_lost: Bool[np.ndarray, "batch steps"]


class Range(NamedTuple):
    """How far the solver takes one quantity.

    Attributes:
        origin: Its value that is nearest to zero, so that an offset hides no growth.
        reach: Its largest distance from there. It is infinite if nothing gives it a scale.
    """

    origin: float
    reach: float


@dataclasses.dataclass(frozen=True)
class Yardstick:
    """Compares outputs that have an axis of samples and then one of steps.

    Attributes:
        measure: The audit's measure, which also tells the quantities apart.
        spreads: The standard deviation of each quantity in the solver's clean rollouts.
        ranges: The range of each quantity in those rollouts.
        grid_axes: How many of a leaf's last axes are known to be a grid.
    """

    measure: Measure
    spreads: tuple[float, ...]
    ranges: tuple[Range, ...]
    grid_axes: int

    @classmethod
    def fitted(cls, measure: Measure, targets: Output, extremes: Output, grid_axes: int) -> Self:
        """The yardstick for a batch of the solver's outputs. A constant one goes by its size.

        The batch `extremes` holds the least and the largest value of each entry.
        """
        targets = _counted(measure, targets)
        spreads = [
            float(np.nanstd(values) or np.nanmax(np.abs(values)) or 1)
            for values in (part.of(targets) for part in measure.parts)
        ]
        extremes = _counted(measure, extremes)
        ranges = tuple(_range_of(part, extremes) for part in measure.parts)
        return cls(measure=measure, spreads=tuple(spreads), ranges=ranges, grid_axes=grid_axes)

    def compare(self, outputs: Output, targets: Output) -> Gaps:
        """The gaps at each step. They are NaN where either side is."""
        error = np.asarray(call_compiled(_worst_errors, self.measure, outputs, targets), float)
        correlations, drifts, lost = [], [], []
        with np.errstate(all="ignore"):
            for part, spread in zip(self.measure.parts, self.spreads, strict=True):
                ours, theirs = (self._points(part, side) / spread for side in (outputs, targets))
                correlations.append(_correlation(ours, theirs))
                drifts.append(np.abs((ours - theirs).mean(axis=-1)))
                lost.append(_is_lost(ours, theirs, correlations[-1]))
        return Gaps(
            error=error,
            correlation=np.stack(correlations).min(axis=0),
            drift=np.stack(drifts).max(axis=0),
            is_lost=np.logical_or.reduce(lost),
        )

    def sizes(self, outputs: Output) -> Float[np.ndarray, "batch steps quantities"]:
        """The size of each quantity, where 1 is the most that the solver's clean rollouts reach."""
        with np.errstate(all="ignore"):
            sizes = [
                np.abs(self._points(part, outputs) - origin).max(axis=-1) / reach
                for part, (origin, reach) in zip(self.measure.parts, self.ranges, strict=True)
            ]
        return np.stack(sizes, axis=-1)

    def has_blown_up(
        self, outputs: Output, solver_sizes: Float[np.ndarray, "batch quantities"]
    ) -> Bool[np.ndarray, "batch steps"]:
        """Where an output is not finite, or a quantity is far larger than the solver makes it."""
        has_blown_up = (self.sizes(outputs) / BLOW_UP_FACTOR > solver_sizes[:, None]).any(axis=-1)
        for leaf in jax.tree.leaves(outputs):
            has_blown_up |= ~np.isfinite(leaf).reshape(*leaf.shape[:2], -1).all(axis=-1)
        return has_blown_up

    @property
    def largest_part(self) -> Part:
        """The quantity with the most points, which the spectra and the pictures show."""
        return max(self.measure.parts, key=lambda part: part.size)

    def spectra(self, outputs: Output) -> Float[np.ndarray, "batch modes"] | None:
        """The power spectra of a batch of single outputs, or `None` if they hold no field."""
        fields = self.largest_part.of(outputs)
        if fields.ndim < 2 or fields.shape[-1] < _MIN_SPECTRUM_POINTS:
            return None
        with np.errstate(all="ignore"):
            power = power_spectrum(fields, min(self.grid_axes or 3, fields.ndim - 1))
        return power.reshape(len(power), -1, power.shape[-1]).mean(axis=1)

    def lines(self, outputs: Output) -> Float[np.ndarray, "batch steps points"]:
        """A line through the middle of the largest field, or all quantities if they are numbers."""
        if self.largest_part.size == 1:
            return np.stack([part.of(outputs) for part in self.measure.parts], axis=-1)
        fields = self.largest_part.of(outputs)
        while fields.ndim > 3:
            fields = fields[:, :, fields.shape[2] // 2]
        return fields[..., :: -(-fields.shape[-1] // _LINE_POINTS)]

    def _points(self, part: Part, outputs: Output) -> Float[np.ndarray, "batch steps points"]:
        values = np.asarray(part.of(outputs), float)
        values = values.reshape(*values.shape[:2], -1)
        counted = self.measure.counted
        return values if counted is None else values[..., np.ravel(part.of(counted))]


def _counted(measure: Measure, batch: Output) -> Output:
    return measure.hide_masked(jax.tree.map(np.float64, batch))


def _range_of(part: Part, extremes: Output) -> Range:
    low, high = np.nanmin(part.of(extremes)), np.nanmax(part.of(extremes))
    leaf_peak = np.nanmax(np.abs(jax.tree.leaves(extremes)[part.leaf]))
    if max(-low, high) <= _ROUNDING * leaf_peak:
        return Range(origin=0.0, reach=float(leaf_peak or np.inf))
    origin = np.clip(0, low, high)
    # A quantity that hardly varies has not blown up before it has changed by its own size.
    reach = max(high - origin, origin - low, abs(origin) / BLOW_UP_FACTOR)
    return Range(origin=float(origin), reach=float(reach))


def _is_lost(
    ours: np.ndarray, theirs: np.ndarray, correlation: PerStep
) -> Bool[np.ndarray, "batch steps"]:
    error = np.sqrt(np.mean((ours - theirs) ** 2, axis=-1))
    return (error > GROSS_ERROR) | ((error > SLIGHT_ERROR) & (correlation < LEAST_CORRELATION))


def _correlation(ours: np.ndarray, theirs: np.ndarray) -> PerStep:
    """Pearson's, over the last axis, of values in units of their spread.

    A single number or a flat field has none. It gets that of two fields of unit spread with its
    mean square error, which is 0.8 at an error of 63%.
    """
    by_error = 1 - np.mean((ours - theirs) ** 2, axis=-1) / 2
    ours, theirs = (side - side.mean(axis=-1, keepdims=True) for side in (ours, theirs))
    sizes = np.maximum(ours.std(axis=-1), np.finfo(float).tiny) * theirs.std(axis=-1)
    return np.where(theirs.std(axis=-1) > _FLAT, np.mean(ours * theirs, axis=-1) / sizes, by_error)


def _worst_errors(
    measure: Measure, outputs: Output, targets: Output
) -> Float[Array, "batch steps"]:
    def worst(output: Output, target: Output) -> Float[Array, ""]:
        return trees.nan_unless(trees.all_finite((output, target)), measure(output, target).max())

    return jax.vmap(jax.vmap(worst))(outputs, targets)
