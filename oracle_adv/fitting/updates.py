"""Updates of a model's weights on given pairs."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int, PyTree

from ..core import batches, trees
from ..execution import devices
from ..oracles.error_operator import residual
from ..oracles.labels import Labelled
from .losses import Loss
from .optimiser import Schedule, compute_updates

Predict = Callable[[PyTree, PyTree[Array]], PyTree[Array]]


class FitState(NamedTuple):
    """What an update changes.

    Attributes:
        weights: The part of the model that is trained, from `equinox.partition`.
        optimiser_state: Optax's state for those weights.
    """

    weights: PyTree
    optimiser_state: optax.OptState


def fit(
    state: FitState,
    pairs: Labelled,
    *,
    predict: Predict,
    loss: Loss,
    optimiser: optax.GradientTransformation,
    batch_size: int,
    replay: Labelled | None = None,
    schedule: Schedule | None = None,
    span: Float[Array | np.ndarray, " 2"] | None = None,
    mesh: Mesh | None = None,
) -> tuple[FitState, Float[Array, " batch"]]:
    """Passes once over the pairs, in order, with one update for each `batch_size` of them.

    Failed pairs never reach the loss, and an update with no valid pair is skipped. This function
    is pure, and leaves it to the caller to compile it.

    Args:
        state: The weights and the optimiser's state to start from.
        pairs: What to train on.
        predict: `predict(weights, model_input)` gives the model's output for one sample.
        loss: `loss(prediction, target)` for one sample.
        optimiser: Any Optax transformation.
        batch_size: The pairs in each update, counting those of `replay`.
        replay: More pairs to mix in: a whole number of them for each of `pairs`.
        schedule: A factor on the updates, as a function of a run's progress from 0 to 1.
        span: The run's progress before and after this pass. A `schedule` needs it.
        mesh: The devices that share each update.

    Returns:
        The new state, and the loss of each of `pairs` just before the update that used it. That
        is zero for a failed pair.
    """
    num_new = batches.batch_size(pairs, "batch")
    if replay is not None:
        pairs = _interleave(pairs, replay)
    size = batches.batch_size(pairs, "batch")
    batch_size = min(batch_size, size)

    def update(state: FitState, rows: Int[Array, " rows"]) -> tuple[FitState, Array]:
        exists = rows < size
        valid = exists & pairs.ok[rows]
        # A valid pair stands in for each failed one: masking alone would leave NaN gradients.
        batch = trees.take(pairs, jnp.where(valid, rows, rows[jnp.argmax(valid)]))
        divisors = jnp.where(valid, valid.sum(), 0)
        problem = _Problem(weights=state.weights, predict=predict, loss=loss)
        gradient, losses = devices.sum_over_shards(_gradient, mesh, problem, batch, divisors)

        def mean_loss(weights: PyTree) -> Float[Array, ""]:
            return _mean_loss(problem._replace(weights=weights), batch, divisors)[0]

        # Optax and users' schedules rely on NumPy's rules for mixing dtypes.
        with jax.numpy_dtype_promotion("standard"):
            updates, optimiser_state = compute_updates(
                optimiser,
                gradient,
                state.optimiser_state,
                state.weights,
                value=losses.sum() / jnp.maximum(valid.sum(), 1),
                value_fn=mean_loss,
            )
            if schedule is not None and span is not None:
                middle = (jnp.mean(rows, where=exists, dtype=jnp.float32) + 0.5) / size
                progress = span[0] + (span[1] - span[0]) * middle
                factor = schedule(jnp.clip(progress, 0, 1).astype(jnp.float32))
                updates = jax.tree.map(lambda a: (factor * a).astype(a.dtype), updates)
            updated = FitState(optax.apply_updates(state.weights, updates), optimiser_state)
        return trees.where(valid.any(), updated, state), losses

    state, losses = jax.lax.scan(update, state, _rows_of_updates(size, batch_size, mesh))
    losses = losses[:, :batch_size].ravel()[:size]
    return state, losses[:: size // num_new]


def _interleave(pairs: Labelled, replay: Labelled) -> Labelled:
    """Follows each new pair with its share of the old, so that every update has some of both."""

    def mix(new: Array, old: Array) -> Array:
        sample = new.shape[1:]
        groups = jnp.concatenate([new[:, None], old.reshape(len(new), -1, *sample)], axis=1)
        return groups.reshape(-1, *sample)

    return jax.tree.map(mix, pairs, replay)


def _rows_of_updates(size: int, batch_size: int, mesh: Mesh | None) -> Int[Array, "updates rows"]:
    """The pairs that each update takes. Numbers from `size` upwards stand for no pair.

    Those fill up the last update, and widen every update until the devices get equal shares.
    """
    rows = jnp.arange(math.ceil(size / batch_size) * batch_size).reshape(-1, batch_size)
    return jnp.pad(rows, ((0, 0), (0, -batch_size % devices.count(mesh))), constant_values=size)


class _Problem(NamedTuple):
    """What every device needs for its share of a gradient."""

    weights: PyTree
    predict: Predict
    loss: Loss


def _gradient(
    problem: _Problem, pairs: Labelled, divisors: Int[Array, " rows"]
) -> tuple[PyTree, Float[Array, " rows"]]:
    """The gradient of `_mean_loss` with respect to the weights, and each pair's loss."""

    def mean_loss(weights: PyTree) -> tuple[Array, Array]:
        return _mean_loss(problem._replace(weights=weights), pairs, divisors)

    gradient, losses = jax.grad(mean_loss, has_aux=True)(problem.weights)
    # For a complex weight JAX gives the conjugate of the direction that Optax expects.
    return jax.tree.map(jnp.conj, gradient), losses


def _mean_loss(
    problem: _Problem, pairs: Labelled, divisors: Int[Array, " rows"]
) -> tuple[Float[Array, ""], Float[Array, " rows"]]:
    """These pairs' part of an update's mean loss, and each pair's loss.

    A device sees only some of an update's pairs, so each pair comes with its divisor: the number
    of valid pairs in the whole update, or zero if it is to be left out.
    """

    def loss_of(pair: Labelled) -> Float[Array, ""]:
        prediction = problem.predict(problem.weights, pair.model_inputs)
        residual(prediction, pair.labels)  # It refuses shapes that a user's loss would broadcast.
        value = problem.loss(prediction, pair.labels)
        if jnp.shape(value) != ():
            raise ValueError(
                f"`loss` must give one number a sample, but gives shape {jnp.shape(value)}."
            )
        return value

    losses = jnp.where(divisors > 0, jax.vmap(loss_of)(pairs), 0)
    return jnp.sum(losses / jnp.maximum(divisors, 1).astype(losses.dtype)), losses
