"""Probes of the error's landscape around the points where attacks ended."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, PyTree

from ..attacks.driver import attack
from ..attacks.result import AttackHistory
from ..constraints.protocol import AbstractConstraint, Region, Vector, sample_radii, without_radius
from ..core import trees
from ..core.arguments import check_count
from ..core.batches import as_batch, as_batch_like, batch_size
from ..core.keys import sample_keys
from ..core.norms import nonzero, norm, normalise
from ..core.status import PerSample
from ..execution.chunks import map_samples
from ..oracles.protocol import AbstractOracle
from .generalisation import generalisation_error


class Landmarks(PerSample):
    """The true error at several allowed points near each clean input.

    Attributes:
        inputs: The points, shaped like the inputs with the point as axis 1.
        error: The 2-norm of F - G at each. NaN where the solve failed.
        status: A [`Status`][oracle_adv.Status] code for each.
    """

    inputs: PyTree[Array]
    error: Float[Array, "batch points"]
    status: Int[Array, "batch points"]

    def share_above(self, level: Float[ArrayLike, " *batch"]) -> Float[Array, " batch"]:
        """The share of each sample's valid points whose error reaches a level."""
        level = jnp.asarray(level, self.error.dtype).reshape(-1, 1)
        return jnp.mean((self.error >= level).astype(level.dtype), axis=1, where=self.ok)


def boundary_arc(
    model: Callable,
    oracle: AbstractOracle,
    xs: PyTree,
    constraint: AbstractConstraint,
    first: PyTree,
    second: PyTree,
    *,
    points: int = 17,
) -> Landmarks:
    """The error along the constraint's boundary, from one attack's end point to another's.

    An arc that stays high shows one broad ridge, and one that dips shows separate basins.

    Args:
        model: Any callable on one sample.
        oracle: The solver.
        xs: The clean inputs.
        constraint: The attacks' constraint.
        first: One attack's `inputs`.
        second: The other's.
        points: On each arc, its ends included.
    """
    check_count("points", points, least=2)
    xs = as_batch(xs, "xs")
    ends = as_batch_like(first, xs, "first"), as_batch_like(second, xs, "second")
    return _survey(model, oracle, _place(_arc, points, constraint, xs, ends))


def endpoint_cap(
    model: Callable,
    oracle: AbstractOracle,
    xs: PyTree,
    constraint: AbstractConstraint,
    endpoint: PyTree,
    *,
    key: PRNGKeyArray,
    angle: float = 15.0,
    points: int = 16,
) -> Landmarks:
    """The error at random boundary points around an attack's end point.

    Args:
        model: Any callable on one sample.
        oracle: The solver.
        xs: The clean inputs.
        constraint: The attack's constraint.
        endpoint: The attack's `inputs`.
        key: One key, or one per sample.
        angle: Degrees by which the perturbation is turned, towards a smooth random direction.
        points: Around each end point.
    """
    check_count("points", points)
    if not 0 <= angle <= 180:
        raise ValueError(f"`angle` must be from 0 to 180 degrees, but is {angle}.")
    xs = as_batch(xs, "xs")
    size = batch_size(xs, "xs")
    angles = np.full(size, math.radians(angle), trees.dtype_of(xs))
    rest = (as_batch_like(endpoint, xs, "endpoint"), angles, sample_keys(key, size))
    return _survey(model, oracle, _place(_cap, points, constraint, xs, rest))


def continuation(
    model: Callable,
    oracle: AbstractOracle,
    xs: PyTree,
    constraint: AbstractConstraint,
    starts: Landmarks,
    *,
    key: PRNGKeyArray,
    **options: Any,
) -> Landmarks:
    """Where an attack gets to from each point of an arc or a cap.

    Args:
        model: Any callable on one sample.
        oracle: The solver.
        xs: The clean inputs.
        constraint: The attack's constraint.
        starts: From `boundary_arc` or `endpoint_cap`.
        key: One key, or one per sample.
        **options: The keywords of [`attack`][oracle_adv.attack], such as `rule` and `steps`.
    """
    columns = [trees.take(starts.inputs, np.s_[:, i]) for i in range(starts.error.shape[1])]
    results = [
        attack(model, oracle, xs, constraint, key=key, init=column, **options) for column in columns
    ]
    parts = [Landmarks(result.inputs, result.error, result.status) for result in results]
    return jax.tree.map(lambda *a: jnp.stack(a, axis=1), *parts)


def boundary_gain(history: AttackHistory) -> Float[Array, " batch"]:
    """The error at the end of a search, less that where it first spent its budget.

    It is NaN for a search that never did. Ask `attack` for `history=True`.
    """
    if history is None:
        raise ValueError("This attack kept no history. Run it with `history=True`.")
    reached = history.boundary_ratio >= 0.999
    first = jnp.take_along_axis(history.error, reached.argmax(axis=1)[:, None], axis=1)[:, 0]
    return jnp.where(reached.any(axis=1), history.error[:, -1] - first, jnp.nan)


def _arc(region: Region, points: int, first: PyTree, second: PyTree) -> Float[Array, "points size"]:
    s = jnp.linspace(0, 1, points, dtype=region.radius.dtype)[:, None]
    return (1 - s) * region.locate(first)[None] + s * region.locate(second)[None]


def _cap(
    region: Region, points: int, endpoint: PyTree, angle: Array, key: PRNGKeyArray
) -> Float[Array, "points size"]:
    axis = normalise(region.locate(endpoint))

    def turned(key: PRNGKeyArray) -> Vector:
        side = region.project(region.random_direction(key) * region.radius / axis.size)
        side = normalise(side - jnp.sum(side * axis) * axis)
        return jnp.cos(angle) * axis + jnp.sin(angle) * side

    return jax.vmap(turned)(jax.random.split(key, points))


def _place(
    rays: Callable, points: int, constraint: AbstractConstraint, xs: PyTree[Array], rest: tuple
) -> PyTree[Array]:
    """The inputs at which the given rays meet the boundary."""
    radii = sample_radii(constraint, xs)
    if constraint.discrete:
        raise ValueError(f"{type(constraint).__name__} is discrete, so it has no boundary to walk.")
    shared = (rays, points, without_radius(constraint))
    return map_samples(_place_one, shared, xs, radii, rest, chunk_size=None)


def _place_one(shared: tuple, x: PyTree[Array], radius: Array, rest: tuple) -> PyTree[Array]:
    rays, points, constraint = shared
    region = Region(constraint, x, radius)

    def meet(z: Vector) -> PyTree[Array]:
        z = jnp.where(norm(z) > 0, z / nonzero(region.constraint.norm(z)), 0)
        return region.input(region.project(radius * z))

    return jax.vmap(meet)(rays(region, points, *rest))


def _survey(model: Callable, oracle: AbstractOracle, inputs: PyTree[Array]) -> Landmarks:
    shape = jax.tree.leaves(inputs)[0].shape[:2]
    flat = jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:]), inputs)
    errors = generalisation_error(model, oracle, flat)
    return Landmarks(inputs, errors.norm.reshape(shape), errors.status.reshape(shape))
