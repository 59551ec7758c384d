"""Training in cycles, of which only those are kept that lower the loss on held-out pairs."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, PyTree

from ..core import trees
from ..execution.devices import local, replicate
from ..execution.tracing import call_compiled
from ..external.torch_training import with_weights_loaded
from ..fitting.losses import Loss
from ..learning.runs import predictions_of
from ..oracles.labels import Labelled
from .history import Losses
from .step import Trainer, TrainState, train_step

_BLOCK_UPDATES = 20  # The updates in one compiled call.
# The share of proposed pairs in an update is theirs of all pairs, within these bounds. A few new
# pairs must not drown among the clean ones, nor may many push the clean ones out.
_PROPOSED_SHARES = (0.5, 0.75)


class Groups(NamedTuple):
    """Pairs that succeeded, on the host. Either group may be empty. The latest come last."""

    clean: Labelled
    proposed: Labelled


class Cycle(NamedTuple):
    """The state after one cycle of updates, and the mean loss of its last few."""

    state: TrainState
    loss: float


def run_cycle(
    trainer: Trainer,
    state: TrainState,
    pairs: Groups,
    *,
    updates: int,
    rate: float,
    rng: np.random.Generator,
    is_out_of_time: Callable[[], bool],
) -> Cycle:
    """Takes the trainer's schedule from its start to its end.

    Args:
        trainer: The settings of an update.
        state: The model and the optimiser's state to start from.
        pairs: What to train on.
        updates: How many updates to make.
        rate: The last share of the schedule that is used. With the default schedule, that is a
            factor on the learning rate.
        rng: Picks the pairs.
        is_out_of_time: Whether to stop early.
    """
    edges = np.linspace(1 - rate, 1, math.ceil(updates / _BLOCK_UPDATES) + 1, dtype=np.float32)
    state, loss = replicate(state, trainer.devices), math.nan
    for block in range(len(edges) - 1):
        batch = _draw(pairs, _BLOCK_UPDATES * trainer.batch_size, rng)
        state, report = train_step(trainer, state, batch, edges[block : block + 2])
        loss = float(np.mean(jax.device_get(report.loss), dtype=float))
        if not math.isfinite(loss) or is_out_of_time():
            break
    return Cycle(local(state, trainer.devices), loss)


def _draw(pairs: Groups, count: int, rng: np.random.Generator) -> Labelled:
    num_clean, num_proposed = (len(group.status) for group in pairs)
    share = num_proposed / (num_clean + num_proposed)
    if num_clean and num_proposed:
        share = np.clip(share, *_PROPOSED_SHARES)
    from_proposed = round(share * count)
    clean_rows = np.resize(rng.permutation(num_clean), count - from_proposed)
    # The latest proposals have been trained on least, so they come oftener.
    ages = (num_proposed * rng.uniform(size=from_proposed) ** 1.5).astype(int)
    parts = [trees.take(pairs.clean, clean_rows), trees.take(pairs.proposed, -1 - ages)]
    return trees.take(trees.concatenate(parts), rng.permutation(count))


def _losses_of(model: Any, loss: Loss, pairs: Labelled) -> Float[np.ndarray, " pairs"]:
    """The loss of each pair. It is infinite where the model is not finite."""
    if not len(pairs.status):
        return np.zeros(0)
    predictions = predictions_of(with_weights_loaded(model), pairs.model_inputs, chunk_size=None)
    losses = np.asarray(call_compiled(_each_loss, loss, predictions, pairs.labels), float)
    return np.where(np.isnan(losses), np.inf, losses)


def mean_losses(model: Any, loss: Loss, pairs: Groups) -> Losses:
    """The mean loss of each group, or NaN for one that is empty."""
    clean, proposed = (_losses_of(model, loss, group) for group in pairs)
    return Losses(
        clean=float(clean.mean()) if clean.size else math.nan,
        proposed=float(proposed.mean()) if proposed.size else math.nan,
    )


def _each_loss(loss: Loss, predictions: PyTree[Array], labels: PyTree[Array]) -> Array:
    return jax.vmap(loss)(predictions, labels)
