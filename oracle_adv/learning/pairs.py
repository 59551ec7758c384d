"""Solved pairs with the model's predictions, and those that the user or a store already has."""

import collections
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, PyTree

from ..core import integers, trees
from ..core.batches import as_rows, batch_size, finite_rows, sample_size
from ..core.errors import Argument, ArgumentError, ArgumentTypeError
from ..core.status import Solution
from ..data.dataset import Dataset
from ..execution.chunks import map_samples
from ..oracles import tasks
from ..oracles.error_operator import ErrorOperator, Evaluation
from ..oracles.paid import stored_pairs

_MOST_PAIRS = 4096
_MOST_ENTRIES = 2**26


class Pairs(NamedTuple):
    """What a stand-in learns from. Each field is a batch on the host."""

    inputs: PyTree[np.ndarray]
    predictions: PyTree[np.ndarray]
    targets: PyTree[np.ndarray]

    @staticmethod
    def of(evaluations: Evaluation) -> Pairs:
        """The pairs of those evaluations in a batch that succeeded."""
        pairs = Pairs(evaluations.input, evaluations.prediction, evaluations.target)
        return trees.take(pairs, np.asarray(evaluations.status) == 0)

    @property
    def size(self) -> int:
        return len(jax.tree.leaves(self.inputs)[0])

    @property
    def residuals(self) -> PyTree[np.ndarray]:
        """The predictions minus the targets, in physical units."""
        return jax.tree.map(np.subtract, self.predictions, self.targets)


def rows_of(batch: PyTree[np.ndarray]) -> Float[np.ndarray, "batch size"]:
    """`as_rows`, for a batch that may be empty."""
    leaves = jax.tree.leaves(batch)
    if len(leaves[0]):
        return as_rows(batch)
    return np.zeros((0, sum(int(np.prod(leaf.shape[1:])) for leaf in leaves)))


def check_given_pairs(given: Any, error: ErrorOperator, xs: PyTree) -> tuple | None:
    """The user's `pairs` as two NumPy batches, whose inputs are shaped like `xs`."""
    if given is None:
        return None
    if isinstance(given, Dataset):
        given = (given.inputs, given.outputs)
    if not isinstance(given, tuple | list) or len(given) != 2 or given[1] is None:
        raise ArgumentTypeError(
            Argument("pairs"), " must be `(inputs, outputs)`, or a `Dataset` that has outputs."
        )
    if not tasks.model_reads_input(error.oracle):
        raise ArgumentError(
            Argument("pairs"), " cannot be used where the solver makes the model's input."
        )
    given = jax.tree.map(np.asarray, tuple(given))
    batch_size(given, "pairs")
    _check_like(given[0], xs, "inputs")
    return given


def earlier_evaluations(
    error: ErrorOperator,
    given: tuple | None,
    clean: Evaluation,
    *,
    chunk_size: int | None,
    stored: Iterable[tuple] | None = None,
) -> Evaluation | None:
    """The model at the pairs of the user and of the oracle's store. It solves nothing.

    Pairs that failed are left out. Of very many, only the last are taken.

    Args:
        error: The model and the oracle.
        given: From `check_given_pairs`.
        clean: The evaluations at the clean inputs, whose shapes the pairs must have.
        chunk_size: How many pairs one core takes at once.
        stored: Which pairs of the store to take. The default is all.
    """
    like = (clean.input, clean.target)
    sample = trees.take(like, 0)
    most = max(1, min(_MOST_PAIRS, _MOST_ENTRIES // sample_size(like)))

    batches = []
    stored = stored_pairs(error.oracle, sample) if stored is None else stored
    if latest := collections.deque(stored, maxlen=most):
        batches.append(trees.stack(latest))
    if given is not None:
        _check_like(given[1], clean.target, "outputs")
        batches.append(given)
    if not batches:
        return None

    pairs = trees.take(trees.concatenate(batches), slice(-most, None))
    inputs, outputs = jax.tree.map(lambda leaf, model: leaf.astype(model.dtype), pairs, like)
    if clean.scale is not None:  # An infinite scale marks the entries that may be missing.
        outputs = jax.tree.map(
            lambda leaf, scale: np.where(np.isinf(scale[:1]), 0, leaf), outputs, clean.scale
        )
    is_valid = finite_rows((integers.other_leaves(inputs), outputs))
    if not is_valid.any():
        return None
    inputs, outputs = trees.take((inputs, outputs), is_valid)
    return map_samples(_against, error, inputs, outputs, chunk_size=chunk_size, on_host=True)


def _check_like(batch: PyTree, like: PyTree, name: str) -> None:
    given, wanted = (trees.shapes(trees.take(each, 0)) for each in (batch, like))
    if given != wanted:
        raise ArgumentError(
            f"The {name} of ", Argument("pairs"), f" have shape {given}, but must have {wanted}."
        )


def _against(error: ErrorOperator, x: PyTree[Array], output: PyTree[Array]) -> Evaluation:
    return error.against(x, Solution(output))
