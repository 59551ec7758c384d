"""What is measured at each step of a rollout: the error, the correlation, and a blow-up."""

import dataclasses
from typing import NamedTuple, Self

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, PyTree

from ..core import trees
from ..core.output_errors import Measure
from ..core.outputs import Part
from ..core.unrolling import Output
from ..execution.tracing import call_compiled
from ..fields.power import power_spectrum

LEAST_CORRELATION = 0.8  # A rollout is valid while its correlation with the solver's is this high.
BLOW_UP_FACTOR = 100  # A rollout has blown up at this multiple of the solver's largest value.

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
    """

    error: PerStep
    correlation: PerStep
    drift: PerStep


@dataclasses.dataclass(frozen=True)
class Yardstick:
    """Compares outputs that have an axis of samples and then one of steps.

    Attributes:
        measure: The audit's measure, which also tells the quantities apart.
        spreads: The standard deviation of each quantity in the solver's clean rollouts.
        peaks: For each leaf of an output, its largest size in those rollouts.
        grid_axes: How many of a leaf's last axes are known to be a grid.
    """

    measure: Measure
    spreads: tuple[float, ...]
    peaks: PyTree[float]
    grid_axes: int

    @classmethod
    def fitted(cls, measure: Measure, targets: Output, peaks: PyTree, grid_axes: int) -> Self:
        """The yardstick for a batch of the solver's outputs. A constant one goes by its size."""
        targets = _counted(measure, targets)
        spreads = [
            float(np.nanstd(values) or np.nanmax(np.abs(values)) or 1)
            for values in (part.of(targets) for part in measure.parts)
        ]
        return cls(measure=measure, spreads=tuple(spreads), peaks=peaks, grid_axes=grid_axes)

    def compare(self, outputs: Output, targets: Output) -> Gaps:
        """The gaps at each step. They are NaN where either side is."""
        error = np.asarray(call_compiled(_worst_errors, self.measure, outputs, targets), float)
        correlations, drifts = [], []
        with np.errstate(all="ignore"):
            for part, spread in zip(self.measure.parts, self.spreads, strict=True):
                ours, theirs = (self._points(part, side) / spread for side in (outputs, targets))
                correlations.append(_correlation(ours, theirs))
                drifts.append(np.abs((ours - theirs).mean(axis=-1)))
        return Gaps(error, np.stack(correlations).min(axis=0), np.stack(drifts).max(axis=0))

    def has_blown_up(self, outputs: Output) -> Bool[np.ndarray, "batch steps"]:
        """Where an output is not finite, or is far larger than any of the solver's."""

        def of_leaf(leaf: np.ndarray, peak: float) -> np.ndarray:
            sizes = np.abs(leaf).reshape(*leaf.shape[:2], -1).max(axis=-1)
            return ~np.isfinite(sizes) | ((peak > 0) & (sizes > np.float64(BLOW_UP_FACTOR * peak)))

        return jax.tree.reduce(np.logical_or, jax.tree.map(of_leaf, outputs, self.peaks))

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
