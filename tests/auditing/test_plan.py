import math

import jax.numpy as jnp
import numpy as np
from helpers import compilations

import oracle_adv as oa
from oracle_adv.attacks.driver import plan_search, run_search
from oracle_adv.auditing.plan import FEWEST_ATTACKED, Costs, Plan, make_plan
from oracle_adv.oracles.error_operator import ErrorOperator, prepare_operator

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


def test_a_search_that_is_stopped_takes_the_first_steps_of_the_whole_one(key):
    xs = np.float32([[0.3, -0.2, 0.9]])
    error = prepare_operator(ErrorOperator(jnp.tanh, oa.FunctionOracle(jnp.sin)), xs)
    search = plan_search(error, oa.Discrepancy(), oa.Adaptive(), size=3, steps=12, history=True)

    def run(steps):
        stopped, radii = search.stopping_after(steps), np.float32([0.5])
        result = run_search(
            stopped, oa.LpBall(0.5), xs, radii, key[None], None, chunk_size=1, devices=None
        )
        assert result.ok.all() and result.num_solves[0] == stopped.most_solves(warm_start=False)
        return result

    whole = run(12)
    with compilations() as compiled:
        brief = run(3)
    assert not compiled and brief.num_solves[0] == 4
    assert np.array_equal(brief.history.error[0, :3], whole.history.error[0, :3])
