"""Pointwise changes of a sampled field."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ..core.norms import nonzero

Field = Float[Array, " *shape"]


def rescale(field: Field, low: float = 0.0, high: float = 1.0) -> Field:
    """Maps the field's smallest value to `low` and its largest to `high`."""
    return low + (high - low) * ((field - field.min()) / nonzero(jnp.ptp(field)))


def threshold(field: Field, low: float, high: float, *, fraction: float | None = None) -> Field:
    """A two-valued field: `high` where the field is at least zero, else `low`.

    Args:
        field: One sample. Add a bias to it to move the threshold.
        low: The value below the threshold.
        high: The value above it.
        fraction: If given, the threshold is the quantile that makes this share of it `high`.
    """
    level = 0 if fraction is None else jnp.quantile(field, jnp.asarray(1 - fraction, field.dtype))
    return jnp.where(field >= level, high, low).astype(field.dtype)


def _like(changed: Field, field: Field) -> Field:
    """Centres a changed field, and gives it the original's standard deviation."""
    return (changed - changed.mean()) * (field.std() / nonzero(changed.std()))


def signed(field: Field) -> Field:
    """The sign of the field, times its root mean square."""
    return jnp.sign(field) * jnp.sqrt(jnp.mean(field**2))


def square_centred(field: Field) -> Field:
    """The square of the field, with mean zero and the field's standard deviation."""
    return _like(field**2, field)


def log_abs_centred(field: Field) -> Field:
    """log(1 + |field| / std), with mean zero and the field's standard deviation."""
    return _like(jnp.log1p(jnp.abs(field) / nonzero(field.std())), field)


def add_sawtooth(field: Field, frequency: int, amplitude: float, axis: int = 0) -> Field:
    """Adds a sawtooth between -amplitude and amplitude, with `frequency` teeth along an axis."""
    n = field.shape[axis]
    phase = jax.lax.broadcasted_iota(field.dtype, field.shape, axis % field.ndim) * frequency % n
    return field + amplitude * (2 * phase / n - 1)
