"""Training in rounds: propose inputs, solve them, and train on all pairs so far.

Some clean pairs, and some of the latest round's, are held out. They decide which model goes on:
the one just trained, the best one before it, or the one that the run started from. The next round
trains on those proposed pairs too, so only a few solves of the last round never become labels.
"""

import contextlib
import dataclasses
import math
import time
import warnings
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PRNGKeyArray, PyTree

from ..core import trees
from ..core.output_errors import per_entry
from ..core.progress import ShowProgress
from ..core.sharing import with_sharing
from ..external.torch_training import with_own_networks, with_weights_loaded
from ..learning.pairs import rows_of
from ..learning.proposing import Proposer
from ..learning.regions import Regions
from ..learning.rival import new_rival
from ..learning.runs import OutputUnits, Runs
from ..oracles import tasks
from ..oracles.labels import Labelled, describe_failures, label
from .account import Account
from .checkpoint import Checkpoint, Saved
from .contest import Groups, mean_losses, run_cycle
from .history import Epoch, Evaluate, HeldOut, Losses, TrainResult, evaluated
from .limits import Limits, Spent
from .planning import round_size
from .samples import Samples
from .step import Trainer, TrainState

_UPDATES = 120  # In the cycle of one round.
_CLOSING_UPDATES = (320, 640, 1280, 2560)  # After the last round, for as long as a cycle gains
_WORTHWHILE = 0.15  # this share of the held-out loss.
_GENTLER = 3  # A cycle that is not kept divides the learning rate by this.
_MOST_HELD_OUT = 32  # Of either kind.
_MOST_SHOWN = 4096  # The proposer sees the clean pairs, and so many of the latest.
_MOST_BYTES = 2**30  # Beyond this the oldest proposed pairs are forgotten.


@dataclasses.dataclass(frozen=True)
class _Progress:
    """All that changes during a run. Checkpoints hold these fields by name.

    Attributes:
        best: The best model so far, with its optimiser's state.
        proposed: The pairs that were proposed, failed ones too.
        rival: The proposer's network, if it has one.
        spent: What the run has used.
        history: One row for each round that has been trained on.
        num_rounds: The rounds that have been solved.
        num_failed: How many solves of the latest round failed.
        judging_round: The latest round in which a solve succeeded. Some of its pairs are held out.
        num_latest: How many of the pairs come from that round, or from later ones.
        best_round: The round that gave `best`, or 0 for the starting model.
        rate: A factor on the learning rate.
        got_worse: Whether the latest round trained only models that are worse than the first.
        is_exhausted: Whether the constraint has no new inputs left.
        is_closed: Whether the closing cycles are done.
    """

    best: TrainState
    proposed: Labelled
    rival: Any
    spent: Spent
    history: tuple[Epoch, ...] = ()
    num_rounds: int = 0
    num_failed: int = 0
    judging_round: int = 0
    num_latest: int = 0
    best_round: int = 0
    rate: float = 1.0
    got_worse: bool = False
    is_exhausted: bool = False
    is_closed: bool = False


# The fields that a checkpoint holds as JSON.
_NOTES = (
    "num_rounds",
    "num_failed",
    "judging_round",
    "num_latest",
    "best_round",
    "rate",
    "got_worse",
    "is_exhausted",
    "is_closed",
)


class Rounds:
    """A run in rounds. Each stage takes the progress so far, and returns the new one.

    Args:
        trainer: The settings of an update, with the oracle, the constraint and the loss.
        start: The model and the optimiser's state to start from.
        samples: The clean inputs.
        clean: The pairs of some or all of them.
        limits: When to stop.
        account: Counts the solver's calls.
        largest_round: The most inputs that a round proposes.
        key: For all random choices.
        evaluate: Gives the user's figures for the history.
        evaluate_every: The rounds between its calls.
    """

    def __init__(
        self,
        trainer: Trainer,
        start: TrainState,
        samples: Samples,
        clean: Labelled,
        *,
        limits: Limits,
        account: Account,
        largest_round: int,
        key: PRNGKeyArray,
        evaluate: Evaluate | None,
        evaluate_every: int,
    ):
        assert trainer.oracle is not None and trainer.constraint is not None
        assert trainer.loss is not None and samples.radii is not None
        self.trainer, self.oracle, self.loss = trainer, trainer.oracle, trainer.loss
        self.start, self.clean = start, clean
        self.limits, self.account, self.largest_round = limits, account, largest_round
        self.key, self.evaluate, self.evaluate_every = key, evaluate, evaluate_every
        self.regions = Regions(trainer.constraint, samples.inputs, samples.radii, chunk_size=None)

        targets, mask = trees.take(clean.labels, clean.ok), tasks.output_mask_of(self.oracle)
        weights = None if mask is None else per_entry(mask, trees.take(targets, 0), "output_mask")
        self.units = OutputUnits.of(targets, weights, tasks.grid_axes(self.oracle))

    def finish(
        self, spent: Spent, checkpoint: Checkpoint | None, show: ShowProgress
    ) -> TrainResult:
        """Goes on from the checkpoint, or from what the setup has spent, to the end."""
        no_pairs = trees.take(self.clean, slice(0))
        spent = dataclasses.replace(spent, sample_solves=self.account.calls_per_solve)
        progress = _Progress(self.start, proposed=no_pairs, rival=None, spent=spent)
        if checkpoint is not None and checkpoint.exists:
            progress = self._load(checkpoint, like=progress)
        try:
            while not progress.is_closed:
                if checkpoint is not None and checkpoint.is_due:
                    self._save(checkpoint, progress)
                progress = self._next_stage(progress)
                show(self.limits.progress(progress.spent), f"round {progress.num_rounds}")
        finally:  # After an interrupt too, since the ledger then holds a part of a round.
            if checkpoint is not None:
                self._save(checkpoint, progress)
        show(1)
        return self._result(progress)

    def _next_stage(self, progress: _Progress) -> _Progress:
        if len(progress.history) < progress.num_rounds:
            return self._train_round(progress)
        if self._limit(progress) is None:
            return self._solve_round(progress)
        return self._close(progress)

    def _limit(self, progress: _Progress) -> str | None:
        return "constraint" if progress.is_exhausted else self.limits.reached(progress.spent)

    def _solve_round(self, progress: _Progress) -> _Progress:
        began = time.perf_counter()
        known = trees.concatenate(
            [self.clean, trees.take(progress.proposed, slice(-_MOST_SHOWN, None))]
        )
        proposer = Proposer(self.regions, self.units)
        proposer.rival = progress.rival
        inputs = proposer.propose(
            with_weights_loaded(self._model(progress.best)),
            Runs.of(known.model_inputs, known.labels),
            count=round_size(self.limits, progress.spent, self.oracle, self.largest_round),
            key=jax.random.fold_in(self.key, progress.num_rounds),
        )
        count = len(rows_of(inputs))
        if not count:
            return dataclasses.replace(progress, is_exhausted=True)

        with self.account.charging(limit=self.limits.solves_left(progress.spent)) as charge:
            pairs = jax.device_get(label(self.oracle, inputs, devices=self.trainer.devices))
        if not pairs.ok.all() and not charge.is_cut_short:
            self._report_failures(inputs, pairs, progress)
        proposed = trees.concatenate([progress.proposed, trees.replace(pairs, model_inputs=inputs)])
        pair_bytes = sum(leaf[:1].nbytes for leaf in jax.tree.leaves(proposed))
        # Solves that a resumed run finds in its ledger were paid for before it was interrupted.
        solves = max(charge.or_else(0), count * self.account.calls_per_solve)
        seconds = time.perf_counter() - began
        return dataclasses.replace(
            progress,
            proposed=trees.take(proposed, slice(-max(count, _MOST_BYTES // pair_bytes), None)),
            rival=proposer.rival,
            spent=dataclasses.replace(
                progress.spent,
                samples=progress.spent.samples + count,
                solves=progress.spent.solves + solves,
                seconds=progress.spent.seconds + seconds,
                step_seconds=seconds if progress.num_rounds else 0.0,  # The first one compiles.
            ),
            num_rounds=progress.num_rounds + 1,
            num_failed=int(np.count_nonzero(~pairs.ok)),
            # Judged on clean pairs alone, the model that started by knowing them would win.
            judging_round=progress.num_rounds + 1 if pairs.ok.any() else progress.judging_round,
            num_latest=count if pairs.ok.any() else progress.num_latest + count,
        )

    def _report_failures(self, inputs: PyTree, pairs: Labelled, progress: _Progress) -> None:
        """Raises if the first two rounds failed throughout, and otherwise warns once in a run."""
        failures = describe_failures(self.oracle, inputs, pairs.status)
        if progress.num_rounds and not pairs.ok.any() and not progress.proposed.ok.any():
            raise RuntimeError(f"The oracle solves none of the proposed inputs: {failures}")
        if progress.proposed.ok.all():
            warn(f"Left out of round {progress.num_rounds + 1}: {failures}")

    def _train_round(self, progress: _Progress) -> _Progress:
        _, held_out = self._split(progress)
        first = mean_losses(self.start.model, self.loss, held_out)
        if first.total < mean_losses(progress.best.model, self.loss, held_out).total:
            progress = dataclasses.replace(progress, best=self.start, best_round=0)

        updates = max(_UPDATES, 4 * progress.num_latest // self.trainer.batch_size)
        progress, loss, losses = self._contest(progress, updates)
        failed_before = 0 if progress.history else int(np.count_nonzero(~self.clean.ok))
        row = Epoch(
            loss=loss,
            seconds=progress.spent.seconds,
            num_solves=progress.spent.solves,
            num_failed=failed_before + progress.num_failed,
        )
        if progress.num_rounds % self.evaluate_every == 0 and self._limit(progress) is None:
            row = self._with_evaluation(row, progress)
        got_worse = losses.total > first.total
        return dataclasses.replace(progress, history=(*progress.history, row), got_worse=got_worse)

    def _close(self, progress: _Progress) -> _Progress:
        """Trains for as long as that helps, and brings the history's last row up to date."""
        if not progress.history:
            raise ValueError("The constraint allows no input that has not been solved already.")
        _, held_out = self._split(progress)
        first = mean_losses(self.start.model, self.loss, held_out)
        row = progress.history[-1]
        for updates in _CLOSING_UPDATES:
            if self._seconds_left(progress) <= 0:
                break
            before = mean_losses(progress.best.model, self.loss, held_out).total
            progress, loss, after = self._contest(progress, updates)
            if after.total < before:
                row = dataclasses.replace(row, loss=loss)
            if after.total <= first.total:
                progress = dataclasses.replace(progress, got_worse=False)
            if not after.total < before - _WORTHWHILE * abs(before):
                break
        row = self._with_evaluation(
            dataclasses.replace(row, seconds=progress.spent.seconds), progress
        )
        return dataclasses.replace(progress, history=(*progress.history[:-1], row), is_closed=True)

    def _contest(self, progress: _Progress, updates: int) -> tuple[_Progress, float, Losses]:
        """One cycle from the best model, with its loss on the training and the held-out pairs."""
        began = time.perf_counter()
        trained_on, held_out = self._split(progress)
        cycle = run_cycle(
            self.trainer,
            progress.best,
            trained_on,
            updates=updates,
            rate=progress.rate,
            rng=self._generator(progress.num_rounds, updates),
            is_out_of_time=lambda: time.perf_counter() - began > self._seconds_left(progress),
        )
        losses = mean_losses(cycle.state.model, self.loss, held_out)
        seconds = progress.spent.seconds + time.perf_counter() - began
        changes: dict[str, Any] = {"spent": dataclasses.replace(progress.spent, seconds=seconds)}
        if losses.total < mean_losses(progress.best.model, self.loss, held_out).total:
            rate = min(1.0, progress.rate * math.sqrt(_GENTLER))
            changes |= {"best": cycle.state, "best_round": progress.num_rounds, "rate": rate}
        else:
            changes["rate"] = max(progress.rate / _GENTLER, _GENTLER**-6)
        return dataclasses.replace(progress, **changes), cycle.loss, losses

    def _split(self, progress: _Progress) -> tuple[Groups, Groups]:
        """The pairs to train on, and those that are held out."""
        clean = self._generator().permutation(np.flatnonzero(self.clean.ok))
        num_clean = min(math.ceil(len(clean) / 8), len(clean) // 2, _MOST_HELD_OUT)

        proposed = np.flatnonzero(progress.proposed.ok)
        latest = proposed[proposed >= len(progress.proposed.status) - progress.num_latest]
        num_held = min(max(4, len(latest) // 4), math.ceil(len(latest) / 2), _MOST_HELD_OUT)
        held = self._generator(progress.judging_round).permutation(latest)[:num_held]
        trained_on = Groups(
            clean=trees.take(self.clean, clean[num_clean:]),
            proposed=trees.take(progress.proposed, np.setdiff1d(proposed, held)),
        )
        return trained_on, Groups(
            clean=trees.take(self.clean, clean[:num_clean]),
            proposed=trees.take(progress.proposed, held),
        )

    def _generator(self, *numbers: int) -> np.random.Generator:
        return np.random.default_rng([*np.asarray(jax.random.key_data(self.key)), *numbers])

    def _seconds_left(self, progress: _Progress) -> float:
        return (self.limits.max_seconds or math.inf) - progress.spent.seconds

    def _model(self, state: TrainState) -> Any:
        return with_sharing(state.model, state.sharing)

    def _with_evaluation(self, row: Epoch, progress: _Progress) -> Epoch:
        if self.evaluate is None:
            return row
        model = with_weights_loaded(self._model(progress.best))
        return dataclasses.replace(row, evaluation=evaluated(self.evaluate, model))

    def _result(self, progress: _Progress) -> TrainResult:
        _, pairs = self._split(progress)
        held_out = HeldOut(
            before=mean_losses(self.start.model, self.loss, pairs),
            after=mean_losses(progress.best.model, self.loss, pairs),
            best_round=progress.best_round,
        )
        if progress.got_worse or progress.best_round == 0:
            warn(f"Training made the model worse. {held_out}")
        limit = self._limit(progress)
        assert limit is not None
        return TrainResult(
            model=with_own_networks(self._model(progress.best)),
            history=progress.history,
            stopped_by=limit,
            solved=self.account.solved(),
            held_out=held_out,
        )

    def _arrays(self, progress: _Progress) -> dict[str, Any]:
        return {
            "weights": self.trainer.partition(progress.best.model)[0],
            "optimiser": progress.best.optimiser_state,
            "clean": self.clean,
            "proposed": progress.proposed,
            "rival": eqx.filter(progress.rival, eqx.is_array),
        }

    def _save(self, checkpoint: Checkpoint, progress: _Progress) -> None:
        notes = {name: getattr(progress, name) for name in _NOTES}
        saved = Saved(self._arrays(progress), spent=progress.spent, history=list(progress.history))
        checkpoint.save(saved, self.account.ledger, rounds=notes)

    def _load(self, checkpoint: Checkpoint, like: _Progress) -> _Progress:
        checkpoint.load_solves(into=self.account.ledger)
        rival = None
        if checkpoint.holds("rival"):
            rival = new_rival(Runs.of(self.clean.model_inputs, self.clean.labels), self.key)
        proposed = checkpoint.load_pairs("proposed", like=self.clean)
        like = dataclasses.replace(like, proposed=proposed, rival=rival)
        arrays, spent, history = checkpoint.load(like=self._arrays(like))
        model = self.trainer.combine(arrays["weights"], self.start.model)
        return _Progress(
            best=TrainState(model, arrays["optimiser"], self.start.sharing),
            proposed=proposed,
            rival=eqx.combine(arrays["rival"], rival),
            spent=spent,
            history=tuple(history),
            **checkpoint.rounds,
        )


def warn(message: str) -> None:
    """Points at the user's call, from any depth."""
    warnings.warn(message, skip_file_prefixes=(str(Path(__file__).parents[1]), contextlib.__file__))
