"""`audit`: checks the arguments, and runs the stages, most telling first."""

from collections.abc import Callable, Mapping

import jax
from jaxtyping import PRNGKeyArray, PyTree

from ..constraints.protocol import AbstractConstraint
from ..core.arguments import check_count
from ..core.errors import Argument, ArgumentError
from ..core.keys import as_key
from ..core.progress import progress_bar
from ..execution.devices import Devices
from ..execution.stages import sharing_models
from ..execution.tracing import trace_scope
from ..oracles.protocol import AbstractOracle
from ..report.findings import ModelAudit
from ..training.history import Epoch, TrainResult
from . import stages
from .attacks import attack_at_full_radius, sweep_radii
from .limits import Limits
from .result import Audit
from .setup import make_setup


@trace_scope()
@sharing_models()
def audit(
    model: Callable | TrainResult | Mapping[str, Callable | TrainResult],
    oracle: AbstractOracle,
    xs: PyTree,
    constraint: AbstractConstraint,
    *,
    key: PRNGKeyArray | None = None,
    outputs: PyTree = None,
    suites: Mapping[str, Mapping[str, PyTree]] | None = None,
    samples: int = 32,
    steps: int | None = None,
    max_seconds: float | None = None,
    max_solves: int | None = None,
    reference: AbstractOracle | None = None,
    output_scale: PyTree = None,
    check: bool = True,
    devices: Devices = None,
    progress: bool = True,
) -> Audit:
    """Finds out whether a surrogate can be trusted near these inputs.

    It measures the clean error, checks the oracle, attacks at four radii up to the constraint's,
    solves the worst cases again more accurately, and computes the local metrics. Under a limit it
    takes fewer samples, then leaves out stages, then shortens the attack, and lists what it left
    out.

    Args:
        model: Any callable on one sample, or a mapping from names to several. A
            [`TrainResult`][oracle_adv.TrainResult] also brings its training curves.
        oracle: The solver.
        xs: Inputs that the model was not trained on, with the batch on the leading axis.
        constraint: How far each input may move.
        key: The random key of the attacks. The default is `jax.random.key(0)`.
        outputs: The stored targets of `xs`, if there are any. A few are solved again, and it is an
            error if they are not the oracle's.
        suites: Shifted inputs on which to measure the error too, as `{suite: {set: batch}}`.
        samples: The most inputs to attack, 32 by default. They are each model's worst, and others
            spread over `xs`.
        steps: The gradient evaluations of each attack. The default is that of
            [`attack`][oracle_adv.attack].
        max_seconds: A limit on the time. By default there is none. Every audit needs one attack,
            whose compilation and first chunk can pass the limit.
        max_solves: A limit on the solver calls of all stages together. By default there is none.
        reference: A more accurate solver with the oracle's shapes, to measure the oracle's own
            error at the worst cases. By default a built-in oracle refines itself, and for any
            other that stage is left out.
        output_scale: Divides F - G, for outputs of mixed units. It is shaped like one output.
        check: Whether to run [`check_oracle`][oracle_adv.check_oracle] before the attacks, and to
            stop if a derivative is more than 5% off. It does by default.
        devices: The devices to share the samples between, such as `jax.devices()`. By default it
            uses one.
        progress: Whether to show a progress bar on a terminal. It does by default.

    Returns:
        An [`Audit`][oracle_adv.Audit], to print, show in a notebook, or save.
    """
    check_count("samples", samples)
    if steps is not None:
        check_count("steps", steps)
    models, histories = _models_and_histories(model)
    suites = suites or {}
    _check_suites(suites)
    with progress_bar("Auditing", show=progress) as show_progress:
        limits = Limits(
            max_seconds=max_seconds,
            max_solves=max_solves,
            devices=devices,
            show_progress=show_progress,
        )
        setup = make_setup(
            models,
            oracle,
            xs,
            constraint,
            key=jax.random.key(0) if key is None else as_key(key),
            samples=samples,
            output_scale=output_scale,
            devices=devices,
        )
        clean = stages.measure_clean(setup, limits)
        dataset_check = oracle_check = None
        if outputs is not None:
            dataset_check = stages.check_stored_outputs(setup, limits, outputs)
        if check:
            oracle_check = stages.check_derivatives(setup, limits, clean.candidates[0])
        attacks = attack_at_full_radius(
            setup,
            limits,
            clean.candidates[:samples],
            steps=steps,
            shifted_inputs=sum(map(stages.count_inputs, suites.values())),
        )
        verifications = stages.verify_worst_cases(setup, limits, clean, attacks, reference)
        sweeps = sweep_radii(setup, limits, attacks)
        input_scale = stages.input_scale_at(setup, attacks.indices[0])
        jacobian_errors = stages.measure_jacobian_error(setup, limits, attacks, input_scale)
        spectral_norms = stages.measure_spectral_norm(setup, limits, attacks, input_scale)
        shifted = stages.measure_shifted(setup, limits, suites)
        show_progress(1, "")

    findings = {
        name: ModelAudit(
            clean=clean.errors[name],
            sweep=sweeps[name],
            verification=verifications.get(name),
            jacobian_error=jacobian_errors.get(name),
            spectral_norm=spectral_norms.get(name),
            suites=shifted[name],
            training=histories.get(name),
        )
        for name in models
    }
    return Audit(
        models=findings,
        oracle=oracle,
        constraint=constraint,
        inputs=setup.xs,
        attacked=attacks.indices,
        oracle_check=oracle_check,
        dataset_check=dataset_check,
        skipped=tuple(limits.skipped),
        num_solves=limits.solves,
        seconds=limits.seconds,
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
