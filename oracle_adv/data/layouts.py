"""What the axes of a file's inputs and outputs mean."""

import dataclasses
import math

import jax
import numpy as np
from jaxtyping import PyTree

from ..core.errors import Argument, ArgumentError
from .contents import Contents, StoredArray

_TIMES = ("t", "time", "t-coordinate")
_FEW_CHANNELS = 4


@dataclasses.dataclass(frozen=True)
class Part:
    """One of the arrays to read, and the meaning of its axes.

    Attributes:
        name: Its name in the file.
        axes: A letter for each axis: s for samples, t for time, c for channels, and x, y and z.
            An axis marked `1` is dropped, and one marked `?` has an unknown meaning.
    """

    name: str
    axes: str

    def length(self, file: Contents, letter: str) -> int:
        """The length of one axis, or 1 if the array lacks it."""
        if letter not in self.axes:
            return 1
        return file.arrays[self.name].shape[self.axes.index(letter)]


@dataclasses.dataclass(frozen=True)
class Layout:
    """How to read a file. Its inputs and its outputs are each a `Part`, or a pytree of them.

    Attributes:
        inputs: The inputs, or a trajectory's initial states. It is `None` if the file has only
            the trajectory.
        outputs: The outputs, or a trajectory if it has a time axis, or `None`.
        first_frame: The frame that the trajectory's first entry is. It is 1 if the initial
            state is stored only in `inputs`.
        times: The time of each frame, if the file says.
        periodic: Whether the grid is periodic, or `None` if that is unknown.
        attributes: What the file says about its problem.
        is_group: Whether the input frames come from `inputs`, and the target frames from
            `outputs`. Otherwise both are frames of the one trajectory that these make up.
    """

    inputs: PyTree[Part] | None
    outputs: PyTree[Part] | None
    first_frame: int = 0
    times: np.ndarray | None = None
    periodic: bool | None = None
    attributes: dict[str, float] = dataclasses.field(default_factory=dict)
    is_group: bool = False

    @property
    def parts(self) -> list[Part]:
        return jax.tree.leaves((self.inputs, self.outputs))


def samples_first(file: Contents, name: str) -> Part:
    """An array whose first axis is the samples, and whose other axes stay as they are."""
    return Part(name, "s" + "?" * (file.arrays[name].ndim - 1))


def find_layout(
    file: Contents, inputs: str, outputs: str | None, axes: str | None, wants_frames: bool
) -> Layout:
    """The layout of one or two arrays: from `axes` if given, else from what the file shows."""
    if axes is not None:
        check_axes(file, with_most_axes(file, [outputs or inputs, inputs]), axes)
    if outputs is None:
        return _one_array(file, inputs, axes, wants_frames)
    return _two_arrays(file, inputs, outputs, axes)


def with_most_axes(file: Contents, names: list[str]) -> str:
    """The array that a single string of `axes` describes."""
    return max(names, key=lambda name: file.arrays[name].ndim)


def stored_times(file: Contents) -> np.ndarray | None:
    """The times of a file's frames, if it says or has a vector with a customary name."""
    found = [file.times, *map(file.vector, _TIMES)]
    return next((times for times in found if times is not None), None)


def check_axes(file: Contents, name: str, axes: str) -> None:
    """Raises unless `axes` has a letter for each axis of an array. Only c may be repeated."""
    stored = file.arrays[name]
    num_valid = len(set(axes) & set("stxyz")) + axes.count("c")
    if not len(axes) == num_valid == stored.ndim:
        raise ArgumentError(
            Argument("axes", axes),
            f" needs one letter for each axis of {name!r} {stored.shape}: s for samples, t for "
            "time, c for channels, and x, y and z.",
        )


def ambiguous(file: Contents, name: str) -> ArgumentError:
    """The error for an array whose axes the caller has to name."""
    ndim = file.arrays[name].ndim
    space = "xyz"[: ndim - 2]
    examples = {1: ["s", "x"], 2: ["sx", "tx"], 3: ["sxy", "stx", "scx"]}.get(
        ndim, [f"st{space}", f"sc{space}", f"s{space}t"]
    )
    return file.error(
        f"The axes of {name!r} are ambiguous. Name them with ",
        Argument("axes"),
        f", such as {' or '.join(map(repr, examples))}: s is samples, t time and c channels.",
    )


def _one_array(file: Contents, name: str, axes: str | None, wants_frames: bool) -> Layout:
    """The layout of inputs alone, or of a trajectory that includes its initial states."""
    if axes is None and file.is_ours and not wants_frames:
        return Layout(inputs=samples_first(file, name), outputs=None)
    if name == "tensor" and file.arrays[name].ndim == 3:
        x = file.vector("x-coordinate")
        if x is not None:
            return _pdebench_1d(file, Part(name, axes or "stx"), x)
    if axes is None:
        axes = guess_axes(file, name, wants_frames)
    if "t" in axes:
        return Layout(inputs=None, outputs=Part(name, axes), times=stored_times(file))
    return Layout(inputs=Part(name, axes), outputs=None)


def _pdebench_1d(file: Contents, trajectory: Part, x: np.ndarray) -> Layout:
    attributes = {"length": float(len(x) * (x[1] - x[0]))}
    nu = file.number("Nu")
    if nu is None:
        attributes |= file.numbers(speed="beta")  # Advection.
    elif file.number("rho") is not None:
        attributes |= file.numbers(diffusivity="Nu", rho="rho")  # Reaction-diffusion.
    else:  # Burgers. The older files, with twice the flux, start left of zero.
        attributes["viscosity"] = nu / math.pi
        attributes["flux_factor"] = 2.0 if x[0] < 0 else 1.0
    return Layout(
        inputs=None,
        outputs=trajectory,
        times=file.vector("t-coordinate"),
        periodic=True,
        attributes=attributes,
    )


def guess_axes(file: Contents, name: str, wants_frames: bool) -> str:
    """The axes of a lone array, if its shape and the file's coordinates allow only one reading."""
    shape = file.arrays[name].shape
    x = file.vector("x")
    times = stored_times(file)
    if len(shape) == 2 and x is not None and times is not None:
        if len(x) != len(times) and {len(x), len(times)} == set(shape):
            return "xt" if shape[0] == len(x) else "tx"
    elif wants_frames:
        # Only the wish for frames tells time from channels, or from z. The grid must be square.
        if len(shape) == 4 and shape[1] != shape[3] and shape[2] in (shape[1], shape[3]):
            axes = "stxy" if shape[2] == shape[3] else "sxyt"
            num_frames = shape[axes.index("t")]
            # One trajectory, stored as (time, x, y, channels), has a shape of this kind too.
            ends_in_channels = axes == "sxyt" and num_frames <= _FEW_CHANNELS
            starts_with_time = times is not None and len(times) == shape[0] != num_frames
            if not ends_in_channels and not starts_with_time:
                return axes
    else:
        is_line_or_square = len(shape) == 2 or (len(shape) == 3 and shape[1] == shape[2])
        may_have_time = times is not None and len(times) in shape
        if is_line_or_square and not may_have_time:
            return samples_first(file, name).axes
    raise ambiguous(file, name)


def _two_arrays(file: Contents, inputs: str, outputs: str, axes: str | None) -> Layout:
    """The layout of inputs and outputs, or of initial states and their trajectories."""
    input_shape = file.arrays[inputs].shape
    output_shape = file.arrays[outputs].shape
    if axes is not None:
        layout = _with_axes(file, inputs, outputs, axes)
    elif file.is_ours:
        layout = Layout(samples_first(file, inputs), samples_first(file, outputs))
    elif (inputs, outputs) == ("coeff", "sol") and len(input_shape) == len(output_shape) == 3:
        return Layout(Part(inputs, "sxy"), Part(outputs, "sxy"), periodic=False)  # FNO's Darcy.
    elif (inputs, outputs) == ("nu", "tensor") and output_shape[1:] == (1, *input_shape[1:]):
        source = file.numbers(source="beta")  # PDEBench's Darcy.
        return Layout(Part(inputs, "sxy"), Part(outputs, "s1xy"), attributes=source)
    elif output_shape == (1, *input_shape[:1]) != input_shape:  # MATLAB's row of scalars.
        layout = Layout(samples_first(file, inputs), Part(outputs, "1s"))
    elif _extra_axes(input_shape, output_shape):
        layout = _with_axes(file, inputs, outputs, _guess_trajectory_axes(file, inputs, outputs))
    else:
        layout = Layout(samples_first(file, inputs), samples_first(file, outputs))
    return dataclasses.replace(layout, attributes=file.numbers(viscosity="visc"))


def _extra_axes(input_shape: tuple[int, ...], output_shape: tuple[int, ...]) -> list[int]:
    """The axes of the outputs that may be time, since without one they have the inputs' shape."""
    if len(input_shape) < 2:
        return []
    return [
        axis
        for axis in range(1, len(output_shape))
        if output_shape[:axis] + output_shape[axis + 1 :] == input_shape
    ]


def _guess_trajectory_axes(file: Contents, inputs: str, outputs: str) -> str:
    """The axes of outputs that have one more than the inputs, if the file shows it to be time."""
    input_shape = file.arrays[inputs].shape
    output_shape = file.arrays[outputs].shape
    extra_axes = _extra_axes(input_shape, output_shape)
    space = "xyz"[: len(input_shape) - 1]

    # FNO's Navier-Stokes generator puts time last, and starts after the initial state.
    times = file.vector("t")
    has_times = times is not None and len(times) == output_shape[-1]
    if (inputs, outputs) == ("a", "u") and has_times and len(output_shape) - 1 in extra_axes:
        return f"s{space}t"

    time_axes = [
        axis
        for axis in extra_axes
        if output_shape[axis] > 1
        and has_frame_zero(file, inputs, outputs, sample_axis=0, time_axis=axis)
    ]
    if len(time_axes) != 1:
        raise ambiguous(file, outputs)
    before = time_axes[0] - 1
    return f"s{space[:before]}t{space[before:]}"


def _with_axes(file: Contents, inputs: str, outputs: str, axes: str) -> Layout:
    """The layout when `axes` describes the array with more axes. The other lacks t, c or both."""
    input_ndim = file.arrays[inputs].ndim
    output_ndim = file.arrays[outputs].ndim
    if input_ndim > output_ndim:
        output_axes = axes.replace("c", "")
        if len(output_axes) != output_ndim or "t" in axes:
            raise file.error(Argument("axes", axes), f" does not fit {outputs!r}.")
        return Layout(Part(inputs, axes), Part(outputs, output_axes))

    input_axes = axes
    for letter in "tc":
        if len(input_axes) != input_ndim:
            input_axes = input_axes.replace(letter, "")
    if len(input_axes) != input_ndim or "t" in input_axes:
        raise file.error(
            Argument("axes", axes),
            f" does not fit {inputs!r}. For one trajectory, pass only ",
            Argument("inputs"),
            ".",
        )

    layout = Layout(Part(inputs, input_axes), Part(outputs, axes), times=file.vector("t"))
    if "t" not in axes:
        return layout
    frames_match_inputs = input_axes == axes.replace("t", "")
    if frames_match_inputs and has_frame_zero(
        file, inputs, outputs, sample_axis=axes.find("s"), time_axis=axes.index("t")
    ):
        return layout
    times = None if layout.times is None else np.insert(layout.times, 0, 0)
    return dataclasses.replace(layout, first_frame=1, times=times)


def has_frame_zero(
    file: Contents, inputs: str, outputs: str, *, sample_axis: int, time_axis: int
) -> bool:
    """Whether a trajectory's first entry stands for its initial state, judging by one sample.

    `sample_axis` is -1 if there is none. Both axes are those of the outputs.
    """
    input_sample_axis = sample_axis - 1 if time_axis < sample_axis else sample_axis
    initial = _first_along(file.arrays[inputs], {input_sample_axis}).astype(float)
    entry = _first_along(file.arrays[outputs], {sample_axis, time_axis})
    repeats_inputs = np.abs(entry - initial).max() <= 1e-4 * np.abs(initial).max()
    is_blank = outputs == "output" and not entry.any()  # As FNO's Burgers generator leaves it.
    return bool(repeats_inputs or is_blank)


def _first_along(stored: StoredArray, axes: set[int]) -> np.ndarray:
    return stored.read(tuple(0 if axis in axes else slice(None) for axis in range(stored.ndim)))
