"""An audit's figures as a table, for the terminal and the page alike."""

from rich.console import Group
from rich.table import Table
from rich.text import Text

from .findings import Figures, count_failed
from .wording import notes, percent


def summary_rows(figures: Figures) -> list[list[str]]:
    """The rows of the summary. Each holds a title, and then one cell for each model."""
    columns = [_summary_column(model) for model in figures["models"].values()]
    # All models go through the same stages, so their columns have the same titles.
    return [[title, *(column[title] for column in columns)] for title in columns[0]]


def terminal_report(figures: Figures) -> Group:
    """The findings, the summary and the notes, for Rich to print.

    Every string is wrapped in `Text`, so that brackets in a user's names are not read as markup.
    """
    table = Table()
    table.add_column()
    for name in figures["models"]:
        table.add_column(Text(name), justify="right", overflow="fold")
    for row in summary_rows(figures):
        table.add_row(*map(Text, row))
    return Group(*map(Text, figures["findings"]), table, *map(Text, notes(figures)))


def _summary_column(model: Figures) -> dict[str, str]:
    """One model's cells, by the title of their row."""
    clean = model["clean"]
    attacked = model["attacked"]
    cells = {
        f"Clean error, mean of {clean['count']}": percent(clean["mean"]),
        "Clean error, worst": percent(clean["worst"]),
        f"Attacked error, mean of {attacked['count']}": percent(attacked["mean"]),
        "Attacked error, worst": percent(attacked["worst"]),
        "Attacked mean squared error": f"{attacked['mse']:.3g}",
    }
    for name, suite in model["suites"].items():
        cells[f"Shifted error, mean of {len(suite['sets'])} sets: {name}"] = percent(suite["mean"])
    if "solver_error" in model:
        cells["Solver's own error at the worst cases"] = percent(model["solver_error"]["worst"])
    if "jacobian_error" in model:
        cells["Jacobian-error norm, mean"] = _metric_cell(model["jacobian_error"])
    if "spectral_norm" in model:
        cells["Spectral norm, mean"] = _metric_cell(model["spectral_norm"])
    cells["Failed samples"] = str(count_failed(model))
    return cells


def _metric_cell(metric: Figures) -> str:
    value = f"{metric['mean']:.3g}"
    return value if metric["exact"] else f"≥ {value}"
