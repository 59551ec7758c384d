"""`train`: checks the arguments, sets up a run or resumes one, and takes it to its end."""

import math
import os
import time
from collections.abc import Callable
from typing import Any

import jax
import optax
from jaxtyping import PRNGKeyArray, PyTree

from ..checking.dataset import as_outputs
from ..constraints.protocol import AbstractConstraint
from ..core.arguments import check_count, check_positive, check_type
from ..core.keys import as_key
from ..core.progress import progress_bar
from ..execution.devices import Devices, as_mesh
from ..fitting.losses import RelativeLoss
from ..fitting.optimiser import linear_decay, soap
from ..oracles.error_operator import ErrorOperator
from ..oracles.protocol import AbstractOracle
from .budget import Budget, Spent
from .checkpoint import Checkpoint
from .history import TrainResult
from .pool import SURVEYED, Pool
from .run import Evaluate, Run
from .settings import PROBED, behaviour, describe, same_labels
from .sources import AbstractSource, Reuse
from .step import Trainer

LEARNING_RATE = 4e-3


def train(
    model: Any,
    oracle: AbstractOracle | None,
    xs: PyTree,
    constraint: AbstractConstraint | None = None,
    *,
    key: PRNGKeyArray,
    epochs: int | None = None,
    max_seconds: float | None = None,
    max_solves: int | None = None,
    outputs: PyTree = None,
    source: AbstractSource | None = None,
    replay: int | None = None,
    loss: Callable | None = None,
    learning_rate: float = LEARNING_RATE,
    optimiser: optax.GradientTransformation | None = None,
    schedule: Callable | None = None,
    batch_size: int = 16,
    attack_batch_size: int = 128,
    trainable: Any = True,
    evaluate: Evaluate | None = None,
    evaluate_every: int = 1,
    directory: str | os.PathLike | None = None,
    devices: Devices = None,
    progress: bool | str = True,
) -> TrainResult:
    """Trains a model: on the clean inputs, or, given a constraint, on attacked ones.

    A failed solve never becomes a label: the sample is left out of that epoch, and a warning
    says why. The model is called as `model(x)`, in inference mode.

    Args:
        model: A pytree that is callable on one sample, such as an Equinox or Flax NNX module.
        oracle: The solver. It may be `None` for clean training on `outputs`.
        xs: Clean inputs, with the batch on the leading axis.
        constraint: How far inputs may move. `None` trains on the clean inputs.
        key: For the order of the samples and for the source.
        epochs: The most passes over `xs`. The default is 100, unless another limit is given.
        max_seconds: The most training time, compilation included. It takes at least one step.
        max_solves: The most solver calls, over all samples.
        outputs: Stored targets of `xs`, which are used where a clean input's label is needed. If
            there is an oracle, a few must pass [`check_dataset`][oracle_adv.check_dataset].
        source: How attacked pairs are made. The default is `Reuse()`; `Attacked()` is the paper's.
        replay: Earlier pairs that are trained on again with each new one: by default 1 for
            `Reuse`, and otherwise 0. Raise it where solves cost far more than updates.
        loss: `loss(prediction, target)` for one sample. The default is `RelativeLoss`, with a
            floor at a tenth of a typical target's norm.
        learning_rate: The peak rate of the default optimiser, [`soap`][oracle_adv.soap].
        optimiser: Any Optax transformation, instead of that.
        schedule: A factor on the updates, as a function of the run's progress from 0 to 1. The
            default is [`linear_decay`][oracle_adv.linear_decay], or none for your own optimiser.
        batch_size: Pairs in each update.
        attack_batch_size: Pairs that are drawn against one model before it is updated on them,
            rounded up to a multiple of `batch_size`.
        trainable: Which weights to train; see [`Trainer`][oracle_adv.Trainer].
        evaluate: From the model to named numbers for the history. It runs off the clock.
        evaluate_every: The epochs between its calls. It also sees the final model.
        directory: Where to keep a checkpoint. The same call then resumes a run that was killed,
            and returns at once for one that has finished.
        devices: To share the solves and each update between, such as `jax.devices()`.
        progress: Whether to show a progress bar on a terminal, or its title.
    """
    start = time.perf_counter()
    check_count("batch_size", batch_size)
    check_count("attack_batch_size", attack_batch_size)
    check_count("evaluate_every", evaluate_every)
    if callable(learning_rate):
        raise TypeError("`learning_rate` is a number. Give its course as `schedule`.")
    check_positive("learning_rate", learning_rate)
    if constraint is None and (source is not None or replay or max_solves is not None):
        name = "source" if source is not None else "replay" if replay else "max_solves"
        raise ValueError(f"`{name}` is for attacked inputs, so it needs a `constraint`.")
    source = Reuse() if source is None else source
    check_type("source", source, AbstractSource, "Attacked()")
    replay = int(constraint is not None and isinstance(source, Reuse)) if replay is None else replay
    check_count("replay", replay, least=0)
    if oracle is None and (outputs is None or constraint is not None):
        raise ValueError("`oracle` may be None only for clean training on `outputs`.")
    if epochs is None and max_seconds is None and (max_solves is None or source.keeps_label):
        epochs = 100

    key, pool = as_key(key), Pool(oracle, xs, constraint)
    if key.shape:
        raise ValueError(f"`key` must be one key, since training mixes samples, not {key.shape}.")
    outputs = None if outputs is None else as_outputs(outputs, pool.inputs)
    budget, batch_size = (
        Budget(pool.size, epochs, max_seconds, max_solves),
        min(batch_size, pool.size),
    )
    width = batch_size * math.ceil(min(attack_batch_size, pool.size) / batch_size)
    needed = pool.size if constraint is None or source.keeps_label else min(SURVEYED, pool.size)
    if max_solves is not None and outputs is None and max_solves <= needed:
        raise ValueError(f"`max_solves={max_solves}` is too few: the clean inputs take {needed}.")

    checkpoint = None if directory is None else Checkpoint(directory)
    if checkpoint:
        settings = {
            "oracle": oracle,
            "xs": pool.inputs,
            "outputs": outputs,
            "constraint": constraint,
            "key": key,
            "epochs": epochs,
            "max_seconds": max_seconds,
            "max_solves": max_solves,
            "source": source,
            "replay": replay,
            "loss": loss,
            "learning_rate": learning_rate if optimiser is None else None,
            "schedule": schedule,
            "batch_size": batch_size,
            "attack_batch_size": width,
            "model": model,
        }
        checkpoint.require({k: v for item in settings.items() for k, v in describe(*item)})
    resuming = checkpoint is not None and checkpoint.exists
    solves = pool.label(
        min(PROBED, needed) if resuming and outputs is None else needed, outputs, devices
    )
    if checkpoint and resuming:
        fresh, pool.clean = pool.clean, checkpoint.load_rows("clean", pool.clean)
        if oracle is not None and not same_labels(pool.clean, fresh, oracle.noise):
            raise checkpoint.refusal("the oracle's outputs differ")

    trainer = Trainer(
        soap(float(learning_rate)) if optimiser is None else optimiser,
        *(oracle, constraint, source),
        RelativeLoss(0.1 * pool.typical_target) if loss is None else loss,
        *(batch_size, trainable),
        schedule=linear_decay if optimiser is None and schedule is None else schedule,
        devices=as_mesh(devices),
    )
    state = trainer.init(model)
    pool.start(trainer, replay)
    if max_solves is not None and oracle is not None and not resuming:
        size = sum(leaf[0].size for leaf in jax.tree.leaves(pool.inputs))
        if max_solves < (least := solves + source.most_solves(ErrorOperator(model, oracle), size)):
            raise ValueError(f"`max_solves={max_solves}` is too few: the first pair needs {least}.")
    spent = Spent(seconds=time.perf_counter() - start, solves=solves, setup_solves=solves)
    run = Run(trainer, state, pool, budget, spent, key, width, evaluate, evaluate_every)
    if checkpoint:
        checkpoint.require(
            behaviour(trainer, model, pool.clean, own_optimiser=optimiser is not None)
        )
        (run.resume if resuming else run.save)(checkpoint)

    run.start()
    title = progress if isinstance(progress, str) else "Training"
    with progress_bar(title, show=bool(progress)) as show:
        while (limit := budget.reached(run.spent)) is None:
            run.step()
            if checkpoint and (checkpoint.is_due or budget.reached(run.spent)):
                run.save(checkpoint)
            note = (
                f"epoch {len(run.history)}, loss {run.history[-1].loss:.3g}" if run.history else ""
            )
            show(1 if budget.reached(run.spent) else budget.progress(run.spent), note)
    return TrainResult(run.model, tuple(run.history), limit)
