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
    keys = jax.random.split(key, len(sizes) - 1)
    pairs = zip(itertools.pairwise(sizes), keys, strict=True)
    # Weights of variance 1 / inputs keep signals alive through the tanh layers.
    return tuple(jax.tree.map(lambda w: w * 3**0.5, Pointwise(*size, key=k)) for size, k in pairs)


class DeepONet(eqx.Module):
    """A DeepONet (Lu et al., 2021) from a field to a field on the same grid.

    The output at a point is the inner product of a branch network of the whole input and a trunk
    network of the point, plus a bias. Both use tanh.

    Args:
        shape: Points on each axis.
        width: Of every layer, and the length of the inner product.
        branch_depth: Layers of the branch.
        trunk_depth: Layers of the trunk.
        harmonics: The trunk reads sin and cos of this many harmonics of each coordinate, which
            makes the output periodic. With `None` it reads the coordinates, from -1 to 1.
        key: For the initial weights.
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
        self.shape = tuple(shape) if isinstance(shape, Sequence) else (shape,)
        self.width, self.harmonics = width, harmonics
        self.branch_depth, self.trunk_depth = branch_depth, trunk_depth
        for name in ("width", "branch_depth", "trunk_depth"):
            check_count(name, getattr(self, name))
        if harmonics is not None:
            check_count("harmonics", harmonics)
        keys = jax.random.split(key)
        self.branch = _layers([math.prod(self.shape)] + [width] * branch_depth, keys[0])
        self.trunk = _layers([self._features().shape[-1]] + [width] * trunk_depth, keys[1])
        self.bias = jnp.zeros(())

    def _features(self) -> Float[np.ndarray, "*grid features"]:
        periodic = self.harmonics is not None
        axes = (np.linspace(-1, 1, n, endpoint=not periodic) for n in self.shape)
        points = np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1)
        if self.harmonics is None:
            return points
        angles = np.concatenate([np.pi * m * points for m in range(1, self.harmonics + 1)], -1)
        return np.concatenate([np.cos(angles), np.sin(angles)], -1)

    def __call__(self, x: Float[Array, " *grid"]) -> Float[Array, " *grid"]:
        """The prediction for one sample."""
        x = trees.as_floats(x, "x")
        if x.shape != self.shape:
            raise ValueError(
                f"This DeepONet takes one sample of shape {self.shape}, not {x.shape}."
            )
        weights, basis = x.ravel(), jnp.asarray(self._features(), x.dtype)
        for layer in self.branch[:-1]:
            weights = jnp.tanh(layer(weights))
        for layer in self.trunk:
            basis = jnp.tanh(layer(basis))
        weights = self.branch[-1](weights) / self.width**0.5
        output = jnp.tensordot(basis, weights, 1, precision=jax.lax.Precision.HIGHEST)
        return output + self.bias.astype(x.dtype)
