"""Predicting what each flip gains, from the gradients that an ascent has seen.

A flip is a long step, over which the slope changes and may turn round. Its gain is thus close to
the mean of the slopes at its two ends, which is the trapezoid rule. One gradient gives only one
end of each flip, so an ascent remembers both.
"""

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool

from ..constraints.protocol import Vector
from ..core.norms import nonzero, normalise
from .rules import Probe

_DECAY = 0.8  # Other flips change the slopes too, so each step discounts the older ones by this.
_FADED = 0.05  # A slope whose weight has decayed to this counts half as much as a fresh one.
_OWN_SHARE = 0.3  # The share of a prediction that is the gradient at the point itself.


class _RunningMean(eqx.Module):
    """For each entry, a discounted mean of the slopes at one end of its flip."""

    mean: Vector
    weight: Vector  # Zero where there has been no slope yet.

    def add(self, slopes: Vector, seen: Bool[Array, " size"]) -> _RunningMean:
        weight = _DECAY * self.weight + seen.astype(slopes.dtype)
        mean = self.mean + jnp.where(seen, (slopes - self.mean) / nonzero(weight), 0)
        return _RunningMean(mean=mean, weight=weight)


class FlipGains(eqx.Module):
    """What one ascent remembers of the slopes at both ends of each flip."""

    unflipped: _RunningMean
    flipped: _RunningMean

    @staticmethod
    def blank(origin: Vector) -> FlipGains:
        """The memory before any gradient."""
        nothing = _RunningMean(mean=origin, weight=origin)
        return FlipGains(unflipped=nothing, flipped=nothing)

    def add(self, probe: Probe) -> FlipGains:
        """The memory after one more gradient."""
        slopes = normalise(probe.gradient)
        return FlipGains(
            unflipped=self.unflipped.add(slopes, seen=probe.z == 0),
            flipped=self.flipped.add(slopes, seen=probe.z != 0),
        )

    def predict(self, probe: Probe) -> Vector:
        """The gain of each flip at this point, up to a factor that all share."""
        weight = self.flipped.weight
        share = jnp.where(self.unflipped.weight > 0, weight / (weight + _FADED) / 2, 1)
        remembered = share * self.flipped.mean + (1 - share) * self.unflipped.mean
        return _OWN_SHARE * normalise(probe.gradient) + (1 - _OWN_SHARE) * remembered
