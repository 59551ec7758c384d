"""Probes of the error's landscape around the points where attacks ended."""

import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, PyTree

from ..attacks.driver import attack
from ..attacks.result import AttackHistory
from ..constraints.product import Constraints, as_constraint
from ..constraints.protocol import (
    AbstractConstraint,
    Region,
    Vector,
    sample_radii,
    split_rows,
    with_row,
)
from ..core import trees
from ..core.arguments import check_count
from ..core.batches import as_batch, as_batch_like, batch_size
from ..core.keys import sample_keys
from ..core.norms import nonzero, norm, normalise
from ..core.status import PerSample
from ..execution.chunks import map_samples
from ..execution.tracing import trace_scope
from ..oracles.protocol import AbstractOracle
from .generalisation import generalisation_error

Directions = Float[Array, "points size"]

_ON_BOUNDARY = 0.999  # A perturbation of this share of the radius has reached the boundary.


class Landmarks(PerSample):
    """The true error at several allowed points near each clean input.

    [`boundary_arc`][oracle_adv.boundary_arc], [`endpoint_cap`][oracle_adv.endpoint_cap] and
    [`continuation`][oracle_adv.continuation] return it. Its arrays have the sample on axis 0, and
    the point on axis 1.

    Attributes:
        inputs: The points, shaped like the inputs with the point as axis 1.
        error: The 2-norm of the model's output minus the oracle's at each. It is NaN where the
            solve failed.
        status: A [`Status`][oracle_adv.Status] code for each.
    """

    inputs: PyTree[Array]
    error: Float[Array, "batch points"]
    status: Int[Array, "batch points"]

    def share_above(self, level: Float[ArrayLike, " *batch"]) -> Float[Array, " batch"]:
        """The share of each sample's valid points whose error reaches a level.

        Args:
            level: One error for all samples, or one for each.
        """
        level = jnp.asarray(level, self.error.dtype).reshape(-1, 1)
        return jnp.mean((self.error >= level).astype(level.dtype), axis=1, where=self.ok)


def boundary_arc(
    model: Callable,
    oracle: AbstractOracle,
    xs: PyTree,
    constraint: Constraints,
    first: PyTree,
    second: PyTree,
    *,
    points: int = 17,
) -> Landmarks:
    """Measures the error along the constraint's boundary, between the end points of two attacks.

    Use it when two attacks find different inputs. An arc that stays high shows that both lie on one
    broad ridge, and one that dips shows separate maxima. The points lie on the straight line
    between the two changes, each scaled to the full radius. It takes one solve for each point.

    Args:
        model: The surrogate: any callable that maps one input, with no batch axis, to one output.
        oracle: The solver that you trust, such as a [`FunctionOracle`][oracle_adv.FunctionOracle]
            or an [`ExternalOracle`][oracle_adv.ExternalOracle].
        xs: The clean inputs, with the batch on the leading axis.
        constraint: The attacks' constraint, which must not be discrete.
        first: One attack's `inputs`.
        second: The other attack's `inputs`.
        points: The number of points on each arc, its ends included. The default is 17.

    Returns:
        The points of each arc from `first` to `second`, and the error at each.
    """
    check_count("points", points, least=2)
    xs = as_batch(xs, "xs")
    arcs = _Arc(first=as_batch_like(first, xs, "first"), second=as_batch_like(second, xs, "second"))
    return _measure(model, oracle, _boundary_points(constraint, xs, arcs, points))


def endpoint_cap(
    model: Callable,
    oracle: AbstractOracle,
    xs: PyTree,
    constraint: Constraints,
    endpoint: PyTree,
    *,
    key: PRNGKeyArray,
    angle: float = 15.0,
    points: int = 16,
) -> Landmarks:
    """Measures the error at random points of the constraint's boundary near an attack's end point.

    It shows whether the attack found a narrow peak, or a wide region in which the model is poor. It
    takes one solve for each point.

    Args:
        model: The surrogate: any callable that maps one input, with no batch axis, to one output.
        oracle: The solver that you trust, such as a [`FunctionOracle`][oracle_adv.FunctionOracle]
            or an [`ExternalOracle`][oracle_adv.ExternalOracle].
        xs: The clean inputs, with the batch on the leading axis.
        constraint: The attack's constraint, which must not be discrete.
        endpoint: The attack's `inputs`.
        key: One random key, or one for each sample.
        angle: The degrees by which the perturbation is turned, towards a smooth random direction.
            The default is 15.
        points: The number of points around each end point. The default is 16.

    Returns:
        The points around each end point, and the error at each.
    """
    check_count("points", points)
    if not 0 <= angle <= 180:
        raise ValueError(f"`angle` must be from 0 to 180 degrees, but is {angle}.")
    xs = as_batch(xs, "xs")
    size = batch_size(xs, "xs")
    caps = _Cap(
        endpoint=as_batch_like(endpoint, xs, "endpoint"),
        radians=np.full(size, math.radians(angle), trees.dtype_of(xs)),
        key=sample_keys(key, size),
    )
    return _measure(model, oracle, _boundary_points(constraint, xs, caps, points))


@trace_scope()
def continuation(
    model: Callable,
    oracle: AbstractOracle,
    xs: PyTree,
    constraint: Constraints,
    starts: Landmarks,
    *,
    key: PRNGKeyArray,
    **options: Any,
) -> Landmarks:
    """Runs an attack from each point of an arc or a cap.

    If all of them end at about the same error, the result of an attack depends little on where it
    starts. It costs one whole attack for each point.

    Args:
        model: The surrogate: any callable that maps one input, with no batch axis, to one output.
        oracle: The solver that you trust, such as a [`FunctionOracle`][oracle_adv.FunctionOracle]
            or an [`ExternalOracle`][oracle_adv.ExternalOracle].
        xs: The clean inputs, with the batch on the leading axis.
        constraint: The attack's constraint.
        starts: The points to start from, as `boundary_arc` or `endpoint_cap` returns them.
        key: One random key, or one for each sample.
        **options: The keywords of [`attack`][oracle_adv.attack], such as `rule` and `steps`.

    Returns:
        The input that each attack ended at and its error, in the order of `starts`.
    """
    ends = []
    for point in range(starts.error.shape[1]):
        init = trees.take(starts.inputs, np.s_[:, point])
        result = attack(model, oracle, xs, constraint, key=key, init=init, **options)
        ends.append(Landmarks(inputs=result.inputs, error=result.error, status=result.status))
    return jax.tree.map(lambda *columns: jnp.stack(columns, axis=1), *ends)


def boundary_gain(history: AttackHistory) -> Float[Array, " batch"]:
    """Measures how much each sample's error rose after its attack first used the whole radius.

    A small gain means that the first direction was already the best. A large one means that the
    attack needed its later steps, which move along the boundary.

    Args:
        history: The `history` of an attack that was run with `history=True`.

    Returns:
        The error at the last step minus that at the first step on the boundary, for each sample. It
        is NaN for an attack that never reached the boundary.
    """
    if history is None:
        raise ValueError("This attack kept no history. Run it with `history=True`.")
    reached = history.boundary_ratio >= _ON_BOUNDARY
    first_step = reached.argmax(axis=1)
    error_then = jnp.take_along_axis(history.error, first_step[:, None], axis=1)[:, 0]
    return jnp.where(reached.any(axis=1), history.error[:, -1] - error_then, jnp.nan)


class _Arc(eqx.Module):
    """The directions from a clean input to the straight line between two attacked ones."""

    first: PyTree[Array]
    second: PyTree[Array]

    def directions(self, region: Region, points: int) -> Directions:
        along = jnp.linspace(0, 1, points, dtype=region.radius.dtype)[:, None]
        first = region.locate(self.first)
        second = region.locate(self.second)
        return (1 - along) * first[None] + along * second[None]


class _Cap(eqx.Module):
    """Random directions from a clean input, all at one angle to that of an attacked one."""

    endpoint: PyTree[Array]
    radians: Float[ArrayLike, ""]
    key: PRNGKeyArray

    def directions(self, region: Region, points: int) -> Directions:
        axis = normalise(region.locate(self.endpoint))

        def turned(key: PRNGKeyArray) -> Vector:
            # Projecting so short a vector removes only the directions that are forbidden.
            side = region.project(region.random_direction(key) * region.radius / axis.size)
            side = normalise(side - jnp.sum(side * axis) * axis)
            return jnp.cos(self.radians) * axis + jnp.sin(self.radians) * side

        return jax.vmap(turned)(jax.random.split(self.key, points))


def _boundary_points(
    constraint: Constraints, xs: PyTree[Array], probes: _Arc | _Cap, points: int
) -> PyTree[Array]:
    """The inputs at which the directions of each sample's probe meet the constraint's boundary."""
    constraint = as_constraint(constraint)
    radii = sample_radii(constraint, xs)
    if constraint.discrete:
        raise ValueError(f"{type(constraint).__name__} is discrete, so it has no boundary to walk.")
    constraint, rows = split_rows(constraint, xs)
    shared = (constraint, points)
    return map_samples(_boundary_points_of_one, shared, xs, radii, rows, probes, chunk_size=None)


def _boundary_points_of_one(
    shared: tuple[AbstractConstraint, int],
    x: PyTree[Array],
    radius: Array,
    row: PyTree,
    probe: _Arc | _Cap,
) -> PyTree[Array]:
    constraint, points = shared
    region = Region(with_row(constraint, row), x, radius)

    def meet_boundary(direction: Vector) -> PyTree[Array]:
        length = nonzero(region.constraint.norm(direction))
        unit = jnp.where(norm(direction) > 0, direction / length, 0)
        return region.input(region.project(radius * unit))

    return jax.vmap(meet_boundary)(probe.directions(region, points))


def _measure(model: Callable, oracle: AbstractOracle, inputs: PyTree[Array]) -> Landmarks:
    """The errors at inputs whose first two axes are the sample and the point."""
    shape = jax.tree.leaves(inputs)[0].shape[:2]
    batch = jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), inputs)
    errors = generalisation_error(model, oracle, batch)
    return Landmarks(
        inputs=inputs, error=errors.norm.reshape(shape), status=errors.status.reshape(shape)
    )
