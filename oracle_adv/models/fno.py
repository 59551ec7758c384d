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


def _apply_mlp(
    layers: tuple[Pointwise, Pointwise], v: Float[Array, "*grid in"]
) -> Float[Array, "*grid out"]:
    hidden, output = layers
    return output(gelu(hidden(v)))


class _Block(eqx.Module):
    """A spectral convolution, optionally followed by an MLP, plus a pointwise skip connection."""

    spectral: SpectralConvolution
    skip: Pointwise
    mlp: tuple[Pointwise, Pointwise] | None

    def __init__(self, modes: tuple[int, ...], width: int, *, mlp: bool, key: PRNGKeyArray):
        spectral_key, skip_key, hidden_key, output_key = jax.random.split(key, 4)
        self.spectral = SpectralConvolution(modes, width, key=spectral_key)
        self.skip = Pointwise(width, width, key=skip_key)
        if mlp:
            hidden = Pointwise(width, width, key=hidden_key)
            self.mlp = (hidden, Pointwise(width, width, key=output_key))
        else:
            self.mlp = None

    def __call__(self, v: Float[Array, "*grid width"]) -> Float[Array, "*grid width"]:
        mixed = self.spectral(v)
        if self.mlp is not None:
            mixed = _apply_mlp(self.mlp, mixed)
        return mixed + self.skip(v)


class FNO(eqx.Module):
    """A Fourier neural operator (Li et al., 2021) for one field on a grid of any size.

    It lifts the input to `width` channels, applies `depth` blocks of
    `gelu(spectral(v) + linear(v))` with no GELU after the last, and ends in a two-layer head.
    It computes in the input's dtype. Wrap it with [`normalised`][oracle_adv.normalised] for
    data that is not of unit size.

    Example:
        ```python
        model = oa.FNO(num_dims=1, modes=4, width=8, depth=2, key=jax.random.key(0))
        print(model(jnp.ones(32)).shape)  # -> (32,)
        ```

    Args:
        num_dims: The number of grid axes: 1, 2 or 3.
        modes: How many Fourier modes to keep on each axis: one number, or one per axis. A grid
            with fewer modes uses those that it has.
        width: The number of channels inside the model.
        depth: The number of blocks. The default is 4.
        in_channels: If given, an input has shape `(in_channels, *grid)`. By default it has no
            channel axis.
        out_channels: If given, an output has shape `(out_channels, *grid)`. By default it has no
            channel axis.
        mlp: Whether to use the paper's block, `gelu(mlp(spectral(v)) + linear(v))`. The default is
            false.
        head_width: The number of hidden channels in the head. The default is twice the width in
            1D, and otherwise four times.
        padding: How many zeros to append to each axis inside the model, for fields that are not
            periodic. The default is none.
        coordinates: Whether to append each axis's position in [0, 1) as an input channel, as it
            does by default. Without them, and without padding, the model commutes with periodic
            shifts.
        key: A random key, for the initial weights.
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
        self.num_dims = num_dims
        self.modes = modes
        self.width = width
        self.depth = depth
        self.in_channels = in_channels
        self.out_channels = out_channels
        self.mlp = mlp
        self.head_width = head_width or width * (2 if num_dims == 1 else 4)
        self.padding = padding
        self.coordinates = coordinates

        lift_key, hidden_key, output_key, *block_keys = jax.random.split(key, depth + 3)
        coordinate_channels = num_dims if coordinates else 0
        self.lift = Pointwise((in_channels or 1) + coordinate_channels, width, key=lift_key)
        self.blocks = tuple(_Block(modes, width, mlp=mlp, key=key) for key in block_keys)
        self.head = (
            Pointwise(width, self.head_width, key=hidden_key),
            Pointwise(self.head_width, out_channels or 1, key=output_key),
        )

    def __call__(self, x: Float[Array, " *in_shape"]) -> Float[Array, " *out_shape"]:
        """The prediction for one sample."""
        v = self._channels_last(trees.as_floats(x, "x"))
        grid = v.shape[:-1]
        if self.coordinates:
            positions = np.meshgrid(*(np.arange(n) / n for n in grid), indexing="ij")
            v = jnp.concatenate([v, np.stack(positions, axis=-1).astype(v.dtype)], axis=-1)

        v = jnp.pad(self.lift(v), [(0, self.padding)] * self.num_dims + [(0, 0)])
        for block in self.blocks[:-1]:
            v = gelu(block(v))
        v = self.blocks[-1](v)
        without_padding = tuple(slice(n) for n in grid)
        v = _apply_mlp(self.head, v[without_padding])
        return v[..., 0] if self.out_channels is None else jnp.moveaxis(v, -1, 0)

    def _channels_last(self, x: Float[Array, " *in_shape"]) -> Float[Array, "*grid channels"]:
        """Checks a sample's shape, and lays it out as the layers want it."""
        channels = () if self.in_channels is None else (self.in_channels,)
        if x.ndim != len(channels) + self.num_dims or x.shape[: len(channels)] != channels:
            expected = ", ".join([str(count) for count in channels] + ["points"] * self.num_dims)
            raise ValueError(
                f"This FNO takes one sample of shape ({expected}), but got {x.shape}. "
                "Use `jax.vmap` for a batch, and `in_channels` for a channel axis."
            )
        return x[..., None] if self.in_channels is None else jnp.moveaxis(x, 0, -1)
