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
from ..oracles import tasks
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
        solver_mask: The oracle's own mask, which holds as well.
        name: What to call an output that is one array.
    """

    measure: Choices
    mask: PyTree
    weights: PyTree
    scale: PyTree
    solver_mask: PyTree = None
    name: str = "output"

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
        factors = [
            per_entry(setting, like, name)
            for name, setting in (
                ("output_mask", self.mask),
                ("output_mask", self.solver_mask),
                ("output_weights", self.weights),
            )
            if setting is not None
        ]
        weights = None
        if factors:
            weights = jax.tree.map(lambda *leaves: np.prod(leaves, axis=0, dtype=float), *factors)
        measure = fit_measure(
            targets,
            self.measure,
            weights=weights,
            output_scale=scale,
            grid_axes=grid_axes,
            root=self.name,
        )
        if weights is None:
            return measure, scale
        weighted_scale = jax.tree.map(_scale_for_weights, weights)
        if scale is not None:
            weighted_scale = jax.tree.map(np.multiply, weighted_scale, scale)
        return measure, weighted_scale

    def excuse(self, model: Callable) -> Callable:
        """The model, excused for whatever it returns outside the masks."""
        return _masked_model(_masked_model(model, self.solver_mask), self.mask)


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


def _masked_model(model: Callable, mask: PyTree) -> Callable:
    if isinstance(model, AbstractOracle):
        return masked_oracle(model, mask)
    check_model(model)
    return model if mask is None else _Filled(inference(model), trees.parameters(mask))


def masked_oracle(oracle: AbstractOracle, mask: PyTree) -> AbstractOracle:
    """The oracle, excused for returning NaN outside the mask, as an ocean model does on land."""
    if mask is None or tasks.output_mask_of(oracle) is not None:
        return oracle
    if not isinstance(oracle, FunctionOracle):
        return tasks.with_output_mask(oracle, mask)

    def filled(function: Callable | None) -> Callable | None:
        return function and _Filled(function, trees.parameters(mask), oracle.has_status)

    return trees.replace(
        oracle, function=filled(oracle.function), forward_function=filled(oracle.forward_function)
    )
