"""Attacks over a range of radii."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree

from ..attacks.driver import attack
from ..attacks.result import AttackResult
from ..constraints.product import Constraints, as_constraint
from ..core import trees
from ..core.arguments import check_positive
from ..execution.tracing import trace_scope
from ..oracles.protocol import AbstractOracle
from .statistics import PowerLaw, power_law_fit


@dataclasses.dataclass(frozen=True)
class BudgetSweep:
    """The result of [`budget_sweep`][oracle_adv.budget_sweep]: one attack for each radius.

    Attributes:
        radii: The radii, in increasing order.
        results: The [`AttackResult`][oracle_adv.AttackResult] at each radius.
    """

    radii: tuple[float, ...]
    results: tuple[AttackResult, ...]

    @property
    def ok(self) -> Bool[np.ndarray, " batch"]:
        """The samples whose attack succeeded at every radius. Means are over these."""
        return np.all([result.ok for result in self.results], axis=0)

    @property
    def loss_increase(self) -> Float[np.ndarray, " radii"]:
        """The mean rise of ||F - G||^2 / 2 at each radius."""
        if not self.ok.any():
            return np.full(len(self.results), np.nan)
        rises = np.array([result.loss_increase for result in self.results], float)
        return rises[:, self.ok].mean(axis=1)

    @property
    def can_fit(self) -> bool:
        """Whether the error rose at two or more positive radii, as `fit` needs."""
        radii = np.asarray(self.radii)
        rises = self.loss_increase
        return len(np.unique(radii[(radii > 0) & (rises > 0) & np.isfinite(rises)])) > 1

    @property
    def fit(self) -> PowerLaw:
        """The power law of `loss_increase` in the radius. For small radii its exponent is 1."""
        return power_law_fit(self.radii, self.loss_increase)


@trace_scope()
def budget_sweep(
    model: Callable,
    oracle: AbstractOracle,
    xs: PyTree,
    constraint: Constraints,
    radii: Sequence[float],
    *,
    key: PRNGKeyArray,
    **options: Any,
) -> BudgetSweep:
    """Attacks the same inputs at several radii, to show how the worst error grows with the radius.

    It costs one [`attack`][oracle_adv.attack] for each radius, and all of them share one
    compilation. With the default objective and rule, a sample keeps the result of a smaller radius
    where that is worse, so its error never falls as the radius grows.

    Example:
        ```python
        oracle = oa.FunctionOracle(lambda x: x)
        xs = np.array([[3.0, 4.0]])
        sweep = oa.budget_sweep(
            lambda x: 2 * x, oracle, xs, oa.LpBall(1.0), radii=[1, 2], key=jax.random.key(0)
        )
        print([round(float(result.error[0]), 2) for result in sweep.results])  # -> [6.0, 7.0]
        ```

    Args:
        model: The surrogate: any callable that maps one input, with no batch axis, to one output.
        oracle: The solver that you trust, such as a [`FunctionOracle`][oracle_adv.FunctionOracle]
            or an [`ExternalOracle`][oracle_adv.ExternalOracle].
        xs: Clean inputs, with the batch on the leading axis.
        constraint: The shape of the set of allowed inputs. Its own radius is not used. For a
            pytree of constraints, `radii` are factors on their own radii.
        radii: The radii to attack at, in any order.
        key: One random key, or one for each sample.
        **options: The keywords of [`attack`][oracle_adv.attack].

    Returns:
        The attack at each radius, smallest first, and a power law that is fitted to them.
    """
    constraint = as_constraint(constraint)
    check_positive("radii", np.asarray(radii), or_zero=True)
    if np.ndim(radii) != 1 or not len(radii):
        raise ValueError(f"`radii` must be a list of numbers, but is {radii!r}.")
    radii = sorted(map(float, radii))
    results = [
        attack(model, oracle, xs, constraint.with_radius(radius), key=key, **options)
        for radius in radii
    ]
    if options.get("objective") is None and options.get("rule") is None:
        results = jax.device_put(never_falling(results))
    return BudgetSweep(tuple(radii), tuple(results))


def never_falling(results: Sequence[AttackResult]) -> list[AttackResult]:
    """Takes each sample from a smaller radius's attack where that found a larger objective.

    The results must be in order of increasing radius. Unless they are traced, this works in NumPy
    and returns NumPy arrays, so that nothing is compiled.
    """
    if not trees.is_traced(results):
        results = jax.device_get(results)
    return list(itertools.accumulate(results, _keep_larger))


def _keep_larger(smaller_radius: AttackResult, result: AttackResult) -> AttackResult:
    keep = smaller_radius.ok & result.ok & (smaller_radius.objective > result.objective)
    numpy = jnp if isinstance(keep, jax.Array) else np

    def choose(kept: Array, new: Array) -> Any:
        return numpy.where(keep.reshape(-1, *[1] * (new.ndim - 1)), kept, new)

    best = jax.tree.map(choose, smaller_radius, result)
    # The counts are those of the attack at this radius, whichever point it ends up with.
    return trees.replace(best, num_solves=result.num_solves, num_rejected=result.num_rejected)
