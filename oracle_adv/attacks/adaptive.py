"""The default step rule."""

from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from .. import trees
from .constraints import Region, Scalar, Vector
from .rules import AbstractRule, Probe


class _State(eqx.Module):
    best: Probe
    size: Scalar


class Adaptive(AbstractRule):
    """The default rule, with nothing to tune.

    Each sample's step grows after a gain. After a loss the search returns to its best point and
    the step shrinks. The attack returns the best point.
    """

    returns_best: ClassVar[bool] = True

    def init(self, region: Region, steps: int) -> _State:
        lowest = jnp.full_like(region.radius, -jnp.inf)
        return _State(Probe(region.origin, lowest, region.origin, lowest), region.radius / 1.5)

    def step(
        self, region: Region, probe: Probe, state: _State, key: PRNGKeyArray
    ) -> tuple[Vector, _State]:
        gain = probe.value > state.best.value
        best = trees.where(gain, probe, state.best)
        size = jnp.minimum(jnp.where(gain, 1.5 * state.size, state.size / 3), 8 * region.radius)
        return region.improve(best.z, best.gradient, size), _State(best, size)
