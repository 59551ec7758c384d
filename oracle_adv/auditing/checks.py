"""The stages of an audit that check what it is about to rely on."""

import dataclasses
from collections.abc import Mapping

import jax
import numpy as np
from jaxtyping import PyTree

from ..checking.dataset import DatasetCheck, as_outputs, check_dataset, raise_on_mismatch
from ..checking.model import examine_model, most_solves_to_examine_model
from ..checking.oracle import OracleCheck
from ..checking.solver import examine_solver, most_solves_to_examine
from ..core.errors import Argument, ArgumentError
from ..oracles.protocol import prepare
from .clean import spread_order
from .limits import Limits
from .setup import Indices, Setup

_STORED_SAMPLES = 8  # The most stored outputs to solve again.
_EXAMINED_INPUTS = 3  # A check that cannot decide at one input goes on to the next.


@dataclasses.dataclass(frozen=True)
class Checked:
    """What the checks of the oracle and the models found.

    Attributes:
        setup: With the oracle's measured noise, and without any model's unsound derivative.
        oracle_check: What `check_oracle` found, or `None` if it did not run.
        noise: The oracle's relative noise, if that was measured, and otherwise zero.
        derivative_notes: For each model whose derivative is not used, the reason.
        gaps: What could not be confirmed although the search relies on it, in sentences.
    """

    setup: Setup
    oracle_check: OracleCheck | None
    noise: float
    derivative_notes: Mapping[str, str]
    gaps: tuple[str, ...]


def check_stored_outputs(setup: Setup, limits: Limits, outputs: PyTree) -> DatasetCheck:
    """Raises unless the stored outputs are the oracle's. It takes at most a tenth of the solves."""
    result = check_dataset(
        setup.oracle,
        setup.xs,
        outputs,
        samples=int(np.clip(limits.solves_left() / 10, 1, _STORED_SAMPLES)),
        chunk_size=setup.solver_chunk_size,
        devices=setup.devices,
    )
    limits.record("the stored outputs", len(result.indices))
    raise_on_mismatch(result, purpose="To audit against the oracle alone")
    # Outputs that are merely close to the oracle's would count as errors of the model.
    account = limits.account
    outputs = jax.device_get(as_outputs(outputs, setup.xs, setup.oracle))
    if account.counts_calls and account.reproduces(setup.xs, outputs, setup.oracle.noise):
        account.ledger.remember(setup.xs, outputs)
    return result


def check_oracle_and_models(
    setup: Setup, limits: Limits, solved: Indices, *, derivatives: bool
) -> Checked:
    """Measures the oracle's noise, and with `derivatives` tests its derivatives and the models'.

    A wrong derivative of the oracle is an error. A model's is given up.
    """
    stage = "the check of the oracle and the model"
    samples = solved[spread_order(len(solved))[:_EXAMINED_INPUTS]]
    solves = most_solves_to_examine(setup.oracle, setup.xs, derivatives=derivatives)
    model_solves = len(setup.models) * most_solves_to_examine_model(setup.oracle, setup.xs)
    if not limits.start_stage(stage, solves + model_solves):
        gap = "The limit left no room to check the derivatives and the noise."
        gaps = (gap,) if derivatives else ()
        return Checked(setup, oracle_check=None, noise=0.0, derivative_notes={}, gaps=gaps)
    affordable = (limits.solves_left() - model_solves) / solves
    samples = samples[: int(np.clip(affordable, 1, len(samples)))]
    where = (setup.inputs_at(samples), setup.constraint_at(samples), setup.radii[samples])
    key = setup.keys_at(0)

    solver = examine_solver(
        setup.oracle, *where, key=key, chunk_size=setup.solver_chunk_size, derivatives=derivatives
    )
    limits.record(stage, solver.num_solves)
    if solver.check is not None and solver.check.failures:
        failure = solver.check.failures[0]
        raise ArgumentError(
            f"The oracle fails the {failure.name} test, so an audit would mislead. "
            f"{failure.detail} To audit all the same, pass ",
            Argument("check", False),
            ".",
        )
    undecided = (
        "The check of the oracle's VJP was undecided, and the search relied on that VJP. Look into "
        "it with `check_oracle`, or turn the check off to take that on."
    )

    models, notes = dict(setup.models), {}
    for name, model in setup.models.items() if derivatives else ():
        examined = examine_model(model, solver.oracle, *where, key=key, chunk_size=setup.chunk_size)
        limits.record(stage, examined.num_solves)
        models[name] = examined.model
        if examined.lacks_derivative:
            notes[name] = examined.detail
    prepare(solver.oracle, setup.xs)  # From here on, failures must again name rows of `xs`.
    return Checked(
        setup=dataclasses.replace(setup, oracle=solver.oracle, models=models),
        oracle_check=solver.check,
        noise=solver.noise,
        derivative_notes=notes,
        gaps=(undecided,) if solver.undecided else (),
    )
