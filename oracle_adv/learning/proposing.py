"""`propose`: which inputs to simulate next."""

import warnings
from collections.abc import Callable

import jax
import numpy as np
from jaxtyping import PRNGKeyArray, PyTree

from ..constraints.product import Constraints, as_constraint
from ..core import trees
from ..core.arguments import check_count
from ..core.batches import as_batch, batch_size, finite_rows, sample_size
from ..core.errors import Argument, ArgumentError, ArgumentTypeError
from ..core.keys import as_key
from ..core.output_errors import per_entry
from ..execution.tracing import is_transforming, trace_scope
from ..oracles.error_operator import residual
from .centres import regions_around, regions_of_clean_inputs
from .pairs import rows_of
from .process_pool import MOST_RUNS, propose_from_pool
from .regions import Regions
from .rival import QUICK, THOROUGH, new_rival, propose_against_rival, taught
from .runs import OutputUnits, Runs, predictions_of
from .screening import MOST_ENTRIES

_MOST_AT_ONCE = 256  # Choosing among the candidates takes the cube of this in time.


@trace_scope()
def propose(
    model: Callable,
    inputs: PyTree,
    outputs: PyTree,
    constraint: Constraints,
    *,
    count: int,
    key: PRNGKeyArray,
    pending: PyTree = None,
    around: PyTree = None,
    output_mask: PyTree = None,
    chunk_size: int | None = None,
) -> PyTree[np.ndarray]:
    """Chooses the inputs to simulate next, from a model and the runs so far. It solves nothing.

    ```python
    box, key = oa.Box([0.0, 0.0], [2.0, 1.0]), jax.random.key(0)
    inputs = box.sample(key, 16)
    model = oa.ExternalModel(lambda x: x.sum(axis=1), batched=True)  # Such as `estimator.predict`.
    new_inputs = oa.propose(model, inputs, np.sin(inputs).sum(axis=1), box, count=4, key=key)
    print(new_inputs.shape)  # -> (4, 2)
    ```

    The proposals are allowed by the constraint, lie where the model is most likely wrong, and
    differ from each other and from all known inputs. A *stand-in* for the solver, fitted to the
    runs, tells where that is: a Gaussian process for inputs of at most 24 entries, and otherwise a
    new neural network. Each output counts by its error as a share of its spread, or for a scalar
    that spans decades by its relative error.

    Args:
        model: Any callable on one sample, a `TorchModel` or an `ExternalModel`. It needs no
            gradient, and is not changed.
        inputs: The inputs of all runs so far, with the batch on the leading axis.
        outputs: Their outputs. NaN marks a run that failed: its surroundings are avoided.
        constraint: Which inputs are allowed: a `Box` for a design space, or a set around each
            clean input, such as `LpBall(0.5)`.
        count: How many inputs to propose.
        key: One random key. The same arguments give the same proposals.
        pending: Inputs that are still being simulated, as a batch like `inputs`. By default there
            are none.
        around: The clean inputs, at which the constraint is centred. They need no outputs. By
            default they are those of `inputs` that lie in the allowed set of no earlier clean one,
            so that adding proposals to `inputs` does not widen what is allowed.
        output_mask: True for the entries of an output that count, shaped like one output. The
            others may be NaN. By default all count.
        chunk_size: How many samples one core takes at once. The default suits their size.

    Returns:
        A batch of NumPy arrays like `inputs`, with the most useful input first. If the constraint
        allows fewer than `count` new inputs, it is shorter, and a warning says so.
    """
    check_count("count", count)
    if is_transforming((inputs, outputs)):
        raise TypeError("`propose` cannot run under `jit`, `vmap` or `grad`.")
    key = as_key(key)
    if key.shape != ():
        raise ArgumentTypeError(Argument("key"), " must be one key, for the whole batch.")
    constraint = as_constraint(constraint)
    inputs = jax.device_get(as_batch(inputs, "inputs"))
    outputs, weights = _checked_outputs(outputs, inputs, output_mask)
    runs = Runs.of(inputs, outputs, _like_inputs(pending, inputs, "pending"))
    if (around := _like_inputs(around, inputs, "around")) is None:
        regions = regions_of_clean_inputs(constraint, inputs, chunk_size)
    else:
        regions = regions_around(constraint, around, chunk_size)
    prediction = predictions_of(model, trees.take(runs.inputs, slice(1)), chunk_size=chunk_size)
    jax.eval_shape(residual, *trees.like_sample((prediction, outputs)))  # It refuses other shapes.

    proposer = Proposer(regions, OutputUnits.of(runs.outputs, weights))
    proposals = proposer.propose(model, runs, count=count, key=key)
    if (found := len(rows_of(proposals))) < count:
        message = f"Only {found} new inputs were found within the constraint, and not {count}."
        warnings.warn(message, stacklevel=3)
    return proposals


class Proposer:
    """Proposes one batch after another, and keeps what its network has learnt in between.

    Attributes:
        regions: The allowed inputs.
        units: How errors are measured.
        rival: The network that stands in for the solver, or `None` until one is needed.
    """

    def __init__(self, regions: Regions, units: OutputUnits):
        self.regions = regions
        self.units = units
        self.rival: Callable | None = None

    def propose(
        self, model: Callable, runs: Runs, *, count: int, key: PRNGKeyArray
    ) -> PyTree[np.ndarray]:
        """At most `count` new inputs, the most useful first."""
        num_runs = batch_size(runs.all_inputs, "inputs") + count
        if sample_size(runs.inputs) <= MOST_ENTRIES and num_runs <= MOST_RUNS:
            return propose_from_pool(model, self.regions, runs, self.units, count=count, key=key)

        weights_key, order_key, search_key = jax.random.split(key, 3)
        self.rival = taught(
            new_rival(runs, weights_key) if self.rival is None else self.rival,
            runs.inputs,
            runs.outputs,
            self.units,
            is_new=self.rival is None,
            least_updates=count // 2,
            key=order_key,
        )
        batches = []
        for start in range(0, count, _MOST_AT_ONCE):
            batch = propose_against_rival(
                model,
                self.rival,
                self.regions,
                trees.replace(runs, pending=trees.concatenate([runs.pending, *batches])),
                self.units,
                count=min(_MOST_AT_ONCE, count - start),
                # Where solves are plentiful, a thorough search would cost more than they do.
                effort=THOROUGH if count <= _MOST_AT_ONCE else QUICK,
                key=jax.random.fold_in(search_key, start),
            )
            batches.append(batch)
        return trees.concatenate(batches)


def _checked_outputs(outputs: PyTree, inputs: PyTree, output_mask: PyTree) -> tuple[PyTree, PyTree]:
    """The outputs in the inputs' dtype, with zeros outside the mask; and the mask as weights."""
    if outputs is None:
        raise ArgumentError(Argument("outputs"), " must hold the results of the runs so far.")
    outputs = jax.tree.map(lambda leaf: np.ma.asarray(leaf, float).filled(np.nan), outputs)
    num_outputs, num_inputs = batch_size(outputs, "outputs"), batch_size(inputs, "inputs")
    if num_outputs != num_inputs:
        raise ArgumentError(
            Argument("outputs"), f" has {num_outputs} samples, but the inputs have {num_inputs}."
        )
    weights = None
    if output_mask is not None:
        weights = per_entry(output_mask, trees.take(outputs, 0), "output_mask")
        outputs = jax.tree.map(lambda leaf, kept: np.where(kept > 0, leaf, 0), outputs, weights)
    succeeded = finite_rows(outputs)
    if not succeeded.any():
        raise ArgumentError(
            Argument("outputs"),
            " holds NaN for every run, so there is nothing to learn from. If some entries are "
            "always missing, leave them out with ",
            Argument("output_mask"),
            ".",
        )
    as_batch(trees.take(outputs, succeeded), "outputs")  # It refuses what rounding would destroy.
    return jax.tree.map(lambda leaf: leaf.astype(trees.dtype_of(inputs)), outputs), weights


def _like_inputs(batch: PyTree, inputs: PyTree, name: str) -> PyTree[np.ndarray] | None:
    """More inputs in the form of the first, or `None` for an empty batch."""
    if not any(np.size(leaf) for leaf in jax.tree.leaves(batch)):
        return None
    batch = jax.device_get(as_batch(batch, name))
    given, wanted = (trees.shapes(trees.take(each, 0)) for each in (batch, inputs))
    if given != wanted:
        raise ArgumentError(
            "A sample of ", Argument(name), f" has shape {given}, but an input has {wanted}."
        )
    return jax.tree.map(lambda leaf, like: leaf.astype(like.dtype), batch, inputs)
