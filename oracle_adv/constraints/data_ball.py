"""The changes that the data itself shows."""

from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PyTree

from ..core import integers, trees
from ..core.arguments import check_count, check_positive
from ..core.batches import as_batch
from .ball import LpBall
from .ellipsoid import Ellipsoid
from .learned import Learned, learn
from .product import AbstractProduct, Factor
from .projections import Bounds
from .protocol import Violations
from .settings import SettingMap, mask_entries, shared_entries
from .summary import describe_learned
from .wording import limit_clauses, name_of


class DataBall(AbstractProduct):
    """Allows the changes that a batch of inputs itself shows, in standard deviations of it.

    A change is a combination of the ways in which the samples differ from their mean, and its
    Mahalanobis length is at most `radius`. So changes are as smooth as the data, each quantity
    moves in its own units, and whatever is linear and never varies is conserved: a mean, a
    boundary value, a divergence, a sum of species. No grid is needed, so it works on meshes.

    Each entry also stays near its range in the data, and keeps its sign if that never changes. A
    clean entry that is outside these learned bounds is accepted, and may not move further out.

    An array with only two values gets [`Flips`][oracle_adv.Flips] instead. A radius of 1 then
    flips a tenth of the entries in which two samples differ, at the edges of patches if there are
    any. Any other entry whose values are whole numbers at most 32 apart is taken for a count or
    a category, and stays fixed. `describe()` says what was learned.

    Example:
        ```python
        # Every field in this batch is a sum of two sine waves, and so is every allowed change.
        grid = np.linspace(0, 2 * np.pi, 32, endpoint=False)
        amplitudes = np.random.default_rng(0).normal(size=(50, 2))
        xs = amplitudes @ np.stack([np.sin(grid), np.sin(2 * grid)])
        ball = oa.DataBall(xs, radius=1.0)
        print(ball.describe())
        ```

    Args:
        xs: The inputs to learn from, with the batch on the leading axis: at least 8. With N samples
            there are at most N - 1 directions, so give all that you have. They need not be the
            ones that you attack.
        radius: The largest Mahalanobis length of a change: one number, or one per attacked sample.
            That length is the 2-norm of the change along the data's principal directions, each in
            units of its standard deviation. The default, 1, is one standard deviation along any
            single direction.
        lower: A lower bound that holds beside the learned ones, given as for
            [`LpBall`][oracle_adv.LpBall]. By default there is none.
        upper: An upper bound that holds beside the learned ones. By default there is none.
        mask: True for the entries that may change. The others are left out of each change, so a
            mean or a sum that includes them is no longer conserved. By default all may change.
        bounded: Whether the learned bounds hold, as they do by default.
        directions: The most directions to keep, those of the largest variation. By default all are
            kept, which takes up to as much memory as `xs`.
    """

    radius: Float[Array, " *batch"]
    bounded: bool = eqx.field(static=True)
    limits: LpBall  # Holds `lower`, `upper` and `mask`.
    learned: Learned
    clean: PyTree[Array] | None

    def __init__(
        self,
        xs: PyTree,
        radius: ArrayLike = 1.0,
        *,
        lower: PyTree = None,
        upper: PyTree = None,
        mask: PyTree = None,
        bounded: bool = True,
        directions: int | None = None,
    ):
        check_positive("radius", radius, or_zero=True)
        if directions is not None:
            check_count("directions", directions)
        if trees.is_traced(xs):
            raise TypeError("`DataBall` learns from the values of `xs`, so make it outside `jit`.")
        xs = jax.tree.map(np.asarray, as_batch(xs, "xs"))
        self.radius = trees.parameter(radius)
        self.bounded = bounded
        self.limits = LpBall(1.0, lower=lower, upper=upper, mask=mask)
        masks = shared_entries(self.limits.mask, trees.like_sample(xs), name="mask", default=1)
        free = jax.tree.map(lambda mask, x: (mask != 0) & (not integers.is_integer(x)), masks, xs)
        self.learned = learn(integers.as_floats(xs), free=free, directions=directions)
        self.clean = None

    @property
    def discrete(self) -> bool:
        return self.learned.variation is None

    def map_settings(self, fn: SettingMap, x: PyTree) -> Self:
        return trees.replace(self, limits=self.limits.map_settings(fn, x))

    def factors(self, x: PyTree[Array]) -> list[Factor]:
        self.learned.check_fits(x)
        paths, leaves = zip(*jax.tree.leaves_with_path(x), strict=True)
        mask = mask_entries(self.limits.mask, x)
        free, lower, upper = (
            jax.tree.leaves(trees.unflatten(vector, x)) for vector in (mask, *self.limits.bounds(x))
        )
        factors = []
        for index, levels in self.learned.two_valued.items():
            low, high = trees.cast((levels.low, levels.high), leaves[index].dtype)
            may_flip = (free[index] != 0) & (lower[index] <= low) & (high <= upper[index])
            flips = levels.flips(leaves[index], may_flip)
            factors.append(Factor(flips, leaves[index], (index,), name_of(paths[index])))

        indices = self.learned.continuous
        if self.learned.variation is not None:
            part = [leaves[index] for index in indices]
            free, lower, upper = (
                trees.flatten([arrays[index] for index in indices])
                for arrays in (free, lower, upper)
            )
            ellipsoid = self._ellipsoid(trees.flatten(part), free, Bounds(lower, upper))
            factors.append(Factor(ellipsoid, part, indices, "the input"))
        return factors

    def _ellipsoid(self, entries: Array, free: Array, bounds: Bounds) -> Ellipsoid:
        """The ellipsoid around these entries, within the user's mask and bounds."""
        variation = trees.cast(self.learned.variation, entries.dtype)
        assert variation is not None
        if self.bounded:
            bounds = Bounds(
                lower=jnp.maximum(bounds.lower, jnp.minimum(variation.lower, entries)),
                upper=jnp.minimum(bounds.upper, jnp.maximum(variation.upper, entries)),
            )
        return Ellipsoid(
            radius=jnp.ones((), entries.dtype),
            axes=jnp.asarray(variation.axes),
            lengths=jnp.asarray(variation.lengths),
            scale=jnp.where(free != 0, variation.scale, 0),
            reach=jnp.asarray(variation.reach),
            limits=bounds,
        )

    def violations(self, x: PyTree[Array]) -> Violations:
        found = self.limits.violations(x)
        leaves = jax.tree.leaves_with_path(x)
        for index, levels in self.learned.two_valued.items():
            path, leaf = leaves[index]
            low, high = trees.cast((levels.low, levels.high), leaf.dtype)
            cause = f"has a third value in {name_of(path)}, where the `DataBall` saw only two"
            found[cause] = jnp.any((leaf != low) & (leaf != high))
        return found

    def describe(self) -> str:
        return self.describe_for("Each input")

    def describe_for(self, subject: str) -> str:
        clauses = limit_clauses(self.limits.lower, self.limits.upper, self.limits.mask)
        return describe_learned(
            self.learned, subject=subject, radius=self.radius, bounded=self.bounded, clauses=clauses
        )
