"""Unrolling a model or a solver, against plain loops and closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import oracle_adv as oa
from oracle_adv.oracles.trajectory import Trajectory

ONES = np.ones((2, 3), np.float32)


@pytest.mark.parametrize(
    ("state", "step", "feedback", "expected"),
    [
        (ONES, lambda u: 2 * u, None, 8),
        ({"u": ONES, "rate": np.float32(2)}, lambda s: s["rate"] * s["u"], None, 8),
        ({"u": ONES, "force": ONES}, lambda s: {"u": s["u"] + s["force"]}, None, 4),
        (ONES, lambda s: s[0] + s[1], "channels", 4),
        (ONES, lambda s: s[:1] + s[1:], "channels", 4),
        (ONES, lambda s: s[0] + s[1], "window", 5),
        (ONES, lambda change: change, lambda state, change: state + change, 4),
    ],
)
def test_an_output_makes_the_next_state(state, step, feedback, expected):
    (last,) = jax.tree.leaves(oa.Recurrent(step, 3, feedback=feedback)(state))
    np.testing.assert_array_equal(last, expected)


def test_an_output_that_fits_two_parts_is_refused():
    with pytest.raises(ValueError, match="several parts"):
        oa.Recurrent(lambda state: state["u"], 3)({"u": ONES, "force": ONES})


@pytest.mark.parametrize("steps", [3, 23])
def test_the_gradient_of_a_trajectory_is_the_chain_rule(steps):
    x = np.float32([0.5, 1.0])
    outputs, pullback = Trajectory(oa.FunctionOracle(jnp.sin), steps).vjp(x)
    states = [np.float64(x)]
    for _ in range(steps):
        states.append(np.sin(states[-1]))
    np.testing.assert_allclose(outputs, states[1:], rtol=1e-5)
    expected = np.cumprod(np.cos(states[:-1]), axis=0).sum(0)
    np.testing.assert_allclose(pullback(jnp.ones_like(outputs)), expected, rtol=1e-4)


def test_a_trajectory_keeps_the_status_of_its_first_failure():
    def step(x):
        return 2 * x, jnp.where(x[0] < 3, int(oa.Status.OK), int(oa.Status.UNSTABLE))

    trajectory = Trajectory(oa.FunctionOracle(step, has_status=True), 5)
    assert trajectory.explain(np.float32([1.0])) == "UNSTABLE. Step 3 failed."


def test_what_a_gradient_keeps_grows_with_the_root_of_the_horizon():
    def kept(steps):
        model = oa.Recurrent(lambda u: jnp.sin(jnp.tanh(u)), steps)
        pullback = jax.eval_shape(lambda u: jax.vjp(model, u)[1], jnp.ones(1000, jnp.float32))
        return sum(leaf.size for leaf in jax.tree.leaves(pullback))

    assert kept(1600) <= 4.1 * kept(100) <= 4.1 * 12 * 1000
