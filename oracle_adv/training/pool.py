"""The training samples, kept on the host, and what became of each in this epoch."""

from typing import Any

import jax
import numpy as np
from jaxtyping import Int, PRNGKeyArray, PyTree

from ..checking.dataset import stored_pairs
from ..constraints.protocol import AbstractConstraint, sample_radii
from ..core import trees
from ..core.batches import as_batch, batch_size
from ..core.norms import norm
from ..core.status import Status
from ..execution.devices import Devices
from ..oracles.labels import Labelled, describe_failures, label
from ..oracles.protocol import AbstractOracle
from .replay import Replay
from .step import Seeds, StepReport, Trainer

SURVEYED = 16  # Clean samples that are solved first, to size the loss and to measure the attack.

Rows = Int[np.ndarray, " rows"]


class Pool:
    """Deals out batches of one size, and collects the reports on them.

    Attributes:
        clean: The pairs of the first clean inputs, or of all where training needs them.
        state: What changes from step to step.
    """

    def __init__(
        self, oracle: AbstractOracle | None, xs: PyTree, constraint: AbstractConstraint | None
    ):
        xs = as_batch(xs, "xs")
        self.oracle, self.size = oracle, batch_size(xs, "xs")
        self.radii = None if constraint is None else np.asarray(sample_radii(constraint, xs))
        self.inputs = jax.tree.map(np.asarray, xs)
        self.solved_inputs = jax.tree.map(np.array, xs)
        self.replay: Replay | None = None
        self.state: dict[str, Any] = {
            "loss": np.zeros(self.size),
            "status": np.zeros(self.size, np.int32),
            "memory": None,
        }

    def label(self, count: int, outputs: PyTree = None, devices: Devices = None) -> int:
        """Makes `clean` from the first inputs, and gives the solves that it took."""
        xs = trees.take(self.inputs, slice(count))
        if outputs is None:
            assert self.oracle is not None
            pairs, solves = label(self.oracle, xs, devices=devices), min(count, self.size)
        else:
            pairs, solves = stored_pairs(self.oracle, self.inputs, outputs, count)
        self.clean: Labelled = jax.tree.map(np.array, pairs)
        return solves

    @property
    def typical_target(self) -> float:
        """The median norm of the clean targets."""
        sizes = np.asarray(jax.vmap(norm)(self.clean.labels))[self.clean.ok]
        return float(np.median(sizes)) if sizes.size else 0.0

    def start(self, trainer: Trainer, replay: int) -> None:
        """Makes room for what the source and the replay keep."""
        if self.radii is not None and self.oracle is not None:
            self.oracle.prepare(self.inputs)
            memory = trainer.init_memory(self.inputs, self.radii)  # pyright: ignore
            self.state["memory"] = jax.tree.map(np.array, memory)
        self.replay = Replay(self.clean, self.size) if replay else None
        self.repeats, self.keeps_label = replay, trainer.source.keeps_label

    def order(self, key: PRNGKeyArray) -> Rows:
        """The rows of the epoch with this key."""
        return np.asarray(_order(key, self.size))

    def batch(self, rows: Rows, width: int, key: PRNGKeyArray) -> Labelled | Seeds:
        """Some rows of the epoch with this key, padded with rows that count as failed."""
        padded, real = np.resize(rows, width), np.arange(width) < len(rows)
        if self.radii is None:
            pairs = trees.take(self.clean, padded)
            status = np.where(real, pairs.status, np.int32(Status.INVALID_INPUT))
            return Labelled(pairs.model_inputs, pairs.labels, status)  # pyright: ignore
        inputs, radii, memory = trees.take((self.inputs, self.radii, self.state["memory"]), padded)
        for leaf in jax.tree.leaves(inputs):
            leaf[~real] = np.nan
        keys, replay_key = _keys(key, padded)
        clean = trees.take(self.clean, padded) if self.keeps_label else None
        replay = self.replay and self.replay.sample(np.repeat(real, self.repeats), replay_key)
        return Seeds(inputs, radii, memory, keys, clean, replay)  # pyright: ignore

    def record(self, rows: Rows, report: StepReport) -> StepReport:
        """Takes in the report on one batch, and gives it back on the host, without its padding."""
        report = trees.take(jax.device_get(report), slice(len(rows)))
        self.state["loss"][rows], self.state["status"][rows] = report.loss, report.status
        if (draw := report.draw) is not None:
            trees.put((self.state["memory"], self.solved_inputs), rows, (draw.memory, draw.input))
            if self.replay:
                self.replay.add(draw.pair)
        return report

    def describe_failures(self, rows: Rows) -> str:
        """Why some of these rows were left out."""
        assert self.oracle is not None
        status = np.zeros_like(self.state["status"])
        status[rows] = self.state["status"][rows]
        return describe_failures(self.oracle, self.solved_inputs, status)  # pyright: ignore


@jax.jit(static_argnums=1)
def _order(key: PRNGKeyArray, size: int) -> jax.Array:
    return jax.random.permutation(jax.random.split(key)[0], size)


@jax.jit
def _keys(key: PRNGKeyArray, rows: Rows) -> tuple[PRNGKeyArray, PRNGKeyArray]:
    _, draw_key, replay_key = jax.random.split(key, 3)
    keys = jax.vmap(jax.random.fold_in, (None, 0))(draw_key, rows)
    return keys, jax.random.fold_in(replay_key, rows[0])
