"""A PyTorch module's values and derivatives, on NumPy batches."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree

from .torch_calls import TorchCall, like_tensors, to_numpy
from .torch_modes import import_torch

Batch = PyTree[np.ndarray]


class Graph(NamedTuple):
    """The tensors at the two ends of an autograd graph."""

    inputs: PyTree
    outputs: PyTree


class Autograd:
    """Runs a module in the cheapest way that works for it, and remembers which that is.

    Attributes:
        call: The module and its arguments.
        needs_graph: Whether it fails under `no_grad`, as a potential does that takes its forces
            from autograd.
        needs_leaves: Whether it sets `requires_grad` on its input, which only a leaf allows.
        needs_plain_kernels: Whether a JVP must avoid the fused kernels of attention.
    """

    def __init__(self, call: TorchCall):
        self.torch = import_torch()
        self.call = call
        self.needs_graph = False
        self.needs_leaves = False
        self.needs_plain_kernels = False

    def forward(self, x: Batch) -> Batch:
        """The predictions."""
        if self.needs_graph:
            return self.record(x)[0]
        try:
            with self.torch.no_grad():
                return to_numpy(self.call(self.call.tensors(x)))
        except RuntimeError:
            with contextlib.suppress(RuntimeError):
                outputs, _ = self.record(x)
                self.needs_graph = True
                return outputs
            raise

    def record(self, x: Batch) -> tuple[Batch, Graph]:
        """The predictions, and the graph from which their derivatives are taken."""
        try:
            return self._record(x, on_leaves=self.needs_leaves)
        except RuntimeError:
            with contextlib.suppress(RuntimeError):
                recorded = self._record(x, on_leaves=True)
                self.needs_leaves = True
                return recorded
            raise

    def vjp(self, x: Batch, w: Batch, graph: Graph) -> Batch:
        """J^T w."""
        gradient = to_numpy(self.pull_back(graph, like_tensors(w, graph.outputs)))
        return jax.tree.map(lambda leaf, like: leaf.reshape(like.shape), gradient, x)

    def jvp(self, x: Batch, v: Batch, graph: Graph) -> Batch:
        """J v as the VJP of the VJP, which more of PyTorch's operations have than forward mode."""
        if self.needs_plain_kernels:
            from torch.nn.attention import SDPBackend, sdpa_kernel

            with sdpa_kernel(SDPBackend.MATH):
                _, graph = self.record(x)
        with self._tracking():
            w = jax.tree.map(lambda y: _track(self._zeros_like(y)), graph.outputs)
            gradient = self.pull_back(graph, w, create_graph=True)
        transposed = Graph(inputs=w, outputs=gradient)
        return to_numpy(self.pull_back(transposed, like_tensors(v, gradient)))

    def pull_back(self, graph: Graph, w: PyTree, *, create_graph: bool = False) -> PyTree:
        """The gradient of the graph's inputs, given that of its outputs. No `.grad` changes."""
        pairs = zip(jax.tree.leaves(graph.outputs), jax.tree.leaves(w), strict=True)
        differentiable = [(output, weight) for output, weight in pairs if output.requires_grad]
        if not differentiable:
            return jax.tree.map(self._zeros_like, graph.inputs)
        outputs, weights = zip(*differentiable, strict=True)
        inputs, structure = jax.tree.flatten(graph.inputs)
        gradients = self.torch.autograd.grad(
            outputs,
            [tensor for tensor in inputs if _is_inexact(tensor)],
            weights,
            retain_graph=True,
            create_graph=create_graph,
            materialize_grads=True,
        )
        remaining = iter(gradients)
        return structure.unflatten(
            next(remaining) if _is_inexact(tensor) else self._zeros_like(tensor)
            for tensor in inputs
        )

    def _record(self, x: Batch, *, on_leaves: bool) -> tuple[Batch, Graph]:
        with self._tracking():
            inputs = jax.tree.map(_track, self.call.tensors(x))
            # A module may work in place, which a leaf does not allow.
            outputs = self.call(inputs if on_leaves else jax.tree.map(self.torch.clone, inputs))
        return to_numpy(outputs), Graph(inputs, outputs)

    @contextlib.contextmanager
    def _tracking(self) -> Iterator[None]:
        with self.torch.inference_mode(False), self.torch.enable_grad():
            yield

    def _zeros_like(self, tensor: Any) -> Any:
        """A gradient of zero, which is floating-point for an integer tensor too."""
        return self.torch.zeros_like(tensor if _is_inexact(tensor) else tensor.float())


def _is_inexact(tensor: Any) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _track(tensor: Any) -> Any:
    return tensor.requires_grad_(tensor.is_floating_point())
