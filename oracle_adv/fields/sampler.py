"""The one spectral sampler behind every random field."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.fft import dctn, idctn
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PRNGKeyArray

from .draws import normal
from .spectra import Modes


def mode_lengths(shape: tuple[int, ...], periodic: bool = True) -> Float[np.ndarray, " *shape"]:
    """The length |m| of each coefficient's integer index vector.

    The coefficients are those of a complex FFT if `periodic`, and otherwise of a cosine transform.
    """
    modes = [np.fft.fftfreq(n, 1 / n) if periodic else np.arange(n) for n in shape]
    return np.sqrt(sum(m**2 for m in np.meshgrid(*modes, indexing="ij", sparse=True)))


def filter_field(
    field: Float[Array, " *shape"], gain: Float[Array, " *shape"]
) -> Float[Array, " *shape"]:
    """Multiplies each coefficient of a periodic field's FFT by a real, symmetric gain."""
    spectrum = jnp.fft.fftn(field.astype(np.promote_types(field.dtype, np.complex64)))
    return jnp.fft.ifftn(spectrum * gain.astype(spectrum.dtype)).real


def cosine_transform(
    field: Float[Array, " *shape"], *, inverse: bool = False
) -> Float[Array, " *shape"]:
    """The orthogonal cosine transform of a field along all its axes, or the inverse of that."""
    # JAX's own mixes dtypes and ranks, which strict promotion would refuse.
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        return (idctn if inverse else dctn)(field, norm="ortho").astype(field.dtype)


def random_field(
    key: PRNGKeyArray,
    shape: tuple[int, ...],
    spectrum: Callable[[Modes], Modes],
    *,
    periodic: bool = True,
    dtype: DTypeLike = jnp.float32,
) -> Float[Array, " *shape"]:
    """Draws one Gaussian random field with a given spectrum. Use `jax.vmap` over keys for a batch.

    ```text
    field(x) = sum over the modes m of  spectrum(|m|) * noise[m] * basis[m](x)
    ```

    The noise is standard normal, and each basis function has a mean square of 1. So the expected
    mean square of the field is the sum of the squared amplitudes, on any grid. Mode 0 is the
    field's mean, which is random too unless its amplitude is zero.

    Example:
        ```python
        def draw(key):
            return oa.random_field(key, (64,), oa.GaussianSpectrum(length=0.05))


        xs = jax.vmap(draw)(jax.random.split(jax.random.key(0), 10))
        print(xs.shape)  # -> (10, 64)
        ```

    Args:
        key: A random key.
        shape: The number of points on each axis.
        spectrum: The amplitude of each mode, as a function of the length |m| of its integer index
            vector. [`GaussianSpectrum`][oracle_adv.GaussianSpectrum] is one such function.
        periodic: If true, the default, the basis is Fourier's. If false, it is cos(pi m x), which
            has zero slope at the boundary.
        dtype: The dtype of the result. The default is float32.

    Returns:
        An array of the given shape.
    """
    noise = normal(key, shape=shape, dtype=dtype) * math.prod(shape) ** 0.5
    amplitude = spectrum(jnp.asarray(mode_lengths(shape, periodic), dtype))
    if periodic:
        return filter_field(noise, amplitude)
    return cosine_transform(noise * jnp.asarray(amplitude, dtype), inverse=True)
