"""What a constraint lets a check do around one input, in flat float64 vectors on the host."""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PyTree

from ..constraints import probing
from ..constraints.projections import Bounds
from ..constraints.protocol import AbstractConstraint, Region, Scalar, without_radius
from ..core import integers, trees
from ..core.batches import as_row
from ..core.norms import nonzero
from ..execution.tracing import call_compiled

Row = Float[np.ndarray, " inputs"]


class Segment(NamedTuple):
    """The straight line between two inputs."""

    start: Row
    end: Row

    def at(self, shares: Float[np.ndarray, " count"]) -> Float[np.ndarray, "count inputs"]:
        """The points at these shares of the way, from 0 to 1."""
        return self.clip(self.start + shares[:, None] * (self.end - self.start))

    def clip(self, points: Float[np.ndarray, "count inputs"]) -> Float[np.ndarray, "count inputs"]:
        """The points, with no entry beyond either end, where rounding might have put it."""
        return np.clip(points, np.minimum(*self), np.maximum(*self))


class _View(NamedTuple):
    """All that one compiled call finds out about a region, and about one change in it."""

    unit: Array
    bounds: Bounds
    movable_part: Array
    to_boundary: Array  # A z of the whole radius, mostly along the set's long axes.


class Surroundings:
    """The inputs that may be solved near one allowed input. Changes are in the input's own units.

    Args:
        constraint: The constraint, or `None` to allow every input.
        x: The input.
        radius: The constraint's radius at x.

    Attributes:
        constraint: The constraint, without its radius.
        x: The input.
        radius: The radius at x.
        entries: All the entries of x.
        lower: The smallest value of each entry. For a pinned entry, it is the value in x.
        upper: The largest value of each entry, likewise.
        movable: Which entries may change.
    """

    def __init__(self, constraint: AbstractConstraint | None, x: PyTree, radius: ArrayLike = 1.0):
        self.x = x
        self.entries = as_row(x)
        self.constraint = None if constraint is None else without_radius(constraint)
        self._dtype = trees.dtype_of(x)
        self.radius = np.asarray(radius, self._dtype)
        if constraint is None:
            self._unit = np.ones_like(self.entries)
            self.lower, self.upper = -np.inf * self._unit, np.inf * self._unit
        else:
            view = self._view(np.zeros_like(self.entries))
            self._unit = np.where(view.unit != 0, view.unit, 1).astype(float)
            self.lower, self.upper = (np.asarray(bound, float) for bound in view.bounds)
        is_integer = integers.entries(x)
        self.lower = np.where(is_integer, self.entries, self.lower)
        self.upper = np.where(is_integer, self.entries, self.upper)
        self.movable = self.lower < self.upper

    def movable_part(self, change: Row) -> Row:
        """The part of a change that lies in the constraint's subspace and on movable entries."""
        if self.constraint is None:
            return np.where(self.movable, change, 0)
        return np.asarray(self._view(change / self._unit).movable_part) * self._unit

    def inside(self, margins: Row) -> Row:
        """An input near x that keeps these distances from the bounds, where they leave room."""
        margins = np.minimum(margins, (self.upper - self.lower) / 2)
        return self._fit(np.zeros_like(margins), self.lower + margins, self.upper - margins)

    def across(self, z: Row) -> Segment:
        """A line through x along z, which reaches the radius or the bounds on each side.

        Unlike the other changes, z is in the constraint's units.
        """
        change = np.asarray(self._view(z).to_boundary) * self._unit
        return Segment(
            start=self._fit(-change, self.lower, self.upper),
            end=self._fit(change, self.lower, self.upper),
        )

    def _fit(self, change: Row, lower: Row, upper: Row) -> Row:
        """x plus a change from the subspace, brought between these limits."""
        moved = self.entries + change
        clipped = np.clip(moved, lower, upper)
        excess = moved - clipped
        stays_in_subspace = not excess.any() or np.allclose(
            self.movable_part(excess), excess, atol=0
        )
        if stays_in_subspace:
            return clipped
        ends = (np.stack([lower, upper]) - self.entries) / self._unit
        limits = Bounds(*np.sort(ends, axis=0).astype(self._dtype))
        z = (change / self._unit).astype(self._dtype)
        z = call_compiled(_fit_between, self.constraint, self.x, self.radius, z, limits)
        return np.clip(self.entries + np.asarray(z) * self._unit, lower, upper)

    def _view(self, z: Row) -> _View:
        z = z.astype(self._dtype)
        return jax.device_get(call_compiled(_view, self.constraint, self.x, self.radius, z))


def surroundings_of_each(
    constraint: AbstractConstraint, xs: PyTree[np.ndarray], radii: Float[np.ndarray, " batch"]
) -> list[Surroundings]:
    """The surroundings of each input of a batch, for which this is the constraint."""
    return [
        Surroundings(constraint.for_samples(xs, index), trees.take(xs, index), radius)
        for index, radius in enumerate(radii)
    ]


def _view(constraint: AbstractConstraint, x: PyTree[Array], radius: Scalar, z: Array) -> _View:
    region = Region(constraint, x, radius)
    part = probing.movable_part(region, z)
    stretched = probing.movable_part(region, region.stretch(part))
    return _View(
        unit=region.unit,
        bounds=probing.probe_bounds(region, x),
        movable_part=part,
        to_boundary=stretched * (radius / nonzero(region.constraint.norm(stretched))),
    )


def _fit_between(
    constraint: AbstractConstraint, x: PyTree[Array], radius: Scalar, z: Array, limits: Bounds
) -> Array:
    return probing.fit_between(Region(constraint, x, radius), z, limits)
