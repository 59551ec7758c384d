"""What a `DataBall` learns from a batch of inputs."""

import hashlib
import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Bool, Float, PyTree, UInt8

from ..core import trees
from ..core.batches import batch_size
from ..core.errors import Argument, ArgumentError
from .two_valued import TwoValued, as_two_valued
from .variation import FEWEST_SAMPLES, entry_statistics, principal_axes


class Variation(NamedTuple):
    """How the continuous arrays vary: the fields of an `Ellipsoid`, and facts on each entry."""

    axes: Float[np.ndarray, "rank size"]
    lengths: Float[np.ndarray, " rank"]
    scale: Float[np.ndarray, " size"]
    reach: Float[np.ndarray, " size"]
    lower: Float[np.ndarray, " size"]
    upper: Float[np.ndarray, " size"]
    constant: Bool[np.ndarray, " size"]
    stepped: Bool[np.ndarray, " size"]  # It looks like a count or a category, and is left fixed.


class Learned(eqx.Module):
    """The ways in which a batch varies. Arrays are known by their place among a sample's leaves.

    Attributes:
        two_valued: The arrays that flip.
        continuous: All the other arrays.
        variation: How those vary, or `None` if they do not.
        digest: Identifies what `variation` came from. Checkpoints compare this, since the rounding
            and the signs of the axes differ between machines.
        num_samples: The size of the batch.
        structure: The pytree of a sample.
        shapes: The shapes of its arrays.
    """

    two_valued: dict[int, TwoValued]
    continuous: tuple[int, ...] = eqx.field(static=True)
    variation: Variation | None = eqx.field(metadata={"derived": True})
    digest: UInt8[np.ndarray, " 32"]
    num_samples: np.ndarray  # An array, so that another number needs no new compilation.
    structure: Any = eqx.field(static=True)
    shapes: tuple[tuple[int, ...], ...] = eqx.field(static=True)

    @property
    def like(self) -> PyTree[jax.ShapeDtypeStruct]:
        """The shapes of a sample."""
        return self.structure.unflatten(jax.ShapeDtypeStruct(shape, "f4") for shape in self.shapes)

    def check_fits(self, x: PyTree[Array]) -> None:
        """Raises unless x is shaped like the samples of the batch."""
        if trees.shapes(x) != trees.shapes(self.like):
            raise ValueError(
                f"The `DataBall` was learned from samples of shape {trees.shapes(self.like)}, so "
                f"it does not fit one of shape {trees.shapes(x)}."
            )


def learn(
    xs: PyTree[np.ndarray], *, free: PyTree[Bool[np.ndarray, "..."]], directions: int | None
) -> Learned:
    """Learns from the free entries of a checked batch, and keeps at most so many directions."""
    num_samples = batch_size(xs, "xs")
    if num_samples < FEWEST_SAMPLES:
        raise _cannot_learn(
            f"It takes at least {FEWEST_SAMPLES} inputs to learn which changes are plausible, but "
            f"there {'is' if num_samples == 1 else 'are'} only {num_samples}."
        )
    arrays, structure = jax.tree.flatten(xs)
    masks = jax.tree.leaves(free)
    two_valued = {
        index: levels
        for index, array in enumerate(arrays)
        if masks[index].any() and (levels := as_two_valued(array)) is not None
    }
    continuous = tuple(index for index in range(len(arrays)) if index not in two_valued)
    variation = None
    if continuous:
        variation = _variation(
            [arrays[index] for index in continuous],
            [masks[index] for index in continuous],
            directions,
        )
    if variation is None and not two_valued:
        raise _cannot_learn(
            f"In the entries that may change, the {num_samples} inputs differ by no more than "
            "rounding, or hold only a few whole numbers. So they show no plausible small change."
        )
    return Learned(
        two_valued=two_valued,
        continuous=continuous,
        variation=variation,
        digest=_digest(arrays, directions),
        num_samples=np.asarray(num_samples, np.int32),
        structure=structure,
        shapes=tuple(array.shape[1:] for array in arrays),
    )


def _digest(arrays: list[np.ndarray], directions: int | None) -> UInt8[np.ndarray, " 32"]:
    digest = hashlib.sha256(repr(directions).encode())
    for array in arrays:
        digest.update(np.ascontiguousarray(array).view(np.uint8).data)
    return np.frombuffer(digest.digest(), np.uint8)


def _cannot_learn(reason: str) -> ArgumentError:
    return ArgumentError(
        reason, " Give more inputs, or say what is allowed with ", Argument("constraint"), "."
    )


def _variation(
    arrays: list[np.ndarray], masks: list[np.ndarray], directions: int | None
) -> Variation | None:
    tables = [array.reshape(len(array), -1) for array in arrays]
    statistics = entry_statistics(tables)
    # In the units of z every array has a total variance of 1, so a field cannot hide a scalar.
    reach = np.concatenate([np.full(mask.size, 1 / math.sqrt(mask.size)) for mask in masks])
    free = np.concatenate([mask.ravel() for mask in masks])
    scale = np.where(free & ~statistics.stepped, statistics.deviation / reach, 0)
    axes, lengths = principal_axes(tables, statistics, scale, most=directions)
    if not len(lengths):
        return None
    return Variation(
        axes=axes,
        lengths=lengths,
        scale=scale,
        reach=reach,
        lower=statistics.lower,
        upper=statistics.upper,
        constant=statistics.deviation == 0,
        stepped=free & statistics.stepped,
    )
