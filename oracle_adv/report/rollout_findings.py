"""What an audit of rollouts found about one model, and the figures that sum it up."""

import dataclasses
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from ..metrics.rollouts import Rollouts
from ..training.history import Epoch
from .figures import Figures


class WorstRollout(NamedTuple):
    """The rollout that failed soonest.

    Attributes:
        kind: Whether its start is `"clean"`, `"random"` or `"attacked"`.
        sample: The clean input that its start is, or lies near.
        valid_steps: Its valid time.
        solver: The solver's outputs along a line through space.
        model: The model's.
    """

    kind: str
    sample: int
    valid_steps: float
    solver: Float[np.ndarray, "steps points"]
    model: Float[np.ndarray, "steps points"]


@dataclasses.dataclass(frozen=True)
class RolloutFindings:
    """One model's part of a [`RolloutAudit`][oracle_adv.RolloutAudit].

    Attributes:
        starts: Its rollouts from `"clean"`, `"random"` and `"attacked"` starts, apart from any that
            a limit left out.
        departure: The solver's own rollouts, after the model has taken the first step.
        attack_status: The status of each attack.
        margin: How many times below the limit its error must be for a pass. It is 1 if the attack
            had exact gradients.
        worst: The rollout that failed soonest, or `None` if a limit left no room for it.
        training: The history of the model's training, if it came with one.
    """

    starts: dict[str, Rollouts]
    departure: Rollouts
    attack_status: Int[np.ndarray, " attacked"]
    margin: float
    worst: WorstRollout | None
    training: tuple[Epoch, ...] | None


def summarise_rollouts(found: RolloutFindings) -> Figures:
    """One model's entry in `audit.json`, apart from its verdict."""
    figures = {kind: _of_rollouts(rollouts) for kind, rollouts in found.starts.items()}
    figures["solver_departure"] = _of_curves(found.departure)
    if "attacked" in found.starts and "random" in found.starts:
        random, attacked = found.starts["random"], found.starts["attacked"]
        is_shared = np.isin(random.sample, attacked.sample)
        figures["random_at_attacked"] = {
            "median_valid_steps": float(median(random.valid_steps[is_shared])),
            "median_worst_error": float(median(random.worst_errors[is_shared])),
        }
    if found.worst is not None:
        worst = found.worst
        figures["worst_case"] = {
            "kind": worst.kind,
            "sample": worst.sample,
            "valid_steps": worst.valid_steps,
        }
    return figures


def median(values: np.ndarray) -> np.ndarray:
    """Over the first axis, without NaN. Of two middle values it takes the lower, never infinity."""
    count = np.count_nonzero(~np.isnan(values), axis=0)
    middle = np.maximum(count - 1, 0) // 2
    return np.take_along_axis(np.sort(values, axis=0), np.asarray(middle)[None], axis=0)[0]


def _of_curves(rollouts: Rollouts) -> Figures:
    return {
        "count": len(rollouts.sample),
        "median_error": median(rollouts.error).tolist(),
        "worst_error": np.fmax.reduce(rollouts.error).tolist(),
        "median_worst_error": float(median(rollouts.worst_errors)),
        "median_valid_steps": float(median(rollouts.valid_steps)),
        "least_valid_steps": float(np.fmin.reduce(rollouts.valid_steps)),
    }


def _of_rollouts(rollouts: Rollouts) -> Figures:
    blow_ups = rollouts.blow_up_step[rollouts.blow_up_step > 0]
    spectrum_drift = None
    if rollouts.spectra is not None:
        ours, theirs = (power[1:] for power in rollouts.spectra)
        spectrum_drift = float(np.abs(ours - theirs).sum() / theirs.sum()) if theirs.any() else None
    return _of_curves(rollouts) | {
        "failed_solves": int(np.count_nonzero(rollouts.status)),
        "blow_ups": len(blow_ups),
        "earliest_blow_up": int(blow_ups.min()) if len(blow_ups) else None,
        "mean_drift": median(rollouts.drift).tolist(),
        "spectrum_drift": spectrum_drift,
    }
