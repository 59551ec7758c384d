"""Families of random periodic inputs in 1D, from which the Burgers suites are made.

Each takes the number of points, its own parameters and a key. Parameters that are a `Number` or an
array may be traced, so that one compilation serves a whole family.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from .draws import normal, positions, uniform
from .sampler import random_field
from .spectra import GaussianSpectrum, MaternSpectrum, Number, PowerLawSpectrum

Line = Float[Array, " points"]


def gaussian(points: int, length: Number, key: PRNGKeyArray) -> Line:
    """White noise, smoothed over this share of the domain."""
    return random_field(key, (points,), GaussianSpectrum(length))


def matern(points: int, length: Number, smoothness: Number, key: PRNGKeyArray) -> Line:
    """A Gaussian field with a Matern spectrum."""
    return random_field(key, (points,), MaternSpectrum(length, smoothness))


def power_law(points: int, alpha: Number, corner: Number, key: PRNGKeyArray) -> Line:
    """A Gaussian field whose amplitudes decay as m^-alpha beyond the mode `corner`."""
    return random_field(key, (points,), PowerLawSpectrum(alpha, corner))


def sine_mix(
    points: int, frequencies: Float[Array, " waves"], decay: Number, key: PRNGKeyArray
) -> Line:
    """Sines of amplitude frequency^-decay and random phase, plus white noise of size 0.05."""
    phase_key, noise_key = jax.random.split(key)
    phases = uniform(phase_key, shape=frequencies.shape)
    turns = jnp.outer(frequencies, positions(points)) + phases[:, None]
    waves = (frequencies**-decay)[:, None] * jnp.sin(2 * math.pi * turns)
    return waves.sum(axis=0) + 0.05 * normal(noise_key, shape=(points,))


def sawtooth(points: int, frequency: Number, key: PRNGKeyArray) -> Line:
    """A sawtooth of random phase, whose teeth rise from 0 to 1."""
    return (frequency * positions(points) + uniform(key)) % 1


def square_wave(points: int, frequency: Number, duty: Number, key: PRNGKeyArray) -> Line:
    """1 for the share `duty` of each period and -1 for the rest, plus white noise of size 0.04."""
    phase_key, noise_key = jax.random.split(key)
    is_high = sawtooth(points, frequency, phase_key) < duty
    return jnp.where(is_high, 1.0, -1.0) + 0.04 * normal(noise_key, shape=(points,))


def piecewise_linear(points: int, knots: int, key: PRNGKeyArray) -> Line:
    """Straight lines between random values at `knots` random positions."""
    knot_positions, values = uniform(key, shape=(2, knots))
    return jnp.interp(positions(points), knot_positions, values, period=np.float32(1))
