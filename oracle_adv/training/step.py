"""The pure training step."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int, Key, PyTree

from .. import trees
from ..attacks.constraints import AbstractConstraint, Region, without_radius
from ..batching import batch_size, map_samples
from ..error import ErrorOperator
from ..labels import Labelled
from ..oracles.base import AbstractOracle
from .losses import RelativeLoss
from .sources import AbstractSource, Draw, Reuse


class TrainState(eqx.Module):
    """What changes during training.

    Attributes:
        model: The model.
        optimiser_state: Optax's state.
    """

    model: Any
    optimiser_state: optax.OptState


class Seeds(eqx.Module):
    """Clean inputs for one adversarial step, from which the source draws its pairs.

    Attributes:
        inputs: The clean inputs. A row of NaN is padding.
        radii: Each one's budget.
        memory: What the source returned for each last time, or `Trainer.init_memory`.
        keys: A fresh key for each.
    """

    inputs: PyTree[Array]
    radii: Float[Array, " batch"]
    memory: Any
    keys: Key[Array, " batch"]


class StepReport(eqx.Module):
    """The diagnostics of one step.

    Attributes:
        loss: Each pair's loss, before the update that used it. Zero for failed pairs.
        status: Each pair's status. Only those that are `OK` were trained on.
        draw: The pairs that the source drew, with its new memory. `None` for given pairs.
    """

    loss: Float[Array, " batch"]
    status: Int[Array, " batch"]
    draw: Draw | None


class Trainer(eqx.Module):
    """What stays fixed during training.

    Attributes:
        optimiser: Any Optax transformation.
        oracle: The solver, for adversarial steps.
        constraint: How far inputs may move, for adversarial steps.
        source: How adversarial steps draw their pairs.
        loss: `loss(prediction, target)` for one sample.
        batch_size: Pairs in each update.
        trainable: Which weights to train, as a filter for `equinox.partition`: a function of a
            leaf, or a prefix of the model's tree with booleans. `Adapted` transforms never train.
    """

    optimiser: optax.GradientTransformation = eqx.field(static=True)
    oracle: AbstractOracle | None = None
    constraint: AbstractConstraint | None = None
    source: AbstractSource = Reuse()
    loss: Callable = RelativeLoss()
    batch_size: int = eqx.field(default=16, static=True)
    trainable: Any = True

    def init(self, model: Any) -> TrainState:
        """The state before the first step."""
        weights, _ = self.partition(model)
        if not jax.tree.leaves(weights):
            raise ValueError(
                "`model` has no weights to train. They must be floating-point arrays in a pytree, "
                "such as an `equinox.Module`, and `trainable` must select some."
            )
        return TrainState(model, self.optimiser.init(weights))

    def init_memory(self, xs: PyTree[Array], radii: Float[Array, " batch"]) -> Any:
        """The source's memory for each sample before its first draw."""
        return jax.vmap(lambda x, radius: self.source.init(self.region(x, radius)))(xs, radii)

    def region(self, x: PyTree[Array], radius: Float[Array, ""]) -> Region:
        """The constraint around one clean input."""
        if self.oracle is None or self.constraint is None:
            raise ValueError("An adversarial step needs the Trainer's `oracle` and `constraint`.")
        return Region(without_radius(self.constraint), x, radius)

    def partition(self, model: Any) -> tuple[Any, Any]:
        """Splits a model into the weights to train and the rest."""
        chosen = eqx.filter(model, self.trainable)
        mask = jax.tree.map(
            lambda _, leaf: eqx.is_inexact_array(leaf),
            model,
            chosen,
            is_leaf=lambda node: isinstance(node, trees.Frozen),
        )
        return eqx.partition(model, mask)


@eqx.filter_jit
def train_step(
    trainer: Trainer, state: TrainState, batch: Labelled | Seeds
) -> tuple[TrainState, StepReport]:
    """Trains on one batch, in updates of `trainer.batch_size` pairs. Pure and jitted.

    Given `Seeds`, it first draws a pair for each against the current model. Failed pairs never
    reach the loss, and an update with no valid pair is skipped.

    Args:
        trainer: The settings.
        state: The model and the optimiser's state.
        batch: Pairs for a supervised step, or seeds for an adversarial one.
    """
    draw = None
    if isinstance(batch, Seeds):
        rest = (batch.radii, batch.memory, batch.keys)
        draw = map_samples(_draw, (trainer, state.model), batch.inputs, *rest, chunk_size=None)
        batch = draw.pair
    state, loss = _fit(trainer, state, batch)
    return state, StepReport(loss, batch.status, draw)


def _draw(shared: tuple[Trainer, Any], x: PyTree, radius: Array, memory: Any, key: Array) -> Draw:
    trainer, model = shared
    region = trainer.region(x, radius)
    return trainer.source.draw(ErrorOperator(model, trainer.oracle), region, memory, key)  # pyright: ignore


def _fit(trainer: Trainer, state: TrainState, pairs: Labelled) -> tuple[TrainState, Array]:
    weights, rest = trainer.partition(state.model)
    size = batch_size(pairs, "batch")
    width = min(trainer.batch_size, size)
    index = jnp.arange(-(-size // width) * width).reshape(-1, width)

    def mean_loss(weights: Any, rows: Array, valid: Array) -> tuple[Array, Array]:
        model = eqx.nn.inference_mode(eqx.combine(weights, rest))
        one = lambda pair: trainer.loss(model(pair.model_inputs), pair.labels)
        losses = jnp.where(valid, jax.vmap(one)(trees.take(pairs, rows)), 0)
        return losses.sum() / jnp.maximum(valid.sum(dtype=losses.dtype), 1), losses

    def update(carry: tuple[Any, Any], rows: Array) -> tuple[tuple[Any, Any], Array]:
        weights, optimiser_state = carry
        valid = (rows < size) & pairs.ok[rows]
        # A valid pair stands in for each failed one: masking alone would leave NaN gradients.
        rows = jnp.where(valid, rows, rows[jnp.argmax(valid)])
        gradient, losses = jax.grad(mean_loss, has_aux=True)(weights, rows, valid)
        # For a complex weight JAX gives the conjugate of the direction that Optax expects.
        gradient = jax.tree.map(jnp.conj, gradient)
        with jax.numpy_dtype_promotion("standard"):
            updates, optimiser_state = trainer.optimiser.update(gradient, optimiser_state, weights)
            new = (optax.apply_updates(weights, updates), optimiser_state)
        return trees.where(valid.any(), new, carry), losses

    (weights, optimiser_state), losses = jax.lax.scan(
        update, (weights, state.optimiser_state), index
    )
    return TrainState(eqx.combine(weights, rest), optimiser_state), losses.ravel()[:size]
