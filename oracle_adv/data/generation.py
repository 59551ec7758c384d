"""Solving a batch that may fill much of the memory, to save it as pairs."""

from pathlib import Path

import numpy as np
from jaxtyping import Array, PyTree

from ..core import trees
from ..core.batches import as_batch
from ..core.rounding_log import check_results
from ..execution.chunks import explaining_scalar_samples, map_samples
from ..execution.devices import Devices
from ..execution.snapshots import values_only
from ..execution.tracing import trace_scope
from ..oracles.labels import Labelled, label_one
from ..oracles.paid import solving_every_input
from ..oracles.protocol import AbstractOracle, prepare
from ..storage.pairs import write_rows


@trace_scope()
def label_on_host(oracle: AbstractOracle, xs: PyTree[np.ndarray], devices: Devices) -> Labelled:
    """Does what `label` does, but holds the batch and its results only once, as NumPy arrays.

    The result's `model_inputs` is `None` unless they differ in shape from `xs`.
    """
    xs = as_batch(xs, "xs")
    with explaining_scalar_samples(xs), values_only(xs), solving_every_input():
        oracle = prepare(oracle, xs)
    pairs = map_samples(_label_for_file, oracle, xs, chunk_size=None, devices=devices, on_host=True)
    check_results(oracle, pairs.status)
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


def _label_for_file(oracle: AbstractOracle, x: PyTree[Array]) -> Labelled:
    pair = label_one(oracle, x)
    if trees.shapes(pair.model_inputs) == trees.shapes(x):
        return trees.replace(pair, model_inputs=None)
    return pair
