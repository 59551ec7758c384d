"""The relative error. Metrics, losses, checks and reports all take it from here."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike, Float


def relative_error(
    error: Float[ArrayLike, " *batch"],
    target_norm: Float[ArrayLike, " *batch"],
    floor: Float[ArrayLike, ""] = 0.0,
) -> Any:
    """The norm of an error, over the norm of its target.

    Against a target that is all zero, with no floor, the result is the error itself. It is a JAX
    array if `error` is one, and otherwise a NumPy array.

    Args:
        error: The norm of the prediction minus the target.
        target_norm: The norm of the target.
        floor: The smallest divisor. See `floor_for`.
    """
    numpy = jnp if isinstance(error, jax.Array) else np
    target_norm = numpy.asarray(target_norm)
    divisor = numpy.maximum(target_norm, numpy.asarray(floor).astype(target_norm.dtype))
    return numpy.divide(error, numpy.where(divisor == 0, 1, divisor))


def floor_for(target_norms: Float[ArrayLike, " batch"]) -> float:
    """A tenth of the median norm of a set's targets, leaving out those of failed solves.

    Without a floor, the few targets that happen to lie near zero would have huge relative errors,
    and would drown out all the others.
    """
    norms = np.asarray(target_norms)
    norms = norms[np.isfinite(norms)]
    return 0.1 * float(np.median(norms)) if norms.size else 0.0
