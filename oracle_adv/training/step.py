"""The pure training step: draw pairs against the current model, then update the model on them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int, Key, PRNGKeyArray, PyTree

from ..constraints.product import Constraints, as_constraint
from ..constraints.protocol import AbstractConstraint, Region, split_rows, with_row, without_radius
from ..core import trees
from ..core.frameworks import check_model, inference, is_frozen
from ..core.sharing import Sharing, find_sharing, with_sharing
from ..core.status import Status, first_failure, require
from ..execution.chunks import map_samples
from ..execution.devices import as_mesh
from ..execution.snapshots import Stamped, snapshot
from ..execution.switches import host_switches
from ..execution.tracing import call_compiled, has_user_code, trace_scope
from ..external.torch_training import with_weights_loaded
from ..fitting.losses import Loss
from ..fitting.optimiser import Schedule
from ..fitting.spread_loss import Learner, loss_for_step
from ..fitting.updates import FitState, Predict, fit
from ..oracles.error_operator import ErrorOperator, prepare_operator, residual
from ..oracles.labels import Labelled, check_pairs
from ..oracles.protocol import AbstractOracle
from .rollouts import Unrolling, unrolling_of
from .sources import AbstractSource, Draw, Reuse

_NOT_ADVERSARIAL = "An adversarial step needs the Trainer's `oracle` and `constraint`."


class TrainState(eqx.Module):
    """What changes during training. `Trainer.init` makes the first, and `train_step` the next.

    Attributes:
        model: The model as it is now.
        optimiser_state: Optax's state for the weights that are trained.
        sharing: Which layers of a Flax model are one and the same. By default none are.
    """

    model: Any
    optimiser_state: optax.OptState
    sharing: Sharing = eqx.field(default=(), static=True)


class Seeds(eqx.Module):
    """The clean inputs of one adversarial step. The source draws a pair near each of them.

    Pass them to [`train_step`][oracle_adv.train_step] in the place of labelled pairs.
    [The guide](training.md#your-own-loop) has an example.

    Attributes:
        inputs: The clean inputs, with the batch on the leading axis. One that holds NaN fails.
        radii: How far each may move.
        memory: What the source kept for each: `report.draw.memory` of the step that last drew it,
            or at first `Trainer.init_memory`.
        keys: A fresh random key for each.
        clean: The pairs of the clean inputs. Only a source that `keeps_label` needs them. The
            default is `None`.
        replay: Earlier pairs to train on as well: a whole number of them for each input. By
            default there are none.
        real: False for rows that only pad the batch to a size that is already compiled. Fill
            those with copies of real rows. Their pairs get the status `INVALID_INPUT`, and count
            no solves. By default every row is real.
        constraint: Replaces the trainer's for this batch. It is needed if masks or bounds have a
            row for each sample: give `trainer.constraint.for_samples(xs, rows)`. By default the
            trainer's is used.
    """

    inputs: PyTree[Array]
    radii: Float[Array | np.ndarray, " batch"]
    memory: Any
    keys: Key[Array, " batch"]
    clean: Labelled | None = None
    replay: Labelled | None = None
    real: Bool[Array | np.ndarray, " batch"] | None = None
    constraint: Constraints | None = None


class StepReport(eqx.Module):
    """What became of each sample in one `train_step`.

    Attributes:
        loss: Each pair's loss, before the update that used it. It is zero for failed pairs.
        status: Each pair's status. Only those that are `OK` were trained on.
        draw: The pairs that the source drew, with its new memory. `None` if the pairs were given.
    """

    loss: Float[Array, " batch"]
    status: Int[Array, " batch"]
    draw: Draw | None


def _as_optional_constraint(constraint: Constraints | None) -> AbstractConstraint | None:
    return None if constraint is None else as_constraint(constraint)


class Trainer(eqx.Module):
    """The settings of `train_step`, which stay fixed during training.

    Only a loop of your own needs one. [`train_step`][oracle_adv.train_step] has an example.

    Attributes:
        optimiser: Any Optax transformation.
        oracle: The solver. Only adversarial steps need it. The default is `None`.
        constraint: Which inputs are allowed. Only adversarial steps need it, and they take the
            radii from their `Seeds`. For a pytree of constraints, those are factors on its radii.
            The default is `None`.
        source: How adversarial steps draw their pairs. The default is `Reuse()`.
        loss: `loss(prediction, target)` for one sample. The default is that of `train`, but with
            the spreads of each step's own targets. Give it batches of eight pairs or more.
        batch_size: The pairs in each update. The default is 16.
        trainable: Which weights to train, as a filter for `equinox.partition`: a function of a
            leaf, or a prefix of the model's tree with booleans. The default is all of them, but
            the transforms of an `Adapted` model never train.
        schedule: A factor on the updates, as a function of the run's progress from 0 to 1. By
            default there is none.
        devices: The devices that share the draws and each update, such as `jax.devices()`. By
            default one device does all the work.
    """

    optimiser: optax.GradientTransformation = eqx.field(static=True)
    oracle: AbstractOracle | None = None
    constraint: AbstractConstraint | None = eqx.field(
        default=None, converter=_as_optional_constraint
    )
    source: AbstractSource = Reuse()
    loss: Loss | None = None
    batch_size: int = eqx.field(default=16, static=True)
    trainable: Any = True
    schedule: Schedule | None = None
    devices: Mesh | None = eqx.field(default=None, static=True, converter=as_mesh)

    def init(self, model: Any) -> TrainState:
        """The state before the first step."""
        check_model(model)
        weights, _ = self.partition(model)
        if not jax.tree.leaves(weights):
            raise ValueError(
                "`model` has no weights to train. They must be floating-point arrays in a pytree, "
                "such as an `equinox.Module`, and `trainable` must select some. For a `TorchModel` "
                "use `train` or `attacked_batches`."
            )
        return TrainState(model, _init_optimiser(self.optimiser, weights), find_sharing(model))

    def init_memory(self, xs: PyTree[Array], radii: Float[Array | np.ndarray, " batch"]) -> Any:
        """The source's memory before its first draw, for a batch of clean inputs and radii."""
        constraint, rows = split_rows(self._shared_constraint(), xs)
        return call_compiled(_init_memory, self.source, constraint, xs, radii, rows)

    def region(self, x: PyTree[Array], radius: Float[Array, ""]) -> Region:
        """The constraint around one clean input."""
        return Region(self._shared_constraint(), x, radius)

    def partition(self, model: Any) -> tuple[Any, Any]:
        """Splits a model into the weights to train and the rest."""
        chosen = eqx.filter(model, self.trainable)
        # The model only lends its structure, so that each frozen part gets a single `False`.
        is_trained = jax.tree.map(
            lambda _, leaf: eqx.is_inexact_array(leaf), model, chosen, is_leaf=is_frozen
        )
        return eqx.partition(model, is_trained)

    def combine(self, weights: Any, model: Any) -> Any:
        """The model, with these weights in place of those that `partition` takes from it."""
        _, frozen = self.partition(model)
        return eqx.combine(weights, frozen)

    def _shared_constraint(self) -> AbstractConstraint:
        if self.oracle is None or self.constraint is None:
            raise ValueError(_NOT_ADVERSARIAL)
        return without_radius(self.constraint)


@trace_scope()
def train_step(
    trainer: Trainer,
    state: TrainState,
    batch: Labelled | Seeds,
    span: Float[Array | np.ndarray, " 2"] | None = None,
) -> tuple[TrainState, StepReport]:
    """Trains on one batch, in updates of `trainer.batch_size` pairs. It is pure and compiled.

    ```python
    import equinox as eqx
    import optax

    oracle, key = oa.FunctionOracle(jnp.sin), jax.random.key(0)
    xs = jax.random.uniform(key, (32, 1))
    trainer = oa.Trainer(optax.adam(1e-3))
    state = trainer.init(eqx.nn.Linear(1, 1, key=key))
    state, report = oa.train_step(trainer, state, oa.label(oracle, xs))
    trained = state.model
    ```

    It is the step inside [`train`][oracle_adv.train], for those who write their own loop.

    Given `Seeds`, it first draws a pair for each against the current model. Failed pairs never
    reach the loss, and an update with no valid pair is skipped.

    Args:
        trainer: The settings.
        state: The model and the optimiser's state.
        batch: Pairs for a supervised step, or seeds for an adversarial one.
        span: The run's progress from 0 to 1, before and after this step. Only a trainer with a
            `schedule` needs it. The default is `None`.

    Returns:
        The new state, and a report on each sample.
    """
    if trainer.schedule is not None and span is None:
        raise ValueError("This Trainer has a `schedule`, so each step needs its `span`.")
    if isinstance(batch, Seeds):
        draw = draw_pairs(trainer, with_weights_loaded(state.model), batch)
        pairs, replay = draw.pair, batch.replay
    else:
        check_pairs(batch)
        draw = None
        pairs, replay = batch, None
    weights, frozen = trainer.partition(state.model)
    recipe = _current_recipe(trainer, weights, frozen, state.sharing, pairs)
    # The weights' classes only lend their structure, and an optimiser counts as pure.
    inert = Stamped(value=(trainer.optimiser, FitState(weights, state.optimiser_state)), stamp=None)
    fitted, losses = call_compiled(
        _fit,
        recipe,
        inert,
        pairs,
        replay,
        span,
        trainer.batch_size,
        trainer.devices,
    )
    model = with_sharing(eqx.combine(fitted.weights, frozen), state.sharing)
    state = TrainState(model, fitted.optimiser_state, state.sharing)
    return state, StepReport(loss=losses, status=pairs.status, draw=draw)


@trace_scope()
def draw_pairs(trainer: Trainer, model: Callable, seeds: Seeds) -> Draw:
    """Has the trainer's source draw one pair for each seed, against this model."""
    if trainer.oracle is None:
        raise ValueError(_NOT_ADVERSARIAL)
    if trainer.source.keeps_label and seeds.clean is None:
        raise ValueError(f"{type(trainer.source).__name__} needs the `clean` pairs of its `Seeds`.")
    model = unrolling_of(trainer.oracle)(model)
    error = prepare_operator(ErrorOperator(model, trainer.oracle), seeds.inputs)
    constraint, rows = _constraint_of(seeds, trainer)
    draw = map_samples(
        _draw_one,
        (trainer.source, constraint, error),
        seeds.inputs,
        seeds.radii,
        rows,
        seeds.memory,
        seeds.keys,
        seeds.clean,
        chunk_size=None,
        devices=trainer.devices,
        fixed_size=True,
        real=seeds.real,
        staged=bool(host_switches(error)),  # A run draws thousands of chunks.
    )
    if seeds.real is None:
        return draw
    # With host code, `map_samples` fills padding with zeros, and a status of zero means success.
    status, num_solves = _mark_padding(seeds.real, draw.pair.status, draw.num_solves)
    return trees.replace(draw, pair=trees.replace(draw.pair, status=status), num_solves=num_solves)


@jax.jit
def _mark_padding(
    real: Bool[Array, " batch"], status: Int[Array, " batch"], num_solves: Int[Array, " batch"]
) -> tuple[Int[Array, " batch"], Int[Array, " batch"]]:
    """The statuses and the counts of solves, in which padding has failed and cost nothing."""
    return jnp.where(real, status, int(Status.INVALID_INPUT)), jnp.where(real, num_solves, 0)


def _constraint_of(seeds: Seeds, trainer: Trainer) -> tuple[AbstractConstraint, PyTree]:
    """The constraint of a batch, as `split_rows` gives it."""
    if seeds.constraint is not None:
        return split_rows(as_constraint(seeds.constraint), seeds.inputs)
    constraint, rows = split_rows(trainer._shared_constraint(), seeds.inputs)
    if rows is not None:  # Nothing says that the seeds are in the order of those rows.
        raise ValueError(
            "The constraint has settings with a row for each sample, so the `Seeds` need their "
            "own rows: pass `constraint=trainer.constraint.for_samples(xs, rows)`."
        )
    return constraint, None


def _draw_one(
    shared: tuple[AbstractSource, AbstractConstraint, ErrorOperator],
    x: PyTree[Array],
    radius: Float[Array, ""],
    row: PyTree,
    memory: Any,
    key: PRNGKeyArray,
    clean: Labelled,
) -> Draw:
    source, constraint, error = shared
    region = Region(with_row(constraint, row), x, radius)
    draw = source.draw(error, region, memory, key)
    status = first_failure(require(region.valid, Status.INVALID_INPUT), draw.pair.status)
    draw = trees.replace(draw, pair=trees.replace(draw.pair, status=status))
    if source.keeps_label:
        status = first_failure(draw.pair.status, clean.status)
        draw = trees.replace(draw, pair=Labelled(draw.pair.model_inputs, clean.labels, status))
    return draw


class _Recipe(NamedTuple):
    """The parts of an update that may hold user code."""

    predict: Predict
    loss: Loss
    schedule: Schedule | None


def _current_recipe(
    trainer: Trainer, weights: PyTree, frozen: Any, sharing: Sharing, pairs: Labelled
) -> _Recipe:
    """Snapshots of those parts, which are much quicker to trace than the updates themselves."""
    model_input, target = trees.like_sample((pairs.model_inputs, pairs.labels))
    predict = _current_predict(weights, frozen, sharing, pairs, trainer.oracle)
    loss, schedule = trainer.loss, trainer.schedule
    if loss is None:
        loss = loss_for_step(pairs, Learner(predict, weights), trainer.oracle)
    elif has_user_code(loss):
        prediction = jax.eval_shape(lambda *args: predict(*args), weights, model_input)
        jax.eval_shape(residual, prediction, target)  # It refuses shapes that would broadcast.
        loss = snapshot(loss, prediction, target)
    if schedule is not None:
        with jax.numpy_dtype_promotion("standard"):
            schedule = snapshot(schedule, jax.ShapeDtypeStruct((), jnp.float32))
    return _Recipe(predict, loss, schedule)


def as_learner(trainer: Trainer, model: Any, pairs: Labelled) -> Learner:
    """The model as the trainer's updates on such pairs see it."""
    weights, frozen = trainer.partition(model)
    predict = _current_predict(weights, frozen, find_sharing(model), pairs, trainer.oracle)
    return Learner(predict, weights)


def _current_predict(
    weights: PyTree, frozen: Any, sharing: Sharing, pairs: Labelled, oracle: AbstractOracle | None
) -> Predict:
    model_input = trees.like_sample(pairs.model_inputs)
    predict = jax.tree_util.Partial(_predict, frozen, sharing, unrolling_of(oracle))
    return snapshot(predict, weights, model_input)


def _predict(
    frozen: Any, sharing: Sharing, unrolling: Unrolling, weights: PyTree, model_input: PyTree[Array]
) -> PyTree[Array]:
    # The first copy of a shared layer serves in all its places, and so gets their whole gradient.
    model = inference(with_sharing(eqx.combine(weights, frozen), sharing))
    return unrolling(model)(model_input)


def _fit(
    recipe: _Recipe,
    inert: Stamped,
    pairs: Labelled,
    replay: Labelled | None,
    span: Float[Array, " 2"] | None,
    batch_size: int,
    mesh: Mesh | None,
) -> tuple[FitState, Float[Array, " batch"]]:
    optimiser, state = inert.value
    return fit(
        state,
        pairs,
        predict=recipe.predict,
        loss=recipe.loss,
        optimiser=optimiser,
        batch_size=batch_size,
        replay=replay,
        schedule=recipe.schedule,
        span=span,
        mesh=mesh,
    )


@eqx.filter_jit
def _init_optimiser(optimiser: optax.GradientTransformation, weights: PyTree) -> optax.OptState:
    return optimiser.init(weights)


def _init_memory(
    source: AbstractSource,
    constraint: AbstractConstraint,
    xs: PyTree[Array],
    radii: Float[Array | np.ndarray, " batch"],
    rows: PyTree,
) -> Any:
    def of_sample(x: PyTree[Array], radius: Float[Array, ""], row: PyTree) -> Any:
        return source.init(Region(with_row(constraint, row), x, radius))

    return jax.vmap(of_sample)(xs, jnp.asarray(radii), rows)
