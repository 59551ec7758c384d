"""Batches as an `.npz` file that `load_dataset` reads back."""

import zipfile
from pathlib import Path
from typing import IO

import jax
import numpy as np
from jaxtyping import Int, PyTree

from .atomic import open_atomically

FORMAT_VERSION = 1
_BLOCK_BYTES = 2**20


def write_arrays(path: Path, **batches: PyTree) -> None:
    """Writes each batch under its keyword, and the leaves of a pytree as `keyword/leaf`."""
    with open_atomically(path) as file:
        np.savez(file, allow_pickle=False, format_version=FORMAT_VERSION, **_named_arrays(batches))


def write_rows(path: Path, batches: dict[str, PyTree], rows: Int[np.ndarray, " rows"]) -> None:
    """Writes the same file as `write_arrays`, but with only the given rows of each batch.

    They are gathered a block at a time, so that no batch is ever copied whole.
    """
    with open_atomically(path) as file, zipfile.ZipFile(file, "w") as archive:
        with archive.open("format_version.npy", "w") as member:
            np.lib.format.write_array(member, np.array(FORMAT_VERSION))
        for name, array in _named_arrays(batches).items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                _write_npy(member, array, rows)


def _named_arrays(batches: dict[str, PyTree]) -> dict[str, np.ndarray]:
    return {
        jax.tree_util.keystr(key_path, simple=True, separator="/"): np.asarray(leaf)
        for key_path, leaf in jax.tree.leaves_with_path(batches)
    }


def _write_npy(file: IO[bytes], array: np.ndarray, rows: Int[np.ndarray, " rows"]) -> None:
    header = {
        "descr": np.lib.format.dtype_to_descr(array.dtype),
        "fortran_order": False,
        "shape": (len(rows), *array.shape[1:]),
    }
    np.lib.format.write_array_header_1_0(file, header)
    block_length = max(1, _BLOCK_BYTES // max(1, array[:1].nbytes))
    for start in range(0, len(rows), block_length):
        file.write(array[rows[start : start + block_length]].tobytes())
