import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import oracle_adv as oa
from oracle_adv.execution import cores

XS = np.random.default_rng(0).uniform(size=(11, 32)).astype(np.float32)


@pytest.fixture
def pools(monkeypatch):
    """The size of each pool of threads that is started, on a CPU that seems to have three cores."""
    sizes, start = [], cores.ThreadPoolExecutor
    monkeypatch.setattr(cores.os, "sched_getaffinity", lambda _: {0, 1, 2}, raising=False)
    monkeypatch.setattr(cores, "ThreadPoolExecutor", lambda n: sizes.append(n) or start(n))
    return sizes


@pytest.mark.slow
def test_several_cores_give_exactly_the_results_of_one(pools, monkeypatch, key):
    oracle, ball = oa.Burgers(32, viscosity=0.05), oa.LpBall(0.3)

    def run():
        return oa.attack(jnp.tanh, oracle, XS, ball, key=key, steps=20, chunk_size=2)

    several = run()
    monkeypatch.setattr(cores.os, "sched_getaffinity", lambda _: {0})
    jax.tree.map(np.testing.assert_array_equal, several, run())
    assert pools == [3]
    assert several.ok.all()


@pytest.mark.parametrize("wide", [True, False])
def test_the_callers_precision_reaches_the_threads(pools, wide):
    xs = np.float64(XS) + 1e-10
    with jax.enable_x64(wide):
        labels = oa.label(oa.FunctionOracle(jnp.exp), xs, chunk_size=4).labels
    assert pools == [3]
    assert labels.dtype == (np.float64 if wide else np.float32)
    np.testing.assert_allclose(labels, np.exp(xs), rtol=1e-14 if wide else 1e-6)


def test_host_code_is_never_entered_twice_at_once(pools):
    inside = threading.Lock()

    def solver(x):
        assert inside.acquire(blocking=False)
        time.sleep(0.002)
        inside.release()
        return np.sin(x)

    def callback(x):
        return jax.pure_callback(solver, x, x, vmap_method="sequential")

    for oracle in (oa.ExternalOracle(solver), oa.FunctionOracle(callback, vjp=False, jvp=False)):
        labels = oa.label(oracle, XS, chunk_size=2).labels
        np.testing.assert_allclose(labels, np.sin(XS), rtol=1e-6)
    assert not pools


def test_batched_factorisations_take_turns_and_single_ones_do_not(pools):
    def solve(x):
        return jnp.linalg.solve(jnp.diag(1 + x) + 1, x)

    oa.label(oa.FunctionOracle(solve), XS, chunk_size=4)
    assert not pools
    oa.label(oa.FunctionOracle(jax.custom_batching.sequential_vmap(solve)), XS, chunk_size=4)
    assert pools == [3]


def test_large_chunks_take_turns(pools, monkeypatch):
    monkeypatch.setattr(cores, "_WORKING_BYTES", 1000)
    assert oa.label(oa.Burgers(32, viscosity=0.05), XS, chunk_size=2).ok.all()
    assert not pools


def test_without_jit_a_users_function_can_be_stepped_through(pools):
    calls = []
    oracle = oa.FunctionOracle(lambda x: calls.append(threading.get_ident()) or 2 * x)
    with jax.disable_jit():
        np.testing.assert_array_equal(oa.label(oracle, XS, chunk_size=4).labels, 2 * XS)
    assert calls.count(threading.get_ident()) >= 3
    assert not pools


def test_debug_nans_still_raises(pools):
    with jax.debug_nans(True), pytest.raises(FloatingPointError):
        oa.label(oa.FunctionOracle(lambda x: jnp.log(x - 0.5)), XS[:8], chunk_size=4)


def test_a_batch_that_jit_closes_over(pools):
    for xs in (XS[:3], XS):
        labels = jax.jit(lambda xs=xs: oa.label(oa.FunctionOracle(jnp.sin), xs).labels)()
        np.testing.assert_allclose(labels, np.sin(xs), rtol=1e-6)
    assert not pools
