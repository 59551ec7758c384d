"""Checking that an attack found the model's faults, and not the solver's."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PyTree

from ..core import trees
from ..core.arguments import check_count
from ..core.norms import norm
from ..execution.chunks import map_samples
from ..execution.tracing import trace_scope
from ..oracles.calls import checked_solve
from ..oracles.error_operator import residual, scale_within_mask
from ..oracles.protocol import AbstractOracle, prepare
from .result import AttackResult


class Verification(eqx.Module):
    """The worst cases of an attack, solved again by a more accurate reference. The worst is first.

    Attributes:
        indices: The samples' positions in the attack's batch.
        model_error: The 2-norm of the model's output minus the oracle's, as the attack gave it.
        solver_error: The 2-norm of the oracle's output minus the reference's: its own error.
        verified_error: The 2-norm of the model's output minus the reference's.
        status: The [`Status`][oracle_adv.Status] code of the reference's solve.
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


@trace_scope()
def verify(
    oracle: AbstractOracle,
    result: AttackResult,
    *,
    worst: int = 4,
    reference: AbstractOracle | None = None,
    output_scale: PyTree = None,
) -> Verification:
    """Solves an attack's worst inputs again, on a grid twice as fine and with smaller steps.

    An attack seeks out any gap between the model and the oracle, also one that comes from the
    oracle's own discretisation. This tells the two apart.

    Args:
        oracle: The oracle that the attack used.
        result: What the attack returned.
        worst: How many samples to check, from the largest error down. Failed ones come last. The
            default is 4.
        reference: The more accurate solver, with the oracle's shapes. The default is
            `oracle.refined()`, which the built-in oracles have.
        output_scale: The `output_scale` of the attack, if it had one. By default nothing is scaled.

    Returns:
        A [`Verification`][oracle_adv.Verification]. Where `trusted` is true, the error that the
        attack found is the model's.

    Example:
        ```python
        oracle, xs, key = oa.FunctionOracle(jnp.sin), np.ones((4, 3), "float32"), jax.random.key(0)
        result = oa.attack(jnp.tanh, oracle, xs, oa.LpBall(0.5), key=key)
        check = oa.verify(oracle, result, reference=oa.ExternalOracle(np.sin, dtype=np.float64))
        print(check.trusted.all())  # -> True
        ```
    """
    check_count("worst", worst)
    if reference is None:
        reference = oracle.refined()
    if reference is None:
        raise ValueError(
            f"This {type(oracle).__name__} cannot refine itself. Pass a more accurate oracle with "
            "the same shapes as `reference`."
        )
    inputs, cases = _worst_cases(result, worst)
    shared = (prepare(reference, inputs), trees.parameters(output_scale))
    return map_samples(_verify_one, shared, inputs, cases, chunk_size=1)


class _Case(eqx.Module):
    """What the attack found for one sample."""

    index: Int[ArrayLike, " *batch"]
    error: Float[Array, " *batch"]
    prediction: PyTree[Array]
    label: PyTree[Array]


def _worst_cases(result: AttackResult, count: int) -> tuple[PyTree[Array], _Case]:
    """The inputs with the largest errors, and what was found for them. NaN sorts last."""
    cases = _Case(
        index=np.arange(len(result.error), dtype=np.int32),
        error=result.error,
        prediction=result.predictions,
        label=result.labels,
    )
    # Concrete results are sorted in NumPy, since JAX would compile each operation on its own.
    numpy = jnp if trees.is_traced(result) else np
    inputs, cases = jax.tree.map(numpy.asarray, (result.inputs, cases))
    order = numpy.argsort(-cases.error, stable=True)
    return trees.take((inputs, cases), order[:count])


def _verify_one(
    shared: tuple[AbstractOracle, PyTree], x: PyTree[Array], case: _Case
) -> Verification:
    reference, output_scale = shared
    solution = checked_solve(reference, x)
    _, truth = reference.split(x, solution.value)
    output_scale = scale_within_mask(reference, output_scale, truth)
    return Verification(
        indices=jnp.asarray(case.index),
        model_error=case.error,
        solver_error=norm(residual(case.label, truth, output_scale)),
        verified_error=norm(residual(case.prediction, truth, output_scale)),
        status=solution.status,
    )
