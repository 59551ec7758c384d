"""A model between frozen transforms of its input and output."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from ..core.batches import as_batch
from ..core.trees import Frozen


class Affine(eqx.Module):
    """The map x -> (x - centre) * scale + shift, in the dtype of x.

    Attributes:
        scale: A number, or an array that broadcasts to one sample.
        shift: The same.
        centre: The same. It is taken off first, which keeps the digits of data with a large mean.
    """

    scale: Float[Array, "..."] = eqx.field(default=1.0, converter=jnp.asarray)
    shift: Float[Array, "..."] = eqx.field(default=0.0, converter=jnp.asarray)
    centre: Float[Array, "..."] = eqx.field(default=0.0, converter=jnp.asarray)

    def __call__(self, x: Float[Array, " *shape"]) -> Float[Array, " *shape"]:
        """Applies the map to one sample."""
        x = jnp.asarray(x)
        fit = lambda a: jnp.broadcast_to(a.astype(x.dtype), x.shape)
        return (x - fit(self.centre)) * fit(self.scale) + fit(self.shift)


class Adapted(eqx.Module):
    """`post(model(pre(x)))`, where training leaves `pre` and `post` alone.

    Use it for normalisers, so that the model works in physical units, and to add or drop channel
    axes.

    Args:
        model: Any callable on one sample.
        pre: Applied to the input, or `None`.
        post: Applied to the output, or `None`.
    """

    model: Callable
    ends: Frozen

    def __init__(self, model: Callable, pre: Callable | None = None, post: Callable | None = None):
        self.model = model
        self.ends = Frozen((pre, post))

    @property
    def pre(self) -> Callable | None:
        """The transform of the input."""
        return self.ends.value[0]

    @property
    def post(self) -> Callable | None:
        """The transform of the output."""
        return self.ends.value[1]

    def __call__(self, x: PyTree[Array]) -> PyTree[Array]:
        """The prediction for one sample."""
        y = self.model(x if self.pre is None else self.pre(x))
        return y if self.post is None else self.post(y)


def normalised(
    model: Callable,
    inputs: Float[Array, "batch *in_shape"],
    outputs: Float[Array, "batch *out_shape"],
    *,
    per_channel: bool = False,
) -> Adapted:
    """Wraps a model so that it sees inputs and makes outputs of mean 0 and variance 1.

    Args:
        model: Any callable on one sample.
        inputs: A batch of the model's inputs, in physical units.
        outputs: A batch of its targets.
        per_channel: Whether each entry of a sample's first axis gets statistics of its own.
            Otherwise all entries share them.
    """

    def statistics(batch: Array, name: str) -> tuple[Array, Array]:
        batch = as_batch(batch, name)
        values = np.asarray(batch, np.float64)
        axes = (0, *range(2, values.ndim)) if per_channel else None
        mean, std = (f(values, axes, keepdims=per_channel) for f in (np.mean, np.std))
        pair = (mean, np.where(std > 0, std, 1))
        return jax.tree.map(lambda a: jnp.asarray(a[0] if per_channel else a, batch.dtype), pair)

    in_mean, in_std = statistics(inputs, "inputs")
    out_mean, out_std = statistics(outputs, "outputs")
    return Adapted(model, Affine(1 / in_std, centre=in_mean), Affine(out_std, shift=out_mean))
