"""The clean training inputs, and their pairs."""

import dataclasses
from typing import NamedTuple, Self

import jax
import numpy as np
from jaxtyping import Array, Float, PyTree

from ..checking.dataset import stored_pairs
from ..constraints.protocol import AbstractConstraint
from ..constraints.resolution import inputs_and_radii
from ..core import trees
from ..core.batches import as_batch, batch_size
from ..core.measures import floor_for
from ..core.norms import norm
from ..execution.devices import Devices
from ..oracles.labels import Labelled, label
from ..oracles.protocol import AbstractOracle

SURVEYED = 16  # Clean samples that are solved first, to scale the loss and to measure the attack.


class CleanPairs(NamedTuple):
    """The pairs of the first clean inputs, on the host, and the solver calls that they took."""

    pairs: Labelled
    num_solves: int


@dataclasses.dataclass(frozen=True)
class Samples:
    """The clean inputs of a run, on the host.

    Attributes:
        inputs: The inputs, with the samples on the leading axis.
        radii: How far each may move, or `None` for training on the clean inputs.
        size: The number of samples.
    """

    inputs: PyTree[np.ndarray]
    radii: Float[np.ndarray, " samples"] | None
    size: int

    @classmethod
    def checked(cls, xs: PyTree, constraint: AbstractConstraint | None) -> Self:
        """Converts a user's inputs, and checks them against the constraint."""
        if constraint is None:
            xs, radii = as_batch(xs, "xs"), None
        else:
            xs, radii = inputs_and_radii(constraint, xs)
        return cls(
            inputs=jax.tree.map(np.asarray, xs),
            radii=None if radii is None else np.asarray(radii),
            size=batch_size(xs, "xs"),
        )

    def label(
        self,
        oracle: AbstractOracle | None,
        count: int,
        *,
        outputs: PyTree = None,
        devices: Devices = None,
    ) -> CleanPairs:
        """Pairs the first `count` inputs with their stored outputs, or else with the oracle's."""
        if outputs is None:
            assert oracle is not None
            pairs = label(oracle, trees.take(self.inputs, slice(count)), devices=devices)
            num_solves = count
        else:
            pairs, num_solves = stored_pairs(oracle, self.inputs, outputs, count)
        return CleanPairs(jax.tree.map(np.array, pairs), num_solves)


def target_floor(clean: Labelled) -> float:
    """The floor of the relative error for these pairs' targets."""
    return floor_for(np.asarray(_norms(clean.labels))[clean.ok])


@jax.jit
def _norms(batch: PyTree[Array]) -> Float[Array, " batch"]:
    return jax.vmap(norm)(batch)
