"""The shifted sets of the Navier-Stokes benchmark. The suites are fixed: never tune on them."""

import math
from collections.abc import Callable

import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, PRNGKeyArray

from ..fields.sampler import random_field
from ..fields.spectra import LaplacianSpectrum
from ..fields.transforms import add_sawtooth, log_abs_centred, signed, square_centred
from .problem import Sampler, Sets

_SPECTRA = {
    "near": [(alpha, tau) for alpha in (1.5, 3, 4.5) for tau in (4, 8, 12)],
    "mid": [(alpha, tau) for alpha in (0.8, 2.5, 6) for tau in (2, 15, 20)],
}
_FAR = {
    "halved": lambda field: field / 2,
    "doubled": lambda field: 2 * field,
    "raised": lambda field: field + 0.25,
    "lowered": lambda field: field - 0.25,
    "scaled and raised": lambda field: 1.75 * field + 0.15,
    "signed": signed,
    "squared and doubled": lambda field: 2 * square_centred(field),
    "log-absolute": log_abs_centred,
    "with a sawtooth": lambda field: add_sawtooth(field, 3, 0.3),
}


def _draw(points: int, spectrum: Array, transform: Callable | None, key: PRNGKeyArray) -> Array:
    field = math.sqrt(2) * random_field(key, (points, points), LaplacianSpectrum(*spectrum))  # pyright: ignore
    return field if transform is None else transform(field)


def sampler(
    points: int, alpha: float = 2.5, tau: float = 7, transform: Callable | None = None
) -> Sampler:
    """The paper's equation 89. The defaults are those of the training inputs."""
    return Partial(_draw, points, np.array([alpha, tau], np.float32), transform)


def validation_sets(points: int) -> Sets:
    """The sets to tune on."""
    return {
        "rougher": sampler(points, 1.8, 9),
        "smoother": sampler(points, 3.5, 6),
        "stronger": sampler(points, transform=lambda field: 1.5 * field),
        "squared": sampler(points, transform=square_centred),
    }


def suites(points: int) -> dict[str, Sets]:
    """Other spectra, near the training one and further off, and transforms of training inputs."""
    spectra = {
        suite: {f"alpha {alpha}, tau {tau}": sampler(points, alpha, tau) for alpha, tau in pairs}
        for suite, pairs in _SPECTRA.items()
    }
    return {**spectra, "far": {name: sampler(points, transform=fn) for name, fn in _FAR.items()}}
