"""`audit`: checks the arguments, and runs the stages, most telling first."""

from collections.abc import Callable, Mapping

import jax
from jaxtyping import PRNGKeyArray, PyTree

from ..constraints.protocol import AbstractConstraint
from ..core.arguments import check_count
from ..core.batches import as_batch
from ..core.keys import as_key
from ..core.progress import progress_bar
from ..execution.devices import Devices
from ..oracles.protocol import AbstractOracle
from ..report.findings import ModelAudit
from ..training.history import TrainResult
from .limits import Allowance
from .result import Audit
from .stages import Stages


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

    It checks the oracle, measures the clean error, attacks at four budgets up to the constraint's,
    solves the worst cases again more accurately, and computes the local metrics. Under a limit it
    takes fewer samples, then leaves out stages, and says which.

    Args:
        model: Any callable on one sample, or several by name. A
            [`TrainResult`][oracle_adv.TrainResult] also brings its training curves.
        oracle: The solver.
        xs: Inputs that the model was not trained on, with the batch on the leading axis.
        constraint: How far each input may move.
        key: For the attacks. The default is `jax.random.key(0)`.
        outputs: Stored targets of `xs`. It is an error if they are not the oracle's.
        suites: Shifted inputs, as `{suite: {set: batch}}`.
        samples: The most inputs to attack: each model's worst, and others spread over `xs`.
        steps: As in [`attack`][oracle_adv.attack].
        max_seconds: A limit on the time. It can be passed by the compilation and first chunk of
            the one attack that every audit needs.
        max_solves: A limit on the solver calls, over all stages.
        reference: A more accurate solver, as in [`verify`][oracle_adv.verify].
        output_scale: Divides F - G, for outputs of mixed units.
        check: Whether to run [`check_oracle`][oracle_adv.check_oracle] first, and to stop if a
            derivative is more than 5% off.
        devices: To share the samples between, such as `jax.devices()`.
        progress: Whether to show a progress bar on a terminal.
    """
    check_count("samples", samples)
    if steps is not None:
        check_count("steps", steps)
    named = dict(model) if isinstance(model, Mapping) else {"model": model}
    if not named:
        raise ValueError("`model` is an empty mapping.")
    for name, sets in (suites or {}).items():
        if not isinstance(sets, Mapping) or not sets:
            raise ValueError(
                f"`suites` must be `{{suite: {{set: batch}}}}`, but {name!r} holds no sets."
            )
    allowance = Allowance(max_seconds, max_solves, devices)
    shared = {"output_scale": output_scale, "devices": devices}
    key = jax.random.key(0) if key is None else as_key(key)
    stages = Stages(named, oracle, as_batch(xs, "xs"), constraint, key, steps, shared, allowance)
    with progress_bar("Auditing", show=progress) as allowance.show:
        stages.measure_clean()
        stored = None if outputs is None else stages.check_outputs(outputs)
        checked = stages.check_oracle() if check else None
        stages.attack_in_full(samples, suites or {})
        stages.verify(reference)
        stages.sweep()
        stages.measure_locally()
        stages.measure_shifted(suites or {})
        allowance.show(1, "")
    models = {str(name): ModelAudit(**parts) for name, parts in stages.found.items()}
    return Audit(
        *(models, oracle, constraint, stages.xs, stages.attacked, checked, stored),
        *(tuple(allowance.skipped), allowance.solves, allowance.seconds),
    )
