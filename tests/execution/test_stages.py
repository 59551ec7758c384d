"""Programs that are cut at the solver give what a whole one gives, and share the solver."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import Linear, NumpyOracle, compilations, gap, smooth_noise

import oracle_adv as oa
from oracle_adv.execution import stages

KEY = jax.random.key(0)
XS = np.float32([smooth_noise(seed, 16, 0.15) for seed in range(5)])
BURGERS = oa.Burgers(16, viscosity=0.1, time=0.2)
MODEL = Linear(np.float32(0.9 * np.eye(16)))
BALL = oa.LpBall(0.3)

JOBS = {
    "attack": lambda oracle, xs: oa.attack(MODEL, oracle, xs, BALL, key=KEY, steps=4).inputs,
    "spectral norm": lambda oracle, xs: oa.spectral_norm(MODEL, oracle, xs, key=KEY).value,
    "1-to-2 norm": lambda oracle, xs: oa.operator_norm(MODEL, oracle, xs, 1, 2, key=KEY).value,
}


@pytest.mark.slow
@pytest.mark.parametrize("oracle", [BURGERS, NumpyOracle(has_vjp=False)], ids=["JAX", "host"])
@pytest.mark.parametrize("job", JOBS)
def test_a_plain_call_agrees_with_one_under_jit(job, oracle):
    whole = jax.jit(lambda xs: JOBS[job](oracle, xs))(XS)
    assert gap(JOBS[job](oracle, XS), whole) < 1e-3


@pytest.mark.slow
def test_the_checks_and_the_metrics_share_each_call_of_the_solver(monkeypatch):
    solvers, compile_stage = [], stages._Compiled.__init__

    def note(stage, jaxpr, device):
        if {"fft", "while"} <= stages.summarise(jaxpr).operations:
            solvers.append(jaxpr)
        compile_stage(stage, jaxpr, device)

    stages.forget_programs()
    monkeypatch.setattr(stages._Compiled, "__init__", note)
    assert oa.label(BURGERS, XS).ok.all() and oa.check_oracle(BURGERS, XS[0], key=KEY).ok
    for model in (MODEL, jnp.tanh):
        assert oa.generalisation_error(model, BURGERS, XS).ok.all()
        assert oa.jacobian_error(model, BURGERS, XS).ok.all()
        assert oa.spectral_norm(model, BURGERS, XS, key=KEY).ok.all()
    assert len(solvers) == 4  # The solve, the two halves of the VJP, and the JVP.


@pytest.mark.slow
def test_a_second_audit_compiles_nothing():
    def audit():
        return oa.audit(lambda x: x / 2, BURGERS, XS, BALL, steps=3, progress=False).worst_error

    first = audit()
    with compilations() as compiled:
        assert audit() == first
    assert not compiled
