"""What a `DataBall` allows, in words."""

import jax
import numpy as np
from jaxtyping import ArrayLike

from .channels import Channel, channels_of
from .learned import Learned, Variation
from .wording import amount, counted, listed, name_of, sentence

_CONSERVED = 1e-4  # A mean that can move by less than this share of its entries' deviation.
_MOST_NAMES = 4


def describe_learned(
    learned: Learned, *, subject: str, radius: ArrayLike, bounded: bool, clauses: list[str]
) -> str:
    """The sentences of `DataBall.describe`. `clauses` are those on the user's bounds and mask."""
    sentences = []
    if learned.variation is not None:
        sentences += _continuous_sentences(learned, subject, radius, bounded, clauses)
    paths = [path for path, _ in jax.tree.leaves_with_path(learned.like)]
    for index, levels in learned.two_valued.items():
        start = (
            f"{name_of(paths[index]) if paths[index] else subject} may flip at most "
            f"{amount(np.floor(np.asarray(radius) * levels.count))} of its entries between "
            f"{amount(levels.low)} and {amount(levels.high)}"
        )
        where = ", at the edges of its patches" if levels.grid_axes else ""
        sentences.append(sentence(start + where, clauses if learned.variation is None else []))
    return " ".join(sentences)


def _continuous_sentences(
    learned: Learned, subject: str, radius: ArrayLike, bounded: bool, clauses: list[str]
) -> list[str]:
    variation, num_samples = learned.variation, int(learned.num_samples)
    assert variation is not None
    channels = _continuous_channels(learned)
    rank = len(variation.lengths)
    start = (
        f"{subject} may change by at most {counted(radius, 'standard deviation')} of the data, "
        f"along the {counted(rank, 'direction')} in which {num_samples} samples vary"
    )
    if bounded:
        clauses = [*_bound_clauses(variation, channels), *clauses]
    sentences = [sentence(start, clauses)]
    if conserved := _conserved(variation, channels):
        sentences.append(f"What never varies stays fixed, which includes {listed(conserved)}.")
    if stepped := [channel for channel in channels if variation.stepped[channel.entries].any()]:
        sentences.append(
            f"Counts and categories stay fixed, in {_names(stepped)}: a `Box` can search those."
        )
    num_free = np.count_nonzero(variation.scale)
    if rank == num_samples - 1 < num_free:
        sentences.append(
            f"So few samples can show only {rank} of the {num_free} possible directions, and no "
            "other is searched."
        )
    return sentences


def _continuous_channels(learned: Learned) -> list[Channel]:
    """The channels, with their entries counted among the continuous arrays alone."""
    leaves = jax.tree.leaves(learned.like)
    kept = [leaf if index in learned.continuous else None for index, leaf in enumerate(leaves)]
    return channels_of(learned.structure.unflatten(kept))


def _bound_clauses(variation: Variation, channels: list[Channel]) -> list[str]:
    clauses = ["each entry near its range in the data"]
    moving = [channel for channel in channels if variation.scale[channel.entries].any()]
    positive = [channel for channel in moving if np.all(variation.lower[channel.entries] >= 0)]
    if len(positive) == len(moving):
        clauses.append("none negative")
    elif positive:
        clauses.append(f"{_names(positive)} never negative")
    return clauses


def _conserved(variation: Variation, channels: list[Channel]) -> list[str]:
    """The simplest of the things that no allowed change affects."""
    moving = [channel for channel in channels if variation.scale[channel.entries].any()]
    constant = [channel for channel in channels if variation.constant[channel.entries].all()]
    means = [channel for channel in moving if _keeps_mean(variation, channel)]
    num_constant = sum(np.sum(variation.constant[channel.entries]) for channel in moving)
    phrases = []
    if means:
        phrases.append(f"the mean of {_names(means)}")
    if constant:
        phrases.append(f"all of {_names(constant)}")
    if num_constant:
        phrases.append(f"{num_constant} constant {'entry' if num_constant == 1 else 'entries'}")
    return phrases


def _keeps_mean(variation: Variation, channel: Channel) -> bool:
    if channel.entries.size == 1:
        return False
    weights = np.zeros_like(variation.scale)
    weights[channel.entries] = variation.scale[channel.entries]
    weights /= weights @ variation.reach
    reach_of_sum = variation.lengths * (variation.axes @ weights.astype(variation.axes.dtype))
    return bool(np.linalg.norm(reach_of_sum) < _CONSERVED)


def _names(channels: list[Channel]) -> str:
    names = [channel.name for channel in channels]
    if len(names) > _MOST_NAMES:
        names[_MOST_NAMES - 1 :] = [f"{len(names) - _MOST_NAMES + 1} others"]
    return listed(names)
