"""The error of a model at fixed inputs."""

from collections.abc import Callable

import equinox as eqx
import jax
from jaxtyping import Array, Bool, Float, Int, PyTree

from ..batching import as_batch, map_samples
from ..error import ErrorOperator
from ..norms import norm, relative
from ..oracles.base import AbstractOracle


class GeneralisationError(eqx.Module):
    """Per-sample sizes of F - G. They are NaN where the solve or the model failed.

    Attributes:
        norm: The 2-norm.
        mse: The mean of the squared entries.
        rmse: Its root.
        relative: The 2-norm over the target's. For an all-zero target, the 2-norm itself.
        zero_target: Whether the target is all zero.
        status: A [`Status`][oracle_adv.Status] code.
    """

    norm: Float[Array, " batch"]
    mse: Float[Array, " batch"]
    rmse: Float[Array, " batch"]
    relative: Float[Array, " batch"]
    zero_target: Bool[Array, " batch"]
    status: Int[Array, " batch"]

    @property
    def ok(self) -> Bool[Array, " batch"]:
        """Which samples are valid."""
        return self.status == 0


def generalisation_error(
    model: Callable, oracle: AbstractOracle, xs: PyTree, *, chunk_size: int | None = None
) -> GeneralisationError:
    """Compares the model with the oracle on a batch.

    Args:
        model: Any callable on one sample.
        oracle: The solver.
        xs: Inputs, with the batch on the leading axis.
        chunk_size: How many samples to evaluate at once.
    """
    error = ErrorOperator(model, oracle)
    return map_samples(_measure, error, as_batch(xs, "xs"), chunk_size=chunk_size)


def _measure(error: ErrorOperator, x: PyTree[Array]) -> GeneralisationError:
    evaluation = error(x)
    size, target = evaluation.error, norm(evaluation.target)
    rmse = size / sum(leaf.size for leaf in jax.tree.leaves(evaluation.target)) ** 0.5
    return GeneralisationError(
        size, rmse**2, rmse, relative(size, target), target == 0, evaluation.status
    )
