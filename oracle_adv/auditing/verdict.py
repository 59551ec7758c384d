"""What an audit has shown about a model: a pass, a failure, or neither.

One error above the limit proves a failure. A pass is the absence of one, so it means something
only if the search was whole and sound. Whatever stands in the way of that is a *gap*.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Literal

import numpy as np

from ..core import trees
from ..core.output_errors import Measure
from ..core.status import Status
from ..report.figures import name_of_worst_output
from ..report.findings import Ending, ModelAudit
from ..report.numbers import error_text

Outcome = Literal["pass", "fail", "undecided"]


@dataclasses.dataclass(frozen=True)
class Verdict:
    """The outcome for one model, or for all.

    Attributes:
        outcome: `"pass"`, `"fail"` or `"undecided"`.
        reasons: Why, in sentences.
        worst_error: The largest error that was found. It is infinite if there is a gap, or if the
            model's output was not finite somewhere.
    """

    outcome: Outcome
    reasons: tuple[str, ...]
    worst_error: float


def judge_model(
    name: str,
    found: ModelAudit,
    measure: Measure,
    *,
    max_error: float | None,
    gaps: tuple[str, ...],
) -> Verdict:
    """The verdict on one model, given the gaps that all models of the audit share."""
    model = "the model" if name == "model" else name
    overflows = _overflows(model, found)
    gaps = (*gaps, *_failed_searches(model, found), *_unfinished(model, found, max_error))
    largest = largest_error(found)
    worst_error = math.inf if overflows or gaps else largest

    def show(error: float) -> str:
        return error_text(error, is_share=measure.is_share)

    if max_error is None:
        no_limit = "No limit on the error was given, so nothing can pass."
        outcome = "fail" if overflows else "undecided"
        return Verdict(outcome, (*(overflows or [no_limit]), *gaps), worst_error)
    faults = [*overflows, *_errors_above(max_error, model, found, measure)]
    if faults:
        return Verdict("fail", tuple(faults), worst_error)
    resolution = float(found.scores.resolution.max())
    if resolution > max_error:
        gaps += (
            f"The limit is {show(max_error)}, but {trees.dtype_of(found.worst.labels)} cannot show "
            f"an error below {show(resolution)} in these outputs. Subtract their offset, or work "
            "in float64.",
        )
    if gaps:
        return Verdict("undecided", gaps, worst_error)
    within = f"The worst error of {model} is {show(largest)}, and the limit is {show(max_error)}."
    margin = found.search.margin
    if margin * largest > max_error:
        return Verdict("undecided", (within, too_near(show(max_error / margin))), worst_error)
    return Verdict("pass", (within,), worst_error)


def too_near(most: str) -> str:
    """Why a search with no exact gradient does not pass an error above `most`."""
    return (
        "But the search had no exact gradient, and may have missed a larger error. Such a search "
        f"passes only below {most}. Improve the model, or give it and the solver exact derivatives."
    )


def combine(verdicts: Mapping[str, Verdict]) -> Verdict:
    """The verdict on all the models, which is the worst of theirs."""
    outcomes = {verdict.outcome for verdict in verdicts.values()}
    outcome = "fail" if "fail" in outcomes else "undecided" if "undecided" in outcomes else "pass"
    deciding = [verdict for verdict in verdicts.values() if verdict.outcome == outcome]
    reasons = dict.fromkeys(reason for verdict in deciding for reason in verdict.reasons)
    worst_error = max(verdict.worst_error for verdict in verdicts.values())
    return Verdict(outcome, tuple(reasons), worst_error)


def largest_error(found: ModelAudit) -> float:
    """The largest error that was measured, against the oracle or against the reference."""
    measured = [found.worst.scores, found.scores.against_reference]
    errors = [scores.errors.ravel() for scores in measured if scores is not None]
    return float(np.fmax.reduce(np.concatenate(errors)))


def _overflows(model: str, found: ModelAudit) -> list[str]:
    """Where the model's output was not finite. No limit allows that."""
    faults = []
    samples = found.worst.sample[found.worst.scores.overflows]
    if len(samples):
        faults.append(
            f"The output of {model} is not finite at or near {len(samples)} of the inputs, first "
            f"sample {samples[0]}."
        )
    for suite, sets in found.scores.suites.items():
        if any(scores.overflows.any() for scores in sets.values()):
            faults.append(f"The output of {model} is not finite on the suite {suite}.")
    return faults


def _errors_above(max_error: float, model: str, found: ModelAudit, measure: Measure) -> list[str]:
    """Where an error is above the limit, and is more than rounding."""

    def show(error: float) -> str:
        return error_text(float(error), is_share=measure.is_share)

    limits = np.maximum(max_error, found.scores.resolution)
    errors = found.worst.scores.errors
    is_above = errors > limits
    if is_above.any():
        errors = np.where(is_above, errors, 0)
        row = int(errors.max(axis=1).argmax())
        output = name_of_worst_output(errors[row], measure)
        return [
            f"The worst error of {model} is {show(errors.max())}, and the limit is "
            f"{show(max_error)}. It is {'' if output is None else f'in {output}, '}near sample "
            f"{found.worst.sample[row]}. The error is above the limit near "
            f"{np.count_nonzero(is_above.any(axis=1))} of {len(errors)} inputs."
        ]
    against_reference = found.scores.against_reference
    if against_reference is not None and np.any(against_reference.errors > limits):
        return [
            f"Against the more accurate reference, the error of {model} is "
            f"{show(np.nanmax(against_reference.errors))}, and the limit is {show(max_error)}. The "
            "oracle itself is not accurate enough."
        ]
    return []


def _unfinished(model: str, found: ModelAudit, max_error: float | None) -> list[str]:
    """The gap that a guided search leaves if it ends before it has levelled off."""
    ending, rounds = found.search.ending, found.search.rounds
    if ending is Ending.SOLVER_FAILED:
        return [f"The oracle failed at most of the changed inputs in the search of {model}."]
    if ending is Ending.CUT_SHORT:
        return [f"A limit cut the search of {model} short, before it had levelled off."]
    if ending is Ending.STILL_RISING and max_error is not None:
        return [
            f"The search of {model} had not levelled off after {rounds} solves at each input. "
            "Allow more solves for each input."
        ]
    return []


def _failed_searches(model: str, found: ModelAudit) -> list[str]:
    """The gaps that failed solves and failed gradients leave."""
    solver = found.scores.solver
    statuses = {
        "The oracle failed at some clean inputs": found.scores.clean.status,
        f"Screening {model} failed near some inputs": found.scores.screening_status,
        f"Attacking {model} failed near some inputs": found.attack.status,
        "The reference failed at some of the worst cases": [] if solver is None else solver.status,
    }
    gaps = []
    for what, status in statuses.items():
        status = np.asarray(status, np.int32)
        failures = Status.summarise(status[status != Status.MODEL_NONFINITE])
        if failures:
            gaps.append(f"{what} ({failures}), so the error there is unknown.")
    return gaps
