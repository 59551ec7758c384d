"""Pointwise changes of a sampled field."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ..core.norms import nonzero
from .spectra import Number

Field = Float[Array, " *shape"]


def rescale(field: Field, low: Number = 0.0, high: Number = 1.0) -> Field:
    """Scales and shifts one field so that it spans a given range.

    Args:
        field: One sample. If it is constant, the result is `low` everywhere.
        low: What its smallest value becomes. The default is 0.
        high: What its largest value becomes. The default is 1.

    Returns:
        The field with its minimum at `low` and its maximum at `high`.
    """
    return low + (high - low) * ((field - field.min()) / nonzero(jnp.ptp(field)))


def threshold(field: Field, low: float, high: float, *, fraction: Number | None = None) -> Field:
    """Makes a two-valued field: `high` where the field is at least zero, and `low` elsewhere.

    Args:
        field: One sample. Add a bias to it to move the threshold.
        low: The value below the threshold.
        high: The value at and above it.
        fraction: If given, the threshold is the level that makes this share of the entries `high`.
            By default the threshold is zero.

    Returns:
        A field of the same shape and dtype, whose entries are `low` or `high`.
    """
    level = 0 if fraction is None else jnp.quantile(field, jnp.asarray(1 - fraction, field.dtype))
    return jnp.where(field >= level, high, low).astype(field.dtype)


def signed(field: Field) -> Field:
    """Turns a field into flat patches with sharp edges, and keeps its size.

    Args:
        field: One sample. Use `jax.vmap` for a batch.

    Returns:
        The sign of the field, times the field's root mean square.
    """
    return jnp.sign(field) * jnp.sqrt(jnp.mean(field**2))


def square_centred(field: Field) -> Field:
    """Turns a field into one with narrow peaks and wide valleys, and keeps its size.

    Args:
        field: One sample. Use `jax.vmap` for a batch.

    Returns:
        The square of the field, shifted to a mean of zero and scaled to the field's standard
        deviation.
    """
    return _centre_and_scale(field**2, std=field.std())


def log_abs_centred(field: Field) -> Field:
    """Turns a field into one with a sharp crease wherever it was zero, and keeps its size.

    Args:
        field: One sample. Use `jax.vmap` for a batch.

    Returns:
        log(1 + |field| / std), shifted to a mean of zero and scaled to the standard deviation std,
        which is that of the field.
    """
    std = field.std()
    return _centre_and_scale(jnp.log1p(jnp.abs(field) / nonzero(std)), std=std)


def _centre_and_scale(field: Field, std: Float[Array, ""]) -> Field:
    return (field - field.mean()) * (std / nonzero(field.std()))


def add_sawtooth(field: Field, frequency: int, amplitude: float, axis: int = 0) -> Field:
    """Adds a rising sawtooth wave to one field.

    Args:
        field: One sample.
        frequency: The number of teeth across the domain.
        amplitude: Each tooth rises from `-amplitude` to `amplitude`.
        axis: The axis along which the wave varies. The default is the first.

    Returns:
        The field plus the wave, whose first tooth starts at the first grid point.
    """
    points = field.shape[axis]
    index = jax.lax.broadcasted_iota(field.dtype, field.shape, axis % field.ndim)
    phase = (index * frequency) % points
    return field + amplitude * (2 * phase / points - 1)
