"""The layout of several arrays that are read together, or of arrays whose axes the file names."""

import itertools
from collections.abc import Mapping

import jax
from jaxtyping import PyTree

from ..core.errors import Argument
from .contents import Contents
from .layouts import (
    Layout,
    Part,
    ambiguous,
    check_axes,
    guess_axes,
    has_frame_zero,
    samples_first,
    stored_times,
    with_most_axes,
)
from .names import Choice, Names

# The letters of the array that has the most axes, or those of each array or group by its name.
Axes = str | Mapping[str, str]


def find_group_layout(
    file: Contents, names: Names, axes: Axes | None, wants_frames: bool
) -> Layout:
    """The layout of the named arrays and groups, as pytrees with the structure of the result."""
    trees = tuple(None if choice is None else _tree_of_names(file, choice) for choice in names)
    parts = _find_parts(file, jax.tree.leaves(trees), axes, wants_frames)
    inputs, outputs = jax.tree.map(parts.get, trees)
    if outputs is None:
        outputs = _time_varying(inputs)

    input_parts, output_parts = jax.tree.leaves(inputs), jax.tree.leaves(outputs)
    times, first_frame = None, 0
    if any("t" in part.axes for part in input_parts):
        times = stored_times(file)
        if not wants_frames and not set(output_parts) <= set(input_parts):
            raise file.error(
                "The inputs vary in time, and the outputs are other arrays. Choose ",
                Argument("frames"),
                ", or give ",
                Argument("axes"),
                " with s for time if each time is a sample, or with c to keep all times.",
            )
    elif axes is not None and _starts_after_inputs(file, input_parts, output_parts):
        first_frame = 1
    return Layout(
        inputs=inputs,
        outputs=outputs,
        first_frame=first_frame,
        times=times,
        attributes=file.parameters,
        is_group=True,
    )


def _tree_of_names(file: Contents, choice: Choice) -> PyTree[str]:
    """The full name of each chosen array, at its place in the result."""
    if isinstance(choice, tuple):
        short = [name.rpartition("/")[2] for name in choice]
        keys = short if len(set(short)) == len(short) else choice
        return {key: _tree_of_names(file, name) for key, name in zip(keys, choice, strict=True)}
    if choice in file.arrays:
        return choice
    children = {name: _tree_of_names(file, f"{choice}/{name}") for name in file.children(choice)}
    # A tuple is stored as a group whose members are numbered.
    positions = [str(position) for position in range(len(children))]
    if set(children) == set(positions):
        return tuple(children[position] for position in positions)
    return children


def _time_varying(parts: PyTree[Part]) -> PyTree[Part] | None:
    """The parts that have a time axis, or `None` if there are none."""
    if isinstance(parts, Part):
        return parts if "t" in parts.axes else None
    children = parts.items() if isinstance(parts, dict) else enumerate(parts)
    kept = {key: found for key, child in children if (found := _time_varying(child)) is not None}
    if not kept:
        return None
    return kept if isinstance(parts, dict) else tuple(kept.values())


def _find_parts(
    file: Contents, names: list[str], axes: Axes | None, wants_frames: bool
) -> dict[str, Part]:
    """The axes of each array: from the caller, else from the file, else from the shapes."""
    if isinstance(axes, str):
        return _fit_all(file, names, axes)
    parts = {}
    for chosen, letters in (axes or {}).items():
        members = [name for name in names if f"{name}/".startswith(f"{chosen}/")]
        if not members:
            raise file.error(Argument("axes"), f" has {chosen!r}, which is not among those read.")
        parts |= _fit_all(file, members, letters)

    stated = {name: file.arrays[name].axes for name in names if name not in parts}
    for name, letters in stated.items():
        if letters is not None and "?" in letters and "s" not in letters:
            raise ambiguous(file, name)
    parts |= {name: Part(name, letters) for name, letters in stated.items() if letters is not None}

    unknown = [name for name in names if name not in parts]
    if unknown and wants_frames and not parts:
        guess = guess_axes(file, with_most_axes(file, unknown), wants_frames)
        return _fit_all(file, unknown, guess)
    return parts | {name: samples_first(file, name) for name in unknown}


def _fit_all(file: Contents, names: list[str], axes: str) -> dict[str, Part]:
    """The parts of arrays of which the one with the most axes has these."""
    fullest = Part(with_most_axes(file, names), axes)
    check_axes(file, fullest.name, axes)
    return {name: _fit(file, name, fullest) for name in names}


def _fit(file: Contents, name: str, fullest: Part) -> Part:
    """The axes of an array that may lack some of those of another, judging by their lengths."""
    shape = file.arrays[name].shape
    if len(shape) == len(fullest.axes):
        return Part(name, _in_own_order(file, name, fullest))
    num_space_axes = sum(letter in "xyz" for letter in fullest.axes)

    def fits(letters: tuple[str, ...]) -> bool:
        has_whole_grid = sum(letter in "xyz" for letter in letters) in (0, num_space_axes)
        lengths_agree = all(
            letter == "c" or length == fullest.length(file, letter)
            for letter, length in zip(letters, shape, strict=True)
        )
        return has_whole_grid and lengths_agree

    subsets = itertools.combinations(fullest.axes, len(shape))
    readings = {"".join(letters) for letters in subsets if fits(letters)}
    # Channels may have any length, so a reading that the lengths confirm comes first.
    fewest_channels = min((reading.count("c") for reading in readings), default=0)
    readings = {reading for reading in readings if reading.count("c") == fewest_channels}
    if len(readings) != 1:
        raise file.error(
            f"The axes {fullest.axes!r} of {fullest.name!r} do not tell those of {name!r}. Give ",
            Argument("axes"),
            " for each array by its name.",
        )
    return Part(name, readings.pop())


def _in_own_order(file: Contents, name: str, other: Part) -> str:
    """The letters of another array, reordered if the file says that this one is its transpose."""
    own, others = file.arrays[name].axes or "", file.arrays[other.name].axes or ""
    if sorted(own) != sorted(others) or len(set(own)) != len(other.axes):
        return other.axes
    return "".join(other.axes[others.index(letter)] for letter in own)


def _starts_after_inputs(file: Contents, inputs: list[Part], outputs: list[Part]) -> bool:
    """Whether the inputs look like initial states that the trajectories do not repeat."""
    repeats = []
    for start, trajectory in itertools.product(inputs, outputs):
        time_axis = trajectory.axes.find("t")
        shape = file.arrays[trajectory.name].shape
        frame_shape = shape[:time_axis] + shape[time_axis + 1 :]
        if time_axis >= 0 and file.arrays[start.name].shape == frame_shape:
            sample_axis = trajectory.axes.find("s")
            repeats.append(
                has_frame_zero(
                    file, start.name, trajectory.name, sample_axis=sample_axis, time_axis=time_axis
                )
            )
    return bool(repeats) and not any(repeats)
