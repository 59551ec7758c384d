"""Where a field's energy lies in Fourier space."""

import math
from collections.abc import Sequence

import numpy as np
from jaxtyping import ArrayLike, Float, PyTree

from ..core import integers
from .sampler import mode_lengths


def power_spectrum(fields: ArrayLike, num_dims: int = 1) -> Float[np.ndarray, "... modes"]:
    """How a periodic field's mean square is shared between its Fourier modes.

    Entry k of the result is the part held by the modes whose index vector m has a length that
    rounds to k. So entry 0 is the square of the mean, and the entries sum to the mean square.

    Example:
        ```python
        field = 3 + 2 * np.sin(2 * np.pi * 2 * np.arange(8) / 8)  # A mean, and a wave in mode 2.
        print(oa.power_spectrum(field).round(6))  # -> [9. 0. 2. 0. 0.]
        ```

    Args:
        fields: One field or many. The last `num_dims` axes are the grid, and any axes before
            them stay in the result.
        num_dims: The number of grid axes. The default is 1.

    Returns:
        A NumPy array in which one axis of modes replaces the grid axes.
    """
    fields = np.asarray(fields, np.float64)
    if not 1 <= num_dims <= fields.ndim:
        raise ValueError(f"`num_dims={num_dims}` does not fit fields of shape {fields.shape}.")
    leading = fields.shape[:-num_dims]
    grid = fields.shape[-num_dims:]
    power = np.abs(np.fft.fftn(fields, axes=range(-num_dims, 0), norm="forward")) ** 2
    shells = np.rint(mode_lengths(grid)).astype(int).ravel()
    rows = [np.bincount(shells, weights=row) for row in power.reshape(-1, math.prod(grid))]
    return np.reshape(rows, (*leading, shells.max() + 1))


def fourier_quantiles(
    fields: ArrayLike, shares: Sequence[float] = (0.5, 0.9, 0.99), num_dims: int = 1
) -> Float[np.ndarray, "... shares"]:
    """How many Fourier modes it takes to hold given shares of a periodic field's variance.

    For each share, the result is the lowest k for which modes 1 to k of the
    [`power_spectrum`][oracle_adv.power_spectrum] hold that much. It is NaN for a field that is
    constant or not finite.

    Args:
        fields: One field or many. The last `num_dims` axes are the grid, and any axes before
            them stay in the result.
        shares: Numbers from 0 to 1. The default is `(0.5, 0.9, 0.99)`.
        num_dims: The number of grid axes. The default is 1.

    Returns:
        A NumPy array in which one axis, with a mode for each share, replaces the grid axes.
    """
    if not all(0 <= share <= 1 for share in shares):
        raise ValueError(f"`shares` must be from 0 to 1, but is {shares}.")
    power = power_spectrum(fields, num_dims)
    cumulative = np.cumsum(power[..., 1:], axis=-1)
    variance = cumulative[..., -1:]
    wanted = variance * np.asarray(shares)
    modes = 1 + np.count_nonzero(cumulative[..., None, :] < wanted[..., None], axis=-1)
    varies = variance > 1e-28 * power[..., :1]  # Anything less is the FFT's rounding of the mean.
    return np.where(varies, modes, np.nan)


def perturbation_spectrum(
    clean: PyTree, moved: PyTree, num_dims: int | None
) -> Float[np.ndarray, " modes"]:
    """The power spectrum of `moved - clean`, averaged over a batch.

    If a sample has several arrays, the largest floating-point one is used. With `num_dims=None`,
    all of its axes are the grid.
    """
    changes = map(
        np.subtract, integers.other_leaves(moved), integers.other_leaves(clean), strict=True
    )
    change = max(changes, key=np.size)
    if change.ndim == 1:  # Each sample is a scalar, which counts as a grid of one point.
        change = change[:, None]
    power = power_spectrum(change, num_dims or change.ndim - 1)
    return power.reshape(-1, power.shape[-1]).mean(axis=0)
