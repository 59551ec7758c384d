"""What a run records about each epoch, and what it returns."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from ..data.dataset import Dataset


@dataclasses.dataclass(frozen=True)
class Epoch:
    """One row of a training history. A limit may cut the last epoch short.

    Attributes:
        loss: The mean loss of the epoch's own pairs, without those that were replayed.
        seconds: The training time since the start. It counts compilation, but not `evaluate`,
            checkpoints, or measuring `attack_gain` and `spectrum`.
        num_solves: The solver calls since the start, with those that a `store` answered.
        num_failed: The samples that were left out of this epoch, because their solve failed.
        attack_gain: How much the attack raised ||F - label||^2 / 2 from the clean to the drawn
            input, for the model that it was drawn against. It is the mean over the first 16
            samples, or `None` without attacks.
        spectrum: The mean [`power_spectrum`][oracle_adv.power_spectrum] of those samples'
            perturbations, or `None`. For inputs that are pytrees it is that of the largest leaf.
        evaluation: What `evaluate` returned after this epoch, or `None` if it was not called.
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


@dataclasses.dataclass(frozen=True)
class TrainResult:
    """What `train` returns.

    Attributes:
        model: The trained model.
        history: One `Epoch` for each pass over the inputs.
        stopped_by: The limit that ended the run: `"epochs"`, `"max_seconds"` or `"max_solves"`.
        solved: Every pair that an `ExternalOracle` solved for the run, as NumPy batches in
            `solved.inputs` and `solved.outputs`. In a `Rollout` each pair is one step. It is `None`
            for a solver in JAX.
    """

    model: Any
    history: tuple[Epoch, ...]
    stopped_by: str = "epochs"
    solved: Dataset | None = dataclasses.field(default=None, repr=False, compare=False)
