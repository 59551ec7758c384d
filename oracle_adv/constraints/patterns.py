"""The kinds of change that a person would recognise, such as a spike or a shift of the mean.

Each is a subspace. So it holds a definite share of any change, and of the data's own variation.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.fft
from jaxtyping import Bool, Float, Int

from .channels import Channel

Rows = Float[np.ndarray, "rows size"]
Energies = Float[np.ndarray, " rows"]

_FINE_SHARE = 0.01  # The fine scales are the highest modes, which hold this share of the variation.
_SPIKE_SHARE = 0.02  # A spike covers at most this share of the entries.
_FEWEST_FOR_SPIKES = 16


class Pattern(NamedTuple):
    """A kind of change.

    Attributes:
        phrase: It continues the sentence "Most of this change is ...".
        energy: The squared length of each row's part in this subspace.
    """

    phrase: str
    energy: Callable[[Rows], Energies]


def squared_lengths(rows: Rows) -> Energies:
    """The sum of the squares of each row, in float64."""
    return np.sum(np.square(rows), axis=1, dtype=float)


def in_entries(phrase: str, entries: Int[np.ndarray, " *shape"]) -> Pattern:
    """Any change of these entries."""

    def energy(rows: Rows) -> Energies:
        return squared_lengths(rows[:, entries.ravel()])

    return Pattern(phrase, energy)


def mean_shift(channel: Channel, is_only: bool) -> Pattern:
    """The same change of all a channel's entries. The only channel of an input needs no name."""

    def energy(rows: Rows) -> Energies:
        entries = channel.entries.ravel()
        return entries.size * rows[:, entries].mean(axis=1, dtype=float) ** 2

    return Pattern("a shift of the mean" + ("" if is_only else f" of {channel.name}"), energy)


def spikes(change: Float[np.ndarray, " size"], channel: Channel, is_only: bool) -> Pattern | None:
    """The few entries of a channel that have changed most, or `None` if it is too small."""
    entries = channel.entries.ravel()
    if entries.size < _FEWEST_FOR_SPIKES:
        return None
    count = max(1, round(_SPIKE_SHARE * entries.size))
    largest = entries[np.argsort(-np.abs(change[entries]))[:count]]
    largest = largest[np.abs(change[largest]) >= np.abs(change[largest[0]]) / 3]
    where = "one entry" if largest.size == 1 else f"{largest.size} entries"
    return in_entries(f"a spike in {where}" + ("" if is_only else f" of {channel.name}"), largest)


def fine_scales(variation: Rows, channel: Channel, is_only: bool) -> Pattern | None:
    """The high modes that the data nearly lacks, or `None` if it has all, as on a mesh.

    `variation` has the data's principal axes as rows, each as long as its standard deviation.
    """
    # Fourier modes suit a periodic field, and cosines any other. The better kind leaves more modes
    # nearly empty.
    candidates = [
        (transform, _fine_modes(variation, channel, transform, periodic))
        for transform, periodic in ((_fourier, True), (_cosines, False))
    ]
    transform, is_fine = max(candidates, key=lambda candidate: candidate[1].sum())
    if is_fine.mean() < 10 * _FINE_SHARE:
        return None

    def energy(rows: Rows) -> Energies:
        return np.array([transform(row[channel.entries])[is_fine].sum() for row in rows])

    return Pattern("fine detail" + ("" if is_only else f" in {channel.name}"), energy)


def _fourier(field: Float[np.ndarray, " *grid"]) -> Float[np.ndarray, " *grid"]:
    return np.abs(np.asarray(scipy.fft.fftn(field, norm="ortho"))) ** 2


def _cosines(field: Float[np.ndarray, " *grid"]) -> Float[np.ndarray, " *grid"]:
    return np.asarray(scipy.fft.dctn(field, norm="ortho")) ** 2


def _fine_modes(
    variation: Rows, channel: Channel, power_of: Callable[[np.ndarray], np.ndarray], periodic: bool
) -> Bool[np.ndarray, " *grid"]:
    indices = [np.fft.fftfreq(n) if periodic else np.arange(n) / n for n in channel.entries.shape]
    frequency = functools.reduce(np.hypot, np.meshgrid(*indices, indexing="ij"), 0.0)
    power = np.zeros(channel.entries.shape)
    for row in variation:
        power += power_of(row[channel.entries])
    order = np.argsort(np.ravel(frequency))
    held = np.cumsum(power.ravel()[order])
    last_coarse = order[np.searchsorted(held, (1 - _FINE_SHARE) * held[-1])]
    return np.asarray(frequency > np.ravel(frequency)[last_coarse])
