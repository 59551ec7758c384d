"""Attacked pairs for a training loop in another framework."""

import warnings
from collections.abc import Callable, Iterator

import jax
import numpy as np
import optax
from jaxtyping import PRNGKeyArray, PyTree

from ..constraints.protocol import AbstractConstraint
from ..core import trees
from ..core.arguments import check_count, check_type
from ..core.keys import as_key
from ..oracles.error_operator import ErrorOperator
from ..oracles.protocol import AbstractOracle
from .pool import Pool
from .sources import AbstractSource, Reuse
from .step import StepReport, Trainer, draw_pairs


def attacked_batches(
    model: Callable,
    oracle: AbstractOracle,
    xs: PyTree,
    constraint: AbstractConstraint,
    *,
    key: PRNGKeyArray,
    epochs: int = 1,
    batch_size: int = 16,
    source: AbstractSource | None = None,
) -> Iterator[tuple[PyTree[np.ndarray], PyTree[np.ndarray]]]:
    """Yields NumPy batches of attacked inputs and their oracle labels, for your own loop.

    Each batch is drawn when you ask for it, against the model as it is then. So it suits models
    that are updated in place: a `TorchModel`, or a Flax NNX module. Failed samples are left out.

    Args:
        model: Any callable on one sample.
        oracle: The solver.
        xs: Clean inputs, with the batch on the leading axis.
        constraint: How far inputs may move.
        key: For the order of the samples and for the source.
        epochs: Passes over `xs`. Ask for all of them in one call: the default source starts from
            the clean inputs, and builds its attack up from one epoch to the next.
        batch_size: The most pairs in each batch.
        source: As in [`train`][oracle_adv.train].
    """
    check_count("epochs", epochs)
    check_count("batch_size", batch_size)
    source = Reuse() if source is None else source
    check_type("source", source, AbstractSource, "Attacked()")
    key, pool = as_key(key), Pool(oracle, xs, constraint)
    ErrorOperator(model, oracle).prepare(pool.inputs)
    trainer, width = Trainer(_NO_OPTIMISER, oracle, constraint, source), min(batch_size, pool.size)
    if source.keeps_label:
        pool.label(pool.size)
    pool.start(trainer, replay=0)

    def batches() -> Iterator[tuple[PyTree, PyTree]]:
        warned = False
        for epoch in range(1, epochs + 1):
            epoch_key = jax.random.fold_in(key, epoch)
            order = pool.order(epoch_key)
            for rows in np.split(order, range(width, pool.size, width)):
                draw = draw_pairs(trainer, model, pool.batch(rows, width, epoch_key))  # pyright: ignore
                report = pool.record(rows, StepReport(np.zeros(width), draw.pair.status, draw))  # pyright: ignore
                assert report.draw is not None
                if (pair := report.draw.pair).ok.any():
                    yield trees.take((pair.model_inputs, pair.labels), pair.ok)
            failed = pool.state["status"] != 0
            if failed.all():
                raise RuntimeError(f"No pairs in epoch {epoch}: {pool.describe_failures(order)}")
            if failed.any() and not warned:
                warnings.warn(
                    f"Left out of epoch {epoch}: {pool.describe_failures(order)}", stacklevel=2
                )
                warned = True

    return batches()


_NO_OPTIMISER = optax.identity()
