"""NetCDF and Zarr through xarray, which unpacks values and gives each axis its name."""

import contextlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from ..core.extras import require_extra
from .contents import Contents, StoredArray

_DIMENSIONS = {
    "s": "sample batch run member ensemble realization realisation trajectory simulation case",
    "t": "t time valid_time step frame",
    "c": "channel component variable field species",
}
_LETTERS = {name: letter for letter, names in _DIMENSIONS.items() for name in names.split()}
_GEOGRAPHIC = ("lat", "latitude", "lon", "longitude", "lev", "level", "depth", "height")


def is_zarr(path: Path) -> bool:
    """Whether a folder is a Zarr group, in either version of that format."""
    return (path / "zarr.json").is_file() or (path / ".zgroup").is_file()


def open_netcdf(path: Path, open_files: contextlib.ExitStack) -> Contents:
    require_extra("h5netcdf", "data", "Reading NetCDF files")
    h5py = require_extra("h5py", "data", "Reading NetCDF files")
    # NetCDF-4 is HDF5, and SciPy reads the classic format.
    return _open(path, open_files, engine="h5netcdf" if h5py.is_hdf5(path) else "scipy")


def open_zarr(path: Path, open_files: contextlib.ExitStack) -> Contents:
    require_extra("zarr", "data", "Reading Zarr folders")
    return _open(path, open_files, engine="zarr", consolidated=False)


def _open(path: Path, open_files: contextlib.ExitStack, **options: Any) -> Contents:
    xarray = require_extra("xarray", "data", "Reading NetCDF and Zarr")
    # Times stay numbers in the file's units, and the bounds of cells count as coordinates.
    options |= {"decode_times": False, "decode_timedelta": False, "decode_coords": "all"}
    if options["engine"] == "scipy":  # The classic format has no groups.
        groups = {"": xarray.open_dataset(path, **options)}
    else:
        groups = xarray.open_groups(path, **options)
    arrays, state, time_axes = {}, [], []
    geographic = _geographic_order(groups.values())
    for group, dataset in groups.items():
        open_files.callback(dataset.close)
        for key, variable in dataset.variables.items():
            name = f"{group}/{key}".lstrip("/")
            axes = _axes_of(variable.dims, geographic)
            if key in dataset.data_vars:
                arrays[name] = _lazily(variable, axes)
                if "t" in axes:
                    state.append(name)
            elif "s" in axes and key not in dataset.dims:  # A parameter of each sample.
                arrays[name] = _lazily(variable, axes)
            elif axes == "t" and key in dataset.dims and variable.dtype.kind in "iuf":
                time_axes.append(variable.to_numpy().astype(float))
    return Contents(
        path,
        arrays,
        state=state[0] if len(state) == 1 else tuple(state) or None,
        times=time_axes[0] if len(time_axes) == 1 else None,
        geographic=geographic,
    )


def _geographic_order(datasets: Iterable[Any]) -> tuple[str, ...]:
    """The geographic dimensions, in the order of the first variable that has the most of them."""
    orders = [
        [name for name in map(str.lower, map(str, variable.dims)) if name in _GEOGRAPHIC]
        for dataset in datasets
        for variable in dataset.data_vars.values()
    ]
    longest_first = sorted(orders, key=len, reverse=True)
    return tuple(dict.fromkeys(name for order in longest_first for name in order))


def _lazily(variable: Any, axes: str) -> StoredArray:
    return StoredArray(variable.shape, lambda index: np.asarray(variable[index]), axes=axes)


def _axes_of(dimensions: tuple[str, ...], geographic: tuple[str, ...]) -> str:
    """A letter for each dimension, or `?` if its name does not tell its meaning."""
    names = [str(dimension).lower() for dimension in dimensions]
    # Axes called x, y and z are put in that order. Geographic ones are put in one order for
    # the whole file, so that a variable that is stored transposed still lines up with the others.
    spare = [letter for letter in "xyz" if letter not in names]
    own = [name for name in geographic if name in names]
    geographic_letters = dict(zip(own, spare, strict=False))
    letters = []
    for name in names:
        if name in ("x", "y", "z"):
            letter = name
        elif name in _GEOGRAPHIC:
            letter = geographic_letters.get(name, "?")
        else:
            letter = _LETTERS.get(name) or _LETTERS.get(name.removesuffix("s"), "?")
        letters.append("?" if letter != "c" and letter in letters else letter)
    return "".join(letters)
