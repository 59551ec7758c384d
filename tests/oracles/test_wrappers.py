import jax.numpy as jnp
import numpy as np
import pytest
from helpers import check_derivatives, gap, smooth_noise

import oracle_adv as oa


def test_a_resampled_oracle_is_close_and_has_derivatives(x64):
    x = smooth_noise(0, 96, 0.08)
    coarse = oa.Resampled(oa.Burgers(48, viscosity=0.05), 96)
    assert gap(coarse(x), oa.Burgers(96, viscosity=0.05)(x)) < 1e-4
    check_derivatives(coarse, x)


def test_a_refined_rollout_keeps_its_shapes():
    rollout = oa.Rollout(oa.Burgers(48, viscosity=0.05), interval=0.5, inputs=[0, 1], target=2)
    x = np.float32(smooth_noise(1, 48, 0.08))
    for refined, plain in zip(rollout.refined()(x), rollout(x), strict=True):
        assert gap(refined, plain) < 1e-4


def test_values_come_from_the_oracle_and_derivatives_from_the_lender():
    black_box, lender = oa.FunctionOracle(jnp.sin, vjp=False), oa.FunctionOracle(lambda x: 2 * x)
    oracle, x = oa.BorrowedGradient(black_box, lender), np.float32([1, 2])
    y, pullback = oracle.vjp(x)
    assert (
        gap(y, np.sin(x)) < 1e-6 and gap(pullback(x), 2 * x) == gap(oracle.jvp(x, x)[1], 2 * x) == 0
    )
    with pytest.raises(ValueError, match="`lender` returns shape"):
        oa.BorrowedGradient(black_box, oa.FunctionOracle(jnp.sum)).vjp(x)
    with pytest.raises(TypeError, match="no grid"):
        oa.Resampled(black_box, 8)
