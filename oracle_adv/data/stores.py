"""A store of solves, seen as a file of pairs."""

import collections
import functools
from pathlib import Path

import numpy as np

from ..storage.encoding import Encoded, leaves_of
from ..storage.pairs import FORMAT_VERSION
from ..storage.solves import read_failures, read_pairs

_Shapes = tuple[tuple[tuple[str, ...], tuple[int, ...]], ...]


def arrays_of_store(path: Path) -> dict[str, np.ndarray]:
    """All the pairs of a store, under the names that they would have in our `.npz` files.

    Pairs of different shapes cannot share a batch. If there are such, each batch is a group of its
    own: `shape1`, `shape2` and so on.
    """
    groups = collections.defaultdict(list)
    for given, output in read_pairs(path):
        groups[_shapes(given.layout), _shapes(output.layout)].append((given, output))
    if not groups:
        raise ValueError(f"{path} holds no pairs{_failures(path)}.")

    arrays = {"format_version": np.array(FORMAT_VERSION)}
    for number, pairs in enumerate(groups.values(), start=1):
        prefix = f"shape{number}/" if len(groups) > 1 else ""
        arrays |= _stack(f"{prefix}inputs", [given for given, _ in pairs])
        arrays |= _stack(f"{prefix}outputs", [output for _, output in pairs])
    return arrays


@functools.lru_cache(maxsize=64)
def _shapes(layout: str) -> _Shapes:
    return tuple((leaf.path, leaf.shape) for leaf in leaves_of(layout))


def _stack(name: str, samples: list[Encoded]) -> dict[str, np.ndarray]:
    """One batch for each leaf. Samples that differ in their dtypes get the widest."""
    batches = {}
    for index, leaf in enumerate(leaves_of(samples[0].layout)):
        rows = [leaves_of(sample.layout)[index].read(sample.data) for sample in samples]
        batches["/".join((name, *leaf.path))] = np.stack(rows)
    return batches


def _failures(path: Path) -> str:
    causes = [cause for _, cause in read_failures(path)]
    return f", but {len(causes)} solves that failed. The last: {causes[-1]}" if causes else " yet"
