"""A design space: a range for each parameter."""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray, PyTree

from ..core import integers, trees
from ..core.arguments import check_count, check_positive
from ..core.keys import as_key
from ..core.norms import norm, normalise
from .parameters import Parameter, Ranges, check_parameter, checked_flags, checked_limits, sobol
from .projections import Bounds
from .protocol import AbstractConstraint, Scalar, Vector, Violations
from .settings import SettingMap, for_each_entry
from .wording import amount, listed, name_of, percentage

_MOST_LISTED = 12  # `describe` gives the ranges of at most this many parameters.


class Box(AbstractConstraint):
    """Allows every input whose entries lie in given ranges: a design space.

    Use it when the inputs are a few parameters, and the model should be right for all their values.
    `sample` draws inputs that fill the box evenly.

    An attack searches the whole box, whichever step rule it has. It tries points from all over,
    follows the gradient from the best, and tries other integers and categories on the way. It
    returns the best point that it saw. Inputs are floating-point arrays, with whole values where
    that is asked for.

    Example:
        ```python
        box = oa.Box(
            lower={"viscosity": 1e-4, "blades": 2, "material": 0},
            upper={"viscosity": 1e-1, "blades": 9, "material": 3},
            log=["viscosity"],
            integer=["blades"],
            categorical=["material"],
        )
        xs = box.sample(jax.random.key(0), 64)
        print(np.unique(xs["material"]))  # -> [0. 1. 2. 3.]
        ```

    Args:
        lower: The smallest value of each entry: a number, an array like one sample, or a
            dictionary or other pytree of those.
        upper: The largest value of each entry. If it equals `lower`, the entry is fixed.
        log: Which entries vary by factors, and so are searched and sampled on a logarithmic scale.
            Give a list of the dictionary's keys, `True` for all, or booleans shaped like `lower`.
            By default none does.
        integer: Which entries are whole numbers, given in the same way. By default none is.
        categorical: Which entries are whole numbers that stand for choices in no order, given in
            the same way. By default none is.
        radius: The share of its range by which each entry may move from the clean input. The
            default, 1, allows the whole box. With less, categories stay as they are.
    """

    radius: Float[Array, " *batch"]
    lower: PyTree
    upper: PyTree
    log: PyTree
    integer: PyTree
    categorical: PyTree

    def __init__(
        self,
        lower: PyTree,
        upper: PyTree,
        *,
        log: PyTree = False,
        integer: PyTree = False,
        categorical: PyTree = False,
        radius: ArrayLike = 1.0,
    ):
        check_positive("radius", radius, or_zero=True)
        self.radius = trees.parameter(radius)
        self.lower, self.upper = checked_limits(lower, upper)
        self.log = checked_flags(log, self.lower, "log")
        self.integer = checked_flags(integer, self.lower, "integer")
        self.categorical = checked_flags(categorical, self.lower, "categorical")
        if not trees.is_traced((self.lower, self.upper)):
            for name, parameter in self._parameters():
                check_parameter(name, parameter)

    def sample(self, key: PRNGKeyArray, count: int, *, dtype: DTypeLike = np.float32) -> PyTree:
        """A batch of inputs that fill the box evenly: the first points of a Sobol sequence.

        Args:
            key: Scrambles the sequence. It must not be traced.
            count: How many points. A power of two is the most even.
            dtype: The dtype of the points. The default is float32.

        Returns:
            The points, with the structure of `lower` and the batch on the leading axis.
        """
        check_count("count", count)
        like = jax.tree.map(lambda limit: jnp.zeros(limit.shape, dtype), self.lower)
        ranges = self._ranges(like)
        seed = np.asarray(jax.random.key_data(as_key(key)))
        uniform = jnp.asarray(sobol(count, ranges.lower.size, seed), ranges.lower.dtype)
        return jax.vmap(lambda point: trees.unflatten(ranges.evenly(point), like))(uniform)

    def map_settings(self, fn: SettingMap, x: PyTree) -> Self:
        names = ("lower", "upper", "log", "integer", "categorical")
        return trees.replace(self, **{name: fn(getattr(self, name), x, name) for name in names})

    def unit(self, x: PyTree[Array]) -> Vector:
        ranges = self._ranges(x)
        is_fixed = ranges.categorical & (self.radius < 1)
        return jnp.where(is_fixed, 0, ranges.slope(trees.flatten(x)))

    def unit_at(self, x: PyTree[Array], z: Vector) -> Vector:
        """A slope along the codes of categories would mean nothing, so theirs is zero."""
        ranges = self._ranges(x)
        return jnp.where(ranges.categorical, 0, ranges.slope(trees.flatten(self.apply(x, z))))

    def norm(self, z: Vector) -> Scalar:
        return norm(z, np.inf)

    def project(self, x: PyTree[Array], z: Vector) -> Vector:
        """It leaves rounding to `apply`, so that small steps of an integer can add up."""
        ranges, entries = self._ranges(x), trees.flatten(x)
        lowest, highest = (ranges.share(entries, end) for end in self._reachable(x))
        return jnp.clip(z, lowest, highest)

    def move(self, x: PyTree[Array], z: Vector, g: Vector, size: Scalar, steepest: bool) -> Vector:
        return self.project(x, z + size * (jnp.sign(g) if steepest else g))

    def improve(self, x: PyTree[Array], z: Vector, g: Vector, size: Scalar) -> Vector:
        """A step between the gradient and its sign, since a maximum may lie inside the box."""
        has_room = self.move(x, z, g, jnp.ones_like(size), steepest=True) != z
        g = normalise(jnp.where(has_room, g, 0), np.inf)
        return self.project(x, z + size * jnp.sign(g) * jnp.sqrt(jnp.abs(g)))

    def apply(self, x: PyTree[Array], z: Vector) -> PyTree[Array]:
        ranges, entries = self._ranges(x), trees.flatten(x)
        moved = ranges.rounded(ranges.moved(entries, z))
        return trees.unflatten(jnp.where(z == 0, entries, jnp.clip(moved, *self._reachable(x))), x)

    def coordinates(self, x: PyTree[Array], point: PyTree[Array]) -> Vector:
        ranges = self._ranges(x)
        values = trees.flatten(point)
        values = jnp.where(ranges.log & (values <= 0), ranges.lower, values)
        return ranges.share(trees.flatten(x), values)

    def bounds(self, x: PyTree[Array]) -> Bounds:
        ranges = self._ranges(x)
        return Bounds(lower=ranges.lower, upper=ranges.upper)

    def continuous(self, x: PyTree[Array]) -> Bool[Array, " size"]:
        return self.ranged(x) & ~self._ranges(x).whole

    def random_direction(self, x: PyTree[Array], key: PRNGKeyArray) -> Vector:
        """Parameters are no field, so each entry is drawn by itself."""
        unit = self.unit(x)
        return normalise(self.allowed_part(x, jax.random.normal(key, unit.shape, unit.dtype)))

    def ranged(self, x: PyTree[Array]) -> Bool[Array, " size"]:
        return self.unit(x) != 0

    def spread(self, x: PyTree[Array], uniform: Vector) -> Vector:
        ranges, reachable = self._ranges(x), self._reachable(x)
        values = ranges._replace(lower=reachable.lower, upper=reachable.upper).evenly(uniform)
        return ranges.share(trees.flatten(x), values)

    def violations(self, x: PyTree[Array]) -> Violations:
        ranges, entries = self._ranges(x), trees.flatten(x)
        inside = (ranges.lower <= entries) & (entries <= ranges.upper)
        return {
            "has an entry outside the `Box`": ~jnp.all(inside | integers.entries(x)),
            "has a fraction where the `Box` needs a whole number": jnp.any(
                ranges.rounded(entries) != entries
            ),
            "cannot change: `lower` equals `upper` throughout": jnp.all(ranges.span == 0),
            **self._ranges_of_integer_arrays(x),
        }

    def _ranges_of_integer_arrays(self, x: PyTree[Array]) -> Violations:
        """Such arrays never change, so a search would leave out a range that was asked for."""
        parts = jax.tree.structure(self.lower).flatten_up_to(x)
        return {
            f"needs `.astype('float32')` for {name}, since a `Box` cannot change an array of "
            "integers or booleans": jnp.any(parameter.lower != parameter.upper)
            for (name, parameter), part in zip(self._parameters(), parts, strict=True)
            if not integers.other_leaves(part)
        }

    def describe(self) -> str:
        return self.describe_for("Each input")

    def describe_for(self, subject: str) -> str:
        phrases = [
            _in_words(name, entry)
            for name, parameter in self._parameters()
            for name, entry in parameter.entries(name, most=_MOST_LISTED)
        ]
        if len(phrases) > _MOST_LISTED:
            phrases[_MOST_LISTED - 1 :] = [f"{len(phrases) - _MOST_LISTED + 1} more parameters"]
        if np.all(self.radius >= 1):
            return f"{subject} may lie anywhere in a box: {listed(phrases)}."
        share = percentage(np.minimum(self.radius, 1))
        return f"{subject} may move by {share} of each range of a box: {listed(phrases)}."

    def _parameters(self) -> list[tuple[str, Parameter]]:
        """The settings of each array, with its name. A box of one array gives it none."""
        names = [name_of(path) if path else "" for path, _ in jax.tree.leaves_with_path(self.lower)]
        settings = (self.lower, self.upper, self.log, self.integer, self.categorical)
        by_array = zip(*map(jax.tree.leaves, settings), strict=True)
        return [(name, Parameter(*own)) for name, own in zip(names, by_array, strict=True)]

    def _ranges(self, x: PyTree[Array]) -> Ranges:
        def flat(name: str) -> Vector:
            return for_each_entry(getattr(self, name), x, name=name, default=0)

        categorical = flat("categorical") != 0
        return Ranges(
            lower=flat("lower"),
            upper=flat("upper"),
            log=flat("log") != 0,
            whole=(flat("integer") != 0) | categorical,
            categorical=categorical,
        )

    def _reachable(self, x: PyTree[Array]) -> Bounds:
        """The smallest and the largest value of each entry within the radius."""
        ranges, entries = self._ranges(x), trees.flatten(x)
        radius = trees.cast(self.radius, entries.dtype)
        share = jnp.where(ranges.categorical, 0, radius)
        lowest, highest = ranges.moved(entries, -share), ranges.moved(entries, share)
        # A whole number that is exactly a radius away stays within reach, despite rounding.
        lowest = jnp.where(ranges.whole, jnp.ceil(lowest - 1e-4), lowest)
        highest = jnp.where(ranges.whole, jnp.floor(highest + 1e-4), highest)
        return Bounds(
            lower=jnp.where(radius >= 1, ranges.lower, jnp.maximum(lowest, ranges.lower)),
            upper=jnp.where(radius >= 1, ranges.upper, jnp.minimum(highest, ranges.upper)),
        )


def _in_words(name: str, parameter: Parameter) -> str:
    lower, upper = amount(np.min(parameter.lower)), amount(np.max(parameter.upper))
    if np.all(parameter.lower == parameter.upper):
        return f"{name} fixed".strip()
    kinds = {
        "categories": parameter.categorical,
        "whole numbers": parameter.integer,
        "logarithmic": parameter.log,
    }
    notes = ", ".join(kind for kind, flags in kinds.items() if np.all(flags))
    return f"{name} from {lower} to {upper}{f' ({notes})' if notes else ''}".strip()
