"""Plots of sweeps, searches, spectra, metrics and training runs."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import ArrayLike, PyTree

from ..attacks.result import AttackResult
from ..core import trees
from ..fields.power import perturbation_spectrum
from ..metrics.statistics import agreement
from ..metrics.sweep import BudgetSweep
from ..training.history import Epoch
from .plotting import Figure, literal, new_figure

_PANEL = (4.6, 3.1)


def _dress(axes: Any, x: str, y: str, *, log_x: bool = False) -> None:
    """Labels the axes. The vertical one is logarithmic where the values span a decade."""
    axes.set(xlabel=x, ylabel=y)
    for name, allowed in (("x", log_x), ("y", True)):
        lines = [getattr(line, f"get_{name}data")() for line in axes.lines]
        values = np.concatenate([[], *lines])
        values = values[np.isfinite(values) & (values > 0)]
        if allowed and values.size and values.max() > 10 * values.min():
            getattr(axes, f"set_{name}scale")("log", nonpositive="mask")
        else:
            axes.ticklabel_format(axis=name, scilimits=(-3, 4))
    axes.grid(alpha=0.25)
    if axes.get_legend_handles_labels()[0]:
        axes.legend(fontsize=8)


def plot_budget(sweeps: Mapping[str, BudgetSweep]) -> Figure:
    """The mean error against the budget, and its increase with the power-law fit."""
    figure, ((left, right),) = new_figure(1, 2, *_PANEL)
    for i, (name, sweep) in enumerate(sweeps.items()):
        if not sweep.ok.any():
            continue
        errors = [sweep.results[0].clean_error, *(result.error for result in sweep.results)]
        means = np.asarray(errors)[:, sweep.ok].mean(axis=1)
        left.plot([0, *sweep.radii], means, "o-", color=f"C{i}", label=literal(name))
        label = literal(name)
        with contextlib.suppress(ValueError):  # Too few increases to fit.
            right.plot(sweep.radii, sweep.fit(sweep.radii), "--", color=f"C{i}", lw=1)
            label += f", exponent {sweep.fit.exponent:.2f}"
        right.plot(sweep.radii, sweep.loss_increase, "o", color=f"C{i}", label=label)
    _dress(left, "budget", "mean error (2-norm)")
    _dress(right, "budget", "rise of half the squared error")
    radii = sorted({radius for sweep in sweeps.values() for radius in sweep.radii if radius > 0})
    if any((sweep.loss_increase > 0).any() for sweep in sweeps.values()):
        right.set(xscale="log", yscale="log")
        right.set_xticks(radii, [f"{radius:.3g}" for radius in radii])
        right.set_xticks([], minor=True)
    return figure


def plot_attack_progress(results: Mapping[str, AttackResult]) -> Figure:
    """The largest error so far against the steps: the mean, and the middle 80% of the samples.

    The attacks need `history=True`. A curve that still climbs at its end asks for more steps.
    """
    figure, ((axes,),) = new_figure(1, 1, *_PANEL)
    for i, (name, result) in enumerate(results.items()):
        if result.history is None:
            raise ValueError(f"The attack {name!r} kept no history. Run it with `history=True`.")
        best = np.fmax.accumulate(np.asarray(result.history.error)[np.asarray(result.ok)], axis=1)
        if len(best):
            axes.plot(best.mean(axis=0), color=f"C{i}", label=literal(name))
            band = np.quantile(best, [0.1, 0.9], axis=0)
            axes.fill_between(range(best.shape[1]), *band, color=f"C{i}", alpha=0.15, lw=0)
    _dress(axes, "step", "largest error so far (2-norm)")
    return figure


def plot_spectra(
    xs: PyTree, results: Mapping[str, AttackResult], *, num_dims: int | None = None
) -> Figure:
    """The mean power of each attack's perturbations by Fourier mode, beside the inputs' own.

    Args:
        xs: The clean inputs. Of a pytree, the largest leaf is shown.
        results: Attacks on them, by name.
        num_dims: The last axes that form the grid. The default is all of a sample's.
    """
    figure, ((axes,),) = new_figure(1, 1, *_PANEL)
    xs = jax.device_get(xs)
    lines = [("inputs", "0.6", jax.tree.map(np.zeros_like, xs), xs)]
    for i, (name, result) in enumerate(results.items()):
        if result.ok.any():
            pair = trees.take((xs, jax.device_get(result.inputs)), np.asarray(result.ok))
            lines.append((literal(name), f"C{i}", *pair))
    powers = [perturbation_spectrum(clean, moved, num_dims)[1:] for *_, clean, moved in lines]
    floor = 1e-10 * max(power.max(initial=0) for power in powers)
    for (label, colour, *_), power in zip(lines, powers, strict=True):
        power = np.where(power > floor, power, np.nan)
        axes.plot(range(1, len(power) + 1), power, color=colour, label=label)
    _dress(axes, "mode", "mean power", log_x=True)
    return figure


def plot_metrics(
    results: Mapping[str, AttackResult], metrics: Mapping[str, Mapping[str, ArrayLike]]
) -> Figure:
    """Each sample's attack gain against its local metrics, with Spearman's correlation.

    Args:
        results: Attacks, by name.
        metrics: For each metric's title, the per-sample values that go with each attack.
    """
    figure, (row,) = new_figure(1, len(metrics), *_PANEL)
    for axes, (title, by_name) in zip(row, metrics.items(), strict=True):
        for i, (name, result) in enumerate(results.items()):
            gain, label = np.where(result.ok, result.loss_increase, np.nan), literal(name)
            values = np.asarray(by_name[name])
            if len(np.unique(values)) > 1 and len(np.unique(gain)) > 1:
                with contextlib.suppress(ValueError):  # Too few samples.
                    label += f", Spearman {agreement(values, gain).spearman:.2f}"
            axes.plot(values, gain, ".", color=f"C{i}", label=label)
        _dress(axes, literal(title), "rise of half the squared error", log_x=True)
    return figure


def plot_training(histories: Mapping[str, Sequence[Epoch]]) -> Figure:
    """Each run's loss, and what its `evaluate` returned, by training time and by epoch."""
    figure, ((by_time, by_epoch),) = new_figure(1, 2, *_PANEL)
    for i, (name, history) in enumerate(histories.items()):
        rows = [{"loss": row.loss, **(row.evaluation or {})} for row in history]
        for j, title in enumerate(dict.fromkeys(title for row in rows for title in row)):
            epochs = [n for n, row in enumerate(rows) if title in row]
            values = [rows[n][title] for n in epochs]
            style = {
                "color": f"C{i}",
                "ls": ["-", "--", ":", "-."][j % 4],
                "marker": "." * (len(epochs) < 9),
            }
            label = literal(f"{name}, {title}" if j else name)
            by_time.plot([history[n].seconds for n in epochs], values, label=label, **style)
            by_epoch.plot(np.add(epochs, 1), values, **style)
    _dress(by_time, "training time, s", "loss")
    _dress(by_epoch, "epoch", "loss")
    return figure
