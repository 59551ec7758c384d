"""One model's part of an audit: its results, and the figures that sum them up."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jaxtyping import ArrayLike, Float, Int, PyTree

from ..attacks.result import AttackResult
from ..attacks.verify import Verification
from ..core.batches import as_rows, sample_size
from ..core.measures import floor_for, relative_error
from ..core.status import Status, valid_mean
from ..metrics.generalisation import GeneralisationError
from ..metrics.local import JacobianError
from ..metrics.operator_norm import OperatorNorm
from ..metrics.suites import SuiteError
from ..metrics.sweep import BudgetSweep
from ..training.history import Epoch

Figures = dict[str, Any]  # `audit.json`, or a part of it.


@dataclasses.dataclass(frozen=True)
class ModelAudit:
    """What an audit measured for one model. A stage that did not run leaves `None`.

    Attributes:
        clean: The error at the clean inputs.
        sweep: The attacks, one for each radius.
        verification: The worst cases, solved again more accurately.
        jacobian_error: The Jacobian-error norm, at the inputs that were attacked.
        spectral_norm: The spectral norm of the error's Jacobian, at the same inputs.
        suites: The error on each shifted suite.
        training: The model's training history, if it came with one.
    """

    clean: GeneralisationError
    sweep: BudgetSweep
    verification: Verification | None = None
    jacobian_error: JacobianError | None = None
    spectral_norm: OperatorNorm | None = None
    suites: Mapping[str, SuiteError] = dataclasses.field(default_factory=dict)
    training: tuple[Epoch, ...] | None = None

    @property
    def attack(self) -> AttackResult:
        """The attack at the constraint's whole radius."""
        return self.sweep.results[-1]

    @property
    def floor(self) -> float:
        """The smallest divisor of a relative error: a tenth of the clean targets' median norm."""
        return floor_for(self.clean.target_norm)

    def relative(
        self, error: Float[ArrayLike, " *batch"], target_norm: Float[ArrayLike, " *batch"]
    ) -> Float[np.ndarray, " *batch"]:
        """Makes errors relative, as all the audit's figures are.

        Args:
            error: Norms of F - G.
            target_norm: The norms to divide by. For an attack, the audit takes its
                `clean_target_norm`, so that the relative error rises exactly as the absolute one.
        """
        return relative_errors(error, target_norm, self.floor)


def relative_errors(
    error: Float[ArrayLike, " *batch"], target_norm: Float[ArrayLike, " *batch"], floor: float
) -> Float[np.ndarray, " *batch"]:
    """`relative_error` on the host and in float64, as reports give it."""
    return relative_error(np.asarray(error, float), np.asarray(target_norm, float), floor)


def worst_first(result: AttackResult, floor: float) -> Int[np.ndarray, " batch"]:
    """The samples of an attack, from the largest relative error down. Failed ones come last."""
    errors = relative_errors(result.error, result.clean_target_norm, floor)
    return np.argsort(-np.where(result.ok, errors, -1), stable=True)


def summarise(
    found: ModelAudit, xs: PyTree, indices: Int[np.ndarray, " attacked"], *, discrete: bool
) -> Figures:
    """The figures of one model, as `audit.json` holds them.

    Args:
        found: The model's results.
        xs: The clean inputs that were attacked.
        indices: Their positions among all the audit's inputs.
        discrete: Whether the constraint flips entries, and does not move them by degrees.
    """
    sweep = found.sweep
    figures: Figures = {
        "clean": _fixed_input_figures(found, found.clean),
        "attacked": _attack_figures(found, xs, indices, discrete),
        "budgets": [
            {"radius": radius, **_attacked_error_figures(found, result)}
            for radius, result in zip(sweep.radii, sweep.results, strict=True)
        ],
        "suites": {name: _suite_figures(found, suite) for name, suite in found.suites.items()},
    }
    if sweep.can_fit:
        figures["power_law"] = dataclasses.asdict(sweep.fit)
    if found.verification is not None:
        figures["solver_error"] = _solver_figures(found, found.verification)
    if found.jacobian_error is not None:
        figures["jacobian_error"] = _metric_figures(found.jacobian_error)
    if found.spectral_norm is not None:
        figures["spectral_norm"] = _metric_figures(found.spectral_norm)
    return figures


def count_failed(figures: Figures) -> int:
    """The clean, attacked and shifted samples that failed, from one model's figures."""
    parts = [figures["clean"], figures["attacked"], *figures["suites"].values()]
    return sum(part["failed"] for part in parts)


def _error_figures(
    errors: Float[np.ndarray, " batch"], status: Int[ArrayLike, " batch"]
) -> Figures:
    """The mean and the largest of the valid errors, and a count of the others."""
    valid = errors[np.asarray(status) == Status.OK]
    return {
        "mean": valid_mean(errors, status),
        "worst": float(valid.max()) if valid.size else math.nan,
        "count": len(errors),
        "failed": len(errors) - len(valid),
        "failures": Status.summarise(status),
    }


def _fixed_input_figures(found: ModelAudit, errors: GeneralisationError) -> Figures:
    return _error_figures(found.relative(errors.norm, errors.target_norm), errors.status)


def _attacked_error_figures(found: ModelAudit, result: AttackResult) -> Figures:
    return _error_figures(found.relative(result.error, result.clean_target_norm), result.status)


def _attack_figures(
    found: ModelAudit, xs: PyTree, indices: Int[np.ndarray, " attacked"], discrete: bool
) -> Figures:
    result = found.attack
    before = found.relative(result.clean_error, result.clean_target_norm)
    mse = np.asarray(result.error, float) ** 2 / sample_size(result.labels)
    return {
        **_attacked_error_figures(found, result),
        "mean_before": valid_mean(before, result.status),
        "worst_sample": int(indices[worst_first(result, found.floor)[0]]),
        "mse": valid_mean(mse, result.status),
        "input_change": valid_mean(_input_change(xs, result.inputs, discrete), result.status),
        "gradient": str(result.gradient),
    }


def _input_change(clean: PyTree, attacked: PyTree, discrete: bool) -> Float[np.ndarray, " batch"]:
    """The share of each input's entries that flipped, or the norm of its change over its own."""
    change = jax.tree.map(np.subtract, attacked, clean)
    if discrete:
        return np.mean(as_rows(change) != 0, axis=1)
    # Leaves may have different units, so take the one that moved most. One that is zero has no
    # size to compare with, and counts as unmoved.
    sizes = _leaf_norms(clean)
    return np.max(_leaf_norms(change) / np.where(sizes == 0, np.inf, sizes), axis=0)


def _leaf_norms(batch: PyTree) -> Float[np.ndarray, "leaves batch"]:
    return np.array([np.linalg.norm(as_rows(leaf), axis=1) for leaf in jax.tree.leaves(batch)])


def _suite_figures(found: ModelAudit, suite: SuiteError) -> Figures:
    sets = {name: _fixed_input_figures(found, errors) for name, errors in suite.sets.items()}
    return {
        "mean": float(np.mean([figures["mean"] for figures in sets.values()])),
        "failed": suite.num_failed,
        "sets": sets,
    }


def _solver_figures(found: ModelAudit, verification: Verification) -> Figures:
    target_norm = found.attack.clean_target_norm[np.asarray(verification.indices)]
    errors = found.relative(verification.solver_error, target_norm)
    return {
        **_error_figures(errors, verification.status),
        "trusted": bool(verification.trusted.all()),
    }


def _metric_figures(metric: JacobianError | OperatorNorm) -> Figures:
    # An iteration that did not converge has a failing status, but its value is a lower bound.
    failed = np.isnan(metric.value)
    return {"mean": valid_mean(metric.value, failed), "exact": bool(metric.exact.all())}
