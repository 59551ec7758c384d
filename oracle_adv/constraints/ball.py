"""The Lp ball."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, PyTree

from ..core import trees
from ..core.arguments import check_exponent, check_positive
from ..core.norms import nonzero, norm
from .projections import project, steepest_direction
from .protocol import AbstractConstraint, Scalar, Vector, perturb


class LpBall(AbstractConstraint):
    """Changes d with ||d / scale||_p <= radius, inside optional bounds and a mask.

    The keywords `scale`, `lower`, `upper` and `mask` are numbers, or shaped like one sample.
    There are no bounds unless you give them. Projection is exact for every p, with bounds too.

    Args:
        radius: One number, or one per sample. Step sizes are in its units.
        p: From 1 to `math.inf`.
        rms: If true, the norm takes the mean over the free entries instead of the sum, so that a
            radius means the same on every grid. For p = 2 that is the root mean square.
        relative: If true, the radius is a fraction of each sample's range, max - min, taken over
            its free entries after dividing by `scale`.
        scale: The size of each entry, for inputs of mixed units.
        lower: The smallest value that an entry may take.
        upper: The largest.
        mask: True for the entries that may change.
    """

    radius: Float[Array, " *batch"]
    p: float = eqx.field(static=True)
    rms: bool = eqx.field(static=True)
    relative: bool = eqx.field(static=True)
    scale: PyTree
    lower: PyTree
    upper: PyTree
    mask: PyTree

    def __init__(
        self,
        radius: ArrayLike,
        p: float = 2,
        *,
        rms: bool = False,
        relative: bool = False,
        scale: PyTree = None,
        lower: PyTree = None,
        upper: PyTree = None,
        mask: PyTree = None,
    ):
        check_positive("radius", radius, or_zero=True)
        check_exponent("p", p)
        for leaf in jax.tree.leaves(scale):
            check_positive("scale", leaf)
        self.radius, self.p, self.rms, self.relative = trees.parameter(radius), p, rms, relative
        self.scale, self.lower, self.upper, self.mask = trees.parameters(
            (scale, lower, upper, mask)
        )

    def _entries(self, name: str, x: PyTree[Array], default: float) -> Vector:
        value = getattr(self, name)
        return trees.flatten(trees.broadcast_like(default if value is None else value, x, name))

    def _bounds(self, x: PyTree[Array]) -> tuple[Vector, Vector]:
        return self._entries("lower", x, -math.inf), self._entries("upper", x, math.inf)

    def _box(self, x: PyTree[Array]) -> tuple[Vector, Vector] | None:
        """The bounds on z."""
        if self.lower is None and self.upper is None:
            return None
        low, high = ((b - trees.flatten(x)) / nonzero(self.unit(x)) for b in self._bounds(x))
        return low, high

    def unit(self, x: PyTree[Array]) -> Vector:
        scale, free = self._entries("scale", x, 1), self._entries("mask", x, 1) != 0
        unit = jnp.where(free, scale, 0)
        if self.rms:
            unit = unit * jnp.sum(free, dtype=unit.dtype) ** (1 / self.p)
        if self.relative:
            v = trees.flatten(x) / scale
            spread = v.max(where=free, initial=-math.inf) - v.min(where=free, initial=math.inf)
            unit = unit * jnp.maximum(spread, 0)
        return unit

    def norm(self, z: Vector) -> Scalar:
        return norm(z, self.p)

    def project(self, x: PyTree[Array], z: Vector) -> Vector:
        return project(jnp.where(self.unit(x) != 0, z, 0), self.radius, self.p, self._box(x))

    def move(self, x: PyTree[Array], z: Vector, g: Vector, size: Scalar, steepest: bool) -> Vector:
        if steepest:
            if (box := self._box(x)) is not None:  # Spend no length on pushing against a bound.
                g = jnp.where(jnp.where(g > 0, z < box[1], z > box[0]), g, 0)
            g = steepest_direction(g, self.p)
        return self.project(x, z + size * g)

    def apply(self, x: PyTree[Array], z: Vector) -> PyTree[Array]:
        moved = perturb(x, self.unit(x) * z)
        return jax.tree.map(jnp.clip, moved, *(trees.unflatten(b, x) for b in self._bounds(x)))

    def violations(self, x: PyTree[Array]) -> dict[str, Bool[Array, ""]]:
        v, (lower, upper) = trees.flatten(x), self._bounds(x)
        return {
            "has an entry below the constraint's `lower`": ~jnp.all(v >= lower),
            "has an entry above the constraint's `upper`": ~jnp.all(v <= upper),
            "cannot change: `mask` frees nothing, or the radius is relative to a range of zero": (
                jnp.all(self.unit(x) == 0)
            ),
        }
