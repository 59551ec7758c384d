"""An audit's figures as rows of text, for the terminal and the page alike."""

from collections.abc import Iterator
from typing import Any

from .findings import percent

Figures = dict[str, Any]


def _metric(metric: Figures) -> str:
    return f"{'' if metric['exact'] else '≥ '}{metric['mean']:.3g}"


def summary_rows(figures: Figures) -> Iterator[list[str]]:
    """A title, and then one cell for each model."""
    models = list(figures["models"].values())
    first = models[0]
    row = lambda title, cell: [title, *(cell(model) for model in models)]
    for part in ("clean", "attacked"):
        title = f"{part.capitalize()} error"
        yield row(
            f"{title}, mean of {first[part]['count']}", lambda m, p=part: percent(m[p]["mean"])
        )
        yield row(f"{title}, worst", lambda m, p=part: percent(m[p]["worst"]))
    yield row("Attacked mean squared error", lambda m: f"{m['attacked']['mse']:.3g}")
    for suite, found in first["suites"].items():
        title = f"Shifted error, mean of {len(found['sets'])} sets: {suite}"
        yield row(title, lambda m, s=suite: percent(m["suites"][s]["mean"]))
    if "solver_error" in first:
        yield row(
            "Solver's own error at the worst cases", lambda m: percent(m["solver_error"]["worst"])
        )
    for name, title in (
        ("jacobian_error", "Jacobian-error norm"),
        ("spectral_norm", "Spectral norm"),
    ):
        if name in first:
            yield row(f"{title}, mean", lambda m, name=name: _metric(m[name]))
    parts = lambda model: [model["clean"], model["attacked"], *model["suites"].values()]
    yield row("Failed samples", lambda m: str(sum(part["failed"] for part in parts(m))))


def notes(figures: Figures) -> Iterator[str]:
    """What a reader must know to take the figures rightly."""
    yield "An attack gives a lower bound: the true worst case may be larger."
    for name, model in figures["models"].items():
        for part in ("clean", "attacked"):
            if failed := model[part]["failed"]:
                yield (
                    f"{name}: {failed} of {model[part]['count']} {part} samples failed "
                    f"({model[part]['failures']}), and are left out of the figures."
                )
    models = figures["models"].values()
    if kinds := sorted({model["attacked"]["gradient"] for model in models} - {"exact"}):
        yield f"The search had {' and '.join(kinds)} gradients. Exact ones may find more."
    if not any("solver_error" in model for model in models):
        yield "The solver's own error was not measured. That takes a more accurate `reference`."
    if figures["skipped"]:
        yield f"Left out to keep within the limit: {'; '.join(figures['skipped'])}."
