"""Where an attack may go: the protocol, and one sample's view of it."""

import abc
import math
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray, PyTree

from ..core import integers, trees
from ..core.arguments import check_positive, check_type
from ..core.batches import batch_size, refuse_samples, sample_size
from ..core.norms import nonzero, normalise
from ..execution.devices import off_other_meshes
from ..execution.tracing import cache_for, call_compiled
from .directions import smooth_direction
from .projections import Bounds
from .settings import SettingMap, evaluated, has_rows, map_leaves

Vector = Float[Array, " size"]
Scalar = Float[Array, ""]
Violations = dict[str, Bool[Array, ""]]


class AbstractConstraint(eqx.Module):
    """The base class for a set of allowed inputs around each clean input x.

    An attack does not search over inputs directly. It searches over a flat vector z, with one
    entry for each entry of x, which stands for the input `x + unit(x) * z`. So z = 0 is the clean
    input, and z is measured in the units of `radius`, whatever the shape and the units of x are.

    A new constraint has a field `radius`, and implements `norm`, `project` and `move`. The other
    methods have defaults. Every method sees one sample, and `self.radius` is then that sample's
    own, a scalar. [The guide](extending.md#a-constraint) has a longer example.

    Example:
        ```python
        class OnlyUpwards(oa.AbstractConstraint):
            radius: jax.Array  # Each entry may rise by this much, and none may fall.

            def norm(self, z):
                return jnp.max(jnp.abs(z))

            def project(self, x, z):
                return jnp.clip(z, 0, self.radius)

            def move(self, x, z, g, size, steepest):
                return self.project(x, z + size * (jnp.sign(g) if steepest else g))


        upwards = OnlyUpwards(jnp.array(0.5))
        oracle = oa.FunctionOracle(jnp.square)
        xs = np.full((1, 2), 2.0)
        result = oa.attack(lambda x: x, oracle, xs, upwards, key=jax.random.key(0))
        print(result.inputs)  # -> [[2.5 2.5]]
        ```

    Attributes:
        radius: The largest allowed `norm` of z: one number, or one per sample.
        discrete: Whether the allowed points lie apart from each other, so that there is no such
            thing as a small step. The default is false.
    """

    radius: eqx.AbstractVar[Float[Array, " *batch"]]
    discrete: ClassVar[bool] = False

    @abc.abstractmethod
    def norm(self, z: Vector) -> Scalar:
        """The size of z, in the units of the radius."""

    @abc.abstractmethod
    def project(self, x: PyTree[Array], z: Vector) -> Vector:
        """The allowed point that is nearest to z, around the clean input x."""

    @abc.abstractmethod
    def move(self, x: PyTree[Array], z: Vector, g: Vector, size: Scalar, steepest: bool) -> Vector:
        """Takes one step from z, and returns the allowed point that it leads to.

        Args:
            x: The clean input.
            z: An allowed point.
            g: The direction to go in, usually a gradient. It may be zero.
            size: The step size.
            steepest: If true, the step is the one of norm `size` that has the largest inner
                product with g, so the length of g does not matter. If false, it is `size * g`.
        """

    def improve(self, x: PyTree[Array], z: Vector, g: Vector, size: Scalar) -> Vector:
        """The step of the default rule, which must make progress even if z is on the boundary.

        By default it is the steepest `move`, whose projection slides z along the boundary.
        Override it if `move` stops there, as that of `Flips` does when all its flips are used.
        """
        return self.move(x, z, g, size, True)

    def unit(self, x: PyTree[Array]) -> Vector:
        """How much each entry of x changes for a unit of z: by default 1. Zero fixes an entry."""
        return integers.fill(jnp.ones_like(trees.flatten(x)), x, 0)

    def apply(self, x: PyTree[Array], z: Vector) -> PyTree[Array]:
        """The input that z stands for, shaped like x."""
        return perturb(x, self.unit(x) * z)

    def unit_at(self, x: PyTree[Array], z: Vector) -> Vector:
        """The derivative of each entry of `apply` at z. It is `unit`, unless `apply` is curved."""
        return self.unit(x)

    def coordinates(self, x: PyTree[Array], point: PyTree[Array]) -> Vector:
        """The inverse of `apply`: the z that stands for an input, which need not be allowed."""
        change = trees.flatten(point) - trees.flatten(x)
        unit = self.unit(x).astype(change.dtype)
        return jnp.where(unit != 0, change / nonzero(unit), 0)

    def bounds(self, x: PyTree[Array]) -> Bounds:
        """The smallest and the largest value of each entry of an input, as two flat vectors.

        Finite differences may step a little past the radius, but never past these. By default
        they are infinite.
        """
        infinite = jnp.full_like(trees.flatten(x), math.inf)
        return Bounds(lower=-infinite, upper=infinite)

    def continuous(self, x: PyTree[Array]) -> Bool[Array, " size"]:
        """Which entries finite differences may move by a small step: by default, the free ones."""
        return self.unit(x) != 0

    def allowed_part(self, x: PyTree[Array], g: Vector) -> Vector:
        """The orthogonal projection of g onto the subspace in which all allowed z lie.

        By default it sets the fixed entries to zero.
        """
        return jnp.where(self.unit(x) != 0, g, 0)

    def random_direction(self, x: PyTree[Array], key: PRNGKeyArray) -> Vector:
        """A random z of 2-norm 1 in that subspace. By default it is made of smooth fields."""
        return normalise(self.allowed_part(x, smooth_direction(key, x, self.unit(x))))

    def stretch(self, x: PyTree[Array], v: Vector) -> Vector:
        """The symmetric linear map that turns a round ball into a set that is long and thin.

        Rules such as `Adam` work on the round side of it. By default it leaves v as it is.
        """
        return v

    def ranged(self, x: PyTree[Array]) -> Bool[Array, " size"] | None:
        """Which entries range over a design space, as those of a `Box` do, or by default `None`.

        The default rule and source try points from all over such a space, given by `spread`.
        """
        return None

    def spread(self, x: PyTree[Array], uniform: Vector) -> Vector:
        """Maps the unit cube evenly onto the allowed z of the ranged entries. Others are zero."""
        return jnp.zeros_like(uniform)

    def describe(self) -> str:
        """What is allowed, as a sentence for the report of an audit."""
        return f"Each input may move within a {type(self).__name__}."

    def describe_for(self, subject: str) -> str:
        """The same sentence about one part of an input, which is called `subject`."""
        return f"For {subject}: {self.describe()}"

    def around(self, x: PyTree[Array]) -> Self:
        """The constraint for this clean input alone, with what depends on it worked out once.

        A `Region` calls it before any other method. A second call must change nothing.
        """
        return self.map_settings(lambda setting, *_: evaluated(setting, x), x)

    def map_settings(self, fn: SettingMap, x: PyTree) -> Self:
        """The constraint with `fn(setting, x, name)` in the place of each mask, scale and bound.

        The settings that go through it may have a row for each sample, or be functions of the
        clean input. By default there are none.
        """
        return self

    def for_samples(self, xs: PyTree, indices: Any) -> Self:
        """The constraint for `xs[indices]`, if this is the one for the batch `xs`.

        Radii, masks and bounds may have a row for each sample. So whoever takes a subset of the
        inputs, shuffles them or repeats them must do the same to the constraint, with this method.
        A single integer gives the constraint of that sample, whose methods can then be called.
        """
        with_rows, others = eqx.partition(self, _rows_filter(self, xs))
        subset = eqx.combine(trees.take(with_rows, indices), others)
        if np.ndim(self.radius) == 0:
            return subset
        return trees.replace(subset, radius=self.radius[indices])

    def violations(self, x: PyTree[Array]) -> Violations:
        """The ways in which a clean input can be unfit for this constraint. By default, none.

        Each key continues the sentence "`xs` ...", as in `"has a negative entry"`, and its value
        says whether that is so for x. Such an input raises a `ValueError` with that sentence, or
        under `jit` gets the status `INVALID_INPUT`.
        """
        return {}

    def with_radius(self, radius: ArrayLike) -> Self:
        """The same constraint with another radius: one number, or one per sample."""
        check_positive("radius", radius, or_zero=True)
        return eqx.tree_at(lambda constraint: constraint.radius, self, trees.parameter(radius))


def perturb(x: PyTree[Array], change: Vector) -> PyTree[Array]:
    """x + change, rounded towards x so that rounding never adds to the change."""

    def add(leaf: Array, delta: Array) -> Array:
        moved = leaf + delta
        overshot = jnp.abs(moved - leaf) > jnp.abs(delta)
        moved = jnp.where(overshot, jnp.nextafter(moved, leaf), moved)
        return jnp.where(delta == 0, leaf, moved)  # Adding zero would turn -0.0 into 0.0.

    return integers.restore(jax.tree.map(add, integers.as_floats(x), trees.unflatten(change, x)), x)


def perturb_within(x: PyTree[Array], change: Vector, bounds: Bounds) -> PyTree[Array]:
    """`perturb`, for a change that is within bounds, which rounding could take it just outside."""
    lower, upper = (trees.unflatten(bound, x) for bound in bounds)
    moved = integers.as_floats(perturb(x, change))
    return integers.restore(jax.tree.map(jnp.clip, moved, lower, upper), x)


class Region(eqx.Module):
    """The allowed inputs around one clean input, as a step rule or a source sees them.

    Its points are the flat vectors z of [`AbstractConstraint`][oracle_adv.AbstractConstraint],
    where zero stands for the clean input. `move`, `project` and `boundary` give allowed points, and
    `input` turns a point into an input for the model. Code that uses only these methods works with
    every constraint.

    Example:
        ```python
        region = oa.Region(oa.LpBall(1.0), x=jnp.array([10.0, 10.0]), radius=5.0)
        z = region.boundary(jnp.array([0.0, 0.1]))  # As far as is allowed along this gradient.
        print(region.input(z))  # -> [10. 15.]
        ```

    Args:
        constraint: Any constraint.
        x: The clean input: one sample.
        radius: This sample's radius, which replaces the constraint's.
    """

    constraint: AbstractConstraint
    x: PyTree[Array]

    def __init__(self, constraint: AbstractConstraint, x: PyTree[Array], radius: ArrayLike):
        radius = jnp.asarray(radius, _working_dtype(x))
        self.constraint = trees.replace(constraint, radius=radius).around(x)
        self.x = x

    @property
    def radius(self) -> Scalar:
        """This sample's radius, in the dtype of z."""
        return self.constraint.radius

    @property
    def unit(self) -> Vector:
        """How much each entry of x changes for a unit of z. It is zero for fixed entries."""
        return integers.fill(self._as_point(self.constraint.unit(self.x), "unit"), self.x, 0)

    @property
    def origin(self) -> Vector:
        """The z of the clean input, which is all zeros."""
        return jnp.zeros_like(self.unit)

    @property
    def ranged(self) -> Bool[Array, " size"] | None:
        """Which entries range over a design space, or `None` if there is no such space."""
        return self.constraint.ranged(self.x)

    @property
    def valid(self) -> Bool[Array, ""]:
        """Whether the clean input and the radius are fit for the constraint."""
        violations = self.constraint.violations(self.x).values()
        unfit = jnp.any(jnp.array([*violations, self.radius < 0]))
        return ~unfit & trees.all_finite((self.x, self.radius))

    def project(self, z: Vector) -> Vector:
        """The allowed point that is nearest to z."""
        return self._as_point(self.constraint.project(self.x, z), "project")

    def move(self, z: Vector, g: Vector, size: ArrayLike, steepest: bool = True) -> Vector:
        """The allowed point after one step from z along g.

        The step is the steepest one of norm `size`, or with `steepest=False` it is `size * g`.
        """
        size = jnp.asarray(size).astype(z.dtype)
        return self._as_point(self.constraint.move(self.x, z, g, size, steepest), "move")

    def improve(self, z: Vector, g: Vector, size: ArrayLike) -> Vector:
        """Like the steepest `move`, but it makes progress even if z is on the boundary."""
        size = jnp.asarray(size).astype(z.dtype)
        return self._as_point(self.constraint.improve(self.x, z, g, size), "improve")

    def boundary(self, g: Vector, steepest: bool = True) -> Vector:
        """The point that one step of the whole radius reaches from the clean input.

        The step is the steepest one for g, or with `steepest=False` it is a multiple of g.
        """
        g = normalise(g)  # The constraint's own norm could underflow on a tiny gradient.
        length = self.constraint.norm(g)
        direction = jnp.where(length > 0, g / nonzero(length), 0)
        return self.move(self.origin, direction, self.radius, steepest)

    def input(self, z: Vector) -> PyTree[Array]:
        """The input that z stands for, shaped like the clean one."""
        return integers.restore(self.constraint.apply(self.x, z), self.x)

    def locate(self, point: PyTree[Array]) -> Vector:
        """The z of the allowed input that is nearest to a given input."""
        z = self._as_point(self.constraint.coordinates(self.x, point), "coordinates")
        return self.project(z)

    def unit_at(self, z: Vector) -> Vector:
        """The unit at the point z. It turns a gradient in the input into a gradient in z."""
        unit = self._as_point(self.constraint.unit_at(self.x, z), "unit_at")
        return integers.fill(unit, self.x, 0)

    def stretch(self, v: Vector) -> Vector:
        """Turns a direction in a round ball into one in this set. Twice, it turns a gradient."""
        return self._as_point(self.constraint.stretch(self.x, v), "stretch")

    def spread(self, uniform: Vector) -> Vector:
        """The z of the ranged entries for a point of the unit cube. The others are zero."""
        return self._as_point(self.constraint.spread(self.x, uniform), "spread")

    def random_direction(self, key: PRNGKeyArray) -> Vector:
        """A random z of 2-norm 1, made of smooth fields. Pass it to `move` or `boundary`."""
        return self._as_point(self.constraint.random_direction(self.x, key), "random_direction")

    def _as_point(self, z: Vector, method: str) -> Vector:
        """Checks what a constraint's method returned, and gives it the search's dtype."""
        size = sum(leaf.size for leaf in jax.tree.leaves(self.x))
        if jnp.shape(z) != (size,):
            raise ValueError(
                f"`{type(self.constraint).__name__}.{method}` must return a flat vector with one "
                f"entry for each of a sample's {size}, but returns shape {jnp.shape(z)}."
            )
        return jnp.asarray(z, self.radius.dtype)


def _working_dtype(tree: PyTree[Array]) -> np.dtype:
    """The dtype that JAX computes in for these inputs, which may be NumPy arrays."""
    return jax.dtypes.canonicalize_dtype(trees.dtype_of(tree))


def without_radius(constraint: AbstractConstraint) -> AbstractConstraint:
    """The part that samples share, so that per-sample radii do not change what is compiled."""
    return eqx.tree_at(lambda shared: shared.radius, constraint, np.zeros((), np.float32))


class _Rows(NamedTuple):
    """Marks a setting that has a row for each sample."""

    array: Array


def _rows_filter(constraint: AbstractConstraint, xs: PyTree) -> PyTree[bool]:
    """Which leaves of a constraint, apart from its radius, have a row for each sample of `xs`."""
    size = batch_size(xs, "xs")

    def mark(setting: PyTree, x: PyTree, name: str) -> PyTree:
        def mark_leaf(leaf: Any, part: PyTree) -> Any:
            if not has_rows(leaf, part):
                return leaf
            if len(leaf) != size:
                raise ValueError(
                    f"`{name}` has shape {leaf.shape}, with one axis more than a sample, so it "
                    f"needs a row for each of the {size} samples."
                )
            return _Rows(leaf)

        return map_leaves(mark_leaf, setting, x, name)

    def is_marked(node: Any) -> bool:
        return isinstance(node, _Rows)

    marked = constraint.map_settings(mark, trees.like_sample(xs))
    return jax.tree.map(is_marked, marked, is_leaf=is_marked)


def split_rows(constraint: AbstractConstraint, xs: PyTree) -> tuple[AbstractConstraint, PyTree]:
    """The part of a constraint that a batch shares, and its settings with a row for each sample.

    Map over the second with the inputs and their `sample_radii`, and give each sample's row to
    `with_row`. It is `None` if all samples have the same settings.
    """
    shared = without_radius(constraint)
    rows, others = eqx.partition(shared, _rows_filter(shared, xs))
    if not jax.tree.leaves(rows):
        return shared, None
    # The first row stands in for the others, so that the shared part can be traced by itself.
    return eqx.combine(trees.take(rows, 0), others), rows


def with_row(shared: AbstractConstraint, row: PyTree) -> AbstractConstraint:
    """One sample's constraint, from the two parts that `split_rows` gave."""
    return shared if row is None else eqx.combine(row, shared)


def sample_radii(constraint: AbstractConstraint, xs: PyTree) -> Float[Array, " batch"]:
    """Checks a batch against a constraint, and gives each sample's radius in the batch's dtype.

    The batch may hold NumPy or JAX arrays. Values that are traced cannot be checked here, and are
    left to `Region.valid`. The radii are a NumPy array, unless they are traced.
    """
    check_type("constraint", constraint, AbstractConstraint, "LpBall(0.5)")
    size = batch_size(xs, "xs")
    if np.shape(constraint.radius) not in ((), (size,)):
        raise ValueError(
            f"`radius` must be one number or one for each of the {size} samples, but has shape "
            f"{np.shape(constraint.radius)}."
        )
    check_positive("radius", constraint.radius, or_zero=True)  # A user's class may not have.
    numpy: Any = jnp if trees.is_traced(constraint.radius) else np
    radii = numpy.broadcast_to(numpy.asarray(constraint.radius).astype(_working_dtype(xs)), (size,))

    # Tracing raises any error about shapes, and shows whether there is anything to compute.
    shared, settings = split_rows(off_other_meshes(constraint), xs)
    like = trees.like_batch(trees.like_sample((xs, radii, settings)))
    has_checks = cache_for(shared).trace(_violations, shared, *like).out_tree.num_leaves > 0
    if has_checks and not trees.is_traced((constraint, xs)):
        _refuse_violations(shared, xs, radii, settings)
    return radii


def _refuse_violations(
    constraint: AbstractConstraint, xs: PyTree, radii: Float[np.ndarray, " batch"], settings: PyTree
) -> None:
    """Raises if a sample is unfit for the constraint.

    The batch goes to the device in small chunks, so it may be larger than the device's memory.
    The last chunk repeats the last sample to fill up, so most batches share one compilation.
    """
    size = len(radii)
    rows_that_fit = max(1, 2**18 // sample_size(xs))
    chunk_size = min(rows_that_fit, 64 if size <= 256 else 4096)
    batch = jax.tree.map(np.asarray, (xs, radii, settings))

    chunks = []
    for start in range(0, size, chunk_size):
        rows = np.minimum(np.arange(start, start + chunk_size), size - 1)
        found = call_compiled(_violations, constraint, *trees.take(batch, rows))
        if trees.is_traced(found):  # Under a caller's `jit`, even constants give traced results.
            return
        chunks.append(jax.device_get(found))
    for cause, unfit in trees.concatenate(chunks).items():
        refuse_samples(unfit[:size], f"`xs` {cause}")


def _violations(
    constraint: AbstractConstraint,
    xs: PyTree[Array],
    radii: Float[ArrayLike, " batch"],
    settings: PyTree,
) -> dict[str, Bool[Array, " batch"]]:
    def of_sample(x: PyTree[Array], radius: ArrayLike, row: PyTree) -> Violations:
        return Region(with_row(constraint, row), x, radius).constraint.violations(x)

    return jax.vmap(of_sample)(xs, radii, settings)
