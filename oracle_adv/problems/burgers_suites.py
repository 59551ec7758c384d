"""The shifted sets of the Burgers benchmark. The suites are fixed: never tune on them.

A set is a *shape*, which is the name of a family followed by its parameters, and the range that
each of its samples is scaled to. A set's title is made from these as they are written here, and its
random seed from its title. So even writing 4.0 for 4 would change its samples.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Float, PRNGKeyArray

from ..fields import waves
from ..fields.transforms import rescale
from ..fields.waves import Line
from .problem import Sampler, Sets

Shape = tuple[str, *tuple[Any, ...]]

_FAMILIES: dict[str, Callable[..., Line]] = {
    "gaussian": waves.gaussian,  # length
    "matern": waves.matern,  # length, smoothness
    "power law": waves.power_law,  # alpha, corner
    "sines": waves.sine_mix,  # frequencies, decay
    "sawtooth": waves.sawtooth,  # frequency
    "square wave": waves.square_wave,  # frequency, duty
    "piecewise linear": waves.piecewise_linear,  # knots
}

# Each shape with the ranges that it is scaled to, from the paper's Table 32.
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

# The broad suite has each of these shapes in each of these ranges.
_BROAD_SHAPES = [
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
]
_BROAD_RANGES = [(0, 1), (0.25, 0.75), (-0.25, 0.75), (0.3, 1.3), (-0.4, 1.4)]


def training_sampler(points: int) -> Sampler:
    """Noise that is smoothed over 0.03 of the domain, and scaled to [0, 1]."""
    return _sampler(points, ("gaussian", 0.03), low=0, high=1)


def validation_sets(points: int) -> Sets:
    """The sets to tune on."""
    return {
        "rougher": _sampler(points, ("gaussian", 0.01), low=0, high=1),
        "wider": _sampler(points, ("gaussian", 0.03), low=-0.25, high=1.25),
        "matern": _sampler(points, ("matern", 0.06, 2), low=-0.15, high=1.15),
        "power law": _sampler(points, ("power law", 2, 14), low=-0.25, high=1.25),
        "sines": _sampler(points, ("sines", (3, 8, 17), 0.4), low=-0.45, high=1.3),
        "ramps": _sampler(points, ("piecewise linear", 12), low=-0.15, high=0.9),
        "higher": _sampler(points, ("gaussian", 0.02), low=0.2, high=1.4),
        "steps": _sampler(points, ("square wave", 5, 0.6), low=0.1, high=0.9),
    }


def suites(points: int) -> dict[str, Sets]:
    """The paper's 50 sets, and 50 that add smoother, rougher, narrower and shifted inputs."""
    return {
        "paper": _sets(points, _PAPER),
        "broad": _sets(points, dict.fromkeys(_BROAD_SHAPES, _BROAD_RANGES)),
    }


def _sets(points: int, table: dict[Shape, list]) -> Sets:
    sets = {}
    for shape, ranges in table.items():
        description = " ".join(str(part) for part in shape)
        for low, high in ranges:
            sets[f"{description} in [{low}, {high}]"] = _sampler(points, shape, low=low, high=high)
    return sets


def _sampler(points: int, shape: Shape, *, low: float, high: float) -> Sampler:
    family, *parameters = shape
    # As arrays the parameters are traced, so that the sets of one family share a compilation.
    if family != "piecewise linear":  # Its number of knots is a size, which cannot be traced.
        parameters = [np.array(value, np.float32) for value in parameters]
    return Partial(_draw, family, points, parameters, np.array([low, high], np.float32))


def _draw(
    family: str, points: int, parameters: list, ends: Float[Array, " 2"], key: PRNGKeyArray
) -> Line:
    low, high = ends
    return rescale(_FAMILIES[family](points, *parameters, key=key), low=low, high=high)
