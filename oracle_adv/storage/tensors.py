"""Pytrees as versioned safetensors files, for models and checkpoints."""

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy
from jaxtyping import PyTree

from .atomic import write_atomically

Tensors = dict[str, np.ndarray]


class FileKind(NamedTuple):
    """A kind of file, such as a model or a checkpoint.

    Attributes:
        key: The entry of the safetensors metadata that holds our header, as JSON.
        version: The format version that is written, and the newest that can be read.
        writer: The public function that writes such files, for error messages.
    """

    key: str
    version: int
    writer: str

    def write(self, path: str | os.PathLike, tree: PyTree, header: dict[str, Any]) -> None:
        """Replaces the file in one step. Each tensor is named by its path in the tree."""
        tensors = {name: _encode(leaf) for name, leaf in named_leaves(tree).items()}
        metadata = {self.key: json.dumps({"format_version": self.version, **header})}
        write_atomically(Path(path), safetensors.numpy.save(tensors, metadata))

    def read(self, path: str | os.PathLike) -> tuple[Tensors, dict[str, Any]]:
        """Reads the tensors and the header. It refuses a damaged, foreign or newer file."""
        try:
            with safetensors.safe_open(path, "numpy") as file:
                header = self.header(path, file.metadata() or {})
                names = file.keys()
                return {name: file.get_tensor(name) for name in names}, header
        except safetensors.SafetensorError as error:
            raise ValueError(f"{path} is cut short, or not a safetensors file: {error}") from error

    def header(self, path: str | os.PathLike, metadata: dict[str, str]) -> dict[str, Any]:
        """The header in a file's metadata. It refuses a foreign or newer file."""
        if self.key not in metadata:
            raise ValueError(f"{path} is a safetensors file, but `{self.writer}` did not write it.")
        header = json.loads(metadata[self.key])
        if header["format_version"] > self.version:
            raise ValueError(
                f"{path} has format version {header['format_version']}, and this release reads "
                f"up to {self.version}. Upgrade oracle-adv."
            )
        return header


def named_leaves(tree: PyTree) -> dict[str, Any]:
    """The leaves that a file stores, which are arrays and numbers, by their paths in the tree."""
    return {
        _name(key_path): leaf
        for key_path, leaf in jax.tree.leaves_with_path(tree)
        if eqx.is_array_like(leaf) or isinstance(leaf, jax.ShapeDtypeStruct)
    }


def restore(tensors: Tensors, like: PyTree, path: str | os.PathLike, what: str) -> Any:
    """Makes a copy of `like` whose arrays and numbers are a file's.

    Args:
        tensors: What was read from the file.
        like: A tree with the same paths and shapes as the one that was written.
        path: The file, for error messages.
        what: What error messages call `like`, such as "this run".
    """
    leaves = named_leaves(like)
    unmatched = sorted(leaves.keys() ^ tensors.keys())
    if unmatched:
        owner = what if unmatched[0] in leaves else "the file"
        raise ValueError(f"{path} does not fit {what}: only {owner} has `{unmatched[0]}`.")

    def fill(key_path: Any, leaf: Any) -> Any:
        name = _name(key_path)
        if name not in leaves:
            return leaf
        value = _decode(tensors[name], leaf)
        if np.shape(value) != np.shape(leaf):
            raise ValueError(
                f"`{name}` in {path} has shape {np.shape(value)}, but {what} needs "
                f"{np.shape(leaf)}."
            )
        if isinstance(leaf, bool | int | float | complex):
            return value.item()
        return np.array(value) if isinstance(leaf, np.ndarray) else jax.device_put(value)

    return jax.tree.map_with_path(fill, like)


def _name(key_path: Any) -> str:
    return jax.tree_util.keystr(key_path).removeprefix(".")


def _has_dtype(leaf: Any, kind: Any) -> bool:
    return jnp.issubdtype(getattr(leaf, "dtype", type(leaf)), kind)


def as_numpy(leaf: Any) -> np.ndarray:
    """Converts an array, a number or a random key to a NumPy array."""
    return np.asarray(jax.random.key_data(leaf) if _has_dtype(leaf, jax.dtypes.prng_key) else leaf)


def _encode(leaf: Any) -> np.ndarray:
    """A leaf as a real array. A complex one gains a leading axis for its two parts."""
    array = as_numpy(leaf)
    parts = np.stack([np.real(array), np.imag(array)]) if np.iscomplexobj(array) else array
    return np.asarray(parts, order="C")


def _decode(array: np.ndarray, like: Any) -> Any:
    """The inverse of `_encode`, for a leaf of the same kind as `like`."""
    if _has_dtype(like, jax.dtypes.prng_key):
        return jax.random.wrap_key_data(jnp.asarray(array), impl=jax.random.key_impl(like))
    if _has_dtype(like, jnp.complexfloating) and array.shape[:1] == (2,):
        return array[0] + 1j * array[1]
    return array
