"""The stages of an audit that follow the search, and put what it found in context."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, PyTree

from ..attacks.verify import Verification
from ..constraints import probing
from ..constraints.plausibility import Plausibility, assess_changes
from ..constraints.protocol import AbstractConstraint, Region
from ..core import trees
from ..core.batches import batch_size
from ..execution.tracing import call_compiled
from ..metrics.costs import most_solves_for_jacobian_error, most_solves_for_spectral_norm
from ..metrics.local import JacobianError, jacobian_error
from ..metrics.operator_norm import OperatorNorm, spectral_norm
from ..metrics.scores import Cases, Judge, Scores
from ..metrics.svd import Lanczos
from ..oracles import tasks
from ..oracles.labels import label
from ..oracles.protocol import AbstractOracle
from ..report.figures import LISTED_CASES
from .clean import solve
from .limits import Limits
from .setup import Indices, Setup, has_several_workers

Suites = Mapping[str, Mapping[str, PyTree]]

NUM_VERIFIED = 4  # Each model's worst cases that are solved again more accurately.
_LANCZOS = Lanczos(tolerance=0.02, max_steps=16)
_RANK_TOLERANCE = 1e-4  # Above the rounding of a projection in float32.
_METRIC_DIRECTIONS = 24  # The directions that the local metrics probe where there is no VJP.


@dataclasses.dataclass(frozen=True)
class Verified:
    """One model's worst cases, solved again by a more accurate reference.

    Attributes:
        model: The model's errors against the reference.
        solver: The oracle's errors against it.
        norms: Both as 2-norms.
    """

    model: Scores
    solver: Scores
    norms: Verification


def verify_worst_cases(
    limits: Limits, judge: Judge, reference: AbstractOracle, attacked: Mapping[str, Cases]
) -> dict[str, Verified]:
    """Solves each model's worst attacked inputs again. It is empty if that does not fit."""
    stage = "the check of the worst cases"
    worst = {name: cases.scores.worst_first()[:NUM_VERIFIED] for name, cases in attacked.items()}
    calls_per_case = tasks.calls_per_solve(reference)
    calls = calls_per_case * sum(map(len, worst.values()))
    if not limits.start_stage(stage, calls / limits.calls_for(1), compiles=False):
        return {}
    chunk_size = None if has_several_workers(reference) else 1
    verified = {}
    for name, rows in worst.items():
        cases = trees.take(attacked[name], rows)
        truth = jax.device_get(label(reference, cases.inputs, chunk_size=chunk_size))
        limits.record_reference(calls_per_case * len(rows))
        solver = judge.compare(cases.sample, cases.inputs, truth, cases.labels)
        both = trees.replace(truth, status=np.where(truth.ok, cases.status, truth.status))
        model = judge.compare(cases.sample, cases.inputs, both, cases.predictions)
        norms = Verification(
            indices=rows,  # pyright: ignore
            model_error=cases.norms.norm,
            solver_error=solver.norms.norm,
            verified_error=model.norms.norm,
            status=truth.status,
        )
        verified[name] = Verified(model=model.scores, solver=solver.scores, norms=norms)
    return verified


def input_scale_at(setup: Setup, index: int) -> PyTree[np.ndarray]:
    """How far the constraint lets each entry of one input move, with the largest as 1.

    With this `input_scale` the local metrics see what an attack can change, in its proportions.
    """
    constraint, x = setup.constraint_at(index), setup.inputs_at(index)
    return jax.device_get(call_compiled(_input_scale, constraint, x))


def _input_scale(constraint: AbstractConstraint, x: PyTree[Array]) -> PyTree[Array]:
    unit = abs(constraint.around(x).unit(x))
    return trees.unflatten(unit / unit.max(), x)


def count_free_directions(setup: Setup, index: int, *, up_to: int) -> int:
    """The independent directions in which one input may change, or more than `up_to` if it has.

    A constraint such as `DataBall` moves many entries along only a few directions. Their number
    is the rank of enough random changes, once each is cut down to its allowed part.
    """
    constraint, x = setup.constraint_at(index), setup.inputs_at(index)
    changes, has_steps = call_compiled(_allowed_changes, constraint, x, 2 * up_to + 2)
    if has_steps:  # Each entry that can flip or change its category is a direction of its own.
        return sum(map(np.count_nonzero, jax.tree.leaves(input_scale_at(setup, index))))
    return int(np.linalg.matrix_rank(np.asarray(changes), rtol=_RANK_TOLERANCE))


def _allowed_changes(
    constraint: AbstractConstraint, x: PyTree[Array], count: int
) -> tuple[Float[Array, "count size"], Bool[Array, ""]]:
    """Some random allowed changes, and whether any entry can only change in steps."""
    region = Region(constraint, x, constraint.radius)
    noise = jax.random.normal(jax.random.key(0), (count, region.unit.size), region.unit.dtype)
    changes = jax.vmap(lambda z: probing.movable_part(region, z))(noise)
    return changes, (probing.free_entries(region) != probing.movable_entries(region)).any()


@dataclasses.dataclass(frozen=True)
class LocalMetrics:
    """Each model's local metrics at the attacked inputs. One that did not fit is left empty."""

    jacobian_errors: Mapping[str, JacobianError]
    spectral_norms: Mapping[str, OperatorNorm]


def metric_solves(setup: Setup) -> tuple[int, int]:
    """The most solves of the Jacobian-error norm and of the spectral norm, at one input."""
    jacobian_solves = spectral_solves = 0
    for model in setup.models.values():
        jacobian_solves += most_solves_for_jacobian_error(
            model, setup.oracle, setup.xs, directions=_METRIC_DIRECTIONS
        )
        spectral_solves += most_solves_for_spectral_norm(
            model, setup.oracle, setup.xs, method=_LANCZOS, directions=_METRIC_DIRECTIONS
        )
    return jacobian_solves, spectral_solves


def measure_locally(
    setup: Setup, limits: Limits, judge: Judge, samples: Indices, input_scale: PyTree
) -> LocalMetrics:
    """The Jacobian-error norm and the spectral norm at some clean inputs, as far as they fit."""

    def measure[T: (JacobianError, OperatorNorm)](
        stage: str, metric: Callable[..., T], solves: int, **options: Any
    ) -> dict[str, T]:
        if not limits.start_stage(stage, solves * len(samples)):
            return {}
        results = {}
        for name, model in setup.models.items():
            result = metric(
                model,
                setup.oracle,
                setup.inputs_at(samples),
                constraint=setup.constraint_at(samples),
                input_scale=input_scale,
                output_scale=judge.output_scale,
                directions=_METRIC_DIRECTIONS,
                chunk_size=setup.chunk_size,
                devices=setup.devices,
                **options,
            )
            results[name] = jax.device_get(result)
            limits.record(stage, results[name].num_solves.sum())
        return results

    jacobian_solves, spectral_solves = metric_solves(setup)
    return LocalMetrics(
        jacobian_errors=measure("the Jacobian-error norm", jacobian_error, jacobian_solves),
        spectral_norms=measure(
            "the spectral norm",
            spectral_norm,
            spectral_solves,
            key=setup.keys_at(samples),
            method=_LANCZOS,
        ),
    )


def measure_shifted(
    setup: Setup, limits: Limits, judge: Judge, suites: Suites
) -> dict[str, dict[str, dict[str, Cases]]]:
    """The errors on each suite that fits, by the names of the model, the suite and the set."""
    found: dict[str, dict[str, dict[str, Cases]]] = {name: {} for name in setup.models}
    for suite, sets in suites.items():
        stage = f"the suite {suite}"
        if not limits.start_stage(stage, count_inputs(sets)):
            continue
        for title, xs in sets.items():
            pairs = solve(setup, limits, xs, stage)
            for name, model in setup.models.items():
                cases = judge.evaluate(model, np.arange(len(pairs.status)), None, pairs)
                # Only the errors are kept, since a suite may hold many large fields.
                errors = trees.replace(cases, model_inputs=None, labels=None, predictions=None)
                found[name].setdefault(suite, {})[title] = errors
    return found


def assess_worst_cases(
    setup: Setup, worst: Mapping[str, Cases]
) -> dict[str, dict[int, Plausibility]]:
    """How each model's worst few cases compare with the data, by the position of the clean input.

    A model's entry is empty if there are too few inputs to judge by.
    """
    listed = {
        name: trees.take(cases, cases.scores.worst_first()[:LISTED_CASES])
        for name, cases in worst.items()
    }
    together = trees.concatenate(list(listed.values()))
    assessed = assess_changes(setup.xs, setup.inputs_at(together.sample), together.inputs)
    if assessed is None:
        return {name: {} for name in worst}
    in_turn = iter(assessed)
    return {
        name: {int(sample): next(in_turn) for sample in cases.sample}
        for name, cases in listed.items()
    }


def count_inputs(sets: Mapping[str, PyTree]) -> int:
    """The number of inputs in all the sets of one suite."""
    return sum(batch_size(xs, "suites") for xs in sets.values())
