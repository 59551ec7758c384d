"""Deals out the batches of each epoch, and keeps what became of each sample."""

import warnings
from typing import Any, NamedTuple, TypedDict

import jax
import numpy as np
from jaxtyping import Array, Float, Int, Key, PRNGKeyArray, UInt32

from ..core import trees
from ..core.status import Status
from ..oracles.labels import Labelled, describe_failures
from ..oracles.protocol import prepare
from .replay import Replay
from .samples import Samples
from .sources import Draw
from .step import Seeds, StepReport, Trainer

Rows = Int[np.ndarray, " rows"]


class Shuffle(NamedTuple):
    """The order of the samples in one epoch, with that epoch's number from 1 and its key."""

    epoch: int
    order: Rows
    key: PRNGKeyArray


class PoolState(TypedDict):
    """Each sample's latest loss and status, and the source's memory. Checkpoints hold these."""

    loss: Float[np.ndarray, " samples"]
    status: Int[np.ndarray, " samples"]
    memory: Any


class Pool:
    """The samples of a run, on the host, with all that is remembered about each.

    Args:
        trainer: The run's settings.
        samples: The clean inputs.
        clean: The pairs of the first clean inputs. Clean training and a source that `keeps_label`
            need those of all, and replay needs at least one.
        rows_per_step: The size of every batch. Fewer rows are padded, to share one compilation.
        replay: How many earlier pairs go with each new one.
    """

    def __init__(
        self,
        trainer: Trainer,
        samples: Samples,
        clean: Labelled | None,
        *,
        rows_per_step: int,
        replay: int = 0,
    ):
        self.oracle = trainer.oracle
        self.constraint = trainer.constraint
        self.keeps_label = trainer.source.keeps_label
        self.samples = samples
        self.clean = clean
        self.rows_per_step = rows_per_step
        # What the oracle last solved for each sample, so that it can explain a failure.
        self.solved_inputs = jax.tree.map(np.array, samples.inputs)

        self.replay = None
        if replay:
            assert clean is not None
            self.replay = Replay(clean, num_samples=samples.size, repeats=replay)

        memory = None
        if samples.radii is not None and self.oracle is not None:
            prepare(self.oracle, samples.inputs)  # So that failures name rows of the whole set.
            memory = jax.tree.map(np.array, trainer.init_memory(samples.inputs, samples.radii))
        self.state = PoolState(
            loss=np.zeros(samples.size), status=np.zeros(samples.size, np.int32), memory=memory
        )

    def shuffle(self, key: PRNGKeyArray, epoch: int) -> Shuffle:
        """The order of an epoch, which depends only on the run's key and the epoch's number."""
        order, epoch_key = _shuffle(key, np.uint32(epoch), self.samples.size)
        return Shuffle(epoch=epoch, order=np.asarray(order), key=epoch_key)

    def batch(self, rows: Rows, shuffle: Shuffle) -> Labelled | Seeds:
        """What `train_step` needs for these samples: seeds, or in clean training their pairs."""
        if self.samples.radii is not None:
            return self.seeds(rows, shuffle)
        assert self.clean is not None
        padded, real = self._pad(rows)
        pairs = trees.take(self.clean, padded)
        status = np.where(real, pairs.status, np.int32(Status.INVALID_INPUT))
        return trees.replace(pairs, status=status)

    def seeds(self, rows: Rows, shuffle: Shuffle) -> Seeds:
        """What the source needs to draw pairs for these samples."""
        assert self.samples.radii is not None and self.constraint is not None
        padded, real = self._pad(rows)
        keys, replay_seed = _keys(shuffle.key, padded)
        return Seeds(
            inputs=trees.take(self.samples.inputs, padded),
            radii=self.samples.radii[padded],
            memory=trees.take(self.state["memory"], padded),
            keys=keys,
            clean=trees.take(self.clean, padded) if self.keeps_label else None,
            replay=None if self.replay is None else self.replay.sample(real, replay_seed),
            real=real,
            constraint=self.constraint.for_samples(self.samples.inputs, padded),
        )

    def _pad(self, rows: Rows) -> tuple[Rows, np.ndarray]:
        """Repeats the rows until they fill a batch, and tells which are not such copies."""
        return np.resize(rows, self.rows_per_step), np.arange(self.rows_per_step) < len(rows)

    def record_step(self, rows: Rows, report: StepReport) -> StepReport:
        """Notes the report on a batch, and returns it on the host without its padding."""
        report = _without_padding(report, rows)
        self.state["loss"][rows] = report.loss
        self.state["status"][rows] = report.status
        if report.draw is not None:
            self.record_draw(rows, report.draw)
        return report

    def record_draw(self, rows: Rows, draw: Draw) -> Draw:
        """Notes the pairs drawn for a batch, and returns them on the host without their padding."""
        draw = _without_padding(draw, rows)
        self.state["status"][rows] = draw.pair.status
        trees.put(self.state["memory"], rows, draw.memory)
        trees.put(self.solved_inputs, rows, draw.input)
        if self.replay is not None:
            self.replay.add(draw.pair)
        return draw

    def report_failures(self, rows: Rows, *, epoch: int, warned: bool, stacklevel: int) -> int:
        """Counts the failed samples at the end of an epoch, and tells the user about them.

        It raises if no sample worked, and otherwise warns. A later epoch that a limit cut short
        may hold only a few samples, so it is no error if all of those fail.

        Args:
            rows: The samples that the epoch reached.
            epoch: Its number, from 1.
            warned: Whether an earlier epoch had failures. A run warns only once.
            stacklevel: As for `warnings.warn`, counted from the caller.
        """
        num_failed = int(np.count_nonzero(self.state["status"][rows]))
        if num_failed == len(rows) and (epoch == 1 or len(rows) == self.samples.size):
            raise RuntimeError(f"Nothing to train on in epoch {epoch}: {self._failures(rows)}")
        if num_failed and not warned:
            message = f"Left out of epoch {epoch}: {self._failures(rows)}"
            warnings.warn(message, stacklevel=stacklevel + 1)
        return num_failed

    def _failures(self, rows: Rows) -> str:
        assert self.oracle is not None
        # The other samples' statuses are those of the epoch before.
        status = np.zeros_like(self.state["status"])
        status[rows] = self.state["status"][rows]
        return describe_failures(self.oracle, self.solved_inputs, jax.device_put(status))


def _without_padding(batch: Any, rows: Rows) -> Any:
    return trees.take(jax.device_get(batch), slice(len(rows)))


@jax.jit(static_argnames="size")
def _shuffle(
    key: PRNGKeyArray, epoch: UInt32[Array, ""], size: int
) -> tuple[Int[Array, " size"], PRNGKeyArray]:
    epoch_key = jax.random.fold_in(key, epoch)
    order_key, _ = jax.random.split(epoch_key)
    return jax.random.permutation(order_key, size), epoch_key


@jax.jit
def _keys(epoch_key: PRNGKeyArray, rows: Rows) -> tuple[Key[Array, " rows"], UInt32[Array, " n"]]:
    """A key for each sample that does not depend on its batch, and a seed for the replay."""
    _, draw_key, replay_key = jax.random.split(epoch_key, 3)
    keys = jax.vmap(jax.random.fold_in, in_axes=(None, 0))(draw_key, rows)
    return keys, jax.random.key_data(jax.random.fold_in(replay_key, rows[0]))
