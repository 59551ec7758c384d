"""The families of shifted inputs: periodic waves in 1D, and latent textures in 2D.

Each takes the points on an axis, its parameters and a key. Parameters may be traced, so one
compilation serves a whole family.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtr
from jaxtyping import Array, Float, PRNGKeyArray

from ..core.norms import nonzero
from .sampler import random_field
from .spectra import LaplacianSpectrum

Line = Float[Array, " points"]
Square = Float[Array, "points points"]


def _uniform(key: PRNGKeyArray, low: float = 0, high: float = 1, shape: tuple = ()) -> Array:
    return jax.random.uniform(key, shape, jnp.float32, low, high)


def _normal(key: PRNGKeyArray, *shape: int) -> Array:
    return jax.random.normal(key, shape, jnp.float32)


def _positions(points: int) -> Line:
    return jnp.arange(points, dtype=jnp.float32) / points


def _standard(field: Square) -> Square:
    return (field - field.mean()) / nonzero(field.std())


def sine_mix(points: int, frequencies: Array, decay: float, key: PRNGKeyArray) -> Line:
    """Sines of amplitude frequency^-decay and random phase, plus white noise of 0.05."""
    phase_key, noise_key = jax.random.split(key)
    phases = _uniform(phase_key, shape=frequencies.shape)
    turns = jnp.outer(frequencies, _positions(points)) + phases[:, None]
    waves = (frequencies**-decay)[:, None] * jnp.sin(2 * math.pi * turns)
    return waves.sum(axis=0) + 0.05 * _normal(noise_key, points)


def sawtooth(points: int, frequency: float, key: PRNGKeyArray) -> Line:
    """A rising sawtooth of random phase."""
    return (frequency * _positions(points) + _uniform(key)) % 1


def square_wave(points: int, frequency: float, duty: float, key: PRNGKeyArray) -> Line:
    """1 for the share `duty` of each period and -1 for the rest, plus white noise of 0.04."""
    phase_key, noise_key = jax.random.split(key)
    high = sawtooth(points, frequency, phase_key) < duty
    return jnp.where(high, 1.0, -1.0) + 0.04 * _normal(noise_key, points)


def piecewise_linear(points: int, knots: int, key: PRNGKeyArray) -> Line:
    """Straight lines between random values at random positions."""
    positions, values = _uniform(key, shape=(2, knots))
    return jnp.interp(_positions(points), positions, values, period=np.float32(1))


def matern(points: int, alpha: float, tau: float, key: PRNGKeyArray, gain=lambda r: 1) -> Square:
    """The cosine-basis field, times a gain in r, the wavenumber over its largest."""
    spectrum = LaplacianSpectrum(alpha, tau, wavenumber=math.pi)
    filtered = lambda m: spectrum(m) * gain(m / m.max())
    return random_field(key, (points, points), filtered, periodic=False)


def high_pass(points: int, alpha: float, tau: float, key: PRNGKeyArray) -> Square:
    """That field without its longest waves."""
    return matern(points, alpha, tau, key, lambda r: (r / (r + 0.045)) ** 1.8)


def band_pass(points: int, alpha: float, tau: float, key: PRNGKeyArray) -> Square:
    """That field in a random Gaussian band."""
    key, centre_key, width_key = jax.random.split(key, 3)
    centre, width = _uniform(centre_key, 0.08, 0.34), _uniform(width_key, 0.035, 0.12)
    return matern(points, alpha, tau, key, lambda r: jnp.exp(-(((r - centre) / width) ** 2) / 2))


def wave_mix(points: int, alpha: float, tau: float, key: PRNGKeyArray) -> Square:
    """A plane wave at a random angle, a weaker one across it, and a little of that field."""
    key, angle_key, frequency_key, phase_key = jax.random.split(key, 4)
    angle, x = _uniform(angle_key, 0, math.pi), _positions(points)
    frequencies, phases = _uniform(frequency_key, 2, 12, (2,)), _uniform(phase_key, shape=(2,))

    def wave(i: int) -> Square:
        turned = angle + i * math.pi / 2
        along = jnp.cos(turned) * x[:, None] + jnp.sin(turned) * x[None]
        return jnp.sin(2 * math.pi * (frequencies[i] * along + phases[i]))

    return wave(0) + 0.55 * wave(1) + 0.35 * _standard(matern(points, alpha, tau, key))


def blocky_tiles(points: int, alpha: float, tau: float, key: PRNGKeyArray) -> Square:
    """4 to 17 random tiles a side, blurred by a quarter tile, and a little of that field."""
    key, count_key, value_key = jax.random.split(key, 3)
    count = jnp.floor(_uniform(count_key, 4, 18))
    edges = jnp.arange(18, dtype=jnp.float32)
    edges = jnp.where(edges == 0, -jnp.inf, jnp.where(edges >= count, jnp.inf, edges))
    cover = jnp.diff(ndtr(4 * (edges[None] - count * _positions(points)[:, None])), axis=1)
    tiles = jnp.linalg.multi_dot([cover, _normal(value_key, 17, 17), cover.T], precision="highest")
    return _standard(tiles) + 0.25 * _standard(matern(points, alpha, tau, key))


def _scatter(key: PRNGKeyArray, fewest: int, profiles: Float[Array, "2 most points"]) -> Square:
    """The sum of a random number of shapes, each a signed product of two profiles."""
    count_key, sign_key = jax.random.split(key)
    most = profiles.shape[1]
    used = jnp.arange(most, dtype=jnp.float32) < jnp.floor(_uniform(count_key, fewest, most + 1))
    signs = jnp.where(used, jnp.sign(_normal(sign_key, most)), 0)
    return _standard(jnp.einsum("s,si,sj->ij", signs, *profiles, precision="highest"))


def rectangles(points: int, alpha: float, tau: float, key: PRNGKeyArray) -> Square:
    """5 to 27 signed boxes, and a little of the high-pass field."""
    key, centre_key, side_key, scatter_key = jax.random.split(key, 4)
    offsets = _positions(points)[None, None] - _uniform(centre_key, shape=(2, 27, 1))
    inside = jnp.abs(offsets) < _uniform(side_key, 1 / 18, 1 / 4, (2, 27, 1)) / 2
    boxes = _scatter(scatter_key, 5, inside.astype(jnp.float32))
    return boxes + 0.2 * _standard(high_pass(points, alpha, tau, key))


def cellular_blobs(points: int, alpha: float, tau: float, key: PRNGKeyArray) -> Square:
    """15 to 81 signed Gaussian blobs, and a little of the band-pass field."""
    key, centre_key, width_key, scatter_key = jax.random.split(key, 4)
    offsets = _positions(points)[None, None] - _uniform(centre_key, shape=(2, 81, 1))
    profiles = jnp.exp(-((offsets / _uniform(width_key, 0.025, 0.09, (1, 81, 1))) ** 2) / 2)
    return _scatter(scatter_key, 15, profiles) + 0.25 * _standard(
        band_pass(points, alpha, tau, key)
    )
