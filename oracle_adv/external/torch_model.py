"""A PyTorch module as a JAX callable."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, PyTree

from ..core import trees
from ..core.batches import finite_rows
from ..core.errors import Argument, ArgumentError
from ..oracles.bridges import AbstractBridgedModel
from ..oracles.protocol import AbstractOracle, prepare
from .calls import Caller
from .host import Batch, Host, Mask, Request, Statuses
from .model import made_up
from .oracle import ExternalOracle
from .torch_autograd import Autograd, Graph
from .torch_calls import TorchCall
from .torch_checks import Faults, Trial
from .workers import Functions, InThisThread


class TorchModel(AbstractBridgedModel):
    """Runs a PyTorch module for attacks, metrics and training, with its own autograd.

    The module runs in evaluation mode, on its own device and in its own dtype, with the weights
    that it has at that moment. Its mode and its `.grad`s are left as they were, and
    [`train`][oracle_adv.train] works on a copy.

    It is tested on its first input. A module that is random, or that mixes the samples of a batch,
    is refused. If autograd's derivative is missing or wrong, a warning says so, and attacks and
    metrics use finite differences.

    Example:
        ```python
        import torch

        network = torch.nn.Conv1d(1, 1, kernel_size=3, padding=1)  # It takes (batch, 1, points).
        model = oa.TorchModel(network, add_channel=True)  # It takes (points,).
        x = jnp.linspace(0, 1, 16)
        print(model(x).shape)  # -> (16,)
        print(jax.grad(lambda x: model(x).sum())(x).shape)  # -> (16,)
        ```

    Args:
        module: A module, one of its methods or a function, from a batch of tensors to a batch of
            tensors. One sample here is what follows its batch axis. A function cannot be trained.
        add_channel: Whether the module has a channel axis of length 1, after the batch axis of its
            input and output, that your samples lack. The default is false.
        args: Further positional arguments, which follow the input and are the same in every call.
            By default there are none.
        kwargs: Further keyword arguments, the same in every call. By default there are none.
        unpack: Whether an input that is a dictionary is passed as keywords, and one that is a
            tuple as several arguments. By default it is passed as one argument.
        output: The key or the index of the prediction in the module's result, or a list of keys.
            By default the whole result is the prediction.
        processor: A `DataProcessor` of `neuraloperator`, to apply before and after the module. By
            default there is none.
        batched: Whether the module may be given many samples at once, as by default. Otherwise
            each sample is a batch of one.
    """

    bridge: "_Bridge"

    def __init__(
        self,
        module: Callable,
        *,
        add_channel: bool = False,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        unpack: bool = False,
        output: str | int | list[str] | None = None,
        processor: Any = None,
        batched: bool = True,
    ):
        if not callable(module):
            raise TypeError(f"`module` must be callable, but is a {type(module).__name__}.")
        if not isinstance(args, tuple | list):
            raise TypeError(f"`args` must be a tuple, but is a {type(args).__name__}.")
        call = TorchCall(
            module=module,
            add_channel=add_channel,
            args=tuple(args),
            kwargs=dict(kwargs or {}),
            unpack=unpack,
            output=output,
            processor=processor,
            batched=batched,
        )
        self.bridge = _Bridge(call)

    @property
    def module(self) -> Any:
        """The module, the method or the function that this model runs."""
        return self.bridge.host.autograd.call.module

    @property
    def is_tested(self) -> bool:
        return self.bridge.host.is_tested

    @property
    def has_vjp(self) -> bool:
        return self.bridge.host.faults.vjp is None

    @property
    def has_jvp(self) -> bool:
        return self.bridge.host.faults.jvp is None

    def __call__(self, x: PyTree[Array]) -> PyTree[Array]:
        """The prediction for one sample. It composes with `jit`, `vmap`, `grad` and `jvp`."""
        return self.bridge(x)


def autograd_of(model: TorchModel) -> Autograd:
    """What runs the model's module."""
    return model.bridge.host.autograd


def copy_of(model: TorchModel) -> TorchModel:
    """A model that runs a copy of this one's network."""
    return TorchModel(**vars(autograd_of(model).call.copy()))


class _TestingHost(Host):
    """Tests the module on its first input, and gives no derivative that failed the test."""

    def __init__(self, autograd: Autograd):
        functions = Functions(autograd.forward, autograd.record, self._vjp, self._jvp)
        super().__init__(Caller(InThisThread(functions), batched=True, dtype=None), memory=None)
        self.autograd = autograd
        self.is_tested = False
        self.faults = Faults()

    def answer(
        self, request: Request, wanted: Mask, xs: Batch, *more: Batch, **keywords: Any
    ) -> tuple[Batch, Statuses]:
        with self._lock:
            if not self.is_tested:
                rows = np.flatnonzero(wanted & finite_rows(xs))
                x = next(filter(self._works_on, (trees.take(xs, [row]) for row in rows)), None)
                if x is not None:
                    self._test(x)
        return super().answer(request, wanted, xs, *more, **keywords)

    def _works_on(self, x: Batch) -> bool:
        try:
            return bool(finite_rows(self.autograd.forward(x)).all())
        except Exception:  # The call that follows reports it, as that sample's failure.
            return False

    def _test(self, x: Batch) -> None:
        trial = Trial(self.autograd, x)
        with np.errstate(all="ignore"):  # What is not finite compares as false, and proves nothing.
            trial.require_function_of_one_sample()
            self.faults = trial.find_faults()
        self.is_tested = True
        if self.faults.vjp is not None:
            warnings.warn(
                f"Attacks and metrics use finite differences for this PyTorch model, because "
                f"{self.faults.vjp}.",
                stacklevel=1,
            )
        elif self.faults.jvp is not None:
            warnings.warn(
                f"Singular values and operator norms use finite differences for this PyTorch "
                f"model, because {self.faults.jvp}.",
                stacklevel=1,
            )

    def _vjp(self, x: Batch, w: Batch, graph: Graph) -> Batch:
        if self.faults.vjp is not None:
            raise NotImplementedError(f"The PyTorch model has no VJP, because {self.faults.vjp}.")
        return self.autograd.vjp(x, w, graph)

    def _jvp(self, x: Batch, v: Batch, graph: Graph) -> Batch:
        if self.faults.jvp is not None:
            raise NotImplementedError(f"The PyTorch model has no JVP, because {self.faults.jvp}.")
        return self.autograd.jvp(x, v, graph)


class _Bridge(ExternalOracle):
    """The module as a batched solver, whose recorded state is its autograd graph."""

    host: _TestingHost

    def __init__(self, call: TorchCall):
        autograd = Autograd(call)
        super().__init__(autograd.forward, batched=True)
        self.host = _TestingHost(autograd)

    def output_like(self, x: PyTree[Array]) -> PyTree:
        """Unlike a solver, a model can be asked for any input. Its errors then surface here."""
        if self.host.known_output(x) is None:
            self.host.note_output(x, trees.take(self._output_for_ones(x), 0))
        return self.host.known_output(x)

    def _output_for_ones(self, x: PyTree[Array]) -> PyTree[np.ndarray]:
        ones = trees.stack([jax.tree.map(made_up, x)])
        try:
            output = self.host.autograd.forward(ones)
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


@prepare.register
def _prepare_bridge(bridge: _Bridge, xs: PyTree[Array]) -> AbstractOracle:
    return bridge


class _ModuleError(ArgumentError, RuntimeError):
    """The module raised on an input of the samples' shape."""
