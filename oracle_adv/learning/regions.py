"""The allowed inputs around each sample of a batch, for loops that run on the host."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Key, PRNGKeyArray, PyTree

from ..constraints.protocol import AbstractConstraint, Region, Scalar, Vector, split_rows, with_row
from ..core import trees
from ..execution.chunks import map_samples
from ..execution.devices import Devices


@dataclasses.dataclass(frozen=True)
class Regions:
    """A `Region` for each clean input.

    Attributes:
        constraint: The constraint for the whole batch.
        xs: The clean inputs.
        radii: The radius of each.
        chunk_size: How many samples one core takes at once, or `None` for the default.
        devices: To share the samples between, or `None` for one.
    """

    constraint: AbstractConstraint
    xs: PyTree[np.ndarray]
    radii: Float[np.ndarray, " batch"]
    chunk_size: int | None
    devices: Devices = None

    def __len__(self) -> int:
        return len(self.radii)

    def map(self, fn: Callable, shared: Any, *rest: PyTree) -> Any:
        """`fn(region, shared, *rest)` for each sample, stacked as NumPy arrays.

        `fn` is a function at the top level of one of our modules, and `rest` has the batch axis.
        """
        constraint, rows = split_rows(self.constraint, self.xs)
        return map_samples(
            _in_region,
            (fn, constraint, shared),
            self.xs,
            self.radii,
            rows,
            *rest,
            chunk_size=self.chunk_size,
            devices=self.devices,
            fixed_size=True,
            on_host=True,
        )

    def random_points(self, keys: Key[Array, " batch"]) -> Float[np.ndarray, "batch size"]:
        """A `random_point` of each region."""
        return self.map(_random_point, None, keys)

    def first(self) -> Region:
        """The region of the first sample."""
        constraint = jax.tree.map(_as_jax, self.constraint.for_samples(self.xs, 0))
        return Region(constraint, jax.tree.map(jnp.asarray, trees.take(self.xs, 0)), self.radii[0])


def _as_jax(leaf: Any) -> Any:
    return jnp.asarray(leaf) if isinstance(leaf, np.ndarray) else leaf


def _in_region(common: tuple, x: PyTree[Array], radius: Scalar, row: PyTree, *rest: PyTree) -> Any:
    fn, constraint, shared = common
    return fn(Region(with_row(constraint, row), x, radius), shared, *rest)


def random_point(region: Region, key: PRNGKeyArray) -> Vector:
    """A smooth change that goes as far as it may, or in a design space a point from anywhere."""
    direction_key, uniform_key = jax.random.split(key)
    z = region.boundary(region.random_direction(direction_key))
    if region.ranged is None:
        return z
    anywhere = region.spread(jax.random.uniform(uniform_key, z.shape, z.dtype))
    return jnp.where(region.ranged, anywhere, z)


def _random_point(region: Region, _: None, key: PRNGKeyArray) -> Vector:
    return random_point(region, key)


def random_step(region: Region, z: Vector, size: Scalar, key: PRNGKeyArray) -> Vector:
    """The allowed point after one step from z, in a smooth random direction."""
    return region.project(region.improve(z, region.random_direction(key), size))
