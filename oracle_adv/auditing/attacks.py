"""The stages of an audit that search: screening, the full attack, and the smaller radii."""

import dataclasses
from collections.abc import Callable, Mapping

import numpy as np
from jaxtyping import Int

from ..attacks.result import AttackResult
from ..core import trees
from ..core.status import Status
from ..metrics.scores import Cases, Judge, worst_of_each
from ..metrics.sweep import BudgetSweep, never_falling
from . import gradient_search as searching
from .gradient_search import Searches
from .limits import Limits
from .sampling import Design, sample_changes
from .setup import Indices, Setup

SMALLER_BUDGETS = (1 / 2, 1 / 4, 1 / 8)  # The sweep's other radii, as shares of the constraint's.


@dataclasses.dataclass(frozen=True)
class Screening:
    """What a brief search around many inputs found for one model, in the order of the inputs.

    Attributes:
        random: The worst random change of each input.
        worst: The worst of those and of the brief attacks.
        status: `OK` where every brief attack was able to search.
    """

    random: Cases
    worst: Cases
    status: Int[np.ndarray, " samples"]


@dataclasses.dataclass(frozen=True)
class Sweep:
    """One model's attacks at each radius, smallest first.

    Attributes:
        attacks: The results. Each sample has the worst point of any radius so far.
        cases: Those points, scored.
    """

    attacks: BudgetSweep
    cases: tuple[Cases, ...]


def most_promising(cases: Mapping[str, Cases], among: Indices) -> Indices:
    """Some inputs in order of their errors. The models take turns to name their next worst."""
    rankings = [among[found.at(among).scores.worst_first()] for found in cases.values()]
    in_turn = np.stack(rankings, axis=1).ravel()
    return np.array(list(dict.fromkeys(in_turn)), among.dtype)


def screen(
    setup: Setup,
    limits: Limits,
    judge: Judge,
    design: Design,
    searches: Mapping[str, Searches],
    samples: Indices,
    *,
    solves_per_input: int,
    reserve: int,
) -> dict[str, Screening]:
    """Tries random changes and brief attacks on the inputs in turn, until `reserve` is left."""

    def screen_batch(batch: Indices) -> dict[str, Screening]:
        random = sample_changes(setup, limits, judge, design, batch)
        return {
            name: attack_briefly(setup, limits, judge, searches[name], random[name])
            for name in setup.models
        }

    parts = _in_batches(setup, limits, screen_batch, samples, solves_per_input, reserve=reserve)
    if not parts:
        return {}
    return {name: _join_screenings([part[name] for part in parts]) for name in setup.models}


def attack_briefly(
    setup: Setup, limits: Limits, judge: Judge, searches: Searches, random: Cases
) -> Screening:
    """Adds one model's brief attacks to the random changes of some inputs."""
    worst, status = random, np.zeros(len(random.sample), np.int32)
    for search in searches.brief:
        result = searching.run(setup, limits, search, random.sample, stage="screening")
        worst = worst_of_each(worst, searching.as_cases(judge, random.sample, result))
        # A model that overflows is a finding, and no failure of the search.
        failed = (status == Status.OK) & (result.status != Status.MODEL_NONFINITE)
        status = np.where(failed, result.status, status)
    return Screening(random=random, worst=worst, status=status)


def _join_screenings(parts: list[Screening]) -> Screening:
    joined = trees.concatenate([(part.random, part.worst, part.status) for part in parts])
    random, worst, status = trees.take(joined, np.argsort(joined[0].sample))
    return Screening(random=random, worst=worst, status=status)


def attack_in_full(
    setup: Setup,
    limits: Limits,
    searches: Mapping[str, Searches],
    worst: Mapping[str, Cases],
    samples: Indices,
) -> tuple[Indices, dict[str, AttackResult]]:
    """Goes on from the worst case so far of these inputs, for as many as there is time for.

    Returns:
        The inputs that were attacked, in increasing order, and each model's results for them.
    """

    def attack_batch(batch: Indices) -> tuple[Indices, dict[str, AttackResult]]:
        results = {}
        for name, found in worst.items():
            start = found.at(batch).inputs
            search = searches[name].full
            results[name] = searching.run(
                setup, limits, search, batch, stage="the attack", init=start
            )
        return batch, results

    solves = searching.count_solves(*(each.full for each in searches.values()))
    parts = _in_batches(setup, limits, attack_batch, samples, solves, always_one=True)
    attacked, results = trees.concatenate(parts)
    return trees.take((attacked, results), np.argsort(attacked))


def sweep_radii(
    setup: Setup,
    limits: Limits,
    judge: Judge,
    searches: Mapping[str, Searches],
    samples: Indices,
    full: Mapping[str, AttackResult],
) -> dict[str, Sweep]:
    """Attacks the same inputs at each smaller radius that fits, if there are gradient searches."""
    solves = len(samples) * searching.count_solves(*(each.sweep for each in searches.values()))
    by_share = {name: {1.0: full[name]} for name in setup.models}
    for share in SMALLER_BUDGETS if searches else ():
        stage = f"the attack at {100 * share:g}% of the budget"
        if _mean_radius(setup, share) == 0 or not limits.start_stage(stage, solves, compiles=False):
            continue
        for name, results in by_share.items():
            search = searches[name].sweep
            results[share] = searching.run(setup, limits, search, samples, stage=stage, share=share)

    sweeps = {}
    for name, results in by_share.items():
        shares = sorted(results)
        attacks = never_falling([results[share] for share in shares])
        radii = tuple(_mean_radius(setup, share) for share in shares)
        sweeps[name] = Sweep(
            attacks=BudgetSweep(radii=radii, results=tuple(attacks)),
            cases=tuple(searching.as_cases(judge, samples, result) for result in attacks),
        )
    return sweeps


def _mean_radius(setup: Setup, share: float) -> float:
    """The radius that the sweep lists for a share of the constraint's."""
    return float(setup.share_of(np.mean(setup.radii, dtype=float), share))


def _in_batches[T](
    setup: Setup,
    limits: Limits,
    work: Callable[[Indices], T],
    samples: Indices,
    solves_per_input: int,
    *,
    reserve: int = 0,
    always_one: bool = False,
) -> list[T]:
    """Does some work on one batch of inputs after another, for as long as the clock allows.

    Args:
        setup: Gives the size of a batch.
        limits: Learns the speed of the work.
        work: A function of one batch.
        samples: The inputs, most important first.
        solves_per_input: The most solves that the work takes for each.
        reserve: The solves to leave time for.
        always_one: Whether to do the first batch however little time is left.
    """
    at_once = setup.samples_at_once(timed=limits.is_timed)
    results: list[T] = []
    for first in range(0, len(samples), at_once):
        batch = samples[first : first + at_once]
        solves = len(batch) * solves_per_input
        is_required = always_one and not results
        if limits.is_timed and not is_required and solves + reserve > limits.solves_left():
            break
        start = limits.seconds
        results.append(work(batch))
        limits.note_speed(limits.seconds - start, solves)
    return results
