"""The HDF5 files of PDEBench and The Well, whose conventions say what each axis means."""

import dataclasses

import numpy as np

from .contents import Contents, Index, StoredArray

_WELL_ORDERS = {"t0_fields": 0, "t1_fields": 1, "t2_fields": 2}
_COMPRESSIBLE_FIELDS = ("density", "pressure", "Vx", "Vy", "Vz")
_INCOMPRESSIBLE_AXES = {"velocity": "stxyc", "particles": "stxyc", "force": "sxyc"}


def apply_conventions(file: Contents) -> Contents:
    """The contents, with their axes and their state filled in if the file is of a known kind."""
    names = file.names
    if names & set(_WELL_ORDERS):
        return _the_well(file)
    if {"density", "Vx", "x-coordinate", "t-coordinate"} <= names:
        return _compressible_flow(file)
    if {*_INCOMPRESSIBLE_AXES, "t"} <= file.arrays.keys() and file.arrays["velocity"].ndim == 5:
        return dataclasses.replace(
            _with_axes(file, _INCOMPRESSIBLE_AXES),
            state=tuple(_INCOMPRESSIBLE_AXES),
            times=_shared_times(file, "t"),
        )
    groups = sorted((name for name in names if name.isdecimal()), key=int)
    if groups and all({f"{group}/data", f"{group}/grid/t"} <= names for group in groups):
        return _group_per_sample(file, groups)
    return file


def _with_axes(file: Contents, axes: dict[str, str]) -> Contents:
    arrays = dict(file.arrays)
    for name, letters in axes.items():
        if len(letters) != arrays[name].ndim:
            raise ValueError(
                f"In files of its kind {name!r} has the axes {letters!r}, but here its shape is "
                f"{arrays[name].shape}."
            )
        arrays[name] = dataclasses.replace(arrays[name], axes=letters)
    return dataclasses.replace(file, arrays=arrays)


def _shared_times(file: Contents, name: str) -> np.ndarray | None:
    """The times since the first frame. They may be stored for each sample, and must then agree."""
    if name not in file.arrays:
        return None
    times = np.atleast_2d(file.arrays[name].read_all()).astype(float)
    elapsed = times - times[:, :1]
    return elapsed[0] if np.allclose(elapsed, elapsed[0], atol=0) else None


def _compressible_flow(file: Contents) -> Contents:
    """PDEBench has an array for each field. Its test cases have no axis for samples."""
    num_dims = sum(f"{letter}-coordinate" in file.arrays for letter in "xyz")
    axes = f"st{'xyz'[:num_dims]}"[-file.arrays["density"].ndim :]
    fields = tuple(name for name in _COMPRESSIBLE_FIELDS if name in file.arrays)
    return dataclasses.replace(
        _with_axes(file, dict.fromkeys(fields, axes)),
        state=fields,
        times=file.vector("t-coordinate"),
        parameters=file.numbers(eta="eta", zeta="zeta", mach="M"),
    )


def _group_per_sample(file: Contents, groups: list[str]) -> Contents:
    """PDEBench has a numbered group for each sample. `data` is added, to stand for them all."""
    names = [f"{group}/data" for group in groups]
    members = [file.arrays[name] for name in names]
    if len({member.shape for member in members}) > 1:
        raise ValueError("Its samples differ in their shapes.")
    axes = f"t{'xyz'[: members[0].ndim - 2]}c"

    def read(index: Index) -> np.ndarray:
        rows = np.arange(len(members))[index[0]]
        if rows.ndim == 0:
            return members[rows].read(index[1:])
        return np.stack([members[row].read(index[1:]) for row in rows])

    stacked = StoredArray((len(members), *members[0].shape), read, axes=f"s{axes}")
    return dataclasses.replace(
        file,
        arrays={"data": stacked} | _with_axes(file, dict.fromkeys(names, axes)).arrays,
        state="data",
        times=file.vector(f"{groups[0]}/grid/t"),
    )


def _the_well(file: Contents) -> Contents:
    """Each field and scalar has attributes that say whether it varies by sample and by time."""
    axes, parameters = {}, {}
    for group, order in _WELL_ORDERS.items():
        for name in (f"{group}/{child}" for child in file.children(group)):
            leading = _leading_axes(file.arrays[name])
            num_dims = file.arrays[name].ndim - len(leading) - order
            axes[name] = leading + "xyz"[:num_dims] + "c" * order
    fields = tuple(axes)
    for child in file.children("scalars"):
        name = f"scalars/{child}"
        leading = _leading_axes(file.arrays[name])
        axes[name] = leading.ljust(file.arrays[name].ndim, "1")
        if not leading:
            parameters |= file.numbers(**{child: name})

    file = _with_axes(file, axes)
    grid: dict[str, int] = {}
    for name in fields:
        for letter, length in zip(axes[name], file.arrays[name].shape, strict=True):
            if letter in "xyz":
                grid[letter] = max(length, grid.get(letter, 1))
    on_grid = {name: _on_grid(file.arrays[name], axes[name], grid) for name in fields}
    return dataclasses.replace(
        file,
        arrays=file.arrays | on_grid,
        state=fields,
        times=_shared_times(file, "dimensions/time"),
        parameters=parameters,
    )


def _leading_axes(stored: StoredArray) -> str:
    flags = {"s": "sample_varying", "t": "time_varying"}
    varying = [letter for letter, flag in flags.items() if stored.attributes.get(flag, True)]
    return "".join(varying)[: stored.ndim]


def _on_grid(stored: StoredArray, axes: str, grid: dict[str, int]) -> StoredArray:
    """A field on the whole grid. The Well stores one point along an axis where it is constant."""
    shape = tuple(map(grid.get, axes, stored.shape, strict=True))
    if shape == stored.shape:
        return stored

    def read(index: Index) -> np.ndarray:
        within, result_shape = [], []
        for entry, length, stored_length in zip(index, shape, stored.shape, strict=True):
            chosen = np.arange(length)[entry]
            result_shape += chosen.shape
            only_point = slice(None) if chosen.ndim else 0
            within.append(entry if length == stored_length else only_point)
        return np.broadcast_to(stored.read(tuple(within)), result_shape)

    return dataclasses.replace(stored, shape=shape, read=read)
