"""A network that stands in for the solver, and so predicts the model's error without a solve."""

import math
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from ..core import trees
from ..core.frameworks import inference, is_frozen
from ..execution.chunks import map_samples
from ..execution.switches import host_switches
from ..execution.tracing import call_compiled
from ..fitting.optimiser import linear_decay, soap
from ..fitting.updates import FitState, fit
from ..oracles.error_operator import residual
from ..oracles.labels import Labelled
from ..oracles.protocol import AbstractOracle
from .networks import Network
from .pairs import Pairs, rows_of

_FEWEST_WEIGHTS = 1000  # A model with fewer has no room to learn what it gets wrong.
_LEARNING_RATE = 2e-3
_LARGE_ERROR = 0.05  # Below this error, as a share of the outputs' spread, the rate is lowered.
_BATCH_SIZE = 16
_BLOCK_UPDATES = 20  # The updates in one compiled call.
_IMITATION_UPDATES = 1200
_MOST_ENTRIES = 2**27  # Beyond this the oldest pairs are forgotten.


class StandIn(eqx.Module):
    """Predicts the model's output minus the solver's, as `reference(x) - network(x)`.

    Attributes:
        reference: The model, or an imitation of one that cannot be trained. It is `None` where
            only a solve can give the model's input. The network then learns the error by itself.
        network: Starts as a copy or an imitation of the model, and learns from the solves.
    """

    reference: Callable | None
    network: Callable

    def __call__(self, x: PyTree[Array]) -> PyTree[Array]:
        output = _output(self.network, x)
        if self.reference is None:
            return jax.tree.map(jnp.negative, output)
        return residual(_output(self.reference, x), output)


class _Examples(NamedTuple):
    inputs: PyTree[np.ndarray]
    labels: PyTree[np.ndarray]

    @property
    def size(self) -> int:
        return len(jax.tree.leaves(self.inputs)[0])


class Learner:
    """Holds a `StandIn`, with all the pairs that it learns from.

    Args:
        stand_in: The one to start from.
        scale: The `output_scale` of one sample, or `None`.
        chunk_size: How many samples one core takes at once.
    """

    def __init__(self, stand_in: StandIn, scale: PyTree, *, chunk_size: int | None):
        self.stand_in = stand_in
        self._scale = scale
        self._chunk_size = chunk_size
        weights, self._rest = _partition(stand_in.network)
        self._state = FitState(weights, call_compiled(_initial_state, weights))
        self._batches: list[_Examples] = []
        self._largest_error = 0.0
        self._spread = 0.0
        self._caution = 1.0

    @staticmethod
    def for_model(
        model: Callable,
        predict_nearby: Callable[[], Pairs] | None,
        solved: Pairs,
        scale: PyTree,
        *,
        has_vjp: bool,
        key: PRNGKeyArray,
        rng: np.random.Generator,
        chunk_size: int | None,
    ) -> Learner:
        """A learner whose network starts as close to the model as it can without a solve.

        Args:
            model: The user's model.
            predict_nearby: Gives the model's predictions at many allowed inputs, for a new network
                to imitate. It is `None` if the model's input takes a solve.
            solved: Some pairs, which give the shapes and the sizes of inputs and errors.
            scale: The `output_scale` of one sample, or `None`.
            has_vjp: Whether the model can be differentiated.
            key: A random key, for the weights of a new network.
            rng: Orders the pairs.
            chunk_size: How many samples one core takes at once.
        """
        if predict_nearby is None:
            errors = jax.tree.map(np.negative, solved.residuals)
            network = Network(solved.inputs, errors, key=key)
            return Learner(StandIn(None, network), scale, chunk_size=chunk_size)

        model = inference(model)
        if has_vjp and can_train(model):
            return Learner(StandIn(model, model), scale, chunk_size=chunk_size)

        nearby = predict_nearby()
        network = Network(nearby.inputs, nearby.predictions, key=key)
        imitator = Learner(StandIn(None, network), scale, chunk_size=chunk_size)
        # With no reference, a network learns the targets minus the predictions.
        zeros = jax.tree.map(np.zeros_like, nearby.predictions)
        imitator.add(Pairs(nearby.inputs, predictions=zeros, targets=nearby.predictions))
        imitator.learn(_IMITATION_UPDATES, rng)
        # Against the model itself, a search would find mostly the flaws of this imitation.
        network = imitator.stand_in.network
        return Learner(StandIn(network, network), scale, chunk_size=chunk_size)

    def add(self, pairs: Pairs) -> None:
        """Takes more pairs, for the next call of `learn`."""
        if pairs.size == 0:
            return
        labels = jax.tree.map(np.negative, pairs.residuals)
        if self.stand_in.reference is not None:
            labels = trees.add(labels, self._map(_output, self.stand_in.reference, pairs.inputs))
        self._batches.append(_Examples(pairs.inputs, labels))
        while _count_entries(self._batches) > _MOST_ENTRIES and len(self._batches) > 1:
            del self._batches[0]

        divisors = (
            1 if self._scale is None else rows_of(jax.tree.map(lambda s: s[None], self._scale))
        )
        errors, outputs = rows_of(pairs.residuals) / divisors, rows_of(labels) / divisors
        self._largest_error = max(self._largest_error, math.sqrt(np.mean(errors**2)))
        self._spread = max(self._spread, float(np.std(outputs)))

    def learn(self, updates: int, rng: np.random.Generator) -> None:
        """Trains on all pairs so far. If that fails, it is undone, and the next try is gentler."""
        if self._largest_error == 0:
            return
        examples = trees.concatenate(self._batches)
        # Large steps would do an accurate network more harm than a few pairs could repair.
        share = self._largest_error / max(self._spread, self._largest_error)
        rate = self._caution * min(1, math.sqrt(share / _LARGE_ERROR))
        settings = _Settings(
            rest=self._rest,
            scale=self._scale,
            unit=np.asarray(self._largest_error, trees.dtype_of(examples.labels)),
            rate=np.asarray(rate, np.float32),
        )
        state, losses = self._state, []
        edges = np.linspace(0, 1, math.ceil(updates / _BLOCK_UPDATES) + 1, dtype=np.float32)
        for block in range(len(edges) - 1):
            rows = _draw_rows(examples.size, rng)
            state, loss = call_compiled(
                _fit_block, state, settings, trees.take(examples, rows), edges[block : block + 2]
            )
            losses.append(float(loss))

        # A mean loss of 1 is that of a stand-in that sees no error where the errors are largest.
        if losses[-1] < 1 or losses[-1] < losses[0] / 2:
            self._state = state
            network = eqx.combine(state.weights, self._rest, is_leaf=_is_whole)
            self.stand_in = StandIn(self.stand_in.reference, network)
        else:
            self._caution /= 3

    def errors_at(self, xs: PyTree[np.ndarray]) -> PyTree[np.ndarray]:
        """The model's output minus the solver's, as the stand-in predicts it for a batch."""
        return self._map(_output, self.stand_in, xs)

    def _map(self, fn: Callable, shared: Callable, xs: PyTree[np.ndarray]) -> PyTree[np.ndarray]:
        return map_samples(fn, shared, xs, chunk_size=self._chunk_size or 8, on_host=True)


class _Settings(NamedTuple):
    """What stays fixed in one call of `Learner.learn`.

    Attributes:
        rest: The part of the network that is not trained.
        scale: The `output_scale`.
        unit: A typical error of an entry, which keeps the loss near 1 in any units.
        rate: A factor on the learning rate.
    """

    rest: PyTree
    scale: PyTree
    unit: Float[Array | np.ndarray, ""]
    rate: Float[Array | np.ndarray, ""]


def _output(function: Callable, x: PyTree[Array]) -> PyTree[Array]:
    return trees.cast(function(x), trees.dtype_of(x))


def _is_whole(node: object) -> bool:
    return node is None or is_frozen(node)


def _partition(network: Callable) -> tuple[PyTree, PyTree]:
    return eqx.partition(network, eqx.is_inexact_array, is_leaf=is_frozen)


def can_train(model: Callable) -> bool:
    """Whether a copy of this model can be the stand-in, provided that it has a VJP."""
    if isinstance(model, AbstractOracle) or host_switches(model):
        return False
    return _count_entries(_partition(model)[0]) >= _FEWEST_WEIGHTS


def _count_entries(tree: PyTree) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(tree))


def _draw_rows(count: int, rng: np.random.Generator) -> np.ndarray:
    """The pairs of one block. The latest lie where the errors are largest, so they come oftener."""
    age = count * rng.uniform(size=_BLOCK_UPDATES * _BATCH_SIZE) ** 1.5
    return count - 1 - age.astype(int)


def _initial_state(weights: PyTree) -> PyTree:
    return soap(_LEARNING_RATE, weight_decay=0).init(weights)


def _fit_block(
    state: FitState, settings: _Settings, examples: _Examples, span: Float[Array, " 2"]
) -> tuple[FitState, Float[Array, ""]]:
    def predict(weights: PyTree, x: PyTree[Array]) -> PyTree[Array]:
        return _output(eqx.combine(weights, settings.rest, is_leaf=_is_whole), x)

    def loss(prediction: PyTree[Array], label: PyTree[Array]) -> Float[Array, ""]:
        errors = trees.flatten(residual(prediction, label, settings.scale))
        return jnp.mean((errors / settings.unit) ** 2)

    status = jnp.zeros(examples.size, jnp.int32)
    pairs = Labelled(model_inputs=examples.inputs, labels=examples.labels, status=status)  # pyright: ignore
    state, losses = fit(
        state,
        pairs,
        predict=predict,
        loss=loss,
        optimiser=soap(_LEARNING_RATE, weight_decay=0),
        batch_size=_BATCH_SIZE,
        schedule=lambda progress: linear_decay(progress) * settings.rate,
        span=span,
    )
    return state, losses.mean()
