"""`train`: the host loop, with its clock, progress bar and reports of failure."""

import dataclasses
import math
import time
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax
from jaxtyping import PRNGKeyArray, PyTree

from .. import trees
from ..attacks.constraints import AbstractConstraint
from ..batching import as_key
from ..checks import check_count, check_positive, check_type
from ..oracles.base import AbstractOracle
from ..progress import progress_bar
from ..status import Status
from .losses import RelativeLoss
from .pool import Pool
from .sources import AbstractSource, Reuse
from .step import Trainer, train_step


@dataclasses.dataclass(frozen=True)
class Epoch:
    """One row of a training history.

    Attributes:
        loss: The mean loss of the pairs that were trained on.
        seconds: Time since the start, compilation included.
        num_solves: Solver calls since the start.
        num_failed: Samples that were left out of this epoch, because their solve failed.
    """

    loss: float
    seconds: float
    num_solves: int
    num_failed: int


@dataclasses.dataclass(frozen=True)
class TrainResult:
    """What `train` returns.

    Attributes:
        model: The trained model.
        history: One row for each epoch.
    """

    model: Any
    history: tuple[Epoch, ...]


def train(
    model: Any,
    oracle: AbstractOracle | None,
    xs: PyTree,
    constraint: AbstractConstraint | None = None,
    *,
    key: PRNGKeyArray,
    epochs: int = 100,
    outputs: PyTree = None,
    source: AbstractSource | None = None,
    loss: Callable | None = None,
    learning_rate: float = 2e-3,
    optimiser: optax.GradientTransformation | None = None,
    batch_size: int = 16,
    attack_batch_size: int = 128,
    trainable: Any = True,
    progress: bool | str = True,
) -> TrainResult:
    """Trains a model: on the clean inputs, or, given a constraint, on attacked ones.

    A failed solve never becomes a label: the sample is left out of that epoch, and a warning
    says why. The model is called as `model(x)`, in inference mode.

    Args:
        model: A pytree that is callable on one sample, such as an Equinox module.
        oracle: The solver. It may be `None` for clean training on `outputs`.
        xs: Clean inputs, with the batch on the leading axis.
        constraint: How far inputs may move. `None` trains on the clean inputs.
        key: For the order of the samples and for the source.
        epochs: Passes over `xs`.
        outputs: Stored targets of `xs`, which clean training uses instead of solving. If there is
            an oracle, the first few must match it.
        source: How attacked pairs are made. The default is `Reuse()`; `Attacked()` is the paper's.
        loss: `loss(prediction, target)` for one sample. The default is `RelativeLoss`, with a
            floor at a tenth of a typical target's norm.
        learning_rate: The peak rate of the default optimiser: AdamW with weight decay 1e-4, a
            short warm-up and cosine decay.
        optimiser: Any Optax transformation, instead of that.
        batch_size: Pairs in each update.
        attack_batch_size: Pairs that are drawn against one model before it is updated on them,
            rounded up to a multiple of `batch_size`.
        trainable: Which weights to train; see [`Trainer`][oracle_adv.Trainer].
        progress: Whether to show a progress bar on a terminal, or its title.
    """
    start = time.perf_counter()
    counts = {"epochs": epochs, "batch_size": batch_size, "attack_batch_size": attack_batch_size}
    for name, value in counts.items():
        check_count(name, value)
    check_positive("learning_rate", learning_rate)
    if source is not None and constraint is None:
        raise ValueError("`source` makes attacked inputs, so it needs a `constraint`.")
    source = Reuse() if source is None else source
    check_type("source", source, AbstractSource, "Attacked()")
    if oracle is None and (outputs is None or constraint is not None):
        raise ValueError("`oracle` may be None only for clean training on `outputs`.")

    key, pool = as_key(key), Pool(oracle, xs, constraint, outputs)
    batch_size = min(batch_size, pool.size)
    if optimiser is None:
        optimiser = _default_optimiser(learning_rate, epochs * math.ceil(pool.size / batch_size))
    if loss is None:
        loss = RelativeLoss(0.1 * pool.typical_target)
    trainer = Trainer(optimiser, oracle, constraint, source, loss, batch_size, trainable)
    state = trainer.init(model)
    width = batch_size * math.ceil(min(attack_batch_size, pool.size) / batch_size)

    history: list[Epoch] = []
    title = progress if isinstance(progress, str) else "Training"
    with progress_bar(title, epochs, show=bool(progress)) as advance:
        for epoch in range(1, epochs + 1):
            for rows, batch in pool.batches(trainer, width, jax.random.fold_in(key, epoch)):
                state, report = train_step(trainer, state, batch)
                pool.record(rows, report)
            mean = _check_epoch(pool, epoch, warn=not any(row.num_failed for row in history))
            failed = int(np.count_nonzero(pool.status))
            history.append(Epoch(mean, time.perf_counter() - start, pool.num_solves, failed))
            advance(f"loss {mean:.3g}")
    if not trees.all_finite(trainer.partition(state.model)[0]):
        raise _diverged(epochs)
    return TrainResult(state.model, tuple(history))


def _default_optimiser(learning_rate: float, updates: int) -> optax.GradientTransformation:
    warm_up = min(updates // 20, 100)
    schedule = optax.warmup_cosine_decay_schedule(0, learning_rate, warm_up, updates)
    return optax.adamw(schedule, weight_decay=1e-4)


def _check_epoch(pool: Pool, epoch: int, warn: bool) -> float:
    """Reports what went wrong in an epoch, and gives its mean loss."""
    valid = pool.status == 0
    if not np.isfinite(pool.loss).all() or Status.MODEL_NONFINITE in pool.status:
        raise _diverged(epoch)
    if not valid.any():
        raise RuntimeError(f"Nothing to train on in epoch {epoch}: {pool.describe_failures()}")
    if warn and not valid.all():
        warnings.warn(f"Left out of epoch {epoch}: {pool.describe_failures()}", stacklevel=3)
    return float(pool.loss[valid].mean())


def _diverged(epoch: int) -> FloatingPointError:
    return FloatingPointError(
        f"The model or its loss became NaN or infinite in epoch {epoch}. Check the model's "
        "outputs, or lower the learning rate."
    )
