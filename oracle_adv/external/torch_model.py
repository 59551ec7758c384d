"""A PyTorch module as a JAX callable."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, PyTree

from ..core import integers, trees
from ..core.errors import Argument, ArgumentError
from ..core.extras import require_extra
from ..core.frameworks import is_torch
from ..oracles.protocol import AbstractOracle, prepare
from .calls import Caller
from .host import Host
from .oracle import ExternalOracle
from .workers import Functions, InThisThread


class TorchModel(eqx.Module):
    """Runs a PyTorch module for attacks and metrics, with its own autograd for derivatives.

    The module runs in evaluation mode, on its own device and in its own dtype, with the weights
    that it has at that moment. Its mode and its `.grad`s are left as they were. To harden it, see
    [`attacked_batches`][oracle_adv.attacked_batches].

    Args:
        module: A module or a function, from a batch of tensors to a batch of tensors. It must
            treat each sample alone. One sample here is what follows its batch axis.
        add_channel: Whether the module has a channel axis of length 1, after the batch axis of
            its input and output, that your samples lack.
    """

    bridge: ExternalOracle

    def __init__(self, module: Callable, *, add_channel: bool = False):
        if not callable(module):
            raise TypeError(f"`module` must be callable, but is a {type(module).__name__}.")
        self.bridge = _Bridge(_Runner(module, add_channel))

    def __call__(self, x: PyTree[Array]) -> PyTree[Array]:
        """The prediction for one sample. It composes with `jit`, `vmap`, `grad` and `jvp`."""
        return self.bridge(x)


class _Bridge(ExternalOracle):
    """The module as a batched solver, whose recorded state is its autograd graph."""

    def __init__(self, runner: "_Runner"):
        super().__init__(runner.forward, batched=True)
        functions = Functions(runner.forward, runner.record, runner.vjp, runner.jvp)
        self.host = Host(Caller(InThisThread(functions), batched=True, dtype=None), memory=None)

    def output_like(self, x: PyTree[Array]) -> PyTree:
        """Unlike a solver, a model can be asked for any input. Its errors then surface here."""
        if self.host.known_output(x) is None:
            self.host.note_output(x, trees.take(self._output_for_ones(x), 0))
        return self.host.known_output(x)

    def _output_for_ones(self, x: PyTree[Array]) -> PyTree[np.ndarray]:
        ones = jax.tree.map(_trial_batch, x)
        forward: Any = self.host.functions.forward
        try:
            output = forward(ones)
        except RuntimeError as error:
            raise _ModuleError(
                f"The PyTorch module failed on a batch of shape {trees.shapes(ones)}: {error}. ",
                "If it needs a channel axis, pass ",
                Argument("add_channel", True),
                ".",
            ) from error
        if any(np.shape(leaf)[:1] != (1,) for leaf in jax.tree.leaves(output)):
            raise ValueError(
                f"For a batch of one the module returns shape {trees.shapes(output)}, which has "
                "lost the batch axis. Look for a `squeeze()` with no `dim`."
            )
        return output


def _trial_batch(leaf: Array) -> np.ndarray:
    """A batch of one. Its integers are zero, since that is a valid index into anything."""
    return np.full((1, *leaf.shape), 0 if integers.is_integer(leaf) else 1, leaf.dtype)


@prepare.register
def _prepare_bridge(bridge: _Bridge, xs: PyTree[Array]) -> AbstractOracle:
    return bridge


class _ModuleError(ArgumentError, RuntimeError):
    """The module raised on an input of the samples' shape."""


class _Runner:
    """The module's forward pass and derivatives, on NumPy batches."""

    def __init__(self, module: Any, add_channel: bool):
        self.torch = require_extra("torch", "torch", "`TorchModel`")
        self.module, self.add_channel = module, add_channel

    def forward(self, x: PyTree) -> PyTree:
        with self.torch.no_grad():
            return _to_numpy(self._run(self._tensors(x)))

    def record(self, x: PyTree) -> tuple[PyTree, "_Graph"]:
        with self.torch.inference_mode(False), self.torch.enable_grad(), self._with_derivatives():
            inputs = jax.tree.map(_track, self._tensors(x))
            outputs = self._run(inputs)
        return _to_numpy(outputs), _Graph(inputs, outputs)

    def vjp(self, _: PyTree, w: PyTree, graph: _Graph) -> PyTree:
        return _to_numpy(self._pull_back(graph, self._like(w, graph.outputs)))

    def jvp(self, _: PyTree, v: PyTree, graph: _Graph) -> PyTree:
        """The VJP of the VJP, which more of PyTorch's operations support than forward mode."""
        with self.torch.inference_mode(False), self.torch.enable_grad():
            w = jax.tree.map(lambda y: self.torch.zeros_like(y, requires_grad=True), graph.outputs)
            gradient = self._pull_back(graph, w, create_graph=True)
        transposed = _Graph(inputs=w, outputs=gradient)
        return _to_numpy(self._pull_back(transposed, self._like(v, gradient)))

    def _with_derivatives(self) -> contextlib.AbstractContextManager:
        """Avoids cuDNN for recurrent layers, which it cannot differentiate in evaluation mode."""
        parts = self.module.modules() if is_torch(self.module) else ()
        if any(isinstance(part, self.torch.nn.RNNBase) for part in parts):
            return self.torch.backends.cudnn.flags(enabled=False)
        return contextlib.nullcontext()

    def _pull_back(self, graph: _Graph, w: PyTree, *, create_graph: bool = False) -> PyTree:
        pairs = zip(jax.tree.leaves(graph.outputs), jax.tree.leaves(w), strict=True)
        differentiable = [(output, weight) for output, weight in pairs if output.requires_grad]
        if not differentiable:
            return jax.tree.map(self._zeros_like, graph.inputs)
        outputs, weights = zip(*differentiable, strict=True)
        inputs, structure = jax.tree.flatten(graph.inputs)
        gradients = self.torch.autograd.grad(
            outputs,
            [tensor for tensor in inputs if tensor.is_floating_point()],
            weights,
            retain_graph=True,
            create_graph=create_graph,
            materialize_grads=True,
        )
        remaining = iter(gradients)
        return structure.unflatten(
            next(remaining) if tensor.is_floating_point() else self._zeros_like(tensor)
            for tensor in inputs
        )

    def _zeros_like(self, tensor: Any) -> Any:
        """A gradient of zero, which is floating-point for an integer input too."""
        return self.torch.zeros_like(tensor if tensor.is_floating_point() else tensor.float())

    def _like(self, arrays: PyTree, tensors: PyTree) -> PyTree:
        return jax.tree.map(lambda a, like: self.torch.from_numpy(a).to(like), arrays, tensors)

    def _tensors(self, x: PyTree) -> PyTree:
        """A batch as tensors, on the device and in the dtype of the module's weights."""
        weights = self.module.parameters() if is_torch(self.module) else ()
        like = next((weight for weight in weights if weight.is_floating_point()), None)

        def convert(array: np.ndarray) -> Any:
            tensor = self.torch.from_numpy(array)
            if array.dtype == np.int32:  # JAX has narrowed PyTorch's type for indices.
                tensor = tensor.long()
            if like is None:
                return tensor
            return tensor.to(like if tensor.is_floating_point() else like.device)

        return jax.tree.map(convert, x)

    def _run(self, inputs: PyTree) -> PyTree:
        def module_input(tensor: Any) -> Any:
            # It is a copy, because a module may work in place.
            return (tensor[:, None] if self.add_channel else tensor).clone()

        def own_output(tensor: Any) -> Any:
            return tensor.squeeze(1) if self.add_channel and tensor.ndim > 1 else tensor

        with _evaluating(self.module):
            outputs = self.module(jax.tree.map(module_input, inputs))
        return jax.tree.map(own_output, outputs)


class _Graph(NamedTuple):
    """The tensors at the two ends of an autograd graph."""

    inputs: PyTree
    outputs: PyTree


def _track(tensor: Any) -> Any:
    return tensor.requires_grad_(tensor.is_floating_point())


def _to_numpy(tensors: PyTree) -> PyTree:
    def convert(tensor: Any) -> np.ndarray:
        is_half = tensor.element_size() < 4  # NumPy has no bfloat16.
        return (tensor.float() if is_half else tensor).numpy(force=True)

    return jax.tree.map(convert, tensors)


@contextlib.contextmanager
def _evaluating(module: Any) -> Iterator[None]:
    """Puts a module in evaluation mode, and afterwards gives each part its own mode back."""
    parts = module.modules() if is_torch(module) else ()
    training = [part for part in parts if part.training]
    for part in training:
        part.training = False
    try:
        yield
    finally:
        for part in training:
            part.training = True
