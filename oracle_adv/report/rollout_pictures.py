"""The pictures of an audit of rollouts."""

from collections.abc import Mapping

import numpy as np

from ..metrics.rollouts import LONG_RUN
from .curves import finish_axes, plot_training
from .page import Picture
from .plotting import Figure, Layout, literal, new_figure
from .rollout_findings import RolloutFindings, median
from .rollout_text import STARTS, steps_text

_CURVES = Layout(width=3.4, height=2.5, column_gap=0.95, left=0.9, top=0.35, bottom=0.55)
_IMAGES = Layout(
    width=2.5, height=1.6, column_gap=0.3, row_gap=0.85, left=0.7, right=0.9, top=0.35, bottom=0.55
)
_COLOURS = {"clean": "C0", "random": "C1", "attacked": "C3"}
_HEADROOM = 30  # Curves leave the picture at this multiple of the solver's own largest departure.
_ROUNDING_POWER = 1e-12  # Power under this share of the largest is not drawn.

Findings = Mapping[str, RolloutFindings]


def rollout_pictures(models: Findings) -> list[Picture]:
    """Every picture that the results allow, in the order of the page."""
    pictures = [
        Picture(
            title="Error against the step",
            caption="Each line is a median, and its band reaches to the worst rollout. The dashed "
            "line is the solver's own departure after one step of the model. A model that stays "
            "near it is limited by its first error, and one far above it by those that follow.",
            figure=errors_figure(models),
        )
    ]
    if any(found.worst is not None for found in models.values()):
        caption = "Along a line through space. Each row has the solver's scale. Grey is not finite."
        pictures.append(Picture("The rollouts that fail soonest", caption, worst_figure(models)))
    pictures.append(
        Picture(
            title="Blow-ups and drift",
            caption="Blow-ups are those of all starts. The drifts are those of the clean starts, "
            "and the spectra are means over the second half of the horizon.",
            figure=_drift_figure(models),
        )
    )
    histories = {name: found.training for name, found in models.items() if found.training}
    if histories:
        caption = "Each run's loss is on its own pairs, and several steps are harder than one."
        pictures.append(Picture("Training", caption, plot_training(histories)))
    return pictures


def errors_figure(models: Findings) -> Figure:
    """A panel for each model, with a curve for each kind of start. All have one scale."""
    figure, (panels,) = new_figure(1, len(models), _CURVES)
    bounded = [found.departure.error for found in models.values()]
    bounded += [r.error[r.blow_up_step == 0] for f in models.values() for r in f.starts.values()]
    top = _HEADROOM * max(np.nanmax(errors, initial=0) for errors in bounded) or np.inf

    def shown(errors: np.ndarray) -> np.ndarray:
        return np.where(errors <= top, errors, np.nan)

    for axes, (name, found) in zip(panels, models.items(), strict=True):
        steps = np.arange(1, found.departure.error.shape[1] + 1)
        marker = "." if len(steps) < 10 else ""
        for kind, rollouts in found.starts.items():
            middle, worst = shown(median(rollouts.error)), shown(np.fmax.reduce(rollouts.error))
            axes.plot(steps, middle, color=_COLOURS[kind], marker=marker, label=STARTS[kind])
            axes.fill_between(steps, middle, worst, color=_COLOURS[kind], alpha=0.12, linewidth=0)
        axes.plot(steps, median(found.departure.error), "k--", label="the solver's departure")
        axes.set_title(literal(name), fontsize=10)
        if axes is not panels[0]:
            axes.sharey(panels[0])
    for axes in panels:
        finish_axes(axes, "step", "error (the audit's measure)")
    return figure


def worst_figure(models: Findings) -> Figure:
    """A row for each model: the solver's rollout, the model's, and their difference."""
    from matplotlib import colormaps

    cases = {name: found.worst for name, found in models.items() if found.worst is not None}
    figure, rows = new_figure(len(cases), 3, _IMAGES)
    colours = colormaps["RdBu_r"].with_extremes(bad="0.6")
    for panels, (name, worst) in zip(rows, cases.items(), strict=True):
        solved = worst.solver[np.isfinite(worst.solver)]
        low, high = (solved.min(), solved.max()) if solved.size else (0, 1)
        reach = (high - low) / 2 or 1
        horizon, points = worst.solver.shape
        valid = steps_text(worst.valid_steps, horizon)
        with np.errstate(all="ignore"):
            difference = worst.model - worst.solver
        images = {
            f"difference, from {-reach:.2g} to {reach:.2g}": (2, difference, 0),
            f"{literal(name)}: valid for {valid} steps": (1, worst.model, (low + high) / 2),
            f"solver: {worst.kind} start {worst.sample}": (0, worst.solver, (low + high) / 2),
        }
        for title, (column, values, centre) in images.items():
            limits = (centre - reach, centre + reach)
            panels[column].imshow(
                np.clip(values, *limits).T,
                cmap=colours,
                clim=limits,
                aspect="auto",
                origin="lower",
                extent=(0.5, horizon + 0.5, -0.5, points - 0.5),
            )
            panels[column].set_title(title, fontsize=9)
            panels[column].set_xlabel("step")
            panels[column].tick_params(labelleft=column == 0)
        panels[0].set_ylabel("point")
        bar = panels[2].inset_axes((1.06, 0, 0.05, 1))
        figure.colorbar(panels[0].images[0], cax=bar)
    return figure


def _drift_figure(models: Findings) -> Figure:
    spectra = {name: found.starts["clean"].spectra for name, found in models.items()}
    has_spectra = any(pair is not None for pair in spectra.values())
    figure, (panels,) = new_figure(1, 3 if has_spectra else 2, _CURVES)
    for index, (name, found) in enumerate(models.items()):
        style = {"color": f"C{index}", "label": literal(name)}
        drift = median(found.starts["clean"].drift)
        blow_ups = np.concatenate([rollouts.blow_up_step for rollouts in found.starts.values()])
        steps = np.arange(LONG_RUN * len(drift) + 1)
        counts = np.bincount(blow_ups[blow_ups > 0], minlength=len(steps)).cumsum()
        panels[0].plot(steps, 100 * counts / len(blow_ups), **style)
        panels[1].plot(steps[1 : len(drift) + 1], np.where(drift < np.inf, drift, np.nan), **style)
        if (pair := spectra[name]) is not None:
            least = _ROUNDING_POWER * pair.solver.max()
            ours, theirs = (np.where(power > least, power, np.nan) for power in pair)
            panels[2].plot(ours, **style)
            label = "solver" if len(panels[2].lines) == 1 else None
            panels[2].plot(theirs, "k--", linewidth=1, label=label)
    finish_axes(panels[0], "step", "rollouts blown up, %", allow_log_y=False)
    panels[0].set_ylim(-3, 103)
    finish_axes(panels[1], "step", "drift of the mean, over the spread")
    if has_spectra:
        finish_axes(panels[2], "mode", "power")
    return figure
