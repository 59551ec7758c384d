"""A PyTorch network whose weights are leaves of a pytree, so that `train` can update them.

PyTorch computes the predictions and the weights' gradients. All else is the code that trains a JAX
model: the loss, the optimiser, the schedule and the checkpoints.
"""

import dataclasses
import functools
import itertools
import threading
import warnings
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Inexact, Int, PyTree

from ..core import trees
from ..core.frameworks import is_frozen
from ..execution.jaxprs import HostCall
from .torch_autograd import Batch, Graph
from .torch_calls import like_tensors, to_numpy
from .torch_model import TorchModel, autograd_of, copy_of
from .torch_modes import switch_mode

Weights = dict[str, Inexact[Array | np.ndarray, "..."]]

_MOST_GRAPHS = 256  # That wait for their backward pass. A recurrent model leaves one a step.


class TrainableTorchModel(eqx.Module):
    """A pure function of its weights, which runs a private copy of the user's network.

    Its only derivative is `grad` of `vmap` in the weights and the input, as an update takes it.
    For anything else use `with_weights_loaded`.

    Attributes:
        weights: The parameters that require a gradient, by name. Axes of length 1 at their ends
            are dropped, so that the optimiser sees a pointwise convolution as a matrix.
        working: The copy, which holds whichever weights were last used.
    """

    weights: Weights
    working: TorchModel
    passes: "_Passes" = eqx.field(static=True)

    def __init__(self, model: TorchModel):
        if autograd_of(model).call.network is None:
            raise ValueError(
                "This `TorchModel` holds a function, whose weights cannot be reached. Give it the "
                "module itself, with `args`, `kwargs`, `unpack` or `output` for what the function "
                "does, or train in your own loop with `attacked_batches`."
            )
        self.working = copy_of(model)
        self.passes = _Passes(self.working)
        self.weights = self.passes.current_weights()

    def __call__(self, x: PyTree[Array]) -> PyTree[Array]:
        outputs, structure = jax.tree.flatten(self.working.bridge.output_like(x))
        shapes = tuple(np.shape(output) for output in outputs)
        predict = functools.partial(_predict_batch, self.passes, shapes)

        @custom_vmap
        def predict_one(weights: Weights, x: PyTree[Array]) -> list[Array]:
            return trees.take(predict(weights, trees.take(x, None)), 0)

        # JAX's own rule would take the weights' gradient for each sample, and add those up.
        @predict_one.def_vmap
        def predict_all(size: int, is_batched: list, weights: Weights, xs: PyTree[Array]) -> tuple:
            if any(jax.tree.leaves(is_batched[0])):
                raise NotImplementedError("A PyTorch model takes one set of weights at a time.")
            xs = trees.broadcast_unbatched(xs, is_batched[1], size)
            return predict(weights, xs), [True] * len(shapes)

        return structure.unflatten(predict_one(self.weights, x))


def with_trainable_weights[T](model: T) -> T:
    """The model, with a `TrainableTorchModel` for each `TorchModel` that is not frozen."""
    converted: set[int] = set()

    def convert(node: Any) -> Any:
        if not isinstance(node, TorchModel):
            return node
        trainable = TrainableTorchModel(node)
        weights = set(map(id, autograd_of(node).call.network.parameters()))
        if weights & converted:
            raise ValueError(
                "The model holds one PyTorch network twice, and its two copies would train apart. "
                "Put both calls into one module."
            )
        converted.update(weights)
        return trainable

    def is_whole(node: Any) -> bool:
        return isinstance(node, TorchModel) or is_frozen(node)

    if not trees.instances(model, TorchModel):
        return model
    return jax.tree.map(convert, model, is_leaf=is_whole)


def with_weights_loaded[T](model: T) -> T:
    """The model with plain `TorchModel`s, which serve until other weights are used."""
    return _map_trainable(_loaded, model)


def with_own_networks[T](model: T) -> T:
    """The model with plain `TorchModel`s, each on a network that nothing else changes."""
    return _map_trainable(lambda node: copy_of(_loaded(node)), model)


def trains_torch(model: PyTree) -> bool:
    """Whether some of a model's weights are those of a PyTorch network."""
    return bool(trees.instances(model, TrainableTorchModel))


def _map_trainable[T](convert: Callable[[TrainableTorchModel], TorchModel], model: T) -> T:
    def is_trainable(node: Any) -> bool:
        return isinstance(node, TrainableTorchModel)

    if not trains_torch(model):
        return model
    return jax.tree.map(lambda n: convert(n) if is_trainable(n) else n, model, is_leaf=is_trainable)


def _loaded(model: TrainableTorchModel) -> TorchModel:
    model.passes.load(jax.device_get(model.weights))
    return model.working


class _Passes:
    """The forward and backward passes of the working copy, on NumPy arrays."""

    def __init__(self, working: TorchModel):
        self.working = working
        self.autograd = autograd_of(working)
        network = self.autograd.call.network
        switch_mode(network, training=False)
        self.parameters = {
            name: parameter
            for name, parameter in network.named_parameters()
            if parameter.requires_grad
        }
        if not self.parameters:
            raise ValueError(
                "The PyTorch module has no weights to train: none of its parameters has "
                "`requires_grad`. Call `module.requires_grad_()` first."
            )
        self._graphs: dict[int, Graph] = {}
        self._tickets = itertools.count()
        self._lock = threading.RLock()

    def current_weights(self) -> Weights:
        def as_leaf(array: np.ndarray) -> Array:
            while array.shape[-1:] == (1,):
                array = array[..., 0]
            return jax.device_put(np.array(array))

        return jax.tree.map(as_leaf, to_numpy(self.parameters))

    def load(self, weights: Weights) -> None:
        # Writing to `data` leaves the graphs valid that were recorded with these same weights.
        for name, tensor in like_tensors(weights, self.parameters).items():
            self.parameters[name].data.copy_(tensor)

    def forward(self, weights: Weights, xs: Batch) -> list[np.ndarray]:
        with self._lock:
            self.load(weights)
            return jax.tree.leaves(self.autograd.forward(xs))

    def record(self, weights: Weights, xs: Batch) -> tuple[list[np.ndarray], int]:
        """The predictions, and a ticket for their graph."""
        with self._lock:
            self.load(weights)
            outputs, graph = self.autograd.record(xs)
            ticket = next(self._tickets)
            if ticket == 0:
                self._check_graph(graph)
            self._graphs[ticket] = graph
            self._graphs.pop(ticket - _MOST_GRAPHS, None)
            return jax.tree.leaves(outputs), ticket

    def backward(
        self, weights: Weights, xs: Batch, ticket: Int[np.ndarray, ""], w: list[np.ndarray]
    ) -> tuple[Weights, Batch]:
        """The cotangents of the weights and of the inputs."""
        with self._lock:
            graph = self._graphs.pop(int(ticket), None)
            if graph is None:
                graph = self._graphs.pop(self.record(weights, xs)[1])
            outputs = jax.tree.leaves(graph.outputs)
            whole = Graph(inputs=(self.parameters, graph.inputs), outputs=outputs)
            gradients = self.autograd.pull_back(whole, like_tensors(w, outputs))
            # For a complex weight, JAX's cotangent is the conjugate of PyTorch's gradient.
            return to_numpy(jax.tree.map(lambda tensor: tensor.conj(), gradients))

    def _check_graph(self, graph: Graph) -> None:
        """Makes sure that no output and no weight is left out of training unnoticed."""
        outputs = jax.tree.leaves(graph.outputs)
        tracked = [output for output in outputs if output.requires_grad]
        if not tracked or (len(tracked) < len(outputs) and not self.working.has_vjp):
            raise ValueError(
                "The PyTorch module cannot be trained, since autograd does not follow one of its "
                "outputs in evaluation mode. Look for `detach`, `no_grad`, or "
                "`create_graph=self.training`, which must be `create_graph=True`."
            )
        torch = self.autograd.torch
        gradients = torch.autograd.grad(
            tracked,
            list(self.parameters.values()),
            list(map(torch.ones_like, tracked)),
            retain_graph=True,
            allow_unused=True,
        )
        unused = [name for name, g in zip(self.parameters, gradients, strict=True) if g is None]
        message = (
            f"{len(unused)} of the PyTorch module's {len(gradients)} trainable parameters have no "
            f"gradient in evaluation mode, and cannot be learnt: {', '.join(unused[:5])}."
        )
        if len(unused) == len(gradients):
            raise ValueError(message)
        if unused:
            warnings.warn(message, stacklevel=1)


@dataclasses.dataclass(frozen=True)
class _Callback(HostCall):
    """Calls a method of `_Passes`, and gives its results the shapes and dtypes that JAX expects."""

    method: Callable
    shapes: tuple[jax.ShapeDtypeStruct, ...]

    def __call__(self, *args: PyTree) -> list[np.ndarray]:
        results = jax.tree.leaves(self.method(*jax.tree.map(np.asarray, args)))
        return [
            np.asarray(result, like.dtype).reshape(like.shape)
            for result, like in zip(results, self.shapes, strict=True)
        ]


def _call_host(method: Callable, *args: PyTree[Array], like: PyTree) -> Any:
    leaves, structure = jax.tree.flatten(like)
    shapes = [jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves]
    return structure.unflatten(jax.pure_callback(_Callback(method, tuple(shapes)), shapes, *args))


_Shapes = tuple[tuple[int, ...], ...]


def _outputs_like(shapes: _Shapes, xs: PyTree[Array]) -> list[jax.ShapeDtypeStruct]:
    size = len(jax.tree.leaves(xs)[0])
    return [jax.ShapeDtypeStruct((size, *shape), trees.dtype_of(xs)) for shape in shapes]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _predict_batch(
    passes: _Passes, shapes: _Shapes, weights: Weights, xs: PyTree[Array]
) -> list[Array]:
    return _call_host(passes.forward, weights, xs, like=_outputs_like(shapes, xs))


def _record_batch(
    passes: _Passes, shapes: _Shapes, weights: Weights, xs: PyTree[Array]
) -> tuple[list[Array], tuple]:
    like = (_outputs_like(shapes, xs), jax.ShapeDtypeStruct((), jnp.int32))
    outputs, ticket = _call_host(passes.record, weights, xs, like=like)
    return outputs, (weights, xs, ticket)


def _pull_batch_back(
    passes: _Passes, shapes: _Shapes, residuals: tuple, w: list[Array]
) -> tuple[Weights, PyTree[Array]]:
    weights, xs, ticket = residuals
    of_weights, of_inputs = _call_host(passes.backward, weights, xs, ticket, w, like=(weights, xs))
    return of_weights, eqx.filter(of_inputs, jax.tree.map(eqx.is_inexact_array, xs))


_predict_batch.defvjp(_record_batch, _pull_batch_back)
