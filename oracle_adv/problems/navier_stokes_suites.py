"""The shifted sets of the Navier-Stokes benchmark. The suites are fixed: never tune on them.

A set's random seed is made from its title, so titles must not change.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Float, PRNGKeyArray

from ..fields.sampler import random_field
from ..fields.spectra import LaplacianSpectrum
from ..fields.transforms import Field, add_sawtooth, log_abs_centred, signed, square_centred
from .problem import Sampler, Sets

Transform = Callable[[Field], Field]

# What each set of the far suite does to a training input.
_FAR: dict[str, Transform] = {
    "halved": lambda field: field / 2,
    "doubled": lambda field: 2 * field,
    "raised": lambda field: field + 0.25,
    "lowered": lambda field: field - 0.25,
    "scaled and raised": lambda field: 1.75 * field + 0.15,
    "signed": signed,
    "squared and doubled": lambda field: 2 * square_centred(field),
    "log-absolute": log_abs_centred,
    "with a sawtooth": functools.partial(add_sawtooth, frequency=3, amplitude=0.3),
}


def sampler(
    points: int, alpha: float = 2.5, tau: float = 7, transform: Transform | None = None
) -> Sampler:
    """Initial vorticity as in the paper's equation 89. The defaults give the training inputs."""
    # As an array the parameters are traced, so that all the spectra share one compilation.
    return Partial(_draw, points, np.array([alpha, tau], np.float32), transform)


def validation_sets(points: int) -> Sets:
    """The sets to tune on."""
    return {
        "rougher": sampler(points, alpha=1.8, tau=9),
        "smoother": sampler(points, alpha=3.5, tau=6),
        "stronger": sampler(points, transform=_stronger),
        "squared": sampler(points, transform=square_centred),
    }


def suites(points: int) -> dict[str, Sets]:
    """Other spectra, near the training one and further off, and transforms of training inputs."""
    return {
        "near": _other_spectra(points, alphas=(1.5, 3, 4.5), taus=(4, 8, 12)),
        "mid": _other_spectra(points, alphas=(0.8, 2.5, 6), taus=(2, 15, 20)),
        "far": {title: sampler(points, transform=change) for title, change in _FAR.items()},
    }


def _other_spectra(points: int, alphas: Sequence[float], taus: Sequence[float]) -> Sets:
    return {
        f"alpha {alpha}, tau {tau}": sampler(points, alpha=alpha, tau=tau)
        for alpha, tau in itertools.product(alphas, taus)
    }


def _stronger(field: Field) -> Field:
    return 1.5 * field


def _draw(
    points: int, parameters: Float[Array, " 2"], transform: Transform | None, key: PRNGKeyArray
) -> Field:
    alpha, tau = parameters
    field = math.sqrt(2) * random_field(key, (points, points), LaplacianSpectrum(alpha, tau))
    return field if transform is None else transform(field)
