"""Random directions in which to perturb an input."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from ..core import trees
from ..core.norms import normalise
from ..fields.sampler import random_field
from ..fields.spectra import PowerLawSpectrum

_GRID_AXES = 3  # At most this many of an array's last axes are taken to be its grid.


@jax.jit  # One attack draws in several places, which then share one trace.
def smooth_direction(
    key: PRNGKeyArray, x: PyTree[Array], unit: Float[Array, " size"]
) -> Float[Array, " size"]:
    """A random flat vector of 2-norm 1, made of one smooth field for each array of x.

    White noise would be a poor direction: most of it lies in high modes, which solvers damp and
    surrogates cut off. Since it is not known which scale matters, the mode at which the spectrum
    starts to decay is random too, from 1/2 to 16.

    Args:
        key: A random key.
        x: One sample, of which only the shapes are used.
        unit: The constraint's unit. The direction is zero where that is zero.
    """
    leaves = jax.tree.leaves(x)
    corner_key, *leaf_keys = jax.random.split(key, len(leaves) + 1)
    corner = 2 ** jax.random.uniform(corner_key, (), unit.dtype, minval=-1, maxval=4)
    fields = [
        _smooth_field(leaf_key, leaf.shape, corner)
        for leaf_key, leaf in zip(leaf_keys, leaves, strict=True)
    ]
    return normalise(jnp.sign(unit) * trees.flatten(fields))


def _smooth_field(
    key: PRNGKeyArray, shape: tuple[int, ...], corner: Float[Array, ""]
) -> Float[Array, " size"]:
    """A flattened field with a mean square of about 1, so that every array gets its share."""
    leading, grid = shape[:-_GRID_AXES], shape[-_GRID_AXES:]
    spectrum = PowerLawSpectrum(alpha=len(shape) + 1, corner=corner)
    field = random_field(key, grid or (1,), spectrum, dtype=corner.dtype).ravel()
    field = normalise(field) * field.size**0.5
    if not leading:
        return field
    amplitudes = jax.random.normal(key, leading, corner.dtype)
    return jnp.outer(amplitudes, field).ravel()
