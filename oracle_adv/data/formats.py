"""One reader for each file format. Where the format allows, values are read only when needed."""

import contextlib
import dataclasses
import functools
import pickle
import zipfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..core.extras import require_extra
from ..storage.solves import is_store
from .contents import Contents, Index, StoredArray
from .conventions import apply_conventions
from .labelled import is_zarr, open_netcdf, open_zarr
from .stores import arrays_of_store

_PACKING = ("scale_factor", "add_offset", "_FillValue", "missing_value", "_Unsigned")


@contextlib.contextmanager
def open_file(path: Path) -> Iterator[Contents]:
    """Opens a file with the reader for its suffix. Its arrays can be read until the block ends."""
    if is_store(path):
        arrays = arrays_of_store(path)
        yield Contents(path, {name: _in_memory(array) for name, array in arrays.items()})
        return
    reader = open_zarr if is_zarr(path) else READERS[path.suffix.lower()]
    with contextlib.ExitStack() as open_files:
        with errors_name(path):
            contents = apply_conventions(reader(path, open_files))
        arrays = {name: _checked(path, name, stored) for name, stored in contents.arrays.items()}
        yield dataclasses.replace(contents, arrays=arrays)


def _checked(path: Path, name: str, stored: StoredArray) -> StoredArray:
    """The array, with the checks that can be made only once its values are read."""

    def read(index: Index) -> np.ndarray:
        with errors_name(path):
            values = stored.read(index)
        if values.dtype.kind not in "biuf":
            raise ValueError(
                f"{name!r} in {path} has dtype {values.dtype}, but must hold real numbers. Save "
                "the real and the imaginary part of complex data as two arrays."
            )
        return values

    return dataclasses.replace(stored, read=read)


@contextlib.contextmanager
def errors_name(path: Path) -> Iterator[None]:
    """Adds the path to errors. Each library has its own ways to refuse a file, and few name it."""
    try:
        yield
    except ImportError, PermissionError, MemoryError:
        raise
    except Exception as error:
        raise ValueError(f"{path} cannot be read as a {path.suffix} file. {error}") from error


def _select(array: np.ndarray, index: Index) -> np.ndarray:
    # NumPy moves axes when a list and an integer meet in one index, so the list is applied last.
    view = array[tuple(slice(None) if isinstance(entry, list) else entry for entry in index)]
    remaining = [entry for entry in index if not isinstance(entry, int)]
    lists = tuple(entry if isinstance(entry, list) else slice(None) for entry in remaining)
    return np.asarray(view[lists])


def _in_memory(array: np.ndarray) -> StoredArray:
    return StoredArray(array.shape, functools.partial(_select, array))


def _loaded_on_first_use(shape: tuple[int, ...], load: Callable[[], np.ndarray]) -> StoredArray:
    """An array of a format that can only load it whole."""
    load_once = functools.cache(load)
    return StoredArray(shape, lambda index: _select(load_once(), index))


def _open_npy(path: Path, _open_files: contextlib.ExitStack) -> Contents:
    return Contents(path, {"array": _in_memory(np.lib.format.open_memmap(path, mode="r"))})


def _open_npz(path: Path, open_files: contextlib.ExitStack) -> Contents:
    archive = open_files.enter_context(zipfile.ZipFile(path))

    def load(member: str) -> np.ndarray:
        with archive.open(member) as file:
            return np.lib.format.read_array(file, allow_pickle=False)

    arrays = {}
    for member in archive.namelist():
        shape = _npz_member_shape(archive, member)
        if shape is not None:
            name = member.removesuffix(".npy")
            arrays[name] = _loaded_on_first_use(shape, functools.partial(load, member))
    if archive.namelist() and not arrays:
        raise ValueError("It holds Python objects, which are never loaded. Save plain arrays.")
    return Contents(path, arrays)


def _npz_member_shape(archive: zipfile.ZipFile, member: str) -> tuple[int, ...] | None:
    """The shape in a member's header, or `None` if the member is not a plain array."""
    with archive.open(member) as file:
        try:
            if np.lib.format.read_magic(file) == (1, 0):
                shape, _, dtype = np.lib.format.read_array_header_1_0(file)
            else:
                shape, _, dtype = np.lib.format.read_array_header_2_0(file)
        except ValueError:
            return None
    return None if dtype.hasobject else shape


def _open_hdf5(path: Path, open_files: contextlib.ExitStack) -> Contents:
    h5py = require_extra("h5py", "data", "Reading HDF5 and MATLAB v7.3 files")
    file = open_files.enter_context(h5py.File(path, "r"))
    arrays = {}

    def visit(name: str, node: Any) -> None:
        # MATLAB keeps the contents of its cells under names that start with "#".
        if not isinstance(node, h5py.Dataset) or name.startswith("#") or node.shape is None:
            return
        matlab_class = node.attrs.get("MATLAB_class")
        if matlab_class is None:
            arrays[name] = _from_hdf5(node)
        elif matlab_class not in (b"char", b"cell"):
            arrays[name] = _from_matlab(node, is_boolean=matlab_class == b"logical")

    file.visititems(visit)
    return Contents(path, arrays, dict(file.attrs))


def _from_hdf5(dataset: Any) -> StoredArray:
    """An HDF5 dataset. Its values may be packed as the CF conventions of NetCDF describe."""

    def read(index: Index) -> np.ndarray:
        stored = np.asarray(dataset[index])
        packing = {name: dataset.attrs[name] for name in _PACKING if name in dataset.attrs}
        if not packing:
            return stored
        xarray = require_extra("xarray", "data", "Reading packed values")
        packed = xarray.Dataset({"values": ("entry", stored.ravel(), packing)})
        return xarray.decode_cf(packed)["values"].to_numpy().reshape(stored.shape)

    return StoredArray(dataset.shape, read, attributes=dataset.attrs)


def _from_matlab(dataset: Any, is_boolean: bool) -> StoredArray:
    """An HDF5 dataset from MATLAB, which reverses the axes and stores booleans as integers."""

    def read(index: Index) -> np.ndarray:
        return np.asarray(dataset[index[::-1]], bool if is_boolean else None).T

    return StoredArray(dataset.shape[::-1], read)


def _open_mat(path: Path, open_files: contextlib.ExitStack) -> Contents:
    import scipy.io  # It is slow to import, and only this format needs it.

    major_version, _ = scipy.io.matlab.matfile_version(path)
    if major_version == 2:  # What MATLAB calls v7.3.
        return _open_hdf5(path, open_files)

    def load(name: str, matlab_class: str) -> np.ndarray:
        # MATLAB may store doubles as small integers. SciPy's `mat_dtype` would restore them, but
        # it also drops imaginary parts.
        array = scipy.io.loadmat(path, variable_names=name)[name]
        if np.iscomplexobj(array):
            return array
        return array.astype(bool if matlab_class == "logical" else matlab_class, copy=False)

    arrays = {
        name: _loaded_on_first_use(shape, functools.partial(load, name, matlab_class))
        for name, shape, matlab_class in scipy.io.whosmat(path)
        if matlab_class not in ("char", "cell", "struct", "sparse", "object")
    }
    return Contents(path, arrays)


def _open_torch(path: Path, _open_files: contextlib.ExitStack) -> Contents:
    torch = require_extra("torch", "torch", "Reading `.pt` files")
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise ValueError(
            "It holds more than tensors and numbers, and other objects are never loaded. Save a "
            "dictionary of tensors."
        ) from error
    arrays = {}

    def visit(name: str, node: Any) -> None:
        if isinstance(node, Mapping | list | tuple):
            children = node.items() if isinstance(node, Mapping) else enumerate(node)
            for key, child in children:
                visit(f"{name}/{key}".removeprefix("/"), child)
        elif isinstance(node, torch.Tensor):
            tensor = node.float() if node.dtype == torch.bfloat16 else node  # NumPy lacks it.
            arrays[name or "array"] = _in_memory(tensor.numpy(force=True))
        elif isinstance(node, int | float):
            arrays[name] = _in_memory(np.array(node))

    visit("", saved)
    return Contents(path, arrays)


READERS = {
    ".npy": _open_npy,
    ".npz": _open_npz,
    ".mat": _open_mat,
    ".pt": _open_torch,
    ".pth": _open_torch,
    ".h5": _open_hdf5,
    ".hdf5": _open_hdf5,
    ".hdf": _open_hdf5,
    ".nc": open_netcdf,
    ".nc4": open_netcdf,
    ".cdf": open_netcdf,
    ".zarr": open_zarr,
}
