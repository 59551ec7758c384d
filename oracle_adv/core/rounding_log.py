"""Watching the float64 results of code outside JAX, which are rounded on their way in.

They arrive a few at a time, inside a compiled program. One result cannot tell whether an output's
variation is lost, and an exception cannot leave that program in good order. So the results are
noted as they come, and judged when the batch is done.
"""

import threading
from collections.abc import Hashable

import jax
import numpy as np
from jax.core import Tracer
from jax.typing import DTypeLike
from jaxtyping import ArrayLike, Float, Int, PyTree

from .precision import Summary, is_narrowed, refusal
from .status import Status

_LARGE_OFFSET = 128  # An output this many times its range spends 7 of float32's 24 bits on it.
_LOCK = threading.Lock()  # One for all logs, so that an oracle can be copied.


class RoundingLog:
    """What a solver or a model outside JAX has returned.

    It keeps what earlier batches showed. So an output that is known to vary is not refused for a
    later batch of inputs that lie close together.

    Args:
        noise: The solver's relative tolerance. Variation below it may be lost.
    """

    def __init__(self, noise: float = 0.0):
        self.noise = noise
        self._summaries: dict[Hashable, Summary] = {}
        self._latest: dict[str, Summary] = {}  # Those of the latest results, by their names.

    def note(self, results: PyTree[np.ndarray], dtype: DTypeLike) -> None:
        """Takes in a batch of results, before they are rounded to `dtype`."""
        with _LOCK:
            self._latest = {}
            for path, leaf in jax.tree.leaves_with_path(results):
                if is_narrowed(leaf, dtype):
                    name = "output" + jax.tree_util.keystr(path)
                    key = (name, leaf.shape[1:], np.dtype(dtype))
                    self._latest[name] = self._summaries.setdefault(key, Summary(dtype))
                    self._latest[name].add(leaf)

    def latest(self) -> dict[str, Summary]:
        """A summary of each array that was rounded in the latest results."""
        with _LOCK:
            return dict(self._latest)


class KeepsRoundingLog:
    """A leaf of an oracle or a model, through which results from outside JAX come in."""

    rounding: RoundingLog


def check_results(oracle: PyTree, status: Int[ArrayLike, " batch"]) -> None:
    """Raises if code outside JAX, anywhere in an oracle, returned what rounding has destroyed.

    Args:
        oracle: The oracle, which has just solved a batch of independent inputs.
        status: Each sample's status. If it is traced, nothing has been solved, or is checked.
    """
    logs = _logs(oracle)
    if not logs or isinstance(status, Tracer):
        return
    num_samples = int(np.sum(np.asarray(status) == Status.OK))
    if num_samples == 0:
        return
    for log in logs:
        for name, summary in log.latest().items():
            summary.check(
                name,
                num_samples=num_samples,
                noise=log.noise,
                source="Code outside JAX returned float64 values, of which ",
            )


def check_errors(
    model: PyTree, errors: Float[ArrayLike, " batch"], target_norms: Float[ArrayLike, " batch"]
) -> None:
    """Raises if a float64 model's errors were lost when its outputs and the targets were rounded.

    That is so if they are below the rounding, and a large offset has made the rounding coarse. A
    model that computes in the inputs' dtype has no finer outputs to lose, so it is never refused.

    Args:
        model: The model, which has just been evaluated.
        errors: The norm of its error at each sample, or NaN.
        target_norms: The norm of each target.
    """
    summaries = [summary for log in _logs(model) for summary in log.latest().values()]
    if not any(summary.has_large_offset(_LARGE_OFFSET) for summary in summaries):
        return
    errors = np.asarray(errors)
    is_valid = np.isfinite(errors)
    rounding = np.finfo(errors.dtype).eps * np.asarray(target_norms)[is_valid]
    if is_valid.any() and np.all(errors[is_valid] <= rounding):
        raise refusal(
            f"The model returns float64 values with a large offset, and {errors.dtype} cannot "
            f"tell its error from zero: it is below the rounding, {rounding.max():.2g}.",
            alternative="subtract the offset in both the model and the oracle",
        )


def _logs(tree: PyTree) -> list[RoundingLog]:
    return [leaf.rounding for leaf in jax.tree.leaves(tree) if isinstance(leaf, KeepsRoundingLog)]
