"""Families of random textures on a square, which the Darcy suites threshold to two values.

Each takes the number of points on a side, the parameters alpha and tau of a `LaplacianSpectrum`,
and a key. Alpha and tau may be traced, so that one compilation serves a whole family. The textures
that are made of shapes use them for a weak Gaussian field on top, which roughens the edges.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.scipy.special import ndtr
from jaxtyping import Array, Float, PRNGKeyArray

from ..core.norms import nonzero
from .draws import normal, positions, uniform
from .sampler import random_field
from .spectra import LaplacianSpectrum, Modes, Number

Square = Float[Array, "points points"]


def matern(points: int, alpha: Number, tau: Number, key: PRNGKeyArray) -> Square:
    """A Gaussian field in the cosine basis, like that of the Darcy training inputs."""
    return _filtered_matern(points, alpha, tau, key, gain=jnp.ones_like)


def high_pass(points: int, alpha: Number, tau: Number, key: PRNGKeyArray) -> Square:
    """The `matern` field without its longest waves."""

    def gain(wavenumber: Modes) -> Modes:
        return (wavenumber / (wavenumber + 0.045)) ** 1.8

    return _filtered_matern(points, alpha, tau, key, gain)


def band_pass(points: int, alpha: Number, tau: Number, key: PRNGKeyArray) -> Square:
    """The part of the `matern` field that lies in a random band of wavenumbers."""
    field_key, centre_key, width_key = jax.random.split(key, 3)
    centre = uniform(centre_key, 0.08, 0.34)
    width = uniform(width_key, 0.035, 0.12)

    def gain(wavenumber: Modes) -> Modes:
        return _bell((wavenumber - centre) / width)

    return _filtered_matern(points, alpha, tau, field_key, gain)


def wave_mix(points: int, alpha: Number, tau: Number, key: PRNGKeyArray) -> Square:
    """A plane wave at a random angle, a weaker one across it, and a little of `matern`."""
    field_key, angle_key, frequency_key, phase_key = jax.random.split(key, 4)
    angle = uniform(angle_key, 0, math.pi)
    frequencies = uniform(frequency_key, 2, 12, shape=(2,))
    phases = uniform(phase_key, shape=(2,))
    x = positions(points)

    def wave(index: int) -> Square:
        heading = angle + index * math.pi / 2
        distance = jnp.cos(heading) * x[:, None] + jnp.sin(heading) * x[None]
        return jnp.sin(2 * math.pi * (frequencies[index] * distance + phases[index]))

    return wave(0) + 0.55 * wave(1) + 0.35 * _standardise(matern(points, alpha, tau, field_key))


def blocky_tiles(points: int, alpha: Number, tau: Number, key: PRNGKeyArray) -> Square:
    """4 to 17 tiles a side with random values, blurred by a quarter tile, and some `matern`."""
    field_key, count_key, value_key = jax.random.split(key, 3)
    most = 17
    count = jnp.floor(uniform(count_key, 4, most + 1))

    # Shapes cannot be random, so there are always `most` tiles, and the spare ones lie at infinity.
    edges = jnp.arange(most + 1, dtype=jnp.float32)
    edges = jnp.where(edges == 0, -jnp.inf, jnp.where(edges >= count, jnp.inf, edges))
    # Along one axis, `shares[i, j]` is how much of the blur around point i falls in tile j.
    shares = jnp.diff(ndtr(4 * (edges[None] - count * positions(points)[:, None])), axis=1)

    values = normal(value_key, shape=(most, most))
    tiles = jnp.linalg.multi_dot([shares, values, shares.T], precision="highest")
    return _standardise(tiles) + 0.25 * _standardise(matern(points, alpha, tau, field_key))


def rectangles(points: int, alpha: Number, tau: Number, key: PRNGKeyArray) -> Square:
    """5 to 27 rectangles of random sign, and a little of `high_pass`."""
    field_key, centre_key, side_key, sum_key = jax.random.split(key, 4)
    most = 27
    offsets = _offsets_from_random_centres(points, most, centre_key)
    sides = uniform(side_key, 1 / 18, 1 / 4, shape=(2, most, 1))
    inside = jnp.abs(offsets) < sides / 2
    shapes = _sum_of_shapes(inside.astype(jnp.float32), fewest=5, key=sum_key)
    return shapes + 0.2 * _standardise(high_pass(points, alpha, tau, field_key))


def cellular_blobs(points: int, alpha: Number, tau: Number, key: PRNGKeyArray) -> Square:
    """15 to 81 round Gaussian blobs of random sign, and a little of `band_pass`."""
    field_key, centre_key, width_key, sum_key = jax.random.split(key, 4)
    most = 81
    offsets = _offsets_from_random_centres(points, most, centre_key)
    widths = uniform(width_key, 0.025, 0.09, shape=(1, most, 1))
    shapes = _sum_of_shapes(_bell(offsets / widths), fewest=15, key=sum_key)
    return shapes + 0.25 * _standardise(band_pass(points, alpha, tau, field_key))


def _filtered_matern(
    points: int, alpha: Number, tau: Number, key: PRNGKeyArray, gain: Callable[[Modes], Modes]
) -> Square:
    """`gain` scales each mode, given its wavenumber as a share of the largest on the grid."""
    unfiltered = LaplacianSpectrum(alpha, tau, wavenumber=math.pi)

    def spectrum(m: Modes) -> Modes:
        return unfiltered(m) * gain(m / m.max())

    return random_field(key, (points, points), spectrum, periodic=False)


def _offsets_from_random_centres(
    points: int, count: int, key: PRNGKeyArray
) -> Float[Array, "2 count points"]:
    """For each of the two axes and each of `count` shapes, every position minus its centre."""
    return positions(points)[None, None] - uniform(key, shape=(2, count, 1))


def _sum_of_shapes(
    profiles: Float[Array, "2 most points"], *, fewest: int, key: PRNGKeyArray
) -> Square:
    """The standardised sum of a random number of shapes, each with a random sign.

    A shape is the product of its profile along the first axis and its profile along the second.
    """
    count_key, sign_key = jax.random.split(key)
    most = profiles.shape[1]
    count = jnp.floor(uniform(count_key, fewest, most + 1))
    is_used = jnp.arange(most, dtype=jnp.float32) < count
    signs = jnp.where(is_used, jnp.sign(normal(sign_key, shape=(most,))), 0)
    first, second = profiles
    return _standardise(jnp.einsum("s,si,sj->ij", signs, first, second, precision="highest"))


def _bell(x: Float[Array, " *shape"]) -> Float[Array, " *shape"]:
    return jnp.exp(-(x**2) / 2)


def _standardise(field: Square) -> Square:
    return (field - field.mean()) / nonzero(field.std())
