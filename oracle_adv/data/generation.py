"""Solving a batch that may fill much of the memory, to save it as pairs."""

import itertools
from pathlib import Path

import jax
import numpy as np
from jaxtyping import Array, Bool, PyTree

from ..core import trees
from ..core.batches import as_batch, batch_size, refuse_samples
from ..execution.chunks import default_chunk_size, map_samples
from ..execution.cores import count_workers
from ..execution.devices import Devices, as_mesh, count
from ..external.host import calls_host
from ..oracles.labels import Labelled, label_one
from ..oracles.protocol import AbstractOracle
from ..storage.pairs import write_rows

_MIN_SLICE_BYTES = 4 * 2**20
_MIN_CHUNKS_PER_WORKER = 4  # Workers wait for the slowest at the end of each slice.


def label_on_host(oracle: AbstractOracle, xs: PyTree[np.ndarray], devices: Devices) -> Labelled:
    """Does what `label` does, but holds the batch and its results only once, as NumPy arrays.

    The result's `model_inputs` is `None` unless they differ in shape from `xs`.
    """
    slices = _slices(oracle, xs, devices)
    # All are checked before any is solved, and an error gives the sample's number in the batch.
    finite = np.concatenate([_is_finite(trees.take(xs, rows)) for rows in slices])
    refuse_samples(~finite, "The inputs contain NaN or infinity")

    def label_slice(rows: slice) -> Labelled:
        inputs = as_batch(trees.take(xs, rows), "xs")
        pairs = map_samples(_label_for_file, oracle, inputs, chunk_size=None, devices=devices)
        return jax.device_get(pairs)

    first, *others = slices
    head = label_slice(first)
    if not others:
        return head
    size = batch_size(xs, "xs")
    pairs = jax.tree.map(lambda leaf: np.empty((size, *leaf.shape[1:]), leaf.dtype), head)
    trees.put(pairs, first, head)
    del head
    for rows in others:
        trees.put(pairs, rows, label_slice(rows))
    return pairs


def save_pairs(path: Path, xs: PyTree[np.ndarray], pairs: Labelled) -> None:
    """Writes the pairs that were solved, each with its index in the batch."""
    batches = {
        "inputs": xs,
        "model_inputs": pairs.model_inputs,
        "outputs": pairs.labels,
        "sample": np.arange(len(pairs.status)),
    }
    write_rows(path, batches, rows=np.flatnonzero(pairs.ok))


def _is_finite(xs: PyTree[np.ndarray]) -> Bool[np.ndarray, " batch"]:
    """Which samples are finite in the precision that JAX will give them."""
    leaves = jax.tree.leaves(trees.as_floats(xs, "xs"))
    return np.all([np.isfinite(leaf).reshape(len(leaf), -1).all(axis=1) for leaf in leaves], axis=0)


def _label_for_file(oracle: AbstractOracle, x: PyTree[Array]) -> Labelled:
    pair = label_one(oracle, x)
    if trees.shapes(pair.model_inputs) == trees.shapes(x):
        return trees.replace(pair, model_inputs=None)
    return pair


def _slices(oracle: AbstractOracle, xs: PyTree[np.ndarray], devices: Devices) -> list[slice]:
    """Cuts the batch into slices that are small, yet keep every core or device busy."""
    size = batch_size(xs, "xs")
    if calls_host(oracle):
        # A solver outside JAX names a failed sample by its place in the batch that it was given.
        return [slice(size)]
    workers = max(count_workers(), count(as_mesh(devices)))
    samples_per_round = workers * default_chunk_size(xs)
    sample_bytes = sum(leaf[:1].nbytes for leaf in jax.tree.leaves(xs))
    rounds = max(_MIN_CHUNKS_PER_WORKER, _MIN_SLICE_BYTES // (samples_per_round * sample_bytes))
    length = rounds * samples_per_round
    # The last slice takes the remainder too. A short one would be compiled for smaller chunks.
    starts = [index * length for index in range(max(1, size // length))]
    return [slice(start, stop) for start, stop in itertools.pairwise([*starts, size])]
