"""`load_dataset`: from files in someone else's layout to batches of inputs and outputs."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import PyTree

from ..core.arguments import check_count
from ..core.errors import Argument, ArgumentError
from .arrays import ArrayReader
from .folders import find_files, read_files
from .names import as_choice
from .selection import Frames
from .sheets import TABLE_SUFFIXES
from .tables import TableReader


@dataclasses.dataclass(frozen=True)
class Dataset:
    """NumPy batches, with samples first, then any frames or channels, then x, y and z.

    Attributes:
        inputs: The inputs, in float64 if the file's are or if it is a table, and otherwise in
            float32. Several arrays or columns make a dictionary.
        outputs: Their stored targets, or `None` if the file has none.
        attributes: What the file says about its problem, such as `viscosity`, `length`, `source`,
            and `time`, which runs from the first input frame to the last target frame.
        categories: The texts of each column of a table that holds text. The batches have each
            text's position in this list: 0, 1, 2 and so on. By default there are none.
    """

    inputs: PyTree[np.ndarray]
    outputs: PyTree[np.ndarray] | None
    attributes: dict[str, float]
    categories: dict[str, tuple[str, ...]] = dataclasses.field(default_factory=dict)


def load_dataset(
    path: str | os.PathLike,
    *,
    inputs: str | Sequence[str] | None = None,
    outputs: str | Sequence[str] | None = None,
    samples: int | slice | Sequence[int] | None = None,
    stride: int = 1,
    frames: tuple[Frames, Frames] | None = None,
    every: int | None = None,
    axes: str | Mapping[str, str] | None = None,
    values: tuple[float, float] | None = None,
    drop_endpoint: bool | None = None,
    categories: Mapping[str, Sequence[str]] | None = None,
    decimal: str | None = None,
    sheet: str | None = None,
    encoding: str | None = None,
) -> Dataset:
    """Reads inputs and outputs from NumPy, MATLAB, PyTorch, HDF5, NetCDF, Zarr, CSV or Excel files.

    It runs no code from a file. Known layouts, such as those of PDEBench and The Well, need no
    keywords. Where a file is ambiguous, the error names the cause and the keyword to pass.

    Example:
        ```python
        np.save("runs.npy", np.zeros((10, 5, 64)))  # Ten trajectories of five frames.
        ends = oa.load_dataset("runs.npy", axes="stx", frames=(0, -1))
        steps = oa.load_dataset("runs.npy", axes="stx", every=1)
        print(ends.inputs.shape, steps.inputs.shape)  # -> (10, 64) (40, 64)
        ```

    Args:
        path: A file, or a folder or a pattern of files that together are one data set. Of HDF5,
            NetCDF, Zarr, MATLAB v7.3 and `.npy`, only the chosen part is read. It may also be the
            folder that is an `ExternalOracle`'s `store`, which gives every pair in it.
        inputs: The name of the input array, or of a trajectory, a group of arrays or a column. A
            list of names gives a dictionary. By default they are found from customary names, such
            as `x` and `y`, and in a table they are all columns but the outputs.
        outputs: The name or the names of the outputs, or of the trajectory that follows the
            inputs. By default they are found from customary names, unless `inputs` is given.
        samples: How many to read from the start, or a slice, or a list of indices. The default
            is all of them.
        stride: Keeps every so many points along each space axis. The default keeps all.
        frames: Which frames of a trajectory are the input, and which the target. Each is a
            number or several. Frame 0 is the initial state, and the default is `(0, -1)`.
        every: Takes a pair at every so many frames of each trajectory, by moving `frames` along
            it. Their default is then `(0, 1)`, so `every=1` gives all pairs of successive states,
            one trajectory after another. `samples` still counts trajectories. By default each
            gives one pair.
        axes: A letter for each axis of the array that has the most: s for samples, t for
            time, c for channels, and x, y and z. For instance `"stxy"`. A dictionary gives the
            letters of each array by its name. By default they are worked out from the file.
        values: What false and true stand for in boolean inputs, such as `(3, 12)`. Such inputs
            need it, and by default they are an error.
        drop_endpoint: Whether each space axis ends with a copy of its first point, to be dropped.
            By default, data that looks so is an error.
        categories: For columns of text, the texts that 0, 1, 2 and so on stand for. By default
            they are the table's own, sorted. Pass those of the training set to read a test set.
        decimal: A table's decimal mark, `"."` or `","`. By default its numbers tell.
        sheet: The name of a workbook's sheet. By default it is the one that has the columns.
        encoding: That of a CSV file, such as `"cp1252"`. By default it is detected.

    Returns:
        A [`Dataset`][oracle_adv.Dataset] of NumPy batches.
    """
    check_count("stride", stride)
    if every is not None:
        check_count("every", every)
    input_names, output_names = as_choice("inputs", inputs), as_choice("outputs", outputs)
    paths = find_files(Path(path))
    if paths[0].suffix.lower() in TABLE_SUFFIXES and paths[0].is_file():
        _refuse_keywords(
            f"is for arrays, but {paths[0]} is a table",
            stride=None if stride == 1 else stride,
            frames=frames,
            every=every,
            axes=axes,
            values=values,
            drop_endpoint=drop_endpoint,
        )
        table_reader = TableReader(
            inputs=input_names,
            outputs=output_names,
            categories=categories or {},
            decimal=decimal,
            sheet=sheet,
            encoding=encoding,
        )
        table = table_reader.read(paths, samples)
        return Dataset(table.inputs, table.outputs, attributes={}, categories=table.categories)

    _refuse_keywords(
        f"is for tables, but {paths[0]} is none", decimal=decimal, sheet=sheet, encoding=encoding
    )
    reader = ArrayReader(
        inputs=input_names,
        outputs=output_names,
        stride=stride,
        frames=frames,
        every=every,
        axes=axes,
        values=values,
        drop_endpoint=drop_endpoint,
    )
    batches = read_files(paths, reader, samples)
    # Arrays hold codes already, and `categories` only says what those stand for.
    texts = {name: tuple(own) for name, own in (categories or {}).items()}
    return Dataset(batches.inputs, batches.outputs, batches.attributes, categories=texts)


def _refuse_keywords(reason: str, **keywords: Any) -> None:
    for name, value in keywords.items():
        if value is not None:
            raise ArgumentError(Argument(name), f" {reason}.")
