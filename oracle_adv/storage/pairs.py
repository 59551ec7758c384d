"""Batches as an `.npz` file that `load_dataset` reads back."""

import io
from pathlib import Path
from typing import Any

import jax
import numpy as np

from .atomic import write_atomically

FORMAT_VERSION = 1


def write_arrays(path: Path, **batches: Any) -> None:
    """Writes each under its name, and the leaves of a pytree as `name/leaf`."""
    arrays = {
        jax.tree_util.keystr(key_path, simple=True, separator="/"): np.asarray(leaf)
        for key_path, leaf in jax.tree.leaves_with_path(batches)
    }
    content = io.BytesIO()
    np.savez(content, allow_pickle=False, format_version=FORMAT_VERSION, **arrays)
    write_atomically(path, content.getvalue())
