"""The checks and the defaults of `train`'s arguments."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import optax
from jaxtyping import PRNGKeyArray, PyTree

from ..constraints.protocol import AbstractConstraint
from ..core import trees
from ..core.arguments import check_count, check_positive, check_type
from ..core.errors import Argument, ArgumentError
from ..core.keys import as_key
from ..execution.devices import Devices, as_mesh
from ..external.torch_training import trains_torch
from ..fitting.losses import RelativeLoss
from ..fitting.spread_loss import loss_for_run
from ..oracles.labels import Labelled
from ..oracles.protocol import AbstractOracle
from ..oracles.trajectory import Trajectory
from .checkpoint import Checkpoint, DefaultLoss
from .limits import Limits
from .rollouts import StepwiseLoss, first_steps, loss_for_rollouts
from .samples import target_floor
from .sources import AbstractSource, Reuse
from .step import Trainer, as_learner

LEARNING_RATE = 4e-3
_EPOCHS = 100
_MOST_DRAWS_PER_SOLVE = 10


def as_single_key(key: PRNGKeyArray) -> PRNGKeyArray:
    """Converts a user's key, and refuses a batch of them."""
    key = as_key(key)
    if key.shape:
        raise ValueError(f"`key` must be one key, since training mixes samples, not {key.shape}.")
    return key


def check_task(
    oracle: AbstractOracle | None,
    constraint: AbstractConstraint | None,
    *,
    outputs: PyTree,
    source: AbstractSource | None,
    replay: int | None,
    max_solves: int | None,
) -> None:
    """Raises if the run has no labels, or if clean training is given what only attacks use."""
    if constraint is None:
        for_attacks = {"source": source, "replay": replay or None, "max_solves": max_solves}
        for name, value in for_attacks.items():
            if value is not None:
                raise ArgumentError(
                    Argument(name), " is for attacked inputs, so it needs a `constraint`."
                )
    if oracle is None and (outputs is None or constraint is not None):
        raise ValueError("`oracle` may be None only for clean training on `outputs`.")


def check_evaluation(evaluate: Callable | None, evaluate_every: int) -> None:
    """Raises unless the interval is a count, and there is something to call at it."""
    check_count("evaluate_every", evaluate_every)
    if evaluate is None and evaluate_every != 1:
        raise ValueError("`evaluate_every` says how often to call `evaluate`, so it needs one.")


def choose_devices(devices: Devices, model: Any) -> Devices:
    """The user's devices, or none for a PyTorch network, which stays on its own."""
    mesh = as_mesh(devices)
    if mesh is None or not trains_torch(model):
        return devices
    if mesh.is_multi_process:
        raise ArgumentError(
            "A PyTorch model is trained in one process, but ", Argument("devices"), " has several."
        )
    return None


def choose_source(source: AbstractSource | None) -> AbstractSource:
    """The user's source, or the default."""
    source = Reuse() if source is None else source
    check_type("source", source, AbstractSource, "Attacked()")
    return source


def choose_replay(
    replay: int | None, source: AbstractSource, constraint: AbstractConstraint | None
) -> int:
    """The number of earlier pairs that go with each new one."""
    if replay is None:
        return 1 if constraint is not None and isinstance(source, Reuse) else 0
    check_count("replay", replay, least=0)
    return replay


def with_default_loss(
    trainer: Trainer, model: Any, clean: Labelled, checkpoint: Checkpoint | None
) -> Trainer:
    """Fits the default loss to a run that has none. One that resumes keeps what it began with.

    On trajectories, the user's loss or the default one is applied to each step.
    """
    if isinstance(trainer.oracle, Trajectory):
        one_step = trees.replace(trainer, oracle=trainer.oracle.oracle)
        loss = with_default_loss(one_step, model, first_steps(clean), checkpoint).loss
        assert loss is not None
        if trainer.loss is None:
            loss = loss_for_rollouts(loss, model, clean, trainer.oracle, trainer.source)
        return trees.replace(trainer, loss=StepwiseLoss(loss))
    if trainer.loss is not None:
        return trainer
    if checkpoint is not None and checkpoint.default_loss is DefaultLoss.RELATIVE:
        return trees.replace(trainer, loss=RelativeLoss(target_floor(clean)))
    learner = as_learner(trainer, model, clean)
    loss = loss_for_run(clean, learner, trainer.oracle)
    return trees.replace(trainer, loss=loss)


def choose_learning_rate(
    learning_rate: float | None, optimiser: optax.GradientTransformation | None
) -> float | None:
    """The rate of the default optimiser, or `None` if the user brings an optimiser."""
    if learning_rate is None:
        return LEARNING_RATE if optimiser is None else None
    if optimiser is not None:
        raise ArgumentError(
            Argument("learning_rate"),
            " sets the rate of the default optimiser, so it cannot go with `optimiser`. Give the "
            "rate to your optimiser instead, as in `optax.adam(1e-3)`.",
        )
    if callable(learning_rate):
        raise TypeError("`learning_rate` is a number. Give its course as `schedule`.")
    check_positive("learning_rate", learning_rate)
    return learning_rate


def choose_limits(
    num_samples: int,
    source: AbstractSource,
    *,
    epochs: int | None,
    max_seconds: float | None,
    max_solves: int | None,
    repeats_are_free: bool,
) -> Limits:
    """The user's limits, with a default for the epochs if nothing else would end the run."""
    # A source that keeps the clean labels need not solve at all.
    solves_run_out = max_solves is not None and not source.keeps_label
    if epochs is None and max_seconds is None and not solves_run_out:
        epochs = _EPOCHS
    limits = Limits(num_samples, epochs=epochs, max_seconds=max_seconds, max_solves=max_solves)
    if repeats_are_free and max_solves is not None and epochs is None and max_seconds is None:
        max_draws = _MOST_DRAWS_PER_SOLVE * (max_solves + num_samples)
        return dataclasses.replace(limits, max_draws=max_draws)
    return limits


def choose_batch_sizes(
    num_samples: int, *, batch_size: int, attack_batch_size: int
) -> tuple[int, int]:
    """The pairs in one update, and the rows in one step, which is a whole number of updates."""
    check_count("batch_size", batch_size)
    check_count("attack_batch_size", attack_batch_size)
    batch_size = min(batch_size, num_samples)
    updates_per_step = math.ceil(min(attack_batch_size, num_samples) / batch_size)
    return batch_size, batch_size * updates_per_step


def require_solves(limits: Limits, least: int, reason: str) -> None:
    """Raises if `max_solves` is below the least that the run needs, for the reason given."""
    if limits.max_solves is not None and limits.max_solves < least:
        raise ArgumentError(Argument("max_solves", limits.max_solves), f" is too few: {reason}.")
