import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import smooth_noise

import oracle_adv as oa
from oracle_adv.checking.oracle import run_checks
from oracle_adv.testing import oracle_tests

MATRIX = np.random.default_rng(0).normal(size=(6, 6))
X = np.linspace(0.2, 1.2, 6)


def forward(x):
    return MATRIX @ np.sin(x)


def adjoint(x, w):
    return np.cos(x) * (MATRIX.T @ w)


def tangent(x, v):
    return MATRIX @ (np.cos(x) * v)


def test_a_right_solver_passes_in_silence(dtype, key, capsys):
    report = oa.check_oracle(oa.ExternalOracle(forward, adjoint, tangent), X.astype(dtype), key=key)
    assert all(check.passed for check in report.checks) and not capsys.readouterr().out
    assert "order 2.0" in report.checks[-1].detail


@pytest.mark.parametrize("jvp", [None, tangent])
@pytest.mark.parametrize(
    ("vjp", "cause"),
    [
        (lambda x, w: -adjoint(x, w), "wrong sign"),
        (lambda x, w: adjoint(x, w) / 64, "1 / 64"),
        (lambda x, w: 1.01 * adjoint(x, w), "factor of 1.01"),
        (tangent, "is transposed"),
        (lambda x, w: 0 * w, "is zero"),
        (lambda x, w: MATRIX.T @ w, "missing term"),
    ],
)
def test_a_wrong_adjoint_is_named(vjp, cause, jvp, dtype, key, capsys):
    report = oa.check_oracle(oa.ExternalOracle(forward, vjp, jvp), X.astype(dtype), key=key)
    assert [c.name for c in report.failures] == ["dot product", "taylor"][jvp is None :]
    assert not report.ok and cause in capsys.readouterr().out


@pytest.mark.parametrize(
    ("oracle", "name", "cause"),
    [
        (
            oa.ExternalOracle(lambda x: x + np.random.default_rng().normal(size=6)),
            "determinism",
            "random",
        ),
        (oa.ExternalOracle(forward, lambda x, w: adjoint(x, w).round(9)), "linearity", "absolute"),
        (oa.ExternalOracle(forward, lambda x, w: adjoint(w, x)), "linearity", "not additive"),
        (oa.ExternalOracle(forward, lambda x, w: w[:, None]), "shapes", "(6, 1)"),
        (oa.FunctionOracle(lambda x: jnp.log(-x)), "solve", "NONFINITE"),
    ],
)
def test_other_faults_are_named(oracle, name, cause, key):
    first = oa.check_oracle(oracle, np.float32(X), key=key, quiet=True).failures[0]
    assert first.name == name and cause in first.detail


@jax.custom_vjp
def reverse_only(x):
    return x * x


reverse_only.defvjp(lambda x: (x * x, x), lambda x, w: (2 * x * w,))


def forward_only(x):
    return jax.lax.while_loop(lambda y: y.sum() < 20, lambda y: 2 * y, x)


@pytest.mark.parametrize(
    ("function", "advice"), [(reverse_only, "`jvp=False`"), (forward_only, "`vjp=False`")]
)
def test_a_claimed_derivative_that_is_missing_is_named(function, advice, key):
    report = oa.check_oracle(oa.FunctionOracle(function), np.float32(X), key=key, quiet=True)
    assert report.checks[-1].name == "shapes" and advice in report.failures[0].detail


def test_an_undecided_test_differs_from_one_that_does_not_apply(key, capsys):
    oracle = oa.ExternalOracle(lambda x: 1e9 + forward(x), adjoint)
    report = oa.check_oracle(oracle, np.float32(X), key=key)
    no_verdict = {check.name: check.undecided for check in report.checks if check.passed is None}
    assert no_verdict == {"dot product": False, "taylor": True}
    assert not report.ok and not report.failures
    assert capsys.readouterr().out.split()[:2] == ["taylor", "undecided"]


@pytest.mark.parametrize("derivatives", [(), (adjoint,), (adjoint, tangent), (tangent, tangent)])
def test_every_solve_is_counted(derivatives, key):
    calls = []

    def counted(x):
        calls.append(x)
        return forward(x)

    oracle = oa.ExternalOracle(counted, *derivatives)
    report = oa.check_oracle(oracle, np.float32(X), key=key, quiet=True)
    assert report.num_solves == len(calls) < 50


def test_a_caller_can_choose_the_chunk_size(key):
    sizes = []

    def batched(xs):
        sizes.append(len(xs))
        return np.sin(xs)

    oracle = oa.ExternalOracle(batched, lambda xs, ws: np.cos(xs) * ws, batched=True)
    assert run_checks(oracle, np.float32(X), key=key, chunk_size=3).ok and max(sizes) == 3


BUMP = np.exp(-(np.linspace(-5, 5, 32) ** 2))


@pytest.mark.parametrize(
    ("forward", "vjp", "x"),
    [
        (lambda x: 300 + 0.01 * np.sin(x), lambda x, w: -0.01 * np.cos(x) * w, X),
        (lambda x: 1e5 + 10 * np.sin(x), lambda x, w: 5 * np.cos(x) * w, X),
        (lambda x: x + x * x, lambda x, w: (1 + 2 * x) * w * (np.arange(32) > 5), BUMP),
        (lambda x: (1e5 * x, np.cos(x)), lambda x, w: 1e5 * w[0] + np.sin(x) * w[1], X),
    ],
    ids=["offset, sign", "offset, factor", "small entries", "small output"],
)
def test_a_fault_is_found_beside_something_large(forward, vjp, x, key):
    assert not oa.check_oracle(
        oa.ExternalOracle(forward, vjp), np.float32(x), key=key, quiet=True
    ).ok


def test_a_small_leaf_is_checked_beside_a_large_one(key):
    oracle = oa.FunctionOracle(lambda x: x["field"] + jax.lax.stop_gradient(x["viscosity"]) * 1e3)
    x = {"field": np.float32(1e3 * X), "viscosity": np.float32(1e-3)}
    assert "viscosity" in str(oa.check_oracle(oracle, x, key=key, quiet=True).failures[0])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("oracle", "x"),
    [
        (oa.Burgers(64, viscosity=0.01), smooth_noise(0, 64)),
        (oa.Darcy(17), np.random.default_rng(0).choice([3, 12], (17, 17))),
        (oa.FunctionOracle(lambda x: jnp.sum((x - 1) ** 2)), np.ones(3)),
        (oa.FunctionOracle(jnp.ones_like), X),
        (oa.FunctionOracle(lambda x: jax.nn.softmax(x).sum()), X),
        (oa.FunctionOracle(lambda x: jnp.where(x >= 0, x * x + x, jnp.nan)), np.r_[0, 0, X]),
        (oa.FunctionOracle(jax.nn.relu), np.r_[0, 0, X]),
        (oa.FunctionOracle(lambda x: x**3), 0 * X),
        (oa.FunctionOracle(lambda x: jnp.sin(30 * (x - 1000))), 1000 + X),
        (oa.FunctionOracle(lambda x: jnp.prod(jnp.log(x))), np.float32([1e-3, 5, 2e11])),
        (oa.ExternalOracle(lambda x: forward(x).round(4), adjoint, noise=1e-4), X),
    ],
)
def test_right_oracles_pass_in_float32(oracle, x):
    for seed in range(8):
        assert not oa.check_oracle(oracle, np.float32(x), key=jax.random.key(seed)).failures


TestARightSolver = oracle_tests(oa.ExternalOracle(forward, adjoint, tangent), np.float32([X, -X]))


def test_the_suite_fails_for_a_wrong_solver():
    oracle = oa.ExternalOracle(forward, tangent)
    suite = oracle_tests(oracle, lambda key: jax.random.normal(key, (6,), np.float32))
    suite.test_linearity()
    with pytest.raises(AssertionError, match="transposed"):
        suite.test_taylor()
