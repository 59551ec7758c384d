"""A model between frozen transforms of its input and output."""

import copy
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PyTree

from ..core.batches import as_batch
from ..core.precision import check_sample
from ..core.trees import Frozen


def _as_array(value: ArrayLike) -> Array:
    """`jnp.asarray`, without the compilation that it takes for a number or a NumPy array."""
    if isinstance(value, int | float | np.ndarray | np.generic):
        return jax.device_put(copy.copy(value))  # A CPU may share the memory that it is given.
    return jnp.asarray(value)


class Affine(eqx.Module):
    """The map x -> (x - centre) * scale + shift, which converts the units of an input or an output.

    Use it as the `pre` or the `post` of an [`Adapted`][oracle_adv.Adapted] model. Unlike a function
    of your own, it is stored by [`save_model`][oracle_adv.save_model]. Each attribute is a number,
    or an array that broadcasts to one sample. The result has the dtype of x.

    Attributes:
        scale: The factor. The default is 1.
        shift: What is added after scaling. The default is 0.
        centre: What is taken off before scaling, which keeps the digits of data with a large mean.
            The default is 0.
    """

    scale: Float[Array, "..."] = eqx.field(default=1.0, converter=_as_array)
    shift: Float[Array, "..."] = eqx.field(default=0.0, converter=_as_array)
    centre: Float[Array, "..."] = eqx.field(default=0.0, converter=_as_array)

    def __call__(self, x: Float[Array, " *shape"]) -> Float[Array, " *shape"]:
        """Applies the map to one sample."""
        check_sample(x, "x")
        x = jnp.asarray(x)

        def like_x(parameter: Float[Array, "..."]) -> Float[Array, " *shape"]:
            return jnp.broadcast_to(parameter.astype(x.dtype), x.shape)

        return (x - like_x(self.centre)) * like_x(self.scale) + like_x(self.shift)


class Adapted(eqx.Module):
    """The model `post(model(pre(x)))`, in which training leaves `pre` and `post` alone.

    A model must take the oracle's inputs and give its outputs, in the same units and shapes. Use
    this class to apply the normalisers that yours was trained with, or to add and drop channel
    axes.

    Example:
        ```python
        def network(v):  # It expects standardised temperatures, with a channel axis.
            return 2 * v


        model = oa.Adapted(network, pre=lambda x: (x[None] - 300) / 10, post=lambda y: y[0])
        print(model(jnp.array([300.0, 310.0])))  # -> [0. 2.]
        ```

    Args:
        model: The inner model: any callable on one sample.
        pre: A function to apply to the input. By default there is none.
        post: A function to apply to the output. By default there is none.
    """

    model: Callable
    ends: Frozen  # Holds the pair (pre, post).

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

    Networks train best on values of about unit size. Use this on a new model, before you train it.
    For a model that is already trained, give its own normalisers to
    [`Adapted`][oracle_adv.Adapted].

    Example:
        ```python
        inputs = np.array([[290.0], [310.0]])
        outputs = np.array([[1.0], [3.0]])
        model = oa.normalised(lambda v: v, inputs, outputs)
        print(model(jnp.array([310.0])))  # -> [3.]
        ```

    Args:
        model: The inner model: any callable from one array to one array.
        inputs: A batch of the model's inputs, in physical units. It is one array.
        outputs: A batch of its targets, in physical units. It is one array.
        per_channel: Whether each entry of a sample's first axis gets statistics of its own.
            By default all entries share them.

    Returns:
        A model that takes and returns physical units. Training leaves its means and standard
        deviations alone.
    """
    before = _statistics(inputs, "inputs", per_channel)
    after = _statistics(outputs, "outputs", per_channel)
    inverse_std = np.asarray(1 / before.std, before.std.dtype)
    return Adapted(
        model,
        pre=Affine(scale=inverse_std, centre=before.mean),
        post=Affine(scale=after.std, shift=after.mean),
    )


class _Statistics(NamedTuple):
    mean: np.ndarray
    std: np.ndarray  # It is 1 for data that does not vary, so it is safe to divide by.


def _statistics(batch: Float[Array, "batch *shape"], name: str, per_channel: bool) -> _Statistics:
    """Sums in float64, and gives the results in the batch's dtype, to broadcast to one sample."""
    batch = as_batch(batch, name)
    values = np.asarray(batch, np.float64)
    if per_channel:
        axes = (0, *range(2, values.ndim))
        mean = values.mean(axes, keepdims=True)[0]
        std = values.std(axes, keepdims=True)[0]
    else:
        mean = values.mean()
        std = values.std()
    dtype = jax.dtypes.canonicalize_dtype(batch.dtype)
    return _Statistics(mean=np.asarray(mean, dtype), std=np.where(std > 0, std, 1).astype(dtype))
