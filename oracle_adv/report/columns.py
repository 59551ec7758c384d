"""The worst cases of a tabular problem, as the columns of a table."""

from typing import Any

import numpy as np
from jaxtyping import PyTree

from ..storage.tables import category_text
from .figures import Subject


def worst_case_columns(
    cases: dict[str, Any], predictions: PyTree[np.ndarray], subject: Subject
) -> dict[str, list]:
    """The inputs and the solver's scalar outputs under their own names, and then the findings.

    Args:
        cases: The arrays of `worst.npz`.
        predictions: What the model gave for each case.
        subject: Its inputs must be scalars.
    """
    columns = {}

    def add(name: str, values: np.ndarray, *, source: str) -> None:
        texts = subject.categories.get(name) if source != "audit" else None
        while name in columns:
            name = f"{name} ({source})"
        columns[name] = [
            value if texts is None else category_text(value, texts) for value in values
        ]

    scalar_outputs = [part for part in subject.measure.parts if part.size == 1]
    for part in subject.input_parts:
        add(part.name, part.of(cases["inputs"]), source="input")
    for part in scalar_outputs:
        add(part.name, part.of(cases["outputs"]), source="solver")
    for part in scalar_outputs:
        add(f"{part.name} (model)", part.of(predictions), source="audit")
    for name in ("error", "model", "sample"):
        add(name, cases[name], source="audit")
    return columns
