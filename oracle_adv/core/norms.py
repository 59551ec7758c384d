"""Vector norms that neither overflow nor underflow, and have finite gradients at zero."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from . import trees


def nonzero(value: Float[Array, " *shape"]) -> Float[Array, " *shape"]:
    """A safe divisor: the value, with zeros replaced by one."""
    return jnp.where(value == 0, 1, value)


def norm(tree: PyTree[Array], p: float = 2) -> Float[Array, ""]:
    """The p-norm of all entries. Its gradient at zero is zero."""
    v = trees.flatten(tree)
    size = v * jnp.sign(v)  # Unlike `abs`, this has derivative 0 at 0.
    if p == 1:
        return jnp.sum(size)
    if p == math.inf:
        # On a CPU, XLA's maximum of a large array passes over NaN.
        return trees.nan_unless(~jnp.isnan(size).any(), jnp.max(size))
    return _rescaled_norm(size, p)


def _plain_norm(size: Float[Array, " size"], p: float) -> Float[Array, ""]:
    peak = jnp.max(size)
    return peak * jnp.sum((size / nonzero(peak)) ** p) ** (1 / p)


# Differentiating the rescaling would square the peak, which underflows below 1e-19.
_rescaled_norm = jax.custom_jvp(_plain_norm, nondiff_argnums=(1,))


@_rescaled_norm.defjvp
def _rescaled_norm_jvp(p: float, primals: tuple[Array], tangents: tuple[Array]):
    (size,), (tangent,) = primals, tangents
    value = _rescaled_norm(size, p)
    return value, jnp.sum((size / nonzero(value)) ** (p - 1) * tangent)


def dual_exponent(p: float) -> float:
    """The q with 1 / p + 1 / q = 1, whose norm is the dual of the p-norm."""
    if p == 1:
        return math.inf
    return 1 if p == math.inf else p / (p - 1)


def normalise(v: Float[Array, " size"], p: float = 2) -> Float[Array, " size"]:
    """The vector scaled to unit p-norm. Zero stays zero."""
    return v / nonzero(norm(v, p))


def angle(a: Float[Array, " size"], b: Float[Array, " size"]) -> Float[Array, ""]:
    """Degrees between two vectors, accurate for small angles too. NaN if either is zero."""
    a, b = normalise(a), normalise(b)
    degrees = jnp.degrees(2 * jnp.arctan2(norm(a - b), norm(a + b)))
    return trees.nan_unless(jnp.any(a != 0) & jnp.any(b != 0), degrees)
