"""Pointwise changes of a sampled field."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from ..norms import nonzero

Field = Float[Array, " *shape"]


def rescale(field: Field, low: float = 0.0, high: float = 1.0) -> Field:
    """Maps the field's smallest value to `low` and its largest to `high`."""
    return low + (high - low) * ((field - field.min()) / nonzero(jnp.ptp(field)))
