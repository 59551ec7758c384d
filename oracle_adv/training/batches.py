"""Attacked pairs for a training loop in another framework."""

from collections.abc import Callable, Iterator

import numpy as np
import optax
from jaxtyping import PRNGKeyArray, PyTree

from ..constraints.product import Constraints, as_constraint
from ..core import trees
from ..core.arguments import check_count
from ..oracles.error_operator import ErrorOperator, prepare_operator
from ..oracles.protocol import AbstractOracle
from .arguments import as_single_key, choose_source
from .pool import Pool, Rows
from .samples import Samples
from .sources import AbstractSource, Reuse
from .step import Trainer, draw_pairs

Batch = tuple[PyTree[np.ndarray], PyTree[np.ndarray]]

_NO_OPTIMISER = optax.identity()  # One object for all calls, so that they share compiled code.


def attacked_batches(
    model: Callable,
    oracle: AbstractOracle,
    xs: PyTree,
    constraint: Constraints,
    *,
    key: PRNGKeyArray,
    epochs: int = 1,
    batch_size: int = 16,
    source: AbstractSource | None = None,
) -> Iterator[Batch]:
    """Yields `(inputs, labels)` for your own loop: NumPy batches of attacked, labelled inputs.

    ```python
    oracle, xs, key = oa.FunctionOracle(jnp.sin), np.ones((4, 3), "float32"), jax.random.key(0)
    for inputs, labels in oa.attacked_batches(jnp.tanh, oracle, xs, oa.LpBall(0.5), key=key):
        print(inputs.shape, labels.shape)  # -> (4, 3) (4, 3)
    ```

    Each batch is drawn when you ask for it, against the model as it is then. So it suits models
    that are updated in place: a `TorchModel`, or a Flax NNX module. Failed samples are left out
    with a warning, and it is an error if a whole epoch fails. If solves are costly or the oracle
    has no VJP, [`propose`][oracle_adv.propose] spends them better.

    Args:
        model: Any callable on one sample.
        oracle: The solver.
        xs: Clean inputs, with the batch on the leading axis.
        constraint: How far inputs may move.
        key: One random key, for the order of the samples and for the source.
        epochs: The passes over `xs`; by default 1. Ask for all of them in one call: the default
            source builds its attack up from epoch to epoch, and its first costs two solves a pair.
        batch_size: The most pairs in each batch. The default is 16.
        source: How attacked pairs are made. The default is `Reuse()`; `Attacked()` is the paper's.

    Returns:
        An iterator over the batches of all epochs.
    """
    check_count("epochs", epochs)
    check_count("batch_size", batch_size)
    constraint = as_constraint(constraint)
    source = choose_source(source)
    key = as_single_key(key)
    samples = Samples.checked(xs, constraint)
    prepare_operator(ErrorOperator(model, oracle), samples.inputs)
    trainer = Trainer(_NO_OPTIMISER, oracle=oracle, constraint=constraint, source=source)
    clean = samples.label(oracle, samples.size).pairs if source.keeps_label else None
    pool = Pool(trainer, samples, clean, rows_per_step=min(batch_size, samples.size))
    # The generator is a function of its own, so that bad arguments raise at this call.
    return _batches(trainer, model, pool, key=key, epochs=epochs)


def _batches(
    trainer: Trainer, model: Callable, pool: Pool, *, key: PRNGKeyArray, epochs: int
) -> Iterator[Batch]:
    num_failed = 0
    for epoch in range(1, epochs + 1):
        shuffle = pool.shuffle(key, epoch)
        for start in range(0, pool.samples.size, pool.rows_per_step):
            rows = shuffle.order[start : start + pool.rows_per_step]
            if epoch == 1 and isinstance(trainer.source, Reuse):
                _take_first_step(trainer, model, pool, rows, key=key)
            draw = draw_pairs(trainer, model, pool.seeds(rows, shuffle))
            pairs = pool.record_draw(rows, draw).pair
            if pairs.ok.any():
                yield trees.take((pairs.model_inputs, pairs.labels), pairs.ok)
        num_failed += pool.report_failures(
            shuffle.order, epoch=epoch, warned=num_failed > 0, stacklevel=2
        )


def _take_first_step(
    trainer: Trainer, model: Callable, pool: Pool, rows: Rows, *, key: PRNGKeyArray
) -> None:
    """Moves these samples off their clean inputs, which is all that `Reuse` first draws."""
    always_moving = trees.replace(trainer, source=Reuse(reset=0.0))
    seeds = pool.seeds(rows, pool.shuffle(key, epoch=0))
    pool.record_draw(rows, draw_pairs(always_moving, model, seeds))
