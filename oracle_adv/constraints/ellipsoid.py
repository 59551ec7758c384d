"""An ellipsoid with given axes, inside bounds. It is the continuous part of a `DataBall`."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from ..core import trees
from ..core.matrices import product
from ..core.norms import norm, normalise
from .projections import Bounds, bounds_on_z
from .protocol import AbstractConstraint, Scalar, Vector, perturb_within
from .subspace import Coefficients, Frame, nearest_allowed


class Ellipsoid(AbstractConstraint):
    """Allows the changes `scale * (lengths * w) @ axes`, for all w of 2-norm at most `radius`.

    Distances are those between the coordinates w, in which the set is a round ball. So are the
    steepest steps: one of the whole radius reaches the maximum of a linear function, however
    unequal the lengths are.

    All its arrays have the dtype of z.

    Attributes:
        axes: Orthonormal rows.
        lengths: The semi-axis along each, for a radius of 1.
        scale: The unit of each entry.
        reach: The largest z of each entry, for a radius of 1.
        limits: Bounds on the input, which must contain the clean one.
    """

    radius: Scalar
    axes: Float[Array, "rank size"]
    lengths: Float[Array, " rank"]
    scale: Vector
    reach: Vector
    limits: Bounds

    def unit(self, x: PyTree[Array]) -> Vector:
        return self.scale

    def bounds(self, x: PyTree[Array]) -> Bounds:
        return self.limits

    def norm(self, z: Vector) -> Scalar:
        return norm(self._rounded(z))

    def project(self, x: PyTree[Array], z: Vector) -> Vector:
        return _nearest(self, x, self._rounded(z), jnp.zeros_like(z))

    def move(self, x: PyTree[Array], z: Vector, g: Vector, size: Scalar, steepest: bool) -> Vector:
        if steepest:
            direction = normalise(self.lengths * self._analyse(normalise(g)))
        else:
            direction = self._rounded(g)
        return _nearest(self, x, self._rounded(z) + size * direction, z)

    def apply(self, x: PyTree[Array], z: Vector) -> PyTree[Array]:
        return perturb_within(x, self.scale * z, self.limits)

    def allowed_part(self, x: PyTree[Array], g: Vector) -> Vector:
        return self._synthesise(self._analyse(g))

    def stretch(self, x: PyTree[Array], v: Vector) -> Vector:
        return self._synthesise(self.lengths * self._analyse(v))

    def random_direction(self, x: PyTree[Array], key: PRNGKeyArray) -> Vector:
        """The direction of a draw from the Gaussian whose contours have the ellipsoid's shape."""
        w = jax.random.normal(key, self.lengths.shape, self.lengths.dtype)
        return self._synthesise(normalise(self.lengths * w))

    def _analyse(self, z: Vector) -> Coefficients:
        return product(self.axes, z)

    def _synthesise(self, coefficients: Coefficients) -> Vector:
        return product(coefficients, self.axes)

    def _rounded(self, z: Vector) -> Coefficients:
        """The coordinates w of z."""
        return self._analyse(z) / self.lengths


@jax.jit  # One attack projects in several places, which then share one trace.
def _nearest(ellipsoid: Ellipsoid, x: PyTree[Array], target: Coefficients, start: Vector) -> Vector:
    frame = Frame(
        analyse=ellipsoid._analyse,
        synthesise=ellipsoid._synthesise,
        lengths=ellipsoid.lengths,
        reach=ellipsoid.reach,
    )
    bounds = bounds_on_z(ellipsoid.limits, trees.flatten(x), ellipsoid.scale)
    return nearest_allowed(frame, target, ellipsoid.radius, bounds, start)
