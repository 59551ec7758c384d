"""A run in progress: its steps, its clock and its history."""

import time
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, PRNGKeyArray

from ..core.errors import Argument, ArgumentError
from ..core.progress import ShowProgress
from ..core.sharing import with_sharing
from ..core.status import Status, valid_mean
from ..execution.devices import agree, local, replicate, writes
from ..external.torch_training import with_own_networks, with_weights_loaded
from .account import Account, Charge
from .checkpoint import Checkpoint, Saved
from .history import Epoch, Evaluate, TrainResult, evaluated
from .limits import Limits, Spent
from .pool import Pool, Rows
from .sources import Draw
from .step import Trainer, TrainState, train_step
from .watch import AttackWatch


class Run:
    """The host loop around `train_step`, with all that changes from one step to the next.

    Args:
        trainer: The settings of each step.
        state: The model and the optimiser's state to start from.
        pool: The samples.
        limits: When to stop.
        account: Counts the solver's calls.
        spent: What the setup has used.
        key: For the order of the samples and for the source.
        evaluate: Gives the user's figures for the history.
        evaluate_every: The epochs between its calls.
    """

    def __init__(
        self,
        trainer: Trainer,
        state: TrainState,
        pool: Pool,
        *,
        limits: Limits,
        account: Account,
        spent: Spent,
        key: PRNGKeyArray,
        evaluate: Evaluate | None,
        evaluate_every: int,
    ):
        self.trainer = trainer
        self.state = state
        self.pool = pool
        self.limits = limits
        self.account = account
        self.spent = spent
        self.key = key
        self.evaluate = evaluate
        self.evaluate_every = evaluate_every
        self.history: list[Epoch] = []
        self.watch = AttackWatch(pool)
        self.shuffle = pool.shuffle(key, epoch=1)
        self.has_compiled = False

    @property
    def model(self) -> Any:
        """The model as it is now, tied to no device."""
        return with_sharing(local(self.state.model, self.trainer.devices), self.state.sharing)

    def save(self, checkpoint: Checkpoint) -> None:
        """Writes all that changes during the run."""
        if writes(self.trainer.devices):
            saved = Saved(arrays=self._arrays(), spent=self.spent, history=self.history)
            checkpoint.save(saved, self.account.ledger)

    def resume_or_save(self, checkpoint: Checkpoint) -> None:
        """Takes up the run from what `save` wrote, or writes its first checkpoint."""
        if not checkpoint.exists:
            self.save(checkpoint)
            return
        checkpoint.load_solves(into=self.account.ledger)
        arrays, self.spent, self.history = checkpoint.load(like=self._arrays())
        model = self.trainer.combine(arrays["weights"], self.state.model)
        self.state = TrainState(model, arrays["optimiser"], self.state.sharing)
        self.pool.state = arrays["pool"]
        self.watch.state = arrays["watch"]
        if self.pool.replay is not None:
            self.pool.replay.state = arrays["replay"]

    def _arrays(self) -> dict[str, Any]:
        weights, _ = self.trainer.partition(self.state.model)
        return {
            "weights": weights,
            "optimiser": self.state.optimiser_state,
            "clean": self.pool.clean,
            "pool": self.pool.state,
            "replay": None if self.pool.replay is None else self.pool.replay.state,
            "watch": self.watch.state,
        }

    def finish(self, checkpoint: Checkpoint | None, show: ShowProgress) -> TrainResult:
        """Takes steps until a limit is reached."""
        self._join_devices()
        limit = self.limits.reached(self.spent)
        while limit is None:
            self.step()
            limit = self.limits.reached(self.spent)
            if checkpoint is not None and (checkpoint.is_due or limit is not None):
                self.save(checkpoint)
            show(self.limits.progress(self.spent) if limit is None else 1, self._note())
        return TrainResult(
            model=with_own_networks(self.model),
            history=tuple(self.history),
            stopped_by=limit,
            solved=self.account.solved(),
        )

    def _join_devices(self) -> None:
        """Puts the state on every device, and makes sure that all processes start alike."""
        mesh = self.trainer.devices
        self.state = replicate(self.state, mesh)
        self.spent.seconds = agree(self.spent.seconds, mesh)
        if agree(self.spent.samples, mesh) != self.spent.samples:
            raise ArgumentError(
                "The processes found different checkpoints. They must share ",
                Argument("directory"),
                ".",
            )

    def _note(self) -> str:
        if not self.history:
            return ""
        return f"epoch {len(self.history)}, loss {self.history[-1].loss:.3g}"

    def step(self) -> None:
        """Trains on the next batch, and closes the epoch if that was its last."""
        start = time.perf_counter()
        epochs_done, first = divmod(self.spent.samples, self.pool.samples.size)
        if self.shuffle.epoch != epochs_done + 1:
            self.shuffle = self.pool.shuffle(self.key, epoch=epochs_done + 1)
        count = self.limits.affordable(self.spent, wanted=self.pool.rows_per_step)
        rows = self.shuffle.order[first : first + count]

        attacked_model = self.state.model
        batch = self.pool.batch(rows, self.shuffle)
        span = self._span(len(rows))
        with self.account.charging(limit=self.limits.solves_left(self.spent)) as charge:
            self.state, report = train_step(self.trainer, self.state, batch, span)
            report = self.pool.record_step(rows, report)  # It waits for the step to end.
        diverged = ~np.isfinite(np.asarray(report.loss)) | (report.status == Status.MODEL_NONFINITE)
        if diverged.any():
            raise self._divergence(where=f", at sample {rows[diverged.argmax()]}")

        self._count_time(time.perf_counter() - start)
        self.spent.samples += len(rows)
        if report.draw is not None:
            self._count_solves(report.draw, charge)
            self.watch.record(attacked_model, rows, report.draw)
        is_last = self.limits.reached(self.spent) is not None
        if is_last or first + len(rows) == self.pool.samples.size:
            reached = self.shuffle.order[: first + len(rows)]
            failed = rows[report.status != Status.OK]
            if charge.is_cut_short and len(failed) < len(reached):
                reached = np.setdiff1d(reached, failed)  # The limit is to blame, not the solver.
            self._close_epoch(reached, is_last)

    def _span(self, num_rows: int) -> Float[np.ndarray, " 2"]:
        """The progress at the start and at the end of the next batch, for the schedule."""
        before = np.float32(self.limits.progress(self.spent))
        after = np.float32(self.limits.progress(self.spent, ahead=num_rows))
        # Padding takes up its share of the span, so stretch that for the real rows to end `after`.
        end = before + (after - before) * self.pool.rows_per_step / num_rows
        return np.array([before, end], np.float32)

    def _count_time(self, seconds: float) -> None:
        seconds = agree(seconds, self.trainer.devices)
        self.spent.seconds += seconds
        if self.spent.samples == 0:
            self.spent.setup_seconds = self.spent.seconds
        if self.has_compiled:  # A process's first step says little about how long the next takes.
            self.spent.step_seconds = seconds
        self.has_compiled = True

    def _count_solves(self, draw: Draw, charge: Charge) -> None:
        calls = draw.num_solves * self.account.calls_per_solve
        self.spent.solves += charge.or_else(int(calls.sum()))
        most = int(calls.max())
        # Draws that failed before any solve do not show that a draw is free.
        if most > 0 or draw.pair.ok.any():
            self.spent.sample_solves = max(most, self.spent.sample_solves or 0)

    def _close_epoch(self, rows: Rows, is_last: bool) -> None:
        num_failed = self.pool.report_failures(
            rows,
            epoch=self.shuffle.epoch,
            warned=any(epoch.num_failed for epoch in self.history),
            stacklevel=6,  # Past this method, `step`, `finish`, `train` and its decorator.
        )
        # Earlier, weights that are not finite show in the next step's loss.
        if is_last and not self._has_finite_weights():
            raise self._divergence()
        evaluation = self._evaluation(is_last)
        attack = self.watch.close_epoch()
        epoch = Epoch(
            loss=valid_mean(self.pool.state["loss"][rows], self.pool.state["status"][rows]),
            seconds=self.spent.seconds,
            num_solves=self.spent.solves,
            num_failed=num_failed,
            attack_gain=attack.gain,
            spectrum=attack.spectrum,
            evaluation=evaluation,
        )
        self.history.append(epoch)

    def _has_finite_weights(self) -> bool:
        weights, _ = self.trainer.partition(self.model)
        return all(np.isfinite(np.asarray(leaf)).all() for leaf in jax.tree.leaves(weights))

    def _evaluation(self, is_last: bool) -> dict[str, float] | None:
        is_due = is_last or self.shuffle.epoch % self.evaluate_every == 0
        if self.evaluate is None or not is_due:
            return None
        return evaluated(self.evaluate, with_weights_loaded(self.model))

    def _divergence(self, where: str = "") -> FloatingPointError:
        return FloatingPointError(
            f"The model or its loss became NaN or infinite in epoch {self.shuffle.epoch}{where}. "
            "Lower the learning rate, or keep the inputs in the model's domain with the "
            "constraint's `lower` and `upper`."
        )
