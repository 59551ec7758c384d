"""The error of a model at fixed inputs."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PyTree

from ..core import trees
from ..core.batches import as_batch
from ..core.measures import relative_error
from ..core.norms import nonzero
from ..core.rounding_log import check_errors, check_results
from ..core.status import PerSample, Solution
from ..execution.chunks import map_samples
from ..execution.devices import Devices
from ..execution.snapshots import values_only
from ..execution.tracing import trace_scope
from ..oracles.error_operator import ErrorOperator, Evaluation, prepare_operator, scale_within_mask
from ..oracles.labels import Labelled, check_pairs
from ..oracles.protocol import AbstractOracle
from ..oracles.tasks import NoSolve


class GeneralisationError(PerSample):
    """The size of the model's output minus the oracle's, for each sample.

    [`generalisation_error`][oracle_adv.generalisation_error] returns it. The errors are NaN where
    the solve or the model failed. Entries that the oracle's `output_mask` leaves out count in none
    of them.

    Attributes:
        norm: The 2-norm of the difference.
        mse: The mean of its squared entries.
        rmse: The square root of `mse`.
        relative: `norm` over `target_norm`. For a target that is all zero, it is `norm` itself.
        zero_target: Whether the target is all zero.
        target_norm: The 2-norm of the target.
        status: A [`Status`][oracle_adv.Status] code for each sample. The property `ok` is true
            where it is `OK`.
    """

    norm: Float[Array, " batch"]
    mse: Float[Array, " batch"]
    rmse: Float[Array, " batch"]
    relative: Float[Array, " batch"]
    zero_target: Bool[Array, " batch"]
    target_norm: Float[Array, " batch"]
    status: Int[Array, " batch"]


@trace_scope()
def generalisation_error(
    model: Callable,
    oracle: AbstractOracle,
    xs: PyTree | Labelled,
    *,
    output_scale: PyTree = None,
    chunk_size: int | None = None,
    devices: Devices = None,
) -> GeneralisationError:
    """Measures the error of a model against the oracle at each input of a batch.

    This is the usual test error: the inputs are taken as they are, and nothing is searched. It
    takes one solve for each input, or none if you pass pairs that are already solved.

    Example:
        ```python
        oracle = oa.FunctionOracle(lambda x: x)
        errors = oa.generalisation_error(lambda x: 1.5 * x, oracle, np.array([[3.0, 4.0]]))
        print(errors.norm, errors.relative)  # -> [2.5] [0.5]
        ```

    Args:
        model: The surrogate: any callable that maps one input, with no batch axis, to one output.
        oracle: The solver that you trust, such as a [`FunctionOracle`][oracle_adv.FunctionOracle]
            or an [`ExternalOracle`][oracle_adv.ExternalOracle].
        xs: The inputs, with the batch on the leading axis; or the pairs that
            [`label`][oracle_adv.label] made of them, which are not solved again.
        output_scale: Divides the difference and the target, for outputs of mixed units. It is a
            number, or is shaped like one output. By default nothing is scaled.
        chunk_size: How many samples one core or device takes at once. Memory grows with it. The
            default follows from the size of a sample.
        devices: The devices to share the samples between, such as `jax.devices()`. By default
            one device takes them all.

    Returns:
        The absolute and the relative error of each sample, with its status.
    """
    error = ErrorOperator(model, oracle, output_scale)
    if isinstance(xs, Labelled):
        check_pairs(xs)
        # The oracle is not called, but the entries that its mask leaves out still do not count.
        scale = scale_within_mask(oracle, error.output_scale, trees.like_sample(xs.labels))
        error = trees.replace(error, oracle=NoSolve(), output_scale=scale)
        with values_only((error, xs)):
            error = prepare_operator(error, xs.model_inputs)
        targets = Solution(xs.labels, xs.status)
        result = map_samples(
            _at_pair, error, xs.model_inputs, targets, chunk_size=chunk_size, devices=devices
        )
    else:
        xs = as_batch(xs, "xs")
        with values_only((error, xs)):
            error = prepare_operator(error, xs)
        result = map_samples(_at_input, error, xs, chunk_size=chunk_size, devices=devices)
        check_results(oracle, result.status)
    if not trees.is_traced(result):
        check_errors(error.model, result.norm, result.target_norm)
    return result


def _at_input(error: ErrorOperator, x: PyTree[Array]) -> GeneralisationError:
    return error_of(error(x))


def _at_pair(error: ErrorOperator, x: PyTree[Array], target: Solution) -> GeneralisationError:
    return error_of(error.against(x, target))


def error_of(evaluation: Evaluation) -> GeneralisationError:
    """The sizes of one sample's error."""
    error = evaluation.error
    target_norm = evaluation.target_norm
    rmse = error / _count_entries(evaluation) ** 0.5
    return GeneralisationError(
        norm=error,
        mse=rmse**2,
        rmse=rmse,
        relative=relative_error(error, target_norm),
        zero_target=target_norm == 0,
        target_norm=target_norm,
        status=evaluation.status,
    )


def _count_entries(evaluation: Evaluation) -> Float[Array, ""] | int:
    """How many entries of an output count. A mask leaves one out by giving it an infinite scale."""
    if evaluation.scale is None:
        return sum(leaf.size for leaf in jax.tree.leaves(evaluation.target))
    scale = trees.flatten(trees.broadcast_like(evaluation.scale, evaluation.target, "output_scale"))
    return nonzero(jnp.isfinite(scale).sum(dtype=scale.dtype))
