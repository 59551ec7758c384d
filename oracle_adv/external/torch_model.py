"""A PyTorch module as a JAX callable."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, PyTree

from ..core import trees
from ..core.extras import require_extra
from .host import Functions
from .oracle import ExternalOracle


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
    def __init__(self, runner: "_Runner"):
        super().__init__(runner.forward, batched=True)
        self.host.functions = Functions(runner.forward, runner.record, runner.vjp, runner.jvp)

    def prepare(self, xs: PyTree[Array]) -> int:
        return 1

    def output_like(self, x: PyTree[Array]) -> PyTree:
        """Unlike a solver, a model can be asked for any input: its errors then surface here."""
        shapes = str(trees.shapes(x))
        if shapes not in self.host.outputs:
            ones = jax.tree.map(lambda a: np.ones((1, *a.shape), a.dtype), x)
            try:
                output = self.host.functions.forward(ones)
            except RuntimeError as error:
                raise RuntimeError(
                    f"The PyTorch module failed on a batch of shape {trees.shapes(ones)}: {error}. "
                    "If it needs a channel axis, pass `add_channel=True`."
                ) from error
            if any(np.shape(leaf)[:1] != (1,) for leaf in jax.tree.leaves(output)):
                raise ValueError(
                    f"For a batch of one the module returns shape {trees.shapes(output)}, which "
                    "has lost the batch axis. Look for a `squeeze()` with no `dim`."
                )
            self.host.outputs[shapes] = trees.take(output, 0)
        return self.host.outputs[shapes]


class _Runner:
    """The module's forward pass and derivatives, on NumPy batches."""

    def __init__(self, module: Any, add_channel: bool):
        self.torch = require_extra("torch", "torch", "`TorchModel`")
        self.module, self.add_channel = module, add_channel

    def forward(self, x: PyTree) -> PyTree:
        with self.torch.no_grad():
            return _to_numpy(self._run(self._tensors(x)))

    def record(self, x: PyTree) -> tuple[PyTree, tuple[PyTree, PyTree]]:
        with self.torch.inference_mode(False), self.torch.enable_grad():
            inputs = jax.tree.map(lambda a: a.requires_grad_(), self._tensors(x))
            outputs = self._run(inputs)
        return _to_numpy(outputs), (inputs, outputs)

    def vjp(self, _: PyTree, w: PyTree, state: tuple[PyTree, PyTree]) -> PyTree:
        inputs, outputs = state
        return _to_numpy(self._pull(outputs, inputs, self._like(w, outputs)))

    def jvp(self, _: PyTree, v: PyTree, state: tuple[PyTree, PyTree]) -> PyTree:
        """The VJP of the VJP, which more of PyTorch's operations support than forward mode."""
        inputs, outputs = state
        with self.torch.inference_mode(False), self.torch.enable_grad():
            w = jax.tree.map(lambda a: self.torch.zeros_like(a, requires_grad=True), outputs)
            gradient = self._pull(outputs, inputs, w, create_graph=True)
        return _to_numpy(self._pull(gradient, w, self._like(v, gradient)))

    def _pull(self, outputs: PyTree, inputs: PyTree, w: PyTree, **options: bool) -> PyTree:
        pairs = zip(jax.tree.leaves(outputs), jax.tree.leaves(w), strict=True)
        if not (pairs := [(y, weight) for y, weight in pairs if y.requires_grad]):
            return jax.tree.map(self.torch.zeros_like, inputs)
        (ys, weights), (leaves, structure) = zip(*pairs, strict=True), jax.tree.flatten(inputs)
        grad = functools.partial(self.torch.autograd.grad, retain_graph=True, **options)
        return structure.unflatten(grad(ys, leaves, weights, materialize_grads=True))

    def _like(self, arrays: PyTree, tensors: PyTree) -> PyTree:
        return jax.tree.map(lambda a, like: self.torch.from_numpy(a).to(like), arrays, tensors)

    def _tensors(self, x: PyTree) -> PyTree:
        weights = getattr(self.module, "parameters", tuple)()
        like = next((weight for weight in weights if weight.is_floating_point()), None)
        tensors = jax.tree.map(self.torch.from_numpy, x)
        return tensors if like is None else jax.tree.map(lambda a: a.to(like), tensors)

    def _run(self, inputs: PyTree) -> PyTree:
        # A copy, because a module may work in place.
        inputs = jax.tree.map(lambda a: (a[:, None] if self.add_channel else a).clone(), inputs)
        with _evaluating(self.module):
            outputs = self.module(inputs)
        drop = lambda a: a.squeeze(1) if self.add_channel and a.ndim > 1 else a
        return jax.tree.map(drop, outputs)


def _to_numpy(tensors: PyTree) -> PyTree:
    wide = lambda a: a.float() if a.element_size() < 4 else a  # NumPy has no bfloat16.
    return jax.tree.map(lambda a: wide(a).numpy(force=True), tensors)


@contextlib.contextmanager
def _evaluating(module: Any) -> Iterator[None]:
    training = [part for part in getattr(module, "modules", tuple)() if part.training]
    for part in training:
        part.training = False
    try:
        yield
    finally:
        for part in training:
            part.training = True
