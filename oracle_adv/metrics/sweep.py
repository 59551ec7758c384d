"""Attacks over a range of budgets."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Float, PRNGKeyArray, PyTree

from ..attacks.driver import attack
from ..attacks.result import AttackResult
from ..constraints.protocol import AbstractConstraint
from ..core import trees
from ..core.arguments import check_positive, check_type
from ..oracles.protocol import AbstractOracle
from .statistics import PowerLaw, power_law_fit


@dataclasses.dataclass(frozen=True)
class BudgetSweep:
    """One attack for each radius, smallest first.

    Attributes:
        radii: The budgets.
        results: The attack at each.
    """

    radii: tuple[float, ...]
    results: tuple[AttackResult, ...]

    @property
    def ok(self) -> np.ndarray:
        """The samples whose attack succeeded at every radius. Means are over these."""
        return np.all([result.ok for result in self.results], axis=0)

    @property
    def loss_increase(self) -> Float[np.ndarray, " radii"]:
        """The mean rise of ||F - G||^2 / 2 at each radius."""
        rises = np.array([result.loss_increase for result in self.results], float)[:, self.ok]
        return rises.mean(axis=1) if self.ok.any() else np.full(len(rises), np.nan)

    @property
    def fit(self) -> PowerLaw:
        """The power law of that against the radius. Its exponent tends to 1 for small radii."""
        return power_law_fit(self.radii, self.loss_increase)


def budget_sweep(
    model: Callable,
    oracle: AbstractOracle,
    xs: PyTree,
    constraint: AbstractConstraint,
    radii: Sequence[float],
    *,
    key: PRNGKeyArray,
    **options: Any,
) -> BudgetSweep:
    """Attacks the same inputs at several budgets, with one compilation.

    With the default objective and rule, a sample keeps a smaller budget's result where that is
    larger, so its error never falls as the budget grows.

    Args:
        model: Any callable on one sample.
        oracle: The solver.
        xs: Clean inputs, with the batch on the leading axis.
        constraint: Its own radius is not used.
        radii: The budgets.
        key: One key, or one per sample.
        **options: The keywords of [`attack`][oracle_adv.attack].
    """
    check_type("constraint", constraint, AbstractConstraint, "LpBall(0.5)")
    check_positive("radii", radii, or_zero=True)  # pyright: ignore
    if np.ndim(radii) != 1 or not len(radii):
        raise ValueError(f"`radii` must be a list of numbers, but is {radii!r}.")
    radii = sorted(map(float, radii))
    results = [
        attack(model, oracle, xs, constraint.with_radius(radius), key=key, **options)
        for radius in radii
    ]
    if options.get("objective") is None and options.get("rule") is None:
        results = never_falling(results)
    return BudgetSweep(tuple(radii), tuple(results))


def never_falling(results: Sequence[AttackResult]) -> list[AttackResult]:
    """Takes each sample from a smaller budget's attack where that found a larger error."""
    return list(itertools.accumulate(results, _keep_larger))


@eqx.filter_jit
def _keep_larger(earlier: AttackResult, result: AttackResult) -> AttackResult:
    larger = earlier.ok & result.ok & (earlier.error > result.error)
    best = jax.vmap(trees.where)(larger, earlier, result)
    return trees.replace(best, num_solves=result.num_solves, num_rejected=result.num_rejected)
