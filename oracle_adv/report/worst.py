"""An audit's worst cases as pictures, ranked and labelled by its own measure."""

from collections.abc import Mapping

import numpy as np
from jaxtyping import PyTree

from ..core import trees
from ..core.outputs import Part
from .cases import Row, caption_for, plot_fields, plot_rows
from .figures import Subject
from .findings import ModelAudit
from .numbers import error_text
from .plotting import Figure
from .views import View, view_of

_FIELDS_IN_A_FIGURE = 12  # More are shared out between several figures.


def worst_cases_figure(models: Mapping[str, ModelAudit], subject: Subject, *, count: int) -> Figure:
    """Each model's worst cases. Of several outputs it shows the one with the largest error."""
    measure = subject.measure
    chosen = [
        (name, found, row)
        for name, found in models.items()
        for row in _worst_finite_rows(found)[:count]
    ]
    errors = np.max([found.worst.scores.errors[row] for _, found, row in chosen], axis=0)
    worst_part = measure.parts[int(np.argmax(errors))]

    def shown(output: PyTree[np.ndarray]) -> PyTree[np.ndarray]:
        if measure.count == 1 or all(part.size == 1 for part in measure.parts):
            return output
        return {worst_part.name: worst_part.of(output)}

    rows = []
    for name, found, row in chosen:
        case = trees.take(found.worst, row)
        before, after = (
            error_text(float(scores.error[row]), is_share=measure.is_share)
            for scores in (found.scores.clean, found.worst.scores)
        )
        rows.append(
            Row(
                clean_input=trees.take(subject.inputs, case.sample),
                attacked_input=case.inputs,
                label=shown(subject.measure.hide_masked(case.labels)),
                prediction=shown(subject.measure.hide_masked(case.predictions)),
                caption=caption_for(name, int(case.sample), before, after),
            )
        )
    return plot_rows(rows)


def every_field_figures(models: Mapping[str, ModelAudit], subject: Subject) -> dict[str, Figure]:
    """Each field of each model's worst case, by title, where a sample holds several quantities."""
    figures = {}
    for name, found in models.items():
        for row in _worst_finite_rows(found)[:1]:
            case = trees.take(found.worst, row)
            clean = trees.take(subject.inputs, case.sample)
            outputs = (
                subject.measure.hide_masked(case.labels),
                subject.measure.hide_masked(case.predictions),
            )
            sides = {
                "input": _views(subject.input_parts, clean, case.inputs),
                "output": _views(subject.measure.parts, *outputs),
            }
            whose = "" if name == "model" else f" of {name}"
            for side, views in sides.items():
                for start in range(0, len(views), _FIELDS_IN_A_FIGURE):
                    some = dict(views[start : start + _FIELDS_IN_A_FIGURE])
                    title = f"Every {side} field at the worst case{whose}"
                    title += f", from field {start + 1}" if start else ""
                    figures[title] = plot_fields(some, are_outputs=side == "output")
    return figures


def _worst_finite_rows(found: ModelAudit) -> np.ndarray:
    """The rows of the worst cases, from the largest error down. An overflow cannot be drawn."""
    rows = found.worst.scores.worst_first()
    return rows[found.worst.ok[rows]]


def _views(parts: tuple[Part, ...], baseline: PyTree, compared: PyTree) -> list[tuple[str, View]]:
    """A view of each field, by name. Scalars are left to the table of worst cases."""
    if len(parts) == 1:
        return []
    fields = [part for part in parts if part.size > 1]
    return [(part.name, view_of(part.of(baseline), part.of(compared), name="")) for part in fields]
