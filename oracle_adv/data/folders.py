"""A folder or a pattern of files, read as one data set."""

import glob
import math
import re
import warnings
from pathlib import Path

import jax
import numpy as np

from ..core.errors import Argument
from ..storage.solves import is_store
from .arrays import ArrayReader, Batches, count_samples
from .contents import Contents
from .formats import READERS, open_file
from .labelled import is_zarr
from .layouts import Layout
from .selection import Samples, choose_rows
from .sheets import TABLE_SUFFIXES

_SUFFIXES = (*READERS, *TABLE_SUFFIXES)


def find_files(path: Path) -> list[Path]:
    """The files that a path stands for, in natural order: `run2` comes before `run10`."""
    if is_store(path) or is_zarr(path):
        return [path]
    if path.is_file():
        if path.suffix.lower() not in _SUFFIXES:
            raise ValueError(f"{path} must end in one of {', '.join(_SUFFIXES)}.")
        return [path]
    if path.is_dir():
        # A folder's .txt files are notes far more often than tables.
        found = [file for file in path.iterdir() if file.suffix.lower() != ".txt"]
    else:
        found = [Path(name) for name in glob.glob(str(path), recursive=True)]
    files = [file for file in found if _is_data(file)]
    if not files:
        if path.is_dir():
            raise IsADirectoryError(f"{path} is a folder, but holds no data files and no solves.")
        raise FileNotFoundError(f"There is no file {path}.")
    suffixes = sorted({file.suffix.lower() for file in files})
    if len(suffixes) > 1:
        raise ValueError(
            f"{path} has files of several kinds: {', '.join(suffixes)}. Choose one kind with a "
            f"pattern, such as '{files[0].with_name('*' + files[0].suffix)}'."
        )
    return sorted(files, key=_natural_order)


def _is_data(path: Path) -> bool:
    is_hidden = path.name.startswith((".", "~$"))  # Excel keeps a ~$ file beside an open one.
    return not is_hidden and (
        is_zarr(path) or (path.is_file() and path.suffix.lower() in _SUFFIXES)
    )


def _natural_order(path: Path) -> list[int | str]:
    return [int(piece) if piece.isdecimal() else piece for piece in re.split(r"(\d+)", str(path))]


def read_files(paths: list[Path], reader: ArrayReader, samples: Samples) -> Batches:
    """Reads the chosen samples, which are counted through all files. One is open at a time."""
    if len(paths) == 1:
        with open_file(paths[0]) as file:
            layout = reader.layout(file)
            rows = choose_rows(samples, count_samples(file, layout), file.error)
            return reader.read(file, layout, rows)

    counts, geographic = [], {}
    for path in paths:
        with open_file(path) as file:
            layout = reader.layout(file)
            if reader.axes is None:
                _refuse_lone_sample(file, layout)
            counts.append(count_samples(file, layout))
            geographic[path] = file.geographic
    _check_orientation(geographic)
    rows, order = np.unique(choose_rows(samples, sum(counts)), return_inverse=True)

    pieces, pairs_per_row = {}, []
    for path, start, count in zip(paths, np.cumsum([0, *counts[:-1]]), counts, strict=True):
        own_rows = rows[(start <= rows) & (rows < start + count)] - start
        if own_rows.size:
            with open_file(path) as file:
                pieces[path] = reader.read(file, reader.layout(file), own_rows)
            num_pairs = len(jax.tree.leaves(pieces[path].inputs)[0])
            pairs_per_row += [num_pairs // own_rows.size] * own_rows.size
    _check_shapes(pieces)
    # With `every`, a row of a file gives several pairs, which stay together.
    pairs_of_rows = np.split(np.arange(sum(pairs_per_row)), np.cumsum(pairs_per_row)[:-1])
    order = np.concatenate([pairs_of_rows[row] for row in order.tolist()])

    def join(*arrays: np.ndarray) -> np.ndarray:
        joined = np.concatenate(arrays)
        return joined if np.array_equal(order, np.arange(len(joined))) else joined[order]

    inputs, outputs = jax.tree.map(join, *((part.inputs, part.outputs) for part in pieces.values()))
    return Batches(inputs, outputs, _shared_attributes(list(pieces.values())))


def _refuse_lone_sample(file: Contents, layout: Layout) -> None:
    """Raises if the file may well hold a single field, whose rows would pass for samples."""
    for part in jax.tree.leaves(layout.inputs):
        stored = file.arrays[part.name]
        is_line_or_square = len(set(stored.shape)) == 1 and stored.size > 1
        if file.is_ours or stored.axes is not None or not is_line_or_square:
            return
    if layout.inputs is not None:
        raise file.error(
            "Each file may hold one sample or several. Say which with ",
            Argument("axes"),
            ", which has an s only if there is an axis of samples: 'xy' or 'sx', say.",
        )


def _check_orientation(geographic: dict[Path, tuple[str, ...]]) -> None:
    """Raises if the fields of one file would be the transposes of another's."""
    (first, expected), *others = geographic.items()
    for path, order in others:
        if order != expected and set(order) == set(expected):
            raise ValueError(
                f"The dimensions are in the order {expected} in {first}, but {order} in {path}. "
                "Transpose one of the files."
            )


def _check_shapes(pieces: dict[Path, Batches]) -> None:
    shapes = {
        path: jax.tree.map(lambda array: array.shape[1:], (piece.inputs, piece.outputs))
        for path, piece in pieces.items()
    }
    first, *others = shapes
    for path in others:
        if shapes[path] != shapes[first]:
            raise ValueError(
                f"The files do not fit together. An input and its output have the shapes "
                f"{shapes[first]} in {first}, but {shapes[path]} in {path}."
            )


def _shared_attributes(pieces: list[Batches]) -> dict[str, float]:
    """The attributes on which all the files agree."""
    shared = {}
    for name in dict.fromkeys(name for piece in pieces for name in piece.attributes):
        values = [piece.attributes.get(name, math.nan) for piece in pieces]
        if np.allclose(values, values[0], rtol=1e-4, atol=0):
            shared[name] = values[0]
        else:
            warnings.warn(
                f"The files differ in {name!r}, so their samples solve different problems.",
                stacklevel=4,
            )
    return shared
