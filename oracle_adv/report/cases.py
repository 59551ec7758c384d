"""Pictures of the worst cases, for fields of any dimension, vectors and pytrees."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree

from ..attacks.result import AttackResult
from .findings import Relative, percent
from .plotting import Figure, literal, new_figure

_CHANNELS = 4  # An axis this short holds components, not points.
_VECTOR = 48  # An array this small is drawn entry by entry.


class _View(NamedTuple):
    """Two arrays of one shape, cut down to what one panel can show."""

    first: np.ndarray
    second: np.ndarray
    kind: str  # "vector", "curve" or "image"
    note: str


def plot_worst_cases(
    xs: PyTree,
    results: Mapping[str, AttackResult],
    *,
    count: int = 1,
    indices: Sequence[int] | np.ndarray | None = None,
) -> Figure:
    """The input, perturbation, model, solver and residual of each attack's worst samples.

    Samples are ranked by their relative error. Each column has one scale.
    Of a 3D field it shows the slice with the largest difference, and of
    a pytree the leaf that differs most, for its size.

    Args:
        xs: The clean inputs.
        results: Attacks on them, by name.
        count: Rows for each attack.
        indices: The number that each sample goes by, if `xs` is part of a larger batch.
    """
    cases = []
    for name, result in results.items():
        order = Relative(result.clean_target_norm).worst_first(result)[:count]
        cases += [(name, result, int(i)) for i in order if result.ok[i]]
    if not cases:
        raise ValueError("No attack has a valid sample to show.")
    pick = lambda batch, i: jax.tree.map(lambda a: np.asarray(a[i]), batch)
    inputs = _views([(pick(xs, i), pick(r.inputs, i)) for _, r, i in cases])
    outputs = _views([(pick(r.labels, i), pick(r.predictions, i)) for _, r, i in cases])
    images = outputs[0].kind == "image"
    figure, grid = new_figure(len(cases), 4 + images, 2.6 if images else 3.1, 2.4)
    columns = iter(grid.T)

    _pair_column(next(columns), inputs, ("clean", "attacked"), ("0.6", "C0"), "input")
    _change_column(next(columns), inputs, "C0", "perturbation")
    if images:
        _pair_column(next(columns), outputs, ("solver", "model"), ("k", "C3"), "model")
        outputs_swapped = [view._replace(first=view.second, second=view.first) for view in outputs]
        _pair_column(next(columns), outputs_swapped, ("model", "solver"), ("C3", "k"), "solver")
    else:
        _pair_column(next(columns), outputs, ("solver", "model"), ("k", "C3"), "output")
    _change_column(next(columns), outputs, "C3", "model - solver")
    for (name, result, i), axes in zip(cases, grid[:, 0], strict=True):
        title = (
            textwrap.shorten(str(name), 26, placeholder="…") if " " in str(name) else str(name)[:26]
        )
        pair = [result.clean_error[i], result.error[i]]
        before, after = Relative(result.clean_target_norm)(pair, result.clean_target_norm[i])
        errors = f"error {percent(before)} → {percent(after)}"
        axes.set_ylabel(
            f"{literal(title)}\nsample {i if indices is None else indices[i]}\n{errors}", fontsize=9
        )
    return figure


def _views(pairs: list[tuple[PyTree, PyTree]]) -> list[_View]:
    """One leaf for all rows, so that they can share a scale."""
    paths = [path for path, _ in jax.tree.leaves_with_path(pairs[0][0])]
    leaves = [list(zip(*map(jax.tree.leaves, pair), strict=True)) for pair in pairs]
    change = lambda a, b: np.linalg.norm(b - a) / (np.linalg.norm(a) or 1)
    chosen = int(np.argmax([[change(*leaf) for leaf in row] for row in leaves]) % len(paths))
    name = jax.tree_util.keystr(paths[chosen], simple=True, separator=".")
    return [_view(row[chosen][0], row[chosen][1], name) for row in leaves]


def _view(first: np.ndarray, second: np.ndarray, note: str) -> _View:
    both = np.stack([np.atleast_1d(np.squeeze(a)) for a in (first, second)]).astype(float)
    if first.size <= _VECTOR and (both.ndim == 2 or min(both.shape[1:]) <= _CHANNELS):
        return _View(both[0].ravel(), both[1].ravel(), "vector", note)
    peak = np.unravel_index(np.abs(both[1] - both[0]).argmax(), both.shape[1:])
    long = [axis for axis, size in enumerate(both.shape[1:]) if size > _CHANNELS][-2:]
    index = [
        slice(None) if axis in (long or [both.ndim - 2]) else int(i) for axis, i in enumerate(peak)
    ]
    if len(long) < len(index):
        note += f" [{', '.join(':' if isinstance(i, slice) else str(i) for i in index)}]"
    first, second = both[:, *index]
    return _View(first, second, "image" if first.ndim == 2 else "curve", note.strip())


def _pair_column(column: Any, views: list[_View], names: tuple, colours: tuple, title: str) -> None:
    values = np.array([(view.first, view.second) for view in views])
    for axes, view in zip(column, views, strict=True):
        if view.kind == "image":
            _image(axes, view.second, cmap="viridis", vmin=values.min(), vmax=values.max())
        else:
            marks = (
                [{"marker": m, "ls": ""} for m in "ox"]
                if view.kind == "vector"
                else [{}, {"lw": 1}]
            )
            for line, name, colour, mark in zip(view[:2], names, colours, marks, strict=True):
                axes.plot(line, color=colour, label=name, ms=4, **mark)
    if views[0].kind != "image":
        column[0].legend(fontsize=8)
        margin = 0.08 * (np.ptp(values) or 1)
        column[0].set_ylim(values.min() - margin, values.max() + margin)
    _finish(column, views, title)


def _change_column(column: Any, views: list[_View], colour: str, title: str) -> None:
    limit = max(np.abs(view.second - view.first).max() for view in views) or 1
    for axes, view in zip(column, views, strict=True):
        change = view.second - view.first
        if view.kind == "image":
            _image(axes, change, cmap="RdBu_r", vmin=-limit, vmax=limit)
            continue
        axes.axhline(0, color="0.8", lw=1)
        if view.kind == "vector":
            axes.bar(range(len(change)), change, color=colour, width=0.6)
        else:
            axes.plot(change, color=colour, lw=1)
        axes.set_ylim(-1.05 * limit, 1.05 * limit)
    _finish(column, views, title)


def _image(axes: Any, field: np.ndarray, **style: Any) -> None:
    aspect = "equal" if max(field.shape) <= 3 * min(field.shape) else "auto"
    axes.imshow(field.T, origin="lower", aspect=aspect, interpolation="nearest", **style)
    axes.set(xticks=[], yticks=[])


def _finish(column: Any, views: list[_View], title: str) -> None:
    kind = views[0].kind
    for axes, view in zip(column, views, strict=True):
        axes.set_title(literal(view.note), loc="right", fontsize=7)
        if kind != "image":
            axes.sharey(column[0])
        if kind == "vector":
            size = len(view.first)
            axes.set(xlim=(-1, size), xticks=range(0, size, -(-size // 6)) if size > 1 else [])
    column[0].set_title(title, loc="left")
    if kind == "image":
        bar = column[0].figure.colorbar(
            column[0].images[0], ax=list(column), location="bottom", pad=0.02, shrink=0.85
        )
        bar.formatter.set_powerlimits((-2, 3))
    elif views[0].first.size > 1:
        column[-1].set_xlabel("entry" if kind == "vector" else "point")
