"""Converting and checking the batches that users pass in."""

import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, PyTree

from . import trees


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


def as_batch(batch: PyTree, name: str) -> PyTree[Array]:
    """Converts and checks a user's batch. Values that are traced are left to the status."""
    traced = trees.is_traced(batch)
    with jax.ensure_compile_time_eval():
        batch = trees.as_floats(batch, name)
    size = batch_size(batch, name)
    if not traced:
        for leaf in jax.tree.leaves(batch):
            finite = np.isfinite(np.asarray(leaf)).reshape(size, -1).all(axis=1)
            refuse_samples(~finite, f"`{name}` contains NaN or infinity")
    return batch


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


def refuse_samples(bad: Bool[ArrayLike, " batch"], cause: str) -> None:
    """Raises if any sample is bad, naming the first."""
    (indices,) = np.nonzero(np.asarray(bad))
    if indices.size:
        others = f" and {indices.size - 1} more" if indices.size > 1 else ""
        raise ValueError(f"{cause}, in sample {indices[0]}{others}.")
