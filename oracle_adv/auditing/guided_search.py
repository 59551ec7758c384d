"""The audit's search where there is no gradient: guided by a stand-in, and stopped once it decides.

A *round* solves one point at each input of a batch. The first batch holds the most promising
inputs, and teaches the stand-in. The stand-in then screens all others. The most promising of all
get further rounds until the model fails, the search levels off, or a limit is reached.
"""

import math
from collections.abc import Mapping

import numpy as np

from ..report.findings import Ending, SearchEnd
from .attacks import most_promising
from .clean import Clean
from .limits import Limits
from .plan import Costs, make_plan, plan_attacks, solves_to_pass
from .pursuit import Pursuit
from .sampling import Design, design_changes
from .search import Searched, left_out
from .setup import Indices, Setup
from .stages import NUM_VERIFIED, count_free_directions
from .stopping import (
    FEW_DIRECTIONS,
    FEWEST_ROUNDS,
    MARGIN,
    MARGIN_IN_FEW_DIRECTIONS,
    ROUNDS_WITHOUT_LIMIT,
    Stopping,
)
from .stored import key_for_models

SCREENING_ROUNDS = 5  # The clean input, a random change, and three that the stand-in chooses.
_SCREENED_AT_ONCE = 32
_LEG = 16  # The rounds between two looks at whether the search has levelled off.
_RANDOM_IN_LEG = 4


def guided_search(
    setup: Setup,
    limits: Limits,
    clean: Clean,
    *,
    max_error: float | None,
    samples: int,
    solves_per_input: int,
    free_entries: int,
) -> Searched:
    """Screens every input that the limits leave room for, and pursues the most promising.

    Args:
        setup: The models, the oracle and the inputs.
        limits: The audit's limits.
        clean: What the clean inputs showed.
        max_error: The limit on the error, or `None`.
        samples: The most inputs to attack in full.
        solves_per_input: The most points to solve at each of those.
        free_entries: How many entries of an input the constraint lets move.
    """
    calls_before, num_inputs = limits.calls, len(clean.solved)
    stopping = _stopping_rule(setup, clean, max_error, solves_per_input)
    key = key_for_models(setup.keys_at(0), clean)
    pursuits = {name: Pursuit(name, setup, limits, clean, stopping, key) for name in setup.models}
    costs, wanted = _costs(len(pursuits)), min(samples, num_inputs)
    verified = NUM_VERIFIED * len(pursuits)

    with limits.reserving(verified):
        plan = make_plan(
            costs, available=max(limits.solves_left(), 0), num_inputs=num_inputs, samples=samples
        )
        limits.expect(plan.solves)
        ranking = most_promising(clean.cases, clean.solved)[: max(plan.screened, plan.attacked)]
        at_once = max(_SCREENED_AT_ONCE, setup.solver_workers)
        screened = _screen(pursuits, _batches(ranking, plan.attacked, at_once))

        worst = {name: pursuit.worst for name, pursuit in pursuits.items()}
        is_over = all(pursuit.has_failed for pursuit in pursuits.values())
        if len(ranking) > plan.attacked and not is_over:
            plan = plan_attacks(costs, max(limits.solves_left(), 0), samples=wanted)
        attacked = np.sort(most_promising(worst, clean.solved)[: plan.attacked])
        design = design_changes(
            free_entries=free_entries, num_inputs=num_inputs, discrete=setup.constraint.discrete
        )
        _pursue(pursuits, limits, design, attacked, stopping.most_rounds)

    ends = {name: _end_of(pursuit, stopping) for name, pursuit in pursuits.items()}
    gaps = []
    if not all(pursuit.has_failed for pursuit in pursuits.values()):
        limits.skipped += left_out(screened, num_inputs, len(attacked), wanted)
        gaps = clean.screening_gaps(screened, setup.num_inputs) + plan.attack_gaps(wanted)
        to_pass = solves_to_pass(costs, num_inputs=setup.num_inputs, samples=samples) + verified
        unsolved = setup.num_inputs - len(next(iter(worst.values())).sample)
        calls_to_pass = calls_before + limits.calls_for(to_pass + unsolved)
        if calls_to_pass > limits.max_solves:
            gaps.append(f"A search that can pass takes at least {calls_to_pass:,} solves.")
    return Searched(
        searches={},
        random_changes=max(pursuit.num_random for pursuit in pursuits.values()),
        screenings={
            name: found for name, each in pursuits.items() if (found := each.screening) is not None
        },
        attacked=attacked,
        attacks={name: pursuit.result() for name, pursuit in pursuits.items()},
        worst={name: pursuit.worst for name, pursuit in pursuits.items()},
        ends=ends,
        gaps=tuple(gaps),
    )


def _stopping_rule(
    setup: Setup, clean: Clean, max_error: float | None, solves_per_input: int
) -> Stopping:
    directions = count_free_directions(setup, clean.solved[0], up_to=FEW_DIRECTIONS)
    if max_error is None:
        solves_per_input = min(solves_per_input, ROUNDS_WITHOUT_LIMIT)
    return Stopping(
        max_error=max_error,
        resolution=clean.resolution,
        margin=MARGIN_IN_FEW_DIRECTIONS if directions <= FEW_DIRECTIONS else MARGIN,
        most_rounds=solves_per_input,
    )


def _costs(num_models: int) -> Costs:
    """A search seldom levels off at the first look, so a plan leaves room for as much again."""
    return Costs(
        screening=num_models * (SCREENING_ROUNDS - 1),
        attack=num_models * FEWEST_ROUNDS,
        shortest_attack=num_models * SCREENING_ROUNDS,
        later=num_models * FEWEST_ROUNDS,
    )


def _batches(ranking: Indices, first: int, at_once: int) -> list[Indices]:
    """The first so many inputs, and then the others in batches of about equal size."""
    rest = ranking[first:]
    others = np.array_split(rest, math.ceil(len(rest) / at_once)) if len(rest) else []
    return [np.sort(batch) for batch in (ranking[:first], *others)]


def _screen(pursuits: Mapping[str, Pursuit], batches: list[Indices]) -> int:
    """Gives each batch a few rounds, and returns the number of inputs that had them all."""
    screened = 0
    for batch in batches:
        going_on = [pursuit for pursuit in pursuits.values() if not pursuit.has_failed]
        for pursuit in going_on:
            pursuit.screen(batch, SCREENING_ROUNDS)
        if not going_on or any(pursuit.is_out_of_room for pursuit in going_on):
            break
        screened += len(batch)
    return screened


def _pursue(
    pursuits: Mapping[str, Pursuit],
    limits: Limits,
    design: Design,
    attacked: Indices,
    most_rounds: int,
) -> None:
    """The models take turns, so that a limit leaves none of them unsearched."""
    for pursuit in pursuits.values():
        pursuit.turn_to(attacked)
    going_on = list(pursuits.values())
    for start in range(0, most_rounds, _LEG):
        end = min(start + _LEG, most_rounds)
        limits.expect(len(going_on) * len(attacked) * max(FEWEST_ROUNDS - start, 2 * _LEG))
        for pursuit in going_on:
            if start:
                pursuit.wander(design, min(start + _RANDOM_IN_LEG, end))
            pursuit.climb(end)
        going_on = [each for each in going_on if not (each.is_decided or each.is_out_of_room)]
        if not going_on:
            return


def _end_of(pursuit: Pursuit, stopping: Stopping) -> SearchEnd:
    if pursuit.has_failed:
        ending = Ending.FAULT
    elif pursuit.failed_share > 1 / 2:
        ending = Ending.SOLVER_FAILED
    elif pursuit.has_levelled_off:
        ending = Ending.LEVELLED_OFF
    else:
        ending = Ending.CUT_SHORT if pursuit.is_out_of_room else Ending.STILL_RISING
    return SearchEnd(ending=ending, margin=stopping.margin, rounds=pursuit.rounds)
