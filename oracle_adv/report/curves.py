"""Plots of sweeps, searches, spectra, metrics and training runs."""

from collections.abc import Mapping, Sequence

import jax
import numpy as np
from jaxtyping import ArrayLike, PyTree

from ..attacks.result import AttackResult
from ..core import trees
from ..fields.power import perturbation_spectrum
from ..metrics.statistics import rank_correlation
from ..metrics.sweep import BudgetSweep
from ..training.history import Epoch
from .plotting import (
    Axes,
    Figure,
    Layout,
    far_enough_apart,
    literal,
    new_figure,
    use_linear_ticks,
    use_log_ticks,
)

_LAYOUT = Layout(width=3.6, height=2.7, column_gap=1.0, left=0.95, top=0.25, bottom=0.55)
_LOSS_INCREASE = "rise of half the squared error"
_LINE_STYLES = ("-", "--", ":", "-.")
_MAX_MARKED_POINTS = 8  # A training curve this short also gets a mark at each point.
_ROUNDING_POWER = 1e-10  # Power under this share of the largest is rounding, and is not drawn.


def plot_budget(sweeps: Mapping[str, BudgetSweep], *, unit: str = "2-norm") -> Figure:
    """Plots the mean error against the radius, and beside it the error's rise with its power law.

    Args:
        sweeps: Results of [`budget_sweep`][oracle_adv.budget_sweep], by name.
        unit: What the axis calls the measure of the errors. The default is `"2-norm"`.

    Returns:
        A Matplotlib figure.
    """
    figure, ((error_axes, rise_axes),) = new_figure(1, 2, _LAYOUT)
    for index, (name, sweep) in enumerate(sweeps.items()):
        if not sweep.ok.any():
            continue
        colour = f"C{index}"
        label = literal(name)
        errors = [sweep.results[0].clean_error, *(result.error for result in sweep.results)]
        means = np.asarray(errors)[:, sweep.ok].mean(axis=1)
        error_axes.plot([0, *sweep.radii], means, "o-", color=colour, label=label)
        if sweep.can_fit:
            rise_axes.plot(sweep.radii, sweep.fit(sweep.radii), "--", color=colour, linewidth=1)
            label += f", exponent {sweep.fit.exponent:.2f}"
        rise_axes.plot(sweep.radii, sweep.loss_increase, "o", color=colour, label=label)
    finish_axes(error_axes, "budget", f"mean error ({unit})")
    finish_axes(rise_axes, "budget", _LOSS_INCREASE)
    if any((sweep.loss_increase > 0).any() for sweep in sweeps.values()):
        # A power law is a straight line only on two logarithmic axes, however short they are.
        radii = sorted({radius for sweep in sweeps.values() for radius in sweep.radii} - {0})
        rise_axes.set(xscale="log", yscale="log")
        radii = far_enough_apart(rise_axes.xaxis, radii)
        rise_axes.set_xticks(radii, [f"{radius:.3g}" for radius in radii])
        rise_axes.set_xticks([], minor=True)
        use_log_ticks(rise_axes.yaxis)
    return figure


def plot_attack_progress(results: Mapping[str, AttackResult], *, unit: str = "2-norm") -> Figure:
    """Plots the largest error so far against the steps: its mean, and the samples' middle 80%.

    A curve that still rises at its end asks for more steps.

    Args:
        results: Attacks that were run with `history=True`, by name.
        unit: What the axis calls the measure of the errors. The default is `"2-norm"`.

    Returns:
        A Matplotlib figure.
    """
    figure, ((axes,),) = new_figure(1, 1, _LAYOUT)
    for index, (name, result) in enumerate(results.items()):
        if result.history is None:
            raise ValueError(f"The attack {name!r} kept no history. Run it with `history=True`.")
        errors = np.asarray(result.history.error)[np.asarray(result.ok)]
        if not len(errors):
            continue
        colour = f"C{index}"
        best = np.fmax.accumulate(errors, axis=1)
        low, high = np.quantile(best, [0.1, 0.9], axis=0)
        axes.plot(best.mean(axis=0), color=colour, label=literal(name))
        axes.fill_between(range(len(low)), low, high, color=colour, alpha=0.15, linewidth=0)
    finish_axes(axes, "step", f"largest error ({unit})")
    return figure


def plot_spectra(
    xs: PyTree, results: Mapping[str, AttackResult], *, num_dims: int | None = None
) -> Figure:
    """Plots the mean power of each attack's perturbations by Fourier mode, and the inputs' own.

    Args:
        xs: The clean inputs. Of a pytree, the largest leaf is shown.
        results: Attacks on them, by name.
        num_dims: How many of the last axes form the grid. The default is all of a sample's.

    Returns:
        A Matplotlib figure.
    """
    xs = jax.device_get(xs)
    zeros = jax.tree.map(np.zeros_like, xs)
    curves = [("inputs", "0.6", perturbation_spectrum(zeros, xs, num_dims)[1:])]
    for index, (name, result) in enumerate(results.items()):
        ok = np.asarray(result.ok)
        if ok.any():
            clean, attacked = trees.take((xs, jax.device_get(result.inputs)), ok)
            power = perturbation_spectrum(clean, attacked, num_dims)[1:]
            curves.append((literal(name), f"C{index}", power))

    figure, ((axes,),) = new_figure(1, 1, _LAYOUT)
    rounding = _ROUNDING_POWER * max(power.max(initial=0) for _, _, power in curves)
    for label, colour, power in curves:
        modes = np.arange(1, len(power) + 1)
        axes.plot(modes, np.where(power > rounding, power, np.nan), color=colour, label=label)
    finish_axes(axes, "mode", "mean power", allow_log_x=True)
    return figure


def plot_metrics(
    results: Mapping[str, AttackResult], metrics: Mapping[str, Mapping[str, ArrayLike]]
) -> Figure:
    """Plots each sample's attack gain against its local metrics, with Spearman's correlation.

    Args:
        results: Attacks, by name.
        metrics: By each metric's title and then each attack's name, one value for each sample.

    Returns:
        A Matplotlib figure.
    """
    figure, (row,) = new_figure(1, len(metrics), _LAYOUT)
    for axes, (title, by_name) in zip(row, metrics.items(), strict=True):
        for index, (name, result) in enumerate(results.items()):
            values = np.asarray(by_name[name])
            gains = np.where(result.ok, result.loss_increase, np.nan)
            label = literal(name)
            spearman = rank_correlation(values, gains)
            if np.isfinite(spearman):
                label += f", Spearman {spearman:.2f}"
            axes.plot(values, gains, ".", color=f"C{index}", label=label)
        finish_axes(axes, literal(title), _LOSS_INCREASE, allow_log_x=True)
    return figure


def plot_training(histories: Mapping[str, Sequence[Epoch]]) -> Figure:
    """Plots each run's loss, and what its `evaluate` returned, by training time and by epoch.

    Args:
        histories: The `history` of each [`TrainResult`][oracle_adv.TrainResult], by name.

    Returns:
        A Matplotlib figure.
    """
    figure, ((by_time, by_epoch),) = new_figure(1, 2, _LAYOUT)
    for index, (name, history) in enumerate(histories.items()):
        for number, (title, by_row) in enumerate(_training_curves(history).items()):
            style = {
                "color": f"C{index}",
                "linestyle": _LINE_STYLES[number % len(_LINE_STYLES)],
                "marker": "." if len(by_row) <= _MAX_MARKED_POINTS else "",
            }
            values = list(by_row.values())
            label = literal(name if title == "loss" else f"{name}, {title}")
            by_time.plot([history[row].seconds for row in by_row], values, label=label, **style)
            by_epoch.plot([row + 1 for row in by_row], values, **style)
    finish_axes(by_time, "training time, s", "loss")
    finish_axes(by_epoch, "epoch", "loss")
    return figure


def _training_curves(history: Sequence[Epoch]) -> dict[str, dict[int, float]]:
    """The loss and each evaluated figure, by its title and then by its row in the history."""
    curves: dict[str, dict[int, float]] = {}
    for row, epoch in enumerate(history):
        for title, value in {"loss": epoch.loss, **(epoch.evaluation or {})}.items():
            curves.setdefault(title, {})[row] = value
    return curves


def finish_axes(
    axes: Axes, x_label: str, y_label: str, *, allow_log_x: bool = False, allow_log_y: bool = True
) -> None:
    """Adds labels, a grid and a legend. Values that span a decade get a logarithmic axis."""
    axes.set(xlabel=x_label, ylabel=y_label)
    if allow_log_x and _spans_a_decade([line.get_xdata() for line in axes.lines]):
        axes.set_xscale("log", nonpositive="mask")
        use_log_ticks(axes.xaxis)
    else:
        use_linear_ticks(axes.xaxis, max_intervals=5)
    if allow_log_y and _spans_a_decade([line.get_ydata() for line in axes.lines]):
        axes.set_yscale("log", nonpositive="mask")
        use_log_ticks(axes.yaxis)
    else:
        use_linear_ticks(axes.yaxis)
    axes.grid(alpha=0.25)
    handles, _ = axes.get_legend_handles_labels()
    if handles:
        axes.legend(fontsize=8)


def _spans_a_decade(lines: list) -> bool:
    values = np.concatenate([[], *lines])
    values = values[np.isfinite(values) & (values > 0)]
    return values.size > 0 and bool(values.max() > 10 * values.min())
