"""`audit`: checks the arguments, runs the stages, and gives the verdict."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

import jax
import numpy as np
from jaxtyping import PRNGKeyArray, PyTree

from ..constraints.categories import data_ball_for
from ..constraints.product import Constraints, as_constraint
from ..core.arguments import check_count, check_positive
from ..core.errors import Argument, ArgumentError
from ..core.keys import as_key
from ..core.output_errors import Choices
from ..core.unrolling import Feedback, check_horizon
from ..execution.devices import Devices
from ..execution.stages import sharing_models
from ..execution.tracing import trace_scope
from ..metrics.scores import worst_of_each
from ..oracles import tasks
from ..oracles.error_operator import ErrorOperator, prepare_operator
from ..oracles.protocol import AbstractOracle
from ..training.history import Epoch, TrainResult
from . import stages
from .attacks import sweep_radii
from .checks import Checked, check_oracle_and_models, check_stored_outputs
from .clean import Clean, measure_clean
from .guided_search import SCREENING_ROUNDS, guided_search
from .limits import Limits, within_limits
from .outcomes import Outcomes
from .outputs import OutputOptions, masked_oracle
from .record import make_record
from .result import Audit
from .rollout_result import RolloutAudit
from .rollouts import RolloutOptions, audit_rollouts
from .search import Searched, search, without_flat_derivatives
from .setup import Setup, make_setup

_FLAT_NOTE = "It had no gradient near some inputs, so the search did without one."
_REFUSED = "Some solves were left out, since the limit on solves had been reached."


@trace_scope()
@sharing_models()
def audit(
    model: Callable | TrainResult | Mapping[str, Callable | TrainResult],
    oracle: AbstractOracle,
    xs: PyTree,
    constraint: Constraints | None = None,
    *,
    max_error: float | None = None,
    horizon: int | None = None,
    feedback: Feedback = None,
    measure: Choices = None,
    key: PRNGKeyArray | None = None,
    outputs: PyTree = None,
    categories: Mapping[str, Sequence[str]] | None = None,
    suites: Mapping[str, Mapping[str, PyTree]] | None = None,
    samples: int = 32,
    steps: int | None = None,
    solves_per_input: int = 256,
    max_seconds: float | None = None,
    max_solves: int | None = None,
    reference: AbstractOracle | None = None,
    output_mask: PyTree = None,
    output_weights: PyTree = None,
    output_scale: PyTree = None,
    output_name: str = "output",
    check: bool = True,
    devices: Devices = None,
    progress: bool = True,
) -> Audit | RolloutAudit:
    """Finds out whether a surrogate can be trusted near these inputs.

    It measures the clean error, and checks the derivatives of the oracle and the model. It screens
    every input with random changes and a brief attack, and attacks the most promising in full. It
    then solves the worst cases again more accurately, attacks at three smaller radii, and computes
    the local metrics. Under a limit it lists what it had to leave out.

    If the oracle or a model has no derivative, it searches as
    [`guided_attack`][oracle_adv.guided_attack] does. That search stops as soon as the model fails,
    and passes it only after levelling off well under the limit. It spends no solves on smaller
    radii or local metrics.

    Example:
        ```python
        oracle = oa.FunctionOracle(jnp.sin)
        xs = np.random.default_rng(0).uniform(-0.5, 0.5, (16, 4))
        report = oa.audit(lambda x: x - x**3 / 6, oracle, xs, max_error=0.05)
        print(report.verdict)  # -> pass
        ```

    Args:
        model: Any callable on one sample, or a mapping from names to several. A
            [`TrainResult`][oracle_adv.TrainResult] also brings its training curves.
        oracle: The solver.
        xs: Inputs that the model was not trained on, with the batch on the leading axis.
        constraint: How far each input may move. The default is
            [`DataBall(xs)`][oracle_adv.DataBall]: one standard deviation of the changes that the
            inputs themselves show. That takes at least 8 inputs.
        max_error: The largest error that passes, such as 0.05 for 5%. By default nothing passes.
        horizon: For a model and an oracle that each map a state to the next, the steps to roll
            them out for. The audit then compares rollouts from clean, randomly changed and attacked
            starts, and looks for blow-ups over ten times as many steps. Its attack takes 20
            `steps` by default, `max_solves` counts single steps, and `max_seconds` is checked only
            between stages. It takes no `suites` or `reference`. By default nothing is rolled out.
        feedback: With a `horizon`, how an output makes the next state, as for
            [`train`][oracle_adv.train]. By default it replaces the state, or the part that it fits.
        measure: What each output's root mean square error is divided by. An output is a leaf, a
            channel or an entry of a short vector, and the worst one counts. `"spread"` is the
            standard deviation of its clean targets, `"relative"` is its own value at the same
            input, and `"absolute"` is 1. A JAX function `measure(prediction, target)` gives the
            error itself. A dictionary by name, or a list, gives one of those for each output. The
            default is `"spread"`, or `"relative"` for a scalar of one sign that spans decades.
        key: The random key of the attacks. The default is `jax.random.key(0)`.
        outputs: The stored targets of `xs`; by default there are none. A few are solved again, and
            it is an error if they are not the oracle's. If they match to rounding, a solver outside
            JAX does not solve the others.
        categories: The texts that the codes of a table's columns stand for, such as those of a
            [`Dataset`][oracle_adv.Dataset]. The report and `worst.csv` then show the texts, where
            by default they show the codes.
        suites: Shifted inputs on which to measure the error too, as `{suite: {set: batch}}`. By
            default there are none.
        samples: How many of the most promising inputs to attack in full. The default is 32.
        steps: The gradient evaluations of each full attack. The default is that of
            [`attack`][oracle_adv.attack]. A guided search does not use it.
        solves_per_input: The most solves of a guided search at each attacked input, for each
            model. The default is 256, and a pass takes at least 32. Without `max_error` it takes
            64 at most. With a `horizon` it takes 16, whatever this says.
        max_seconds: A limit on the time. By default there is none. Every audit needs one attack,
            whose compilation and first chunk can pass the limit.
        max_solves: A limit on the solver calls of all stages together. Each step of a `Rollout`
            around a solver outside JAX is a call. By default there is no limit.
        reference: A more accurate solver with the oracle's shapes, to measure the oracle's own
            error at the worst cases. By default a built-in oracle refines itself, and for any
            other that stage is left out.
        output_mask: True for the entries of an output that count, such as the sea and not the
            land. It is shaped like one output. By default all count, apart from those that
            the oracle's own `output_mask` leaves out.
        output_weights: How much each entry of an output counts, such as the area of its cell. By
            default all count alike.
        output_scale: Divides each entry of an output first. With `measure="absolute"` it gives
            each output a tolerance of its own. By default nothing is scaled.
        output_name: What the report and `measure` call an output that is one array. The entries
            of a dictionary go by their keys. The default is `"output"`.
        check: Whether to test the derivatives before the search. It is an error if the oracle's is
            more than 5% off, and a model's is then given up for the guided search. Without the
            test, a verdict is only as good as those derivatives. The default is true.
        devices: The devices to share the samples between, such as `jax.devices()`. By default it
            uses one.
        progress: Whether to show a progress bar on a terminal. It does by default.

    Returns:
        An [`Audit`][oracle_adv.Audit], to print, show in a notebook, or save. With a `horizon` it
        is a [`RolloutAudit`][oracle_adv.RolloutAudit].
    """
    check_count("samples", samples)
    check_count("solves_per_input", solves_per_input, least=SCREENING_ROUNDS)
    if steps is not None:
        check_count("steps", steps)
    if max_error is not None:
        check_positive("max_error", max_error, or_zero=True)
    categories = categories or {}
    constraint = data_ball_for(xs, categories) if constraint is None else as_constraint(constraint)
    options = OutputOptions(
        measure,
        mask=output_mask,
        weights=output_weights,
        scale=output_scale,
        solver_mask=tasks.output_mask_of(oracle),
        name=output_name,
    )
    key = jax.random.key(0) if key is None else as_key(key)
    models, histories = _models_and_histories(model)
    suites = suites or {}
    _check_suites(suites)
    check_horizon(horizon, feedback)
    for name, value in {"suites": suites or None, "reference": reference}.items():
        if horizon is not None and value is not None:
            raise ArgumentError(Argument(name), " cannot go with ", Argument("horizon"), ".")
    with within_limits(
        oracle, max_seconds=max_seconds, max_solves=max_solves, devices=devices, progress=progress
    ) as limits:
        if horizon is not None:
            rollout_options = RolloutOptions(
                horizon=int(horizon),
                feedback=feedback,
                max_error=None if max_error is None else float(max_error),
                outputs=options,
                samples=samples,
                steps=steps,
                check=check,
                devices=devices,
            )
            return audit_rollouts(
                models,
                oracle,
                xs,
                constraint,
                rollout_options,
                limits,
                key=key,
                stored_outputs=outputs,
                histories=histories,
            )
        setup = make_setup(
            {name: options.excuse(model) for name, model in models.items()},
            masked_oracle(oracle, output_mask),
            xs,
            constraint,
            key=key,
            samples=samples,
            devices=devices,
        )
        dataset_check = None if outputs is None else check_stored_outputs(setup, limits, outputs)
        clean = measure_clean(setup, limits, options)
        record = make_record(setup, clean, key)
        checked = check_oracle_and_models(setup, limits, clean.solved, derivatives=check)
        input_scale = stages.input_scale_at(setup, clean.solved[0])
        calls_before_search = limits.calls
        checked, searched = _search(
            checked,
            limits,
            clean,
            check=check,
            max_error=max_error,
            samples=samples,
            steps=steps,
            solves_per_input=solves_per_input,
            free_entries=sum(map(np.count_nonzero, jax.tree.leaves(input_scale))),
            other_solves=sum(map(stages.count_inputs, suites.values())),
        )
        search_solves = limits.calls - calls_before_search

        setup, judge, attacked = checked.setup, clean.judge, searched.attacked
        reference = oracle.refined() if reference is None else reference
        verified = None
        if reference is not None:
            worst = {name: cases.at(attacked) for name, cases in searched.worst.items()}
            reference = masked_oracle(reference, output_mask)
            verified = stages.verify_worst_cases(limits, judge, reference, worst)
        sweeps = sweep_radii(setup, limits, judge, searched.searches, attacked, searched.attacks)
        worst = {name: worst_of_each(searched.worst[name], *sweeps[name].cases) for name in models}
        metrics = stages.LocalMetrics(jacobian_errors={}, spectral_norms={})
        if not searched.is_guided:
            metrics = stages.measure_locally(setup, limits, judge, attacked, input_scale)
        outcomes = Outcomes(
            clean=clean,
            checked=checked,
            searched=searched,
            verified=verified,
            sweeps=sweeps,
            worst=worst,
            plausibility=stages.assess_worst_cases(setup, worst),
            metrics=metrics,
            shifted=stages.measure_shifted(setup, limits, judge, suites),
        )

    return Audit(
        models={name: outcomes.of_model(name, histories.get(name)) for name in models},
        oracle=oracle,
        constraint=constraint,
        is_design_space=setup.is_design_space,
        inputs=setup.xs,
        categories={name: tuple(texts) for name, texts in categories.items()},
        attacked=attacked,
        measure=judge.measure,
        max_error=None if max_error is None else float(max_error),
        gaps=(*outcomes.gaps, *([_REFUSED] if limits.account.ledger.num_refused else [])),
        oracle_check=checked.oracle_check,
        dataset_check=dataset_check,
        solver_noise=checked.noise,
        random_changes=searched.random_changes,
        search="guided" if searched.is_guided else "gradient",
        search_solves=search_solves,
        input_scale=input_scale,
        record=record,
        skipped=tuple(limits.skipped),
        solved=limits.account.solved(),
        num_solves=limits.calls,
        seconds=limits.seconds,
    )


def _search(
    checked: Checked,
    limits: Limits,
    clean: Clean,
    *,
    check: bool,
    max_error: float | None,
    samples: int,
    steps: int | None,
    solves_per_input: int,
    free_entries: int,
    other_solves: int,
) -> tuple[Checked, Searched]:
    """Searches along gradients if all models have them, and otherwise with a stand-in.

    The check of a model's derivative sees only a few inputs, and the screening sees them all. So a
    model may turn out to be flat only then, and the guided search follows.
    """

    def guided(setup: Setup) -> Searched:
        return guided_search(
            setup,
            limits,
            clean,
            max_error=max_error,
            samples=samples,
            solves_per_input=solves_per_input,
            free_entries=free_entries,
        )

    if not _has_gradients(checked.setup):
        return checked, guided(checked.setup)
    searched = search(
        checked.setup,
        limits,
        clean,
        samples=samples,
        steps=steps,
        free_entries=free_entries,
        other_solves=other_solves,
    )
    flat = without_flat_derivatives(checked.setup, searched) if check else None
    has_room = limits.solves_left() * limits.calls_for(1) >= limits.calls
    if flat is None or searched.gaps or not has_room:
        return checked, searched
    models = checked.setup.models
    notes = {name: _FLAT_NOTE for name in models if flat.models[name] is not models[name]}
    checked = dataclasses.replace(
        checked, setup=flat, derivative_notes={**checked.derivative_notes, **notes}
    )
    again = guided(flat)
    worst = {name: worst_of_each(searched.worst[name], again.worst[name]) for name in models}
    return checked, dataclasses.replace(again, worst=worst)


def _has_gradients(setup: Setup) -> bool:
    """Whether the oracle and all models have a VJP. Preparing a PyTorch model tests its own."""
    return setup.oracle.has_vjp and all(
        prepare_operator(ErrorOperator(model, setup.oracle), setup.xs).has_vjp
        for model in setup.models.values()
    )


def _models_and_histories(
    model: Callable | TrainResult | Mapping[str, Callable | TrainResult],
) -> tuple[dict[str, Callable], dict[str, tuple[Epoch, ...]]]:
    """The models by name, and the training histories of those that came with one."""
    named = model if isinstance(model, Mapping) else {"model": model}
    if not named:
        raise ArgumentError(Argument("model"), " is an empty mapping.")
    models, histories = {}, {}
    for name, entry in named.items():
        if isinstance(entry, TrainResult):
            models[str(name)] = entry.model
            histories[str(name)] = entry.history
        else:
            models[str(name)] = entry
    return models, histories


def _check_suites(suites: stages.Suites) -> None:
    for name, sets in suites.items():
        if not isinstance(sets, Mapping) or not sets:
            raise ArgumentError(
                Argument("suites"),
                f" must be `{{suite: {{set: batch}}}}`, but {name!r} holds no sets.",
            )
