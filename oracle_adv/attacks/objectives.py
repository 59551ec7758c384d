"""What an attack maximises.

Throughout, F is the model, G the oracle, x the clean input and d the perturbation.
"""

import abc
import functools
import math
from collections.abc import Callable
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree

from ..core import trees
from ..core.arguments import check_exponent, check_positive
from ..core.batches import as_batch, batch_size
from ..core.measures import relative_error
from ..core.norms import norm
from ..oracles.error_operator import Evaluation, residual, scaled

Scalar = Float[Array, ""]


class AbstractObjective(eqx.Module):
    """The number that an attack maximises for each sample.

    A new objective implements `__call__`, and sets the three attributes below, from which the
    search works out which solves it can skip. [The guide](extending.md#an-objective) has an
    example.

    Attributes:
        needs_target: Whether it reads `current.target`, the oracle's output at the attacked input.
            If not, the search solves only for the model's input, which usually takes no solve.
        needs_clean: Whether it reads `clean`. If not, it gets `None` there.
        stop_gradient: Whether the gradient treats `current.target` as a constant, so that the
            oracle is not differentiated.
    """

    needs_target: eqx.AbstractVar[bool]
    needs_clean: eqx.AbstractVar[bool]
    stop_gradient: eqx.AbstractVar[bool]

    @property
    def power(self) -> float:
        """The raw gradient is that of `value**power / power`. By default the power is 1.

        The built-in objectives return a norm, whose gradient keeps its size however small the
        error is. The paper's raw steps are defined on a power of that norm, such as ||e||^2 / 2.
        """
        return 1

    @abc.abstractmethod
    def __call__(self, current: Evaluation, clean: Evaluation | None) -> Scalar:
        """The value for one sample. JAX must be able to differentiate it.

        Args:
            current: The model's and the oracle's outputs at the attacked input.
            clean: Their outputs at the clean input if `needs_clean`, and otherwise `None`.
        """


class _AbstractDistance(AbstractObjective):
    """The distance from the model's output to a reference."""

    q: float = eqx.field(default=2, static=True, kw_only=True)
    relative: bool = eqx.field(default=False, static=True, kw_only=True)
    loss: Callable[[PyTree, PyTree], Scalar] | None = eqx.field(default=None, kw_only=True)

    def __check_init__(self):
        check_exponent("q", self.q)
        if self.loss is not None and (self.q != 2 or self.relative):
            raise ValueError("`loss` replaces the norm, so it cannot go with `q` or `relative`.")

    @abc.abstractmethod
    def reference(self, current: Evaluation, clean: Evaluation | None) -> PyTree[Array]:
        """What the model's output is compared with."""

    @property
    def power(self) -> float:
        return 1 if self.loss is not None or self.q == math.inf else self.q

    def __call__(self, current: Evaluation, clean: Evaluation | None) -> Scalar:
        reference = self.reference(current, clean)
        # This comes first, since it refuses shapes that a user's loss would broadcast.
        difference = residual(current.prediction, reference, current.scale)
        if self.loss is not None:
            return self.loss(current.prediction, reference)
        distance = norm(difference, self.q)
        if self.relative:
            return relative_error(distance, norm(scaled(reference, current.scale), self.q))
        return distance


class Discrepancy(_AbstractDistance):
    """The true error, ||F(x + d) - G(x + d)||. It is the default objective, and the paper's L3.

    The model F and the oracle G both see the attacked input x + d.

    Attributes:
        stop_gradient: If true, the gradient treats G(x + d) as a constant, as in the paper's
            L3 Stop. That needs no VJP of the oracle, but finds little of what the full gradient
            does. The default is false.
        q: The exponent of the norm, from 1 to `math.inf`. The default is 2.
        relative: Whether to divide by the norm of G(x + d). The default is false.
        loss: A function `loss(prediction, reference)` to use instead of the norm. It gets both
            outputs in physical units, without any `output_scale`. By default there is none.
    """

    stop_gradient: bool = eqx.field(default=False, static=True)
    needs_target: ClassVar[bool] = True
    needs_clean: ClassVar[bool] = False

    def reference(self, current: Evaluation, clean: Evaluation | None) -> PyTree[Array]:
        return current.target


class ModelChange(_AbstractDistance):
    """How far the model's output moves, ||F(x + d) - F(x)||: the paper's L1.

    F is the model, x the clean input and d the perturbation. It needs no solves during the search,
    but it rewards a change that is correct as much as one that is wrong.

    Attributes:
        q: The exponent of the norm, from 1 to `math.inf`. The default is 2.
        relative: Whether to divide by the norm of F(x). The default is false.
        loss: A function `loss(prediction, reference)` to use instead of the norm. By default there
            is none.
    """

    stop_gradient: ClassVar[bool] = False
    needs_target: ClassVar[bool] = False
    needs_clean: ClassVar[bool] = True

    def reference(self, current: Evaluation, clean: Evaluation | None) -> PyTree[Array]:
        assert clean is not None
        return clean.prediction


class FixedTarget(_AbstractDistance):
    """The distance to the clean input's label, ||F(x + d) - G(x)||: the paper's L2.

    F is the model, G the oracle, x the clean input and d the perturbation. It is the usual
    objective for classifiers, whose label does not change with the input. It needs no solves during
    the search.

    Attributes:
        q: The exponent of the norm, from 1 to `math.inf`. The default is 2.
        relative: Whether to divide by the norm of G(x). The default is false.
        loss: A function `loss(prediction, reference)` to use instead of the norm. By default there
            is none.
    """

    stop_gradient: ClassVar[bool] = False
    needs_target: ClassVar[bool] = False
    needs_clean: ClassVar[bool] = True

    def reference(self, current: Evaluation, clean: Evaluation | None) -> PyTree[Array]:
        assert clean is not None
        return clean.target


class NearestTarget(_AbstractDistance):
    """The distance to a stored label, ||F(x + d) - y||: the paper's L2 dictionary.

    F is the model and x + d the attacked input. The label y is that of the stored input nearest to
    x + d, so the search needs no solves.

    Attributes:
        inputs: The dictionary's inputs, with its entries on the leading axis.
        outputs: The oracle's outputs for them.
        q: The exponent of the norm, from 1 to `math.inf`. The default is 2.
        relative: Whether to divide by the norm of y. The default is false.
        loss: A function `loss(prediction, reference)` to use instead of the norm. By default there
            is none.
    """

    inputs: PyTree[Array] = eqx.field(converter=functools.partial(as_batch, name="inputs"))
    outputs: PyTree[Array] = eqx.field(converter=functools.partial(as_batch, name="outputs"))
    stop_gradient: ClassVar[bool] = False
    needs_target: ClassVar[bool] = False
    needs_clean: ClassVar[bool] = False

    def __check_init__(self):
        num_inputs = batch_size(self.inputs, "inputs")
        num_outputs = batch_size(self.outputs, "outputs")
        if num_inputs != num_outputs:
            raise ValueError(f"`inputs` has {num_inputs} entries, but `outputs` has {num_outputs}.")

    def reference(self, current: Evaluation, clean: Evaluation | None) -> PyTree[Array]:
        entry_shape = trees.shapes(trees.take(self.inputs, 0))
        if entry_shape != trees.shapes(current.input):
            raise ValueError(
                f"An entry of `inputs` has shape {entry_shape}, but a sample has "
                f"{trees.shapes(current.input)}."
            )
        point = jax.lax.stop_gradient(trees.flatten(current.input))
        entries = jax.vmap(trees.flatten)(self.inputs).astype(point.dtype)
        return trees.cast(trees.take(self.outputs, _nearest_row(entries, point)), point.dtype)


def _nearest_row(rows: Float[Array, "rows size"], point: Float[Array, " size"]) -> Int[Array, ""]:
    """The index of the row that is nearest to a point.

    The squared distance is |row|^2 - 2 <row, point>, plus a term that all rows share. In that form
    a batch of points takes one matrix product, and no array of all the differences. Centring first
    keeps the two terms from cancelling on data with a large mean.
    """
    centre = rows.mean(axis=0)
    rows = rows - centre[None]
    products = jnp.matmul(rows, point - centre, precision=jax.lax.Precision.HIGHEST)
    return jnp.argmin(jnp.sum(rows**2, axis=1) - 2 * products)


class Residual(AbstractObjective):
    """How badly the model's prediction meets the equations: the paper's physics loss.

    With x the model's input and u its prediction, the value is the q-th root of

        w_pde ||pde(x, u)||^q + w_boundary ||boundary(x, u)||^q + w_initial ||initial(x, u)||^q.

    It needs no solves during the search.

    Attributes:
        pde: A function of (x, u) that returns the equation's residual: a number, an array or a
            pytree of arrays.
        boundary: Such a function for the boundary conditions. By default there is no such term.
        initial: Such a function for the initial condition. By default there is no such term.
        weights: The weights `(w_pde, w_boundary, w_initial)`. By default all are 1.
        q: The exponent of the norm, from 1 to `math.inf`. The default is 2.
    """

    pde: Callable[[PyTree, PyTree], PyTree]
    boundary: Callable[[PyTree, PyTree], PyTree] | None = None
    initial: Callable[[PyTree, PyTree], PyTree] | None = None
    weights: tuple[float, float, float] = eqx.field(default=(1, 1, 1), kw_only=True)
    q: float = eqx.field(default=2, static=True, kw_only=True)
    stop_gradient: ClassVar[bool] = False
    needs_target: ClassVar[bool] = False
    needs_clean: ClassVar[bool] = False

    def __check_init__(self):
        check_exponent("q", self.q)
        if len(self.weights) != 3:
            raise ValueError(f"`weights` must be three numbers, but is {self.weights}.")
        for weight in self.weights:
            check_positive("weights", weight, or_zero=True)

    @property
    def power(self) -> float:
        return 1 if self.q == math.inf else self.q

    def __call__(self, current: Evaluation, clean: Evaluation | None) -> Scalar:
        terms = (self.pde, self.boundary, self.initial)
        weighted_norms = [
            weight ** (1 / self.power) * norm(term(current.model_input, current.prediction), self.q)
            for term, weight in zip(terms, self.weights, strict=True)
            if term is not None
        ]
        return norm(weighted_norms, self.q)


def value_of(
    objective: AbstractObjective, evaluation: Evaluation, clean: Evaluation | None = None
) -> Float[Array, ""]:
    """The objective, in the input's dtype."""
    value = jnp.asarray(objective(evaluation, clean))
    if value.shape != ():
        raise ValueError(f"The objective must be a scalar, but has shape {value.shape}.")
    return value.astype(trees.dtype_of(evaluation.input))
