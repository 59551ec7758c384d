"""Constraints that give each part of an input a set of its own."""

import abc
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree

from ..core import integers, trees
from ..core.arguments import check_type
from ..core.norms import nonzero, normalise
from .projections import Bounds
from .protocol import AbstractConstraint, Region, Scalar, Vector, Violations
from .settings import SettingMap, evaluated
from .wording import name_of


class Factor(NamedTuple):
    """One of the sets of a product, around its part of one clean input.

    Attributes:
        constraint: The set. Its radius is the one that it has when the product's is 1.
        x: Its part of the clean input.
        leaves: Which of the whole input's arrays those are, by their place among its leaves.
        name: What messages call that part.
    """

    constraint: AbstractConstraint
    x: PyTree[Array]
    leaves: tuple[int, ...]
    name: str


class _Block(NamedTuple):
    """A factor at the product's radius.

    The product's z is each factor's own z divided by its `reach`, so that one radius and one step
    size serve factors of any units.
    """

    region: Region
    reach: Scalar
    factor: Factor

    def entries(self, vector: Array, x: PyTree[Array]) -> Array:
        """This block's entries of a vector that has one for each entry of the whole input x."""
        pieces = trees.split_by_leaf(vector, x)
        entries = jnp.concatenate([pieces[index] for index in self.factor.leaves])
        return entries.astype(self.reach.dtype)

    def own_point(self, z: Vector, x: PyTree[Array]) -> Vector:
        """The factor's own z, for a point of the product."""
        own = self.entries(z, x) * self.reach
        return jnp.round(own) if self.region.constraint.discrete else own

    def own_size(self, size: Scalar) -> Scalar:
        return size.astype(self.reach.dtype) * self.reach

    def shared_point(self, own: Vector) -> Vector:
        return own / nonzero(self.reach)


class AbstractProduct(AbstractConstraint):
    """Allows each part of an input to move within its own set, whatever the others do.

    The radius multiplies those of all the factors, and the norm of z is the largest share of its
    radius that any of them uses. Arrays that belong to no factor are fixed.

    Attributes:
        clean: The clean input, once `around` has been given it. `norm` needs its shapes.
    """

    clean: eqx.AbstractVar[PyTree[Array] | None]

    @abc.abstractmethod
    def factors(self, x: PyTree[Array]) -> list[Factor]:
        """The sets that make up the product around the clean input x."""

    def around(self, x: PyTree[Array]) -> Self:
        return trees.replace(super().around(x), clean=x)

    def norm(self, z: Vector) -> Scalar:
        if self.clean is None:
            raise ValueError("This norm depends on the clean input, so call `around(x)` first.")
        shares = []
        for block in self._blocks(self.clean):
            own = block.entries(z, self.clean) * block.reach
            shares.append(block.region.constraint.norm(own) / nonzero(block.reach))
        return jnp.max(jnp.stack(trees.cast(shares, z.dtype)))

    def project(self, x: PyTree[Array], z: Vector) -> Vector:
        def of_block(block: _Block) -> Vector:
            return block.shared_point(block.region.project(block.own_point(z, x)))

        return self._join(x, of_block)

    def move(self, x: PyTree[Array], z: Vector, g: Vector, size: Scalar, steepest: bool) -> Vector:
        def of_block(block: _Block) -> Vector:
            start, direction = block.own_point(z, x), block.entries(g, x)
            end = block.region.move(start, direction, block.own_size(size), steepest)
            return block.shared_point(end)

        return self._join(x, of_block)

    def improve(self, x: PyTree[Array], z: Vector, g: Vector, size: Scalar) -> Vector:
        def of_block(block: _Block) -> Vector:
            start, direction = block.own_point(z, x), block.entries(g, x)
            return block.shared_point(block.region.improve(start, direction, block.own_size(size)))

        return self._join(x, of_block)

    def unit(self, x: PyTree[Array]) -> Vector:
        return self._join(x, lambda block: block.region.unit * block.reach)

    def unit_at(self, x: PyTree[Array], z: Vector) -> Vector:
        def of_block(block: _Block) -> Vector:
            return block.region.unit_at(block.own_point(z, x)) * block.reach

        return self._join(x, of_block)

    def apply(self, x: PyTree[Array], z: Vector) -> PyTree[Array]:
        leaves, structure = jax.tree.flatten(x)
        for block in self._blocks(x):
            moved = jax.tree.leaves(block.region.input(block.own_point(z, x)))
            for index, leaf in zip(block.factor.leaves, moved, strict=True):
                leaves[index] = leaf
        return structure.unflatten(leaves)

    def coordinates(self, x: PyTree[Array], point: PyTree[Array]) -> Vector:
        def of_block(block: _Block) -> Vector:
            region = block.region
            part = trees.unflatten(block.entries(trees.flatten(point), x), region.x)
            return block.shared_point(region.constraint.coordinates(region.x, part))

        return self._join(x, of_block)

    def bounds(self, x: PyTree[Array]) -> Bounds:
        def of_block(block: _Block) -> Bounds:
            return block.region.constraint.bounds(block.region.x)

        return Bounds(
            lower=self._join(x, lambda block: of_block(block).lower, fill=-math.inf),
            upper=self._join(x, lambda block: of_block(block).upper, fill=math.inf),
        )

    def continuous(self, x: PyTree[Array]) -> Bool[Array, " size"]:
        def of_block(block: _Block) -> Bool[Array, " size"]:
            return block.region.constraint.continuous(block.region.x) & (block.reach > 0)

        return self._join(x, of_block) != 0

    def allowed_part(self, x: PyTree[Array], g: Vector) -> Vector:
        def of_block(block: _Block) -> Vector:
            part = block.region.constraint.allowed_part(block.region.x, block.entries(g, x))
            return part * jnp.sign(block.reach)

        return self._join(x, of_block)

    def stretch(self, x: PyTree[Array], v: Vector) -> Vector:
        return self._join(x, lambda block: block.region.stretch(block.entries(v, x)))

    def random_direction(self, x: PyTree[Array], key: PRNGKeyArray) -> Vector:
        """Each factor's own random direction, with a random weight."""

        def of_block(block: _Block) -> Vector:
            own_key, weight_key = jax.random.split(jax.random.fold_in(key, block.factor.leaves[0]))
            weight = jax.random.normal(weight_key, (), block.reach.dtype) * jnp.sign(block.reach)
            return weight * block.region.random_direction(own_key)

        return normalise(self._join(x, of_block))

    def ranged(self, x: PyTree[Array]) -> Bool[Array, " size"] | None:
        if all(block.region.ranged is None for block in self._blocks(x)):
            return None

        def of_block(block: _Block) -> Array:
            ranged = block.region.ranged
            return block.region.origin if ranged is None else ranged

        return self._join(x, of_block) != 0

    def spread(self, x: PyTree[Array], uniform: Vector) -> Vector:
        def of_block(block: _Block) -> Vector:
            return block.shared_point(block.region.spread(block.entries(uniform, x)))

        return self._join(x, of_block)

    def violations(self, x: PyTree[Array]) -> Violations:
        return {
            f"{cause}, in {block.factor.name}": unfit
            for block in self._blocks(x)
            for cause, unfit in block.region.constraint.violations(block.region.x).items()
        }

    def _blocks(self, x: PyTree[Array]) -> list[_Block]:
        blocks = []
        for factor in self.factors(x):
            dtype = trees.dtype_of(factor.x)
            reach, share = trees.cast((factor.constraint.radius, self.radius), dtype)
            blocks.append(_Block(Region(factor.constraint, factor.x, share * reach), reach, factor))
        return blocks

    def _join(
        self, x: PyTree[Array], of_block: Callable[[_Block], Array], fill: float = 0.0
    ) -> Vector:
        """One flat vector from those of all the blocks, with `fill` for the fixed arrays."""
        dtype = trees.dtype_of(x)
        pieces = [jnp.full(leaf.size, fill, dtype) for leaf in jax.tree.leaves(x)]
        for block in self._blocks(x):
            own_pieces = trees.split_by_leaf(of_block(block).astype(dtype), block.factor.x)
            for index, piece in zip(block.factor.leaves, own_pieces, strict=True):
                pieces[index] = piece
        return jnp.concatenate(pieces)


class PerInput(AbstractProduct):
    """A user's pytree of constraints, as one constraint.

    Attributes:
        parts: A prefix of an input's pytree. Each leaf is a constraint, or `None` to fix that part.
    """

    parts: PyTree
    radius: Float[Array, " *batch"] = eqx.field(default=1.0, converter=trees.parameter)
    clean: PyTree[Array] | None = None

    @property
    def discrete(self) -> bool:
        return all(part.discrete for part in jax.tree.leaves(self.parts, is_leaf=_is_constraint))

    def factors(self, x: PyTree[Array]) -> list[Factor]:
        factors = []
        start = 0
        for name, part, part_of_x in self._paired_with(x):
            stop = start + len(jax.tree.leaves(part_of_x))
            if part is not None:
                _check_has_floats(name, part_of_x)
                # Functions get the whole input, so that one part's mask may be another part.
                part = part.map_settings(lambda setting, *_: evaluated(setting, x), part_of_x)
                factors.append(Factor(part, part_of_x, tuple(range(start, stop)), name))
            start = stop
        return factors

    def around(self, x: PyTree[Array]) -> Self:
        product = super().around(x)
        return product._map_parts(lambda part, part_of_x: part.around(part_of_x), x)

    def map_settings(self, fn: SettingMap, x: PyTree) -> Self:
        def map_part(part: AbstractConstraint, part_of_x: PyTree) -> AbstractConstraint:
            radius = fn(part.radius, np.zeros(()), "radius")
            return trees.replace(part.map_settings(fn, part_of_x), radius=radius)

        return self._map_parts(map_part, x)

    def describe(self) -> str:
        sentences = []
        for path, part in jax.tree.leaves_with_path(self.parts, is_leaf=_is_part):
            if part is None:
                sentences.append(f"{name_of(path)} is fixed.")
            else:
                scaled = part.with_radius(np.asarray(self.radius) * np.asarray(part.radius))
                sentences.append(scaled.describe_for(name_of(path)))
        return " ".join(sentences)

    def _paired_with(self, x: PyTree) -> list[tuple[str, AbstractConstraint | None, PyTree]]:
        """Each part's name and constraint, with the part of the sample x that it applies to."""
        parts, structure = jax.tree.flatten_with_path(self.parts, is_leaf=_is_part)
        try:
            parts_of_x = structure.flatten_up_to(x)
        except ValueError as error:
            names = ", ".join(name_of(path) for path, _ in parts)
            raise ValueError(
                f"`constraint` has the parts {names}, which do not fit one sample of shape "
                f"{trees.shapes(x)}. Give each input a constraint, or `None` to keep it fixed."
            ) from error
        pairs = zip(parts, parts_of_x, strict=True)
        return [(name_of(path), part, part_of_x) for (path, part), part_of_x in pairs]

    def _map_parts(
        self, fn: Callable[[AbstractConstraint, PyTree], AbstractConstraint], x: PyTree
    ) -> Self:
        mapped = [
            None if part is None else fn(part, part_of_x)
            for _, part, part_of_x in self._paired_with(x)
        ]
        structure = jax.tree.structure(self.parts, is_leaf=_is_part)
        return trees.replace(self, parts=structure.unflatten(mapped))


def _check_has_floats(name: str, part_of_x: PyTree) -> None:
    if all(map(integers.is_integer, jax.tree.leaves(part_of_x))):
        raise TypeError(
            f"`constraint` lets {name} change, but integer and boolean inputs never do. Give it "
            "`None` to keep it fixed, or convert it with `.astype('float32')`."
        )


def _is_constraint(node: Any) -> bool:
    return isinstance(node, AbstractConstraint)


def _is_part(node: Any) -> bool:
    return node is None or _is_constraint(node)


# A constraint, or a pytree that holds one, or `None`, for each part of an input.
Constraints = AbstractConstraint | PyTree


def as_constraint(constraint: Constraints) -> AbstractConstraint:
    """A user's constraint, or pytree of constraints, as one. Every driver starts with this.

    A pytree becomes a constraint of radius 1, and that radius multiplies those of all its parts.
    """
    if isinstance(constraint, AbstractConstraint):
        return constraint
    for part in jax.tree.leaves(constraint, is_leaf=_is_constraint) or [constraint]:
        check_type("constraint", part, AbstractConstraint, "LpBall(0.5)")
    return PerInput(parts=constraint)
