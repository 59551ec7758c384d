"""The deep operator network."""

import itertools
import math
from collections.abc import Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from ..core import trees
from ..core.arguments import check_count
from .layers import Pointwise


def _layers(sizes: list[int], key: PRNGKeyArray) -> tuple[Pointwise, ...]:
    """The layers of a network, given the size of its input and of each layer's output."""
    keys = jax.random.split(key, len(sizes) - 1)
    # This gain gives weights of variance 1 / inputs, which keep signals alive through tanh layers.
    return tuple(
        Pointwise(in_size, out_size, gain=3**0.5, key=layer_key)
        for (in_size, out_size), layer_key in zip(itertools.pairwise(sizes), keys, strict=True)
    )


class DeepONet(eqx.Module):
    """A DeepONet (Lu et al., 2021) from a field to a field on the same grid.

    The output at a point is the inner product of a branch network of the whole input and a trunk
    network of the point, plus a bias. Both use tanh.

    The input and the output are single arrays of the given `shape`, with no channel axis. Wrap the
    model with [`normalised`][oracle_adv.normalised] for data that is not of unit size.

    Example:
        ```python
        model = oa.DeepONet(shape=32, width=8, key=jax.random.key(0))
        print(model(jnp.ones(32)).shape)  # -> (32,)
        ```

    Args:
        shape: The number of points on each axis, or one number for a line. The model works on this
            grid only.
        width: The width of every layer, and the length of the inner product. The default is 128.
        branch_depth: The number of layers in the branch. The default is 4.
        trunk_depth: The number of layers in the trunk. The default is 3.
        harmonics: The trunk reads sin and cos of this many harmonics of each coordinate, which
            makes the output periodic. The default is 2. With `None` it reads the coordinates
            themselves, from -1 to 1.
        key: A random key, for the initial weights.
    """

    branch: tuple[Pointwise, ...]
    trunk: tuple[Pointwise, ...]
    bias: Float[Array, ""]
    shape: tuple[int, ...] = eqx.field(static=True)
    width: int = eqx.field(static=True)
    branch_depth: int = eqx.field(static=True)
    trunk_depth: int = eqx.field(static=True)
    harmonics: int | None = eqx.field(static=True)

    def __init__(
        self,
        shape: int | Sequence[int],
        width: int = 128,
        *,
        branch_depth: int = 4,
        trunk_depth: int = 3,
        harmonics: int | None = 2,
        key: PRNGKeyArray,
    ):
        check_count("width", width)
        check_count("branch_depth", branch_depth)
        check_count("trunk_depth", trunk_depth)
        if harmonics is not None:
            check_count("harmonics", harmonics)
        self.shape = tuple(shape) if isinstance(shape, Sequence) else (shape,)
        self.width = width
        self.branch_depth = branch_depth
        self.trunk_depth = trunk_depth
        self.harmonics = harmonics

        branch_key, trunk_key = jax.random.split(key)
        num_features = self._trunk_input().shape[-1]
        self.branch = _layers([math.prod(self.shape)] + [width] * branch_depth, branch_key)
        self.trunk = _layers([num_features] + [width] * trunk_depth, trunk_key)
        self.bias = jnp.zeros(())

    def _trunk_input(self) -> Float[np.ndarray, "*grid features"]:
        """What the trunk reads at each point: its coordinates, or harmonics of them."""
        periodic = self.harmonics is not None
        axes = (np.linspace(-1, 1, n, endpoint=not periodic) for n in self.shape)
        points = np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1)
        if self.harmonics is None:
            return points
        angles = np.concatenate([np.pi * m * points for m in range(1, self.harmonics + 1)], axis=-1)
        return np.concatenate([np.cos(angles), np.sin(angles)], axis=-1)

    def __call__(self, x: Float[Array, " *grid"]) -> Float[Array, " *grid"]:
        """The prediction for one sample."""
        x = trees.as_floats(x, "x")
        if x.shape != self.shape:
            raise ValueError(
                f"This DeepONet takes one sample of shape {self.shape}, not {x.shape}."
            )
        coefficients = x.ravel()
        for layer in self.branch[:-1]:
            coefficients = jnp.tanh(layer(coefficients))
        coefficients = self.branch[-1](coefficients) / self.width**0.5

        basis = jnp.asarray(self._trunk_input(), x.dtype)
        for layer in self.trunk:
            basis = jnp.tanh(layer(basis))

        output = jnp.tensordot(basis, coefficients, axes=1, precision=jax.lax.Precision.HIGHEST)
        return output + self.bias.astype(x.dtype)
