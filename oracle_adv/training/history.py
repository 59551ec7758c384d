"""What a run records about each epoch."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Float

from ..core import trees
from ..core.frameworks import inference
from ..core.norms import norm
from ..fields.power import perturbation_spectrum
from ..oracles.error_operator import residual
from ..oracles.labels import Labelled
from .pool import SURVEYED, Pool, Rows
from .sources import Draw


@dataclasses.dataclass(frozen=True)
class Epoch:
    """One row of a training history. A limit may cut the last epoch short.

    Attributes:
        loss: The mean loss of the epoch's own pairs.
        seconds: Training time since the start. Compilation counts; evaluation, checkpoints and
            the two figures on the attack do not.
        num_solves: Solver calls since the start.
        num_failed: Samples that were left out of this epoch, because their solve failed.
        attack_gain: The mean rise of ||F - label||^2 / 2 from the clean to the drawn input, for
            the model that it was drawn against, on the first 16 samples. `None` without attacks.
        spectrum: The mean [`power_spectrum`][oracle_adv.power_spectrum] of those samples'
            perturbations. Of a pytree, its largest leaf.
        evaluation: What `evaluate` returned after this epoch, or `None`.
    """

    loss: float
    seconds: float
    num_solves: int
    num_failed: int
    attack_gain: float | None = None
    spectrum: tuple[float, ...] | None = dataclasses.field(default=None, repr=False)
    evaluation: Mapping[str, float] | None = None

    def __post_init__(self):
        object.__setattr__(self, "spectrum", self.spectrum and tuple(self.spectrum))


@dataclasses.dataclass(frozen=True)
class TrainResult:
    """What `train` returns.

    Attributes:
        model: The trained model.
        history: One row for each epoch.
        stopped_by: The limit that ended the run: `"epochs"`, `"max_seconds"` or `"max_solves"`.
    """

    model: Any
    history: tuple[Epoch, ...]
    stopped_by: str = "epochs"


class AttackWatch:
    """Follows the attack on the samples whose clean labels are known."""

    def __init__(self, pool: Pool):
        self.clean, self.inputs = trees.take((pool.clean, pool.inputs), slice(SURVEYED))
        self.grid = pool.oracle and pool.oracle.grid
        gains = np.full(len(self.clean.status), np.nan)
        self.state = {"gains": gains, "inputs": jax.tree.map(np.array, self.inputs)}

    def record(self, model: Any, rows: Rows, draw: Draw) -> None:
        """Takes in one step's draws, and the model that they were drawn against."""
        watched = rows < len(self.clean.status)
        if watched.any():
            rows, drawn = rows[watched], jax.tree.map(np.array, self.clean)
            new = trees.take((draw.pair, draw.input), watched)
            trees.put((drawn, self.state["inputs"]), rows, new)
            before, after = (np.float64(_errors(model, p)) for p in (self.clean, drawn))
            gains = np.where(self.clean.ok & drawn.ok, (after**2 - before**2) / 2, np.nan)
            self.state["gains"][rows] = gains[rows]

    def close_epoch(self) -> tuple[float | None, tuple[float, ...] | None]:
        """The epoch's gain and spectrum."""
        seen = np.isfinite(self.state["gains"])
        if not seen.any():
            return None, None
        gain = float(self.state["gains"][seen].mean())
        self.state["gains"][:] = np.nan
        pair = trees.take((self.inputs, self.state["inputs"]), seen)
        return gain, tuple(perturbation_spectrum(*pair, self.grid and self.grid.num_dims).tolist())  # pyright: ignore


@eqx.filter_jit
def _errors(model: Any, pairs: Labelled) -> Float[Array, " batch"]:
    model = inference(model)
    return jax.vmap(lambda pair: norm(residual(model(pair.model_inputs), pair.labels)))(pairs)
