import jax
import numpy as np
import pytest
import scipy.fft
import scipy.signal
from helpers import gap
from scipy.interpolate import RegularGridInterpolator
from scipy.ndimage import gaussian_filter

import oracle_adv as oa


def draw(count, *args, **options):
    keys = jax.random.split(jax.random.key(0), count)
    return np.asarray(jax.vmap(lambda key: oa.random_field(key, *args, **options))(keys))


def assert_power(coefficients, expected):
    power = np.mean(np.abs(coefficients) ** 2, axis=0)
    np.testing.assert_allclose(power, expected, rtol=0.15, atol=1e-10)
    assert np.mean(power[expected > 1e-8] / expected[expected > 1e-8]) == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("shape", [(32,), (9, 8)])
@pytest.mark.parametrize(
    ("spectrum", "power"),
    [
        (oa.GaussianSpectrum(0.03), lambda m: np.exp(-((0.03 * 2 * np.pi * m) ** 2))),
        (oa.MaternSpectrum(0.2, 1.5, 1), lambda m: ((0.2**-2 + m**2) / 0.2**-2) ** -2.0),
        (oa.PowerLawSpectrum(2.5, 4), lambda m: (1 + (m / 4) ** 2) ** -2.5),
        (
            oa.LaplacianSpectrum(2.5, 7),
            lambda m: (m > 0) * 7**3 * (4 * np.pi**2 * m**2 + 49) ** -2.5,
        ),
    ],
)
def test_periodic_spectra(shape, spectrum, power, dtype):
    fields = draw(3000, shape, spectrum, dtype=dtype)
    modes = np.meshgrid(*(np.fft.fftfreq(n) * n for n in shape), indexing="ij")
    coefficients = scipy.fft.fftn(np.float64(fields), axes=range(1, fields.ndim), norm="forward")
    assert fields.dtype == dtype
    assert_power(coefficients, power(np.linalg.norm(modes, axis=0)))


@pytest.mark.parametrize(("shape", "exponent"), [((4,), -2.0), ((4, 4), -2.5), ((4, 4, 4), -3.0)])
def test_a_matern_field_has_its_smoothness_in_any_dimension(shape, exponent):
    amplitudes = oa.MaternSpectrum(length=0.5, smoothness=1.5)(np.full(shape, 2.0))
    assert np.allclose(amplitudes**2, 2.0**exponent)


def test_the_cosine_spectrum_of_equation_85():
    fields = draw(3000, (9, 9), oa.LaplacianSpectrum(2, 3, np.pi), periodic=False)
    squares = np.add.outer(*[np.arange(9) ** 2] * 2)
    coefficients = scipy.fft.dctn(np.float64(fields), axes=(1, 2), norm="ortho") / 9
    assert_power(coefficients, (squares > 0) * (3 / (np.pi**2 * squares + 9)) ** 2)


def test_the_gaussian_field_is_smoothed_noise(key):
    noise = np.asarray(jax.random.normal(key, (256,), np.float32))
    field = oa.random_field(key, (256,), oa.GaussianSpectrum(0.03))
    assert gap(field / 16, gaussian_filter(noise, 0.03 * 256, mode="wrap", truncate=8)) < 1e-5


def test_transforms(rng):
    field = rng.normal(size=(20, 20)).astype(np.float32)
    scaled = np.asarray(oa.rescale(field, -1, 3))
    assert (scaled.min(), scaled.max()) == (-1, 3)
    assert np.array_equal(oa.threshold(field, 3, 12), np.where(field >= 0, 12, 3))
    assert np.mean(np.asarray(oa.threshold(field, 0, 1, fraction=0.2))) == pytest.approx(0.2)
    assert gap(oa.signed(field), np.sign(field) * np.sqrt(np.mean(field**2))) < 1e-6
    for transform, raw in [
        (oa.square_centred, field**2),
        (oa.log_abs_centred, np.log1p(abs(field) / field.std())),
    ]:
        assert gap(transform(field), (raw - raw.mean()) / raw.std() * field.std()) < 1e-5
    teeth = scipy.signal.sawtooth(2 * np.pi * 3 * np.arange(20) / 20)
    assert gap(oa.add_sawtooth(field, 3, 0.5), field + 0.5 * teeth[:, None]) < 1e-6


@pytest.mark.parametrize(("old", "new"), [(8, 20), (9, 16), (16, 8), (16, 7), (15, 6)])
def test_spectral_resampling_matches_scipy(old, new, dtype, rng):
    field = rng.normal(size=(2, old, old)).astype(dtype)
    expected = scipy.signal.resample(scipy.signal.resample(field, new, axis=1), new + 1, axis=2)
    assert gap(oa.resample(field, (new, new + 1)), expected) < 1e-5


def test_linear_resampling_matches_scipy(rng):
    field = rng.normal(size=(5, 7)).astype(np.float32)
    interpolate = RegularGridInterpolator([np.linspace(0, 1, n) for n in (5, 7)], field)
    points = np.stack(np.meshgrid(np.linspace(0, 1, 9), np.linspace(0, 1, 5), indexing="ij"), -1)
    assert gap(oa.resample(field, (9, 5), periodic=False), interpolate(points)) < 1e-6
