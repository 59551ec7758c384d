"""The user's word on the outputs: which entries count, how much, and in which measure."""

import dataclasses
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from ..core import trees
from ..core.arguments import check_positive
from ..core.errors import Argument, ArgumentError
from ..core.frameworks import check_model, inference
from ..core.output_errors import Choices, Measure, check_measure, fit_measure, per_entry
from ..oracles.function import FunctionOracle
from ..oracles.protocol import AbstractOracle


@dataclasses.dataclass(frozen=True)
class OutputOptions:
    """The arguments of `audit` that say how to judge the outputs.

    Attributes:
        measure: What each output is judged against.
        mask: True for the entries that count.
        weights: How much each entry counts.
        scale: Divides each entry first.
    """

    measure: Choices
    mask: PyTree
    weights: PyTree
    scale: PyTree

    def __post_init__(self):
        check_measure(self.measure)
        for leaf in jax.tree.leaves(trees.parameters(self.mask)):
            if not np.isin(leaf, (0, 1)).all():
                raise ArgumentError(Argument("output_mask"), " must hold only True and False.")
        for leaf in jax.tree.leaves(trees.parameters(self.weights)):
            check_positive("output_weights", leaf, or_zero=True)
        for leaf in jax.tree.leaves(trees.parameters(self.scale)):
            check_positive("output_scale", leaf)

    def fit(self, targets: PyTree[np.ndarray], *, grid_axes: int) -> tuple[Measure, PyTree]:
        """The measure for these clean targets, and an `output_scale` for the plain 2-norms.

        That scale holds the mask and the weights too, so that every figure honours them.
        """
        like = trees.take(targets, 0)
        scale = None if self.scale is None else per_entry(self.scale, like, "output_scale")
        if self.mask is None and self.weights is None:
            return fit_measure(
                targets, self.measure, output_scale=scale, grid_axes=grid_axes
            ), scale

        weights = jax.tree.map(
            np.multiply,
            per_entry(1 if self.mask is None else self.mask, like, "output_mask"),
            per_entry(1 if self.weights is None else self.weights, like, "output_weights"),
        )
        measure = fit_measure(
            targets, self.measure, weights=weights, output_scale=scale, grid_axes=grid_axes
        )
        weighted_scale = jax.tree.map(_scale_for_weights, weights)
        if scale is not None:
            weighted_scale = jax.tree.map(np.multiply, weighted_scale, scale)
        return measure, weighted_scale


def _scale_for_weights(weights: np.ndarray) -> np.ndarray:
    """The divisors that turn a plain 2-norm into a weighted one. Equal weights give 1."""
    counted = weights > 0
    mean = weights[counted].mean() if counted.any() else 1
    return np.where(counted, np.sqrt(mean / np.where(counted, weights, 1)), np.inf)


class _Filled(eqx.Module):
    """A function that may return NaN or infinity outside a mask. Those entries become zero."""

    function: Callable
    mask: PyTree
    has_status: bool = eqx.field(static=True, default=False)

    def __call__(self, x: PyTree[Array]) -> PyTree[Array]:
        def fill(values: Array, counts: Array) -> Array:
            return jnp.where((counts != 0) | jnp.isfinite(values), values, 0)

        result = self.function(x)
        output = jax.tree.map(jnp.asarray, result[0] if self.has_status else result)
        output = jax.tree.map(fill, output, trees.broadcast_like(self.mask, output, "output_mask"))
        return (output, result[1]) if self.has_status else output


def masked_model(model: Callable, mask: PyTree) -> Callable:
    """The model, excused for whatever it returns outside the mask."""
    if isinstance(model, AbstractOracle):
        return masked_oracle(model, mask)
    check_model(model)
    return model if mask is None else _Filled(inference(model), trees.parameters(mask))


def masked_oracle(oracle: AbstractOracle, mask: PyTree) -> AbstractOracle:
    """The oracle, excused for returning NaN outside the mask, as an ocean model does on land."""
    if mask is None or not isinstance(oracle, FunctionOracle):
        return oracle

    def filled(function: Callable | None) -> Callable | None:
        return function and _Filled(function, trees.parameters(mask), oracle.has_status)

    return trees.replace(
        oracle, function=filled(oracle.function), forward_function=filled(oracle.forward_function)
    )
