import re

import exponax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.io
from helpers import check_derivatives, check_dot_product, gap, lenient, smooth_noise
from scipy.signal import resample

import oracle_adv as oa

SMALL = oa.Burgers(128, viscosity=8e-3)


@pytest.mark.parametrize("n", [128, 127])
def test_cole_hopf(n, dtype):
    viscosity, x, mean = 0.05, 2 * np.arange(n) / n, 0.7

    def exact(t):
        decay, phase = np.exp(-viscosity * np.pi**2 * t), np.pi * (x - mean * t)
        return mean + 2 * viscosity * np.pi * decay * np.sin(phase) / (1.2 + decay * np.cos(phase))

    y = oa.Burgers(n, viscosity=viscosity)(exact(0).astype(dtype))
    assert y.dtype == dtype and gap(y, exact(1)) < 1e-5


def test_fourth_order_in_time(x64):
    x = smooth_noise(0, 64, 0.08)
    *coarse, fine = (oa.Burgers(64, viscosity=0.02, dt=1 / n)(x) for n in (80, 160, 1280))
    assert np.log2(gap(coarse[0], fine) / gap(coarse[1], fine)) == pytest.approx(4, abs=0.2)


@pytest.mark.slow(keep=2)
@pytest.mark.parametrize("n", [96, 99])
def test_a_fixed_step_is_the_scheme_of_exponax(n, dtype, rng):
    x = (smooth_noise(1, n) + 0.05 * rng.normal(size=n)).astype(dtype)
    with lenient():
        stepper = exponax.stepper.Burgers(1, 2.0, n, 1e-3, diffusivity=4e-3, order=4)
        expected = exponax.repeat(stepper, 50)(jnp.asarray(x[None], float))[0]
    y = oa.Burgers(n, viscosity=4e-3, time=0.05, dt=1e-3)(x)
    assert gap(y, expected) < (5e-6 if dtype is np.float32 else 1e-12)


def test_the_published_shock_solution(public_data):
    exact = scipy.io.loadmat(public_data / "burgers_shock.mat")["usol"][:-1]
    x = -1 + 2 * np.arange(255 * 8) / (255 * 8)
    oracle = oa.Burgers(len(x), viscosity=0.01 / np.pi, time=0.99)
    frames = oracle.frames(-np.sin(np.pi * x).astype(np.float32), interval=0.33)
    for frame, column in zip(frames, (0, 33, 66, 99), strict=True):
        assert gap(frame[::8], exact[:, column]) < 1e-4


@pytest.mark.parametrize("dt", [None, 1e-3])
def test_the_values_in_the_papers_logs(dt):
    xs = np.float32([smooth_noise(seed, 1024) for seed in (1375, 1157)])
    ys = np.asarray(jax.vmap(oa.Burgers(dt=dt))(xs))
    np.testing.assert_allclose(np.sqrt(np.mean(ys**2, 1)), [0.622607, 0.566784], atol=3e-5)


@pytest.mark.slow(keep=["256-0.004"])
@pytest.mark.parametrize(("n", "viscosity"), [(1024, 1e-3), (256, 4e-3)])
def test_default_steps_hold_on_rough_and_large_inputs(n, viscosity, x64, rng):
    x = np.arange(n) / n
    inputs = np.stack(
        [
            smooth_noise(11, n),
            smooth_noise(12, n, low=-0.5, high=0.5),
            smooth_noise(13, n, 0.008, -0.6, 1.4),
            smooth_noise(14, n, 0.12, -1, 1),
            smooth_noise(15, n, high=10),
            1.2 * (5 * x % 1 < 0.3),
            3 * (2 * x % 1) - 1,
            rng.uniform(-1, 1, n),
        ]
    )
    converged = jax.vmap(oa.Burgers(n, viscosity=viscosity, dt=2 / (100 * n), max_steps=10**6))
    oracle = oa.Burgers(n, viscosity=viscosity)
    for y, exact in zip(jax.vmap(oracle)(np.float32(inputs)), converged(inputs), strict=True):
        assert gap(y, exact) < 1e-4
    steps = jax.vmap(oracle.num_steps)(np.float32(inputs))
    assert steps[0] < 125 and steps[4] > 4 * steps[0]


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize(("n", "dt"), [(64, None), (63, None), (64, 0.013)])
def test_derivatives(n, dt, x64):
    oracle, x = oa.Burgers(n, viscosity=0.01, time=0.3, dt=dt), smooth_noise(2, n, 0.05)
    check_derivatives(oracle, x)
    check_derivatives(oracle, x, v=(-1.0) ** np.arange(n) + 1e-3, step=1e-4, tolerance=1e-5)


@pytest.mark.slow(keep=1)
def test_the_gradient_is_close_to_that_of_the_converged_solve(dtype, rng):
    x, v = smooth_noise(3, 128).astype(dtype), rng.normal(size=128).astype(dtype)
    check_dot_product(SMALL, x, v, *SMALL.jvp(x, v), tolerance=1e-5)
    fine = oa.Burgers(128, viscosity=8e-3, dt=2e-3)
    assert gap(SMALL.vjp(x)[1](v), fine.vjp(x)[1](v)) < 2e-3


def test_the_gradient_reaches_the_viscosity(x64):
    def loss(nu):
        return jnp.sum(oa.Burgers(64, viscosity=nu)(smooth_noise(4, 64)) ** 2)

    difference = (loss(0.02 + 1e-8) - loss(0.02 - 1e-8)) / 2e-8
    assert float(jax.grad(loss)(0.02)) == pytest.approx(float(difference), rel=1e-5)


def test_the_vjp_is_linear_at_any_scale(rng):
    _, pullback = SMALL.vjp(np.float32(smooth_noise(5, 128)))
    w = rng.normal(size=128).astype(np.float32)
    for scale in (1e-13, 1e13):
        assert gap(np.float64(pullback(scale * w)) / scale, pullback(w)) < 1e-5
    assert not np.any(pullback(0 * w))


def test_a_step_that_does_not_divide_the_time():
    x = np.float32(smooth_noise(6, 128))
    assert gap(oa.Burgers(128, viscosity=8e-3, dt=0.0103)(x), SMALL(x)) < 1e-4


def test_an_unstable_step_is_reported_with_one_that_works():
    x = np.float32(smooth_noise(7, 128, high=10))
    oracle = oa.Burgers(128, viscosity=8e-3, dt=0.01)
    assert np.isnan(oracle(x)).all()
    dt = re.fullmatch(r"UNSTABLE\..*Use `dt=([\d.e-]+)`.*", oracle.explain(x))[1]
    assert gap(oa.Burgers(128, viscosity=8e-3, dt=float(dt))(x), SMALL(x)) < 1e-2


@pytest.mark.slow
def test_bad_samples_leave_the_others_alone():
    good = np.float32(smooth_noise(8, 128))
    xs = np.stack([good, np.nan * good, 1e6 * good, 0 * good])
    values, gradients = jax.vmap(jax.value_and_grad(lambda x: jnp.sum(SMALL(x) ** 2)))(xs)
    alone = jax.grad(lambda x: jnp.sum(SMALL(x) ** 2))(good)
    assert gap(gradients[0], alone) < 1e-5
    assert np.isnan(values[1:3]).all() and np.isnan(gradients[1:3]).all()
    assert values[3] == 0 and not np.any(gradients[3])
    assert SMALL.explain(xs[2]).startswith("MAX_STEPS")
    assert SMALL.num_steps(xs[1]) == SMALL.num_steps(xs[2]) == 4  # Refused at once.


def test_memory_does_not_follow_the_steps():
    x = np.float32(smooth_noise(9, 128))

    def gradient_and_memory(**options):
        oracle = oa.Burgers(128, viscosity=8e-3, **options)
        compiled = jax.jit(jax.grad(lambda x: jnp.sum(oracle(x) ** 2))).lower(x).compile()
        return compiled(x), compiled.memory_analysis().temp_size_in_bytes

    short, long = gradient_and_memory(dt=1e-2), gradient_and_memory(dt=1e-4)
    sparse = gradient_and_memory(dt=1e-2, checkpoints=2)
    assert max(short[1], long[1]) < 2**18 and sparse[1] < short[1]
    assert gap(long[0], short[0]) < 1e-3 and gap(sparse[0], short[0]) < 1e-6


def test_frames():
    x = np.float32(smooth_noise(10, 128))
    frames = SMALL.frames(x, interval=0.25)
    assert frames.shape == (5, 128) and np.array_equal(frames[0], x)
    assert gap(frames[2], SMALL.over(0.5)(x)) < 1e-4 and gap(frames[4], SMALL(x)) < 1e-4
    with pytest.raises(ValueError, match="must divide"):
        SMALL.frames(x, interval=0.3)


def test_the_refined_oracle_solves_on_twice_the_grid():
    x = np.float32(smooth_noise(11, 128))
    fine = oa.Burgers(256, viscosity=8e-3)(np.float32(resample(x, 256)))
    assert gap(SMALL.refined()(x), fine[::2]) < 1e-4


@pytest.mark.parametrize(
    "options",
    [{"viscosity": -1.0}, {"dt": 0.0}, {"dt": 1e-9}, {"num_points": 2}, {"time": np.nan}],
)
def test_bad_settings(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        oa.Burgers(**options)


def test_a_wrong_shape():
    with pytest.raises(ValueError, match=r"shape \(128,\), but got \(2, 128\)"):
        SMALL(np.ones((2, 128), np.float32))
