"""How far worst cases lie from the data, and what their changes mostly consist of.

A change is split into patterns, such as a shift of the mean. A pattern is unlike the data if the
change and the worst case both hold far more of it than the samples do. This is NumPy, on the host.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float, PyTree

from ..core import integers, trees
from ..core.batches import as_rows
from . import patterns
from .channels import Channel, channels_of
from .patterns import Energies, Pattern, Rows, squared_lengths
from .variation import (
    ABOVE_ROUNDING,
    FEWEST_SAMPLES,
    MOST_COLUMNS,
    MOST_SAMPLES,
    SHORTEST_AXIS,
    Columns,
    entry_statistics,
    principal_axes,
)
from .wording import amount, counted

_UNUSUAL = 3.0  # A pattern is unlike the data at this many times its standard deviation there.
_MOST = 0.5  # Of the patterns that hold this share of a change, the most specific one is named.
# A pattern that holds less of a change is passed over. Real inputs often have small shares of a
# rare pattern, so that takes more than one which never varies.
_NOTABLE_IF_ABSENT = 0.1
_NOTABLE_IF_RARE = 0.3


@dataclasses.dataclass(frozen=True)
class Plausibility:
    """How one worst case compares with the data.

    Attributes:
        deviations: The Mahalanobis length of the change, which is what the radius of a `DataBall`
            bounds. It is infinite if the change affects something that never varies.
        distance: The worst case's Mahalanobis distance from the mean of the data, over that of a
            typical sample. So samples have about 1. It may be infinite too.
        plausible: False if a notable part of the change is unlike the data, or if it takes an
            entry well outside the data's range.
        summary: What the change mostly consists of, in one or two sentences.
    """

    deviations: float
    distance: float
    plausible: bool
    summary: str


def assess_changes(data: PyTree, clean: PyTree, changed: PyTree) -> list[Plausibility] | None:
    """Compares each changed input with the data, or returns `None` if there is too little of it.

    Args:
        data: A batch of real inputs, with no NaN. It takes at least 8, which must differ.
        clean: The inputs that were attacked. They need not be among `data`.
        changed: The worst case of each of those.
    """
    if len(jax.tree.leaves(data)[0]) < FEWEST_SAMPLES:
        return None
    reference = _Reference(integers.as_floats(jax.tree.map(np.asarray, data)))
    if not len(reference.lengths):
        return None
    return [reference.assess(*pair) for pair in zip(as_rows(clean), as_rows(changed), strict=True)]


class _Finding(NamedTuple):
    """A pattern in one change: its share of that, and its size over its deviation in the data."""

    phrase: str
    share: float
    times: float  # Infinite if the pattern never varies.


class _Reference:
    """What the data does. Vectors are in units in which each channel has a total variance of 1."""

    def __init__(self, data: PyTree[np.ndarray]):
        tables = [leaf.reshape(len(leaf), -1) for leaf in jax.tree.leaves(data)]
        self.statistics = entry_statistics(tables)
        deviation = self.statistics.deviation
        self.channels = _split_tables(channels_of(trees.like_sample(data)), deviation)
        self.scale = _channel_scales(self.channels, deviation, self.statistics.mean)
        self.axes, self.lengths = principal_axes(
            tables, self.statistics, np.where(deviation > 0, self.scale, 0)
        )
        self.variation = self.axes * self.lengths[:, None].astype(self.axes.dtype)
        # Less variance than this, in any pattern, is none: it could be rounding.
        rounding = ABOVE_ROUNDING * np.linalg.norm(self.statistics.rounding / self.scale)
        self.floor = max(rounding, SHORTEST_AXIS * self.lengths.max(initial=0)) ** 2
        # The range of few samples is narrower than that of the next ones.
        self.slack = ABOVE_ROUNDING * self.statistics.rounding
        self.slack += deviation * FEWEST_SAMPLES / len(tables[0])
        self.unseen_variance = _unseen_variance(tables, self.lengths)

        # The most specific come first.
        fields = [channel for channel in self.channels if channel.entries.size > 1]
        is_only = len(self.channels) == 1
        constant = np.flatnonzero(deviation == 0)
        specific = [patterns.mean_shift(field, is_only) for field in fields]
        if constant.size:
            specific.append(patterns.in_entries("in a part of the input", constant))
        broad = [patterns.fine_scales(self.variation, field, is_only) for field in fields]
        if not is_only:
            broad += [patterns.in_entries(f"in {c.name}", c.entries) for c in self.channels]
        self.fields = fields
        self.specific = self._with_variances(specific)
        self.broad = self._with_variances(broad)
        self.broad.append((Pattern("a pattern", self._unseen_energy), self.unseen_variance))
        self.broad += self._with_variances([Pattern("a pattern", self._rare_energy)])

    def assess(self, clean: Columns, changed: Columns) -> Plausibility:
        """Compares one changed input with the data."""
        rows = np.stack([changed - clean, changed - self.statistics.mean]) / self.scale[None]
        deviations, from_mean = self._mahalanobis(rows)
        finding = self._main_finding(rows)
        excess = self._excess(clean, changed)
        if finding is not None:
            summary = _in_words(finding)
        elif not rows[0].any():
            summary = "The input is unchanged."
        elif math.isinf(deviations):
            summary = "This change is mostly like the differences between your inputs."
        else:
            size = counted(float(f"{deviations:.2g}"), "standard deviation")
            summary = f"This change is {size} of your inputs, in directions in which they vary."
        return Plausibility(
            deviations=float(deviations),
            distance=float(from_mean / math.sqrt(len(self.lengths))),
            plausible=finding is None and excess is None,
            summary=summary if excess is None else f"{summary} {excess}",
        )

    def _with_variances(self, found: Sequence[Pattern | None]) -> list[tuple[Pattern, float]]:
        """Each pattern, with its variance in the data."""
        return [(p, float(p.energy(self.variation).sum())) for p in found if p is not None]

    def _unseen_energy(self, rows: Rows) -> Energies:
        """Of the part outside the span of the data."""
        return squared_lengths(rows - (rows @ self.axes.T) @ self.axes)

    def _rare_energy(self, rows: Rows) -> Energies:
        """Of the part along the short axes, which together hold a hundredth of the variance."""
        variances = self.lengths**2
        is_rare = np.cumsum(variances[::-1])[::-1] < 0.01 * variances.sum()
        return squared_lengths((rows @ self.axes.T)[:, is_rare])

    def _times(self, energy: float, variance: float) -> float:
        """A pattern's size over its standard deviation in the data."""
        times = math.sqrt(energy / max(variance, self.floor))
        return math.inf if variance <= self.floor and times > _UNUSUAL else times

    def _mahalanobis(self, rows: Rows) -> Energies:
        seen = np.linalg.norm(rows @ self.axes.T / self.lengths[None], axis=1)
        unseen = [self._times(energy, self.unseen_variance) for energy in self._unseen_energy(rows)]
        return np.hypot(seen, unseen)

    def _main_finding(self, rows: Rows) -> _Finding | None:
        """The pattern to name, given the change and the worst case's offset from the mean."""
        is_only = len(self.channels) == 1
        spikes = self._with_variances([patterns.spikes(rows[0], f, is_only) for f in self.fields])
        whole = self._with_variances([Pattern("a pattern", squared_lengths)])
        total = squared_lengths(rows)[0]
        findings = []
        for pattern, variance in [*self.specific, *spikes, *self.broad, *whole]:
            in_change, in_offset = pattern.energy(rows)
            is_unusual = self._times(min(in_change, in_offset), variance) > _UNUSUAL
            times = self._times(in_change, variance)
            notable = _NOTABLE_IF_ABSENT if math.isinf(times) else _NOTABLE_IF_RARE
            if is_unusual and in_change >= notable * total:
                findings.append(_Finding(pattern.phrase, in_change / total, times))
        return max(findings, key=lambda finding: min(finding.share, _MOST), default=None)

    def _excess(self, clean: Columns, changed: Columns) -> str | None:
        """A sentence on the first channel that the change takes well outside the data's range."""
        statistics, slack = self.statistics, self.slack
        for channel in self.channels:
            entries = channel.entries.ravel()
            values, before = changed[entries], clean[entries]
            lower, upper = (statistics.lower - slack)[entries], (statistics.upper + slack)[entries]
            if statistics.lower[entries].min() >= 0 and values.min() < 0 <= before.min():
                return f"It makes {channel.name} negative, which it never is in your inputs."
            if values.min() < min(lower.min(), before.min()):
                extreme, side = values.min(), "below"
            elif values.max() > max(upper.max(), before.max()):
                extreme, side = values.max(), "above"
            else:
                continue
            return f"It takes {channel.name} to {amount(extreme)}, {side} the range of your inputs."
        return None


def _in_words(finding: _Finding) -> str:
    start = f"{min(finding.share, 1):.0%} of this change is {finding.phrase}"
    if math.isinf(finding.times):
        return f"{start}, which never varies in your inputs."
    times = amount(float(f"{finding.times:.2g}"))
    return f"{start}, at {times} times its standard deviation in your inputs."


def _split_tables(channels: list[Channel], deviation: Columns) -> list[Channel]:
    """Splits each vector whose neighbouring entries vary so unequally that their units differ."""
    split = []
    for channel in channels:
        own = np.ravel(deviation[channel.entries])
        jumps = np.abs(np.diff(np.log10(own[own > 0])))
        is_short = channel.entries.ndim == 1 and channel.entries.size <= MOST_COLUMNS
        is_table = is_short and jumps.size > 0 and jumps.mean() > 0.3
        split += channel.split(axis=0) if is_table else [channel]
    return split


def _channel_scales(channels: list[Channel], deviation: Columns, mean: Columns) -> Columns:
    """For each entry, the root of its channel's total variance, or its size if it is constant."""
    scale = np.empty_like(deviation)
    for channel in channels:
        entries = channel.entries.ravel()
        scale[entries] = np.linalg.norm(deviation[entries]) or np.linalg.norm(mean[entries]) or 1
    return scale


def _unseen_variance(tables: list[np.ndarray], lengths: Float[np.ndarray, " rank"]) -> float:
    """The squared distance of a new sample from the span of the others, as far as it is known.

    If nearly every sample adds a direction, the next will too, and the estimate is the harmonic
    mean of each sample's squared distance from the rest. Otherwise the data has shown them all.
    """
    rows = range(0, len(tables[0]), math.ceil(len(tables[0]) / MOST_SAMPLES))
    count = len({hash(b"".join(table[row].tobytes() for table in tables)) for row in rows})
    if len(lengths) == 0 or len(lengths) < 0.9 * (count - 1):
        return 0.0
    return count * (count - 1) / float(np.sum(lengths**-2))
