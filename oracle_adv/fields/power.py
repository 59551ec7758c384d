"""Where a field's energy lies in Fourier space."""

import math
from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import ArrayLike, Float, PyTree

from .sampler import mode_lengths


def power_spectrum(fields: ArrayLike, num_dims: int = 1) -> Float[np.ndarray, "... modes"]:
    """The mean square that each |m| holds, rounded to a whole mode. It sums to the field's.

    Args:
        fields: The last `num_dims` axes are the grid. Leading axes pass through.
        num_dims: The number of grid axes.
    """
    fields = np.asarray(fields, np.float64)
    if not 1 <= num_dims <= fields.ndim:
        raise ValueError(f"`num_dims={num_dims}` does not fit fields of shape {fields.shape}.")
    leading, grid = fields.shape[:-num_dims], fields.shape[-num_dims:]
    power = np.abs(np.fft.fftn(fields, axes=range(-num_dims, 0), norm="forward")) ** 2
    shells = np.rint(mode_lengths(grid)).astype(int).ravel()
    rows = [np.bincount(shells, row) for row in power.reshape(-1, math.prod(grid))]
    return np.reshape(rows, (*leading, shells.max() + 1))


def fourier_quantiles(
    fields: ArrayLike, shares: Sequence[float] = (0.5, 0.9, 0.99), num_dims: int = 1
) -> Float[np.ndarray, "... shares"]:
    """The first mode at which the energy so far, without the mean, reaches each share.

    It is NaN for a field that is constant or not finite.

    Args:
        fields: The last `num_dims` axes are the grid. Leading axes pass through.
        shares: Numbers from 0 to 1.
        num_dims: The number of grid axes.
    """
    if not all(0 <= share <= 1 for share in shares):
        raise ValueError(f"`shares` must be from 0 to 1, but is {shares}.")
    power = power_spectrum(fields, num_dims)
    energy = np.cumsum(power[..., 1:], axis=-1)
    total = energy[..., -1:]
    modes = 1 + np.sum(energy[..., None, :] < (total * np.asarray(shares))[..., None], axis=-1)
    return np.where(total > 1e-28 * power[..., :1], modes, np.nan)


def perturbation_spectrum(
    clean: PyTree, moved: PyTree, num_dims: int | None
) -> Float[np.ndarray, " modes"]:
    """The mean power of a batch's change, in its largest leaf. `None` takes all its axes."""
    change = max(jax.tree.leaves(jax.tree.map(np.subtract, moved, clean)), key=np.size)
    change = change[:, None] if change.ndim == 1 else change
    power = power_spectrum(change, num_dims or change.ndim - 1)
    return power.reshape(-1, power.shape[-1]).mean(axis=0)
