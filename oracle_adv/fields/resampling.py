"""Moving a field from one grid to another."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ..core import trees
from ..core.arguments import check_count


def resample(
    field: Float[Array, "..."], shape: tuple[int, ...], *, periodic: bool = True
) -> Float[Array, "..."]:
    """The field on a grid of another size. It is linear, and differentiable.

    Args:
        field: Its last `len(shape)` axes are the grid. Leading axes pass through.
        shape: The new points on each axis.
        periodic: If true, the grids leave out their end point, and the Fourier series is padded
            or cut. Otherwise they include both ends, and values are interpolated linearly.
    """
    field = trees.as_floats(field, "field")
    if len(shape) > field.ndim:
        raise ValueError(f"`shape={shape}` has more axes than the field, of shape {field.shape}.")
    for axis, points in enumerate(shape, start=field.ndim - len(shape)):
        check_count("shape", points)
        if points != field.shape[axis]:
            along = _spectral if periodic else _linear
            field = jnp.moveaxis(along(jnp.moveaxis(field, axis, -1), points), -1, axis)
    return field


def _spectral(field: Float[Array, "... old"], new: int) -> Float[Array, "... new"]:
    old = field.shape[-1]
    shared = min(old, new)
    modes = jnp.fft.rfft(field)[..., : shared // 2 + 1] * (new / old)
    if shared % 2 == 0:  # The smaller grid's last mode is a cosine: two modes of the larger.
        last = modes[..., -1].real * (0.5 if new > old else 2)
        modes = modes.at[..., -1].set(last.astype(modes.dtype))
    return jnp.fft.irfft(modes, new)


def _linear(field: Float[Array, "... old"], new: int) -> Float[Array, "... new"]:
    position = np.linspace(0, field.shape[-1] - 1, new)
    left, right = np.floor(position).astype(int), np.ceil(position).astype(int)
    share = jax.lax.broadcast((position - left).astype(field.dtype), field.shape[:-1])
    return field[..., left] * (1 - share) + field[..., right] * share
