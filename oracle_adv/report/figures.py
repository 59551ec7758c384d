"""The numbers that sum up one model's audit, as `audit.json` holds them."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np
from jaxtyping import ArrayLike, Float, Int, PyTree

from ..core import trees
from ..core.batches import as_rows, sample_size
from ..core.output_errors import Against, Measure
from ..core.outputs import Part
from ..core.status import Status, valid_mean
from ..metrics.generalisation import GeneralisationError
from ..metrics.local import JacobianError
from ..metrics.operator_norm import OperatorNorm
from ..metrics.scores import Scores
from ..metrics.statistics import mean_interval
from ..storage.tables import category_text
from .findings import ModelAudit

Figures = dict[str, Any]  # `audit.json`, or a part of it.

LISTED_CASES = 5


@dataclasses.dataclass(frozen=True)
class Subject:
    """What all the models of one audit share.

    Attributes:
        inputs: All the clean inputs.
        input_parts: The quantities that an input holds.
        grid_axes: How many of an input's last axes form the oracle's grid, or 0 if it has none.
        attacked: The inputs that were attacked in full.
        measure: The outputs, and what each is judged against.
        discrete: Whether the constraint flips entries, and does not move them by degrees.
        categories: The texts that the codes of each column of text stand for.
    """

    inputs: PyTree[np.ndarray]
    input_parts: tuple[Part, ...]
    grid_axes: int
    attacked: Int[np.ndarray, " attacked"]
    measure: Measure
    discrete: bool
    categories: dict[str, tuple[str, ...]]


def summarise(found: ModelAudit, subject: Subject) -> Figures:
    """The figures of one model."""
    scores, sweep = found.scores, found.measured_sweep
    # Inputs that were chosen for their errors are no random sample, so their mean has no interval.
    is_chosen = len(subject.attacked) < int(np.sum(scores.clean.ok | scores.clean.overflows))
    attack = found.attack
    attacked_l2 = found.relative(attack.error, attack.clean_target_norm)
    figures: Figures = {
        "clean": _score_figures(scores.clean),
        "attacked": _attack_figures(found, subject, is_chosen),
        "budgets": [
            {"radius": radius, **_error_figures(errors.error, result.status, is_chosen=is_chosen)}
            for radius, errors, result in zip(
                sweep.radii, scores.budgets, sweep.results, strict=True
            )
        ],
        "relative_l2": {
            "clean": _l2_figures(found, found.clean),
            "attacked": _error_figures(attacked_l2, attack.status, is_chosen=is_chosen),
        },
        "suites": {name: _suite_figures(found, name) for name in found.suites},
        "outputs": _output_figures(found, subject.measure),
        "worst_cases": _worst_cases(found, subject),
        "search": dataclasses.asdict(found.search) | {"ending": str(found.search.ending)},
        "derivative_note": found.derivative_note,
    }
    if scores.random is not None and scores.screened is not None:
        figures["random"] = _score_figures(scores.random)
        figures["screened"] = _score_figures(scores.screened)
    if sweep.can_fit:
        figures["power_law"] = dataclasses.asdict(sweep.fit)
    if scores.solver is not None and scores.against_reference is not None:
        assert found.verification is not None
        trusted = bool(np.all(found.verification.trusted | ~scores.solver.ok))
        figures["solver_error"] = _score_figures(scores.solver, True) | {"trusted": trusted}
        figures["against_reference"] = _score_figures(scores.against_reference, True)
    if found.jacobian_error is not None:
        figures["jacobian_error"] = _metric_figures(found.jacobian_error)
    if found.spectral_norm is not None:
        figures["spectral_norm"] = _metric_figures(found.spectral_norm)
    return figures


def count_failed(figures: Figures) -> int:
    """The clean, attacked and shifted samples that failed, from one model's figures."""
    parts = [figures["clean"], figures["attacked"], *figures["suites"].values()]
    return sum(part["failed"] for part in parts)


def name_of_worst_output(errors: Float[np.ndarray, " errors"], measure: Measure) -> str | None:
    """The output with the largest of one sample's errors, or `None` if there is only one error."""
    if measure.count == 1 or np.isnan(errors).all():
        return None
    return measure.parts[int(np.nanargmax(errors))].name


def _error_figures(
    errors: Float[np.ndarray, " batch"], status: Int[ArrayLike, " batch"], *, is_chosen: bool
) -> Figures:
    """The mean and the largest of the valid errors, and a count of the others."""
    valid = errors[np.asarray(status) == Status.OK]
    interval = None if is_chosen else mean_interval(valid)
    return {
        "mean": valid_mean(errors, status),
        "interval": None if interval is None else [max(interval[0], 0.0), interval[1]],
        "worst": float(valid.max()) if valid.size else math.nan,
        "count": len(errors),
        "failed": len(errors) - len(valid),
        "overflows": int(np.count_nonzero(np.asarray(status) == Status.MODEL_NONFINITE)),
        "failures": Status.summarise(status),
    }


def _score_figures(scores: Scores, is_chosen: bool = False) -> Figures:
    return _error_figures(scores.error, scores.status, is_chosen=is_chosen)


def _l2_figures(found: ModelAudit, errors: GeneralisationError) -> Figures:
    relative = found.relative(errors.norm, errors.target_norm)
    return _error_figures(relative, errors.status, is_chosen=False)


def _attack_figures(found: ModelAudit, subject: Subject, is_chosen: bool) -> Figures:
    result, scores = found.attack, found.scores.budgets[-1]
    xs = trees.take(subject.inputs, subject.attacked)
    mse = np.asarray(result.error, float) ** 2 / sample_size(result.labels)
    change = _input_change(xs, result.inputs, subject.discrete)
    return {
        **_error_figures(scores.error, result.status, is_chosen=is_chosen),
        "mean_before": valid_mean(found.scores.before.error, result.status),
        "worst_sample": int(subject.attacked[scores.worst_first()[0]]),
        "mse": valid_mean(mse, result.status),
        "input_change": valid_mean(change, result.status),
        "gradient": str(result.gradient),
    }


def _input_change(clean: PyTree, attacked: PyTree, discrete: bool) -> Float[np.ndarray, " batch"]:
    """The share of each input's entries that flipped, or the norm of its change over its own."""
    before = [as_rows(leaf) for leaf in jax.tree.leaves(clean)]
    after = [as_rows(leaf) for leaf in jax.tree.leaves(attacked)]
    if discrete:
        return np.mean(np.hstack(before) != np.hstack(after), axis=1)
    # Leaves may have different units, so take the one that moved most. One that is zero has no
    # size to compare with, and counts as unmoved.
    sizes = np.array([np.linalg.norm(leaf, axis=1) for leaf in before])
    changes = [np.linalg.norm(new - old, axis=1) for old, new in zip(before, after, strict=True)]
    return np.max(changes / np.where(sizes == 0, np.inf, sizes), axis=0)


def _suite_figures(found: ModelAudit, suite: str) -> Figures:
    sets = {
        name: _score_figures(found.scores.suites[suite][name])
        | {"relative_l2": _l2_figures(found, errors)["mean"]}
        for name, errors in found.suites[suite].sets.items()
    }
    return {
        "mean": float(np.mean([figures["mean"] for figures in sets.values()])),
        "relative_l2": float(np.mean([figures["relative_l2"] for figures in sets.values()])),
        "failed": found.suites[suite].num_failed,
        "sets": sets,
    }


def _output_figures(found: ModelAudit, measure: Measure) -> list[Figures]:
    """Each output's mean error at the clean inputs, and its largest anywhere."""
    clean, worst = found.scores.clean, found.worst.scores
    outputs = []
    for number, (part, kind) in enumerate(zip(measure.parts, measure.kinds, strict=True)):
        has_divisor = kind in (Against.SPREAD, Against.SIZE, Against.SIBLING)
        column = number if measure.count > 1 else 0
        outputs.append(
            {
                "name": part.name,
                "measure": str(kind),
                "divisor": float(measure.divisors[number]) if has_divisor else None,
                "clean": valid_mean(clean.errors[:, column], clean.status),
                "worst": float(np.fmax.reduce(worst.errors[:, column])),
                "clean_in_units": valid_mean(clean.in_units[:, number], clean.status),
                "worst_in_units": float(np.fmax.reduce(worst.in_units[:, number])),
            }
        )
    return outputs


def _worst_cases(found: ModelAudit, subject: Subject) -> list[Figures]:
    """The worst few cases, with the values of their scalars and the changes of their fields."""
    listed = []
    for row in found.worst.scores.worst_first()[:LISTED_CASES]:
        error = float(found.worst.scores.error[row])
        if math.isnan(error):
            continue
        case = trees.take(found.worst, row)
        clean = trees.take(subject.inputs, case.sample)
        overflows = bool(found.worst.scores.overflows[row])
        output = None if overflows else name_of_worst_output(case.scores.errors, subject.measure)
        inputs = {
            part.name: _pair(part, clean, case.inputs, names=("clean", "attacked"))
            for part in subject.input_parts
        }
        for name, texts in subject.categories.items():
            if "clean" in inputs.get(name, ()):
                codes = inputs[name]["clean"], inputs[name]["attacked"]
                inputs[name]["texts"] = [category_text(code, texts) for code in codes]
        outputs = {
            part.name: _pair(part, case.labels, case.predictions, names=("solver", "model"))
            for part in subject.measure.parts
            if part.size == 1
        }
        plausibility = found.plausibility.get(int(case.sample))
        listed.append(
            {
                "sample": int(case.sample),
                "error": error,
                "overflows": overflows,
                "output": output,
                "plausibility": plausibility and dataclasses.asdict(plausibility),
                "inputs": inputs,
                "outputs": outputs,
            }
        )
    return listed


def _pair(part: Part, first: PyTree, second: PyTree, *, names: tuple[str, str]) -> Figures:
    """Both values of a scalar. Of a field, the size of the difference."""
    values = [np.asarray(part.of(sample), float) for sample in (first, second)]
    if part.size == 1:
        return {name: value.item() for name, value in zip(names, values, strict=True)}
    change = values[1] - values[0]
    return {
        "rms_change": float(np.sqrt(np.mean(change**2))),
        "largest_change": float(np.abs(change).max()),
    }


def _metric_figures(metric: JacobianError | OperatorNorm) -> Figures:
    # An iteration that did not converge has a failing status, but its value is a lower bound.
    failed = np.isnan(np.asarray(metric.value))
    return {"mean": valid_mean(metric.value, failed), "exact": bool(metric.exact.all())}
