"""`load_dataset`: from a file in someone else's layout to batches of inputs and outputs."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np
from jaxtyping import PyTree

from ..core import integers
from ..core.arguments import check_count
from ..core.errors import Argument, ArgumentError
from .contents import Contents
from .formats import open_file
from .layouts import Layout, Part, find_layout, samples_first
from .names import Names, choose_names
from .selection import MAX_CHANNELS, Frames, Samples, Selection, read_frames


@dataclasses.dataclass(frozen=True)
class Dataset:
    """NumPy batches, with samples first, then any frames or channels, then x, y and z.

    Attributes:
        inputs: The inputs, in float64 if the file's are, and otherwise in float32.
        outputs: Their stored targets, or `None` if the file has none.
        attributes: What the file says about its problem, such as `viscosity`, `length`, `source`,
            and `time`, which runs from the first input frame to the last target frame.
    """

    inputs: PyTree[np.ndarray]
    outputs: PyTree[np.ndarray] | None
    attributes: dict[str, float]


def load_dataset(
    path: str | os.PathLike,
    *,
    inputs: str | None = None,
    outputs: str | None = None,
    samples: int | slice | Sequence[int] | None = None,
    stride: int = 1,
    frames: tuple[Frames, Frames] | None = None,
    axes: str | None = None,
    values: tuple[float, float] | None = None,
    drop_endpoint: bool | None = None,
) -> Dataset:
    """Reads inputs and outputs from a `.npz`, `.npy`, `.mat`, `.pt` or HDF5 file.

    It runs no code from the file. Known layouts need no keywords. Where a file is ambiguous, the
    error lists its arrays and says which keyword to pass.

    Args:
        path: The file. Of HDF5, MATLAB v7.3 and `.npy`, only the chosen part is read. It may also
            be the folder that is an `ExternalOracle`'s `store`, which gives every pair in it.
        inputs: The name of the input array, or of a trajectory, or of a group of arrays. By
            default it is found from customary names, such as `x` and `y`.
        outputs: The name of the output array, or of the trajectory that follows the inputs. By
            default it is found in the same way, unless `inputs` is given.
        samples: How many to read from the start, or a slice, or a list of indices. The default
            is all of them.
        stride: Keeps every so many points along each space axis. The default keeps all.
        frames: Which frames of a trajectory are the input, and which the target. Each is a
            number or several. Frame 0 is the initial state, and the default is `(0, -1)`.
        axes: A letter for each axis of the array that has the most: s for samples, t for
            time, c for channels, and x, y and z. For instance `"stxy"`. By default they are
            worked out from the names and the shapes.
        values: What false and true stand for in boolean inputs, such as `(3, 12)`. Such inputs
            need it.
        drop_endpoint: Whether each space axis ends with a copy of its first point, to be dropped.
            Data that looks so needs it.
    """
    check_count("stride", stride)
    with open_file(Path(path)) as file:
        names = choose_names(file, inputs, outputs)
        if any(name is not None and name not in file.arrays for name in names):
            other_keywords = (frames, axes, values)
            if stride != 1 or drop_endpoint or any(value is not None for value in other_keywords):
                raise ArgumentError(
                    "Of a group of arrays, only ", Argument("samples"), " can be chosen."
                )
            return _read_groups(file, names, samples)

        layout = find_layout(file, names, axes, wants_frames=frames is not None)
        if len({part.length(file, "s") for part in layout.parts}) > 1:
            raise file.error(
                f"{names.inputs!r} and {names.outputs!r} differ in their number of samples."
            )
        if drop_endpoint is None:
            _refuse_repeated_endpoint(file, layout)
        selection = Selection(
            file,
            samples=samples,
            stride=stride,
            drop_endpoint=bool(drop_endpoint),
            periodic=layout.periodic,
        )
        stored = _read_arrays(selection, layout, frames)
    return Dataset(
        inputs=_as_inputs(stored.inputs, values),
        outputs=None if stored.outputs is None else _as_floats(stored.outputs),
        attributes=stored.attributes,
    )


def _read_arrays(
    selection: Selection, layout: Layout, frames: tuple[Frames, Frames] | None
) -> Dataset:
    """Reads the inputs and the outputs, still in the file's dtypes."""
    if layout.outputs is not None and "t" in layout.outputs.axes:
        frames = (0, -1) if frames is None else frames
        pair = read_frames(selection, layout, layout.outputs, frames)
        time = {} if pair.time is None else {"time": pair.time}
        return Dataset(pair.inputs, pair.outputs, layout.attributes | time)
    if frames is not None:
        raise selection.file.error(
            Argument("frames"),
            " needs a time axis, and none is known. Name it with ",
            Argument("axes"),
            ".",
        )
    assert layout.inputs is not None  # Only a trajectory comes without inputs.
    return Dataset(
        inputs=selection.read(layout.inputs),
        outputs=None if layout.outputs is None else selection.read(layout.outputs),
        attributes=layout.attributes,
    )


def _read_groups(file: Contents, names: Names, samples: Samples) -> Dataset:
    """Reads inputs and outputs of which at least one is a group of arrays."""
    prefixes = tuple(f"{name}/" for name in names if name is not None)
    members = [stored for name, stored in file.arrays.items() if f"{name}/".startswith(prefixes)]
    if len({stored.shape[:1] for stored in members}) > 1:
        raise file.error("The arrays differ in their number of samples.")
    selection = Selection(file, samples)

    def read(name: str) -> PyTree[np.ndarray]:
        if name in file.arrays:
            return selection.read(samples_first(file, name))
        children = {child: read(f"{name}/{child}") for child in _children(file, name)}
        # A tuple is stored as a group whose members are numbered.
        positions = [str(position) for position in range(len(children))]
        if set(children) == set(positions):
            return tuple(children[position] for position in positions)
        return children

    return Dataset(
        inputs=_as_group_inputs(read(names.inputs)),
        outputs=None if names.outputs is None else jax.tree.map(_as_floats, read(names.outputs)),
        attributes={},
    )


def _as_group_inputs(inputs: PyTree[np.ndarray]) -> PyTree[np.ndarray]:
    """Beside floating-point arrays, integers and booleans are indices or switches, and stay so."""
    has_floats = bool(integers.other_leaves(inputs))

    def convert(array: np.ndarray) -> np.ndarray:
        if has_floats and integers.is_integer(array):
            return np.array(array)
        return _as_inputs(array, values=None)

    return jax.tree.map(convert, inputs)


def _children(file: Contents, group: str) -> list[str]:
    """The names of the arrays and groups directly inside a group, in the file's order."""
    prefix = f"{group}/"
    inside = [name.removeprefix(prefix) for name in file.arrays if name.startswith(prefix)]
    return list(dict.fromkeys(name.partition("/")[0] for name in inside))


def _refuse_repeated_endpoint(file: Contents, layout: Layout) -> None:
    """Raises if the grid looks periodic with both ends stored, which the caller must decide."""
    if layout.periodic is not None or file.is_ours:
        return
    if all(_repeats_endpoint(file, part) for part in layout.parts):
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
    _require_real(array)
    if len(values) != 2 or not ((array == 0) | (array == 1)).all():
        raise ArgumentError(
            Argument("values"), " is a pair, for inputs that hold only false and true."
        )
    low, high = np.array(values, np.float32)
    return _as_floats(np.where(array, high, low))


def _as_floats(array: np.ndarray) -> np.ndarray:
    """Converts to a writable float32 or float64 array in C order, with a copy only if needed."""
    _require_real(array)
    is_double = array.dtype.kind == "f" and array.dtype.itemsize >= 8
    dtype = np.float64 if is_double else np.float32
    # A view of a few samples would keep all the others in memory.
    is_partial_view = isinstance(array.base, np.ndarray) and array.base.nbytes > array.nbytes
    must_copy = is_partial_view or not array.flags.writeable
    return np.array(array, dtype, order="C", copy=True if must_copy else None)


def _require_real(array: np.ndarray) -> None:
    if array.dtype.kind not in "biuf":
        raise ValueError(f"The data has dtype {array.dtype}, but must hold real numbers.")
