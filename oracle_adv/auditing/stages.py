"""The stages of an audit that do not attack. Each takes what it needs and returns what it found.

Results come back as NumPy arrays. In JAX, each small operation on them would compile a program.
"""

import dataclasses
import math
from collections.abc import Mapping

import jax
import numpy as np
from jaxtyping import Array, PyTree

from ..attacks.gradients import GradientKind
from ..attacks.verify import Verification, verify
from ..checking.dataset import DatasetCheck, check_dataset, raise_on_mismatch
from ..checking.oracle import OracleCheck, run_checks
from ..constraints.protocol import AbstractConstraint
from ..core import trees
from ..core.batches import batch_size
from ..core.errors import Argument, ArgumentError
from ..core.measures import floor_for
from ..execution.tracing import call_compiled
from ..metrics.generalisation import GeneralisationError, generalisation_error
from ..metrics.local import JacobianError, jacobian_error
from ..metrics.operator_norm import OperatorNorm, spectral_norm
from ..metrics.suites import SuiteError, suite_error
from ..oracles.labels import Labelled, describe_failures, label
from ..oracles.protocol import AbstractOracle
from ..report.findings import relative_errors, worst_first
from .attacks import Attacks
from .limits import Limits
from .plan import LANCZOS, METRIC_DIRECTIONS, NUM_VERIFIED, solves_by_differences
from .setup import Indices, Setup

Suites = Mapping[str, Mapping[str, PyTree]]

_GRADIENT_COST = 4  # A solve with its gradient and the model's takes about this many plain solves.
_TIMING_SAMPLES = 2  # In each of the two batches that compile the solver and time it.
_STORED_SAMPLES = 8  # The most stored outputs to solve again.
_CHECK_SOLVES_PER_LEAF = 180  # A generous bound on what `check_oracle` takes.
_CHECK_TOLERANCE = 0.05


@dataclasses.dataclass(frozen=True)
class CleanErrors:
    """The errors at the clean inputs.

    Attributes:
        errors: Each model's errors, at the inputs that the limits left room to solve.
        candidates: The inputs that can be attacked, most telling first: each model's worst, and
            then the others, spread over the batch.
    """

    errors: Mapping[str, GeneralisationError]
    candidates: Indices


def measure_clean(setup: Setup, limits: Limits) -> CleanErrors:
    """Solves the clean inputs, and compares each model with the solutions."""
    indices, pairs = _solve_clean(setup, limits)
    if not pairs.ok.any():
        failures = describe_failures(setup.oracle, setup.inputs_at(indices), pairs.status)
        raise RuntimeError(f"The oracle solves none of the inputs: {failures}")
    left_out = setup.num_inputs - len(indices)
    if left_out:
        limits.skipped.append(f"the clean error of {left_out} of {setup.num_inputs} inputs")

    valid = indices[pairs.ok]
    indices, pairs = trees.take((indices, pairs), np.argsort(indices))
    errors = {}
    for name, model in setup.models.items():
        error = generalisation_error(
            model,
            setup.oracle,
            pairs,
            output_scale=setup.output_scale,
            chunk_size=setup.chunk_size,
            devices=setup.devices,
        )
        errors[name] = jax.device_get(error)
    worst = [indices[_worst_sample(error, pairs)] for error in errors.values()]
    without_repeats = list(dict.fromkeys([*worst, *valid]))
    return CleanErrors(errors=errors, candidates=np.array(without_repeats))


def check_stored_outputs(setup: Setup, limits: Limits, outputs: PyTree) -> DatasetCheck:
    """Raises unless the stored outputs are the oracle's. It takes at most a tenth of the solves."""
    result = check_dataset(
        setup.oracle,
        setup.xs,
        outputs,
        samples=int(np.clip(limits.solves_left() / 10, 1, _STORED_SAMPLES)),
        chunk_size=setup.chunk_size,
        devices=setup.devices,
    )
    limits.record("the stored outputs", len(result.indices))
    raise_on_mismatch(result, purpose="To audit against the oracle alone")
    return result


def check_derivatives(setup: Setup, limits: Limits, index: int) -> OracleCheck | None:
    """Raises if the oracle fails `check_oracle` at one input. `None` if that does not fit."""
    stage = "the check of the oracle"
    x = setup.inputs_at(index)
    if not limits.start_stage(stage, _CHECK_SOLVES_PER_LEAF * len(jax.tree.leaves(x))):
        return None
    result = run_checks(
        setup.oracle,
        x,
        key=setup.keys_at(0),
        tolerance=_CHECK_TOLERANCE,
        chunk_size=setup.chunk_size,
    )
    limits.record(stage, result.num_solves)
    if not result.ok:
        failure = result.failures[0]
        raise ArgumentError(
            f"The oracle fails the {failure.name} test, so an audit would mislead. "
            f"{failure.detail} To audit all the same, pass ",
            Argument("check", False),
            ".",
        )
    return result


def verify_worst_cases(
    setup: Setup,
    limits: Limits,
    clean: CleanErrors,
    attacks: Attacks,
    reference: AbstractOracle | None,
) -> dict[str, Verification]:
    """Solves each model's worst cases again more accurately, if there is a solver that can."""
    stage = "the check of the worst cases"
    if reference is None:
        reference = setup.oracle.refined()
    count = min(NUM_VERIFIED, len(attacks.indices))
    if reference is None or not limits.start_stage(stage, count * len(setup.models)):
        return {}
    verifications = {}
    for name, result in attacks.results.items():
        # `verify` would choose by the absolute error, so it is given only the chosen cases.
        worst = worst_first(result, floor_for(clean.errors[name].target_norm))[:count]
        verification = verify(
            setup.oracle,
            trees.take(result, worst),
            worst=count,
            reference=reference,
            output_scale=setup.output_scale,
        )
        verification = jax.device_get(verification)
        verifications[name] = trees.replace(verification, indices=worst[verification.indices])
        limits.record(stage, count)
    return verifications


def input_scale_at(setup: Setup, index: int) -> PyTree[np.ndarray]:
    """How far the constraint lets each entry of one input move, with the largest as 1.

    With this `input_scale` the local metrics see what an attack can change, in its proportions.
    """
    return jax.device_get(call_compiled(_input_scale, setup.constraint, setup.inputs_at(index)))


def measure_jacobian_error(
    setup: Setup, limits: Limits, attacks: Attacks, input_scale: PyTree
) -> dict[str, JacobianError]:
    """Each model's Jacobian-error norm at the attacked inputs, if that fits."""
    stage = "the Jacobian-error norm"
    solves_per_model = attacks.plan.costs.jacobian_error * len(attacks.indices)
    if not limits.start_stage(stage, solves_per_model * len(setup.models)):
        return {}
    results = {}
    for name, model in setup.models.items():
        result = jacobian_error(
            model,
            setup.oracle,
            setup.inputs_at(attacks.indices),
            input_scale=input_scale,
            output_scale=setup.output_scale,
            directions=METRIC_DIRECTIONS,
            chunk_size=setup.chunk_size,
            devices=setup.devices,
        )
        results[name] = jax.device_get(result)
        limits.record(stage, solves_per_model)
    return results


def measure_spectral_norm(
    setup: Setup, limits: Limits, attacks: Attacks, input_scale: PyTree
) -> dict[str, OperatorNorm]:
    """The spectral norm of each model's error at the attacked inputs, if that fits."""
    stage = "the spectral norm"
    solves_per_model = attacks.plan.costs.spectral_norm * len(attacks.indices)
    if not limits.start_stage(stage, solves_per_model * len(setup.models)):
        return {}
    results = {}
    for name, model in setup.models.items():
        result = spectral_norm(
            model,
            setup.oracle,
            setup.inputs_at(attacks.indices),
            key=setup.keys_at(attacks.indices),
            method=LANCZOS,
            input_scale=input_scale,
            output_scale=setup.output_scale,
            directions=METRIC_DIRECTIONS,
            chunk_size=setup.chunk_size,
            devices=setup.devices,
        )
        results[name] = jax.device_get(result)
        limits.record(stage, _spectral_norm_solves(results[name], setup.has_vjp[name]))
    return results


def measure_shifted(
    setup: Setup, limits: Limits, suites: Suites
) -> dict[str, dict[str, SuiteError]]:
    """The error on each suite that fits, by the model's name and then the suite's."""
    errors: dict[str, dict[str, SuiteError]] = {name: {} for name in setup.models}
    for suite, sets in suites.items():
        stage = f"the suite {suite}"
        if not limits.start_stage(stage, count_inputs(sets)):
            continue
        pairs = {name: _label(setup, limits, xs, stage) for name, xs in sets.items()}
        for name, model in setup.models.items():
            error = suite_error(
                model,
                setup.oracle,
                pairs,
                output_scale=setup.output_scale,
                chunk_size=setup.chunk_size,
                devices=setup.devices,
            )
            errors[name][suite] = SuiteError(
                {title: jax.device_get(found) for title, found in error.sets.items()}
            )
    return errors


def count_inputs(sets: Mapping[str, PyTree]) -> int:
    """The number of inputs in all the sets of one suite."""
    return sum(batch_size(xs, "suites") for xs in sets.values())


def _label(setup: Setup, limits: Limits, xs: PyTree, stage: str) -> Labelled:
    pairs = label(setup.oracle, xs, chunk_size=setup.chunk_size, devices=setup.devices)
    limits.record(stage, len(pairs.status))
    return jax.device_get(pairs)


def _solve_clean(setup: Setup, limits: Limits) -> tuple[Indices, Labelled]:
    """Solves the clean inputs that the limits leave room for, and returns which, with their pairs.

    A first small batch compiles the solver, and a second one times it. Only then is it known how
    many solves a limit on the time allows. The remaining inputs get a third of those at most.
    """
    order = _spread_order(setup.num_inputs)
    small = int(np.clip(limits.solves_left() / 20, 1, _TIMING_SAMPLES))
    parts: list[Labelled] = []

    def solve(indices: Indices, *, timed: bool) -> None:
        if not len(indices):
            return
        start = limits.seconds
        parts.append(_label(setup, limits, setup.inputs_at(indices), "the clean error"))
        if timed:
            limits.seconds_per_solve = _GRADIENT_COST * (limits.seconds - start) / len(indices)

    solve(order[:small], timed=False)
    solve(order[small : 2 * small], timed=True)
    stop = 2 * small + int(min(limits.solves_left() / 3, setup.num_inputs))
    solve(order[2 * small : stop], timed=True)
    pairs = trees.concatenate(parts)
    return order[: len(pairs.status)], pairs


def _spread_order(size: int) -> Indices:
    """All indices, in an order whose every beginning is spread over the whole range.

    Neighbours in a data set are often alike. Multiples of the golden ratio, modulo 1, avoid them.
    """
    return np.argsort(np.arange(size) * (math.sqrt(5) - 1) / 2 % 1, stable=True)


def _worst_sample(error: GeneralisationError, pairs: Labelled) -> int:
    """The solved pair with the largest relative error. One on which the model failed is worst."""
    relative = relative_errors(error.norm, error.target_norm, floor_for(error.target_norm))
    return int(np.argmax(np.where(pairs.ok, np.nan_to_num(relative, nan=np.inf), -1)))


def _input_scale(constraint: AbstractConstraint, x: PyTree[Array]) -> PyTree[Array]:
    unit = abs(constraint.unit(x))
    return trees.unflatten(unit / unit.max(), x)


def _spectral_norm_solves(result: OperatorNorm, has_vjp: bool) -> int:
    """The solves behind a spectral norm. With a VJP, half its products are J^T w, and take none."""
    forward_products = np.asarray(result.num_products) // (2 if has_vjp else 1)
    if result.gradient is GradientKind.FINITE_DIFFERENCE:
        return int(np.sum(solves_by_differences(forward_products)))
    return int(np.sum(1 + forward_products))
