"""What a data file holds, in terms that are the same for every format."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..core.errors import Argument, ArgumentError

# One entry for each axis. At most one is a list, and that list is sorted.
Index = tuple[int | slice | list[int], ...]

_MAX_LISTED = 20


@dataclasses.dataclass(frozen=True)
class StoredArray:
    """An array in a file, with its axes in the order that its author saw.

    Attributes:
        shape: Known without reading the values.
        read: Reads the part that an index chooses. The result may be a read-only view.
        axes: What the file says that the axes are, in the letters of a `Part`, or `None`.
        attributes: The array's own metadata in an HDF5 file.
    """

    shape: tuple[int, ...]
    read: Callable[[Index], np.ndarray]
    axes: str | None = None
    attributes: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def read_all(self) -> np.ndarray:
        return self.read((slice(None),) * self.ndim)


@dataclasses.dataclass(frozen=True)
class Contents:
    """The arrays and the attributes of an open file.

    Attributes:
        path: The file.
        arrays: By name. The members of a group are named `group/member`.
        attributes: The metadata of an HDF5 file.
        state: The arrays that together make up a trajectory, if the file says which they are.
        times: The time of each of their frames, if the file says.
        parameters: What the file says about the problem that they solve.
        geographic: The dimensions such as `lat` and `lon`, in the order in which they are read.
    """

    path: Path
    arrays: dict[str, StoredArray]
    attributes: dict[str, Any] = dataclasses.field(default_factory=dict)
    state: str | tuple[str, ...] | None = None
    times: np.ndarray | None = None
    parameters: dict[str, float] = dataclasses.field(default_factory=dict)
    geographic: tuple[str, ...] = ()

    @property
    def names(self) -> set[str]:
        """The names of the arrays, and of the outermost groups."""
        return {*self.arrays, *(name.partition("/")[0] for name in self.arrays)}

    def children(self, group: str) -> list[str]:
        """The names of the arrays and groups directly inside a group, in the file's order."""
        prefix = f"{group}/"
        inside = [name.removeprefix(prefix) for name in self.arrays if name.startswith(prefix)]
        return list(dict.fromkeys(name.partition("/")[0] for name in inside))

    @property
    def is_ours(self) -> bool:
        """Whether this library wrote the file, so that nothing about it has to be guessed."""
        return "format_version" in self.arrays

    def number(self, name: str) -> float | None:
        """The single number of that name, stored as an array or as an attribute, or `None`."""
        stored = self.arrays.get(name)
        if stored is not None and stored.size == 1:
            value = stored.read_all()
        else:
            value = self.attributes.get(name)
        return None if value is None else float(np.ravel(value)[0])

    def numbers(self, **stored_as: str) -> dict[str, float]:
        """Those of the named numbers that the file has, each under its keyword."""
        found = {name: self.number(stored) for name, stored in stored_as.items()}
        return {name: value for name, value in found.items() if value is not None}

    def vector(self, name: str) -> np.ndarray | None:
        """The vector of that name, or `None`. MATLAB's rows and columns count as vectors."""
        stored = self.arrays.get(name)
        if stored is None or stored.size != max(stored.shape, default=0):
            return None
        return np.ravel(stored.read_all()).astype(float)

    def error(self, *problem: str | Argument) -> ArgumentError:
        """An error that states the problem, and then lists what the file holds."""
        entries = [f"{name!r} {stored.shape}" for name, stored in self.arrays.items()]
        listing = ", ".join(entries[:_MAX_LISTED]) or "no plain arrays of numbers"
        if len(entries) > _MAX_LISTED:
            listing += f" and {len(entries) - _MAX_LISTED} more"
        return ArgumentError(*problem, f" {self.path} holds {listing}.")
