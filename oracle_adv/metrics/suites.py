"""Judging models on suites of shifted inputs, and under each other's attacks."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from jaxtyping import ArrayLike, PRNGKeyArray, PyTree

from ..attacks.driver import attack
from ..attacks.objectives import AbstractObjective, Discrepancy, FixedTarget, ModelChange
from ..attacks.result import AttackResult
from ..constraints.protocol import AbstractConstraint
from ..core.status import Status, valid_mean
from ..oracles.labels import Labelled
from ..oracles.protocol import AbstractOracle
from .generalisation import GeneralisationError, generalisation_error


def _mean(values: ArrayLike, status: ArrayLike) -> float:
    return math.inf if Status.MODEL_NONFINITE in np.asarray(status) else valid_mean(values, status)


@dataclasses.dataclass(frozen=True)
class SuiteError:
    """A model's error on each set of a suite.

    Attributes:
        sets: The per-sample errors of each set.
    """

    sets: Mapping[str, GeneralisationError]

    def per_set(self, measure: str = "relative") -> dict[str, float]:
        """Each set's mean `relative`, `norm`, `mse` or `rmse`.

        Samples on which the solver failed are left out. If the model failed, it is infinite.
        """
        return {name: _mean(getattr(e, measure), e.status) for name, e in self.sets.items()}

    def mean(self, measure: str = "relative") -> float:
        """The mean of those. It is NaN if a whole set failed."""
        return float(np.mean(list(self.per_set(measure).values())))

    @property
    def num_failed(self) -> int:
        """Samples on which the solver or the model failed."""
        return sum(int(np.count_nonzero(error.status)) for error in self.sets.values())


def suite_error(
    model: Callable, oracle: AbstractOracle, sets: Mapping[str, PyTree | Labelled], **options: Any
) -> SuiteError:
    """Compares the model with the oracle on each named set.

    Args:
        model: Any callable on one sample.
        oracle: The solver.
        sets: Batches of inputs, as from `Problem.suite`. To judge several models on one set of
            solves, pass each batch through [`label`][oracle_adv.label] first.
        **options: The keywords of [`generalisation_error`][oracle_adv.generalisation_error].
    """
    if not isinstance(sets, Mapping) or not sets:
        raise ValueError("`sets` must be a mapping from names to batches, with at least one.")
    return SuiteError(
        {name: generalisation_error(model, oracle, xs, **options) for name, xs in sets.items()}
    )


@dataclasses.dataclass(frozen=True)
class CrossAttack:
    """Every model under every attack.

    Attributes:
        results: By the model's name, and then the objective's.
    """

    results: Mapping[str, Mapping[str, AttackResult]]

    def matrix(self) -> dict[str, dict[str, float]]:
        """The mean squared 2-norm of F - G, over the samples on which each attack succeeded.

        Each row ends with `"worst"`, which takes the strongest attack on each sample.
        """
        table = {}
        for model, row in self.results.items():
            squares = {name: np.asarray(result.error, float) ** 2 for name, result in row.items()}
            table[model] = {
                name: _mean(squares[name], result.status) for name, result in row.items()
            }
            worst = np.max([np.where(r.ok, squares[name], -1) for name, r in row.items()], axis=0)
            failed = math.inf in table[model].values()
            table[model]["worst"] = math.inf if failed else valid_mean(worst, worst < 0)
        return table


def cross_attack(
    models: Mapping[str, Callable],
    oracle: AbstractOracle,
    xs: PyTree,
    constraint: AbstractConstraint,
    *,
    key: PRNGKeyArray,
    objectives: Mapping[str, AbstractObjective] | None = None,
    **options: Any,
) -> CrossAttack:
    """Attacks each model with each objective, and scores all by the true error.

    Args:
        models: Callables on one sample, by name.
        oracle: The solver.
        xs: Clean inputs, with the batch on the leading axis.
        constraint: How far each input may move.
        key: One key, or one per sample.
        objectives: By name. The default is the paper's L1, L2, L3 Stop and L3 Full.
        **options: The keywords of [`attack`][oracle_adv.attack].
    """
    objectives = objectives or {
        "L1": ModelChange(),
        "L2": FixedTarget(),
        "L3 Stop": Discrepancy(stop_gradient=True),
        "L3 Full": Discrepancy(),
    }
    run = lambda model, objective: attack(
        model, oracle, xs, constraint, key=key, objective=objective, **options
    )
    return CrossAttack(
        {
            name: {title: run(model, objective) for title, objective in objectives.items()}
            for name, model in models.items()
        }
    )
