"""Training losses. Any function `loss(prediction, target)` of one sample serves."""

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from ..core import trees
from ..core.norms import norm, relative
from ..oracles.error_operator import residual


class RelativeLoss(eqx.Module):
    """||prediction - target|| / max(||target||, floor). For a divisor of zero, the plain norm.

    Attributes:
        floor: Keeps targets near zero from drowning out the others.
    """

    floor: Float[Array, ""] = eqx.field(default=0.0, converter=trees.parameter)

    def __call__(self, prediction: PyTree[Array], target: PyTree[Array]) -> Float[Array, ""]:
        size = norm(target)
        size = jnp.maximum(size, jnp.asarray(self.floor).astype(size.dtype))
        return relative(norm(residual(prediction, target)), size)


class SquaredLoss(eqx.Module):
    """The mean of the squared entries of prediction - target."""

    def __call__(self, prediction: PyTree[Array], target: PyTree[Array]) -> Float[Array, ""]:
        return jnp.mean(trees.flatten(residual(prediction, target)) ** 2)
