"""A model outside JAX that has no derivatives, such as one from scikit-learn."""

from collections.abc import Callable

import jax
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, PyTree

from ..core import integers, trees
from ..core.errors import Argument, ArgumentError
from ..core.frameworks import is_torch
from ..oracles.bridges import AbstractBridgedModel
from ..oracles.protocol import AbstractOracle, prepare
from .calls import Caller
from .host import Host
from .oracle import ExternalOracle
from .outputs import split_result


class ExternalModel(ExternalOracle, AbstractBridgedModel):
    """Makes a NumPy or scikit-learn `predict` a model for attacks, metrics and audits.

    It has no derivatives, so [`attack`][oracle_adv.attack] estimates them. A decision tree has no
    slope to estimate, so search one with [`guided_attack`][oracle_adv.guided_attack] or
    [`audit`][oracle_adv.audit]. The calls of `predict` never count as solves, and its predictions
    are not remembered, so you may refit it between calls. The library cannot train it.

    Example:
        ```python
        from sklearn.linear_model import LinearRegression

        inputs = np.random.default_rng(0).normal(size=(20, 2))
        estimator = LinearRegression().fit(inputs, inputs.sum(axis=1))
        model = oa.ExternalModel(estimator.predict, batched=True)
        print(f"{model(np.array([1.0, 2.0])):.3f}")  # -> 3.000
        ```

    Args:
        predict: From one input to one output. Each is an array, or a pytree of arrays.
        batched: Whether `predict` takes and returns a leading batch axis of any length, as in
            scikit-learn. That is much faster. The default is false.
        dtype: What `predict` is given, such as `np.float64`; by default the input's own.
        noise: The relative noise of its output beyond rounding. It sets the steps of finite
            differences. The default is 0.
    """

    def __init__(
        self,
        predict: Callable,
        *,
        batched: bool = False,
        dtype: DTypeLike | None = None,
        noise: float = 0.0,
    ):
        if is_torch(predict):
            raise TypeError("`predict` is a PyTorch module. Use `TorchModel(module)` instead.")
        if not callable(predict):
            raise TypeError(
                f"`predict` must be callable, but is a {type(predict).__name__}. For a "
                "scikit-learn estimator, use `ExternalModel(estimator.predict, batched=True)`."
            )
        super().__init__(predict, batched=batched, dtype=dtype, noise=noise)
        self.host = Host(self.host.caller, memory=None, noise=noise)

    @property
    def is_tested(self) -> bool:
        """Its lack of derivatives needs no test, and passes to any model that it is a part of."""
        return True

    def output_like(self, x: PyTree[Array]) -> PyTree:
        """Unlike a solver, a model is cheap, so it can be tried on a made-up input of any shape."""
        if self.host.known_output(x) is None:
            self._try_on(jax.tree.map(made_up, x))
        return self.host.known_output(x)

    def _try_on(self, x: PyTree[np.ndarray]) -> None:
        """Learns the shape of the output. A mistake in how `predict` is called surfaces here."""
        self.host.note_output(x, _predict_one(self.host.caller, x))


@prepare.register
def _prepare_model(model: ExternalModel, xs: PyTree[Array]) -> AbstractOracle:
    if trees.is_concrete(xs):
        model._try_on(trees.take(jax.device_get(xs), 0))
    return model


def made_up(leaf: Array) -> np.ndarray:
    """Ones, or for integers zeros, since that is a valid index into anything."""
    return np.full(leaf.shape, 0 if integers.is_integer(leaf) else 1, leaf.dtype)


def _predict_one(caller: Caller, x: PyTree[np.ndarray]) -> PyTree[np.ndarray]:
    given = caller.outward([x])
    predict = caller.workers.functions.forward
    assert predict is not None
    try:
        output = predict(given)
    except Exception as error:
        kind, other = ("a batch", "one sample") if caller.batched else ("one sample", "a batch")
        raise ArgumentError(
            f"`predict` failed on {kind} of shape {trees.shapes(given)}. ",
            f"If it takes {other}, pass ",
            Argument("batched", not caller.batched),
            f". It raised {type(error).__name__}: {error}",
        ) from error
    try:
        (output,) = split_result(output, 1, batched=caller.batched)
    except Exception as error:
        raise ValueError(f"The output of `predict` cannot be used: {error}") from error
    return output
