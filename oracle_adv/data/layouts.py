"""Which arrays of a file are the inputs and outputs, and what their axes mean."""

import dataclasses
import math

import numpy as np

from ..storage.pairs import FORMAT_VERSION
from .formats import Contents

_PAIRS = [
    ("inputs", "outputs"),
    ("input", "output"),
    ("x", "y"),
    ("a", "u"),
    ("coeff", "sol"),
    ("nu", "tensor"),
]


@dataclasses.dataclass(frozen=True)
class Part:
    """An array, and a letter for each axis: s, t, c, x, y, z, `1` to drop, `?` if unknown."""

    key: str
    axes: str


@dataclasses.dataclass(frozen=True)
class Layout:
    """Inputs and outputs; or a trajectory as `outputs`, with or without its start as `inputs`."""

    inputs: Part | None
    outputs: Part | None
    first_frame: int = 0  # The frame that the trajectory's first entry is.
    times: np.ndarray | None = None  # Of the frames.
    periodic: bool | None = None
    attributes: dict[str, float] = dataclasses.field(default_factory=dict)


def choose_keys(file: Contents, inputs: str | None, outputs: str | None) -> tuple[str, str | None]:
    """The names of the two. The second is `None` for inputs alone, or for one trajectory."""
    groups = {name.partition("/")[0] for name in file.arrays}
    for option, key in (("inputs", inputs), ("outputs", outputs)):
        if key is not None and key not in {*file.arrays, *groups}:
            raise file.error(f"`{option}={key!r}` names no array.")
    if inputs is not None:
        return inputs, outputs
    if (version := file.number("format_version")) is not None and "inputs" in groups:
        if version > FORMAT_VERSION:
            raise ValueError(f"{file.path} has format version {version:g}. Upgrade oracle-adv.")
        return "inputs", "outputs"
    names, size = {*file.arrays, *groups}, lambda name: math.prod(file.arrays[name].shape)
    folders = {name[: name.rfind("/") + 1] for name in names}
    pairs = [(f + a, f + b) for f in sorted(folders) for a, b in _PAIRS if {f + a, f + b} <= names]
    # Coordinates are often called x and y too. The data beside them is then at least as large.
    is_grid = lambda x, y: (
        x.endswith("x")
        and x in file.arrays
        and any(size(name) >= max(size(x), 2) for name in file.arrays.keys() - {x, y})
    )
    pairs = [pair for pair in pairs if not is_grid(*pair) and outputs in (None, pair[1])]
    if len(pairs) == 1:
        return pairs[0]
    rest = [name for name in file.arrays if name != outputs]
    if outputs or _has_grid(file):
        rest = [name for name in rest if size(name) > max(file.arrays[name].shape, default=1)]
    if len(rest) == 1:
        return rest[0], outputs
    raise file.error("Say which arrays to read, with `inputs=` and `outputs=`.")


def _has_grid(file: Contents) -> bool:
    return any(name in file.arrays for name in ("x", "t", "x-coordinate"))


def recognise(
    file: Contents, keys: tuple[str, str | None], axes: str | None, wants_frames: bool
) -> Layout:
    """The layout of these arrays, from `axes` if it is given, and else from what the file shows."""
    first, second = keys
    larger = max((second or first, first), key=lambda key: len(file.arrays[key].shape))
    shape = file.arrays[larger].shape
    if axes is not None and (len({*axes} & {*"stcxyz"}) != len(shape) or len(axes) != len(shape)):
        raise ValueError(
            f"`axes={axes!r}` needs one letter for each axis of {larger!r} {shape}: s for "
            "samples, t for time, c for channels, and x, y and z."
        )
    if second is None:
        return _one_array(file, first, axes, wants_frames)
    return _two_arrays(file, first, second, axes)


def _ambiguous(file: Contents, key: str) -> ValueError:
    rank = len(file.arrays[key].shape)
    options = {1: ["s", "x"], 2: ["sx", "tx"], 3: ["sxy", "stx", "scx"]}
    options = options.get(
        rank, [f"s{k}{'xyz'[: rank - 2]}" for k in "tc"] + [f"s{'xyz'[: rank - 2]}t"]
    )
    return file.error(
        f"The axes of {key!r} are ambiguous. Name them with `axes=`, such as "
        f"{' or '.join(map(repr, options))}: s is samples, t time and c channels."
    )


def _one_array(file: Contents, key: str, axes: str | None, wants_frames: bool) -> Layout:
    shape = file.arrays[key].shape
    if key == "tensor" and len(shape) == 3 and (x := file.vector("x-coordinate")) is not None:
        times, nu = file.vector("t-coordinate"), file.number("Nu")
        attributes = {"length": float(len(x) * (x[1] - x[0]))}
        if nu is not None:  # PDEBench's Burgers. Its older files start left of zero.
            attributes |= {"viscosity": nu / math.pi, "flux_factor": 2.0 if x[0] < 0 else 1.0}
        return Layout(None, Part(key, axes or "stx"), 0, times, True, attributes)
    x, times = file.vector("x"), file.vector("t")
    if axes is None and len(shape) == 2 and x is not None and times is not None:
        if len(x) == len(times) or {len(x), len(times)} != {*shape}:
            raise _ambiguous(file, key)
        axes = "xt" if shape[0] == len(x) else "tx"
    if axes is None:
        fits = []
        if len(shape) == 2 or (len(shape) == 3 and shape[1] == shape[2]):
            fits += [] if wants_frames else ["s" + "?" * (len(shape) - 1)]
        if len(shape) == 4 and wants_frames:  # Nothing else tells time from channels, or from z.
            fits += ["stxy"] * (shape[2] == shape[3]) + ["sxyt"] * (shape[1] == shape[2])
        if len(fits) != 1 or (not wants_frames and times is not None and len(times) in shape[1:]):
            raise _ambiguous(file, key)
        axes = str(fits[0])
    return Layout(None, Part(key, axes), 0, times) if "t" in axes else Layout(Part(key, axes), None)


def _two_arrays(file: Contents, first: str, second: str, axes: str | None) -> Layout:
    start, shape = file.arrays[first].shape, file.arrays[second].shape
    unknown = lambda key, shape: Part(key, "s" + "?" * (len(shape) - 1))
    attributes = {"viscosity": visc} if (visc := file.number("visc")) is not None else {}
    if axes is None and (first, second) == ("coeff", "sol") and len(shape) == 3:
        return Layout(Part(first, "sxy"), Part(second, "sxy"), periodic=False)
    if axes is None and (first, second) == ("nu", "tensor") and shape[1:] == (1, *start[1:]):
        attributes = {"source": beta} if (beta := file.number("beta")) is not None else {}
        return Layout(Part(first, "sxy"), Part(second, "s1xy"), attributes=attributes)

    extra = [
        i for i in range(1, len(shape)) if len(start) > 1 and shape[:i] + shape[i + 1 :] == start
    ]
    if axes is None and shape == (1, *start[:1]) != start:  # MATLAB's row of scalar outputs.
        return Layout(unknown(first, start), Part(second, "1s"), attributes=attributes)
    if axes is not None and len(start) > len(shape):
        if len(own := axes.replace("c", "")) != len(shape) or "t" in axes:
            raise file.error(f"`axes={axes!r}` does not fit {second!r}.")
        return Layout(Part(first, axes), Part(second, own), attributes=attributes)
    if axes is None and (not extra or "format_version" in file.arrays):
        return Layout(unknown(first, start), unknown(second, shape), attributes=attributes)
    head = lambda key, fixed: file.arrays[key].read(
        tuple(0 if i in fixed else slice(None) for i in range(len(file.arrays[key].shape)))
    )

    def repeats(s: int, t: int) -> bool:
        initial = head(first, (s - (0 <= t < s),)).astype(float)
        return bool(np.abs(head(second, (s, t)) - initial).max() <= 1e-4 * np.abs(initial).max())

    # The FNO generators: Burgers leaves frame 0 blank, and Navier-Stokes starts after it.
    blank = lambda s, t: second == "output" and not head(second, (s, t)).any()
    times = file.vector("t")
    if axes is None:
        fits = [i for i in extra if shape[i] > 1 and (repeats(0, i) or blank(0, i))]
        if (first, second) == ("a", "u") and times is not None and len(times) == shape[-1]:
            fits = extra[-1:] if extra[-1] == len(shape) - 1 else fits
        if len(fits) != 1:
            raise _ambiguous(file, second)
        space = "xyz"[: len(start) - 1]
        axes = "s" + space[: fits[0] - 1] + "t" + space[fits[0] - 1 :]
    own = axes if len(start) == len(axes) else axes.replace("t", "")
    own = own if len(start) == len(own) else own.replace("c", "")
    if len(start) != len(own) or "t" in own:
        raise file.error(
            f"`axes={axes!r}` does not fit {first!r}. For one trajectory, pass only `inputs=`."
        )
    skipped = False
    if "t" in axes:
        s, t = axes.find("s"), axes.index("t")
        skipped = own != axes.replace("t", "") or not (repeats(s, t) or blank(s, t))
        if times is not None and skipped:
            times = np.r_[0, times]
    return Layout(Part(first, own), Part(second, axes), int(skipped), times, attributes=attributes)
