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
    """Moves a field to a grid of another size. The map is linear, and differentiable.

    Example:
        ```python
        wave = jnp.cos(2 * jnp.pi * jnp.arange(8) / 8)
        fine = oa.resample(wave, (32,))
        print(jnp.allclose(fine, jnp.cos(2 * jnp.pi * jnp.arange(32) / 32), atol=1e-5))  # -> True
        ```

    Args:
        field: Its last `len(shape)` axes are the grid. Any axes before them stay as they are.
        shape: The new number of points on each grid axis.
        periodic: If true, the default, both grids leave out their end point, and the Fourier
            series is padded or cut. If false, they include both ends, and values are interpolated
            linearly.

    Returns:
        The field on the new grid, whose last axes have the given shape.
    """
    field = trees.as_floats(field, "field")
    if len(shape) > field.ndim:
        raise ValueError(f"`shape={shape}` has more axes than the field, of shape {field.shape}.")
    resample_last_axis = _spectral if periodic else _linear
    for axis, points in enumerate(shape, start=field.ndim - len(shape)):
        check_count("shape", points)
        if points != field.shape[axis]:
            resampled = resample_last_axis(jnp.moveaxis(field, axis, -1), points)
            field = jnp.moveaxis(resampled, -1, axis)
    return field


def _spectral(field: Float[Array, "... old"], new: int) -> Float[Array, "... new"]:
    old = field.shape[-1]
    coarser = min(old, new)
    modes = jnp.fft.rfft(field)[..., : coarser // 2 + 1] * (new / old)
    if coarser % 2 == 0:
        # The highest mode of an even grid is a pure cosine, which it holds in one coefficient.
        # A finer grid holds that cosine in two, a conjugate pair of half the size each.
        last = modes[..., -1].real * (0.5 if new > old else 2)
        modes = modes.at[..., -1].set(last.astype(modes.dtype))
    return jnp.fft.irfft(modes, new)


def _linear(field: Float[Array, "... old"], new: int) -> Float[Array, "... new"]:
    position = np.linspace(0, field.shape[-1] - 1, new)
    left = np.floor(position).astype(int)
    right = np.ceil(position).astype(int)
    share = jax.lax.broadcast((position - left).astype(field.dtype), field.shape[:-1])
    return field[..., left] * (1 - share) + field[..., right] * share
