"""What `audit` returns: its figures, its tables and its files."""

import dataclasses
import functools
import importlib.metadata
import io
import math
import os
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Int, PyTree
from rich.console import Console, Group

from ..checking.dataset import DatasetCheck
from ..checking.oracle import OracleCheck
from ..constraints.protocol import AbstractConstraint
from ..core import trees
from ..core.batches import batch_size
from ..core.status import Status
from ..oracles import tasks
from ..oracles.protocol import AbstractOracle
from ..report.findings import ModelAudit, summarise
from ..report.page import make_pictures, render_page
from ..report.tables import terminal_report
from ..report.wording import finding
from ..storage.atomic import claim_folder, write_atomically, write_json
from ..storage.pairs import write_arrays

FORMAT_VERSION = 1
FILES = ("report.html", "audit.json", "worst.npz")


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Audit:
    """The outcome of an audit. Print it, show it in a notebook, or `save` it.

    Attributes:
        models: Each model's results, by name. A lone model is called `"model"`.
        oracle: The solver.
        constraint: The attacks' constraint.
        inputs: The clean inputs.
        attacked: The indices of the inputs that were attacked, in increasing order.
        oracle_check: What `check_oracle` found, or `None` if it did not run.
        dataset_check: What `check_dataset` found, or `None` if there were no stored outputs.
        skipped: What a limit left out, in words.
        num_solves: The solver calls of all stages. Where finite differences chose their step
            size, it may count a few more than were made.
        seconds: The time of all stages.
    """

    models: dict[str, ModelAudit]
    oracle: AbstractOracle
    constraint: AbstractConstraint
    inputs: PyTree[np.ndarray]
    attacked: Int[np.ndarray, " attacked"]
    oracle_check: OracleCheck | None
    dataset_check: DatasetCheck | None
    skipped: tuple[str, ...]
    num_solves: int
    seconds: float

    @functools.cached_property
    def figures(self) -> dict[str, Any]:
        """Every figure, as `audit.json` holds them. Errors are relative 2-norms."""
        xs = trees.take(self.inputs, self.attacked)
        discrete = self.constraint.discrete
        models = {
            name: summarise(found, xs, self.attacked, discrete=discrete)
            for name, found in self.models.items()
        }
        checks = () if self.oracle_check is None else self.oracle_check.checks
        return {
            "format_version": FORMAT_VERSION,
            "oracle_adv": importlib.metadata.version("oracle-adv"),
            "oracle": type(self.oracle).__name__,
            "constraint": type(self.constraint).__name__,
            "findings": [finding(name, models[name], discrete=discrete) for name in models],
            "models": models,
            "oracle_check": [
                {"name": check.name, "passed": check.passed, "detail": check.detail}
                for check in checks
            ],
            "dataset_check": None if self.dataset_check is None else str(self.dataset_check),
            "skipped": list(self.skipped),
            "num_solves": self.num_solves,
            "seconds": self.seconds,
        }

    @property
    def worst_error(self) -> float:
        """The largest relative error of any model, on any clean or attacked input.

        What was not measured cannot pass for small. So it is infinite if a clean input failed or
        was left out by a limit, if an attack failed, or if a model failed on a suite.
        """
        num_inputs = batch_size(self.inputs, "inputs")
        if not all(_is_fully_measured(found, num_inputs) for found in self.models.values()):
            return math.inf
        worst = [
            errors["worst"]
            for figures in self.figures["models"].values()
            for errors in (figures["clean"], *figures["budgets"])
        ]
        return float(np.nanmax(worst))

    def save(self, folder: str | os.PathLike, *, overwrite: bool = False) -> None:
        """Writes `report.html`, `audit.json` and `worst.npz`.

        Args:
            folder: Where to write them. It is made if needed.
            overwrite: Whether to replace an earlier audit there. By default that is an error.
        """
        folder = Path(folder)
        claim_folder(folder, FILES, overwrite)
        page = self._page(standalone=True)
        write_arrays(folder / "worst.npz", **self._worst_cases())
        write_json(folder / "audit.json", self.figures)
        write_atomically(folder / "report.html", page.encode())

    def _page(self, *, standalone: bool) -> str:
        grid = tasks.grid_of(self.oracle)
        pictures = make_pictures(
            self.models,
            trees.take(self.inputs, self.attacked),
            indices=self.attacked,
            num_dims=None if grid is None else grid.num_dims,
        )
        return render_page(self.figures, pictures, standalone=standalone)

    def _worst_cases(self) -> dict[str, Any]:
        """The valid attacked inputs of all models, worst first."""
        parts = []
        for name, found in self.models.items():
            result = found.attack
            part = {
                "inputs": result.inputs,
                "outputs": result.labels,
                "sample": self.attacked,
                "model": np.full(len(self.attacked), name),
                "relative_error": found.relative(result.error, result.clean_target_norm),
            }
            if trees.shapes(result.model_inputs) != trees.shapes(result.inputs):
                part["model_inputs"] = result.model_inputs
            parts.append(trees.take(part, np.asarray(result.ok)))
        cases = trees.concatenate(parts)
        return trees.take(cases, np.argsort(-cases["relative_error"]))

    def __rich__(self) -> Group:
        return terminal_report(self.figures)

    def __repr__(self) -> str:
        text = io.StringIO()
        Console(file=text, width=100, force_jupyter=False, color_system=None).print(self)
        return "\n".join(line.rstrip() for line in text.getvalue().splitlines())

    def _repr_html_(self) -> str:
        return self._page(standalone=False)


def _is_fully_measured(found: ModelAudit, num_inputs: int) -> bool:
    """Whether nothing failed or was left out that could hide a larger error.

    A shifted input that the solver cannot solve says nothing against the model, so on the suites
    only the model's own failures count.
    """
    model_failed_on_a_suite = any(
        Status.MODEL_NONFINITE in np.asarray(errors.status)
        for suite in found.suites.values()
        for errors in suite.sets.values()
    )
    return (
        len(found.clean.status) == num_inputs
        and bool(found.clean.ok.all())
        and bool(found.attack.ok.all())
        and not model_failed_on_a_suite
    )
