"""`load_dataset`: from a file in someone else's layout to batches of inputs and outputs."""

import dataclasses
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import PyTree

from ..core.arguments import check_count
from .formats import Contents, open_file
from .layouts import Layout, Part, choose_keys, recognise

Frames = int | Iterable[int]


@dataclasses.dataclass(frozen=True)
class Dataset:
    """NumPy batches, with samples first, then any frames or channels, then x, y and z.

    Attributes:
        inputs: Float64 if the file's are, and otherwise float32.
        outputs: Their stored targets, or `None`.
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
    """Reads `.npz`, `.npy`, `.mat`, `.pt` or HDF5. It runs no code from the file.

    Known layouts need no keywords. Where a file is ambiguous, the error says which to pass.

    Args:
        path: The file. Of HDF5, MATLAB v7.3 and `.npy`, only the chosen part is read.
        inputs: The name of the input array, or of a trajectory, or of a group of arrays.
        outputs: The name of the output array, or of the trajectory that follows the inputs.
        samples: How many to read from the start, or a slice, or a list of indices.
        stride: Keeps every so many points along each space axis.
        frames: Of a trajectory: the input's and the target's, each a number or several. Frame 0 is
            the initial state. The default is `(0, -1)`.
        axes: A letter for each axis of the array that has the most: s for samples, t for
            time, c for channels, and x, y and z. For instance `"stxy"`.
        values: What false and true stand for in boolean inputs, such as `(3, 12)`.
        drop_endpoint: Whether each space axis ends with a copy of its first point, to be dropped.
            It must be given for data that looks so.
    """
    check_count("stride", stride)
    with open_file(Path(path)) as file:
        keys = choose_keys(file, inputs, outputs)
        if any(key is not None and key not in file.arrays for key in keys):
            if (stride, frames, axes, values, drop_endpoint or None) != (1, *[None] * 4):
                raise ValueError("Of a group of arrays, only `samples` can be chosen.")
            inside = lambda name: any(f"{name}/".startswith(f"{key}/") for key in keys)
            if len({a.shape[:1] for name, a in file.arrays.items() if inside(name)}) > 1:
                raise file.error("The arrays differ in their number of samples.")
            return Dataset(*(key and _group(file, key, samples) for key in keys), {})  # pyright: ignore
        layout = recognise(file, keys, axes, frames is not None)
        parts = [part for part in (layout.inputs, layout.outputs) if part is not None]
        if len({_length(file, part, "s") for part in parts}) > 1:
            raise file.error(f"{keys[0]!r} and {keys[1]!r} differ in their number of samples.")
        if (
            drop_endpoint is None
            and layout.periodic is None
            and "format_version" not in file.arrays
            and all(_wraps(file, p) for p in parts)
        ):
            raise ValueError(
                f"The grid of {path} ends on a copy of its first point. If it is periodic, pass "
                "`drop_endpoint=True`, since oracles leave that point out. `False` keeps it."
            )
        reader = _Reader(file, layout, samples, stride, bool(drop_endpoint))
        if layout.outputs is not None and "t" in layout.outputs.axes:
            xs, ys, attributes = reader.trajectory((0, -1) if frames is None else frames)
        elif frames is not None:
            raise file.error("`frames` needs a time axis, and none is known. Name it with `axes=`.")
        else:
            assert layout.inputs is not None
            xs, ys = reader.read(layout.inputs), layout.outputs and reader.read(layout.outputs)
            attributes = {}
    ys = None if ys is None else _real(ys, (0, 1) if ys.dtype == bool else None)
    return Dataset(_real(xs, values), ys, layout.attributes | attributes)


def _length(file: Contents, part: Part, letter: str) -> int:
    return file.arrays[part.key].shape[part.axes.index(letter)] if letter in part.axes else 1


def _group(file: Contents, key: str, samples: Any) -> PyTree[np.ndarray]:
    if key in file.arrays:
        part = Part(key, "s" + "?" * (len(file.arrays[key].shape) - 1))
        return _real(_Reader(file, Layout(part, None), samples, 1, False).read(part), None)
    inside = [name.removeprefix(f"{key}/") for name in file.arrays if name.startswith(f"{key}/")]
    names = dict.fromkeys(name.partition("/")[0] for name in inside)
    parts = {name: _group(file, f"{key}/{name}", samples) for name in names}
    positions = list(map(str, range(len(parts))))
    return tuple(map(parts.get, positions)) if {*parts} == {*positions} else parts


def _wraps(file: Contents, part: Part) -> bool:
    """Whether the ends of each long space axis agree far better than neighbouring points do."""
    stored = file.arrays[part.key]
    ends = {"s": slice(4), "t": slice(max(0, _length(file, part, "t") - 1), None)}
    head = stored.read(tuple(ends.get(letter, slice(None)) for letter in part.axes))
    long = [i for i, letter in enumerate(part.axes) if letter in "xyz?" and head.shape[i] > 8]
    if head.dtype.kind != "f":
        return False
    step = lambda i, other: np.abs(head.take(0, i) - head.take(other, i)).max(initial=0)
    return bool(long) and all(step(i, -1) < 1e-4 * step(i, 1) for i in long)


def _real(array: np.ndarray, values: tuple[float, float] | None) -> np.ndarray:
    if array.dtype.kind not in "biuf":
        raise ValueError(f"The data has dtype {array.dtype}, but must hold real numbers.")
    if values is not None:
        if len(values) != 2 or not np.isin(array, (0, 1)).all():
            raise ValueError("`values` is a pair, for inputs that hold only false and true.")
        return np.where(array, *np.array(values[::-1], np.float32))
    if array.dtype == bool:
        raise ValueError(
            "The inputs are boolean, and the file does not say what they stand for. Pass "
            "`values=(low, high)`, such as `(3, 12)`."
        )
    double = array.dtype.kind == "f" and array.dtype.itemsize >= 8
    return np.require(array, np.float64 if double else np.float32, ["C", "W", "E"])


@dataclasses.dataclass
class _Reader:
    file: Contents
    layout: Layout
    samples: Any
    stride: int
    drop_endpoint: bool

    def read(self, part: Part, frame: int = 0) -> np.ndarray:
        """The chosen samples and points of an array, at one entry of its time axis."""
        stored = self.file.arrays[part.key]
        rows = self._rows(_length(self.file, part, "s"))
        wanted, order = np.unique(rows, return_inverse=True)
        steps = np.unique(np.diff(wanted))
        evenly = slice(wanted[0], wanted[-1] + 1, steps[0] if steps.size else 1)
        fixed = {
            "s": evenly if steps.size < 2 else wanted.tolist(),
            "t": frame,
            "c": slice(None),
            "1": 0,
        }
        pairs = zip(part.axes, stored.shape, strict=True)
        array = stored.read(
            tuple(fixed[a] if a in fixed else self._points(part, a, n) for a, n in pairs)
        )
        letters = part.axes.replace("t", "").replace("1", "")
        array = array.transpose(np.argsort(["scxyz?".index(a) for a in letters], stable=True))
        array = array if "s" in letters else array[None]
        return array if np.array_equal(rows, wanted) else array[order]

    def _rows(self, size: int) -> np.ndarray:
        samples = slice(None) if self.samples is None else self.samples
        if isinstance(samples, int | np.integer):
            check_count("samples", samples)  # pyright: ignore
            samples = range(samples) if samples <= size else [samples - 1]
        try:
            rows = np.arange(size)[samples]
        except IndexError as error:
            raise self.file.error(
                f"`samples={self.samples!r:.40}` does not fit {size} samples."
            ) from error
        if rows.ndim != 1 or not rows.size:
            raise self.file.error(f"`samples={self.samples!r:.40}` chooses none of {size} samples.")
        return rows

    def _points(self, part: Part, letter: str, size: int) -> slice:
        if size == 1 or (self.stride == 1 and not self.drop_endpoint):
            return slice(None)
        unknown = {
            n for a, n in zip(part.axes, self.file.arrays[part.key].shape, strict=True) if a == "?"
        }
        if letter == "?" and (size <= 8 or len(unknown - {1}) > 1):
            raise self.file.error(
                f"The axis of length {size} in {part.key!r} may not be space. Name the axes with "
                "`axes=`, such as 'scx': s is samples, t time and c channels."
            )
        size -= self.drop_endpoint
        periodic = self.drop_endpoint or self.layout.periodic
        spans = {None: (size, size - 1), True: (size,), False: (size - 1,)}[periodic]
        if all(span % self.stride for span in spans):
            raise ValueError(
                f"`stride={self.stride}` would change the domain: on {size} points it must divide "
                f"{' or '.join(map(str, spans))}."
            )
        return slice(0, size, self.stride)

    def trajectory(self, frames: tuple[Frames, Frames]) -> tuple[np.ndarray, np.ndarray, dict]:
        """The input and target frames, and the time between them."""
        layout = self.layout
        assert layout.outputs is not None
        count = _length(self.file, layout.outputs, "t") + layout.first_frame
        if not isinstance(frames, tuple | list) or len(frames) != 2:
            raise ValueError(
                f"`frames` is a pair, such as `(0, -1)` or `(range(10), 19)`, not {frames}."
            )
        numbers = [list(side) if isinstance(side, Iterable) else [side] for side in frames]
        if not all(side and all(-count <= n < count for n in side) for side in numbers):
            raise self.file.error(f"`frames={frames}` does not fit frames 0 to {count - 1}.")

        def frame(number: int) -> np.ndarray:
            if number == 0 and layout.inputs is not None:
                return self.read(layout.inputs)
            return self.read(layout.outputs, number - layout.first_frame)  # pyright: ignore

        stacks = [np.stack([frame(int(n) % count) for n in side], axis=1) for side in numbers]
        xs, ys = (
            a if isinstance(side, Iterable) else a[:, 0]
            for a, side in zip(stacks, frames, strict=True)
        )
        if layout.times is None or len(layout.times) < count:
            return xs, ys, {}
        first, last = layout.times[[numbers[0][0] % count, numbers[1][-1] % count]]
        return xs, ys, {"time": float(last - first)}
