"""The Fourier neural operator."""

from collections.abc import Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from ..core import trees
from ..core.arguments import check_count
from .layers import Pointwise, SpectralConvolution, gelu


class _Block(eqx.Module):
    spectral: SpectralConvolution
    skip: Pointwise
    mlp: tuple[Pointwise, Pointwise] | None

    def __init__(self, modes: tuple[int, ...], width: int, mlp: bool, key: PRNGKeyArray):
        keys = jax.random.split(key, 4)
        self.spectral = SpectralConvolution(modes, width, key=keys[0])
        self.skip, first, second = (Pointwise(width, width, key=key) for key in keys[1:])
        self.mlp = (first, second) if mlp else None

    def __call__(self, v: Float[Array, "*grid width"]) -> Float[Array, "*grid width"]:
        mixed = self.spectral(v)
        if self.mlp is not None:
            mixed = self.mlp[1](gelu(self.mlp[0](mixed)))
        return mixed + self.skip(v)


class FNO(eqx.Module):
    """A Fourier neural operator (Li et al., 2021) for one field on a grid of any size.

    It lifts the input to `width` channels, applies `depth` blocks of
    `gelu(spectral(v) + linear(v))` with no GELU after the last, and ends in a two-layer head.
    It computes in the input's dtype. Wrap it with [`normalised`][oracle_adv.normalised] for
    data that is not of unit size.

    Args:
        num_dims: The number of grid axes: 1, 2 or 3.
        modes: Fourier modes to keep on each axis, one number or one per axis. A grid with fewer
            modes uses those that it has.
        width: Channels inside the model.
        depth: The number of blocks.
        in_channels: `None` for inputs of shape `grid`; else they have shape `(in_channels, *grid)`.
        out_channels: The same for outputs.
        mlp: Whether to use the paper's block, `gelu(mlp(spectral(v)) + linear(v))`.
        head_width: Hidden channels of the head: by default twice the width in 1D, else four times.
        padding: Zeros added to each axis inside the model, for fields that are not periodic.
        coordinates: Whether to append each axis's position in [0, 1) as an input channel. Without
            them, and without padding, the model commutes with periodic shifts.
        key: For the initial weights.
    """

    lift: Pointwise
    blocks: tuple[_Block, ...]
    head: tuple[Pointwise, Pointwise]
    num_dims: int = eqx.field(static=True)
    modes: tuple[int, ...] = eqx.field(static=True)
    width: int = eqx.field(static=True)
    depth: int = eqx.field(static=True)
    in_channels: int | None = eqx.field(static=True)
    out_channels: int | None = eqx.field(static=True)
    mlp: bool = eqx.field(static=True)
    head_width: int = eqx.field(static=True)
    padding: int = eqx.field(static=True)
    coordinates: bool = eqx.field(static=True)

    def __init__(
        self,
        num_dims: int,
        modes: int | Sequence[int],
        width: int,
        *,
        depth: int = 4,
        in_channels: int | None = None,
        out_channels: int | None = None,
        mlp: bool = False,
        head_width: int | None = None,
        padding: int = 0,
        coordinates: bool = True,
        key: PRNGKeyArray,
    ):
        if num_dims not in (1, 2, 3):
            raise ValueError(f"`num_dims` must be 1, 2 or 3, but is {num_dims!r}.")
        modes = tuple(modes) if isinstance(modes, Sequence) else (modes,) * num_dims
        if len(modes) != num_dims:
            raise ValueError(f"`modes` must be one number or {num_dims}, but is {modes}.")
        for count in modes:
            check_count("modes", count)
        check_count("width", width)
        check_count("depth", depth)
        check_count("padding", padding, least=0)
        self.num_dims, self.modes, self.width, self.depth = num_dims, modes, width, depth
        self.in_channels, self.out_channels = in_channels, out_channels
        self.mlp, self.padding, self.coordinates = mlp, padding, coordinates
        self.head_width = head_width or width * (2 if num_dims == 1 else 4)

        keys = jax.random.split(key, depth + 3)
        self.lift = Pointwise((in_channels or 1) + num_dims * coordinates, width, key=keys[0])
        self.blocks = tuple(_Block(modes, width, mlp, key) for key in keys[3:])
        self.head = (
            Pointwise(width, self.head_width, key=keys[1]),
            Pointwise(self.head_width, out_channels or 1, key=keys[2]),
        )

    def __call__(self, x: Float[Array, " *in_shape"]) -> Float[Array, " *out_shape"]:
        """The prediction for one sample."""
        x = trees.as_floats(x, "x")
        channels = () if self.in_channels is None else (self.in_channels,)
        if x.ndim != len(channels) + self.num_dims or x.shape[: len(channels)] != channels:
            expected = ", ".join([*map(str, channels), *["points"] * self.num_dims])
            raise ValueError(
                f"This FNO takes one sample of shape ({expected}), but got {x.shape}. "
                "Use `jax.vmap` for a batch, and `in_channels` for a channel axis."
            )
        grid = x.shape[len(channels) :]
        v = jnp.moveaxis(x, 0, -1) if channels else x[..., None]
        if self.coordinates:
            positions = np.meshgrid(*(np.arange(n) / n for n in grid), indexing="ij")
            v = jnp.concatenate([v, np.stack(positions, -1).astype(x.dtype)], -1)
        v = jnp.pad(self.lift(v), [(0, self.padding)] * self.num_dims + [(0, 0)])
        for block in self.blocks[:-1]:
            v = gelu(block(v))
        v = self.blocks[-1](v)[tuple(slice(n) for n in grid)]
        v = self.head[1](gelu(self.head[0](v)))
        return v[..., 0] if self.out_channels is None else jnp.moveaxis(v, -1, 0)
