"""The shifted sets of the Burgers benchmark. The suites are fixed: never tune on them."""

from collections.abc import Callable

import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, PRNGKeyArray

from ..fields import families
from ..fields.sampler import random_field
from ..fields.spectra import GaussianSpectrum, MaternSpectrum, PowerLawSpectrum
from ..fields.transforms import rescale
from .problem import Sampler, Sets


def _field(spectrum: Callable) -> Callable:
    return lambda points, *args: random_field(args[-1], (points,), spectrum(*args[:-1]))


_FAMILIES = {
    "gaussian": _field(GaussianSpectrum),
    "matern": _field(MaternSpectrum),
    "power law": _field(PowerLawSpectrum),
    "sines": families.sine_mix,
    "sawtooth": families.sawtooth,
    "square wave": families.square_wave,
    "piecewise linear": families.piecewise_linear,
}

# Each family with its parameters, and the ranges that it is scaled to, from the paper's Table 32.
# fmt: off
_PAPER = {
    ("gaussian", 0.012): [
        (-0.2, 1.2), (-0.3, 1.3), (0.15, 1.25), (0, 1.2), (-0.1, 1.1), (-0.5, 1.5), (0.05, 1.05),
    ],
    ("gaussian", 0.009): [(-0.3, 1.3), (0.15, 1.25), (0, 1.2), (-0.5, 1.5), (-0.2, 1.2)],
    ("matern", 0.055, 4): [(-0.3, 1.3), (-0.5, 1.5)],
    ("matern", 0.04, 2.5): [(-0.3, 1.3), (-0.5, 1.5), (0.15, 1.25), (-0.65, 1.35), (0, 1.5)],
    ("matern", 0.08, 2.5): [(-0.3, 1.3), (-0.5, 1.5)],
    ("matern", 0.03, 1.5): [(0, 1.5)],
    ("power law", 2.5, 18): [(-0.2, 1.2), (-0.5, 1.5), (-0.1, 1.1)],
    ("power law", 1.5, 10): [(-0.5, 1.5)],
    ("power law", 3, 24): [(-0.2, 1.2), (-0.1, 1.1), (-0.5, 1.5)],
    ("power law", 1.2, 8): [(-0.5, 1.5)],
    ("power law", 2.2, 16): [(-0.2, 1.2)],
    ("power law", 3.5, 28): [(0.15, 1.25), (-0.5, 1.5)],
    ("power law", 4, 36): [(-0.5, 1.5), (0.15, 1.25)],
    ("power law", 1.8, 12): [(-0.5, 1.5)],
    ("sines", (5, 9, 15, 23), 0.25): [
        (0, 1.5), (-0.3, 1.3), (-0.65, 1.35), (-0.5, 1.5), (-0.2, 1.2),
    ],
    ("sines", (7, 19, 43, 89), 0.15): [
        (0, 1.5), (-0.3, 1.3), (-0.2, 1.2), (-0.5, 1.5), (-0.65, 1.35),
    ],
    ("sines", (5, 10, 20, 40, 80), 0.9): [(-0.1, 1.1)],
    ("sines", (4, 7, 11), 0.35): [(-0.3, 1.3)],
    ("sawtooth", 2): [(0.15, 1.25)],
    ("square wave", 7, 0.35): [(0, 1.2)],
}
# fmt: on

_BROAD = dict.fromkeys(
    [
        ("gaussian", 0.08),
        ("gaussian", 0.018),
        ("gaussian", 0.005),
        ("matern", 0.25, 1),
        ("power law", 0.7, 5),
        ("piecewise linear", 6),
        ("piecewise linear", 24),
        ("sines", (2, 3, 13), 0.5),
        ("sawtooth", 3),
        ("square wave", 3, 0.5),
    ],
    ((0, 1), (0.25, 0.75), (-0.25, 0.75), (0.3, 1.3), (-0.4, 1.4)),
)


def _draw(family: str, points: int, parameters: list, ends: Array, key: PRNGKeyArray) -> Array:
    return rescale(_FAMILIES[family](points, *parameters, key), *ends)  # pyright: ignore


def sampler(points: int, shape: tuple, low: float, high: float) -> Sampler:
    """One family, given as its name and parameters, scaled to a range."""
    family, *parameters = shape
    if family != "piecewise linear":  # Its number of knots is a shape, which cannot be traced.
        parameters = [np.array(value, np.float32) for value in parameters]
    return Partial(_draw, family, points, parameters, np.array([low, high], np.float32))


def validation_sets(points: int) -> Sets:
    """The sets to tune on."""
    return {
        "rougher": sampler(points, ("gaussian", 0.01), 0, 1),
        "wider": sampler(points, ("gaussian", 0.03), -0.25, 1.25),
        "matern": sampler(points, ("matern", 0.06, 2), -0.15, 1.15),
        "power law": sampler(points, ("power law", 2, 14), -0.25, 1.25),
        "sines": sampler(points, ("sines", (3, 8, 17), 0.4), -0.45, 1.3),
        "ramps": sampler(points, ("piecewise linear", 12), -0.15, 0.9),
        "higher": sampler(points, ("gaussian", 0.02), 0.2, 1.4),
        "steps": sampler(points, ("square wave", 5, 0.6), 0.1, 0.9),
    }


def suites(points: int) -> dict[str, Sets]:
    """The paper's 50 sets, and 50 that add smoother, rougher, narrower and shifted inputs."""
    return {
        suite: {
            f"{' '.join(map(str, shape))} in [{low}, {high}]": sampler(points, shape, low, high)
            for shape, ranges in table.items()
            for low, high in ranges
        }
        for suite, table in (("paper", _PAPER), ("broad", _BROAD))
    }
