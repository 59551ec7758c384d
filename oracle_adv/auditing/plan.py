"""What each stage of an audit costs in solves, and how many attacks the limits leave room for."""

import dataclasses

import numpy as np

from ..attacks.driver import DEFAULT_DIRECTIONS, DEFAULT_ESTIMATE_SOLVES, DEFAULT_STEPS
from ..core.errors import Argument, ArgumentError
from ..metrics.differences import TRIALS
from ..metrics.svd import Lanczos
from .limits import Limits

SMALLER_BUDGETS = (1 / 2, 1 / 4, 1 / 8)  # The sweep's other radii, as shares of the constraint's.
NUM_VERIFIED = 4  # Each model's worst cases that are solved again more accurately.
_LANCZOS_STEPS = 16
LANCZOS = Lanczos(tolerance=0.02, max_steps=_LANCZOS_STEPS)
METRIC_DIRECTIONS = 24  # The directions that the local metrics probe where there is no VJP.

_MIN_SAMPLES = 4  # Sooner than attack fewer than this, a tight limit leaves out later stages.
_SOLVES_OUTSIDE_STEPS = 2  # An attack may solve its clean input and its result separately.
_MIN_SOLVES_WITH_VJP = 6  # The shortest attack that is worth running.
_MIN_SOLVES_WITHOUT_VJP = 20


@dataclasses.dataclass(frozen=True)
class Costs:
    """The most solves that each stage takes, for one model at one input.

    Attributes:
        attack: Of one attack, at any radius.
        jacobian_error: Of the Jacobian-error norm.
        spectral_norm: Of the spectral norm.
    """

    attack: int
    jacobian_error: int
    spectral_norm: int

    @property
    def total(self) -> int:
        """The solves of the attacks at all radii, and of both metrics."""
        num_radii = 1 + len(SMALLER_BUDGETS)
        return num_radii * self.attack + self.jacobian_error + self.spectral_norm


@dataclasses.dataclass(frozen=True)
class Plan:
    """How many inputs to attack, and for how long.

    Attributes:
        samples: The number of inputs to attack.
        steps: The `steps` of each attack. `None` leaves them to `attack`.
        max_solves: The `max_solves` of each attack. It is `None` unless a limit shortens them.
        costs: What the stages take at each attacked input.
    """

    samples: int
    steps: int | None
    max_solves: int | None
    costs: Costs


def plan_attacks(
    limits: Limits,
    *,
    max_samples: int,
    steps: int | None,
    num_models: int,
    has_vjp: bool,
    shifted_inputs: int,
) -> Plan:
    """Fits the attacks into what is left of the limits, and tells them the planned total.

    It takes as many samples as all stages have room for, but at least a few. If even the first
    attack on those does not fit, it shortens the attack, and only then takes fewer still.

    Args:
        limits: The audit's limits.
        max_samples: The most inputs to attack.
        steps: The steps that the caller asked for, if any.
        num_models: The number of models.
        has_vjp: Whether the oracle and all the models have a VJP.
        shifted_inputs: The number of inputs in all suites.
    """
    costs = _full_costs(steps, has_vjp)
    solves_per_sample = num_models * costs.total
    available = max(limits.solves_left() - NUM_VERIFIED * num_models, 0)
    samples = int(min(max(available / solves_per_sample, _MIN_SAMPLES), max_samples))
    plan = Plan(samples=samples, steps=steps, max_solves=None, costs=costs)
    if samples * num_models * costs.attack > available:
        plan = _shorten(plan, available, num_models, has_vjp)
        _check_fits(plan, limits, num_models)
        limits.skipped.append(f"the full search: each attack had {plan.max_solves} solves a sample")
    planned = limits.solves + plan.samples * solves_per_sample + shifted_inputs
    limits.planned_solves = min(planned, limits.max_solves)
    return plan


def solves_by_differences(products: int | np.ndarray) -> int | np.ndarray:
    """The most solves that a metric takes at one input, if it estimates this many products J v.

    One is at the input itself. Each product takes two, and so does each trial of a step size.
    """
    return 1 + 2 * (TRIALS + products)


def _full_costs(steps: int | None, has_vjp: bool) -> Costs:
    """The costs when no limit shortens the attack."""
    if has_vjp:
        return Costs(
            attack=(steps or DEFAULT_STEPS) + _SOLVES_OUTSIDE_STEPS,
            jacobian_error=1,
            # Even with a VJP, its products J v may have to be estimated.
            spectral_norm=int(solves_by_differences(_LANCZOS_STEPS)),
        )
    solves_per_step = 1 + DEFAULT_DIRECTIONS
    search = DEFAULT_ESTIMATE_SOLVES if steps is None else steps * solves_per_step
    metric = int(solves_by_differences(METRIC_DIRECTIONS))
    return Costs(attack=search + _SOLVES_OUTSIDE_STEPS, jacobian_error=metric, spectral_norm=metric)


def _shorten(plan: Plan, available: float, num_models: int, has_vjp: bool) -> Plan:
    """Shares the available solves between the attacks at the whole radius."""
    min_solves = _MIN_SOLVES_WITH_VJP if has_vjp else _MIN_SOLVES_WITHOUT_VJP
    samples = int(np.clip(available // (num_models * min_solves), 1, plan.samples))
    solves = max(int(available // (samples * num_models)), min_solves)
    return Plan(
        samples=samples,
        steps=DEFAULT_STEPS if plan.steps is None and has_vjp else plan.steps,
        max_solves=solves,
        costs=dataclasses.replace(plan.costs, attack=solves),
    )


def _check_fits(plan: Plan, limits: Limits, num_models: int) -> None:
    """Every audit needs one attack. That may pass the limit on time, but not the one on solves."""
    solves_per_sample = num_models * plan.costs.attack
    if limits.solves + plan.samples * solves_per_sample > limits.max_solves:
        raise ArgumentError(
            Argument("max_solves", limits.max_solves),
            f" is too few: it takes {limits.solves + solves_per_sample}.",
        )
