"""An audit's figures in plain sentences."""

import math

import numpy as np

from ..attacks.gradients import GradientKind
from .findings import Figures


def percent(share: float | None) -> str:
    """A share as a percentage with two digits, or three from 100% up."""
    if share is None or not math.isfinite(share):
        return "unknown"
    if 0 < share < 1e-6:
        return "under 0.0001%"
    digits = 3 if share >= 1 else 2
    return np.format_float_positional(100 * share, digits, fractional=False, trim="-") + "%"


def finding(name: str, figures: Figures, *, discrete: bool) -> str:
    """What the audit found for one model, from that model's figures."""
    clean = figures["clean"]
    attacked = figures["attacked"]
    subject = "the error" if name == "model" else f"the error of {name}"
    if attacked["failed"] == attacked["count"]:
        return (
            f"Every attack failed ({attacked['failures']}), so {subject} under attack is unknown. "
            f"On the clean inputs it is {percent(clean['mean'])}."
        )
    sentences = [f"{_cause(attacked, discrete)} {_effect(attacked, subject)}."]
    solver = figures.get("solver_error")
    if solver is not None and solver["failed"] < solver["count"]:
        doubt = "" if solver["trusted"] else ", so part of that gap may be the solver's"
        sentences.append(f"The solver's own error there is {percent(solver['worst'])}{doubt}.")
    if clean["failed"]:
        sentences.append(f"{_failures(clean, 'clean inputs')}.")
    if attacked["failed"]:
        sentences.append(f"{_failures(attacked, 'attacks')}.")
    return " ".join(sentences)


def notes(figures: Figures) -> list[str]:
    """What a reader must know to read a whole audit's figures rightly."""
    models = figures["models"]
    lines = ["An attack gives a lower bound: the true worst case may be larger."]
    for name, model in models.items():
        for part in ("clean", "attacked"):
            if model[part]["failed"]:
                failures = _failures(model[part], f"{part} samples")
                lines.append(f"{name}: {failures}, and are left out of the figures.")
    kinds = {GradientKind(model["attacked"]["gradient"]) for model in models.values()}
    inexact = sorted(kinds - {GradientKind.EXACT})
    if inexact:
        lines.append(f"The search had {' and '.join(inexact)} gradients. Exact ones may find more.")
    if not any("solver_error" in model for model in models.values()):
        lines.append(
            "The solver's own error was not measured. That takes a more accurate `reference`."
        )
    if figures["skipped"]:
        lines.append(f"Left out to keep within the limit: {'; '.join(figures['skipped'])}.")
    return lines


def _cause(attacked: Figures, discrete: bool) -> str:
    if attacked["input_change"] == 0:
        return "A change within the budget"
    change = percent(attacked["input_change"])
    return f"Flipping {change} of the input" if discrete else f"A change of {change} in the input"


def _effect(attacked: Figures, subject: str) -> str:
    before = percent(attacked["mean_before"])
    after = percent(attacked["mean"])
    worst = percent(attacked["worst"])
    if before == after:
        return f"leaves {subject} at {after} on average, and at {worst} at worst"
    return f"raises {subject} from {before} to {after} on average, and to {worst} at worst"


def _failures(errors: Figures, samples: str) -> str:
    return f"{errors['failed']} of {errors['count']} {samples} failed ({errors['failures']})"
