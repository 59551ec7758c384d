"""Padding is no NaN, and costs a solver outside JAX nothing."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import Linear, gap

import oracle_adv as oa
from oracle_adv.execution.chunks import map_samples
from oracle_adv.oracles.labels import label_one

KEY = jax.random.key(0)
XS = np.float32(np.random.default_rng(0).uniform(1, 2, size=(11, 8)))
MODEL, BALL = Linear(np.float32(0.5 * np.eye(8))), oa.LpBall(0.2)

ORACLES = {
    "function": oa.FunctionOracle(jnp.sin),
    "external": oa.ExternalOracle(np.sin, lambda x, w: np.cos(x) * w),
    "black box": oa.ExternalOracle(np.sin),
    "Burgers": oa.Burgers(8, viscosity=0.1, time=0.1, grid_tolerance=0.5),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", ORACLES)
def test_debug_nans_is_quiet_on_healthy_input(name):
    oracle = ORACLES[name]
    with jax.debug_nans(True):
        assert np.isfinite(oracle(XS[0])).all() and oa.label(oracle, XS).ok.all()
        report = oa.audit(MODEL, oracle, XS, BALL, steps=2, progress=False)
        trained = oa.train(MODEL, oracle, XS, BALL, key=KEY, epochs=2, batch_size=4, progress=False)
    assert np.isfinite(report.worst_error) and trained.history[-1].num_failed == 0


def sine_on_host(seen, x):
    def sine(x):
        seen.extend(np.reshape(x, (-1, 8)))
        return np.sin(x)

    return jax.pure_callback(sine, x, x, vmap_method="broadcast_all")


def subclass(seen):
    class Sine(oa.AbstractOracle):
        has_vjp = has_jvp = False

        def solve(self, x):
            return oa.Solution(sine_on_host(seen, x))

    return Sine()


def function(seen):
    return oa.FunctionOracle(lambda x: sine_on_host(seen, x), vjp=False)


def external(seen):
    return oa.ExternalOracle(lambda x: seen.append(x) or np.sin(x))


@pytest.mark.slow
@pytest.mark.parametrize("make", [subclass, function, external])
def test_a_host_solver_sees_only_the_solves_that_are_counted(make):
    seen = []
    oracle = make(seen)
    assert gap(oa.label(oracle, XS, chunk_size=4).labels, np.sin(XS)) < 1e-6
    assert np.array_equal(seen, XS)
    seen.clear()
    result = oa.attack(MODEL, oracle, XS, BALL, key=KEY, steps=2, chunk_size=4)
    assert len(seen) == result.num_solves.sum() and np.isfinite(seen).all()


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize(
    "oracle", [oa.FunctionOracle(jnp.sin), oa.ExternalOracle(np.sin, output=8)]
)
def test_a_callers_padding_never_has_the_status_ok(oracle, traced):
    def solve(xs, real):
        return map_samples(label_one, oracle, xs, chunk_size=2, real=real)

    pairs = (jax.jit(solve) if traced else solve)(XS[:3], np.array([True, False, True]))
    assert pairs.status.tolist() == [oa.Status.OK, oa.Status.INVALID_INPUT, oa.Status.OK]
    assert gap(pairs.labels[::2], np.sin(XS[:3:2])) < 1e-6


def test_samples_that_have_converged_are_not_solved_again():
    pushed = []

    def jvp(x, v):
        pushed.append(x[0])
        return np.cos(x) * v

    oracle = oa.ExternalOracle(np.sin, lambda x, w: np.cos(x) * w, jvp)
    xs = np.float32([np.zeros(8), np.linspace(1, 3, 8)])  # The first has one singular value.
    top = oa.spectral_norm(MODEL, oracle, xs, key=KEY)
    assert top.num_products[0] < top.num_products[1]
    assert [pushed.count(0), pushed.count(1)] == (top.num_products // 2).tolist()


def test_label_can_be_differentiated_through_a_host_solver():
    sine = jax.custom_vjp(lambda x: sine_on_host([], x))
    sine.defvjp(lambda x: (sine(x), x), lambda x, w: (w * jnp.cos(x),))

    class Sine(oa.AbstractOracle):
        has_vjp = has_jvp = False

        def solve(self, x):
            return oa.Solution(sine(x))

    def total(xs, oracle):
        return oa.label(oracle, xs, chunk_size=4).labels.sum()

    for oracle in (oa.FunctionOracle(sine), Sine()):
        assert gap(jax.grad(total)(XS, oracle), np.cos(XS)) < 1e-6
