"""The stages of an audit that attack: at the whole radius, and then at smaller ones."""

import dataclasses
import math
from collections.abc import Callable, Mapping

import jax
import numpy as np

from ..attacks.driver import attack
from ..attacks.result import AttackResult
from ..core import trees
from ..metrics.sweep import BudgetSweep, never_falling
from ..oracles.protocol import prepare
from .limits import Limits
from .plan import SMALLER_BUDGETS, Plan, plan_attacks
from .setup import Indices, Setup


@dataclasses.dataclass(frozen=True)
class Attacks:
    """Each model's attack at the whole radius.

    Attributes:
        plan: The length of each attack, and the costs of the later stages.
        batches: The inputs of each call of `attack`, as indices, in the order of the calls.
        results: Each model's results, with the samples in the order of `indices`.
    """

    plan: Plan
    batches: list[Indices]
    results: Mapping[str, AttackResult]

    @property
    def indices(self) -> Indices:
        """The inputs that were attacked, in increasing order."""
        return np.sort(np.concatenate(self.batches))


def attack_at_full_radius(
    setup: Setup,
    limits: Limits,
    candidates: Indices,
    *,
    steps: int | None,
    shifted_inputs: int,
) -> Attacks:
    """Attacks as many of the candidates as the limits allow, first ones first.

    The first batch is always attacked, however little time is left.
    """
    prepare(setup.oracle, setup.xs)  # After the checks, failures must again name rows of `xs`.
    plan = plan_attacks(
        limits,
        max_samples=len(candidates),
        steps=steps,
        num_models=len(setup.models),
        has_vjp=all(setup.has_vjp.values()),
        shifted_inputs=shifted_inputs,
    )
    at_once = setup.samples_at_once(timed=math.isfinite(limits.max_seconds))
    batches: list[Indices] = []
    durations: list[float] = []
    parts: dict[str, list[AttackResult]] = {name: [] for name in setup.models}
    for batch in np.split(candidates[: plan.samples], range(at_once, plan.samples, at_once)):
        if durations and limits.seconds + _next_duration(durations) > limits.max_seconds:
            break
        start = limits.seconds
        for name, model in setup.models.items():
            result = _attack(setup, limits, plan, model, batch, share=1, stage="the attack")
            parts[name].append(result)
        batches.append(batch)
        durations.append(limits.seconds - start)

    solves = [len(setup.models) * len(batch) * plan.costs.attack for batch in batches]
    _update_speed(limits, durations, solves)
    left_out = len(candidates) - sum(map(len, batches))
    if left_out:
        limits.skipped.append(f"the attack on {left_out} of {len(candidates)} inputs")
    results = {name: _join(parts[name], batches) for name in setup.models}
    return Attacks(plan=plan, batches=batches, results=results)


def sweep_radii(setup: Setup, limits: Limits, attacks: Attacks) -> dict[str, BudgetSweep]:
    """Repeats the attacks at each smaller radius that fits, and returns each model's sweep."""
    solves = len(setup.models) * len(attacks.indices) * attacks.plan.costs.attack
    by_share = {name: {1.0: result} for name, result in attacks.results.items()}
    for share in SMALLER_BUDGETS:
        stage = f"the attack at {100 * share:g}% of the budget"
        if _mean_radius(setup, share) == 0 or not limits.start_stage(stage, solves, compiles=False):
            continue
        for name, model in setup.models.items():
            parts = [
                _attack(setup, limits, attacks.plan, model, batch, share=share, stage=stage)
                for batch in attacks.batches
            ]
            by_share[name][share] = _join(parts, attacks.batches)
    return {name: _as_sweep(setup, results) for name, results in by_share.items()}


def _attack(
    setup: Setup,
    limits: Limits,
    plan: Plan,
    model: Callable,
    indices: Indices,
    *,
    share: float,
    stage: str,
) -> AttackResult:
    """Attacks one model at some inputs, within a share of each input's radius."""
    radii = share * setup.radii[indices]
    if setup.constraint.discrete:
        radii = np.floor(radii)
    result = attack(
        model,
        setup.oracle,
        setup.inputs_at(indices),
        setup.constraint.with_radius(radii),
        key=setup.keys_at(indices),
        steps=plan.steps,
        max_solves=plan.max_solves,
        output_scale=setup.output_scale,
        history=True,
        chunk_size=setup.chunk_size,
        devices=setup.devices,
    )
    result = jax.device_get(result)
    limits.record(stage, result.num_solves.sum())
    return result


def _next_duration(durations: list[float]) -> float:
    """The seconds to expect of the next batch. About half of the first one's was compilation."""
    return durations[0] / 2 if len(durations) == 1 else durations[-1]


def _update_speed(limits: Limits, durations: list[float], solves: list[int]) -> None:
    """The second batch gives the time of a solve. What the first took beyond that was compiling."""
    if len(durations) > 1:
        limits.seconds_per_solve = durations[1] / solves[1]
    limits.compile_seconds = max(durations[0] - limits.seconds_per_solve * solves[0], 0)


def _join(parts: list[AttackResult], batches: list[Indices]) -> AttackResult:
    """The results of all batches as one, in the order of the inputs."""
    return trees.take(trees.concatenate(parts), np.argsort(np.concatenate(batches)))


def _mean_radius(setup: Setup, share: float) -> float:
    """The radius that the sweep lists for a share of the constraint's."""
    radius = share * float(np.mean(setup.radii))
    return math.floor(radius) if setup.constraint.discrete else radius


def _as_sweep(setup: Setup, by_share: Mapping[float, AttackResult]) -> BudgetSweep:
    shares = sorted(by_share)
    return BudgetSweep(
        radii=tuple(_mean_radius(setup, share) for share in shares),
        results=tuple(never_falling([by_share[share] for share in shares])),
    )
