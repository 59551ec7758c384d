"""What `audit` returns for a `horizon`."""

import dataclasses
from pathlib import Path
from typing import Any, Literal

import numpy as np
from rich.console import Group

from ..constraints.protocol import AbstractConstraint
from ..core import trees
from ..core.output_errors import Measure
from ..data.dataset import Dataset
from ..metrics.rollouts import soonest_first
from ..oracles.protocol import AbstractOracle
from ..report.page import render_template
from ..report.rollout_findings import RolloutFindings, summarise_rollouts
from ..report.rollout_pictures import rollout_pictures
from ..report.rollout_text import rollout_finding, rollout_notes, rollout_table
from ..report.tables import for_terminal
from ..storage.pairs import write_arrays
from .abstract import AbstractAudit
from .rollout_verdict import judge_rollouts
from .verdict import Verdict

FORMAT_VERSION = 1


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class RolloutAudit(AbstractAudit):
    """The outcome of an audit with a `horizon`. Print it, show it in a notebook, or `save` it.

    It has the `verdict`, `reasons`, `worst_error` and `figures` of an [`Audit`][oracle_adv.Audit].
    A model passes if no rollout blows up within ten horizons, and no error up to the horizon passes
    `max_error`.

    Example:
        ```python
        oracle, xs = oa.FunctionOracle(lambda u: u), np.array([[1.0, 2.0], [2.0, 1.0]])
        report = oa.audit(lambda u: 2 * u, oracle, xs, oa.LpBall(0.01), horizon=4)
        print(report.models["model"].starts["clean"].blow_up_step)  # -> [6 6]
        ```

    Attributes:
        models: Each model's findings, by name. A lone model is called `"model"`. Their `starts`
            hold the rollouts from `"clean"`, `"random"` and `"attacked"` starts. Of each rollout
            these have the `sample`, the `starts`, the `error` and the `correlation` at each step,
            the `valid_steps`, and the `blow_up_step`, which is 0 if there is none.
        oracle: The solver of one step.
        constraint: How far each start may move.
        horizon: The steps that were compared with the solver's.
        measure: The outputs, and what each was judged against.
        max_error: The largest error that passes, or `None`.
        search: Whether the attack was `"gradient"` or `"guided"`, or `None` if there was none.
        attacked_steps: The steps over which the attack followed the error.
        gaps: What stands in the way of a pass for all models, in sentences.
        record: The constraint's settings, the key, the versions, and digests of the inputs.
        skipped: What a limit left out, in words.
        solved: Every single step that a solver outside JAX was paid for, or `None` for one in JAX.
        num_solves: The solver's single steps.
        seconds: The time of all stages.
    """

    models: dict[str, RolloutFindings]
    oracle: AbstractOracle
    constraint: AbstractConstraint
    horizon: int
    measure: Measure
    max_error: float | None
    search: Literal["gradient", "guided"] | None
    attacked_steps: int
    gaps: tuple[str, ...]
    record: dict[str, Any]
    skipped: tuple[str, ...]
    solved: Dataset | None
    num_solves: int
    seconds: float

    def _verdicts(self) -> dict[str, Verdict]:
        return {
            name: judge_rollouts(
                name,
                found,
                max_error=self.max_error,
                is_share=self.measure.is_share,
                gaps=self.gaps,
            )
            for name, found in self.models.items()
        }

    def _figures(self) -> dict[str, Any]:
        models = {
            name: {"verdict": verdict.outcome, "reasons": list(verdict.reasons)}
            | summarise_rollouts(self.models[name])
            for name, verdict in self._verdicts().items()
        }
        return {
            "format": "rollouts",
            "format_version": FORMAT_VERSION,
            "oracle_adv": self.record["versions"]["oracle-adv"],
            "verdict": self.verdict,
            "reasons": list(self.reasons),
            "horizon": self.horizon,
            "max_error": self.max_error,
            "worst_error": self.worst_error,
            "errors_are_shares": self.measure.is_share,
            "oracle": type(self.oracle).__name__,
            "constraint": type(self.constraint).__name__,
            "allowed": self.constraint.describe(),
            "search": self.search,
            "attacked_steps": self.attacked_steps,
            "findings": [
                rollout_finding(name, figures, self.horizon) for name, figures in models.items()
            ],
            "models": models,
            "skipped": list(self.skipped),
            "num_solves": self.num_solves,
            "seconds": self.seconds,
            **self.record,
        }

    def _write_cases(self, folder: Path) -> None:
        """Writes every start, with each model's in the order in which they fail."""
        cases = []
        for name, found in self.models.items():
            of_kinds = [
                {
                    "inputs": rollouts.starts,
                    "sample": rollouts.sample,
                    "model": np.full(len(rollouts.sample), name),
                    "kind": np.full(len(rollouts.sample), kind),
                    "error": rollouts.worst_errors,
                    "valid_steps": rollouts.valid_steps,
                    "blow_up_step": rollouts.blow_up_step,
                }
                for kind, rollouts in found.starts.items()
            ]
            order = soonest_first(*found.starts.values())
            cases.append(trees.take(trees.concatenate(of_kinds), order))
        write_arrays(folder / "worst.npz", **trees.concatenate(cases))

    def _page(self, *, standalone: bool) -> str:
        return render_template(
            "rollouts.html",
            self.figures,
            standalone=standalone,
            summary=rollout_table(self.figures),
            tables=[],
            notes=[],
            definitions=rollout_notes(self.figures),
            pictures=rollout_pictures(self.models),
        )

    def __rich__(self) -> Group:
        return for_terminal(
            self.figures, [rollout_table(self.figures)], rollout_notes(self.figures)
        )
