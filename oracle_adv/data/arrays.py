"""Reading the inputs and the outputs of one file of arrays."""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Int, PyTree

from ..core import integers
from ..core.errors import Argument, ArgumentError
from .contents import Contents
from .groups import Axes, find_group_layout
from .layouts import Layout, Part, find_layout
from .names import Choice, choose_names
from .selection import MAX_CHANNELS, Frames, Selection, read_frames, read_pairs_along


class Batches(NamedTuple):
    """What was read from a file. The fields are those of a `Dataset`."""

    inputs: PyTree[np.ndarray]
    outputs: PyTree[np.ndarray] | None
    attributes: dict[str, float]


@dataclasses.dataclass(frozen=True)
class ArrayReader:
    """The caller's choices, which hold for every file. See `load_dataset` for their meaning."""

    inputs: Choice | None
    outputs: Choice | None
    stride: int
    frames: tuple[Frames, Frames] | None
    every: int | None
    axes: Axes | None
    values: tuple[float, float] | None
    drop_endpoint: bool | None

    def layout(self, file: Contents) -> Layout:
        """Which arrays to read, and what their axes mean."""
        names = choose_names(file, self.inputs, self.outputs)
        inputs, outputs = names
        wants_frames = self.frames is not None or self.every is not None

        def is_plain(name: Choice) -> bool:
            return name in file.arrays and file.arrays[name].axes is None

        if (
            isinstance(inputs, str)
            and isinstance(outputs, str | None)
            and isinstance(self.axes, str | None)
            and all(is_plain(name) for name in names if name is not None)
        ):
            return find_layout(file, inputs, outputs, self.axes, wants_frames)
        return find_group_layout(file, names, self.axes, wants_frames)

    def read(self, file: Contents, layout: Layout, rows: Int[np.ndarray, " rows"]) -> Batches:
        """Reads these samples, as floats."""
        if self.drop_endpoint is None:
            _refuse_repeated_endpoint(file, layout)
        selection = Selection(
            file,
            rows=rows,
            stride=self.stride,
            drop_endpoint=bool(self.drop_endpoint),
            periodic=layout.periodic,
        )
        stored = _read_stored(selection, layout, self.frames, self.every)
        if isinstance(stored.inputs, np.ndarray):
            inputs = _as_inputs(stored.inputs, self.values)
        else:
            inputs = _as_group_inputs(stored.inputs, self.values)
        if not any(leaf.size for leaf in jax.tree.leaves(inputs)):
            raise file.error("The samples are empty.")
        return Batches(inputs, jax.tree.map(_as_floats, stored.outputs), stored.attributes)


def count_samples(file: Contents, layout: Layout) -> int:
    """The number of samples in a file. It is 1 if no array has an axis for them."""
    counts = {part.name: part.length(file, "s") for part in layout.parts if "s" in part.axes}
    if len(set(counts.values())) > 1:
        raise file.error(f"{' and '.join(map(repr, counts))} differ in their number of samples.")
    return max(counts.values(), default=1)


def _read_stored(
    selection: Selection, layout: Layout, frames: tuple[Frames, Frames] | None, every: int | None
) -> Batches:
    """Reads the inputs and the outputs, still in the file's dtypes."""
    if any("t" in part.axes for part in layout.parts):
        if every is None:
            pair = read_frames(selection, layout, (0, -1) if frames is None else frames)
        else:
            pair = read_pairs_along(selection, layout, (0, 1) if frames is None else frames, every)
        time = {} if pair.time is None else {"time": pair.time}
        return Batches(pair.inputs, pair.outputs, layout.attributes | time)
    if frames is not None or every is not None:
        raise selection.file.error(
            Argument("frames" if every is None else "every"),
            " needs a time axis, and none is known. Name it with ",
            Argument("axes"),
            ".",
        )
    inputs, outputs = jax.tree.map(selection.read, (layout.inputs, layout.outputs))
    return Batches(inputs, outputs, layout.attributes)


def _as_group_inputs(
    inputs: PyTree[np.ndarray], values: tuple[float, float] | None
) -> PyTree[np.ndarray]:
    """Beside floating-point arrays, integers and booleans are indices or switches, and stay so."""
    has_floats = bool(integers.other_leaves(inputs))
    if values is not None and not any(leaf.dtype == bool for leaf in jax.tree.leaves(inputs)):
        raise ArgumentError(Argument("values"), " is for boolean inputs, and there are none.")

    def convert(array: np.ndarray) -> np.ndarray:
        if array.dtype == bool and values is not None:
            return _as_inputs(array, values)
        if has_floats and integers.is_integer(array):
            return np.array(array)
        return _as_inputs(array, values=None)

    return jax.tree.map(convert, inputs)


def _refuse_repeated_endpoint(file: Contents, layout: Layout) -> None:
    """Raises if the grid looks periodic with both ends stored, which the caller must decide."""
    if layout.periodic is not None or file.is_ours:
        return
    parts = layout.parts
    if layout.is_group:
        parts = [part for part in parts if "x" in part.axes]
    if parts and all(_repeats_endpoint(file, part) for part in parts):
        raise ArgumentError(
            f"The grid of {file.path} ends on a copy of its first point. If it is periodic, pass ",
            Argument("drop_endpoint", True),
            ", since oracles leave that point out. To keep it, pass ",
            Argument("drop_endpoint", False),
            ".",
        )


def _repeats_endpoint(file: Contents, part: Part) -> bool:
    """Whether the ends of each long space axis agree far better than neighbouring points do."""
    last_frame = max(0, part.length(file, "t") - 1)
    limits = {"s": slice(4), "t": slice(last_frame, None)}
    index = tuple(limits.get(letter, slice(None)) for letter in part.axes)
    examples = file.arrays[part.name].read(index)
    space_axes = [
        axis
        for axis, letter in enumerate(part.axes)
        if letter in "xyz?" and examples.shape[axis] > MAX_CHANNELS
    ]
    if examples.dtype.kind != "f" or not space_axes:
        return False

    def gap_from_first(point: int, axis: int) -> float:
        return np.abs(examples.take(0, axis) - examples.take(point, axis)).max(initial=0)

    return all(gap_from_first(-1, axis) < 1e-4 * gap_from_first(1, axis) for axis in space_axes)


def _as_inputs(array: np.ndarray, values: tuple[float, float] | None) -> np.ndarray:
    """Converts inputs to floats, with `values` in place of false and true."""
    if values is None:
        if array.dtype == bool:
            raise ArgumentError(
                "The inputs are boolean, and the file does not say what they stand for. Give the "
                "numbers for false and true, as in ",
                Argument("values", (3, 12)),
                ".",
            )
        return _as_floats(array)
    if len(values) != 2 or not ((array == 0) | (array == 1)).all():
        raise ArgumentError(
            Argument("values"), " is a pair, for inputs that hold only false and true."
        )
    low, high = np.array(values, np.float32)
    return _as_floats(np.where(array, high, low))


def _as_floats(array: np.ndarray) -> np.ndarray:
    """Converts to a writable float32 or float64 array in C order, with a copy only if needed."""
    is_double = array.dtype.kind == "f" and array.dtype.itemsize >= 8
    dtype = np.float64 if is_double else np.float32
    # A view of a few samples would keep all the others in memory.
    is_partial_view = isinstance(array.base, np.ndarray) and array.base.nbytes > array.nbytes
    must_copy = is_partial_view or not array.flags.writeable
    return np.array(array, dtype, order="C", copy=True if must_copy else None)
