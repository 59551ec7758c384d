"""Step rules that remember earlier gradients."""

from typing import ClassVar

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
    """Steps of a fixed size along Adam's direction for the raw gradient (Algorithm 7).

    Attributes:
        step_size: In the units of the radius.
        b1: The decay of the mean gradient.
        b2: The decay of its mean square.
        eps: Added to the root of that, in the units of the raw gradient.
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

    def step(self, region: Region, probe: Probe, state: optax.OptState, key: PRNGKeyArray):
        adam = optax.scale_by_adam(self.b1, self.b2, self.eps)
        direction, state = _update(adam, probe.weight * probe.gradient, state, probe.z)
        direction = direction / nonzero(region.constraint.norm(direction))
        return region.move(probe.z, direction, self.step_size, steepest=False), state


class OptaxRule(AbstractRule):
    """Any Optax optimiser, minimising minus the raw objective, with projection after each step.

    Attributes:
        optimiser: Its updates are in the units of the radius.
    """

    optimiser: optax.GradientTransformation = eqx.field(static=True)
    returns_best: ClassVar[bool] = False

    def init(self, region: Region, steps: int) -> optax.OptState:
        return self.optimiser.init(region.origin)

    def step(self, region: Region, probe: Probe, state: optax.OptState, key: PRNGKeyArray):
        update, state = _update(self.optimiser, -probe.weight * probe.gradient, state, probe.z)
        return region.move(probe.z, update, jnp.ones(()), steepest=False), state


class Accumulate(AbstractRule):
    """Spends the whole budget along the sum of all raw gradients so far.

    With `Flips` this is Algorithm 6: the flips with the largest accumulated gains.
    """

    returns_best: ClassVar[bool] = False

    def init(self, region: Region, steps: int) -> tuple[Vector, Scalar]:
        return region.origin, jnp.zeros_like(region.radius)

    def step(self, region: Region, probe: Probe, state: tuple[Vector, Scalar], key: PRNGKeyArray):
        # Weights count relative to the first, so that tiny errors do not underflow.
        scores, first = state[0], jnp.where(state[1] == 0, probe.weight, state[1])
        scores = scores + probe.weight / nonzero(first) * probe.gradient
        return region.boundary(scores), (scores, first)


def _update(
    optimiser: optax.GradientTransformation, gradient: Vector, state: optax.OptState, z: Vector
) -> tuple[Vector, optax.OptState]:
    with jax.numpy_dtype_promotion("standard"):
        update, state = optimiser.update(gradient, state, z)
    return jnp.asarray(update).astype(z.dtype), state
