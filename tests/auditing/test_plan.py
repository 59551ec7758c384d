import math

import numpy as np

from oracle_adv.auditing.plan import FEWEST_ATTACKED, Costs, Plan, make_plan

COSTS = Costs(screening=20, attack=50, shortest_attack=6, later=100)


def test_without_a_limit_everything_is_planned():
    plan = make_plan(COSTS, available=math.inf, num_inputs=100, samples=32)
    assert plan == Plan(screened=100, attacked=32, attack_solves=None, solves=2000 + 32 * 150)


def test_the_search_fits_and_what_a_pass_needs_comes_first():
    for available in np.unique(np.geomspace(6, 1e4, 200).astype(int)):
        plan = make_plan(COSTS, available=available, num_inputs=100, samples=32)
        attack = plan.attack_solves or COSTS.attack
        assert plan.attacked >= 1 and attack >= COSTS.shortest_attack
        assert plan.screened * COSTS.screening + plan.attacked * attack <= available
        is_whole = plan.screened == 100 and plan.attacked >= FEWEST_ATTACKED and attack == 50
        assert is_whole == (available >= 100 * 20 + FEWEST_ATTACKED * 50)
