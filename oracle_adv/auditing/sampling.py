"""Trying random allowed changes of each input, which needs no gradient.

This finds what a gradient cannot: steps and plateaus, as in a tree model, and faults that begin at
some distance from the clean input. It also shows how much the attack adds to mere chance.
"""

import dataclasses
import enum
import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Key, PRNGKeyArray, PyTree

from ..constraints.protocol import AbstractConstraint, Region, Scalar, Vector, split_rows, with_row
from ..core import trees
from ..core.batches import sample_size
from ..execution.chunks import map_samples
from ..learning.regions import Regions
from ..metrics.scores import Cases, Judge, worst_of_each
from .clean import solve
from .limits import Limits
from .setup import Indices, Setup

_FEW_ENTRIES = 64  # With no more free entries than this, each is moved both ways at every input.
_ENTRIES_IN_ALL = 1024  # Otherwise the inputs share out about this many moves of single entries.
_BLOCK_ENTRIES = 2**22  # The entries of the changed inputs that are held at one time.


class Change(enum.IntEnum):
    """The kinds of random change. All but the last go as far as the constraint allows."""

    ENTRY = enum.auto()  # One entry, up or down.
    CORNER = enum.auto()  # Every entry by the same amount, up or down.
    NOISE = enum.auto()  # A direction drawn uniformly.
    SMOOTH = enum.auto()  # The constraint's own random direction.
    INSIDE = enum.auto()  # Part of the way to a corner.


@dataclasses.dataclass(frozen=True)
class Design:
    """The changes to try at each input.

    Attributes:
        kinds: The `Change` of each.
        moves: All moves of a single entry, shuffled. Move `2 * i` raises the i-th free entry, and
            `2 * i + 1` lowers it. Each input takes the next few, so together they try them all.
    """

    kinds: Int[np.ndarray, " changes"]
    moves: Int[np.ndarray, " moves"]

    def moves_at(self, samples: Indices) -> Int[np.ndarray, "samples changes"]:
        """The move of each change at these inputs. Only a change of one entry reads it."""
        per_input = np.count_nonzero(self.kinds == Change.ENTRY)
        positions = per_input * samples[:, None] + np.arange(len(self.kinds))
        return self.moves[positions % len(self.moves)]


def design_changes(*, free_entries: int, num_inputs: int, discrete: bool) -> Design:
    """Chooses the changes. A few parameters are sampled densely, and a field by smooth changes."""
    moves = np.arange(0, 2 * free_entries, 2 if discrete else 1, dtype=np.int32)
    if free_entries <= _FEW_ENTRIES:
        counts = {
            Change.ENTRY: len(moves),
            Change.CORNER: min(2 ** (free_entries + 1), 16) if free_entries > 1 else 0,
            Change.NOISE: 8 if free_entries > 1 else 0,
            Change.SMOOTH: 4 if free_entries > 1 else 0,
            Change.INSIDE: 0 if discrete else 32 if free_entries <= 4 else 12,
        }
    else:
        share = math.ceil(min(len(moves), _ENTRIES_IN_ALL) / num_inputs)
        counts = {
            Change.ENTRY: int(np.clip(share, 4, 2 * _FEW_ENTRIES)),
            Change.CORNER: 2,
            Change.NOISE: 2,
            Change.SMOOTH: 8,
        }
    kinds = np.repeat(list(counts), list(counts.values())).astype(np.int32)
    return Design(kinds=kinds, moves=np.random.default_rng(0).permutation(moves))


def sample_changes(
    setup: Setup, limits: Limits, judge: Judge, design: Design, samples: Indices
) -> dict[str, Cases]:
    """Each model's worst random change of these inputs. The models share the solves."""
    count = len(design.kinds)
    rows = (
        np.repeat(samples, count),
        np.tile(np.arange(count, dtype=np.int32), len(samples)),
        np.tile(design.kinds, len(samples)),
        design.moves_at(samples).ravel(),
    )
    block = max(_BLOCK_ENTRIES // sample_size(setup.xs), setup.samples_at_once(timed=False))
    found: dict[str, list[Cases]] = {name: [] for name in setup.models}
    for start in range(0, count * len(samples), block):
        sample, number, kind, move = trees.take(rows, slice(start, start + block))
        xs = setup.inputs_at(sample)
        constraint, settings = split_rows(setup.constraint_at(sample), xs)
        inputs = map_samples(
            _changed_input,
            constraint,
            xs,
            setup.radii[sample],
            settings,
            setup.keys_at(sample),
            number,
            kind,
            move,
            chunk_size=setup.chunk_size,
            devices=setup.devices,
            on_host=True,
        )
        pairs = solve(setup, limits, inputs, "random changes")
        for name, model in setup.models.items():
            found[name] = [
                worst_of_each(*found[name], judge.evaluate(model, sample, inputs, pairs))
            ]
    return {name: cases for name, (cases,) in found.items()}


def designed_points(
    regions: Regions,
    design: Design,
    samples: Indices,
    numbers: Int[np.ndarray, " samples"],
    keys: Key[Array, " samples"],
) -> Float[np.ndarray, "samples size"]:
    """One change of each of these inputs, by its number in a shuffled order of the design.

    Each input starts at its own place in that order, so that a round has changes of every kind.
    """
    order = np.random.default_rng(0).permutation(len(design.kinds))
    columns = order[(samples + numbers) % len(order)]
    moves = design.moves_at(samples)[np.arange(len(samples)), columns]
    return regions.map(_changed_point, None, keys, design.kinds[columns], moves)


def _changed_input(
    constraint: AbstractConstraint,
    x: PyTree[Array],
    radius: Scalar,
    settings: PyTree,
    key: PRNGKeyArray,
    number: Int[Array, ""],
    kind: Int[Array, ""],
    move: Int[Array, ""],
) -> PyTree[Array]:
    region = Region(with_row(constraint, settings), x, radius)
    return region.input(_changed_point(region, None, jax.random.fold_in(key, number), kind, move))


def _changed_point(
    region: Region, _: None, key: PRNGKeyArray, kind: Int[Array, ""], move: Int[Array, ""]
) -> Vector:
    origin, is_free = region.origin, region.unit != 0
    smooth_key, uniform_key = jax.random.split(key)
    uniform = jax.random.uniform(uniform_key, origin.shape, origin.dtype, minval=-1, maxval=1)

    free_so_far = jnp.cumsum(is_free, dtype=move.dtype)
    is_moved = is_free & (free_so_far - 1 == move // 2 % jnp.maximum(free_so_far[-1], 1))
    directions = {
        Change.ENTRY: is_moved.astype(origin.dtype) * (1 - 2 * (move % 2)).astype(origin.dtype),
        Change.NOISE: jax.lax.erf_inv(0.999 * uniform),  # This is normally distributed.
        Change.SMOOTH: region.random_direction(smooth_key),
    }
    direction = jnp.select(
        [kind == int(change) for change in directions],
        list(directions.values()),
        default=jnp.sign(uniform),
    )
    z = region.boundary(jnp.where(is_free, direction, 0))
    if not region.constraint.discrete:
        z = jnp.where(kind == int(Change.INSIDE), region.project(jnp.abs(uniform) * z), z)
    if region.ranged is not None:  # A design space is sampled all over, wherever x lies in it.
        anywhere = (kind != int(Change.ENTRY)) & (kind != int(Change.CORNER))
        z = jnp.where(anywhere & region.ranged, region.spread((uniform + 1) / 2), z)
    return z
