"""An audit's figures as tables, for the terminal and the page alike."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import rich.table
from rich.console import Group
from rich.text import Text

from ..core.output_errors import Against
from .figures import Figures, count_failed
from .numbers import error_text, number, percent, two_values
from .wording import definitions, notes, verdict_sentence

Show = Callable[[float | None], str]

_TERMINAL_CASES = 3
_TERMINAL_ROWS = 24  # The page has all the rows of a longer table.


class Table(NamedTuple):
    """A table of plain text. The first cell of each row is its title."""

    title: str
    header: list[str]
    rows: list[list[str]]


def summary_table(figures: Figures) -> Table:
    """The errors at each stage, with one column for each model."""
    columns = [_summary_column(model, figures) for model in figures["models"].values()]
    # A guided search stops when its model fails, so the columns may differ in their titles.
    titles = list(max(columns, key=len))
    for column in columns:
        for position, title in enumerate(column):
            if title not in titles:
                titles.insert(position, title)
    rows = [[title, *(column.get(title, "") for column in columns)] for title in titles]
    return Table(title="", header=["", *figures["models"]], rows=rows)


def output_tables(figures: Figures) -> list[Table]:
    """For each model, the error of each output: in the audit's measure, and in its own units."""
    header = ["Output", "Judged against", "Clean, mean", "Worst", "Clean RMS", "Worst RMS"]
    tables = []
    for name, model in figures["models"].items():
        rows = []
        for output in model["outputs"]:
            is_share = output["measure"] not in (Against.ABSOLUTE, Against.FUNCTION)
            errors = [error_text(output[key], is_share=is_share) for key in ("clean", "worst")]
            in_units = [number(output[key]) for key in ("clean_in_units", "worst_in_units")]
            rows.append([output["name"], _judged_against(output), *errors, *in_units])
        title = f"Each output{_of(name)}, with its RMS error in its own units"
        tables.append(Table(title=title, header=header, rows=rows))
    return tables


def case_tables(figures: Figures, *, count: int | None = None) -> list[Table]:
    """For each model, its worst cases side by side, with the value of every scalar."""
    show = _error_format(figures)
    tables = []
    for name, model in figures["models"].items():
        cases = model["worst_cases"][:count]
        if cases:
            columns = [_case_column(case, show, model["outputs"]) for case in cases]
            tables.append(
                Table(
                    title=f"The worst cases{_of(name)}",
                    header=["", *(f"Sample {case['sample']}" for case in cases)],
                    rows=[[title, *(cells[title] for cells in columns)] for title in columns[0]],
                )
            )
    return tables


def terminal_report(figures: Figures) -> Group:
    """An audit of one step, for Rich to print."""
    tables = [
        summary_table(figures),
        *output_tables(figures),
        *case_tables(figures, count=_TERMINAL_CASES),
    ]
    return for_terminal(figures, tables, [*definitions(figures), *notes(figures)])


def for_terminal(figures: Figures, tables: list[Table], lines: list[str]) -> Group:
    """The findings, some tables, some lines of text and the verdict, for Rich to print.

    Every string is wrapped in `Text`, so that brackets in a user's names are not read as markup.
    """
    return Group(
        *map(Text, figures["findings"]),
        *map(_as_rich_table, tables),
        *map(Text, lines),
        Text(verdict_sentence(figures), style="bold"),
    )


def _as_rich_table(table: Table) -> rich.table.Table:
    shown = rich.table.Table(title=Text(table.title) if table.title else None, title_justify="left")
    for position, heading in enumerate(table.header):
        shown.add_column(Text(heading), justify="right" if position else "left", overflow="fold")
    rows = table.rows[:_TERMINAL_ROWS] if table.title else table.rows
    for row in rows:
        shown.add_row(*map(Text, row))
    if len(rows) < len(table.rows):
        shown.caption = f"The report's page has {len(table.rows) - len(rows)} more rows."
    return shown


def _of(name: str) -> str:
    return "" if name == "model" else f" of {name}"


def _error_format(figures: Figures) -> Show:
    return functools.partial(error_text, is_share=figures["errors_are_shares"])


def _summary_column(model: Figures, figures: Figures) -> dict[str, str]:
    """One model's cells, by the title of their row."""
    show = _error_format(figures)
    is_guided = figures["search"]["method"] == "guided"
    stages = {
        "clean": "Clean error",
        "random": "Best random change"
        if is_guided
        else f"Best of {figures['random_changes']} random changes",
        "screened": "Screened error",
        "attacked": "Attacked error",
    }
    cells = {}
    for stage, title in stages.items():
        if stage in model:
            cells[f"{title}, mean of {model[stage]['count']}"] = _mean_cell(model[stage], show)
            cells[f"{title}, worst"] = _worst_cell(model[stage], show)
    if "solver_error" in model:
        against_reference = model["against_reference"]
        cells["Error against the reference, worst"] = _worst_cell(against_reference, show)
        cells["Solver's own error at the worst cases"] = show(model["solver_error"]["worst"])
    for name, suite in model["suites"].items():
        cells[f"Shifted error, mean of {len(suite['sets'])} sets: {name}"] = show(suite["mean"])

    cells["Relative L2, clean"] = _mean_cell(model["relative_l2"]["clean"], percent)
    cells["Relative L2, attacked"] = _mean_cell(model["relative_l2"]["attacked"], percent)
    for name, suite in model["suites"].items():
        cells[f"Relative L2, shifted: {name}"] = percent(suite["relative_l2"])
    cells["Attacked mean squared error"] = number(model["attacked"]["mse"])
    if "jacobian_error" in model:
        cells["Jacobian-error norm, mean"] = _metric_cell(model["jacobian_error"])
    if "spectral_norm" in model:
        cells["Spectral norm, mean"] = _metric_cell(model["spectral_norm"])
    cells["Failed samples"] = str(count_failed(model))
    return cells


def _mean_cell(errors: Figures, show: Show) -> str:
    cell = show(errors["mean"])
    if errors["interval"] is not None:
        low, high = errors["interval"]
        cell += f" ({show(low)} to {show(high)})"
    if 0 < errors["failed"] < errors["count"]:
        cell += f", of only {errors['count'] - errors['failed']}"
    return cell


def _worst_cell(errors: Figures, show: Show) -> str:
    return "overflow" if errors["overflows"] else show(errors["worst"])


def _metric_cell(metric: Figures) -> str:
    value = number(metric["mean"])
    return value if metric["exact"] or not metric["mean"] > 0 else f"≥ {value}"


def _judged_against(output: Figures) -> str:
    words = {
        Against.SPREAD: "its spread",
        Against.SIZE: "its size",
        Against.SIBLING: "another output's spread",
        Against.RELATIVE: "its own value",
        Against.ABSOLUTE: "nothing",
        Against.FUNCTION: "your function",
    }[Against(output["measure"])]
    return words if output["divisor"] is None else f"{words}, {number(output['divisor'])}"


def _case_column(case: Figures, show: Show, outputs: list[Figures]) -> dict[str, str]:
    """One worst case's cells, by the title of their row."""
    cells = {"Error": "overflow" if case["overflows"] else show(case["error"])}
    if len(outputs) > 1:
        cells["Worst output"] = case["output"] or ""
    if case["plausibility"] is not None:
        distance = case["plausibility"]["distance"]
        shown = number(distance, 2) if math.isfinite(distance) else "outside it"
        cells["Distance from the data (typically 1)"] = shown
        cells["The change"] = case["plausibility"]["summary"]
    for name, values in case["inputs"].items():
        if "clean" not in values:
            cells[f"{name}: RMS change"] = number(values["rms_change"])
            cells[f"{name}: largest change"] = number(values["largest_change"])
            continue
        clean, attacked = values.get("texts") or two_values(values["clean"], values["attacked"])
        cells[f"{name}: clean → attacked"] = f"{clean} → {attacked}"
    for name, values in case["outputs"].items():
        cells[f"{name}: solver, model"] = ", ".join(two_values(values["solver"], values["model"]))
    return cells
