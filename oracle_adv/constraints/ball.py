"""The Lp ball."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PyTree

from ..core import trees
from ..core.arguments import check_exponent, check_positive
from ..core.norms import nonzero, norm
from .projections import Bounds, project, steepest_direction
from .protocol import AbstractConstraint, Scalar, Vector, Violations, perturb


class LpBall(AbstractConstraint):
    """Allows the changes d with ||d / scale||_p <= radius, inside optional bounds and a mask.

    For instance, `LpBall(0.02, rms=True, lower=0.0)` allows a change with a root mean square of
    0.02 that leaves no entry negative. Projection is exact for every p, with bounds too.

    Each of `scale`, `lower`, `upper` and `mask` is a number, or is shaped like one sample.

    Args:
        radius: One number, or one per sample. Step sizes are in its units.
        p: The exponent of the norm, from 1 to `math.inf`. The default is 2.
        rms: If true, the norm takes the mean over the free entries instead of the sum, so that a
            radius means the same on every grid. For p = 2 that is the root mean square.
        relative: If true, the radius is a fraction of each sample's range, max - min, taken over
            its free entries after dividing by `scale`.
        scale: The typical size of each entry, for inputs of mixed units. The default is 1.
        lower: The smallest value that an entry may take. By default there is none.
        upper: The largest value that an entry may take. By default there is none.
        mask: True for the free entries, those that may change. By default all are free.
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
        self.radius = trees.parameter(radius)
        self.p = p
        self.rms = rms
        self.relative = relative
        self.scale = trees.parameters(scale)
        self.lower = trees.parameters(lower)
        self.upper = trees.parameters(upper)
        self.mask = trees.parameters(mask)

    def unit(self, x: PyTree[Array]) -> Vector:
        scale = _for_each_entry(self.scale, x, name="scale", default=1)
        free = _for_each_entry(self.mask, x, name="mask", default=1) != 0
        unit = jnp.where(free, scale, 0)
        if self.rms:
            unit = unit * jnp.sum(free, dtype=unit.dtype) ** (1 / self.p)
        if self.relative:
            entries = trees.flatten(x) / scale
            largest = entries.max(where=free, initial=-math.inf)
            smallest = entries.min(where=free, initial=math.inf)
            unit = unit * jnp.maximum(largest - smallest, 0)
        return unit

    def norm(self, z: Vector) -> Scalar:
        return norm(z, self.p)

    def project(self, x: PyTree[Array], z: Vector) -> Vector:
        z = jnp.where(self.unit(x) != 0, z, 0)
        return project(z, self.radius, self.p, self._bounds_on_z(x))

    def move(self, x: PyTree[Array], z: Vector, g: Vector, size: Scalar, steepest: bool) -> Vector:
        if steepest:
            bounds = self._bounds_on_z(x)
            if bounds is not None:  # Spend none of the step on pushing against a bound.
                has_room = jnp.where(g > 0, z < bounds.upper, z > bounds.lower)
                g = jnp.where(has_room, g, 0)
            g = steepest_direction(g, self.p)
        return self.project(x, z + size * g)

    def apply(self, x: PyTree[Array], z: Vector) -> PyTree[Array]:
        moved = perturb(x, self.unit(x) * z)
        # Although z is within its bounds, rounding could take the input just outside its own.
        bounds = self.bounds(x)
        lower = trees.unflatten(bounds.lower, x)
        upper = trees.unflatten(bounds.upper, x)
        return jax.tree.map(jnp.clip, moved, lower, upper)

    def violations(self, x: PyTree[Array]) -> Violations:
        entries = trees.flatten(x)
        bounds = self.bounds(x)
        found = {}
        if self.lower is not None:
            found["has an entry below the constraint's `lower`"] = ~jnp.all(entries >= bounds.lower)
        if self.upper is not None:
            found["has an entry above the constraint's `upper`"] = ~jnp.all(entries <= bounds.upper)
        if self.relative or self.mask is not None or self.scale is not None:
            fixed = (
                "cannot change: `mask` frees nothing, or the radius is relative to a range of zero"
            )
            found[fixed] = jnp.all(self.unit(x) == 0)
        return found

    def bounds(self, x: PyTree[Array]) -> Bounds:
        return Bounds(
            lower=_for_each_entry(self.lower, x, name="lower", default=-math.inf),
            upper=_for_each_entry(self.upper, x, name="upper", default=math.inf),
        )

    def _bounds_on_z(self, x: PyTree[Array]) -> Bounds | None:
        if self.lower is None and self.upper is None:
            return None
        bounds = self.bounds(x)
        entries = trees.flatten(x)
        unit = nonzero(self.unit(x))
        return Bounds(lower=(bounds.lower - entries) / unit, upper=(bounds.upper - entries) / unit)


def _for_each_entry(setting: PyTree, x: PyTree[Array], *, name: str, default: float) -> Vector:
    """A setting, or the default for `None`, as a flat vector with a value for each entry of x."""
    return trees.flatten(trees.broadcast_like(default if setting is None else setting, x, name))
