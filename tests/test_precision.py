"""Float64 data is computed in float64, or rounded where that is harmless, or refused."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import oracle_adv as oa
from oracle_adv.core.batches import as_batch
from oracle_adv.core.precision import PrecisionError, resolution

NOISE = np.random.default_rng(0).uniform(-1, 1, (4, 16))
PRESSURE = 101325 + 0.01 * NOISE
GAUGE = oa.FunctionOracle(lambda p: p - 101325)


@pytest.fixture
def x32():
    """Turns float64 off for all threads, as it is for most users."""
    was_on = jax.config.jax_enable_x64
    jax.config.update("jax_enable_x64", False)
    yield
    jax.config.update("jax_enable_x64", was_on)


ORDINARY = {
    "kelvin": 300 + 5 * NOISE,
    "pascal": 101325 + 500 * NOISE,
    "a constant channel": np.stack([NOISE, np.full_like(NOISE, 101325.1)], axis=1),
    "a channel that is constant up to rounding": np.stack([NOISE, 0.1 + NOISE - NOISE], axis=1),
    "one sample": np.array([[101325.1, 300.1, 1e-6]]),
    "one scalar": np.array([-5000.0001]),
    "two samples that happen to be close": np.array([[300.001, 1.0], [300.004, 2.0]]),
    "a Gaussian": np.exp(-(np.linspace(-20, 20, 64) ** 2))[None],
    "short Gaussians": np.exp(-(np.linspace(-12, 12, 9) ** 2)) * (2 + NOISE[:, :1]),
    "values that float32 holds": np.float64(np.float32(PRESSURE)),
    "zeros": np.zeros((2, 3)),
    "tiny values": 1e-30 * NOISE,
}


@pytest.mark.parametrize("case", ORDINARY)
def test_ordinary_float64_is_rounded(case, x32):
    assert np.array_equal(as_batch(ORDINARY[case], "xs"), np.float32(ORDINARY[case]))


@pytest.mark.parametrize(
    ("xs", "cause"),
    [
        (PRESSURE, "`xs` varies by only 0.02 around 101325"),
        (PRESSURE.astype(">f8"), "varies by only"),
        (PRESSURE[:1, :5], "varies by only"),
        (PRESSURE[:, 0], "varies by only"),
        (np.stack([1e5 * NOISE, PRESSURE], axis=1), r"`xs\[1\]` varies"),
        (np.stack([NOISE[:, 0], PRESSURE[:, 0]], axis=1), r"`xs\[1\]` varies"),
        ({"u": NOISE, "p": PRESSURE}, r"`xs\['p'\]` varies"),
        (1e-39 * NOISE, "underflows"),
        (np.stack([NOISE, 1e-39 * NOISE], axis=1), r"`xs\[1\]`.*underflows"),
        (1e39 * NOISE, "infinity in float32"),
    ],
)
def test_a_signal_that_float32_would_destroy_is_refused(xs, cause, x32):
    with pytest.raises(PrecisionError, match=f"{cause}.*jax_enable_x64.*JAX_ENABLE_X64=1"):
        as_batch(xs, "xs")


def test_inputs_and_outputs_are_checked_wherever_they_come_in(key, x32):
    pairs = oa.Labelled(NOISE, PRESSURE, np.zeros(4, np.int32))
    model = oa.FNO(1, 2, 2, depth=1, key=key)
    for call in [
        lambda: GAUGE(PRESSURE[0]),
        lambda: GAUGE.vjp(PRESSURE[0]),
        lambda: model(PRESSURE[0]),
        lambda: oa.label(GAUGE, PRESSURE),
        lambda: oa.attack(model, GAUGE, PRESSURE, oa.LpBall(1.0), key=key),
        lambda: oa.audit(model, GAUGE, PRESSURE, oa.LpBall(1.0)),
        lambda: oa.check_oracle(GAUGE, PRESSURE[0], key=key),
        lambda: oa.check_dataset(GAUGE, NOISE, PRESSURE),
        lambda: oa.generalisation_error(model, GAUGE, pairs),
        lambda: oa.train(model, None, NOISE, outputs=PRESSURE, key=key),
    ]:
        with pytest.raises(PrecisionError):
            call()


def test_with_x64_the_signal_is_kept(x64):
    assert np.array_equal(oa.label(GAUGE, PRESSURE).labels, PRESSURE - 101325)
    with pytest.raises(PrecisionError, match="pass them as float64"):
        oa.check_dataset(GAUGE, np.float32(NOISE), PRESSURE)


@pytest.mark.parametrize(
    ("solver", "cause"),
    [(lambda x: 101325 + 0.01 * x, "varies by only"), (lambda x: 1e-39 * x, "underflows")],
)
def test_an_external_solvers_results_are_checked(solver, cause, key, x32):
    oracle = oa.ExternalOracle(solver, dtype=np.float64)
    for call in [
        lambda: oa.label(oracle, NOISE),
        lambda: oa.generalisation_error(jnp.sin, oracle, NOISE),
        lambda: oa.attack(jnp.sin, oracle, NOISE, oa.LpBall(0.1), key=key, max_solves=20),
        lambda: oa.audit(jnp.sin, oracle, NOISE, oa.LpBall(0.1), key=key, progress=False),
    ]:
        with pytest.raises(PrecisionError, match=f"outside JAX.*{cause}.*jax_enable_x64"):
            call()


def test_an_error_below_the_rounding_of_an_offset_is_refused(x32):
    def energy(error):
        return oa.ExternalOracle(lambda x: -5000 + x.sum() + error, dtype=np.float64)

    with pytest.raises(PrecisionError, match="cannot tell its error from zero"):
        oa.generalisation_error(energy(1e-4), energy(0), NOISE)
    assert np.allclose(oa.generalisation_error(energy(0.5), energy(0), NOISE).norm, 0.5, atol=1e-3)


def changes(xs, constraint, key):
    result = oa.attack(jnp.negative, oa.FunctionOracle(jnp.sin), xs, constraint, key=key, steps=1)
    return np.linalg.norm(np.float64(result.inputs) - xs, axis=1)


def test_a_radius_below_the_rounding_is_refused(key, x32):
    xs = 300 + 5 * NOISE
    with pytest.raises(PrecisionError, match="radius 1e-05 is too small for float32 at sample 2"):
        changes(xs, oa.LpBall(np.array([0, 1, 1e-5, 1])), key)
    radii = np.array([0, 1e-3, 1e-2, 1])
    assert np.all(changes(xs, oa.LpBall(radii), key)[1:] <= 1.01 * radii[1:])
    # The radius is in the constraint's own units.
    assert np.allclose(changes(xs, oa.LpBall(1e-5, scale=1e5), key), 1, rtol=1e-3)


def test_with_x64_a_small_radius_is_kept(key, x64):
    assert np.allclose(changes(1e5 + NOISE, oa.LpBall(1e-4), key), 1e-4, rtol=1e-5, atol=0)


@pytest.mark.parametrize("value", [1.0, -5000.0, 101325.0])
def test_the_resolution_is_the_gap_between_numbers(value):
    for dtype in (np.float32, np.float64):
        values = np.array([value, value, np.nan], dtype)
        assert resolution(values) == np.spacing(np.abs(values[0]))
