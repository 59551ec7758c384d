"""Pictures of the worst cases, for fields of any dimension, vectors and pytrees."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree

from ..attacks.result import AttackResult
from ..core import trees
from ..core.measures import floor_for
from .findings import relative_errors
from .numbers import percent
from .plotting import Axes, Figure, Layout, literal, new_figure, use_linear_ticks
from .views import Kind, View, views_of

_MAX_NAME = 26  # Characters of an attack's name that fit beside a row.
_MAX_ENTRY_TICKS = 6
_TICK_FONT_SIZE = 9


class Row(NamedTuple):
    """One row of the figure of worst cases: the samples to draw, and the text beside them."""

    clean_input: PyTree[np.ndarray]
    attacked_input: PyTree[np.ndarray]
    label: PyTree[np.ndarray]
    prediction: PyTree[np.ndarray]
    caption: str


class _Line(NamedTuple):
    """How to draw one of the two arrays of a view, unless they are images."""

    label: str
    colour: str


_CLEAN = _Line("clean", "0.6")
_ATTACKED = _Line("attacked", "C0")
_SOLVER = _Line("solver", "k")
_MODEL = _Line("model", "C3")


def plot_worst_cases(
    xs: PyTree,
    results: Mapping[str, AttackResult],
    *,
    count: int = 1,
    indices: Sequence[int] | np.ndarray | None = None,
    floor: float | None = None,
) -> Figure:
    """Plots the input, perturbation, model, solver and residual of each attack's worst samples.

    Samples are ranked by their relative error, and each column has one scale. Of a 3D field it
    shows the slice with the largest difference, and of a pytree the leaf that differs most, for
    its size.

    Args:
        xs: The clean inputs.
        results: Attacks on them, by name.
        count: The rows for each attack. The default is its one worst sample.
        indices: The number that each sample goes by, if `xs` is part of a larger batch. The default
            is its position in `xs`.
        floor: The smallest divisor of a relative error, such as a `ModelAudit.floor`. The default
            is a tenth of the median norm of the targets of `xs`.

    Returns:
        A Matplotlib figure.
    """
    return plot_rows(_worst_rows(xs, results, count, indices, floor))


def plot_rows(cases: list[Row]) -> Figure:
    """Plots the input, perturbation, model, solver and residual of each case."""
    if not cases:
        raise ValueError("No attack has a valid sample to show.")
    inputs = views_of([case.clean_input for case in cases], [case.attacked_input for case in cases])
    outputs = views_of([case.label for case in cases], [case.prediction for case in cases])
    # Two curves share a panel, but two images need one each.
    output_images = outputs[0].kind is Kind.IMAGE
    layout = _layout(inputs[0].kind, outputs[0].kind)
    figure, grid = new_figure(len(cases), 5 if output_images else 4, layout)
    columns = [list(column) for column in grid.T]

    _draw_pairs(columns[0], inputs, _CLEAN, _ATTACKED, title="input")
    _draw_changes(columns[1], inputs, _ATTACKED.colour, title="perturbation")
    if output_images:
        swapped = [view.swapped for view in outputs]
        _draw_pairs(columns[2], outputs, _SOLVER, _MODEL, title="model")
        _draw_pairs(columns[3], swapped, _MODEL, _SOLVER, title="solver")
    else:
        _draw_pairs(columns[2], outputs, _SOLVER, _MODEL, title="output")
    _draw_changes(columns[-1], outputs, _MODEL.colour, title="model - solver")
    for axes, case in zip(columns[0], cases, strict=True):
        axes.set_ylabel(case.caption, fontsize=9)
    return figure


def plot_fields(fields: Mapping[str, View], *, are_outputs: bool) -> Figure:
    """Plots each field of one case in a row of its own, with its own scale.

    Args:
        fields: The views, by name.
        are_outputs: Whether they hold the solver's and the model's output, and not the clean and
            the attacked input.
    """
    first, second = (_SOLVER, _MODEL) if are_outputs else (_CLEAN, _ATTACKED)
    has_images = any(view.kind is Kind.IMAGE for view in fields.values())
    layout = Layout(
        width=2.35, height=2.15, column_gap=0.8, row_gap=0.95, left=1.15, top=0.45, bottom=0.65
    )
    figure, grid = new_figure(len(fields), 3 if has_images else 2, layout)
    for row, (name, view) in zip(grid, fields.items(), strict=True):
        if view.kind is Kind.IMAGE:
            _draw_pairs([row[0]], [view.swapped], second, first, title=first.label)
            _draw_pairs([row[1]], [view], first, second, title=second.label)
        else:
            _draw_pairs([row[0]], [view], first, second, title="")
            if has_images:
                row[1].set_axis_off()
        _draw_changes([row[-1]], [view], second.colour, title=f"{second.label} - {first.label}")
        row[0].set_ylabel(literal(_shorten(name)))
    return figure


def caption_for(name: str, sample: int, before: str, after: str) -> str:
    """The text beside a row: whose case it is, and its error before and after the attack."""
    return f"{literal(_shorten(name))}\nsample {sample}\nerror {before} → {after}"


def _worst_rows(
    xs: PyTree,
    results: Mapping[str, AttackResult],
    count: int,
    indices: Sequence[int] | np.ndarray | None,
    floor: float | None,
) -> list[Row]:
    xs = jax.device_get(xs)
    rows = []
    for name, result in results.items():
        result = jax.device_get(result)
        least = floor_for(result.clean_target_norm) if floor is None else floor
        before = relative_errors(result.clean_error, result.clean_target_norm, least)
        after = relative_errors(result.error, result.clean_target_norm, least)
        valid = np.flatnonzero(result.ok)
        for row in valid[np.argsort(-after[valid], stable=True)][:count]:
            case = trees.take(result, row)
            sample = row if indices is None else indices[row]
            rows.append(
                Row(
                    clean_input=trees.take(xs, row),
                    attacked_input=case.inputs,
                    label=case.labels,
                    prediction=case.predictions,
                    caption=caption_for(
                        str(name), int(sample), percent(before.item(row)), percent(after.item(row))
                    ),
                )
            )
    return rows


def _shorten(name: str) -> str:
    if " " in name:
        return textwrap.shorten(name, _MAX_NAME, placeholder="…")
    return name[:_MAX_NAME]


def _layout(inputs: Kind, outputs: Kind) -> Layout:
    """Images have no ticks, so they can lie closer together."""
    return Layout(
        width=2.15 if outputs is Kind.IMAGE else 2.35,
        height=2.15,
        column_gap=0.35 if inputs is outputs is Kind.IMAGE else 0.65,
        row_gap=0.24,
        left=0.6 if inputs is Kind.IMAGE else 1.15,
        top=0.45,
        bottom=0.65 if Kind.IMAGE in (inputs, outputs) else 0.5,
    )


def _draw_pairs(
    column: list[Axes], views: list[View], baseline: _Line, compared: _Line, *, title: str
) -> None:
    """Draws both arrays of each view. Of images it draws the compared one, on a scale for both."""
    values = np.array([(view.baseline, view.compared) for view in views])
    low, high = np.nanmin(values), np.nanmax(values)
    if views[0].kind is Kind.IMAGE:
        _draw_images(column, [view.compared for view in views], "viridis", low, high)
    else:
        if views[0].kind is Kind.VECTOR:
            below: dict = {"marker": "o", "markersize": 4, "linestyle": ""}
            above: dict = {"marker": "x", "markersize": 4, "linestyle": ""}
        else:
            below = {}
            above = {"linewidth": 1}
        for axes, view in zip(column, views, strict=True):
            axes.plot(view.baseline, color=baseline.colour, label=baseline.label, **below)
            axes.plot(view.compared, color=compared.colour, label=compared.label, **above)
        column[0].legend(fontsize=8)
        margin = 0.08 * ((high - low) or 1)
        _set_line_axes(column, views[0], low - margin, high + margin)
    _set_titles(column, views, title)


def _draw_changes(column: list[Axes], views: list[View], colour: str, *, title: str) -> None:
    """Draws the difference between the arrays of each view, on a scale that is centred on zero."""
    changes = [view.change for view in views]
    limit = np.nanmax(np.abs(changes)) or 1
    if views[0].kind is Kind.IMAGE:
        _draw_images(column, changes, "RdBu_r", -limit, limit)
    else:
        for axes, change in zip(column, changes, strict=True):
            axes.axhline(0, color="0.8", linewidth=1)
            if views[0].kind is Kind.VECTOR:
                axes.bar(range(len(change)), change, color=colour, width=0.6)
            else:
                axes.plot(change, color=colour, linewidth=1)
        _set_line_axes(column, views[0], -1.05 * limit, 1.05 * limit)
    _set_titles(column, views, title)


def _draw_images(
    column: list[Axes], fields: list[np.ndarray], colour_map: str, low: float, high: float
) -> None:
    """Draws one field in each panel, and their colour bar under the last."""
    for axes, field in zip(column, fields, strict=True):
        is_strip = max(field.shape) > 3 * min(field.shape)
        axes.imshow(
            field.T,
            cmap=colour_map,
            vmin=low,
            vmax=high,
            origin="lower",
            aspect="auto" if is_strip else "equal",
            interpolation="nearest",
        )
        axes.set(xticks=[], yticks=[])
    figure = column[-1].figure
    frame = column[-1].get_position(original=True)
    place = (frame.x0, frame.y0 - 0.1 * frame.height, frame.width, 0.05 * frame.height)
    bar = figure.colorbar(column[0].images[0], cax=figure.add_axes(place), orientation="horizontal")
    use_linear_ticks(bar.ax.xaxis, max_intervals=4)
    bar.ax.tick_params(labelsize=_TICK_FONT_SIZE)


def _set_line_axes(column: list[Axes], view: View, low: float, high: float) -> None:
    """Gives a column of curves or vectors one scale. Only the last row labels its entries."""
    size = len(view.baseline)
    for axes in column:
        axes.set_ylim(low, high)
        axes.tick_params(labelsize=_TICK_FONT_SIZE, labelbottom=axes is column[-1])
        use_linear_ticks(axes.yaxis)
        if view.kind is Kind.VECTOR:
            ticks = range(0, size, math.ceil(size / _MAX_ENTRY_TICKS)) if size > 1 else []
            axes.set(xlim=(-1, size), xticks=ticks)
        else:
            use_linear_ticks(axes.xaxis, max_intervals=4)
    if size > 1:
        column[-1].set_xlabel("entry" if view.kind is Kind.VECTOR else "point")


def _set_titles(column: list[Axes], views: list[View], title: str) -> None:
    column[0].set_title(title, loc="left")
    for axes, view in zip(column, views, strict=True):
        if view.note:
            axes.set_title(literal(view.note), loc="right", fontsize=7)
