"""Draws the manual's bar charts from its tables, so that each figure is written down only once.

python benchmarks/plot_tables.py
"""

import dataclasses
import itertools
import re
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"


@dataclasses.dataclass(frozen=True)
class Chart:
    """A picture in the docs, which shows some columns of the table that follows it."""

    page: str
    picture: str
    axis_label: str
    columns: tuple[str, ...]
    logarithmic: bool = False


CHARTS = [
    Chart(
        page="performance.md",
        picture="main_job.png",
        axis_label="mean relative L2 error, %",
        columns=("Clean", "Shifted", "Attacked"),
        logarithmic=True,
    ),
    Chart(
        page="performance.md",
        picture="gradients.png",
        axis_label="speed-up of a solver gradient",
        columns=("Faster than the paper's set-up", "Faster than tuned Exponax"),
    ),
    Chart(
        page="performance.md",
        picture="few_solves.png",
        axis_label="share of the exact attack's rise in squared error, %",
        columns=("`guided_attack`", "Finite differences", "Random changes"),
    ),
    Chart(
        page="performance.md",
        picture="guided_audit.png",
        axis_label="share of the true worst error, %",
        columns=("Found at the pass", "Found by as many random changes"),
    ),
    Chart(
        page="performance.md",
        picture="rollout_job.png",
        axis_label="median valid steps",
        columns=("Clean starts", "Randomly changed starts", "Attacked starts"),
    ),
    Chart(
        page="performance.md",
        picture="few_solves_fields.png",
        axis_label="mean relative L2 error, %",
        columns=("Clean", "Shifted", "Attacked"),
    ),
    Chart(
        page="paper.md",
        picture="paper_objectives.png",
        axis_label="mean squared error after the attack, in units of 1e-4",
        columns=("Radius 1, paper", "Radius 1, ours"),
    ),
]


def table_after(picture, page):
    """The rows of the first table below a picture, each as a dictionary by column name."""
    lines = (DOCS / page).read_text().split(f"({picture})")[1].splitlines()
    lines = itertools.dropwhile(lambda line: not line.startswith("|"), lines)
    lines = itertools.takewhile(lambda line: line.startswith("|"), lines)
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    return [dict(zip(header, row, strict=True)) for row in rows]


def number_in(cell):
    """The number at the start of a cell such as "4.3x" or "17%", or NaN if it is empty."""
    return float(re.match(r"[\d.]+", cell)[0]) if cell else np.nan


def draw(chart):
    rows = table_after(chart.picture, chart.page)
    figure = Figure(figsize=(8, 1.2 + 0.17 * len(rows) * len(chart.columns)), layout="constrained")
    axes = figure.subplots()
    thickness = 0.8 / len(chart.columns)
    for index, column in enumerate(chart.columns):
        positions = np.arange(len(rows)) - 0.4 + (index + 0.5) * thickness
        values = [number_in(row[column]) for row in rows]
        axes.barh(positions, values, thickness, label=column.strip("`"), log=chart.logarithmic)

    titles = [re.sub(r"[`*]", "", next(iter(row.values()))) for row in rows]
    axes.set_yticks(range(len(rows)), titles)
    axes.invert_yaxis()
    axes.set_xlabel(chart.axis_label)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(chart.columns), frameon=False)
    figure.savefig(DOCS / chart.picture, dpi=90)


if __name__ == "__main__":
    for chart in CHARTS:
        draw(chart)
