"""The random vectors that an oracle is tested along, and the products that the tests share.

The tests compare slopes <w, J v>, for a few directions v of the input and weights w of the output.
The VJP, the JVP and finite differences each give these numbers in their own way.
"""

import functools
from typing import Literal, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from ..core import trees
from ..core.batches import as_rows
from ..core.status import Solution
from .flat_oracle import FlatOracle, InputRows, OutputRows
from .taylor import Slopes

Derivative = Literal["VJP", "JVP"]

_NUM_WEIGHTS = 4
TINY = 1e-10  # A vector is scaled by this to expose an absolute tolerance.


class Combinations(NamedTuple):
    """Two vectors a and b, and three made of them. Also what a linear map makes of those five."""

    a: np.ndarray
    b: np.ndarray
    mixed: np.ndarray  # 2 a - 3 b
    tiny: np.ndarray  # TINY a
    zero: np.ndarray

    @classmethod
    def of(cls, a: np.ndarray, b: np.ndarray) -> "Combinations":
        return cls(a=a, b=b, mixed=2 * a - 3 * b, tiny=TINY * a, zero=0 * a)


class Measurements:
    """One oracle at one input. A product that several tests need is computed when first asked for.

    Attributes:
        solver: Makes the solver calls.
        derivatives: Those that the oracle says it has.
        eps: The precision of the coarsest dtype among the input and the output.
        single_precision: Whether that is float32.
        tolerance: The relative error that a derivative may have.
        weights: The vectors w.
        directions_by_part: Two vectors v for each part of the input, by a name for messages.
        directions: Two vectors v that move all the parts at once.
        slope_rounding: The error that rounding alone causes in the slopes.
    """

    def __init__(self, solver: FlatOracle, key: PRNGKeyArray, tolerance: float | None):
        self.solver = solver
        oracle, output = solver.oracle, solver.solution.value
        self.derivatives: list[Derivative] = []
        if oracle.has_vjp:
            self.derivatives.append("VJP")
        if oracle.has_jvp:
            self.derivatives.append("JVP")

        dtypes = [leaf.dtype for leaf in jax.tree.leaves((solver.x, output))]
        self.eps = max(float(np.finfo(dtype).eps) for dtype in dtypes if dtype.kind == "f")
        self.single_precision = self.eps > 1e-10
        if tolerance is None:
            tolerance = max(2e-3 if self.single_precision else 1e-5, 100 * oracle.noise)
        self.tolerance = tolerance

        rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))
        self.weights = _draw_weights(output, rng)
        self.directions_by_part = _draw_directions(solver.x, rng)
        self.directions: InputRows = np.sum(list(self.directions_by_part.values()), axis=0)
        self.slope_rounding = self.eps * float(np.linalg.norm(self.weights * solver.flat_y))

    def first_product(self, derivative: Derivative) -> Solution:
        """One product of this derivative, in the shapes that the oracle gave it."""
        return trees.take(self._vjps if derivative == "VJP" else self._jvps, 0)

    def combinations(self, derivative: Derivative) -> Combinations:
        """What the derivative makes of two vectors, and of their combinations."""
        products = self._vjps if derivative == "VJP" else self._jvps
        return Combinations._make(as_rows(products.value)[: len(Combinations._fields)])

    def slopes(self, derivative: Derivative, vs: InputRows) -> Slopes:
        """<w, J v> for each v and each weight, according to this derivative."""
        if derivative == "JVP":
            return as_rows(self.solver.jvp(vs).value) @ self.weights.T
        pulled = as_rows(self._vjps.value)
        other_weights = pulled[len(Combinations._fields) :]
        return vs @ np.concatenate([pulled[:2], other_weights]).T

    def transposed_slopes(self, derivative: Derivative, vs: InputRows) -> Slopes | None:
        """Those slopes, if the derivative were read as its own transpose. J must be square."""
        if self.solver.flat_x.size != self.solver.flat_y.size:
            return None
        if derivative == "VJP":
            return as_rows(self.solver.vjp(vs).value) @ self.weights.T
        return vs @ as_rows(self.solver.jvp(self.weights).value).T

    @functools.cached_property
    def _vjps(self) -> Solution:
        """J^T times the combinations of the first two weights, and then times the other weights.

        They are taken together, since a later call would have to solve again.
        """
        a, b, *other_weights = self.weights
        return self.solver.vjp(np.stack([*Combinations.of(a, b), *other_weights]))

    @functools.cached_property
    def _jvps(self) -> Solution:
        """J times the combinations of the two directions."""
        a, b = self.directions
        return self.solver.jvp(np.stack(Combinations.of(a, b)))


def _draw_weights(output: PyTree[np.ndarray], rng: np.random.Generator) -> OutputRows:
    """Normal weights over the size of each leaf of the output, so that a small one counts too."""
    leaves = [np.asarray(leaf, np.float64) for leaf in jax.tree.leaves(output)]
    sizes = np.concatenate([np.full(leaf.size, np.abs(leaf).max() or 1) for leaf in leaves])
    return rng.normal(size=(_NUM_WEIGHTS, sizes.size)) / sizes


def _draw_directions(x: PyTree[Array], rng: np.random.Generator) -> dict[str, InputRows]:
    """Two directions for each part of the input, so that a small leaf is not lost in a large."""
    total_size = sum(leaf.size for leaf in jax.tree.leaves(x))
    directions = {}
    start = 0
    for path, leaf in jax.tree.leaves_with_path(x):
        for name, amplitudes in _parts(leaf, f"x{jax.tree_util.keystr(path)}").items():
            pair = np.zeros((2, total_size))
            for direction in pair:
                pattern = _draw_pattern(leaf.shape, rng)
                direction[start : start + leaf.size] = np.ravel(amplitudes * pattern)
            directions[name] = pair
        start += leaf.size
    return directions


def _parts(leaf: Array, name: str) -> dict[str, np.ndarray]:
    """The parts of a leaf that are tested, each with how far its entries move.

    Entries move in proportion to their size, which keeps their signs and suits mixed units. That
    leaves those near zero untested, so if there are many they make a part of their own.
    """
    sizes = np.abs(np.asarray(leaf, np.float64))
    if not sizes.any():
        return {name: np.ones_like(sizes)}
    parts = {name: sizes}
    is_field = sizes.size > 16  # Among a few parameters, a small one may just have other units.
    small = sizes < 0.01 * sizes.max() if is_field else sizes == 0
    if small.mean() > 0.05:
        parts[f"the small entries of {name}"] = np.where(small, 0.1 * sizes.max(), 0)
    return parts


def _draw_pattern(shape: tuple[int, ...], rng: np.random.Generator) -> Float[np.ndarray, "..."]:
    """Noise with an offset. Solvers damp noise, so it also has a long wave along each axis."""
    pattern = rng.uniform(-1, 1, shape) + rng.choice([-0.5, 0.5])
    for axis, points in enumerate(shape):
        wave = np.sin(2 * np.pi * (np.arange(points) / points + rng.uniform()))
        other_axes = tuple(other for other in range(len(shape)) if other != axis)
        pattern = pattern + np.expand_dims(wave, other_axes)
    return pattern / (1 + len(shape))
