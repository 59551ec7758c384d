"""The stages of an audit with a `horizon`. Every count of solves here is one of single steps."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray, PyTree

from ..checking.model import examine_model
from ..checking.oracle import check_oracle
from ..checking.solver import most_solves_to_examine
from ..checking.steps import CHECKED_STEPS, check_stored_steps
from ..constraints.protocol import AbstractConstraint, Region
from ..constraints.resolution import inputs_and_radii
from ..core import trees
from ..core.batches import batch_size, sample_size
from ..core.errors import Argument, ArgumentError
from ..core.keys import sample_keys
from ..core.unrolling import Feedback, State, solver_input
from ..execution.devices import Devices
from ..learning.regions import Regions, random_point
from ..metrics.rollouts import Comparison, Course, Rollouts, soonest_first, survey
from ..metrics.stepping import Stepper
from ..metrics.yardstick import Yardstick
from ..oracles import tasks
from ..oracles.error_operator import ErrorOperator, as_oracle, residual
from ..oracles.labels import describe_failures
from ..oracles.protocol import AbstractOracle, prepare
from ..oracles.trajectory import Trajectory, solver_inputs
from ..report.rollout_findings import RolloutFindings, WorstRollout
from ..training.history import Epoch
from . import rollout_search
from .clean import spread_order
from .limits import Limits
from .outputs import OutputOptions
from .plan import FEWEST_ATTACKED
from .record import record_of_arguments
from .rollout_result import RolloutAudit
from .rollout_verdict import judge_rollouts
from .setup import Indices, Setup, choose_chunk_size

_BLOCK_ENTRIES = 2**23  # The outputs that are held at one time, for each model.
_LONGEST_BLOCK = 50
_DEPARTURES = 16  # The most starts from which the solver's own departure is measured.
_EXAMINED_INPUTS = 3  # Near which the models' derivatives are tested.
_FEWEST_STEPS = 10  # Gradient evaluations, below which a limit has cut the attack short.


@dataclasses.dataclass(frozen=True)
class RolloutOptions:
    """The arguments of `audit` that the stages need. See there for their meaning."""

    horizon: int
    feedback: Feedback
    max_error: float | None
    outputs: OutputOptions
    samples: int
    steps: int | None
    check: bool
    devices: Devices


class _Steppers(NamedTuple):
    solver: Stepper
    models: dict[str, Stepper]

    @property
    def have_gradients(self) -> bool:
        return all(stepper.step.has_vjp for stepper in (self.solver, *self.models.values()))


class _Attacks(NamedTuple):
    """Each model's rollouts from its attacked starts, and how they were searched for."""

    rollouts: dict[str, Rollouts]
    status: dict[str, np.ndarray]
    margins: dict[str, float]
    window: int | None
    gaps: tuple[str, ...]


def audit_rollouts(
    models: Mapping[str, Callable],
    oracle: AbstractOracle,
    xs: PyTree,
    constraint: AbstractConstraint,
    options: RolloutOptions,
    limits: Limits,
    *,
    key: PRNGKeyArray,
    stored_outputs: PyTree,
    histories: Mapping[str, tuple[Epoch, ...]],
) -> RolloutAudit:
    """Compares rollouts from clean, randomly changed and attacked starts with the solver's."""
    horizon = options.horizon
    setup, steppers = _set_up(models, oracle, xs, constraint, options, key=key)
    sample = _affordable_inputs(setup, limits, horizon, has_outputs=stored_outputs is not None)
    if stored_outputs is not None:
        solves = check_stored_steps(oracle, setup.xs, stored_outputs, options.feedback)
        limits.record("the stored outputs", solves)
    starts = setup.inputs_at(sample)
    departures = min(_DEPARTURES, len(sample))
    limits.expect(horizon * (len(sample) * 3 + departures * len(models)) + _attack_guess(options))

    course, resolution = _survey(steppers, starts, options, limits)
    clean = course.compare(steppers.models, starts, sample, departures=departures)
    twin_solves = (horizon - 1) * departures * len(models)
    limits.record("the clean starts", horizon * len(sample) + twin_solves)
    found = {name: {"clean": rollouts} for name, rollouts in clean.rollouts.items()}

    gaps = []
    if len(sample) < setup.num_inputs:
        gaps.append(f"The limit left room for only {len(sample)} of {setup.num_inputs} inputs.")
    if limits.start_stage("the random changes", horizon * len(sample), compiles=False):
        random = course.compare(steppers.models, _random_starts(setup, sample), sample)
        limits.record("the random changes", horizon * len(sample))
        for name, rollouts in random.rollouts.items():
            found[name]["random"] = rollouts
    else:
        gaps.append("The limit left no room for random changes.")

    attacks = _attack(setup, steppers, course, clean, found, options, limits)
    gaps += attacks.gaps
    for name, rollouts in attacks.rollouts.items():
        found[name]["attacked"] = rollouts
    findings = {
        name: RolloutFindings(
            starts=found[name],
            departure=clean.departures[name],
            attack_status=attacks.status.get(name, np.zeros(0, np.int32)),
            margin=attacks.margins.get(name, 1.0),
            worst=_worst_rollout(course, steppers.models[name], found[name], limits),
            training=histories.get(name),
        )
        for name in models
    }

    if options.max_error is not None and resolution > options.max_error:
        gaps.append("The limit on the error is below the rounding of the outputs. Work in float64.")
    if limits.account.ledger.num_refused:
        gaps.append("Some solves were left out, since the limit on solves had been reached.")
    if options.check and _would_pass(findings, options.max_error, tuple(gaps)):
        gaps += _check_derivative(setup, limits, options.feedback)
    return RolloutAudit(
        models=findings,
        oracle=oracle,
        constraint=constraint,
        horizon=horizon,
        measure=course.yardstick.measure,
        max_error=options.max_error,
        search=("gradient" if attacks.window else "guided") if attacks.rollouts else None,
        attacked_steps=(attacks.window or 1) if attacks.rollouts else 0,
        gaps=tuple(gaps),
        record=record_of_arguments(setup, key),
        skipped=tuple(limits.skipped),
        solved=limits.account.solved(),
        num_solves=limits.calls,
        seconds=limits.seconds,
    )


def _set_up(
    models: Mapping[str, Callable],
    oracle: AbstractOracle,
    xs: PyTree,
    constraint: AbstractConstraint,
    options: RolloutOptions,
    *,
    key: PRNGKeyArray,
) -> tuple[Setup, _Steppers]:
    """Checks the arguments against each other, and prepares the solver and the models."""
    xs, radii = inputs_and_radii(constraint, xs)
    xs = jax.tree.map(np.array, xs)  # The result keeps them, so they are a copy.
    first_step = prepare(Trajectory(oracle, 1, options.feedback), xs)
    assert isinstance(first_step, Trajectory)
    prepared = {name: prepare(as_oracle(model), xs) for name, model in models.items()}
    for model in prepared.values():
        jax.eval_shape(
            lambda x, model=model: _try_step(model, first_step, x), trees.like_sample(xs)
        )

    count = batch_size(xs, "xs")
    operators = [ErrorOperator(model, first_step.oracle) for model in prepared.values()]
    setup = Setup(
        models=models,
        oracle=oracle,
        xs=xs,
        constraint=constraint,
        radii=np.asarray(radii),
        keys=sample_keys(key, count),
        devices=options.devices,
        chunk_size=choose_chunk_size(operators, xs, options.samples),
    )
    # Several blocks in a horizon give the spectra several frames to average.
    most_steps = min(_LONGEST_BLOCK, -(-options.horizon // 8))
    solver = Stepper(
        step=first_step.oracle,
        feedback=first_step.feedback,
        is_solver=True,
        block_length=int(np.clip(_BLOCK_ENTRIES // (count * sample_size(xs)), 1, most_steps)),
        chunk_size=setup.solver_chunk_size,
        devices=options.devices,
    )
    steppers = {
        name: dataclasses.replace(solver, step=model, is_solver=False, chunk_size=setup.chunk_size)
        for name, model in prepared.items()
    }
    return setup, _Steppers(solver, steppers)


def _try_step(model: AbstractOracle, first_step: Trajectory, x: State) -> None:
    """Raises if an output does not fit a state, or if the model's is not like the solver's."""
    _, solution = first_step.step(x)
    residual(model.solve(x).value, solution.value)


def _affordable_inputs(setup: Setup, limits: Limits, horizon: int, *, has_outputs: bool) -> Indices:
    """The inputs to roll out. They get half of the solves at most, unless one needs more."""
    # A solver outside JAX is not asked twice, so its clean rollouts serve the survey for free.
    clean_rollouts = 1 if limits.account.counts_calls else 2
    needed = horizon * (clean_rollouts + len(setup.models))
    available = limits.solves_within_count() - (CHECKED_STEPS if has_outputs else 0)
    if available < needed:
        fewest = limits.calls + limits.calls_for(needed + (CHECKED_STEPS if has_outputs else 0))
        raise ArgumentError(
            Argument("max_solves", limits.max_solves),
            f" is too few: it counts single steps, and one clean start takes {fewest}.",
        )
    count = int(np.clip(available / 2 / (needed + horizon), 1, setup.num_inputs))
    if count < setup.num_inputs:
        limits.skipped.append(f"{setup.num_inputs - count} of {setup.num_inputs} inputs")
    return np.sort(spread_order(setup.num_inputs)[:count])


def _attack_guess(options: RolloutOptions) -> int:
    """About what the attacks will solve, for the progress bar."""
    return options.samples * (options.horizon + rollout_search.GRADIENT_STEPS * 16)


def _survey(
    steppers: _Steppers, starts: State, options: RolloutOptions, limits: Limits
) -> tuple[Course, float]:
    """Fits the measure to the solver's clean rollouts, and gives the least error that can show."""
    solver = steppers.solver
    seen = survey(solver, starts, options.horizon)
    limits.record("the solver's rollouts", options.horizon * len(seen.first_status))
    if seen.first_status.all():
        inputs = solver_inputs(starts, options.feedback)
        failures = describe_failures(solver.step, inputs, jnp.asarray(seen.first_status))
        raise RuntimeError(f"The oracle solves none of the inputs: {failures}")
    grid_axes = tasks.grid_axes(solver.step)
    measure, _ = options.outputs.fit(seen.targets, grid_axes=grid_axes)
    yardstick = Yardstick.fitted(measure, seen.targets, seen.extremes, grid_axes)
    course = Course(solver, yardstick, horizon=options.horizon, max_error=options.max_error)

    targets = trees.take(seen.targets, (slice(None), None))
    rounded = jax.tree.map(lambda leaf: leaf + leaf * jnp.finfo(leaf.dtype).eps, targets)
    return course, float(np.fmax.reduce(yardstick.compare(rounded, targets).error, axis=None))


def _random_starts(setup: Setup, sample: Indices) -> State:
    regions = Regions(
        setup.constraint_at(sample), setup.inputs_at(sample), setup.radii[sample], chunk_size=None
    )
    return regions.map(_random_start, None, setup.keys_at(sample))


def _random_start(region: Region, _: None, key: PRNGKeyArray) -> State:
    return region.input(random_point(region, key))


def _attack(
    setup: Setup,
    steppers: _Steppers,
    course: Course,
    clean: Comparison,
    found: Mapping[str, Mapping[str, Rollouts]],
    options: RolloutOptions,
    limits: Limits,
) -> _Attacks:
    """Attacks each model at the inputs where it has failed soonest, as far as the limits allow."""
    window, gaps = None, []
    if steppers.have_gradients and not (options.check and _lacks_derivative(setup)):
        window = rollout_search.choose_window(clean.rollouts.values(), clean.departures.values())
    else:
        gaps.append(
            "Without exact gradients the attack followed only the first step, and may have missed "
            "what fails later. Give the solver a `vjp`, and use a model whose derivative is whole."
        )
    wanted = min(options.samples, len(next(iter(clean.rollouts.values())).sample))
    fewest = min(FEWEST_ATTACKED, wanted)
    steps = most_steps = options.steps or rollout_search.GRADIENT_STEPS
    for_each_model = limits.solves_left() / len(found) - course.horizon  # Less one for a picture.
    if window is not None:
        for_each_start = for_each_model / fewest - course.horizon
        steps = rollout_search.steps_within(for_each_start, window, most=most_steps)
    cost = rollout_search.solves_of_search(window, steps) + course.horizon
    count = int(np.clip(for_each_model / cost, 0, wanted))
    if count < fewest or steps < min(_FEWEST_STEPS, most_steps):
        gaps.append("The limit left no room for a full attack.")
    if count < wanted:
        limits.skipped.append(f"the attack at {wanted - count} of {wanted} inputs")

    rollouts, status, margins = {}, {}, {}
    for name, earlier in found.items() if count else ():
        if not limits.start_stage(f"the attack on {name}", count * cost, compiles=False):
            gaps.append(f"The limit left no room to attack {name}.")
            continue
        sample = _most_promising(*earlier.values())[:count]
        shared = {"measure": course.yardstick.measure, "feedback": options.feedback}
        if window is None:
            searched = rollout_search.search_without_gradients(
                setup.models[name], setup, sample, **shared
            )
        else:
            searched = rollout_search.search_with_gradients(
                setup.models[name], setup, sample, window=window, steps=steps, **shared
            )
        attacked = course.compare({name: steppers.models[name]}, searched.starts, sample)
        limits.record(f"the attack on {name}", searched.num_solves + count * course.horizon)
        rollouts[name], status[name] = attacked.rollouts[name], searched.status
        margins[name] = searched.margin
    return _Attacks(
        rollouts=rollouts, status=status, margins=margins, window=window, gaps=tuple(gaps)
    )


def _lacks_derivative(setup: Setup) -> bool:
    """Whether the derivative of some model misses a part of its change. This takes no solves."""
    samples = spread_order(setup.num_inputs)[:_EXAMINED_INPUTS]
    where = (setup.inputs_at(samples), setup.constraint_at(samples), setup.radii[samples])
    return any(
        examine_model(
            model, setup.oracle, *where, key=setup.keys_at(0), chunk_size=setup.chunk_size
        ).lacks_derivative
        for model in setup.models.values()
    )


def _most_promising(*batches: Rollouts) -> Indices:
    """The clean inputs, from that at or near which a rollout has failed soonest."""
    samples = np.concatenate([batch.sample for batch in batches])[soonest_first(*batches)]
    return np.array(list(dict.fromkeys(samples.tolist())))


def _worst_rollout(
    course: Course, model: Stepper, found: Mapping[str, Rollouts], limits: Limits
) -> WorstRollout | None:
    """Repeats the rollout that failed soonest, since no frames were kept of it."""
    stage = "the picture of the worst rollout"
    solves = 0 if limits.account.counts_calls else course.horizon
    if solves > limits.solves_within_count():
        limits.skipped.append(stage)
        return None
    rows = [(kind, row) for kind, batch in found.items() for row in range(len(batch.sample))]
    kind, row = rows[soonest_first(*found.values())[0]]
    start = trees.take(found[kind].starts, slice(row, row + 1))
    limits.record(stage, solves)
    return WorstRollout(
        kind=kind,
        sample=int(found[kind].sample[row]),
        valid_steps=float(found[kind].valid_steps[row]),
        solver=course.lines(course.solver, start),
        model=course.lines(model, start),
    )


def _would_pass(
    findings: Mapping[str, RolloutFindings], max_error: float | None, gaps: tuple[str, ...]
) -> bool:
    return any(
        judge_rollouts(name, found, max_error=max_error, is_share=True, gaps=gaps).outcome == "pass"
        for name, found in findings.items()
    )


def _check_derivative(setup: Setup, limits: Limits, feedback: Feedback) -> list[str]:
    """The gap that a doubtful VJP leaves. A fault is real anyway, so only a pass needs this."""
    stage = "the check of the oracle"
    xs = solver_inputs(setup.xs, feedback)
    solves = most_solves_to_examine(setup.oracle, xs, derivatives=True)
    if not limits.start_stage(stage, solves, compiles=False):
        return ["The limit left no room to check the oracle's derivative."]
    result = check_oracle(
        setup.oracle,
        solver_input(setup.inputs_at(0), feedback),
        key=setup.keys_at(0),
        constraint=None if feedback == "window" else setup.constraint_at(0),
        tolerance=0.05,
        quiet=True,
    )
    limits.record(stage, result.num_solves)
    doubts = [*result.failures, *(check for check in result.checks if check.undecided)]
    if not doubts:
        return []
    return [
        f"The oracle did not pass the {doubts[0].name} test, and the attack relied on its "
        f"derivative. {doubts[0].detail}"
    ]
