"""Where an attack may go: the protocol, and one sample's view of it."""

import abc
from typing import ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray, PyTree

from ..core import trees
from ..core.arguments import check_positive, check_type
from ..core.batches import batch_size, refuse_samples
from ..core.norms import normalise
from ..fields.sampler import random_field
from ..fields.spectra import PowerLawSpectrum

Vector = Float[Array, " size"]
Scalar = Float[Array, ""]


class AbstractConstraint(eqx.Module):
    """A set of allowed inputs around each clean input x.

    The search works on a flat vector z in the units of `radius`, which stands for the change
    `unit(x) * z`. Methods see one sample, and a scalar radius. A new constraint implements `norm`,
    `project` and `move`; the others have defaults.

    Attributes:
        radius: The budget: one number, or one per sample.
        discrete: Whether the allowed points are separate, so that no step is small.
    """

    radius: eqx.AbstractVar[Float[Array, " *batch"]]
    discrete: ClassVar[bool] = False

    @abc.abstractmethod
    def norm(self, z: Vector) -> Scalar:
        """The size of z, in the units of the radius."""

    @abc.abstractmethod
    def project(self, x: PyTree[Array], z: Vector) -> Vector:
        """The allowed point that is nearest to z."""

    @abc.abstractmethod
    def move(self, x: PyTree[Array], z: Vector, g: Vector, size: Scalar, steepest: bool) -> Vector:
        """The allowed point after a step from z: `size * g`, or the steepest step of that size."""

    def improve(self, x: PyTree[Array], z: Vector, g: Vector, size: Scalar) -> Vector:
        """The step of the default rule, which must make progress also with the budget spent."""
        return self.move(x, z, g, size, True)

    def unit(self, x: PyTree[Array]) -> Vector:
        """How much each entry of x changes for a unit of z. Zero pins an entry."""
        return jnp.ones_like(trees.flatten(x))

    def apply(self, x: PyTree[Array], z: Vector) -> PyTree[Array]:
        """The input that z stands for."""
        return perturb(x, self.unit(x) * z)

    def violations(self, x: PyTree[Array]) -> dict[str, Bool[Array, ""]]:
        """Ways in which a clean input can be unfit for this constraint, each with its test."""
        return {}

    def with_radius(self, radius: ArrayLike) -> Self:
        """The same constraint with another budget."""
        check_positive("radius", radius, or_zero=True)
        return eqx.tree_at(lambda c: c.radius, self, trees.parameter(radius))


def perturb(x: PyTree[Array], change: Vector) -> PyTree[Array]:
    """x + change, rounded towards x so that rounding never adds to the change."""

    def add(a: Array, delta: Array) -> Array:
        moved = a + delta
        moved = jnp.where(jnp.abs(moved - a) > jnp.abs(delta), jnp.nextafter(moved, a), moved)
        return jnp.where(delta == 0, a, moved)

    return jax.tree.map(add, x, trees.unflatten(change, x))


class Region(eqx.Module):
    """A constraint around one clean input, as step rules see it.

    Attributes:
        constraint: With this sample's radius.
        x: The clean input.
    """

    constraint: AbstractConstraint
    x: PyTree[Array]

    def __init__(self, constraint: AbstractConstraint, x: PyTree[Array], radius: Scalar):
        self.constraint = eqx.tree_at(lambda c: c.radius, constraint, radius)
        self.x = x

    @property
    def radius(self) -> Scalar:
        """This sample's budget."""
        return self.constraint.radius

    @property
    def unit(self) -> Vector:
        """How much each entry of x changes for a unit of z."""
        return self.constraint.unit(self.x)

    @property
    def origin(self) -> Vector:
        """The z of the clean input."""
        return jnp.zeros_like(self.unit)

    @property
    def valid(self) -> Bool[Array, ""]:
        """Whether the clean input and the radius are fit for the constraint."""
        faults = [*self.constraint.violations(self.x).values(), ~(self.radius >= 0)]
        return ~jnp.any(jnp.array(faults)) & trees.all_finite((self.x, self.radius))

    def project(self, z: Vector) -> Vector:
        """The allowed point that is nearest to z."""
        return self.constraint.project(self.x, z)

    def move(self, z: Vector, g: Vector, size: Scalar, steepest: bool = True) -> Vector:
        """The allowed point after a step from z: `size * g`, or the steepest step of that size."""
        return self.constraint.move(self.x, z, g, jnp.asarray(size).astype(z.dtype), steepest)

    def improve(self, z: Vector, g: Vector, size: Scalar) -> Vector:
        """A step of this size that makes progress also when z has spent the budget."""
        return self.constraint.improve(self.x, z, g, size)

    def boundary(self, g: Vector, steepest: bool = True) -> Vector:
        """The point that spends the whole budget in the direction of g."""
        g = normalise(g)
        length = self.constraint.norm(g)
        return self.move(self.origin, jnp.where(length > 0, g / length, 0), self.radius, steepest)

    def input(self, z: Vector) -> PyTree[Array]:
        """The input that z stands for."""
        return self.constraint.apply(self.x, z)

    def locate(self, point: PyTree[Array]) -> Vector:
        """The z of the allowed input that is nearest to a given one."""
        change = trees.flatten(point) - trees.flatten(self.x)
        return self.project(jnp.where(self.unit != 0, change / self.unit, 0))

    def random_direction(self, key: PRNGKeyArray) -> Vector:
        """A random unit vector, as a smooth field with a random correlation length."""
        leaves, structure = jax.tree.flatten(self.x)
        key, *keys = jax.random.split(key, len(leaves) + 1)
        corner = 2 ** jax.random.uniform(key, (), self.radius.dtype, -1, 4)

        def draw(key: PRNGKeyArray, leaf: Array) -> Array:
            spectrum = PowerLawSpectrum(leaf.ndim + 1, corner)  # pyright: ignore
            field = random_field(key, leaf.shape[-3:] or (1,), spectrum, dtype=corner.dtype)
            field = normalise(field.ravel()).reshape(field.shape) * field.size**0.5
            signs = jax.random.normal(key, leaf.shape[:-3], corner.dtype)
            return (jnp.outer(signs, field) if leaf.ndim > 3 else field).reshape(leaf.shape)

        fields = structure.unflatten(map(draw, keys, leaves))
        return normalise(jnp.sign(self.unit) * trees.flatten(fields))


def sample_radii(constraint: AbstractConstraint, xs: PyTree[Array]) -> Float[Array, " batch"]:
    """Checks a batch against a constraint, as far as its values are known, and gives the radii."""
    check_type("constraint", constraint, AbstractConstraint, "LpBall(0.5)")
    size = batch_size(xs, "xs")
    if np.shape(constraint.radius) not in ((), (size,)):
        raise ValueError(
            f"`radius` must be one number or one for each of the {size} samples, but has shape "
            f"{np.shape(constraint.radius)}."
        )
    violations = _violations(constraint, xs)
    if not trees.is_traced(violations):
        for cause, bad in violations.items():
            refuse_samples(bad, f"`xs` {cause}")
    numpy = jnp if trees.is_traced(constraint.radius) else np
    radius = numpy.asarray(constraint.radius).astype(trees.dtype_of(xs))
    return numpy.broadcast_to(radius, (size,))  # pyright: ignore


@eqx.filter_jit
def _violations(constraint: AbstractConstraint, xs: PyTree[Array]) -> dict[str, Array]:
    return jax.vmap(constraint.violations)(xs)


def without_radius(constraint: AbstractConstraint) -> AbstractConstraint:
    """The part that samples share, so that per-sample radii do not change what is compiled."""
    return eqx.tree_at(lambda c: c.radius, constraint, np.zeros((), np.float32))
