"""What `audit` returns: its figures, its tables and its files."""

import dataclasses
import functools
import importlib.metadata
import io
import math
import os
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree
from rich.console import Console, Group
from rich.table import Table
from rich.text import Text

from ..checking.dataset import DatasetCheck
from ..checking.oracle import OracleCheck
from ..constraints.protocol import AbstractConstraint
from ..core import trees
from ..oracles.protocol import AbstractOracle
from ..report.findings import ModelAudit, finding, summarise
from ..report.page import render
from ..report.tables import notes, summary_rows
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
        attacked: The indices of those that were attacked.
        oracle_check: `None` if it did not run.
        dataset_check: `None` without stored outputs.
        skipped: What a limit left out.
        num_solves: Solver calls in all, or a few more where finite differences chose their step.
        seconds: Time in all.
    """

    models: dict[str, ModelAudit]
    oracle: AbstractOracle
    constraint: AbstractConstraint
    inputs: PyTree[np.ndarray]
    attacked: np.ndarray
    oracle_check: OracleCheck | None
    dataset_check: DatasetCheck | None
    skipped: tuple[str, ...]
    num_solves: int
    seconds: float

    @functools.cached_property
    def figures(self) -> dict[str, Any]:
        """Every figure, as `audit.json` holds them. Errors are relative 2-norms."""
        xs, discrete = trees.take(self.inputs, self.attacked), self.constraint.discrete
        models = {
            name: summarise(m, xs, self.attacked, discrete) for name, m in self.models.items()
        }
        checks = self.oracle_check.checks if self.oracle_check is not None else ()
        return {
            "format_version": FORMAT_VERSION,
            "oracle_adv": importlib.metadata.version("oracle-adv"),
            "oracle": type(self.oracle).__name__,
            "constraint": type(self.constraint).__name__,
            "findings": [finding(name, figures, discrete) for name, figures in models.items()],
            "models": models,
            "oracle_check": list(map(dataclasses.asdict, checks)),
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
        worst, size = [], len(jax.tree.leaves(self.inputs)[0])
        for figures in self.figures["models"].values():
            clean, suites = figures["clean"], figures["suites"].values()
            broken = any("MODEL" in row["failures"] for s in suites for row in s["sets"].values())
            if broken or clean["failed"] or clean["count"] < size or figures["attacked"]["failed"]:
                return math.inf
            worst += [clean["worst"], *(row["worst"] for row in figures["budgets"])]
        return float(np.nanmax(worst))

    def save(self, folder: str | os.PathLike, *, overwrite: bool = False) -> None:
        """Writes `report.html`, `audit.json` and `worst.npz`.

        Args:
            folder: It is made if needed.
            overwrite: Whether to replace an earlier audit there.
        """
        folder = Path(folder)
        claim_folder(folder, FILES, overwrite)
        page = render(self, standalone=True)
        write_arrays(folder / "worst.npz", **self._worst_cases())
        write_json(folder / "audit.json", self.figures)
        write_atomically(folder / "report.html", page.encode())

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
            parts.append(trees.take(jax.device_get(part), np.asarray(result.ok)))
        cases = trees.concatenate(parts)
        return trees.take(cases, np.argsort(-cases["relative_error"]))

    def __rich__(self) -> Group:
        table = Table()
        table.add_column()
        for name in self.models:
            table.add_column(Text(name), justify="right", overflow="fold")
        for row in summary_rows(self.figures):
            table.add_row(*map(Text, row))
        return Group(*map(Text, self.figures["findings"]), table, *map(Text, notes(self.figures)))

    def __repr__(self) -> str:
        text = io.StringIO()
        Console(file=text, width=100, force_jupyter=False, color_system=None).print(self)
        return "\n".join(line.rstrip() for line in text.getvalue().splitlines())

    def _repr_html_(self) -> str:
        return render(self, standalone=False)
