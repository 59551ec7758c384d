"""Solving a batch that may fill much of the memory, to save it as pairs."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from jaxtyping import Array, PyTree

from ..core import trees
from ..core.batches import as_batch
from ..core.progress import progress_bar
from ..core.rounding_log import check_results
from ..execution.chunks import explaining_scalar_samples, map_samples
from ..execution.devices import Devices
from ..execution.snapshots import values_only
from ..execution.tracing import trace_scope
from ..oracles import tasks
from ..oracles.labels import Labelled, label_one
from ..oracles.paid import external_solvers, keeping_solves, solving_every_input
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


@contextlib.contextmanager
def showing_solves(oracle: AbstractOracle, num_inputs: int) -> Iterator[None]:
    """Shows a progress bar while a solver outside JAX labels so many inputs."""
    total = num_inputs * tasks.calls_per_solve(oracle)

    def update(num_calls: int) -> None:
        # What a store answers takes no time, so it must not enter the estimate of the time left.
        show(num_calls / max(1, total - ledger.num_recalled), solves=num_calls)

    with (
        progress_bar("Solving", show=bool(external_solvers(oracle))) as show,
        keeping_solves(oracle, on_solve=update, only_count=True) as ledger,
    ):
        yield
        show(1)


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
