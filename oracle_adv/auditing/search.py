"""The audit's search along gradients: plan it, screen all inputs, and attack the worst."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from ..attacks.gradients import GradientKind
from ..attacks.result import AttackResult
from ..checking.model import without_derivatives
from ..core.errors import Argument, ArgumentError
from ..core.status import Status
from ..metrics.scores import Cases, worst_of_each
from ..report.findings import Ending, SearchEnd
from .attacks import SMALLER_BUDGETS, Screening, attack_in_full, most_promising, screen
from .clean import Clean
from .gradient_search import Searches, as_cases, count_solves, plan_searches
from .limits import Limits
from .plan import FEWEST_ATTACKED, Costs, Plan, make_plan, plan_attacks, solves_to_pass
from .sampling import design_changes
from .setup import Indices, Setup
from .stages import NUM_VERIFIED, metric_solves

# A search whose gradient is borrowed, or holds something constant, passes only with this margin.
_INEXACT_MARGIN = 3.0


@dataclasses.dataclass(frozen=True)
class Searched:
    """What the search found. Each mapping has an entry for each model.

    Attributes:
        searches: The gradient searches that were run. It is empty after a guided search.
        random_changes: The number of random changes of each screened input.
        screenings: What the screening found. It is empty if the limits left no room for it.
        attacked: The inputs that were attacked in full, in increasing order.
        attacks: The results of those attacks.
        worst: The worst case so far at or around each clean input.
        ends: How the search ended, and the margin that a pass needs.
        gaps: Where a limit cut the search too short for a pass, in sentences.
    """

    searches: Mapping[str, Searches]
    random_changes: int
    screenings: Mapping[str, Screening]
    attacked: Indices
    attacks: Mapping[str, AttackResult]
    worst: Mapping[str, Cases]
    ends: Mapping[str, SearchEnd]
    gaps: tuple[str, ...]

    @property
    def is_guided(self) -> bool:
        """Whether a stand-in guided the search, and not a gradient."""
        return not self.searches


def search(
    setup: Setup,
    limits: Limits,
    clean: Clean,
    *,
    samples: int,
    steps: int | None,
    free_entries: int,
    other_solves: int,
) -> Searched:
    """Screens every input that the limits leave room for, and attacks the most promising in full.

    Args:
        setup: The models, the oracle and the inputs.
        limits: The audit's limits.
        clean: What the clean inputs showed.
        samples: The most inputs to attack in full.
        steps: The steps of each full attack, or `None` for the default.
        free_entries: How many entries of an input the constraint lets move.
        other_solves: The solves of stages that do not depend on the plan, for the progress bar.
    """
    judge, num_inputs = clean.judge, len(clean.solved)
    design = design_changes(
        free_entries=free_entries, num_inputs=num_inputs, discrete=setup.constraint.discrete
    )
    searches = {
        name: plan_searches(setup, judge, model, steps=steps)
        for name, model in setup.models.items()
    }
    costs = _costs(setup, searches, random_changes=len(design.kinds))
    _check_one_attack_fits(limits, costs)
    wanted, verified = min(samples, num_inputs), NUM_VERIFIED * len(setup.models)
    to_pass = solves_to_pass(costs, num_inputs=setup.num_inputs, samples=samples) + verified
    calls_to_pass = limits.calls + limits.calls_for(to_pass)

    def plan_for(solves: float) -> Plan:
        available = max(solves - verified, 0)
        return make_plan(costs, available=available, num_inputs=num_inputs, samples=samples)

    plan = plan_for(limits.solves_left())
    limits.expect(plan.solves + other_solves)
    # The speed is only a guess so far, so the clock ends the screening and not the plan.
    most_screened = plan_for(limits.solves_within_count()).screened
    screenings = screen(
        setup,
        limits,
        judge,
        design,
        searches,
        most_promising(clean.cases, clean.solved)[:most_screened],
        solves_per_input=costs.screening,
        reserve=min(plan.attacked, FEWEST_ATTACKED) * (plan.attack_solves or costs.attack),
    )
    worst = dict(clean.cases)
    for name, screening in screenings.items():
        worst[name] = worst_of_each(worst[name], screening.worst)

    plan = plan_attacks(costs, max(limits.solves_left() - verified, 0), samples=wanted)
    limits.expect(plan.solves + other_solves)
    if plan.attack_solves is not None:
        spare = plan.attack_solves - costs.shortest_attack
        for name, model in setup.models.items():
            solves = searches[name].shortest_solves + spare // len(setup.models)
            most_steps = searches[name].full.steps
            searches[name] = plan_searches(setup, judge, model, steps=most_steps, max_solves=solves)
    candidates = most_promising(worst, clean.solved)[: plan.attacked]
    attacked, attacks = attack_in_full(setup, limits, searches, worst, candidates)
    for name, result in attacks.items():
        worst[name] = worst_of_each(worst[name], as_cases(judge, attacked, result))

    screened = max((len(screening.status) for screening in screenings.values()), default=0)
    limits.skipped += left_out(screened, num_inputs, len(attacked), wanted)
    if plan.attack_solves is not None:
        limits.skipped.append(f"the full search: each input had {plan.attack_solves} solves")
    done = dataclasses.replace(plan, attacked=len(attacked))
    gaps = clean.screening_gaps(screened, setup.num_inputs) + done.attack_gaps(wanted)
    if gaps and calls_to_pass > limits.max_solves:
        gaps.append(f"A search that can pass takes about {calls_to_pass:,} solves.")
    return Searched(
        searches=searches,
        random_changes=len(design.kinds),
        screenings=screenings,
        attacked=attacked,
        attacks=attacks,
        worst=worst,
        ends={name: _end_of(result) for name, result in attacks.items()},
        gaps=tuple(gaps),
    )


def _costs(setup: Setup, searches: Mapping[str, Searches], *, random_changes: int) -> Costs:
    models = searches.values()
    sweep = len(SMALLER_BUDGETS) * count_solves(*(each.sweep for each in models))
    return Costs(
        screening=random_changes + sum(count_solves(*each.brief) for each in models),
        attack=count_solves(*(each.full for each in models)),
        shortest_attack=sum(each.shortest_solves for each in models),
        later=sweep + sum(metric_solves(setup)),
    )


def _check_one_attack_fits(limits: Limits, costs: Costs) -> None:
    """Every audit needs one attack. That may pass the limit on time, but not the one on solves."""
    needed = limits.calls + limits.calls_for(min(costs.attack, costs.shortest_attack))
    if needed > limits.max_solves:
        raise ArgumentError(
            Argument("max_solves", limits.max_solves), f" is too few: it takes {needed}."
        )


def left_out(screened: int, num_inputs: int, attacked: int, wanted: int) -> list[str]:
    """The inputs that a limit kept from the screening and from the attack, in words."""
    stages = []
    if screened < num_inputs:
        stages.append(f"the screening of {num_inputs - screened} of {num_inputs} inputs")
    if attacked < wanted:
        stages.append(f"the attack on {wanted - attacked} of {wanted} inputs")
    return stages


def margin_of(result: AttackResult) -> float:
    """How many times below the limit the error of this gradient search must be, for a pass."""
    return 1.0 if result.gradient is GradientKind.EXACT else _INEXACT_MARGIN


def _end_of(result: AttackResult) -> SearchEnd:
    assert result.history is not None
    return SearchEnd(
        Ending.LAST_STEP, margin=margin_of(result), rounds=result.history.error.shape[1]
    )


def without_flat_derivatives(setup: Setup, searched: Searched) -> Setup | None:
    """The setup without the derivative of each model that had none at some input, if any had."""
    models = dict(setup.models)
    for name, screening in searched.screenings.items():
        if np.any(np.append(screening.status, searched.attacks[name].status) == Status.NO_GRADIENT):
            models[name] = without_derivatives(models[name])
    if all(models[name] is setup.models[name] for name in models):
        return None
    return dataclasses.replace(setup, models=models)
