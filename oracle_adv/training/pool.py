"""The training samples, kept on the host, and what became of each in the last epoch."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PRNGKeyArray, PyTree

from .. import trees
from ..attacks.constraints import AbstractConstraint, sample_radii
from ..batching import as_batch, batch_size
from ..error import residual
from ..labels import Labelled, describe_failures, label
from ..norms import norm, relative
from ..oracles.base import AbstractOracle
from ..status import Status
from .step import Seeds, StepReport, Trainer

_SURVEYED = 16  # Clean samples that are solved first, to size the loss and check stored outputs.
_MISMATCH = 0.01  # Stored outputs further than this from the oracle's solve another problem.

Rows = Int[np.ndarray, " rows"]


class Pool:
    """Deals out batches of one size, and collects the reports on them."""

    def __init__(
        self,
        oracle: AbstractOracle | None,
        xs: PyTree,
        constraint: AbstractConstraint | None,
        outputs: PyTree,
    ):
        xs = as_batch(xs, "xs")
        self.oracle, self.size = oracle, batch_size(xs, "xs")
        self.radii = None if constraint is None else np.asarray(sample_radii(constraint, xs))
        self.inputs = jax.tree.map(np.asarray, xs)
        self.solved_inputs = jax.tree.map(np.array, xs)
        self.memory: Any = None
        self.loss, self.status = np.zeros(self.size), np.zeros(self.size, np.int32)
        self.num_solves = 0

        if outputs is not None:
            pairs = self._stored_pairs(xs, as_batch(outputs, "outputs"))
        else:
            pairs = self._solve(self.size if constraint is None else _SURVEYED)
        self.pairs: Labelled = jax.tree.map(np.asarray, pairs)
        sizes = np.asarray(jax.vmap(norm)(pairs.labels))[self.pairs.ok]
        self.typical_target = float(np.median(sizes)) if sizes.size else 0.0

    def _solve(self, count: int) -> Labelled:
        assert self.oracle is not None
        self.num_solves += min(count, self.size)
        return label(self.oracle, trees.take(self.inputs, slice(count)))

    def _stored_pairs(self, xs: PyTree[Array], outputs: PyTree[Array]) -> Labelled:
        if (count := batch_size(outputs, "outputs")) != self.size:
            raise ValueError(f"`outputs` has {count} samples, but `xs` has {self.size}.")
        outputs = trees.cast(outputs, trees.dtype_of(xs))
        if self.oracle is None:
            return Labelled(xs, outputs, jnp.zeros(self.size, jnp.int32))
        solved, stored = self._solve(_SURVEYED), trees.take(outputs, slice(_SURVEYED))
        if trees.shapes(stored) != trees.shapes(solved.labels):
            raise ValueError(
                f"A sample of `outputs` has shape {trees.shapes(trees.take(stored, 0))}, but the "
                f"oracle's has {trees.shapes(trees.take(solved.labels, 0))}."
            )
        stored, fresh = trees.take((stored, solved.labels), np.asarray(solved.ok))
        if solved.ok.any():
            gap = float(relative(norm(residual(stored, fresh)), norm(fresh)))
            if gap > _MISMATCH:
                raise ValueError(
                    f"`outputs` differ from the oracle's by {gap:.1%} on the first samples, so "
                    "they solve another problem. Check the oracle's parameters, grid and units, "
                    "or pass `oracle=None` to train on them as they are."
                )
        fed = label(self.oracle.inputs_only(), xs)
        return Labelled(fed.model_inputs, outputs, fed.status)

    def batches(
        self, trainer: Trainer, width: int, key: PRNGKeyArray
    ) -> Iterator[tuple[Rows, Labelled | Seeds]]:
        """One epoch in random order. The last batch is padded with rows that count as failed."""
        if self.radii is not None and self.memory is None:
            self.memory = jax.tree.map(np.array, trainer.init_memory(self.inputs, self.radii))  # pyright: ignore
        order_key, draw_key = jax.random.split(key)
        order = np.asarray(jax.random.permutation(order_key, self.size))
        for start in range(0, self.size, width):
            rows = order[start : start + width]
            padded, real = np.resize(rows, width), np.arange(width) < len(rows)
            if self.radii is None:
                pairs = trees.take(self.pairs, padded)
                status = np.where(real, pairs.status, np.int32(Status.INVALID_INPUT))
                yield rows, Labelled(pairs.model_inputs, pairs.labels, status)  # pyright: ignore
            else:
                inputs, radii, memory = trees.take((self.inputs, self.radii, self.memory), padded)
                for leaf in jax.tree.leaves(inputs):
                    leaf[~real] = np.nan
                yield rows, Seeds(inputs, radii, memory, _fold_in(draw_key, padded))  # pyright: ignore

    def record(self, rows: Rows, report: StepReport) -> None:
        """Takes in the report on one batch."""

        def store(kept: np.ndarray, new: Array) -> None:
            kept[rows] = np.asarray(new)[: len(rows)]

        jax.tree.map(store, (self.loss, self.status), (report.loss, report.status))
        if (draw := report.draw) is not None:
            jax.tree.map(store, (self.memory, self.solved_inputs), (draw.memory, draw.input))
            self.num_solves += int(np.asarray(draw.num_solves)[: len(rows)].sum())

    def describe_failures(self) -> str:
        """Why samples were left out of the last epoch."""
        assert self.oracle is not None
        return describe_failures(self.oracle, self.solved_inputs, self.status)  # pyright: ignore


_fold_in = jax.jit(jax.vmap(jax.random.fold_in, (None, 0)))
