"""Each rule against the paper's algorithm, written out in NumPy for E(x) = A x."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import gap, linear_pair

import oracle_adv as oa

MODEL, ORACLE, A = linear_pair(0, 5, 12)
X = np.float32(np.random.default_rng(1).normal(size=12))
BINARY = np.float32(np.where(X > 0, 12, 3))


def gradient(x):
    return A.T @ (A @ x)


def attacked(rule, constraint, key, x=X, steps=6):
    result = oa.attack(MODEL, ORACLE, x[None], constraint, key=key, rule=rule, steps=steps)
    assert result.ok.all() and result.num_solves[0] == steps + 1
    return np.float64(result.inputs[0]) - x


def unit(v, p=2):
    return v / np.linalg.norm(v, p)


def into_ball(d, radius=0.5):
    return d * min(1, radius / np.linalg.norm(d))


@pytest.mark.slow(keep=4)
@pytest.mark.parametrize(
    ("rule", "p", "update"),
    [
        (oa.Add(0.2), np.inf, lambda d, g: np.clip(d + 0.2 * np.sign(g), -0.5, 0.5)),
        (oa.Add(0.2), 2, lambda d, g: into_ball(d + 0.2 * unit(g))),
        (oa.Add(0.003, steepest=False), 2, lambda d, g: into_ball(d + 0.003 * g)),
        (oa.OptaxRule(optax.sgd(0.003)), 2, lambda d, g: into_ball(d + 0.003 * g)),
        (oa.Replace(), 2, lambda d, g: 0.5 * unit(g)),
        (oa.Replace(steepest=False), 2, lambda d, g: 0.5 * unit(g)),
        (oa.Replace(), np.inf, lambda d, g: 0.5 * np.sign(g)),
        (oa.Replace(steepest=False), np.inf, lambda d, g: 0.5 * unit(g, np.inf)),
        (oa.Replace(), 3, lambda d, g: 0.5 * unit(np.sign(g) * np.sqrt(abs(g)), 3)),
        (oa.Replace(), 1, lambda d, g: 0.5 * np.sign(g) * (abs(g) == abs(g).max())),
    ],
)
def test_continuous_rules(rule, p, update, key):
    d = np.zeros(12)
    for _ in range(6):
        d = update(d, gradient(X + d))
    assert gap(attacked(rule, oa.LpBall(0.5, p), key), d) < 1e-5


def test_adam_is_algorithm_7(key):
    d, m, v = np.zeros((3, 12))
    for t in range(1, 7):
        g = gradient(X + d)
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2
        d = into_ball(d + 0.2 * unit(m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-8)))
    assert gap(attacked(oa.Adam(0.2), oa.LpBall(0.5), key), d) < 1e-4


def top(scores, count):
    return np.isin(range(12), np.argsort(-scores)[:count]) & (scores > 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rules", "update"),
    [
        ((oa.Add(3), oa.Add(3, False)), lambda f, gain, _: f | top(gain * ~f, min(3, 4 - f.sum()))),
        ((oa.Replace(), oa.Replace(False)), lambda f, gain, _: top(gain, 4)),
        ((oa.Accumulate(),), lambda f, _, total: top(total, 4)),
    ],
    ids=["add", "replace", "algorithm 6"],
)
def test_binary_rules_and_that_raw_equals_steepest(rules, update, key):
    change, flipped, total = 15 - 2 * BINARY, np.zeros(12, bool), 0
    for _ in range(6):
        gain = gradient(BINARY + change * flipped) * change
        total = total + gain
        flipped = update(flipped, gain, total)
    for rule in rules:
        assert np.array_equal(attacked(rule, oa.Flips(4, 3, 12), key, BINARY), change * flipped)


def test_replace_on_the_model_change_is_power_iteration(key):
    options = {"objective": oa.ModelChange(), "rule": oa.Replace(), "steps": 100}
    result = oa.attack(MODEL, ORACLE, X[None], oa.LpBall(0.5), key=key, **options)
    assert result.objective[0] == pytest.approx(0.5 * np.linalg.norm(MODEL.matrix, 2), rel=1e-4)


def test_the_history(key):
    rule = oa.Add(0.2)
    result = oa.attack(
        MODEL, ORACLE, X[None], oa.LpBall(0.5), key=key, rule=rule, steps=4, history=True
    )
    path = [np.zeros(12)]
    for _ in range(4):
        path.append(into_ball(path[-1] + 0.2 * unit(gradient(X + path[-1]))))
    history = result.history
    assert gap(history.error[0], [np.linalg.norm(A @ (X + d)) for d in path]) < 1e-5
    assert gap(history.objective, history.error) < 1e-6
    assert gap(history.boundary_ratio[0], np.linalg.norm(path, axis=1) / 0.5) < 1e-5
    angles = [np.degrees(np.arccos(unit(path[i]) @ unit(path[i + 1]))) for i in (1, 2, 3)]
    assert (
        np.isnan(history.step_angle[0, :2]).all() and gap(history.step_angle[0, 2:], angles) < 1e-3
    )


@pytest.mark.parametrize("offset", [0, -5])
def test_the_default_restarts_to_leave_a_local_maximum_of_either_sign(offset, key):
    def two_peaks(prediction, target):
        """From zero it rises to 0.19 at x = 0.38, but its maximum is 1.75 at x = -1."""
        x = prediction[0]
        return offset + x - 1.3 * x**2 + 16.2 * jnp.minimum(x + 0.5, 0) ** 2

    xs, objective = np.zeros((1, 1), np.float32), oa.Discrepancy(loss=two_peaks)
    oracle = oa.FunctionOracle(jnp.sin)
    ball = oa.LpBall(1.0)
    result = oa.attack(lambda x: x, oracle, xs, ball, key=key, objective=objective, steps=25)
    assert result.objective[0] == pytest.approx(offset + 1.75)
