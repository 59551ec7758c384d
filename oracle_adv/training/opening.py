"""The clean pairs of a run in rounds, for which no input that has an output is solved again."""

from typing import Any

import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray, PyTree

from ..checking.dataset import check_dataset, raise_on_mismatch
from ..constraints.protocol import AbstractConstraint, Region, Scalar
from ..core import trees
from ..core.batches import as_rows
from ..core.keys import sample_keys
from ..execution.devices import Devices
from ..external.torch_training import with_weights_loaded
from ..learning.regions import Regions, random_point
from ..learning.runs import predictions_of
from ..oracles.labels import Labelled, describe_failures, label
from ..oracles.paid import external_solvers
from ..oracles.protocol import AbstractOracle
from .account import Account
from .arguments import require_solves
from .checkpoint import Checkpoint
from .limits import Limits
from .planning import FEWEST_SOLVES, num_clean_solves
from .rounds import warn
from .samples import CleanPairs, Samples
from .step import Trainer
from .trials import TRIED, same_labels

_CHECKED = 2  # Solves that show whether stored outputs are the oracle's,
_NUDGES = (1e-4, 1e-3, 1e-2)  # at the least of these shares of the radius that rounding leaves.
_TOLERANCE = 0.05  # Of an output's spread. It leaves room for what the nudge itself changes.


def opening_pairs(
    trainer: Trainer,
    samples: Samples,
    model: Any,
    *,
    outputs: PyTree,
    limits: Limits,
    account: Account,
    checkpoint: Checkpoint | None,
) -> CleanPairs:
    """The stored pairs, once they are checked; or else those of the clean inputs that it solves."""
    oracle, constraint = trainer.oracle, trainer.constraint
    assert oracle is not None and constraint is not None
    if checkpoint is not None and checkpoint.exists:
        return _resumed_pairs(checkpoint, oracle, samples, model)
    least = FEWEST_SOLVES * account.calls_per_solve
    require_solves(limits, least, reason=f"training and judging a model take at least {least}")
    with account.charging(limit=limits.max_solves) as charge:
        if outputs is None:
            count = num_clean_solves(limits, account.calls_per_solve)
            pairs = _solve_some(oracle, samples, count, trainer.devices)
        else:
            outputs = jax.device_get(outputs)
            count = _check_outputs(oracle, samples, constraint, outputs)
            status: Any = np.zeros(samples.size, np.int32)
            pairs = Labelled(model_inputs=samples.inputs, labels=outputs, status=status)
    return CleanPairs(pairs, charge.or_else(count * account.calls_per_solve))


def _resumed_pairs(
    checkpoint: Checkpoint, oracle: AbstractOracle, samples: Samples, model: Any
) -> CleanPairs:
    """Those of a checkpoint. Only a solver in JAX is tried again, to see that it is the same."""
    first = trees.take(samples.inputs, slice(1))
    prediction = predictions_of(with_weights_loaded(model), first, chunk_size=None)
    status: Any = np.zeros(1, np.int32)
    saved = checkpoint.load_pairs("clean", like=Labelled(first, prediction, status))
    if not external_solvers(oracle):
        fresh = jax.device_get(label(oracle, trees.take(saved.model_inputs, slice(TRIED))))
        if not same_labels(saved, fresh, max(oracle.noise, _TOLERANCE / 10)):
            raise checkpoint.refusal("the oracle's outputs differ")
    return CleanPairs(saved, num_solves=0)


def _solve_some(oracle: AbstractOracle, samples: Samples, count: int, devices: Devices) -> Labelled:
    """They are spread over the set, since neighbours in a data set are often alike."""
    inputs = trees.take(samples.inputs, np.linspace(0, samples.size - 1, count).round().astype(int))
    pairs = jax.device_get(label(oracle, inputs, devices=devices))
    if not pairs.ok.all():
        failures = describe_failures(oracle, inputs, pairs.status)
        if not pairs.ok.any():
            raise RuntimeError(f"Nothing to train on: {failures}")
        warn(f"Left out of the clean pairs: {failures}")
    return trees.replace(pairs, model_inputs=inputs)


def _check_outputs(
    oracle: AbstractOracle, samples: Samples, constraint: AbstractConstraint, outputs: PyTree
) -> int:
    """Raises unless the outputs are the oracle's, and returns the solves that this took.

    Where no input lies very close to a stored one, as under `Flips`, there is no check.
    """
    assert samples.radii is not None
    regions = Regions(constraint, samples.inputs, samples.radii, chunk_size=None)
    keys = sample_keys(jax.random.key(0), samples.size)
    for share in _NUDGES:
        nudged = regions.map(_nudged, np.asarray(share, samples.radii.dtype), keys)
        has_moved = np.any(as_rows(nudged) != as_rows(samples.inputs), axis=1)
        if has_moved.any():
            break
    else:
        return 0
    nudged, outputs = trees.take((nudged, outputs), has_moved)
    check = check_dataset(oracle, nudged, outputs, samples=_CHECKED, tolerance=_TOLERANCE)
    raise_on_mismatch(check, purpose="To use the oracle's own")
    return len(check.indices)


def _nudged(region: Region, share: Scalar, key: PRNGKeyArray) -> PyTree[Array]:
    """So small a step rounds back to no change in a small integer, a category or a flip."""
    return region.input(share * random_point(region, key))
