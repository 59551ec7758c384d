"""What an attack maximises."""

import abc
import math
from collections.abc import Callable
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from ..core import trees
from ..core.arguments import check_exponent, check_positive
from ..core.batches import as_batch, batch_size
from ..core.norms import norm, relative
from ..oracles.error_operator import Evaluation, residual, scaled

Scalar = Float[Array, ""]


class AbstractObjective(eqx.Module):
    """A scalar to maximise, from the evaluations at the current and the clean input.

    Attributes:
        needs_target: Whether it reads `current.target`. If not, the search solves only for the
            model's input, which usually takes no solve at all.
        needs_clean: Whether it reads `clean`. If not, it gets `None` there.
        stop_gradient: Whether the target counts as a constant in the gradient.
    """

    needs_target: eqx.AbstractVar[bool]
    needs_clean: eqx.AbstractVar[bool]
    stop_gradient: eqx.AbstractVar[bool]

    @property
    def power(self) -> float:
        """Raw steps follow the gradient of `value**power / power`.

        Objectives return norms, whose gradients cannot underflow, while the raw rules are defined
        on their powers.
        """
        return 1

    @abc.abstractmethod
    def __call__(self, current: Evaluation, clean: Evaluation | None) -> Scalar:
        """The value for one sample."""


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
        gap = residual(current.prediction, reference, current.scale)
        if self.loss is not None:
            return self.loss(current.prediction, reference)
        if not self.relative:
            return norm(gap, self.q)
        return relative(norm(gap, self.q), norm(scaled(reference, current.scale), self.q))


class Discrepancy(_AbstractDistance):
    """||F(x + d) - G(x + d)||: the true error, and the paper's L3.

    Attributes:
        stop_gradient: If true, the gradient treats the target as a constant (L3 Stop). That needs
            no VJP, but finds little of what the full gradient does.
        q: The output norm, from 1 to infinity.
        relative: Whether to divide by the norm of the reference.
        loss: Instead of the norm, a function `loss(prediction, reference)` in physical units.
    """

    stop_gradient: bool = eqx.field(default=False, static=True)
    needs_target: ClassVar[bool] = True
    needs_clean: ClassVar[bool] = False

    def reference(self, current: Evaluation, clean: Evaluation | None) -> PyTree[Array]:
        return current.target


class ModelChange(_AbstractDistance):
    """||F(x + d) - F(x)||: the paper's L1. It has the keywords of `Discrepancy`."""

    stop_gradient: ClassVar[bool] = False
    needs_target: ClassVar[bool] = False
    needs_clean: ClassVar[bool] = True

    def reference(self, current: Evaluation, clean: Evaluation | None) -> PyTree[Array]:
        assert clean is not None
        return clean.prediction


class FixedTarget(_AbstractDistance):
    """||F(x + d) - G(x)||: the paper's L2. It has the keywords of `Discrepancy`."""

    stop_gradient: ClassVar[bool] = False
    needs_target: ClassVar[bool] = False
    needs_clean: ClassVar[bool] = True

    def reference(self, current: Evaluation, clean: Evaluation | None) -> PyTree[Array]:
        assert clean is not None
        return clean.target


class NearestTarget(_AbstractDistance):
    """||F(x + d) - y||, with y stored for the entry nearest to x + d: the paper's L2 dictionary.

    It has the keywords of `Discrepancy`.

    Attributes:
        inputs: The dictionary's inputs, with entries on the leading axis.
        outputs: Their targets.
    """

    inputs: PyTree[Array] = eqx.field(converter=lambda batch: as_batch(batch, "inputs"))
    outputs: PyTree[Array] = eqx.field(converter=lambda batch: as_batch(batch, "outputs"))
    stop_gradient: ClassVar[bool] = False
    needs_target: ClassVar[bool] = False
    needs_clean: ClassVar[bool] = False

    def __check_init__(self):
        sizes = batch_size(self.inputs, "inputs"), batch_size(self.outputs, "outputs")
        if sizes[0] != sizes[1]:
            raise ValueError(f"`inputs` has {sizes[0]} entries, but `outputs` has {sizes[1]}.")

    def reference(self, current: Evaluation, clean: Evaluation | None) -> PyTree[Array]:
        entry = trees.shapes(trees.take(self.inputs, 0))
        if entry != trees.shapes(current.input):
            raise ValueError(
                f"An entry of `inputs` has shape {entry}, but a sample has "
                f"{trees.shapes(current.input)}."
            )
        x = jax.lax.stop_gradient(trees.flatten(current.input))
        entries = jax.vmap(trees.flatten)(self.inputs).astype(x.dtype)
        # As a matrix product, a batch needs no array of all differences. Centring keeps digits.
        centre = entries.mean(axis=0)
        entries, x = entries - centre[None], x - centre
        overlap = jnp.matmul(entries, x, precision=jax.lax.Precision.HIGHEST)
        nearest = jnp.argmin(jnp.sum(entries**2, axis=1) - 2 * overlap)
        return trees.cast(trees.take(self.outputs, nearest), x.dtype)


class Residual(AbstractObjective):
    """How badly the prediction u meets the equations: the paper's physics loss.

    The value is (w_pde ||pde(x, u)||^q + w_boundary ||boundary(x, u)||^q + w_initial
    ||initial(x, u)||^q)^(1/q), where x is the model's input.

    Attributes:
        pde: A function of (x, u) that returns the residual: a number, an array or a pytree.
        boundary: The same for the boundary conditions, or `None`.
        initial: The same for the initial condition, or `None`.
        weights: For the three terms.
        q: The norm, from 1 to infinity.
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
        check_positive("weights", self.weights, or_zero=True)  # pyright: ignore
        if len(self.weights) != 3:
            raise ValueError(f"`weights` must be three numbers, but is {self.weights}.")

    @property
    def power(self) -> float:
        return 1 if self.q == math.inf else self.q

    def __call__(self, current: Evaluation, clean: Evaluation | None) -> Scalar:
        terms = zip((self.pde, self.boundary, self.initial), self.weights, strict=True)
        sizes = [
            weight ** (1 / self.power) * norm(term(current.model_input, current.prediction), self.q)
            for term, weight in terms
            if term is not None
        ]
        return norm(sizes, self.q)
