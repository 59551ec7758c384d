"""What `audit` returns: its figures, its tables and its files."""

import dataclasses
import functools
from pathlib import Path
from typing import Any, Literal

import numpy as np
from jaxtyping import Int, PyTree
from rich.console import Group

from ..checking.dataset import DatasetCheck
from ..checking.oracle import OracleCheck
from ..constraints.protocol import AbstractConstraint
from ..core import trees
from ..core.output_errors import Measure
from ..core.outputs import split_into_parts
from ..data.dataset import Dataset
from ..oracles import tasks
from ..oracles.protocol import AbstractOracle
from ..report.columns import worst_case_columns
from ..report.figures import Subject, summarise
from ..report.findings import ModelAudit
from ..report.page import make_pictures, render_page
from ..report.tables import terminal_report
from ..report.wording import describe_integers, finding
from ..storage.pairs import write_arrays
from ..storage.tables import write_table
from .abstract import AbstractAudit
from .verdict import Verdict, judge_model

# In version 1, the errors in `audit.json` were relative 2-norms of all outputs together. In version
# 2 they are in the audit's measure, and those norms stand under `relative_l2`.
FORMAT_VERSION = 2


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Audit(AbstractAudit):
    """The outcome of an audit. Print it, show it in a notebook, or `save` it.

    Attributes:
        models: Each model's results, by name. A lone model is called `"model"`.
        oracle: The solver.
        constraint: The attacks' constraint.
        is_design_space: Whether the constraint declares whole ranges valid, whatever the data.
        inputs: The clean inputs.
        categories: The texts that the codes of each column of text stand for.
        attacked: The indices of the inputs that were attacked in full, in increasing order.
        measure: The outputs, and what each was judged against.
        max_error: The limit on the error, or `None`.
        gaps: What kept every model from passing, such as a screening that was cut short.
        oracle_check: What `check_oracle` found, or `None` if it did not run.
        dataset_check: What `check_dataset` found, or `None` if there were no stored outputs.
        solver_noise: The oracle's relative noise, if it lacks a derivative, or zero.
        random_changes: The number of random changes that were tried at each input. In a guided
            search it is the most at any input.
        search: `"gradient"`, or `"guided"` if the oracle or a model has no derivative.
        search_solves: The solver calls of that search alone.
        input_scale: The change of each entry of an input that the local metrics count as 1.
        record: The constraint's settings, the key, the versions, and digests of the models.
        skipped: What a limit left out, in words.
        solved: Every pair that a solver outside JAX was paid for, without the given `outputs`. In
            a `Rollout` each pair is one step. It is `None` for a solver in JAX.
        num_solves: The solver calls of all stages, with those that a `store` answered.
        seconds: The time of all stages.
    """

    models: dict[str, ModelAudit]
    oracle: AbstractOracle
    constraint: AbstractConstraint
    is_design_space: bool
    inputs: PyTree[np.ndarray]
    categories: dict[str, tuple[str, ...]]
    attacked: Int[np.ndarray, " attacked"]
    measure: Measure
    max_error: float | None
    gaps: tuple[str, ...]
    oracle_check: OracleCheck | None
    dataset_check: DatasetCheck | None
    solver_noise: float
    random_changes: int
    search: Literal["gradient", "guided"]
    search_solves: int
    input_scale: PyTree[np.ndarray]
    record: dict[str, Any]
    skipped: tuple[str, ...]
    solved: Dataset | None
    num_solves: int
    seconds: float

    def _verdicts(self) -> dict[str, Verdict]:
        return {
            name: judge_model(name, found, self.measure, max_error=self.max_error, gaps=self.gaps)
            for name, found in self.models.items()
        }

    @functools.cached_property
    def subject(self) -> Subject:
        """What the figures and the pictures of all models have in common."""
        grid = tasks.grid_of(self.oracle)
        grid_axes = 0 if grid is None else grid.num_dims
        return Subject(
            inputs=self.inputs,
            input_parts=split_into_parts(self.inputs, grid_axes=grid_axes, root="input"),
            grid_axes=grid_axes,
            attacked=self.attacked,
            measure=self.measure,
            discrete=self.constraint.discrete,
            categories=self.categories,
        )

    def _figures(self) -> dict[str, Any]:
        discrete, is_share = self.constraint.discrete, self.measure.is_share
        models = {
            name: {"verdict": verdict.outcome, "reasons": list(verdict.reasons)}
            | summarise(self.models[name], self.subject)
            for name, verdict in self._verdicts().items()
        }
        checks = () if self.oracle_check is None else self.oracle_check.checks
        return {
            "format_version": FORMAT_VERSION,
            "oracle_adv": self.record["versions"]["oracle-adv"],
            "verdict": self.verdict,
            "reasons": list(self.reasons),
            "max_error": self.max_error,
            "worst_error": self.worst_error,
            "errors_are_shares": is_share,
            "oracle": type(self.oracle).__name__,
            "constraint": type(self.constraint).__name__,
            "allowed": " ".join([self.constraint.describe(), *describe_integers(self.inputs)]),
            "discrete": discrete,
            "is_design_space": self.is_design_space,
            "random_changes": self.random_changes,
            "search": {"method": self.search, "solves": self.search_solves},
            "findings": [
                finding(
                    name,
                    figures,
                    discrete=discrete,
                    is_design_space=self.is_design_space,
                    is_share=is_share,
                )
                for name, figures in models.items()
            ],
            "models": models,
            "metric_units": {
                part.name: float(np.max(part.of(self.input_scale)))
                for part in self.subject.input_parts
            },
            "solver_noise": self.solver_noise,
            "oracle_check": [dataclasses.asdict(check) for check in checks],
            "dataset_check": None if self.dataset_check is None else str(self.dataset_check),
            "skipped": list(self.skipped),
            "num_solves": self.num_solves,
            "seconds": self.seconds,
            **self.record,
        }

    def _write_cases(self, folder: Path) -> None:
        cases = self._worst_cases()
        predictions = cases.pop("predictions")
        write_arrays(folder / "worst.npz", **cases)
        if all(part.size == 1 for part in self.subject.input_parts):
            write_table(folder / "worst.csv", worst_case_columns(cases, predictions, self.subject))

    def _page(self, *, standalone: bool) -> str:
        pictures = make_pictures(self.models, self.subject)
        return render_page(self.figures, pictures, standalone=standalone)

    def _worst_cases(self) -> dict[str, Any]:
        """Each model's worst case near every attacked input, and wherever it overflowed."""
        parts = []
        for name, found in self.models.items():
            cases, overflows = found.worst, found.worst.scores.overflows
            relative_l2 = found.relative(cases.norms.norm, found.clean.target_norm)
            part = {
                "inputs": cases.inputs,
                "outputs": cases.labels,
                "predictions": cases.predictions,
                "sample": cases.sample,
                "model": np.full(len(cases.sample), name),
                "error": cases.scores.error,
                "relative_error": np.where(overflows, np.inf, relative_l2),
            }
            if trees.shapes(cases.model_inputs) != trees.shapes(cases.inputs):
                part["model_inputs"] = cases.model_inputs
            is_kept = overflows | (cases.ok & np.isin(cases.sample, self.attacked))
            parts.append(trees.take(part, is_kept))
        cases = trees.concatenate(parts)
        return trees.take(cases, np.argsort(-cases["error"], stable=True))

    def __rich__(self) -> Group:
        return terminal_report(self.figures)
