"""The error of a model at fixed inputs."""

from collections.abc import Callable

import jax
from jaxtyping import Array, Bool, Float, Int, PyTree

from ..core.batches import as_batch
from ..core.norms import relative
from ..core.status import PerSample, Solution
from ..execution.chunks import map_samples
from ..execution.devices import Devices
from ..oracles.error_operator import ErrorOperator, Evaluation
from ..oracles.labels import Labelled
from ..oracles.protocol import AbstractOracle


class GeneralisationError(PerSample):
    """Per-sample sizes of F - G. They are NaN where the solve or the model failed.

    Attributes:
        norm: The 2-norm.
        mse: The mean of the squared entries.
        rmse: Its root.
        relative: The 2-norm over the target's. For an all-zero target, the 2-norm itself.
        zero_target: Whether the target is all zero.
        target_norm: The 2-norm of the target.
        status: A [`Status`][oracle_adv.Status] code.
    """

    norm: Float[Array, " batch"]
    mse: Float[Array, " batch"]
    rmse: Float[Array, " batch"]
    relative: Float[Array, " batch"]
    zero_target: Bool[Array, " batch"]
    target_norm: Float[Array, " batch"]
    status: Int[Array, " batch"]


def generalisation_error(
    model: Callable,
    oracle: AbstractOracle,
    xs: PyTree | Labelled,
    *,
    output_scale: PyTree = None,
    chunk_size: int | None = None,
    devices: Devices = None,
) -> GeneralisationError:
    """Compares the model with the oracle on a batch.

    Args:
        model: Any callable on one sample.
        oracle: The solver.
        xs: Inputs, with the batch on the leading axis; or the pairs that
            [`label`][oracle_adv.label] made of them, which are not solved again.
        output_scale: Divides F - G and the target, for outputs of mixed units.
        chunk_size: How many samples to evaluate at once.
        devices: To share the samples between, such as `jax.devices()`.
    """
    error = ErrorOperator(model, oracle, output_scale)
    if isinstance(xs, Labelled):
        targets = Solution(xs.labels, xs.status)
        return map_samples(
            _at_pair, error, xs.model_inputs, targets, chunk_size=chunk_size, devices=devices
        )
    return map_samples(_at_input, error, as_batch(xs, "xs"), chunk_size=chunk_size, devices=devices)


def _at_input(error: ErrorOperator, x: PyTree[Array]) -> GeneralisationError:
    return _measure(error(x))


def _at_pair(error: ErrorOperator, x: PyTree[Array], target: Solution) -> GeneralisationError:
    return _measure(error.against(x, target))


def _measure(evaluation: Evaluation) -> GeneralisationError:
    size, target = evaluation.error, evaluation.target_norm
    rmse = size / sum(leaf.size for leaf in jax.tree.leaves(evaluation.target)) ** 0.5
    return GeneralisationError(
        size, rmse**2, rmse, relative(size, target), target == 0, target, evaluation.status
    )
