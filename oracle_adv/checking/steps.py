"""Checking stored outputs against the solver of one step, for work that has a `horizon`."""

from ..core.errors import Argument, ArgumentError
from ..core.unrolling import Feedback, Output, State
from ..oracles.protocol import AbstractOracle
from ..oracles.trajectory import solver_inputs
from .dataset import check_dataset, raise_on_mismatch

CHECKED_STEPS = 4  # The most stored outputs to solve again.


def check_stored_steps(
    oracle: AbstractOracle, xs: State, outputs: Output, feedback: Feedback
) -> int:
    """Raises unless the outputs lie one step after the states, and returns the solves it took."""
    result = check_dataset(oracle, solver_inputs(xs, feedback), outputs, samples=CHECKED_STEPS)
    try:
        raise_on_mismatch(result, purpose="To go by the oracle alone")
    except ArgumentError as error:
        raise ArgumentError(
            "In a rollout, each output must lie one step of the oracle after its input, as ",
            Argument("every"),
            " reads them from a file of trajectories. ",
            *error.args,
        ) from None
    return len(result.indices)
