"""The pure training step."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int, Key, PyTree

from ..constraints.protocol import AbstractConstraint, Region, without_radius
from ..core import trees
from ..core.batches import batch_size
from ..core.frameworks import check_model, inference, is_frozen
from ..core.status import first_failure
from ..execution.chunks import map_samples
from ..execution.devices import as_mesh, count, sum_over_shards
from ..fitting.losses import RelativeLoss
from ..fitting.optimiser import apply
from ..oracles.error_operator import ErrorOperator, residual
from ..oracles.labels import Labelled
from ..oracles.protocol import AbstractOracle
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
        clean: Their clean pairs, for a source that `keeps_label`.
        replay: Earlier pairs to train on as well: a whole number of them for each input.
    """

    inputs: PyTree[Array]
    radii: Float[Array, " batch"]
    memory: Any
    keys: Key[Array, " batch"]
    clean: Labelled | None = None
    replay: Labelled | None = None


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
        schedule: A factor on the updates, as a function of the run's progress from 0 to 1.
        devices: To share the draws and each update between, such as `jax.devices()`.
    """

    optimiser: optax.GradientTransformation = eqx.field(static=True)
    oracle: AbstractOracle | None = None
    constraint: AbstractConstraint | None = None
    source: AbstractSource = Reuse()
    loss: Callable = RelativeLoss()
    batch_size: int = eqx.field(default=16, static=True)
    trainable: Any = True
    schedule: Callable | None = None
    devices: Mesh | None = eqx.field(default=None, static=True, converter=as_mesh)

    def init(self, model: Any) -> TrainState:
        """The state before the first step."""
        check_model(model)
        weights, _ = self.partition(model)
        if not jax.tree.leaves(weights):
            raise ValueError(
                "`model` has no weights to train. They must be floating-point arrays in a pytree, "
                "such as an `equinox.Module`, and `trainable` must select some. For a `TorchModel` "
                "use `attacked_batches`."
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
            is_leaf=is_frozen,
        )
        return eqx.partition(model, mask)

    def combine(self, weights: Any, model: Any) -> Any:
        """The model with other weights."""
        return eqx.combine(weights, self.partition(model)[1])


def train_step(
    trainer: Trainer,
    state: TrainState,
    batch: Labelled | Seeds,
    span: Float[Array, " 2"] | None = None,
) -> tuple[TrainState, StepReport]:
    """Trains on one batch, in updates of `trainer.batch_size` pairs. Pure and compiled.

    Given `Seeds`, it first draws a pair for each against the current model. Failed pairs never
    reach the loss, and an update with no valid pair is skipped.

    Args:
        trainer: The settings.
        state: The model and the optimiser's state.
        batch: Pairs for a supervised step, or seeds for an adversarial one.
        span: The run's progress before and after this step, if the trainer has a `schedule`.
    """
    if trainer.schedule is not None and span is None:
        raise ValueError("This Trainer has a `schedule`, so each step needs its `span`.")
    if not isinstance(batch, Seeds):
        state, loss = _fit(trainer, state, batch, None, span)
        return state, StepReport(loss, batch.status, None)
    draw = draw_pairs(trainer, state.model, batch)
    state, loss = _fit(trainer, state, draw.pair, batch.replay, span)
    return state, StepReport(loss, draw.pair.status, draw)


def draw_pairs(trainer: Trainer, model: Callable, seeds: Seeds) -> Draw:
    """One pair for each seed, against this model."""
    if trainer.source.keeps_label and seeds.clean is None:
        raise ValueError(f"{type(trainer.source).__name__} needs the `clean` pairs of its `Seeds`.")
    error = ErrorOperator(model, trainer.oracle)  # pyright: ignore
    rest = (seeds.radii, seeds.memory, seeds.keys, seeds.clean)
    return map_samples(
        *(_draw, (trainer, error), seeds.inputs, *rest),
        chunk_size=None,
        devices=trainer.devices,
        fixed_size=True,
    )


def _draw(
    shared: tuple[Trainer, ErrorOperator],
    x: PyTree,
    radius: Array,
    memory: Any,
    key: Array,
    clean: Labelled,
) -> Draw:
    trainer, error = shared
    draw = trainer.source.draw(error, trainer.region(x, radius), memory, key)
    if not trainer.source.keeps_label:
        return draw
    status = first_failure(draw.pair.status, clean.status)
    return trees.replace(draw, pair=Labelled(draw.pair.model_inputs, clean.labels, status))


def _loss(loss: Callable, prediction: PyTree[Array], target: PyTree[Array]) -> Array:
    residual(prediction, target)  # It refuses shapes that a user's loss would broadcast.
    value = loss(prediction, target)
    if jnp.shape(value) != ():
        raise ValueError(f"`loss` must give one number a sample, but gives shape {value.shape}.")
    return value


def _gradient(
    shared: tuple[Callable, Any, Any], pairs: Labelled, divisors: Array
) -> tuple[Any, Array]:
    """The gradient of the summed losses, each over its divisor or left out for zero; and those."""
    loss, weights, rest = shared
    return jax.grad(_total, has_aux=True)(weights, rest, loss, pairs, divisors)


def _total(
    weights: Any, rest: Any, loss: Callable, pairs: Labelled, divisors: Array
) -> tuple[Array, Array]:
    model = inference(eqx.combine(weights, rest))
    losses = jax.vmap(lambda pair: _loss(loss, model(pair.model_inputs), pair.labels))(pairs)
    losses = jnp.where(divisors > 0, losses, 0)
    return jnp.sum(losses / jnp.maximum(divisors, 1).astype(losses.dtype)), losses


@eqx.filter_jit
def _fit(
    trainer: Trainer,
    state: TrainState,
    pairs: Labelled,
    replay: Labelled | None,
    span: Array | None,
) -> tuple[TrainState, Array]:
    own = batch_size(pairs, "batch")
    if replay is not None:  # Interleaved, so that every update has some of each.
        groups = lambda a: a.reshape(own, -1, *a.shape[1:])
        mix = lambda *parts: jnp.hstack(list(map(groups, parts))).reshape(-1, *parts[0].shape[1:])
        pairs = jax.tree.map(mix, pairs, replay)
    weights, rest = trainer.partition(state.model)
    size = batch_size(pairs, "batch")
    width = min(trainer.batch_size, size)
    index = jnp.arange(-(-size // width) * width).reshape(-1, width)

    # Each device gets an equal share of an update's rows, filled up with rows that do not exist.
    index = jnp.pad(index, ((0, 0), (0, -width % count(trainer.devices))), constant_values=size)

    def update(carry: tuple[Any, Any], rows: Array) -> tuple[tuple[Any, Any], Array]:
        weights, optimiser_state = carry
        middle = (jnp.mean(rows, where=rows < size, dtype=jnp.float32) + 0.5) / size
        valid = (rows < size) & pairs.ok[rows]
        # A valid pair stands in for each failed one: masking alone would leave NaN gradients.
        rows = jnp.where(valid, rows, rows[jnp.argmax(valid)])
        batch = trees.take(pairs, rows)
        shared, divisors = (trainer.loss, weights, rest), jnp.where(valid, valid.sum(), 0)
        gradient, losses = sum_over_shards(_gradient, trainer.devices, shared, batch, divisors)
        # For a complex weight JAX gives the conjugate of the direction that Optax expects.
        gradient = jax.tree.map(jnp.conj, gradient)
        with jax.numpy_dtype_promotion("standard"):
            mean_loss = lambda weights: _total(weights, rest, trainer.loss, batch, divisors)[0]
            value = losses.sum() / jnp.maximum(valid.sum(), 1)
            updates, optimiser_state = apply(
                trainer.optimiser, gradient, optimiser_state, weights, value, mean_loss
            )
            if trainer.schedule is not None and span is not None:
                progress = span[0] + (span[1] - span[0]) * middle
                factor = trainer.schedule(jnp.clip(progress, 0, 1))
                updates = jax.tree.map(lambda a: (factor * a).astype(a.dtype), updates)
            new = (optax.apply_updates(weights, updates), optimiser_state)
        return trees.where(valid.any(), new, carry), losses

    (weights, optimiser_state), losses = jax.lax.scan(
        update, (weights, state.optimiser_state), index
    )
    return TrainState(eqx.combine(weights, rest), optimiser_state), losses[:, :width].ravel()[
        : size : size // own
    ]
