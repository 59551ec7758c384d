"""Training losses. Any function `loss(prediction, target)` of one sample can take their place."""

from collections.abc import Callable

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from ..core import trees
from ..core.measures import relative_error
from ..core.norms import norm
from ..oracles.error_operator import residual

Loss = Callable[[PyTree[Array], PyTree[Array]], Float[Array, ""]]


class RelativeLoss(eqx.Module):
    """The relative error of one sample: ||prediction - target|| / max(||target||, floor).

    ```python
    import equinox as eqx

    oracle, key = oa.FunctionOracle(jnp.sin), jax.random.key(0)
    xs = jax.random.uniform(key, (32, 1))
    model = eqx.nn.Linear(1, 1, key=key)
    result = oa.train(model, oracle, xs, key=key, epochs=2, loss=oa.RelativeLoss(floor=0.1))
    ```

    The norms are 2-norms over all entries of all outputs, so it suits a single field. If the
    divisor is zero, the loss is ||prediction - target|| itself.

    Attributes:
        floor: The smallest divisor, which keeps targets near zero from drowning out the others.
            The default is 0. A tenth of the median target's norm is a good choice.
    """

    floor: Float[Array, ""] = eqx.field(default=0.0, converter=trees.parameter)

    def __call__(self, prediction: PyTree[Array], target: PyTree[Array]) -> Float[Array, ""]:
        return relative_error(norm(residual(prediction, target)), norm(target), self.floor)


class SquaredLoss(eqx.Module):
    """The mean squared error of one sample, over all the entries of its target.

    Pass it to [`train`][oracle_adv.train] as `loss=SquaredLoss()`. It is in the outputs' own units,
    so a large output drowns out a small one. `train`'s default loss does not have that fault.
    """

    def __call__(self, prediction: PyTree[Array], target: PyTree[Array]) -> Float[Array, ""]:
        return jnp.mean(trees.flatten(residual(prediction, target)) ** 2)
