"""One model's part of an audit: its results, the figures that sum them up, and those in words."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from ..attacks.result import AttackResult
from ..attacks.verify import Verification
from ..core.status import Status, valid_mean
from ..metrics.generalisation import GeneralisationError
from ..metrics.local import JacobianError
from ..metrics.operator_norm import OperatorNorm
from ..metrics.suites import SuiteError
from ..metrics.sweep import BudgetSweep
from ..training.history import Epoch


@dataclasses.dataclass(frozen=True)
class ModelAudit:
    """What an audit measured for one model. A stage that did not run leaves `None`.

    Attributes:
        clean: The error at the clean inputs.
        sweep: The attacks, by budget.
        verification: The worst cases, solved again more accurately.
        jacobian_error: At the inputs that were attacked.
        spectral_norm: Likewise.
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
        """The attack at the whole budget."""
        return self.sweep.results[-1]

    @property
    def relative(self) -> "Relative":
        """How its errors are made relative."""
        return Relative(self.clean.target_norm)


def _sizes(batch: PyTree) -> np.ndarray:
    """The norm of each leaf of each sample."""
    rows = [np.asarray(a, float).reshape(len(a), -1) for a in jax.tree.leaves(batch)]
    return np.array([np.linalg.norm(row, axis=1) for row in rows])


class Relative:
    """Errors over the norm of the clean input's target, or a tenth of the typical one if more.

    An attack then raises the relative error exactly as it raises the absolute one.
    """

    def __init__(self, target_norms: Any):
        sizes = np.asarray(target_norms)
        self.floor = (
            0.1 * float(np.median(sizes[np.isfinite(sizes)])) if np.isfinite(sizes).any() else 0.0
        )

    def worst_first(self, result: AttackResult) -> np.ndarray:
        """The samples of an attack by their relative error. Failed ones come last."""
        errors = np.where(result.ok, self(result.error, result.clean_target_norm), -1)
        return np.argsort(-errors, stable=True)

    def __call__(self, error: Any, target_norm: Any) -> np.ndarray:
        divisor = np.maximum(np.asarray(target_norm, float), self.floor)
        return np.asarray(error, float) / np.where(divisor == 0, 1, divisor)


def summarise(found: ModelAudit, xs: PyTree, rows: np.ndarray, discrete: bool) -> dict[str, Any]:
    """The figures of one model, as `audit.json` holds them. `xs` are the attacked `rows`."""
    relative, result = found.relative, found.attack

    def spread(values: np.ndarray, status: Any) -> dict[str, Any]:
        valid = values[np.asarray(status) == 0]
        return {
            "mean": valid_mean(values, status),
            "worst": float(valid.max()) if valid.size else math.nan,
            "count": len(values),
            "failed": int(np.count_nonzero(status)),
            "failures": Status.summarise(status),
        }

    at = lambda errors: spread(relative(errors.norm, errors.target_norm), errors.status)
    attacked = relative(result.error, result.clean_target_norm)
    change = jax.tree.map(np.subtract, result.inputs, xs)
    if discrete:
        shares = np.hstack([a.reshape(len(a), -1) != 0 for a in jax.tree.leaves(change)]).mean(
            axis=1
        )
    else:  # Leaves may have different units, so take the one that moved most.
        sizes = _sizes(xs)
        shares = np.max(_sizes(change) / np.where(sizes == 0, np.inf, sizes), axis=0)
    entries = sum(a[0].size for a in jax.tree.leaves(result.labels))
    figures: dict[str, Any] = {
        "clean": at(found.clean),
        "attacked": spread(attacked, result.status)
        | {
            "mean_before": valid_mean(
                relative(result.clean_error, result.clean_target_norm), result.status
            ),
            "worst_sample": int(rows[relative.worst_first(result)[0]]),
            "mse": valid_mean(np.float64(result.error) ** 2 / entries, result.status),
            "input_change": valid_mean(shares, result.status),
            "gradient": str(result.gradient),
        },
        "budgets": [
            {"radius": radius, **spread(relative(r.error, r.clean_target_norm), r.status)}
            for radius, r in zip(found.sweep.radii, found.sweep.results, strict=True)
        ],
        "suites": {},
    }
    for suite, errors in found.suites.items():
        sets = {name: at(error) for name, error in errors.sets.items()}
        mean = float(np.mean([row["mean"] for row in sets.values()]))
        figures["suites"][suite] = {"mean": mean, "failed": errors.num_failed, "sets": sets}
    if np.count_nonzero(found.sweep.loss_increase > 0) > 1:
        figures["power_law"] = dataclasses.asdict(found.sweep.fit)
    if (check := found.verification) is not None:
        own = relative(check.solver_error, result.clean_target_norm[np.asarray(check.indices)])
        figures["solver_error"] = spread(own, check.status) | {"trusted": bool(check.trusted.all())}
    for name in ("jacobian_error", "spectral_norm"):
        if (metric := getattr(found, name)) is not None:
            failed = np.isnan(metric.value)
            figures[name] = {
                "mean": valid_mean(metric.value, failed),
                "exact": bool(metric.exact.all()),
            }
    return figures


def percent(share: float | None) -> str:
    """A share, to two digits."""
    if share is None or not math.isfinite(share):
        return "unknown"
    if 0 < share < 1e-6:
        return "under 0.0001%"
    return (
        f"{np.format_float_positional(100 * share, 2 + (share >= 1), fractional=False, trim='-')}%"
    )


def finding(name: str, figures: dict[str, Any], discrete: bool) -> str:
    """The result in plain sentences."""
    attacked, solver = figures["attacked"], figures.get("solver_error")
    subject = "the error" if name == "model" else f"the error of {name}"
    if attacked["failed"] == attacked["count"]:
        return (
            f"Every attack failed ({attacked['failures']}), so {subject} under attack is unknown. "
            f"On the clean inputs it is {percent(figures['clean']['mean'])}."
        )
    change = percent(attacked["input_change"])
    cause = f"Flipping {change} of the input" if discrete else f"A change of {change} in the input"
    cause = cause if attacked["input_change"] else "A change within the budget"
    before, after = percent(attacked["mean_before"]), percent(attacked["mean"])
    effect = (
        f"leaves {subject} at {after}"
        if before == after
        else f"raises {subject} from {before} to {after}"
    )
    text = f"{cause} {effect} on average, and to {percent(attacked['worst'])} at worst."
    text = text.replace(", and to ", ", and at ") if before == after else text
    if solver is not None and solver["failed"] < solver["count"]:
        text += f" The solver's own error there is {percent(solver['worst'])}"
        text += "." if solver["trusted"] else ", so part of that gap may be the solver's."
    if (clean := figures["clean"])["failed"]:
        text += f" {clean['failed']} of {clean['count']} clean inputs failed ({clean['failures']})."
    if attacked["failed"]:
        text += (
            f" {attacked['failed']} of {attacked['count']} attacks failed ({attacked['failures']})."
        )
    return text
