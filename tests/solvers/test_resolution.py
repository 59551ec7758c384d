import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import gap

import oracle_adv as oa

COARSE = oa.Burgers(64)
AMPLITUDES = np.float32([0.02, 0.2, 0.3, 0.33, 0.38, 0.5, 1.0])


def sine(amplitude, n=64):
    return np.float32(amplitude * np.sin(2 * np.pi * np.arange(n) / n))


def cole_hopf(amplitude, n=64, viscosity=1e-3):
    """The exact solution at time 1, from `sine(amplitude)`."""
    x, y = 2 * np.arange(n)[:, None] / n, np.linspace(-2, 4, 12001)
    exponent = -(amplitude * (1 - np.cos(np.pi * y)) / np.pi + (x - y) ** 2 / 2) / (2 * viscosity)
    weights = np.exp(exponent - exponent.max(axis=1, keepdims=True))
    return np.sum((x - y) * weights, axis=1) / weights.sum(axis=1)


def test_a_solve_passes_only_if_it_is_near_the_exact_solution():
    data = oa.label(COARSE, np.stack([sine(amplitude) for amplitude in AMPLITUDES]))
    assert data.status.tolist() == 4 * [oa.Status.OK] + 3 * [oa.Status.UNDER_RESOLVED]
    for amplitude, label in zip(AMPLITUDES[:4], data.labels, strict=False):
        assert gap(label, cole_hopf(amplitude)) < 0.05
    assert np.isnan(data.labels[4:]).all()


def test_the_advice_names_a_grid_that_is_accurate():
    advice = COARSE.explain(sine(0.38))
    points = int(re.fullmatch(r"UNDER_RESOLVED\..*Use `num_points=(\d+)`.*", advice)[1])
    assert gap(COARSE.finer()(sine(0.38, points)), cole_hopf(0.38, points)) < 0.05


def test_a_given_step_is_not_checked():
    assert 0.3 < gap(oa.Burgers(64, dt=2e-3)(sine(1.0)), cole_hopf(1.0)) < 1


def test_a_lender_may_be_too_coarse():
    lent = oa.BorrowedGradient(oa.FunctionOracle(jnp.sin, vjp=False), oa.Resampled(COARSE, 128))
    x = sine(0.5, 128)
    y, pullback = lent.vjp(x)
    # The equation conserves the sum of u, on any grid.
    assert gap(y, np.sin(x)) < 1e-6 and gap(pullback(np.ones_like(x)), np.ones_like(x)) < 1e-3


class Heat(oa.AbstractSpectralPDE):
    """u_t = 1e-4 u_xx - u + cos(2 pi mode x), with the decay in N."""

    num_dims = 1
    mode: int = 1

    def linear(self, grid):
        return -1e-4 * grid.k_squared

    def nonlinear(self, u_hat, grid):
        return -u_hat

    def source(self, grid):
        x = jnp.arange(self.num_points, dtype=grid.length.dtype) / self.num_points
        return grid.to_spectral(jnp.cos(2 * np.pi * self.mode * x))


def test_a_linear_equation_is_exact_up_to_the_cutoff_and_refused_beyond():
    def wave(mode):
        return np.float32(np.cos(2 * np.pi * mode * np.arange(24) / 24))

    data = oa.label(Heat(24, length=1.0, time=1.0, mode=7), np.stack([2 * wave(7), 2 * wave(9)]))
    rate = 1 + 1e-4 * (2 * np.pi * 7) ** 2
    assert gap(data.labels[0], (1 / rate + (2 - 1 / rate) * np.exp(-rate)) * wave(7)) < 1e-4
    assert data.status[1] == oa.Status.UNDER_RESOLVED
    with pytest.raises(ValueError, match="100% of the forcing"):
        Heat(24, length=1.0, time=1.0, mode=8)


def two_waves(share):
    """A forcing on 16 points, of whose norm this share lies above the cutoff."""
    y = 2 * np.pi * np.arange(16) / 16 * np.ones((16, 1))
    return np.float32(np.sqrt(1 - share**2) * np.sin(y) + share * np.sin(6 * y))


def test_a_forcing_may_lose_five_percent():
    oa.NavierStokes(16, forcing=two_waves(0.04))
    oa.NavierStokes(16, forcing=two_waves(0.5), grid_tolerance=None)
    with pytest.raises(ValueError, match=r"6% of the forcing.*Raise `num_points`"):
        oa.NavierStokes(16, forcing=two_waves(0.06))
    # On the solver's own points, mode 15 looks like mode 1.
    with pytest.raises(ValueError, match="100% of the forcing"):
        oa.NavierStokes(16, dt=0.1, forcing=lambda x, y: jnp.sin(30 * np.pi * y))


def test_a_traced_forcing_that_would_be_dropped_gives_a_status():
    def status(forcing):
        flow = oa.NavierStokes(16, time=0.1, dt=0.1, forcing=forcing)
        return flow.solve(jnp.zeros_like(forcing)).status

    statuses = jax.jit(jax.vmap(status))(np.stack([two_waves(0.04), two_waves(0.06)]))
    assert statuses.tolist() == [oa.Status.OK, oa.Status.UNDER_RESOLVED]


@pytest.mark.parametrize("size", ["reduced", "paper"])
def test_the_roughest_benchmark_set_can_be_attacked(size, rng):
    problem = oa.navier_stokes_problem(size)
    x = np.asarray(jax.jit(problem.suites["mid"]["alpha 0.8, tau 2"])(jax.random.key(0)))
    corner = x + 0.07 * np.ptp(x) * rng.choice([-1, 1], x.shape)
    assert oa.label(problem.oracle.stepper, np.float32(corner[None])).ok.all()
