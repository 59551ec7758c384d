"""A run in progress: its steps, its clock and its reports of failure."""

import dataclasses
import math
import time
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from ..core import trees
from ..core.status import Status
from ..execution.devices import agree, local, replicate, writes
from .budget import Budget, Spent
from .checkpoint import Checkpoint
from .history import AttackWatch, Epoch
from .pool import Pool, Rows
from .step import Trainer, TrainState, train_step

Evaluate = Callable[[Any], Mapping[str, float]]


@dataclasses.dataclass
class Run:
    """Everything that follows from `train`'s arguments, and all that changes."""

    trainer: Trainer
    state: TrainState
    pool: Pool
    budget: Budget
    spent: Spent
    key: PRNGKeyArray
    width: int
    evaluate: Evaluate | None
    evaluate_every: int

    def __post_init__(self):
        self.history: list[Epoch] = []
        self.watch = AttackWatch(self.pool)
        self.compiled, self.epoch = False, 0

    def _arrays(self) -> dict[str, Any]:
        return {
            "weights": self.trainer.partition(self.state.model)[0],
            "optimiser": self.state.optimiser_state,
            "clean": self.pool.clean,
            "pool": self.pool.state,
            "replay": self.pool.replay and self.pool.replay.state,
            "watch": self.watch.state,
        }

    def save(self, checkpoint: Checkpoint) -> None:
        """Writes all that changes."""
        if writes(self.trainer.devices):
            checkpoint.save(self._arrays(), self.spent, self.history)

    def resume(self, checkpoint: Checkpoint) -> None:
        """Reads it back."""
        arrays, self.spent, self.history = checkpoint.load(self._arrays())
        model = self.trainer.combine(arrays["weights"], self.state.model)
        self.state = TrainState(model, arrays["optimiser"])
        self.pool.state, self.watch.state = arrays["pool"], arrays["watch"]
        if self.pool.replay:
            self.pool.replay.state = arrays["replay"]

    def start(self) -> None:
        """Puts the state on the devices, and brings all processes into step."""
        mesh = self.trainer.devices
        self.state, self.spent.seconds = (
            replicate(self.state, mesh),
            agree(self.spent.seconds, mesh),
        )
        if agree(self.spent.samples, mesh) != self.spent.samples:
            raise ValueError(
                "The processes found different checkpoints. They must share `directory`."
            )

    @property
    def model(self) -> Any:
        """The model as it is now, tied to no device."""
        return local(self.state.model, self.trainer.devices)

    def step(self) -> None:
        """Trains on the next batch, and closes the epoch if that was its last."""
        start, spent, pool = time.perf_counter(), self.spent, self.pool
        done, cursor = divmod(spent.samples, pool.size)
        if self.epoch != done + 1:
            self.epoch, self.epoch_key = done + 1, jax.random.fold_in(self.key, done + 1)
            self.order = pool.order(self.epoch_key)
        rows = self.order[cursor : cursor + self.budget.affordable(spent, self.width)]
        span = np.array(
            [self.budget.progress(spent, ahead) for ahead in (0, len(rows))], np.float32
        )
        # Padding takes up its share of the span, so stretch that to end with the real rows.
        span[1] = span[0] + (span[1] - span[0]) * self.width / len(rows)
        model, batch = self.state.model, pool.batch(rows, self.width, self.epoch_key)
        self.state, report = train_step(self.trainer, self.state, batch, span)  # pyright: ignore
        report = pool.record(rows, report)
        if (bad := ~np.isfinite(report.loss) | (report.status == Status.MODEL_NONFINITE)).any():
            raise self._diverged(f", at sample {rows[bad.argmax()]}")

        seconds = agree(time.perf_counter() - start, self.trainer.devices)
        spent.seconds += seconds
        spent.step_seconds = seconds if self.compiled else spent.step_seconds
        spent.setup_seconds = spent.setup_seconds if spent.samples else spent.seconds
        spent.samples, self.compiled = spent.samples + len(rows), True
        if report.draw is not None:
            spent.solves += int(report.draw.num_solves.sum())
            if (most := int(report.draw.num_solves.max())) or report.draw.pair.ok.any():
                spent.sample_solves = max(most, spent.sample_solves or 0)
            self.watch.record(model, rows, report.draw)
        last = self.budget.reached(spent) is not None
        if last or spent.samples % pool.size == 0:
            self._close_epoch(self.order[: cursor + len(rows)], last)

    def _close_epoch(self, rows: Rows, last: bool) -> None:
        loss, status = self.pool.state["loss"][rows], self.pool.state["status"][rows]
        failed = int(np.count_nonzero(status))
        if failed == len(rows) and (len(rows) == self.pool.size or not self.history):
            failures = self.pool.describe_failures(rows)
            raise RuntimeError(f"Nothing to train on in epoch {self.epoch}: {failures}")
        if failed and not any(row.num_failed for row in self.history):
            failures = self.pool.describe_failures(rows)
            warnings.warn(f"Left out of epoch {self.epoch}: {failures}", stacklevel=4)
        if last and not trees.all_finite(self.trainer.partition(self.model)[0]):
            raise self._diverged()
        evaluation = None
        if self.evaluate is not None and (last or self.epoch % self.evaluate_every == 0):
            if not isinstance(figures := self.evaluate(self.model), Mapping):
                raise TypeError("`evaluate` must return a mapping from names to numbers.")
            evaluation = {name: float(value) for name, value in figures.items()}
        mean = float(loss[status == 0].mean()) if failed < len(rows) else math.nan
        counts = (self.spent.seconds, self.spent.solves, failed)
        self.history.append(Epoch(mean, *counts, *self.watch.close_epoch(), evaluation))

    def _diverged(self, where: str = "") -> FloatingPointError:
        return FloatingPointError(
            f"The model or its loss became NaN or infinite in epoch {self.epoch}{where}. "
            "Lower the learning rate, or keep the inputs in the model's domain with the "
            "constraint's `lower` and `upper`."
        )
