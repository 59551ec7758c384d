"""The shifted sets of the Darcy benchmark. The suites are fixed: never tune on them.

A set is a texture with its parameters alpha and tau, thresholded so that a given fraction of each
sample has the high value. A set's random seed is made from its title, so titles must not change.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Float, PRNGKeyArray

from ..fields import textures
from ..fields.textures import Square
from ..fields.transforms import threshold
from .problem import Sampler, Sets

LOW = 3.0
HIGH = 12.0

Texture = Callable[..., Square]
Row = tuple[float, float, float]  # The high fraction, alpha and tau.


class _Family(NamedTuple):
    """A texture, with the ranges of its parameters that the broad suite spans."""

    texture: Texture
    alphas: tuple[float, float]
    taus: tuple[float, float]


_FAMILIES = {
    "matern smooth": _Family(textures.matern, alphas=(3.3, 5.2), taus=(1.2, 3)),
    "matern fine": _Family(textures.matern, alphas=(1.05, 1.8), taus=(7, 16)),
    "high-pass": _Family(textures.high_pass, alphas=(0.8, 1.6), taus=(5, 13)),
    "band-pass": _Family(textures.band_pass, alphas=(1.2, 2.6), taus=(2, 8)),
    "wave mix": _Family(textures.wave_mix, alphas=(1.7, 2.7), taus=(2, 6)),
    "blocky tiles": _Family(textures.blocky_tiles, alphas=(2, 4), taus=(2, 5)),
    "rectangles": _Family(textures.rectangles, alphas=(1.2, 1.7), taus=(5, 11)),
    "cellular blobs": _Family(textures.cellular_blobs, alphas=(1.9, 3.5), taus=(2, 7)),
}

# The high fraction, alpha and tau of each set in the paper's Table 34.
# fmt: off
_PAPER = {
    "matern smooth": [
        (0.12, 3.659, 2.056), (0.16, 3.557, 2.390), (0.20, 3.632, 2.957), (0.24, 4.169, 1.663),
        (0.12, 4.068, 2.803), (0.16, 4.674, 1.274), (0.20, 3.309, 2.228),
    ],
    "matern fine": [
        (0.24, 1.776, 11.864), (0.12, 1.372, 13.359), (0.16, 1.052, 9.110), (0.20, 1.325, 12.825),
        (0.24, 1.777, 7.674), (0.12, 1.133, 8.361), (0.16, 1.397, 9.918),
    ],
    "high-pass": [
        (0.20, 1.399, 8.090), (0.24, 1.110, 11.727), (0.12, 1.265, 6.963), (0.16, 1.592, 12.836),
        (0.20, 1.385, 10.283), (0.24, 1.182, 11.687),
    ],
    "band-pass": [
        (0.16, 2.165, 3.047), (0.20, 1.805, 4.092), (0.24, 2.182, 4.944), (0.12, 1.897, 7.667),
        (0.16, 1.272, 5.442), (0.20, 1.226, 2.629),
    ],
    "wave mix": [
        (0.12, 2.343, 2.217), (0.16, 2.262, 4.329), (0.20, 2.694, 4.607), (0.24, 1.718, 2.966),
        (0.12, 1.723, 5.416), (0.16, 1.826, 5.317),
    ],
    "blocky tiles": [
        (0.24, 3.854, 3.600), (0.12, 2.005, 4.792), (0.16, 3.295, 4.966), (0.20, 2.062, 2.298),
        (0.24, 2.238, 3.799), (0.12, 2.727, 2.094),
    ],
    "rectangles": [
        (0.20, 1.441, 6.328), (0.24, 1.677, 9.583), (0.12, 1.432, 10.224), (0.16, 1.242, 5.532),
        (0.20, 1.498, 8.369), (0.24, 1.572, 7.630),
    ],
    "cellular blobs": [
        (0.16, 1.974, 4.609), (0.20, 3.272, 2.598), (0.24, 2.775, 4.180), (0.12, 2.193, 5.777),
        (0.16, 3.472, 5.790), (0.20, 3.355, 6.182),
    ],
}
# fmt: on


def training_sampler(points: int, alpha: float = 2, tau: float = 3) -> Sampler:
    """The Matern texture, thresholded at zero. The defaults are those of the training inputs."""
    return Partial(_draw_at_zero, points, alpha, tau)


def validation_sets(points: int) -> Sets:
    """The sets to tune on."""
    return {
        "finer": training_sampler(points, alpha=1.5, tau=10),
        "smoother": training_sampler(points, alpha=4, tau=2),
        "sparse": _sampler(textures.matern, points, fraction=0.25, alpha=2, tau=3),
        "dense": _sampler(textures.matern, points, fraction=0.75, alpha=2, tau=6),
        "waves": _sampler(textures.wave_mix, points, fraction=0.35, alpha=3, tau=7),
        "tiles": _sampler(textures.blocky_tiles, points, fraction=0.18, alpha=1.8, tau=6),
        "blobs": _sampler(textures.cellular_blobs, points, fraction=0.62, alpha=1.7, tau=8),
        "speckle": _sampler(textures.high_pass, points, fraction=0.14, alpha=1.7, tau=4),
    }


def suites(points: int) -> dict[str, Sets]:
    """The paper's 50 sets, and 48 that take every family from sparse to dense."""
    broad = {name: _broad_rows(family) for name, family in _FAMILIES.items()}
    return {"paper": _sets(points, _PAPER), "broad": _sets(points, broad)}


def _broad_rows(family: _Family) -> Iterable[Row]:
    """Six sets that span a family's ranges. Alpha is shuffled, so as not to rise with the rest."""
    fractions = np.linspace(0.16, 0.84, num=6)
    alphas = np.linspace(*family.alphas, num=6)[[2, 5, 0, 3, 1, 4]]
    taus = np.linspace(*family.taus, num=6)
    return zip(fractions, alphas, taus, strict=True)


def _sets(points: int, table: Mapping[str, Iterable[Row]]) -> Sets:
    sets = {}
    for name, rows in table.items():
        texture = _FAMILIES[name].texture
        for fraction, alpha, tau in rows:
            title = f"{name}, fraction {fraction:.2f}, alpha {alpha:.4g}, tau {tau:.5g}"
            sets[title] = _sampler(texture, points, fraction=fraction, alpha=alpha, tau=tau)
    return sets


def _sampler(
    texture: Texture, points: int, *, fraction: float, alpha: float, tau: float
) -> Sampler:
    # As an array the parameters are traced, so that the sets of one texture share a compilation.
    return Partial(_draw, texture, points, np.array([fraction, alpha, tau], np.float32))


def _draw(texture: Texture, points: int, row: Float[Array, " 3"], key: PRNGKeyArray) -> Square:
    fraction, alpha, tau = row
    return threshold(texture(points, alpha, tau, key), LOW, HIGH, fraction=fraction)


def _draw_at_zero(points: int, alpha: float, tau: float, key: PRNGKeyArray) -> Square:
    return threshold(textures.matern(points, alpha, tau, key), LOW, HIGH)
