import exponax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import check_derivatives, gap, lenient

import oracle_adv as oa


def vorticity(n, dtype=np.float32, seed=0):
    field = oa.random_field(jax.random.key(seed), (n, n), oa.LaplacianSpectrum(2.5, 7))
    return (2**0.5 * np.asarray(field)).astype(dtype)


def phases(n):
    return np.meshgrid(*[2 * np.pi * np.arange(n) / n] * 2, indexing="ij")


@pytest.mark.parametrize("n", [16, 17])
def test_taylor_green_decay(n, dtype):
    x, y = phases(n)
    w = 3 * np.cos(x) * np.cos(y)
    oracle = oa.NavierStokes(n, viscosity=0.01, length=2.0, time=1.5, forcing=None)
    assert gap(oracle(w.astype(dtype)), w * np.exp(-0.01 * 2 * np.pi**2 * 1.5)) < 1e-5


def test_the_default_forcing_spins_up_a_fluid_at_rest():
    x, y = phases(16)
    forcing, rate = 0.1 * (np.sin(x + y) + np.cos(x + y)), 1e-3 * 8 * np.pi**2
    expected = forcing * (1 - np.exp(-2 * rate)) / rate
    for options in ({}, {"forcing": forcing}):
        oracle = oa.NavierStokes(16, viscosity=1e-3, time=2.0, **options)
        assert gap(oracle(np.zeros((16, 16), np.float32)), expected) < 1e-5
        assert gap(oracle(np.float32(1e-12 * np.sin(x))), expected) < 1e-5


def test_the_sign_of_the_advection():
    # psi = sin(x) + sin(2y) / 4 gives v . grad w = -(3/2) cos(x) cos(2y) on a 2 pi square.
    x, y = phases(16)
    w = np.sin(x) + np.sin(2 * y)
    oracle = oa.NavierStokes(16, viscosity=0.0, length=2 * np.pi, time=1e-2, forcing=None)
    assert (
        gap((np.asarray(oracle(np.float32(w))) - w) / 1e-2, 1.5 * np.cos(x) * np.cos(2 * y)) < 0.01
    )


@pytest.mark.slow(keep=2)
@pytest.mark.parametrize("n", [32, 35, 7])
def test_a_fixed_step_is_the_scheme_of_exponax(n, dtype):
    w = 10 * vorticity(n, dtype)
    with lenient():
        stepper = exponax.stepper.NavierStokesVorticity(2, 1.0, n, 0.01, diffusivity=1e-3, order=4)
        expected = exponax.repeat(stepper, 100)(jnp.asarray(w.T[None], float))[0].T
    oracle = oa.NavierStokes(n, viscosity=1e-3, time=1.0, dt=0.01, forcing=None)
    assert gap(oracle(w), expected) < (2e-5 if dtype is np.float32 else 1e-11)


@pytest.mark.slow
def test_default_steps_hold_to_the_papers_final_time(x64):
    w, cotangent = vorticity(64), vorticity(64, seed=1)
    oracle = oa.NavierStokes(64, viscosity=1e-4)
    y, pullback = oracle.vjp(w)
    exact, exact_pullback = oa.NavierStokes(64, viscosity=1e-4, dt=0.01).vjp(np.float64(w))
    assert gap(y, exact) < 5e-4
    assert gap(pullback(cotangent), exact_pullback(cotangent)) < 5e-3
    assert oracle.num_steps(w) < 400


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("n", [16, 15])
def test_derivatives(n, x64):
    oracle = oa.NavierStokes(n, viscosity=1e-3, time=2.0, grid_tolerance=None)
    check_derivatives(oracle, 5 * vorticity(n, np.float64))


def test_the_papers_problem_differentiates_in_under_512_mib():
    oracle = oa.navier_stokes_problem("paper").oracle

    def loss(w):
        return sum(jnp.sum(part**2) for part in oracle(w))

    compiled = jax.jit(jax.grad(loss)).lower(np.zeros((256, 256), np.float32)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 512 * 2**20


def test_refining_resamples_the_forcing():
    x, y = phases(16)
    oracle = oa.NavierStokes(16, viscosity=0.02, time=1.0, forcing=np.sin(x) + np.cos(2 * y))
    w = np.float32(np.sin(x + y))
    assert gap(oracle.refined()(w), oracle(w)) < 1e-3


def test_a_forcing_of_the_wrong_shape():
    with pytest.raises(ValueError, match=r"`forcing` has shape \(8, 8\)"):
        oa.NavierStokes(16, forcing=np.ones((8, 8)))
