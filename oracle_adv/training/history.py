"""What a run records about each epoch, and what it returns."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ..data.dataset import Dataset
from ..execution.tracing import outside_trace_scope

Evaluate = Callable[[Any], Mapping[str, float]]


def evaluated(evaluate: Evaluate, model: Any) -> dict[str, float]:
    """The user's figures for a model."""
    with outside_trace_scope():
        figures = evaluate(model)
    if not isinstance(figures, Mapping):
        raise TypeError("`evaluate` must return a mapping from names to numbers.")
    return {name: float(value) for name, value in figures.items()}


@dataclasses.dataclass(frozen=True)
class Epoch:
    """One row of `TrainResult.history`. A limit may cut the last epoch short.

    A run that goes [in rounds](training.md#when-solves-are-scarce) has one row for each round, and
    measures no `attack_gain` and no `spectrum`.

    Attributes:
        loss: The mean loss of the epoch's own pairs, without those that were replayed. In a round
            it is that of the last 20 updates.
        seconds: The training time since the start. It counts compilation, but not `evaluate`,
            checkpoints, or measuring `attack_gain` and `spectrum`.
        num_solves: The solver calls since the start, with those that a `store` answered.
        num_failed: The samples that were left out of this epoch, because their solve failed.
        attack_gain: How much the attack raised ||F - label||^2 / 2 from the clean to the drawn
            input, for the model that it was drawn against. It is the mean over the first 16
            samples. Without attacks it keeps its default, `None`.
        spectrum: The mean [`power_spectrum`][oracle_adv.power_spectrum] of those samples'
            perturbations, or by default `None`. For pytrees it is that of the largest leaf.
        evaluation: What `evaluate` returned after this epoch. The default, `None`, says that it
            was not called.
    """

    loss: float
    seconds: float
    num_solves: int
    num_failed: int
    attack_gain: float | None = None
    spectrum: tuple[float, ...] | None = dataclasses.field(default=None, repr=False)
    evaluation: Mapping[str, float] | None = None

    def __post_init__(self):
        if self.spectrum is not None:  # It comes back from a checkpoint as a list.
            object.__setattr__(self, "spectrum", tuple(self.spectrum))


class Losses(NamedTuple):
    """One model's mean loss on held-out pairs, which is NaN for a kind of which there are none.

    Attributes:
        clean: On clean inputs.
        proposed: On inputs that the run proposed.
    """

    clean: float
    proposed: float

    @property
    def total(self) -> float:
        """Their sum, by which models are compared."""
        return math.fsum(loss for loss in self if not math.isnan(loss))


@dataclasses.dataclass(frozen=True)
class HeldOut:
    """How a run in rounds changed the loss on pairs that it did not train on. It can be printed.

    Attributes:
        before: The starting model's mean loss, as `before.clean` and `before.proposed`. If that
            model was trained on the clean pairs, the first flatters it.
        after: The same for the model that was returned.
        best_round: The round that gave that model, or 0 if it is the starting model.
    """

    before: Losses
    after: Losses
    best_round: int

    def __str__(self) -> str:
        if not self.best_round:
            return (
                "No trained model beat the starting one, so that is returned. Its held-out loss is "
                f"{self.before.clean:.3g} on clean inputs and {self.before.proposed:.3g} on "
                "proposed ones."
            )
        return (
            f"The best model is that of round {self.best_round}. The held-out loss went from "
            f"{self.before.clean:.3g} to {self.after.clean:.3g} on clean inputs, and from "
            f"{self.before.proposed:.3g} to {self.after.proposed:.3g} on proposed ones."
        )


@dataclasses.dataclass(frozen=True)
class TrainResult:
    """What [`train`][oracle_adv.train] returns.

    Attributes:
        model: The trained model. For a `TorchModel`, the PyTorch module is `model.module`.
        history: One `Epoch` for each pass over the inputs, or for each round.
        stopped_by: The limit that ended the run: `"epochs"` by default, `"max_seconds"` or
            `"max_solves"`. It is `"constraint"` if a run in rounds found no more new inputs to
            solve.
        solved: Every pair that an `ExternalOracle` solved for the run, as NumPy batches in
            `solved.inputs` and `solved.outputs`. In a `Rollout` each pair is one step. For a
            solver in JAX it keeps its default, `None`.
        held_out: For a run [in rounds](training.md#when-solves-are-scarce), the mean loss on pairs
            that it did not train on: `held_out.before` for the starting model and `held_out.after`
            for this one, each with the fields `clean` and `proposed`. `held_out.best_round` is the
            round that gave the model, or 0 if none beat the starting one. Print it for a summary.
            For other runs it keeps its default, `None`.
    """

    model: Any
    history: tuple[Epoch, ...]
    stopped_by: str = "epochs"
    solved: Dataset | None = dataclasses.field(default=None, repr=False, compare=False)
    held_out: HeldOut | None = None
