"""Step rules that remember earlier gradients."""

from typing import ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PRNGKeyArray

from ..constraints.protocol import Region, Scalar, Vector
from ..core import trees
from ..core.norms import nonzero
from .rules import AbstractRule, Probe, check_step_size


class Adam(AbstractRule):
    """Takes steps of a fixed size along Adam's direction: the paper's Algorithm 7.

    Adam is given the raw gradient: that of ||e||^q / q, for the error e and the objective's
    exponent q. The attack returns its last point.

    Attributes:
        step_size: The norm of each step, in the units of the radius.
        b1: The decay of the running mean of the gradient. The default is 0.9.
        b2: The decay of the running mean of its square. The default is 0.999.
        eps: Is added to the root of that mean square, in the units of the raw gradient. The
            default is 1e-8.
    """

    step_size: Float[Array, ""] = eqx.field(converter=trees.parameter)
    b1: float = 0.9
    b2: float = 0.999
    eps: float = 1e-8
    returns_best: ClassVar[bool] = False

    def __check_init__(self):
        check_step_size(self.step_size)

    def init(self, region: Region, steps: int) -> optax.OptState:
        return optax.scale_by_adam().init(region.origin)

    def step(
        self, region: Region, probe: Probe, state: optax.OptState, key: PRNGKeyArray
    ) -> tuple[Vector, optax.OptState]:
        adam = optax.scale_by_adam(b1=self.b1, b2=self.b2, eps=self.eps)
        direction, state = _update(adam, region, probe.weight * probe.gradient, state, probe.z)
        direction = direction / nonzero(region.constraint.norm(direction))
        return region.move(probe.z, direction, self.step_size, steepest=False), state


class OptaxRule(AbstractRule):
    """Steps with any Optax optimiser, and projects onto the constraint after each step.

    Optax minimises, so it is given minus the raw gradient: that of ||e||^q / q, for the error e and
    the objective's exponent q. The attack returns its last point.

    Attributes:
        optimiser: For instance `optax.sgd(0.1, momentum=0.9)`. Its updates are in the units of
            the radius.
    """

    optimiser: optax.GradientTransformation = eqx.field(static=True)
    returns_best: ClassVar[bool] = False

    def init(self, region: Region, steps: int) -> optax.OptState:
        return self.optimiser.init(region.origin)

    def step(
        self, region: Region, probe: Probe, state: optax.OptState, key: PRNGKeyArray
    ) -> tuple[Vector, optax.OptState]:
        gradient = -probe.weight * probe.gradient
        update, state = _update(self.optimiser, region, gradient, state, probe.z)
        return region.move(probe.z, update, size=1.0, steepest=False), state


class _GradientSum(NamedTuple):
    """The sum of the raw gradients so far is `total * first_weight`.

    Only its direction is used. Leaving out that factor keeps tiny errors from underflowing.
    """

    total: Vector
    first_weight: Scalar  # Zero before the first step.


class Accumulate(AbstractRule):
    """Goes the whole radius along the sum of all the raw gradients so far.

    A raw gradient is that of ||e||^q / q, for the error e and the objective's exponent q. With
    `Flips` this is the paper's Algorithm 6, which makes the flips with the largest accumulated
    gains. It has no settings. The attack returns its last point.
    """

    returns_best: ClassVar[bool] = False

    def init(self, region: Region, steps: int) -> _GradientSum:
        return _GradientSum(total=region.origin, first_weight=jnp.zeros_like(region.radius))

    def step(
        self, region: Region, probe: Probe, state: _GradientSum, key: PRNGKeyArray
    ) -> tuple[Vector, _GradientSum]:
        first_weight = jnp.where(state.first_weight == 0, probe.weight, state.first_weight)
        total = state.total + probe.weight / nonzero(first_weight) * probe.gradient
        return region.boundary(total), _GradientSum(total=total, first_weight=first_weight)


def _update(
    optimiser: optax.GradientTransformation,
    region: Region,
    gradient: Vector,
    state: optax.OptState,
    z: Vector,
) -> tuple[Vector, optax.OptState]:
    """One update in the dtype of z, made in the coordinates in which the allowed set is round."""
    gradient = region.stretch(gradient)
    # Optax mixes dtypes, which strict promotion would refuse.
    with jax.numpy_dtype_promotion("standard"):
        update, state = optimiser.update(gradient, state, z)
    return region.stretch(jnp.asarray(update).astype(z.dtype)), state
