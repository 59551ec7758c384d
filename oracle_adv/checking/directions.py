"""The random directions in which the checks move an input."""

import jax
import numpy as np
from jaxtyping import Float, PRNGKeyArray

from .rows import InputRows, leaf_indices
from .surroundings import Row, Segment, Surroundings

LONGEST_STEP = 0.4  # The largest multiple of a direction that a test moves by.
MAX_PARTS_PER_LEAF = 2

_MARGIN = 0.1  # The distance to keep from a bound, as a share of an entry's amplitude.


def generator(key: PRNGKeyArray) -> np.random.Generator:
    """NumPy's random numbers, which take no compilation."""
    return np.random.default_rng(np.asarray(jax.random.key_data(key)))


def margins_for(surroundings: Surroundings) -> Row:
    """How far from its bounds each entry must lie for its directions to have room."""
    return _MARGIN * np.max([0 * surroundings.entries, *_parts(surroundings).values()], axis=0)


def draw_directions(
    surroundings: Surroundings, centre: Row, rng: np.random.Generator
) -> dict[str, InputRows]:
    """Two directions for each part of the input, so that a small leaf is not lost in a large.

    From the centre, the longest step along one of them stays within the bounds, both ways.
    """
    room = np.minimum(centre - surroundings.lower, surroundings.upper - centre) / LONGEST_STEP

    def draw(amplitudes: Row) -> Row:
        direction = np.clip(amplitudes * _draw_patterns(surroundings, amplitudes, rng), -room, room)
        direction = surroundings.movable_part(direction)
        # A projection onto a subspace may have used up the room again.
        return direction / np.max(np.abs(direction[room > 0]) / room[room > 0], initial=1)

    parts = _parts(surroundings)
    return {name: np.stack([draw(part), draw(part)]) for name, part in parts.items()}


def draw_segments(surroundings: Surroundings, rng: np.random.Generator) -> dict[str, Segment]:
    """One line across the allowed set for each leaf of the input that may change, by its name."""
    segments = {}
    for name, indices in _leaves(surroundings).items():
        in_leaf = np.zeros_like(surroundings.entries)
        in_leaf[indices] = 1
        segments[name] = surroundings.across(_draw_patterns(surroundings, in_leaf, rng))
    return segments


def draw_segment(surroundings: Surroundings, rng: np.random.Generator) -> Segment:
    """A line across the allowed set that moves all the leaves at once."""
    return surroundings.across(_draw_patterns(surroundings, surroundings.movable, rng))


def _leaves(surroundings: Surroundings) -> dict[str, np.ndarray]:
    """The indices of each leaf's movable entries, if it has any, by a name for messages."""
    paths = [path for path, _ in jax.tree.leaves_with_path(surroundings.x)]
    leaves = {}
    for path, indices in zip(paths, leaf_indices(surroundings.x), strict=True):
        indices = indices.ravel()
        if surroundings.movable[indices].any():
            leaves[f"x{jax.tree_util.keystr(path)}"] = indices[surroundings.movable[indices]]
    return leaves


def _parts(surroundings: Surroundings) -> dict[str, Row]:
    """The parts of the input that are tested, each with the amplitude by which its entries move."""
    parts = {}
    for leaf_name, indices in _leaves(surroundings).items():
        widths = surroundings.upper[indices] - surroundings.lower[indices]
        for name, amplitudes in _parts_of_leaf(surroundings.entries[indices], leaf_name).items():
            parts[name] = np.zeros_like(surroundings.entries)
            parts[name][indices] = np.minimum(amplitudes, widths)
    return parts


def _parts_of_leaf(entries: Row, name: str) -> dict[str, Row]:
    """Entries move in proportion to their size, which keeps their signs and suits mixed units.

    That leaves those near zero untested, so if there are many they make a part of their own.
    """
    sizes = np.abs(entries)
    if not sizes.any():
        return {name: np.ones_like(sizes)}
    parts = {name: sizes}
    is_field = sizes.size > 16  # Among a few parameters, a small one may just have other units.
    small = sizes < 0.01 * sizes.max() if is_field else sizes == 0
    if small.mean() > 0.05:
        parts[f"the small entries of {name}"] = np.where(small, 0.1 * sizes.max(), 0)
    return parts


def _draw_patterns(surroundings: Surroundings, wanted: np.ndarray, rng: np.random.Generator) -> Row:
    """A pattern on each leaf that has a wanted entry, and zeros on the others."""
    patterns = np.zeros_like(surroundings.entries)
    for indices in leaf_indices(surroundings.x):
        if np.any(wanted[indices]):
            patterns[indices] = _draw_pattern(indices.shape, rng)
    return patterns


def _draw_pattern(shape: tuple[int, ...], rng: np.random.Generator) -> Float[np.ndarray, "..."]:
    """Noise with an offset. Solvers damp noise, so it also has a long wave along each axis."""
    pattern = rng.uniform(-1, 1, shape) + rng.choice([-0.5, 0.5])
    for axis, points in enumerate(shape):
        wave = np.sin(2 * np.pi * (np.arange(points) / points + rng.uniform()))
        other_axes = tuple(other for other in range(len(shape)) if other != axis)
        pattern = pattern + np.expand_dims(wave, other_axes)
    return pattern / (1 + len(shape))
