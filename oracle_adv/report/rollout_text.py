"""The tables and the sentences of an audit of rollouts."""

import math

from ..metrics.rollouts import LONG_RUN
from ..metrics.yardstick import BLOW_UP_FACTOR, GROSS_ERROR, LEAST_CORRELATION, SLIGHT_ERROR
from .figures import Figures
from .numbers import error_text, percent
from .tables import Table

STARTS = {"clean": "clean starts", "random": "random changes", "attacked": "attacked starts"}

_LEAST_GAIN = 1.1  # An attack that is not this much worse than chance has added nothing.


def steps_text(steps: float, horizon: int) -> str:
    """A valid time. One that lasts to the horizon may last longer."""
    if math.isnan(steps):
        return "unknown"
    return f"at least {horizon}" if steps >= horizon else f"{steps:.0f}"


def rollout_table(figures: Figures) -> Table:
    """The main figures, with one column for each model."""
    columns = [_column(model, figures) for model in figures["models"].values()]
    titles = dict.fromkeys(title for column in columns for title in column)
    rows = [[title, *(column.get(title, "unknown") for column in columns)] for title in titles]
    return Table(title="", header=["", *figures["models"]], rows=rows)


def _column(model: Figures, figures: Figures) -> dict[str, str]:
    horizon = figures["horizon"]
    starts = {f"{model[k]['count']} {words}": model[k] for k, words in STARTS.items() if k in model}
    clean = model["clean"]

    def show(error: float) -> str:
        is_share = figures["errors_are_shares"]
        return "blown up" if error == math.inf else error_text(error, is_share=is_share)

    def valid_time(found: Figures) -> str:
        typical = steps_text(found["median_valid_steps"], horizon)
        if found["least_valid_steps"] < horizon:
            return f"{typical} (least {found['least_valid_steps']:.0f})"
        return typical

    cells = {"Error of one step, clean": show(clean["median_error"][0])}
    for words, found in starts.items():
        cells[f"Error at step {horizon}, {words}"] = show(found["median_error"][-1])
    for words, found in starts.items():
        cells[f"Valid steps, {words}"] = valid_time(found)
    cells["Valid steps of the solver, after one model step"] = valid_time(model["solver_departure"])
    for words, found in starts.items():
        first = found["earliest_blow_up"]
        text = "none" if first is None else f"{found['blow_ups']}, from step {first}"
        cells[f"Blow-ups in {LONG_RUN * horizon} steps, {words}"] = text
    drift = clean["mean_drift"][-1]
    cells[f"Drift of the mean at step {horizon}"] = (
        "blown up" if drift == math.inf else percent(drift)
    )
    if clean["spectrum_drift"] is not None:
        cells["Drift of the spectrum"] = percent(clean["spectrum_drift"])
    return cells


def rollout_finding(name: str, model: Figures, horizon: int) -> str:
    """What the audit found for one model, from that model's figures."""
    subject = "The model" if name == "model" else f"The model {name}"
    valid = steps_text(model["clean"]["median_valid_steps"], horizon)
    sentences = [f"{subject} is typically valid for {valid} steps from a clean start."]
    starts = [model[kind] for kind in STARTS if kind in model]
    blow_ups = sum(found["blow_ups"] for found in starts)
    if blow_ups:
        count = sum(found["count"] for found in starts)
        sentences.append(f"{blow_ups} of its {count} rollouts blow up.")
    if "random_at_attacked" in model:
        sentences.append(_attack_against_chance(model, horizon))
    return " ".join(sentences)


def _attack_against_chance(model: Figures, horizon: int) -> str:
    attacked, random = model["attacked"], model["random_at_attacked"]
    ours, chance = attacked["median_valid_steps"], random["median_valid_steps"]
    if math.isnan(ours + chance):
        return "The solver failed too soon to compare the attack with random changes."
    if _LEAST_GAIN * ours < chance:
        return (
            f"The attack cuts that to {ours:.0f}, against {steps_text(chance, horizon)} for random "
            "changes of the same inputs."
        )
    gain = attacked["median_worst_error"] / (random["median_worst_error"] or math.nan)
    if ours >= horizon and gain > _LEAST_GAIN:
        return f"The attack finds {gain:.1f} times the error that random changes do."
    return "The attack adds nothing to random changes of the same inputs."


def rollout_notes(figures: Figures) -> list[str]:
    """What the figures mean, and how far the audit looked."""
    limit = "" if figures["max_error"] is None else ", passes the limit"
    notes = [
        figures["allowed"],
        "Figures are medians over the starts. A rollout is valid until it loses the solver"
        f"{limit} or blows up. It has lost the solver at an error of {GROSS_ERROR:.0%} of the "
        f"spread, or of {SLIGHT_ERROR:.0%} if the correlation is under {LEAST_CORRELATION}. It has "
        f"blown up if it is not finite, or goes {BLOW_UP_FACTOR} times as far as the solver does.",
        "In a chaotic system any error grows. So the solver also takes over after the model's "
        "first step, and a model with this one-step error cannot expect to stay valid for longer.",
        "The mean drifts by a share of the spread, and the spectrum by a share of the variance.",
    ]
    if figures["search"] == "guided":
        notes.append("Without exact gradients, the attack followed the error of the first step.")
    elif figures["search"] is not None:
        steps = figures["attacked_steps"]
        notes.append(f"The attack followed the error over {steps} of {figures['horizon']} steps.")
    if figures["skipped"]:
        notes.append(f"The limits left out {'; '.join(figures['skipped'])}.")
    return notes
