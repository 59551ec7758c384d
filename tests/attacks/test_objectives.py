import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import NumpyOracle, gap

import oracle_adv as oa

X, START = np.float32([0.3, -0.5, 0.8]), np.float32([0.4, -0.45, 0.6])
ENTRIES = np.float32([[0, 0, 0], [0.4, -0.4, 0.5], [0.3, -0.5, 0.9]])


def model(x):
    return jnp.sin(2 * x) + jnp.roll(x, 1)


def half_square(v):
    return jnp.sum(v**2) / 2


def gap_at(x):
    return model(x) - jnp.tanh(x)


# An objective, the function whose gradient raw steps follow, and solver calls for three steps.
CASES = {
    "L1": (oa.ModelChange(), lambda x: half_square(model(x) - model(X)), (2, 0)),
    "L2": (oa.FixedTarget(), lambda x: half_square(model(x) - np.tanh(X)), (2, 0)),
    "dictionary": (
        oa.NearestTarget(ENTRIES, 2 * ENTRIES),
        lambda x: half_square(model(x) - 2 * ENTRIES[1]),
        (2, 0),
    ),
    "L3 stop": (
        oa.Discrepancy(stop_gradient=True),
        lambda x: half_square(model(x) - jax.lax.stop_gradient(jnp.tanh(x))),
        (4, 0),
    ),
    "L3": (oa.Discrepancy(), lambda x: half_square(gap_at(x)), (4, 3)),
    "q = 3": (oa.Discrepancy(q=3), lambda x: jnp.sum(abs(gap_at(x)) ** 3) / 3, (4, 3)),
    "q = 1": (oa.Discrepancy(q=1), lambda x: jnp.sum(abs(gap_at(x))), (4, 3)),
    "q = inf": (oa.Discrepancy(q=np.inf), lambda x: jnp.max(abs(gap_at(x))), (4, 3)),
    "relative": (
        oa.Discrepancy(relative=True),
        lambda x: half_square(gap_at(x)) / jnp.sum(jnp.tanh(x) ** 2),
        (4, 3),
    ),
    "a user's loss": (
        oa.Discrepancy(loss=lambda y, target: jnp.sum(y * target)),
        lambda x: jnp.sum(model(x) * jnp.tanh(x)),
        (4, 3),
    ),
    "physics": (
        oa.Residual(lambda x, u: u - x, lambda x, u: u[0], lambda x, u: x[1:], weights=(1, 4, 9)),
        lambda x: half_square(model(x) - x) + 4 * half_square(model(x)[0]) + 9 * half_square(x[1:]),
        (2, 0),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize(("objective", "raw", "calls"), CASES.values(), ids=CASES)
def test_gradient_solver_calls_and_reported_error(objective, raw, calls, key):
    oracle = NumpyOracle()
    run = functools.partial(
        oa.attack, model, oracle, X[None], oa.LpBall(9.0), key=key, objective=objective
    )
    result = run(rule=oa.Add(0.1), steps=3)
    assert result.ok.all() and (oracle.calls.forward, oracle.calls.adjoint) == calls
    assert result.num_solves[0] == calls[0]
    assert gap(result.error[0], jnp.linalg.norm(gap_at(result.inputs[0]))) < 1e-5
    assert gap(result.clean_error[0], jnp.linalg.norm(gap_at(X))) < 1e-5
    assert gap(result.labels, np.tanh(result.inputs)) < 1e-6

    result = run(rule=oa.Add(0.1, steepest=False), steps=1, init=START[None])
    assert gap((result.inputs[0] - START) / 0.1, jax.grad(raw)(START)) < 1e-4


def test_output_scale(key):
    scale = np.float32([1, 10, 100])
    oracle = oa.FunctionOracle(jnp.tanh)
    result = oa.attack(model, oracle, X[None], oa.LpBall(0.1), key=key, steps=3, output_scale=scale)
    assert gap(result.error[0], jnp.linalg.norm(gap_at(result.inputs[0]) / scale)) < 1e-5


def test_the_history_has_the_true_error_of_an_objective_without_solves(key):
    options = {"objective": oa.ModelChange(), "rule": oa.Add(0.1), "steps": 3, "history": True}
    result = oa.attack(
        model, oa.FunctionOracle(jnp.tanh), X[None], oa.LpBall(1), key=key, **options
    )
    ends = np.asarray(result.history.error)[0, [0, -1]]
    assert gap(ends, [result.clean_error[0], result.error[0]]) < 1e-6
    assert result.history.objective[0, 0] < 1e-6 < result.history.objective[0, -1]
