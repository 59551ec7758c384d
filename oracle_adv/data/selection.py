"""Reading the samples, points and frames that the caller chose."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Int, PyTree

from ..core.arguments import check_count
from ..core.errors import Argument, ArgumentError
from .contents import Contents
from .layouts import Layout, Part

Samples = int | slice | Sequence[int] | None
Frames = int | Iterable[int]

# An axis of unknown meaning that is no longer than this may well be channels or parameters.
MAX_CHANNELS = 8


def choose_rows(
    samples: Samples, count: int, error: Callable[..., ArgumentError] = ArgumentError
) -> Int[np.ndarray, " rows"]:
    """The indices of the chosen samples, out of `count`. `error` makes the error from its parts."""
    if count == 0:
        raise error("There are no samples.")
    is_short = len(repr(samples)) <= 40
    argument = Argument("samples", samples) if is_short else Argument("samples")
    if isinstance(samples, int | np.integer):
        check_count("samples", samples)
        if samples > count:
            raise error(argument, f" does not fit {count} samples.")
        return np.arange(samples)
    try:
        rows = np.arange(count)[slice(None) if samples is None else samples]
    except IndexError as cause:
        raise error(argument, f" does not fit {count} samples.") from cause
    if rows.ndim != 1 or not rows.size:
        raise error(argument, f" chooses none of {count} samples.")
    return rows


@dataclasses.dataclass(frozen=True)
class Selection:
    """A choice of samples and points of a file. See `load_dataset` for the meaning of each field.

    Attributes:
        rows: The indices of the chosen samples.
        periodic: Whether the file's grid is periodic, or `None` if that is unknown.
    """

    file: Contents
    rows: Int[np.ndarray, " rows"]
    stride: int = 1
    drop_endpoint: bool = False
    periodic: bool | None = None

    def read(self, part: Part, time_index: int = 0) -> np.ndarray:
        """Reads the chosen part of an array, at one entry of its time axis if it has one.

        The result's axes are the samples, any channels, and then x, y and z.
        """
        stored = self.file.arrays[part.name]
        # HDF5 reads rows only in ascending order, and each of them once.
        sorted_rows, order = np.unique(self.rows, return_inverse=True)
        not_space = {"s": _as_index(sorted_rows), "t": time_index, "c": slice(None), "1": 0}
        index = tuple(
            not_space[letter] if letter in not_space else self._points(part, letter, length)
            for letter, length in zip(part.axes, stored.shape, strict=True)
        )
        array = stored.read(index)

        remaining = part.axes.replace("t", "").replace("1", "")
        ranks = ["scxyz?".index(letter) for letter in remaining]
        array = array.transpose(np.argsort(ranks, stable=True).tolist())
        if "s" not in remaining:  # The file's only sample, or what all its samples share.
            return np.broadcast_to(array, (len(self.rows), *array.shape))
        return array if np.array_equal(self.rows, sorted_rows) else array[order]

    def _points(self, part: Part, letter: str, length: int) -> slice:
        """The chosen points of one space axis."""
        if length == 1 or (self.stride == 1 and not self.drop_endpoint):
            return slice(None)
        if letter == "?":
            self._require_space(part, length)
        if self.drop_endpoint:
            length -= 1

        # The stride must divide the number of intervals. A periodic grid has as many of those as
        # points, and a grid that includes both ends has one fewer.
        if self.drop_endpoint or self.periodic:
            intervals = [length]
        elif self.periodic is None:
            intervals = [length, length - 1]
        else:
            intervals = [length - 1]
        if not any(count % self.stride == 0 for count in intervals):
            raise ArgumentError(
                Argument("stride", self.stride),
                f" would change the domain: on {length} points it must divide "
                f"{' or '.join(map(str, intervals))}.",
            )
        return slice(0, length, self.stride)

    def _require_space(self, part: Part, length: int) -> None:
        """Raises unless the unknown axes are long and of one length, as those of a grid are."""
        shape = self.file.arrays[part.name].shape
        lengths = {size for letter, size in zip(part.axes, shape, strict=True) if letter == "?"}
        if length <= MAX_CHANNELS or len(lengths - {1}) > 1:
            raise self.file.error(
                f"The axis of length {length} in {part.name!r} may not be space. Name the axes "
                "with ",
                Argument("axes"),
                ", such as 'scx': s is samples, t time and c channels.",
            )


def _as_index(sorted_rows: np.ndarray) -> slice | list[int]:
    """The rows as a slice if they are evenly spaced, since that is read faster and with no copy."""
    steps = np.unique(np.diff(sorted_rows))
    if steps.size > 1:
        return sorted_rows.tolist()
    return slice(sorted_rows[0], sorted_rows[-1] + 1, steps[0] if steps.size else 1)


class FramePair(NamedTuple):
    """The chosen frames of a trajectory.

    Attributes:
        inputs: The input frames.
        outputs: The target frames.
        time: From the first input frame to the last target frame, or `None` if it is unknown.
    """

    inputs: PyTree[np.ndarray]
    outputs: PyTree[np.ndarray]
    time: float | None


def read_frames(selection: Selection, layout: Layout, frames: tuple[Frames, Frames]) -> FramePair:
    """Reads the input and the target frames. Several frames are stacked after the samples."""
    file = selection.file
    count = _count_frames(file, layout)
    input_numbers, target_numbers = _frame_numbers(file, frames, count)
    is_one_trajectory = not layout.is_group
    if not is_one_trajectory:
        _check_group_frames(layout, frames, input_numbers, target_numbers)

    def read_frame(part: Part, number: int) -> np.ndarray:
        if is_one_trajectory and number == 0 and layout.inputs is not None:
            return selection.read(layout.inputs)
        return selection.read(part, time_index=number - layout.first_frame)

    def read_side(parts: PyTree[Part], chosen: Frames, numbers: list[int]) -> PyTree[np.ndarray]:
        def read(part: Part) -> np.ndarray:
            if "t" not in part.axes:
                return selection.read(part)
            if isinstance(chosen, Iterable):
                return np.stack([read_frame(part, number) for number in numbers], axis=1)
            return read_frame(part, numbers[0])

        return jax.tree.map(read, parts)

    time = None
    if layout.times is not None and len(layout.times) >= count:
        time = float(layout.times[target_numbers[-1]] - layout.times[input_numbers[0]])
    input_parts = layout.outputs if is_one_trajectory else layout.inputs
    return FramePair(
        inputs=read_side(input_parts, frames[0], input_numbers),
        outputs=read_side(layout.outputs, frames[1], target_numbers),
        time=time,
    )


def read_pairs_along(
    selection: Selection, layout: Layout, frames: tuple[Frames, Frames], every: int
) -> FramePair:
    """Moves the frames along each trajectory, and gives all its pairs before the next one's."""
    count = _count_frames(selection.file, layout)
    numbers = _frame_numbers(selection.file, frames, count)

    def moved_by(shift: int) -> tuple[Frames, Frames]:
        inputs, targets = (
            [number + shift for number in side] if isinstance(chosen, Iterable) else side[0] + shift
            for chosen, side in zip(frames, numbers, strict=True)
        )
        return inputs, targets

    def join(*arrays: np.ndarray) -> np.ndarray:
        return np.stack(arrays, axis=1).reshape(-1, *arrays[0].shape[1:])

    shifts = range(0, count - max(map(max, numbers)), every)
    pairs = [read_frames(selection, layout, moved_by(shift)) for shift in shifts]
    times = [pair.time for pair in pairs if pair.time is not None]
    if times and not np.allclose(times, times[0], rtol=1e-2, atol=0):
        raise selection.file.error(
            Argument("every"),
            f" needs evenly spaced frames, but the pairs would span from {min(times):g} to "
            f"{max(times):g} in time.",
        )
    inputs, outputs = jax.tree.map(join, *((pair.inputs, pair.outputs) for pair in pairs))
    return FramePair(inputs=inputs, outputs=outputs, time=pairs[0].time)


def _count_frames(file: Contents, layout: Layout) -> int:
    """The frames of a trajectory, with its initial state."""
    lengths = {part.length(file, "t") for part in layout.parts if "t" in part.axes}
    if len(lengths) > 1:
        raise file.error("The arrays differ in their number of frames.")
    count = lengths.pop() + layout.first_frame
    if count < 2:
        raise file.error("A trajectory needs two frames. Check its ", Argument("axes"), ".")
    return count


def _check_group_frames(
    layout: Layout, frames: tuple[Frames, Frames], inputs: list[int], targets: list[int]
) -> None:
    """Raises if frames are asked of arrays that do not hold them."""
    if inputs != [0] and not any("t" in part.axes for part in jax.tree.leaves(layout.inputs)):
        raise ArgumentError(
            Argument("frames", frames), " must start at 0, since the inputs have no time axis."
        )
    if min(targets) < layout.first_frame:
        raise ArgumentError(
            Argument("frames", frames), " asks for frame 0, but the outputs start at frame 1."
        )


def _frame_numbers(file: Contents, frames: tuple[Frames, Frames], count: int) -> list[list[int]]:
    """The input's and the target's frames as two lists, with none counted from the end."""
    if not isinstance(frames, tuple | list) or len(frames) != 2:
        raise ArgumentError(
            Argument("frames"), f" is a pair, such as `(0, -1)` or `(range(10), 19)`, not {frames}."
        )
    sides = [list(side) if isinstance(side, Iterable) else [side] for side in frames]
    for side in sides:
        if not side or not all(-count <= number < count for number in side):
            raise file.error(Argument("frames", frames), f" does not fit frames 0 to {count - 1}.")
    return [[int(number) % count for number in side] for side in sides]
