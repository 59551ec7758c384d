"""What an audit of rollouts has shown about a model. See `verdict.py` for the terms."""

import math

import numpy as np

from ..core.status import Status
from ..metrics.rollouts import LONG_RUN
from ..report.numbers import error_text
from ..report.rollout_findings import RolloutFindings, median
from .verdict import Verdict, too_near


def judge_rollouts(
    name: str,
    found: RolloutFindings,
    *,
    max_error: float | None,
    is_share: bool,
    gaps: tuple[str, ...],
) -> Verdict:
    """A model passes if no rollout blows up, and no error up to the horizon passes the limit."""
    model = "the model" if name == "model" else name
    horizon = found.departure.error.shape[1]
    blow_ups = _blow_ups(model, found, horizon)
    gaps = (*gaps, *_failures(model, found))
    if blow_ups and _all_may_be_growth(found):
        growth = (
            f"{blow_ups.pop()} But the solver's own solution is still growing, and may get as "
            "large. Raise the horizon to find out."
        )
        gaps = (*gaps, growth)
    errors = np.concatenate([rollouts.error for rollouts in found.starts.values()])
    largest = float(np.fmax.reduce(errors, axis=None))
    worst_error = math.inf if blow_ups or gaps else largest

    if max_error is None:
        no_limit = "No limit on the error was given, so nothing can pass."
        outcome = "fail" if blow_ups else "undecided"
        return Verdict(outcome, (*(blow_ups or [no_limit]), *gaps), worst_error)
    limit = error_text(max_error, is_share=is_share)
    faults = list(blow_ups)
    is_above = errors > max_error
    if is_above.any():
        faults.append(
            f"The error of {model} passes the limit of {limit} in {is_above.any(axis=1).sum()} of "
            f"{len(errors)} rollouts, first at step {is_above.any(axis=0).argmax() + 1}."
        )
        departs = median(found.departure.error) > max_error
        if departs.any() and not departs[0]:
            faults.append(
                f"The solver itself amplifies the first step's error of {model} to that limit by "
                f"step {departs.argmax() + 1}."
            )
    if faults:
        return Verdict("fail", tuple(faults), worst_error)
    if gaps:
        return Verdict("undecided", gaps, worst_error)
    within = (
        f"The worst error of {model} in {horizon} steps is "
        f"{error_text(largest, is_share=is_share)}, and the limit is {limit}. No rollout blows up "
        f"in {LONG_RUN * horizon} steps."
    )
    if found.margin * largest > max_error:
        most = error_text(max_error / found.margin, is_share=is_share)
        return Verdict("undecided", (within, too_near(most)), worst_error)
    return Verdict("pass", (within,), worst_error)


def _blow_ups(model: str, found: RolloutFindings, horizon: int) -> list[str]:
    steps = np.concatenate([rollouts.blow_up_step for rollouts in found.starts.values()])
    if not steps.any():
        return []
    return [
        f"{np.count_nonzero(steps)} of {len(steps)} rollouts of {model} blow up within "
        f"{LONG_RUN * horizon} steps, the first at step {steps[steps > 0].min()}."
    ]


def _all_may_be_growth(found: RolloutFindings) -> bool:
    return all(
        rollouts.may_be_growth[rollouts.blow_up_step > 0].all()
        for rollouts in found.starts.values()
    )


def _failures(model: str, found: RolloutFindings) -> list[str]:
    """The gaps that failed solves and failed gradients leave. A blow-up is a finding instead."""
    statuses = {
        f"The oracle failed in some rollouts from {kind} starts": rollouts.status
        for kind, rollouts in found.starts.items()
    }
    attacks = found.attack_status
    statuses[f"Attacking {model} failed at some starts"] = attacks[
        attacks != Status.MODEL_NONFINITE
    ]
    return [
        f"{what} ({Status.summarise(status)}), so the error there is unknown."
        for what, status in statuses.items()
        if status.any()
    ]
