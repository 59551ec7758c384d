"""Pictures of attacks."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Float
from matplotlib.figure import Figure

from ..attacks.result import AttackResult


class _Case(NamedTuple):
    clean: np.ndarray
    attacked: np.ndarray
    prediction: np.ndarray
    label: np.ndarray


def plot_worst_cases(
    xs: Float[Array, "batch *grid"], results: Mapping[str, AttackResult]
) -> Figure:
    """One row for each named attack on 1D or 2D fields, showing its worst sample."""
    cases = {}
    for name, result in results.items():
        worst = int(np.argmax(np.where(result.ok, result.error, -np.inf)))
        fields = (xs, result.inputs, result.predictions, result.labels)
        title = f"{name}, sample {worst}\n"
        title += f"error {result.clean_error[worst]:.3g} → {result.error[worst]:.3g}"
        cases[title] = _Case(*(np.asarray(field[worst]) for field in fields))
    return _curves(cases) if xs.ndim == 2 else _images(cases)


def _curves(cases: dict[str, _Case]) -> Figure:
    figure = Figure(figsize=(12, 2.7 * len(cases)), layout="constrained")
    grid = figure.subplots(len(cases), 3, sharex=True, sharey="col", squeeze=False)
    for (title, case), (left, middle, right) in zip(cases.items(), grid, strict=True):
        x = np.arange(len(case.clean)) / len(case.clean)
        left.plot(x, case.clean, color="0.6", label="clean")
        left.plot(x, case.attacked, color="C0", label="attacked")
        left.set_ylabel(title)
        middle.plot(x, case.label, color="k", label="solver")
        middle.plot(x, case.prediction, color="C3", linestyle="--", label="model")
        right.axhline(0, color="0.8", linewidth=1)
        right.plot(x, case.prediction - case.label, color="C3")
    for axes, title in zip(grid[0], ("input", "output", "model - solver"), strict=True):
        axes.set_title(title)
    for axes in grid[0, :2]:
        axes.legend()
    for axes in grid[-1]:
        axes.set_xlabel("x / length")
    return figure


def _images(cases: dict[str, _Case]) -> Figure:
    figure = Figure(figsize=(13, 2.6 * len(cases) + 0.7), layout="constrained")
    grid = figure.subplots(len(cases), 5, squeeze=False)
    rows = [
        (c.attacked, c.attacked - c.clean, c.prediction, c.label, c.prediction - c.label)
        for c in cases.values()
    ]
    columns = [np.stack(column) for column in zip(*rows, strict=True)]
    outputs = np.concatenate(columns[2:4])
    plain = lambda values: {"cmap": "viridis", "vmin": values.min(), "vmax": values.max()}
    signed = lambda values: {
        "cmap": "RdBu_r",
        "vmin": -abs(values).max(),
        "vmax": abs(values).max(),
    }
    styles = {
        "attacked input": plain(columns[0]),
        "perturbation": signed(columns[1]),
        "model": plain(outputs),
        "solver": plain(outputs),
        "model - solver": signed(columns[4]),
    }
    for (title, style), fields, column in zip(styles.items(), columns, grid.T, strict=True):
        for field, axes in zip(fields, column, strict=True):
            axes.imshow(field.T, origin="lower", **style)
            axes.set(xticks=[], yticks=[])
        column[0].set_title(title)
        figure.colorbar(column[0].images[0], ax=list(column), location="bottom", shrink=0.85)
    for title, axes in zip(cases, grid[:, 0], strict=True):
        axes.set_ylabel(title)
    return figure
