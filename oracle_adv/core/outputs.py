"""Splitting a sample into the quantities that it holds: leaves, channels and entries of vectors.

Two quantities may have different units, so they must never be added up. The points of a field
are one quantity. Shapes mostly tell the two cases apart, and where they do not, the data does.
"""

import collections
import dataclasses
import itertools
import math
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Float, PyTree

Range = tuple[int, int]

_MAX_VECTOR = 15  # An array with no more entries than this holds one quantity in each.
_FEW_CHANNELS = 4  # An axis this short holds channels, if any other axis is longer.
_MAX_CHANNELS = 12  # So does one this short, if another is twice as long.
_MAX_QUANTITIES = 256  # A longer axis is never taken for a list of quantities.
_MIN_VALUES = 8  # The values that it takes to estimate a spread well enough to compare it.
_JUMP = 5.0  # Neighbours in a field rarely differ by this factor, or by this many spreads.


@dataclasses.dataclass(frozen=True)
class Part:
    """One quantity of a sample: a leaf, or a block of one.

    Attributes:
        leaf: The position of its leaf among the sample's leaves.
        leaf_name: That leaf's path, such as `"pressure"`.
        leaf_shape: That leaf's shape.
        ranges: The start and the end of the block along each of the leaf's axes.
    """

    leaf: int
    leaf_name: str
    leaf_shape: tuple[int, ...]
    ranges: tuple[Range, ...]

    @property
    def name(self) -> str:
        """The leaf's name, with an index unless it is the whole leaf, as in `"velocity[1]"`."""
        texts = list(map(_range_as_text, self.ranges, self.leaf_shape, strict=True))
        if self.size == math.prod(self.leaf_shape):
            return self.leaf_name
        while texts[-1] == ":":
            texts.pop()
        return f"{self.leaf_name}[{', '.join(texts)}]"

    @property
    def size(self) -> int:
        """The number of its entries."""
        return math.prod(stop - start for start, stop in self.ranges)

    def of(self, tree: PyTree) -> Any:
        """Its values in one sample or in a batch. An axis that it has one index of is dropped."""
        index = [start if stop == start + 1 else slice(start, stop) for start, stop in self.ranges]
        return jax.tree.leaves(tree)[self.leaf][(..., *index)]


def _range_as_text(limits: Range, length: int) -> str:
    start, stop = limits
    if stop == start + 1:
        return str(start)
    return ":" if stop - start == length else f"{start}:{stop}"


def split_into_parts(
    batch: PyTree[np.ndarray], *, grid_axes: int = 0, root: str = "output"
) -> tuple[Part, ...]:
    """The quantities that each sample of a batch holds.

    Args:
        batch: Finite samples, with the batch on the leading axis.
        grid_axes: How many of each leaf's last axes are known to be a grid. They are never split.
        root: The name of a sample that is one array, and the start of a name in a tuple.
    """
    parts = []
    for position, (path, leaf) in enumerate(jax.tree.leaves_with_path(batch)):
        leaf = np.asarray(leaf)
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        if not path or isinstance(path[0], jax.tree_util.SequenceKey):
            name = f"{root}.{name}".rstrip(".")
        shape = leaf.shape[1:]
        num_candidates = len(shape) - grid_axes if len(shape) >= grid_axes else len(shape)
        blocks = _split_leaf(leaf, num_candidates, has_grid=num_candidates < len(shape))
        parts += [Part(position, name, shape, block) for block in blocks if leaf.size]
    return tuple(parts)


def _split_leaf(leaf: np.ndarray, num_axes: int, *, has_grid: bool) -> list[tuple[Range, ...]]:
    """The blocks of one leaf, of whose axes only the first `num_axes` may be split."""
    shape = leaf.shape[1:]
    ranges: list[list[Range]] = [[(0, length)] for length in shape]
    for axis, length in enumerate(shape[:num_axes]):
        count = length if _holds_channels(shape, axis, has_grid) else _count_quantities(leaf, axis)
        edges = range(0, length + 1, max(length // max(count, 1), 1))
        ranges[axis] = list(itertools.pairwise(edges))
    return list(itertools.product(*ranges))


def _holds_channels(shape: tuple[int, ...], axis: int, has_grid: bool) -> bool:
    """Whether the shape alone says that each index along this axis is a quantity of its own."""
    length, longest = shape[axis], max(shape)
    if math.prod(shape) <= _MAX_VECTOR or (has_grid and length <= _MAX_QUANTITIES):
        return True
    if length <= _FEW_CHANNELS:
        return length < longest
    return length <= _MAX_CHANNELS and 2 * length <= longest


def _count_quantities(leaf: np.ndarray, axis: int) -> int:
    """Into how many equal blocks the data splits a long axis. For the points of a field it is 1.

    Along a field, the mean and the spread change gradually. Along a list of quantities they jump
    up and down, and where several fields were flattened into one vector they jump at the seams.
    """
    length = leaf.shape[1 + axis]
    if leaf.size < _MIN_VALUES * length:
        return 1
    other_axes = tuple(other for other in range(leaf.ndim) if other != 1 + axis)
    means = leaf.mean(other_axes, dtype=float)
    spreads = leaf.std(other_axes, dtype=float)
    spreads[spreads == 0] = np.nan  # A fixed boundary or an obstacle compares with nothing.
    spread_steps = np.diff(np.log(spreads)) / math.log(_JUMP)
    mean_steps = np.diff(means) / np.maximum(spreads[1:], spreads[:-1]) / _JUMP

    if length <= _MAX_QUANTITIES and (_zigzags(spread_steps) or _zigzags(mean_steps)):
        return length
    if leaf.ndim > 2:
        return 1
    seams = 1 + np.flatnonzero(_lone_jumps(spread_steps) | _lone_jumps(mean_steps))
    count = length // math.gcd(length, *seams.tolist())
    return count if count <= _MAX_CHANNELS and count < length else 1


def _zigzags(steps: Float[np.ndarray, " steps"]) -> bool:
    """Whether a sequence often jumps there and back, or has one tall peak. A jump is 1 or more.

    One deep trough proves nothing, since the node of a standing wave makes one too.
    """
    before, after = steps[:-1], steps[1:]
    turns = (np.abs(before) > 1) & (np.abs(after) > 1) & (before * after < 0)
    tall_peaks = (before > 2) & (after < -2)
    return bool(turns.mean() > 0.15 or tall_peaks.any())


def _lone_jumps(steps: Float[np.ndarray, " steps"]) -> Bool[np.ndarray, " steps"]:
    """The steps that are a clear jump between two ordinary steps."""
    sizes = np.pad(np.abs(steps), 1, constant_values=np.inf)
    return (sizes[1:-1] > 1.5) & (sizes[:-2] < 1) & (sizes[2:] < 1)


def positions_by_size(parts: tuple[Part, ...], like: PyTree) -> list[tuple[list[int], np.ndarray]]:
    """Groups the parts of one size, so that each group can be measured as the rows of a matrix.

    Returns:
        For each group, which parts it holds, and in each row the positions of one part's entries
        among all the entries of a sample like `like`.
    """
    leaves = jax.tree.leaves(like)
    starts = np.cumsum([0, *(math.prod(leaf.shape) for leaf in leaves)])
    positions = [
        np.arange(start, stop, dtype=np.int32).reshape(leaf.shape)
        for leaf, (start, stop) in zip(leaves, itertools.pairwise(starts), strict=True)
    ]
    groups = collections.defaultdict(list)
    for number, part in enumerate(parts):
        groups[part.size].append(number)
    return [
        (numbers, np.array([np.ravel(parts[number].of(positions)) for number in numbers]))
        for numbers in groups.values()
    ]
