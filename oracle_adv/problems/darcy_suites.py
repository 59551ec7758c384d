"""The shifted sets of the Darcy benchmark. The suites are fixed: never tune on them."""

from collections.abc import Callable

import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, PRNGKeyArray

from ..fields import families
from ..fields.transforms import threshold
from .problem import Sampler, Sets

LOW, HIGH = 3.0, 12.0

# Each family, with the ranges of alpha and tau that the broad suite spans.
_FAMILIES: dict[str, tuple[Callable, tuple[float, float], tuple[float, float]]] = {
    "matern smooth": (families.matern, (3.3, 5.2), (1.2, 3)),
    "matern fine": (families.matern, (1.05, 1.8), (7, 16)),
    "high-pass": (families.high_pass, (0.8, 1.6), (5, 13)),
    "band-pass": (families.band_pass, (1.2, 2.6), (2, 8)),
    "wave mix": (families.wave_mix, (1.7, 2.7), (2, 6)),
    "blocky tiles": (families.blocky_tiles, (2, 4), (2, 5)),
    "rectangles": (families.rectangles, (1.2, 1.7), (5, 11)),
    "cellular blobs": (families.cellular_blobs, (1.9, 3.5), (2, 7)),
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


def _draw(family: Callable, points: int, settings: Array, key: PRNGKeyArray) -> Array:
    fraction, alpha, tau = settings
    return threshold(family(points, alpha, tau, key), LOW, HIGH, fraction=fraction)  # pyright: ignore


def _sampler(family: Callable, points: int, *settings: float) -> Sampler:
    return Partial(_draw, family, points, np.array(settings, np.float32))


def training_sampler(points: int, alpha: float = 2, tau: float = 3) -> Sampler:
    """The cosine-basis field, thresholded at zero."""
    return lambda key: threshold(families.matern(points, alpha, tau, key), LOW, HIGH)


def validation_sets(points: int) -> Sets:
    """The sets to tune on."""
    return {
        "finer": training_sampler(points, 1.5, 10),
        "smoother": training_sampler(points, 4, 2),
        "sparse": _sampler(families.matern, points, 0.25, 2, 3),
        "dense": _sampler(families.matern, points, 0.75, 2, 6),
        "waves": _sampler(families.wave_mix, points, 0.35, 3, 7),
        "tiles": _sampler(families.blocky_tiles, points, 0.18, 1.8, 6),
        "blobs": _sampler(families.cellular_blobs, points, 0.62, 1.7, 8),
        "speckle": _sampler(families.high_pass, points, 0.14, 1.7, 4),
    }


def suites(points: int) -> dict[str, Sets]:
    """The paper's 50 sets, and 48 that take every family from sparse to dense."""
    fractions, order = np.linspace(0.16, 0.84, 6), [2, 5, 0, 3, 1, 4]
    broad = {
        name: zip(
            fractions, np.linspace(*alphas, num=6)[order], np.linspace(*taus, num=6), strict=True
        )
        for name, (_, alphas, taus) in _FAMILIES.items()
    }
    return {
        suite: {
            f"{name}, fraction {fraction:.2f}, alpha {alpha:.4g}, tau {tau:.5g}": _sampler(
                _FAMILIES[name][0], points, fraction, alpha, tau
            )
            for name, rows in table.items()
            for fraction, alpha, tau in rows
        }
        for suite, table in (("paper", _PAPER), ("broad", broad))
    }
