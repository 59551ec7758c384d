"""Telling the clean inputs of a table from the changed ones that were added to it."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, PyTree

from ..constraints.protocol import AbstractConstraint, Region, sample_radii
from ..constraints.resolution import inputs_and_radii
from ..core import trees
from ..core.batches import as_rows, batch_size
from ..core.norms import norm
from .regions import Regions

_NEIGHBOURS = 4  # Each input is looked for in the regions of so many others.
_AT_ONCE = 512
_TESTED_AT_ONCE = 64  # In one region. A fixed number is compiled only once.
_TOLERANCE = 1e-3  # An input is in a region if projecting it moves it by this share or less.


def regions_around(constraint: AbstractConstraint, xs: PyTree, chunk_size: int | None) -> Regions:
    """The regions of a user's clean inputs, which are checked against the constraint."""
    xs, radii = jax.device_get(inputs_and_radii(constraint, xs))
    return Regions(constraint, xs, radii, chunk_size)


def subset(regions: Regions, rows: np.ndarray) -> Regions:
    """Some of the regions, in any order and any number of times."""
    return Regions(
        constraint=regions.constraint.for_samples(regions.xs, rows),
        xs=trees.take(regions.xs, rows),
        radii=regions.radii[rows],
        chunk_size=regions.chunk_size,
    )


def regions_of_clean_inputs(
    constraint: AbstractConstraint, inputs: PyTree[np.ndarray], chunk_size: int | None
) -> Regions:
    """The regions of those inputs that the constraint accepts, and that no earlier centre's holds.

    Users add each batch of proposals to their table. If those were centres too, the next batch
    could lie two radii from the clean inputs, the one after that three, and so on.
    """
    size = batch_size(inputs, "inputs")
    if np.shape(constraint.radius) not in ((), (size,)):
        sample_radii(constraint, inputs)  # It explains the mistake.
    radii = np.broadcast_to(constraint.radius, size).astype(trees.dtype_of(inputs))
    regions = Regions(constraint, inputs, radii, chunk_size)
    is_valid = regions.map(_is_valid, None)
    if not is_valid.any():
        return regions_around(constraint, inputs, chunk_size)  # It raises, and says why.

    # Two quick passes settle most tables. They leave inputs that follow each other closely, as in
    # a sweep or a trajectory, where each lies in the region of one that is no centre itself.
    is_centre = is_valid & ~_is_in_a_neighbours_region(regions, among=is_valid)
    is_open = is_valid & ~is_centre & ~_is_in_a_neighbours_region(regions, among=is_centre)
    for row in range(size):
        is_centre[row] |= is_open[row]
        is_open[row] = False
        if is_centre[row] and is_open.any():
            is_open[is_open] = ~_is_in_region(regions, row, np.flatnonzero(is_open))

    clean = subset(regions, np.flatnonzero(is_centre))
    return regions_around(clean.constraint, clean.xs, chunk_size)


def _is_in_a_neighbours_region(
    regions: Regions, among: Bool[np.ndarray, " batch"]
) -> Bool[np.ndarray, " batch"]:
    """Which inputs lie in the region of one of the nearest few before them."""
    is_inside = np.zeros(len(regions), bool)
    for neighbours in _nearest_earlier(regions.xs, among).T:
        is_inside |= subset(regions, neighbours).map(_contains, None, regions.xs) & (
            neighbours >= 0
        )
    return is_inside


def _is_in_region(
    regions: Regions, centre: int, rows: Int[np.ndarray, " count"]
) -> Bool[np.ndarray, " count"]:
    """Which of these inputs lie in the region of one."""
    copies = subset(regions, np.full(_TESTED_AT_ONCE, centre))
    blocks = np.resize(rows, (math.ceil(len(rows) / _TESTED_AT_ONCE), _TESTED_AT_ONCE))
    is_inside = [copies.map(_contains, None, trees.take(regions.xs, block)) for block in blocks]
    return np.concatenate(is_inside)[: len(rows)]


def _nearest_earlier(
    inputs: PyTree[np.ndarray], among: Bool[np.ndarray, " batch"]
) -> Int[np.ndarray, "batch neighbours"]:
    """For each input, the nearest few of those before it, or -1 where there are too few."""
    rows = as_rows(inputs)
    spreads = rows.std(axis=0)
    rows = (rows - rows.mean(axis=0)) / np.where(spreads > 0, spreads, 1)
    half_squares, positions = np.sum(rows**2, axis=1) / 2, np.arange(len(rows))
    blocks = []
    for block in np.array_split(positions, len(rows) // _AT_ONCE + 1):
        # A matrix product ranks the distances far faster than differences would.
        remoteness = half_squares - rows[block] @ rows.T
        remoteness[~among | (positions >= block[:, None])] = np.inf
        nearest = np.argsort(remoteness, axis=1)[:, :_NEIGHBOURS]
        blocks.append(np.where(np.isinf(np.take_along_axis(remoteness, nearest, 1)), -1, nearest))
    return np.concatenate(blocks)


def _is_valid(region: Region, _: None) -> Bool[Array, ""]:
    return region.valid


def _contains(region: Region, _: None, point: PyTree[Array]) -> Bool[Array, ""]:
    nearest = trees.flatten(region.input(region.locate(point)))
    point, x = trees.flatten(point), trees.flatten(region.x)
    rounding = 4 * jnp.finfo(x.dtype).eps * norm(x)
    return norm(nearest - point) <= _TOLERANCE * norm(point - x) + rounding
