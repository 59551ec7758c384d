"""Judging models on suites of shifted inputs, and under each other's attacks."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from jaxtyping import ArrayLike, Float, Int, PRNGKeyArray, PyTree

from ..attacks.driver import attack
from ..attacks.objectives import AbstractObjective, Discrepancy, FixedTarget, ModelChange
from ..attacks.result import AttackResult
from ..constraints.product import Constraints
from ..core.status import Status, valid_mean
from ..execution.tracing import trace_scope
from ..oracles.labels import Labelled
from ..oracles.protocol import AbstractOracle
from .generalisation import GeneralisationError, generalisation_error


@dataclasses.dataclass(frozen=True)
class SuiteError:
    """The result of [`suite_error`][oracle_adv.suite_error]: a model's errors on each named set.

    Attributes:
        sets: The [`GeneralisationError`][oracle_adv.GeneralisationError] of each set, by its name.
    """

    sets: Mapping[str, GeneralisationError]

    def per_set(self, measure: str = "relative") -> dict[str, float]:
        """The mean error of each set, by the set's name.

        Samples on which the solver failed are left out. If the model failed, it is infinite.

        Args:
            measure: A field of [`GeneralisationError`][oracle_adv.GeneralisationError]:
                `"relative"`, which is the default, `"norm"`, `"mse"` or `"rmse"`.
        """
        return {
            name: _mean_error(getattr(errors, measure), errors.status)
            for name, errors in self.sets.items()
        }

    def mean(self, measure: str = "relative") -> float:
        """The mean of the sets' mean errors. It is NaN if the solver failed on a whole set.

        Args:
            measure: `"relative"`, which is the default, `"norm"`, `"mse"` or `"rmse"`.
        """
        return float(np.mean(list(self.per_set(measure).values())))

    @property
    def num_failed(self) -> int:
        """The number of samples on which the solver or the model failed."""
        return sum(int(np.count_nonzero(error.status)) for error in self.sets.values())


@trace_scope()
def suite_error(
    model: Callable, oracle: AbstractOracle, sets: Mapping[str, PyTree | Labelled], **options: Any
) -> SuiteError:
    """Measures the error of a model on each of several named sets of inputs.

    Use it to see how a model fares on inputs unlike those that it was trained on, such as rougher
    or larger ones. It takes one solve for each input that is not already solved.

    Example:
        ```python
        sets = {"small": np.array([[1.0]]), "large": np.array([[4.0]])}
        errors = oa.suite_error(lambda x: x, oa.FunctionOracle(jnp.square), sets)
        print(errors.per_set())  # -> {'small': 0.0, 'large': 0.75}
        ```

    Args:
        model: The surrogate: any callable that maps one input, with no batch axis, to one output.
        oracle: The solver that you trust, such as a [`FunctionOracle`][oracle_adv.FunctionOracle]
            or an [`ExternalOracle`][oracle_adv.ExternalOracle].
        sets: A batch of inputs under each name, as from `Problem.suite`. To judge several models on
            one set of solves, pass each batch through [`label`][oracle_adv.label] first.
        **options: The keywords of [`generalisation_error`][oracle_adv.generalisation_error].

    Returns:
        The errors of every sample, with methods for the mean of each set and of all sets.
    """
    if not isinstance(sets, Mapping) or not sets:
        raise ValueError("`sets` must be a mapping from names to batches, with at least one.")
    return SuiteError(
        {name: generalisation_error(model, oracle, xs, **options) for name, xs in sets.items()}
    )


@dataclasses.dataclass(frozen=True)
class CrossAttack:
    """Every model under every attack, as [`cross_attack`][oracle_adv.cross_attack] returns it.

    Attributes:
        results: The [`AttackResult`][oracle_adv.AttackResult] of each attack, by the model's name
            and then the objective's.
    """

    results: Mapping[str, Mapping[str, AttackResult]]

    def matrix(self) -> dict[str, dict[str, float]]:
        """The mean squared 2-norm of F - G, over the samples on which each attack succeeded.

        Each row ends with `"worst"`, which takes the strongest attack on each sample.
        """
        return {model: _matrix_row(attacks) for model, attacks in self.results.items()}


@trace_scope()
def cross_attack(
    models: Mapping[str, Callable],
    oracle: AbstractOracle,
    xs: PyTree,
    constraint: Constraints,
    *,
    key: PRNGKeyArray,
    objectives: Mapping[str, AbstractObjective] | None = None,
    **options: Any,
) -> CrossAttack:
    """Attacks each model with each objective, and scores all by the true error.

    A model that was trained against one kind of attack may resist only that kind. This function
    shows whether it resists the others too. It costs one [`attack`][oracle_adv.attack] for each
    model and each objective.

    Args:
        models: Callables on one sample, by name.
        oracle: The solver that you trust, such as a [`FunctionOracle`][oracle_adv.FunctionOracle]
            or an [`ExternalOracle`][oracle_adv.ExternalOracle].
        xs: Clean inputs, with the batch on the leading axis.
        constraint: The set of allowed inputs around each clean one.
        key: One random key, or one for each sample.
        objectives: What the attacks maximise, by name. The default is the paper's four: `"L1"` for
            `ModelChange()`, `"L2"` for `FixedTarget()`, `"L3 Stop"` for
            `Discrepancy(stop_gradient=True)` and `"L3 Full"` for `Discrepancy()`.
        **options: The keywords of [`attack`][oracle_adv.attack].

    Returns:
        Every attack's result. Its method `matrix` gives a table of the mean squared errors.
    """
    objectives = objectives or {
        "L1": ModelChange(),
        "L2": FixedTarget(),
        "L3 Stop": Discrepancy(stop_gradient=True),
        "L3 Full": Discrepancy(),
    }
    results = {}
    for name, model in models.items():
        results[name] = {
            title: attack(model, oracle, xs, constraint, key=key, objective=objective, **options)
            for title, objective in objectives.items()
        }
    return CrossAttack(results)


def _mean_error(errors: Float[ArrayLike, " batch"], status: Int[ArrayLike, " batch"]) -> float:
    """Leaving out a sample on which the model failed would reward it, so that is infinite."""
    if Status.MODEL_NONFINITE in np.asarray(status):
        return math.inf
    return valid_mean(errors, status)


def _matrix_row(attacks: Mapping[str, AttackResult]) -> dict[str, float]:
    squares = np.array([result.error for result in attacks.values()], float) ** 2
    statuses = np.array([result.status for result in attacks.values()])
    row = {
        name: _mean_error(square, status)
        for name, square, status in zip(attacks, squares, statuses, strict=True)
    }
    if math.inf in row.values():
        return row | {"worst": math.inf}
    succeeded = statuses == Status.OK
    strongest = squares.max(axis=0, where=succeeded, initial=0)
    all_failed = ~succeeded.any(axis=0)
    return row | {"worst": valid_mean(strongest, all_failed)}
