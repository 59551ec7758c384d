"""Solving a batch of inputs, to make data."""

import numpy as np
from jaxtyping import Array, Int, PyTree

from ..core import trees
from ..core.arguments import check_type
from ..core.batches import as_batch
from ..core.precision import check_batch
from ..core.rounding_log import check_results
from ..core.status import PerSample, Status
from ..execution.chunks import explaining_scalar_samples, map_samples
from ..execution.devices import Devices
from ..execution.snapshots import values_only
from ..execution.tracing import trace_scope
from .calls import checked_solve
from .paid import solving_every_input
from .protocol import AbstractOracle, prepare


class Labelled(PerSample):
    """A batch of pairs of a model's input and its target.

    [`label`][oracle_adv.label] returns it. Pass it to
    [`generalisation_error`][oracle_adv.generalisation_error] in place of the inputs, and nothing is
    solved again.

    Attributes:
        model_inputs: What the model reads. These are the inputs themselves, except in a task such
            as a [`Rollout`][oracle_adv.Rollout].
        labels: The oracle's targets, which the model should predict. They are NaN where the solve
            failed.
        status: A [`Status`][oracle_adv.Status] code for each sample. The property `ok` is true
            where it is `OK`.
    """

    model_inputs: PyTree[Array]
    labels: PyTree[Array]
    status: Int[Array, " *batch"]


def check_pairs(pairs: Labelled) -> None:
    """Raises if a user's own pairs hold float64 values that rounding would destroy."""
    check_batch(pairs.model_inputs, "model_inputs")
    check_batch(pairs.labels, "labels", trees.dtype_of(pairs.model_inputs))


@trace_scope()
def label(
    oracle: AbstractOracle, xs: PyTree, *, chunk_size: int | None = None, devices: Devices = None
) -> Labelled:
    """Solves every input of a batch, to make data for training or testing.

    It takes one solve for each input. A solve that fails does not raise, so check `ok` in the
    result.

    Example:
        ```python
        pairs = oa.label(oa.FunctionOracle(jnp.square), np.array([[1.0, 2.0], [3.0, 4.0]]))
        print(pairs.labels.tolist())  # -> [[1.0, 4.0], [9.0, 16.0]]
        print(pairs.ok.all())  # -> True
        ```

    Args:
        oracle: The solver that you trust, such as a [`FunctionOracle`][oracle_adv.FunctionOracle]
            or an [`ExternalOracle`][oracle_adv.ExternalOracle].
        xs: The inputs: an array or a pytree of arrays, with the batch on the leading axis.
        chunk_size: How many samples one core or device takes at once. Memory grows with it. The
            default follows from the size of a sample.
        devices: The devices to share the samples between, such as `jax.devices()`. By default one
            device takes them all.

    Returns:
        The model's inputs, their targets and a status for each, in the order of `xs`.
    """
    check_type("oracle", oracle, AbstractOracle, "FunctionOracle(function)")
    xs = as_batch(xs, "xs")
    with explaining_scalar_samples(xs), values_only(xs), solving_every_input():
        oracle = prepare(oracle, xs)
    pairs = map_samples(label_one, oracle, xs, chunk_size=chunk_size, devices=devices)
    check_results(oracle, pairs.status)
    return pairs


def label_one(oracle: AbstractOracle, x: PyTree[Array]) -> Labelled:
    """Solves one input."""
    solution = checked_solve(oracle, x)
    model_input, target = oracle.split(x, solution.value)
    return Labelled(model_input, trees.cast(target, trees.dtype_of(x)), solution.status)


def describe_failures(oracle: AbstractOracle, xs: PyTree, status: Int[Array, " batch"]) -> str:
    """Counts the failures in a batch, and adds the oracle's advice on the first of them."""
    failed = np.flatnonzero(np.asarray(status))
    first = int(failed[0])
    advice = oracle.advice(trees.take(xs, first), Status(int(status[first])))
    counts = f"{len(failed)} of {len(status)} samples failed ({Status.summarise(status)})"
    return f"{counts}, first sample {first}. {advice}".strip()
