"""The random vectors that an oracle is tested along, and the products that the tests share.

The tests compare slopes <w, J v>, for a few directions v of the input and weights w of the output.
The VJP, the JVP and finite differences each give these numbers in their own way.
"""

import functools
from typing import Literal, NamedTuple

import jax
import numpy as np
from jaxtyping import PRNGKeyArray, PyTree

from ..core import trees
from ..core.batches import as_rows
from ..core.status import Solution
from ..core.taylor import Slopes
from .directions import draw_directions, generator
from .flat_oracle import FlatOracle
from .rows import InputRows, OutputRows

Derivative = Literal["VJP", "JVP"]

NUM_WEIGHTS = 4
TINY = 1e-10  # A vector is scaled by this to expose an absolute tolerance.


class Combinations(NamedTuple):
    """Two vectors a and b, and three made of them. Also what a linear map makes of those five."""

    a: np.ndarray
    b: np.ndarray
    mixed: np.ndarray  # 2 a - 3 b
    tiny: np.ndarray  # TINY a
    zero: np.ndarray

    @classmethod
    def of(cls, a: np.ndarray, b: np.ndarray) -> Combinations:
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

        self.eps = solver.rows.eps
        self.single_precision = self.eps > 1e-10
        if tolerance is None:
            tolerance = max(2e-3 if self.single_precision else 1e-5, 100 * oracle.noise)
        self.tolerance = tolerance

        rng = generator(key)
        self.weights = _draw_weights(output, rng)
        self.directions_by_part = draw_directions(solver.surroundings, solver.flat_x, rng)
        no_change = np.zeros((2, solver.flat_x.size))
        self.directions: InputRows = sum(self.directions_by_part.values(), no_change)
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
    return rng.normal(size=(NUM_WEIGHTS, sizes.size)) / sizes
