"""How a batch reaches a PyTorch module, and which part of its result is the prediction."""

import contextlib
import copy
import dataclasses
import inspect
import itertools
from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
import numpy as np
from jaxtyping import PyTree

from ..core import trees
from ..core.errors import Argument, ArgumentError
from ..core.frameworks import is_torch
from .torch_modes import evaluating, import_torch, uncompiled


@dataclasses.dataclass(frozen=True, eq=False)
class TorchCall:
    """The arguments of a `TorchModel`, which describes them, as a function on tensors."""

    module: Callable
    add_channel: bool
    args: tuple
    kwargs: dict[str, Any]
    unpack: bool
    output: str | int | list[str] | None
    processor: Any
    batched: bool

    @property
    def network(self) -> Any:
        """The module, or the one whose method is called. For a plain function it is `None`."""
        owner = self.module.__self__ if inspect.ismethod(self.module) else self.module
        return owner if is_torch(owner) else None

    def copy(self) -> Self:
        """The same call of a copy of the network."""
        torch = import_torch()
        # `deepcopy` refuses tensors that a layer has computed and kept, as `weight_norm` does.
        replacements = {
            id(value): value.detach().clone()
            for part in self.network.modules()
            for value in vars(part).values()
            if torch.is_tensor(value) and not value.is_leaf
        }
        return copy.deepcopy(self, replacements)

    def tensors(self, x: PyTree[np.ndarray]) -> PyTree:
        """A batch as the module reads it: a copy, on the device and in the dtype of its weights."""
        torch, like = import_torch(), self._first_weight()

        def convert(array: np.ndarray) -> Any:
            tensor = torch.from_numpy(np.array(array[:, None] if self.add_channel else array))
            if array.dtype == np.int32:  # JAX has narrowed PyTorch's type for indices.
                tensor = tensor.long()
            if like is None:
                return tensor
            return tensor.to(like if tensor.is_floating_point() else like.device)

        return jax.tree.map(convert, x)

    def __call__(self, inputs: PyTree) -> PyTree:
        """The predictions for a batch from `tensors`, made in evaluation mode."""
        known = [module for module in (self.network, self.processor) if is_torch(module)]
        with uncompiled(), evaluating(known, also_others=self.network is None), self._kernels():
            if self.batched:
                return self._predict(inputs)
            rows = range(len(jax.tree.leaves(inputs)[0]))
            outputs = [self._predict(_copy_of_row(inputs, row)) for row in rows]
        return jax.tree.map(lambda *parts: import_torch().cat(parts), *outputs)

    def _first_weight(self) -> Any:
        if self.network is None:
            return None
        weights = itertools.chain(self.network.parameters(), self.network.buffers())
        return next((weight for weight in weights if weight.is_floating_point()), None)

    def _kernels(self) -> contextlib.AbstractContextManager:
        """Avoids cuDNN for recurrent layers, which it cannot differentiate in evaluation mode."""
        torch = import_torch()
        if self.network is None or not torch.is_grad_enabled():
            return contextlib.nullcontext()
        if any(isinstance(part, torch.nn.RNNBase) for part in self.network.modules()):
            return torch.backends.cudnn.flags(enabled=False)
        return contextlib.nullcontext()

    def _predict(self, inputs: PyTree) -> PyTree:
        if self.processor is not None:
            result = self._through_processor(inputs)
        elif not self.unpack:
            result = self.module(inputs, *self.args, **self.kwargs)
        elif isinstance(inputs, Mapping):
            result = self.module(*self.args, **inputs, **self.kwargs)
        elif isinstance(inputs, tuple | list):
            result = self.module(*inputs, *self.args, **self.kwargs)
        else:
            raise ArgumentError(
                Argument("unpack", True), " needs inputs that are a dictionary or a tuple."
            )
        return jax.tree.map(self._own_output, self._select(result))

    def _through_processor(self, inputs: PyTree) -> Any:
        """Does what the `Trainer` of `neuraloperator` does to evaluate a batch."""
        batch = dict(inputs) if isinstance(inputs, Mapping) else {"x": inputs}
        has_target = "y" in batch
        # A processor expects a target too, but does not use it for the prediction.
        batch.setdefault("y", import_torch().zeros_like(jax.tree.leaves(inputs)[0]))
        batch = self.processor.preprocess(batch)
        keywords = {name: value for name, value in batch.items() if has_target or name != "y"}
        result = self.module(*self.args, **keywords, **self.kwargs)
        result, _ = self.processor.postprocess(result, batch)
        return result

    def _select(self, result: Any) -> PyTree:
        if self.output is None:
            return dict(result) if isinstance(result, Mapping) else result
        entries: dict[Any, Any] = {}
        if isinstance(result, Mapping):
            entries = dict(result)
        elif isinstance(result, tuple | list):
            entries = dict(enumerate(result))
        wanted = self.output if isinstance(self.output, list) else [self.output]
        if any(name not in entries for name in wanted):
            raise ArgumentError(
                Argument("output", self.output),
                f" is not in the module's result, a {type(result).__name__} with the entries "
                f"{list(entries)}.",
            )
        if isinstance(self.output, list):
            return {name: entries[name] for name in self.output}
        return entries[self.output]

    def _own_output(self, tensor: Any) -> Any:
        if not import_torch().is_tensor(tensor):
            raise ArgumentError(
                f"The module's result holds a {type(tensor).__name__}, which is not a tensor. "
                "Choose the prediction with ",
                Argument("output"),
                ".",
            )
        return tensor.squeeze(1) if self.add_channel and tensor.ndim > 1 else tensor


def _copy_of_row(tensors: PyTree, row: int) -> PyTree:
    """A batch of one. It is a copy, because a module may work in place."""
    return jax.tree.map(lambda tensor: tensor.clone(), trees.take(tensors, slice(row, row + 1)))


def to_numpy(tensors: PyTree) -> PyTree[np.ndarray]:
    """Tensors as arrays on the host, which may share their memory."""

    def convert(tensor: Any) -> np.ndarray:
        is_half = tensor.is_floating_point() and tensor.element_size() < 4
        return (tensor.float() if is_half else tensor).numpy(force=True)  # NumPy has no bfloat16.

    return jax.tree.map(convert, tensors)


def like_tensors(arrays: PyTree[np.ndarray], tensors: PyTree) -> PyTree:
    """Copies of arrays, with the shapes, dtypes and devices of these tensors."""

    def convert(array: np.ndarray, like: Any) -> Any:
        return import_torch().from_numpy(np.array(array)).to(like).reshape(like.shape)

    return jax.tree.map(convert, arrays, tensors)
