"""The arrays in a file, by name, read only when they are sliced."""

import contextlib
import dataclasses
import functools
import pickle
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..core.extras import require_extra


@dataclasses.dataclass(frozen=True)
class Stored:
    """One array, with its axes in the order that its author saw."""

    shape: tuple[int, ...]
    read: Callable[[tuple], np.ndarray]  # From one slice, integer or sorted list for each axis.

    def whole(self) -> np.ndarray:
        """All of it."""
        return self.read((slice(None),) * len(self.shape))


@dataclasses.dataclass(frozen=True)
class Contents:
    """A file's arrays. Single numbers count as attributes too."""

    path: Path
    arrays: dict[str, Stored]
    attributes: dict[str, Any] = dataclasses.field(default_factory=dict)

    def number(self, name: str) -> float | None:
        """A single number of the file, if it has one of that name."""
        stored = self.arrays.get(name)
        value = (
            stored.whole() if stored and np.prod(stored.shape) == 1 else self.attributes.get(name)
        )
        return None if value is None else float(np.ravel(value)[0])

    def vector(self, name: str) -> np.ndarray | None:
        """A list of coordinates, if it has one of that name."""
        stored = self.arrays.get(name)
        is_list = stored and max(stored.shape, default=0) == np.prod(stored.shape)
        return np.ravel(stored.whole()).astype(float) if stored and is_list else None

    def error(self, problem: str) -> ValueError:
        """An error that also lists what the file holds."""
        listed = [f"{name!r} {stored.shape}" for name, stored in self.arrays.items()]
        listed = listed or ["no plain arrays of numbers"]
        more = f" and {len(listed) - 20} more" * (len(listed) > 20)
        return ValueError(f"{problem} {self.path} holds {', '.join(listed[:20])}{more}.")


def _in_memory(array: Any) -> Stored:
    return Stored(tuple(array.shape), lambda index: _index(array, index))


def _index(array: Any, index: tuple) -> np.ndarray:
    # NumPy moves axes when a list and an integer meet in one index, so take the list apart.
    view = array[tuple(slice(None) if isinstance(i, list) else i for i in index)]
    kept = [i for i in index if not isinstance(i, int)]
    return np.asarray(view[tuple(i if isinstance(i, list) else slice(None) for i in kept)])


def _npy(path: Path, _: contextlib.ExitStack) -> Contents:
    return Contents(path, {"array": _in_memory(np.lib.format.open_memmap(path, mode="r"))})


def _npz(path: Path, stack: contextlib.ExitStack) -> Contents:
    file = stack.enter_context(np.lib.npyio.NpzFile(path, allow_pickle=False))  # pyright: ignore
    arrays = {}
    for name in file.files:
        with contextlib.suppress(ValueError):  # Python objects, which only a pickle could load.
            arrays[name] = _in_memory(file[name])
    if file.files and not arrays:
        raise ValueError("It holds Python objects, which are never loaded. Save plain arrays.")
    return Contents(path, arrays)


def _hdf5(path: Path, stack: contextlib.ExitStack) -> Contents:
    h5py = require_extra("h5py", "data", "Reading HDF5 and MATLAB v7.3 files")
    file, arrays = stack.enter_context(h5py.File(path, "r")), {}

    def visit(name: str, node: Any) -> None:
        if not isinstance(node, h5py.Dataset) or name.startswith("#") or node.shape is None:
            return
        if (kind := node.attrs.get("MATLAB_class")) is None:
            arrays[name] = Stored(node.shape, lambda index: np.asarray(node[index]))
        elif kind not in (b"char", b"cell"):  # MATLAB reverses the axes, and has no booleans.
            dtype = bool if kind == b"logical" else None
            arrays[name] = Stored(
                node.shape[::-1], lambda index: np.asarray(node[index[::-1]], dtype).T
            )

    file.visititems(visit)
    return Contents(path, arrays, dict(file.attrs))


def _mat(path: Path, stack: contextlib.ExitStack) -> Contents:
    import scipy.io

    if scipy.io.matlab.matfile_version(path)[0] == 2:
        return _hdf5(path, stack)
    load = functools.cache(
        lambda name: scipy.io.loadmat(path, variable_names=name, mat_dtype=True)[name]
    )
    arrays = {
        name: Stored(shape, lambda index, name=name: _index(load(name), index))
        for name, shape, kind in scipy.io.whosmat(path)
        if kind not in ("char", "cell", "struct", "sparse", "object")
    }
    return Contents(path, arrays)


def _torch(path: Path, _: contextlib.ExitStack) -> Contents:
    torch = require_extra("torch", "torch", "Reading `.pt` files")
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise ValueError(
            "It holds more than tensors and numbers, and other objects are never loaded. Save a "
            "dictionary of tensors."
        ) from error

    def walk(name: str, node: Any) -> Iterator[tuple[str, Stored]]:
        if isinstance(node, Mapping | list | tuple):
            for key, part in node.items() if isinstance(node, Mapping) else enumerate(node):
                yield from walk(f"{name}/{key}".removeprefix("/"), part)
        elif isinstance(node, torch.Tensor):
            node = node.float() if node.dtype == torch.bfloat16 else node
            yield name or "array", _in_memory(node.numpy(force=True))
        elif isinstance(node, int | float):
            yield name, _in_memory(np.array(node))

    return Contents(path, dict(walk("", saved)))


_READERS = {
    **{".npy": _npy, ".npz": _npz, ".mat": _mat},
    **{".pt": _torch, ".pth": _torch},
    **{".h5": _hdf5, ".hdf5": _hdf5, ".hdf": _hdf5},
}


@contextlib.contextmanager
def open_file(path: Path) -> Iterator[Contents]:
    """The contents of a file, by its suffix."""
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}.")
    if (reader := _READERS.get(path.suffix.lower())) is None:
        raise ValueError(f"{path} must end in one of {', '.join(_READERS)}.")
    with contextlib.ExitStack() as stack:
        with _naming(path):
            contents = reader(path, stack)
        arrays = {
            name: Stored(stored.shape, _naming(path)(stored.read))
            for name, stored in contents.arrays.items()
        }
        yield dataclasses.replace(contents, arrays=arrays)


@contextlib.contextmanager
def _naming(path: Path) -> Iterator[None]:
    """Each library has its own ways to refuse a file, and few of them name it."""
    try:
        yield
    except (ImportError, PermissionError, MemoryError):
        raise
    except Exception as error:
        raise ValueError(f"{path} cannot be read as a {path.suffix} file. {error}") from error
