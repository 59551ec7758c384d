"""Checking that an attack found the model's faults, and not the solver's."""

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PyTree

from ..core import trees
from ..core.arguments import check_count
from ..core.norms import norm
from ..execution.chunks import map_samples
from ..oracles.calls import checked_solve
from ..oracles.error_operator import residual
from ..oracles.protocol import AbstractOracle
from .result import AttackResult


class Verification(eqx.Module):
    """The worst cases of an attack, solved again more accurately. Worst first.

    Attributes:
        indices: The samples' positions in the attack's batch.
        model_error: The 2-norm of model - oracle, as the attack reported it.
        solver_error: That of oracle - reference: the solver's own error.
        verified_error: That of model - reference.
        status: Of the reference's solve.
    """

    indices: Int[Array, " worst"]
    model_error: Float[Array, " worst"]
    solver_error: Float[Array, " worst"]
    verified_error: Float[Array, " worst"]
    status: Int[Array, " worst"]

    @property
    def trusted(self) -> Bool[Array, " worst"]:
        """Whether the solver's own error is under a tenth of the model's."""
        return self.solver_error <= 0.1 * self.model_error


def verify(
    oracle: AbstractOracle,
    result: AttackResult,
    *,
    worst: int = 4,
    reference: AbstractOracle | None = None,
    output_scale: PyTree = None,
) -> Verification:
    """Solves an attack's worst inputs again, on a grid twice as fine and with smaller steps.

    Args:
        oracle: The attack's oracle.
        result: The attack's result.
        worst: How many samples to check. Failed ones come last.
        reference: The more accurate solver, with the oracle's shapes. The default is
            `oracle.refined()`, which the built-in oracles have.
        output_scale: The attack's, if it had one.
    """
    check_count("worst", worst)
    reference = oracle.refined() if reference is None else reference
    if reference is None:
        raise ValueError(
            f"This {type(oracle).__name__} cannot refine itself. Pass a more accurate oracle with "
            "the same shapes as `reference`."
        )
    indices = jnp.argsort(-result.error)[:worst]
    cases = trees.take((result.inputs, result.predictions, result.labels), indices)
    shared = (reference, trees.parameters(output_scale))
    errors = map_samples(_compare, shared, *cases, chunk_size=1)
    return Verification(indices, result.error[indices], *errors)


def _compare(
    shared: tuple[AbstractOracle, PyTree], x: PyTree, prediction: PyTree, label: PyTree
) -> tuple[Array, Array, Array]:
    reference, scale = shared
    solution = checked_solve(reference, x)
    _, truth = reference.split(x, solution.value)
    solver, model = (norm(residual(y, truth, scale)) for y in (label, prediction))
    return solver, model, solution.status
