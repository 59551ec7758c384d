"""Converting and checking the batches that users pass in."""

from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding
from jaxtyping import Array, ArrayLike, Bool, Float, PyTree

from . import integers, trees
from .precision import check_batch


def batch_size(batch: PyTree[Array], name: str) -> int:
    """The length of the leading axis, which all leaves must share."""
    sizes = {leaf.shape[0] if leaf.ndim else None for leaf in jax.tree.leaves(batch)}
    size = sizes.pop() if len(sizes) == 1 else None
    if size is None:
        raise ValueError(
            f"`{name}` needs a leading batch axis that all its arrays share, but has shape "
            f"{trees.shapes(batch)}."
        )
    if size == 0:
        raise ValueError(f"`{name}` is an empty batch.")
    return size


def sample_size(batch: PyTree[Array]) -> int:
    """The number of entries in one sample of a batch."""
    return sum(leaf.size // len(leaf) for leaf in jax.tree.leaves(batch))


def num_floats(batch: PyTree[Array]) -> int:
    """The number of floating-point entries in one sample of a batch. Only those can change."""
    return sample_size(integers.other_leaves(batch))


def as_batch(batch: PyTree, name: str) -> PyTree[Array]:
    """Converts and checks a user's batch. Values that are traced are left to the status.

    A NumPy batch stays on the host, and is not copied if it has a dtype that JAX computes in.
    Float64 that has to be rounded is refused if that would destroy its signal.
    """
    batch = jax.tree.map(_as_array, batch)
    check_batch(batch, name)
    integers.check_range(batch, name)
    batch = jax.tree.map(_in_jax_dtype, batch)
    trees.check_floats(batch, name)
    batch_size(batch, name)
    if not trees.is_traced(batch):
        refuse_samples(~finite_rows(batch), f"`{name}` contains NaN or infinity")
    return batch


def _as_array(leaf: Any) -> Array | np.ndarray:
    if trees.is_traced(leaf):
        return leaf
    if isinstance(leaf, jax.Array) and not isinstance(leaf.sharding, NamedSharding):
        return leaf
    # An array that is sharded over a user's mesh comes to the host, since we deal out the samples.
    return np.asarray(leaf)


def _in_jax_dtype(leaf: Array | np.ndarray) -> Array | np.ndarray:
    if not isinstance(leaf, np.ndarray):
        return leaf
    with np.errstate(over="ignore"):  # What overflows is refused as infinite.
        return leaf.astype(jax.dtypes.canonicalize_dtype(leaf.dtype.newbyteorder("=")), copy=False)


def finite_rows(batch: PyTree) -> Bool[np.ndarray, " batch"]:
    """Which samples of a concrete batch hold neither NaN nor infinity."""

    def is_finite(leaf: np.ndarray) -> Bool[np.ndarray, " batch"]:
        # The extremes show any NaN or infinity, with no temporary as large as the batch.
        axes = tuple(range(1, leaf.ndim))
        with np.errstate(invalid="ignore"):
            return np.isfinite(leaf.min(axes, initial=0)) & np.isfinite(leaf.max(axes, initial=0))

    return np.all([is_finite(np.asarray(leaf)) for leaf in jax.tree.leaves(batch)], axis=0)


def as_batch_like(batch: PyTree, xs: PyTree[Array], name: str) -> PyTree[Array]:
    """Converts and checks a batch that must be shaped like the inputs."""
    batch = as_batch(batch, name)
    if trees.shapes(batch) != trees.shapes(xs):
        raise ValueError(
            f"`{name}` has shape {trees.shapes(batch)}, but `xs` has {trees.shapes(xs)}."
        )
    return jax.tree.map(lambda leaf, x: leaf.astype(x.dtype), batch, xs)


def as_rows(batch: PyTree) -> Float[np.ndarray, "batch size"]:
    """A concrete batch as a float64 matrix, with all the entries of one sample in each row."""
    leaves = jax.tree.leaves(batch)
    return np.hstack([np.reshape(leaf, (len(leaf), -1)) for leaf in leaves], dtype=float)


def as_row(sample: PyTree) -> Float[np.ndarray, " size"]:
    """All the entries of one concrete sample, as a float64 vector."""
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(sample)], dtype=float)


def refuse_samples(bad: Bool[ArrayLike, " batch"], cause: str) -> None:
    """Raises if any sample is bad, naming the first."""
    (indices,) = np.nonzero(np.asarray(bad))
    if indices.size:
        others = f" and {indices.size - 1} more" if indices.size > 1 else ""
        raise ValueError(f"{cause}, in sample {indices[0]}{others}.")
