"""The default finds narrow faults to which no gradient points, and flips that interact."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import oracle_adv as oa
from oracle_adv.attacks.flip_gains import FlipGains

KEY = jax.random.key(0)
SIZE = 96


def spiky_model(weights):
    """Its error against the identity is 0.01 x, until an entry passes 0.5."""
    return lambda x: 1.01 * x + weights * jax.nn.relu(jnp.abs(x) - 0.5)


def test_a_narrow_fault_is_found_with_no_more_solves():
    """The worst case spends the whole radius on one of the entries with the largest weight."""
    weights = np.float32(np.where(np.arange(SIZE) // 8 == 7, 2, 1))
    xs = np.full((4, SIZE), 1e-3, np.float32)
    oracle = oa.FunctionOracle(lambda x: x)
    result = oa.attack(spiky_model(weights), oracle, xs, oa.LpBall(1.0), key=KEY)
    assert result.ok.all() and np.all(result.num_solves == 50)
    np.testing.assert_allclose(result.error, 2 * 0.5 + 0.01, rtol=0.01)


@pytest.mark.slow
def test_starts_in_two_dimensions_keep_to_the_mask_and_the_bounds():
    """The model is NaN at any input that is not allowed, which the result would report."""
    free = np.zeros((2, 16, 16), bool)
    free[1, 6:] = True

    def model(x):
        allowed = jnp.all(jnp.where(free, x["u"] >= -0.1, x["u"] == 0)) & (x["count"] == 3)
        return jnp.where(allowed, spiky_model(1.0)(x["u"]), jnp.nan) + x["offset"]

    xs = {
        "u": np.zeros((2, 2, 16, 16), np.float32),
        "offset": np.ones(2, np.float32),
        "count": np.full(2, 3, np.int32),
    }
    ball = oa.LpBall(1.0, lower=-0.1, mask={"u": free, "offset": True, "count": False})
    oracle = oa.FunctionOracle(lambda x: x["u"] + x["offset"])
    result = oa.attack(model, oracle, xs, ball, key=KEY)
    assert result.ok.all()
    np.testing.assert_allclose(result.error, 0.5 + 0.01, rtol=0.01)


@pytest.mark.slow
def test_a_spike_that_breaks_the_model_is_reported():
    def model(x):
        return 1.01 * x + jnp.where(jnp.abs(x) > 0.6, jnp.nan, 0)

    xs = np.full((2, SIZE), 1e-3, np.float32)
    result = oa.attack(model, oa.FunctionOracle(lambda x: x), xs, oa.LpBall(1.0), key=KEY)
    assert np.all(result.status == oa.Status.MODEL_NONFINITE)


def test_flips_are_ranked_by_both_of_their_ends():
    """For z - 2 z^2 a flip loses 1, though it starts uphill. For 0.5 z it gains 0.5."""

    def probe(z):
        gradient = jnp.array([1 - 4 * z[0], 0.5], jnp.float32)
        one = jnp.float32(1)
        return oa.Probe(z=jnp.array(z, jnp.float32), value=one, gradient=gradient, weight=one)

    clean = probe([0, 0])
    gains = FlipGains.blank(clean.z).add(clean)
    assert gains.predict(clean).argmax() == 0
    assert gains.add(probe([1, 0])).predict(clean).argmax() == 1
