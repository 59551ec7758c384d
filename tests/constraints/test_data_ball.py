"""`DataBall`: its optimum, what it conserves, and what it says."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import gap
from jax.flatten_util import ravel_pytree
from scipy.optimize import LinearConstraint, NonlinearConstraint, minimize

import oracle_adv as oa


def waves(rng, count, points=32, modes=3):
    """Fields with zero mean, and no mode above `modes`."""
    phases = 2 * np.pi * np.outer(np.arange(1, modes + 1), np.arange(points) / points)
    basis = np.vstack([np.cos(phases), np.sin(phases)]) / np.tile(range(1, modes + 1), 2)[:, None]
    return rng.normal(size=(count, 2 * modes)) @ basis


def maximise(gain, xs, constraint, key, **options):
    """The inputs of an attack on an error that is a constant plus `gain` of the input."""
    oracle = oa.FunctionOracle(lambda x: 0 * gain(x))
    result = oa.attack(lambda x: 100 + gain(x), oracle, xs, constraint, key=key, **options)
    assert result.ok.all()
    return jax.device_get(result.inputs)


@pytest.mark.slow
@pytest.mark.parametrize("count, size", [(200, 6), (12, 40)], ids=["many samples", "few samples"])
def test_a_linear_error_reaches_its_exact_maximum(count, size, key, rng):
    units = np.logspace(-4, 3, size)
    data = (rng.normal(size=(count, size)) @ rng.normal(size=(size, size)) * units).astype("f4")
    weights = (rng.normal(size=size) / units).astype("f4")
    ball = oa.DataBall(data, radius=0.7, bounded=False)
    found = maximise(lambda x: weights @ x, data[:2], ball, key, steps=3)

    covariance = np.cov(np.float64(data).T)
    best = 0.7 * covariance @ weights / np.sqrt(weights @ covariance @ weights)
    assert gap((found - data[:2]) / units, np.tile(best / units, (2, 1))) < 1e-4


def climb(gain, xs, constraint, steps):
    """The inputs after steepest steps on a linear `gain`. It compiles faster than an attack."""

    def of_sample(x):
        region = oa.Region(constraint, x, constraint.radius)
        gradient = ravel_pytree(jax.grad(gain)(x))[0] * region.unit

        def step(_, z):
            return region.move(z, gradient, region.radius)

        return region.input(jax.lax.fori_loop(0, steps, step, region.origin))

    return jax.device_get(jax.jit(jax.vmap(of_sample))(xs))


def test_with_bounds_in_the_way_the_maximum_is_scipys(rng):
    data = np.float32(3 + waves(rng, 60))
    x, weights = data[0], np.float32(rng.normal(size=32))
    ball = oa.DataBall(data, radius=2.0, lower=x - 0.3, upper=x + 0.8, bounded=False)
    change = climb(lambda x: weights @ x, x[None], ball, steps=30)[0] - x

    variances, axes = np.linalg.eigh(np.cov(np.float64(data).T))
    root = axes[:, -6:] * np.sqrt(variances[-6:])
    limits = [LinearConstraint(root, -0.3, 0.8), NonlinearConstraint(lambda w: w @ w, 0, 4)]
    best = -minimize(lambda w: -weights @ root @ w, np.zeros(6), constraints=limits).fun
    assert 0.98 * best < weights @ change < 1.0001 * best
    assert abs(change.mean()) < 1e-6


def test_what_never_varies_is_conserved_in_a_pytree(rng):
    fraction = 0.5 + 0.1 * waves(rng, 20)
    wall = np.sin(np.pi * np.linspace(0, 1, 32)) * waves(rng, 20)
    data = {
        "species": np.stack([fraction, 1 - fraction], axis=1),
        "speed": np.stack([np.round(wall, 12), np.full_like(wall, 7)], axis=-1),
        "rate": 1e-6 * np.exp(rng.normal(size=20)),
    }
    data = jax.tree.map(np.float32, data)

    def gain(x):
        return x["species"][0, :5].sum() + x["speed"][:4].sum() - 1e6 * x["rate"]

    ball = oa.DataBall(data, radius=3.0)
    found = climb(gain, data, ball, steps=5)
    assert np.all(jax.vmap(gain)(found) > jax.vmap(gain)(data) + 0.5)
    np.testing.assert_allclose(found["species"].sum(axis=1), 1, atol=1e-5)
    np.testing.assert_allclose(found["species"].mean(axis=2), 0.5, atol=1e-5)
    assert np.all(found["speed"][:, [0, -1], 0] == 0) and np.all(found["speed"][..., 1] == 7)
    assert np.all(found["rate"] > 0)
    assert ball.describe() == (
        "Each input may change by at most 3 standard deviations of the data, along the 13 "
        "directions in which 20 samples vary, with each entry near its range in the data and "
        "`rate`, channel 0 of `species` and channel 1 of `species` never negative. What never "
        "varies stays fixed, which includes the mean of channel 0 of `species` and channel 1 of "
        "`species`, all of channel 1 of `speed` and 2 constant entries."
    )


def test_a_count_in_a_table_is_never_made_a_fraction(rng):
    table = np.float32(np.c_[rng.normal(size=40), rng.integers(2, 6, 40), rng.integers(0, 999, 40)])
    ball = oa.DataBall(table)
    unit = jax.jit(lambda x: oa.Region(ball, x, 1.0).unit)(table[0])
    assert (unit != 0).tolist() == [True, False, True]
    assert ball.describe().endswith(
        "stay fixed, in entry 1 of the input: a `Box` can search those."
    )


def test_few_samples_of_a_large_field_need_no_covariance(rng):
    # Its covariance would take 550 GB.
    ball = oa.DataBall(rng.standard_normal((9, 512, 512), np.float32))
    assert "only 8 of the 262144 possible directions" in ball.describe()


def test_two_valued_patches_flip_at_their_edges(rng):
    data = np.where(waves(rng, 30, points=200) > 0, np.float32(12), np.float32(3))
    found = climb(jnp.sum, data[:4], oa.DataBall(data, radius=0.2), steps=2)
    padded = np.pad(data[:4], [(0, 0), (1, 1)], mode="edge")
    beside_high = np.maximum(padded[:, :-2], padded[:, 2:]) == 12
    flipped = found != data[:4]
    assert set(np.unique(found)) == {3, 12} and np.all(beside_high[flipped])
    assert set(flipped.sum(axis=1)) <= {1, 2}


@pytest.mark.parametrize(
    "data, message",
    [
        (np.eye(3), "at least 8 inputs .* there are only 3"),
        (np.ones((20, 4)), "differ by no more than rounding"),
        (np.full((20, 4), np.nan), "NaN"),
    ],
)
def test_data_that_shows_nothing_is_refused(data, message):
    with pytest.raises(ValueError, match=message):
        oa.DataBall(np.float32(data))
