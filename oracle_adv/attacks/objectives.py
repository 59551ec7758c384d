"""What an attack maximises."""

import abc
import math
from collections.abc import Callable
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from .. import trees
from ..checks import check_exponent
from ..error import Evaluation, residual
from ..norms import norm, relative

Scalar = Float[Array, ""]


class AbstractObjective(eqx.Module):
    """A scalar to maximise, from the evaluations at the current and the clean input.

    Attributes:
        needs_target: Whether it reads `current.target`. If not, the search solves only for the
            model's input, which usually takes no solve at all.
        needs_clean: Whether it reads `clean`. If not, it gets `None` there.
        stop_gradient: Whether the target counts as a constant in the gradient.
        power: Raw steps follow the gradient of `value**power / power`. Objectives return norms,
            whose gradients cannot underflow, while the raw rules are defined on their powers.
    """

    needs_target: eqx.AbstractVar[bool]
    needs_clean: eqx.AbstractVar[bool]
    stop_gradient: eqx.AbstractVar[bool]
    power: eqx.AbstractVar[float]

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
        zero = jax.tree.map(jnp.zeros_like, reference)
        return relative(norm(gap, self.q), norm(residual(reference, zero, current.scale), self.q))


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
