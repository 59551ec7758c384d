"""The Lp ball."""

import math
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PyTree

from ..core import trees
from ..core.arguments import check_exponent, check_positive
from ..core.norms import norm
from .projections import Bounds, bounds_on_z, project, steepest_direction
from .protocol import AbstractConstraint, Scalar, Vector, Violations, perturb_within
from .settings import SettingMap, as_setting, for_each_entry, mask_entries
from .wording import amount, limit_clauses, percentage, sentence


class LpBall(AbstractConstraint):
    """Allows every change of an input up to a given size, inside optional bounds and a mask.

    ```text
    ||(x' - x) / scale||_p <= radius,    lower <= x' <= upper
    ```

    Here x is a clean input and x' an allowed one. Each entry may move on its own, so a change can
    be as rough as noise. For smooth changes of a field, use
    [`BandLimitedBall`][oracle_adv.BandLimitedBall] or [`DataBall`][oracle_adv.DataBall]. A good
    first radius, with `rms=True`, is the uncertainty of your inputs, or a few percent of their
    range.

    Each of `scale`, `weights`, `lower`, `upper` and `mask` is a number, or is shaped like one
    sample. To [differ by sample](constraints.md#samples-of-several-sizes) it has a batch axis too,
    as `xs` has, or is a function of the clean input.

    Example:
        ```python
        # A change with a root mean square of at most 0.5, which leaves no entry negative.
        ball = oa.LpBall(0.5, rms=True, lower=0.0)
        oracle = oa.FunctionOracle(jnp.square)
        result = oa.attack(lambda x: x, oracle, np.full((1, 4), 2.0), ball, key=jax.random.key(0))
        print(np.asarray(result.inputs).round(2))  # -> [[2.5 2.5 2.5 2.5]]
        ```

    Args:
        radius: The largest norm of a change: one number, or one per sample. The step sizes of an
            attack are in the same units.
        p: The exponent of the norm, from 1 to `math.inf`. With infinity, each entry may move by the
            radius. The default is 2.
        rms: If true, the norm takes the mean over the free entries instead of the sum, so that a
            radius means the same on every grid. For p = 2 that is the root mean square. If an input
            has arrays of several sizes, each of the smaller ones takes a mean of its own and these
            add up, so that a scalar beside a field moves by at most the radius. The default is
            false.
        relative: If true, the radius is a fraction of each sample's range, max - min, taken over
            its free entries after dividing by `scale`. The default is false.
        scale: The typical size of each entry, for inputs of mixed units. The default is 1.
        weights: How much each entry counts in the norm's sum or mean, such as the volume of its
            cell. A weight of zero fixes an entry. By default all count alike.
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
    weights: PyTree

    def __init__(
        self,
        radius: ArrayLike,
        p: float = 2,
        *,
        rms: bool = False,
        relative: bool = False,
        scale: PyTree = None,
        weights: PyTree = None,
        lower: PyTree = None,
        upper: PyTree = None,
        mask: PyTree = None,
    ):
        check_positive("radius", radius, or_zero=True)
        check_exponent("p", p)
        for leaf in jax.tree.leaves(scale, is_leaf=callable):
            if not callable(leaf):
                check_positive("scale", leaf)
        self.radius = trees.parameter(radius)
        self.p = p
        self.rms = rms
        self.relative = relative
        self.scale = as_setting(scale)
        self.weights = as_setting(weights)
        self.lower = as_setting(lower)
        self.upper = as_setting(upper)
        self.mask = as_setting(mask)

    def map_settings(self, fn: SettingMap, x: PyTree) -> Self:
        names = ("scale", "weights", "lower", "upper", "mask")
        return trees.replace(self, **{name: fn(getattr(self, name), x, name) for name in names})

    def unit(self, x: PyTree[Array]) -> Vector:
        scale = for_each_entry(self.scale, x, name="scale", default=1)
        weights = for_each_entry(self.weights, x, name="weights", default=1)
        free = (mask_entries(self.mask, x) != 0) & (weights > 0)
        unit = jnp.where(free, scale, 0)
        if self.weights is not None:
            unit = unit / jnp.where(free, weights, 1) ** (1 / self.p)
        if self.rms:
            unit = unit * _totals(jnp.where(free, weights, 0), x) ** (1 / self.p)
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
        return project(z, self.radius, self.p, self.bounds_on_z(x))

    def move(self, x: PyTree[Array], z: Vector, g: Vector, size: Scalar, steepest: bool) -> Vector:
        if steepest:
            bounds = self.bounds_on_z(x)
            if bounds is not None:  # Spend none of the step on pushing against a bound.
                has_room = jnp.where(g > 0, z < bounds.upper, z > bounds.lower)
                g = jnp.where(has_room, g, 0)
            g = steepest_direction(g, self.p)
        return self.project(x, z + size * g)

    def apply(self, x: PyTree[Array], z: Vector) -> PyTree[Array]:
        return perturb_within(x, self.unit(x) * z, self.bounds(x))

    def violations(self, x: PyTree[Array]) -> Violations:
        entries = trees.flatten(x)
        bounds = self.bounds(x)
        found = {}
        if self.lower is not None:
            found["has an entry below the constraint's `lower`"] = ~jnp.all(entries >= bounds.lower)
        if self.upper is not None:
            found["has an entry above the constraint's `upper`"] = ~jnp.all(entries <= bounds.upper)
        if self.weights is not None:
            weights = for_each_entry(self.weights, x, name="weights", default=1)
            valid = jnp.isfinite(weights) & (weights >= 0)
            found["has an entry whose weight is negative or not finite"] = ~jnp.all(valid)
        if self.scale is not None:
            scale = for_each_entry(self.scale, x, name="scale", default=1)
            valid = jnp.isfinite(scale) & (scale > 0)
            found["has an entry whose `scale` is not finite and positive"] = ~jnp.all(valid)
        if self.relative or any(part is not None for part in (self.mask, self.scale, self.weights)):
            fixed = (
                "cannot change: `mask` frees nothing, or the radius is relative to a range of zero"
            )
            found[fixed] = jnp.all(self.unit(x) == 0)
        return found

    def bounds(self, x: PyTree[Array]) -> Bounds:
        return Bounds(
            lower=for_each_entry(self.lower, x, name="lower", default=-math.inf),
            upper=for_each_entry(self.upper, x, name="upper", default=math.inf),
        )

    def describe(self) -> str:
        return self.describe_for("Each input")

    def describe_for(self, subject: str) -> str:
        clauses = limit_clauses(self.lower, self.upper, self.mask)
        return sentence(f"{subject} may change by {self.size_in_words()}", clauses)

    def size_in_words(self) -> str:
        """The largest change, as in "a 2-norm of at most 0.5"."""
        size = amount(self.radius)
        if self.relative:
            size = f"{percentage(self.radius)} of its range"
        elif self.scale is not None:
            size = f"{size} times the scale"
        if self.p == math.inf:
            return f"at most {size} in each entry"
        name = f"{self.p:g}-norm"
        if self.rms:
            name = "root mean square" if self.p == 2 else f"mean {name}"
        return f"a {'' if self.weights is None else 'weighted '}{name} of at most {size}"

    def bounds_on_z(self, x: PyTree[Array]) -> Bounds | None:
        """The bounds in the units of z, or `None` if there are none."""
        if self.lower is None and self.upper is None:
            return None
        return bounds_on_z(self.bounds(x), trees.flatten(x), self.unit(x))


def _totals(weights: Vector, x: PyTree[Array]) -> Vector | Scalar:
    """For each entry, the sum of the weights of all the entries with which it shares a mean.

    The largest arrays of x share one, as the channels of a field do. If a small array joined them,
    it could move as much as all their entries together.
    """
    sizes = [leaf.size for leaf in jax.tree.leaves(x)]
    if len(set(sizes)) == 1:
        return weights.sum()
    sums = [piece.sum() for piece in trees.split_by_leaf(weights, x)]
    pairs = list(zip(sums, sizes, strict=True))
    shared = sum(total for total, size in pairs if size == max(sizes))
    return jnp.concatenate(
        [jnp.full(size, shared if size == max(sizes) else total) for total, size in pairs]
    )
