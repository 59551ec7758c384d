"""Layers that act on a channels-last field, as real matrix products."""

import functools
import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

# Accelerators otherwise round products to TF32, which is as large as the errors that we measure.
_FULL = jax.lax.Precision.HIGHEST


def gelu(x: Float[Array, " *shape"]) -> Float[Array, " *shape"]:
    """The exact GELU."""
    return 0.5 * x * (1 + jax.lax.erf(x * math.sqrt(0.5)))


class Pointwise(eqx.Module):
    """One affine map of the channels, applied at every point.

    The weights and biases start uniform within `gain / sqrt(in_channels)` of zero.
    """

    weight: Float[Array, "in out"]
    bias: Float[Array, " out"]

    def __init__(self, in_channels: int, out_channels: int, *, gain: float = 1, key: PRNGKeyArray):
        limit = 1 / math.sqrt(in_channels)
        count = (in_channels + 1) * out_channels
        values = jax.random.uniform(key, (count,), minval=-limit, maxval=limit)
        self.weight, self.bias = _weight_and_bias(values, gain, out_channels)

    def __call__(self, v: Float[Array, "*grid in"]) -> Float[Array, "*grid out"]:
        weight = _pinned(self.weight.astype(v.dtype))
        bias = jnp.expand_dims(self.bias.astype(v.dtype), range(v.ndim - 1))
        return jnp.tensordot(v, weight, axes=1, precision=_FULL) + bias


class SpectralConvolution(eqx.Module):
    """Mixes the channels within each of the lowest Fourier modes, and drops the other modes.

    The usual way is an FFT, a complex product with the weights, and an inverse FFT. But most of
    what the FFT computes is dropped, so it is faster to compute only the kept modes, by multiplying
    with those rows of the Fourier matrix, one axis at a time. Complex numbers are held as a leading
    axis of length 2, the *part*, so that every product is a real one.

    The weights hold modes 0 to m - 1 on the first axis. Since the field is real, the negative modes
    of that axis are conjugates and need no weights. On the other axes, modes -m to -1 follow.
    """

    real: Float[Array, "*modes in out"]
    imag: Float[Array, "*modes in out"]

    def __init__(self, modes: tuple[int, ...], width: int, *, key: PRNGKeyArray):
        first, *others = modes
        shape = (first, *(2 * count for count in others), width, width)
        noise = jax.random.normal(key, (2 * math.prod(shape),))
        self.real, self.imag = _real_and_imag(noise, 0.5 / math.sqrt(width), shape)

    def __call__(self, v: Float[Array, "*grid width"]) -> Float[Array, "*grid width"]:
        grid = v.shape[:-1]
        modes = self._modes_on(grid)
        to_modes, from_modes = _real_transforms(grid, modes[0])
        # The part comes first, so grid axis `axis` is axis `axis + 1` of the spectrum.
        other_axes = {
            axis + 1: _fourier_matrix(grid[axis], modes[axis]).astype(v.dtype)
            for axis in range(1, len(grid))
        }

        spectrum = jnp.tensordot(_per_sample(to_modes, v), v, axes=1, precision=_FULL)
        for axis, matrix in other_axes.items():
            spectrum = _transform_axis(matrix, spectrum, axis)
        spectrum = self._mix_channels(spectrum, modes)
        for axis, matrix in other_axes.items():
            spectrum = _transform_axis(matrix.transpose(2, 3, 0, 1), spectrum, axis)
        return jnp.tensordot(_per_sample(from_modes, v), spectrum, axes=2, precision=_FULL)

    def _modes_on(self, grid: tuple[int, ...]) -> list[Int[np.ndarray, " modes"]]:
        """For each axis, the modes that have weights and that this grid is fine enough to hold."""
        modes = [np.arange(min(self.real.shape[0], grid[0] // 2 + 1))]
        for axis in range(1, len(grid)):
            count = self.real.shape[axis] // 2
            not_negative = np.arange(min(count, (grid[axis] + 1) // 2))
            negative = np.arange(-min(count, grid[axis] // 2), 0)
            modes.append(np.concatenate([not_negative, negative]))
        return modes

    def _mix_channels(
        self, spectrum: Float[Array, "2 *modes width"], modes: list[Int[np.ndarray, " modes"]]
    ) -> Float[Array, "2 *modes width"]:
        """Multiplies each mode's channels by that mode's complex matrix of weights."""

        def times(weight: Float[Array, "*all_modes in out"]) -> Float[Array, "2 *modes width"]:
            weight = weight.astype(spectrum.dtype)[: len(modes[0])]
            for axis in range(1, len(modes)):
                if len(modes[axis]) < weight.shape[axis]:
                    weight = jnp.take(weight, modes[axis] % weight.shape[axis], axis=axis)
            return jnp.einsum("p...i,...io->p...o", spectrum, _pinned(weight), precision=_FULL)

        by_real = times(self.real)
        by_imag = times(self.imag)
        return jnp.stack([by_real[0] - by_imag[1], by_real[1] + by_imag[0]])


# The two functions below keep a new model quick to build. A flat draw has the same numbers as one
# with several axes, and compiles far sooner. Outside `jit`, each reshape, slice and product of it
# would then compile on its own.


@functools.partial(jax.jit, static_argnames="out_channels")
def _weight_and_bias(
    values: Float[Array, " count"], gain: float, out_channels: int
) -> tuple[Float[Array, "in out"], Float[Array, " out"]]:
    rows = gain * values.reshape(-1, out_channels)
    return rows[:-1], rows[-1]


@functools.partial(jax.jit, static_argnames="shape")
def _real_and_imag(
    noise: Float[Array, " count"], std: float, shape: tuple[int, ...]
) -> tuple[Float[Array, " *shape"], Float[Array, " *shape"]]:
    real, imag = std * noise.reshape(2, *shape)
    return real, imag


def _fourier_matrix(
    points: int, modes: Int[np.ndarray, " modes"]
) -> Float[np.ndarray, "2 modes 2 points"]:
    """exp(-2 pi i mode point / points) as a real matrix, from (part, point) to (part, mode).

    Its transpose is the complex matrix's conjugate transpose, which goes back to the points.
    """
    angle = 2 * np.pi * np.outer(modes, np.arange(points)) / points
    cos = np.cos(angle)
    sin = np.sin(angle)
    return np.stack([np.stack([cos, sin], axis=1), np.stack([-sin, cos], axis=1)])


def _real_transforms(
    grid: tuple[int, ...], modes: Int[np.ndarray, " modes"]
) -> tuple[Float[np.ndarray, "2 modes points"], Float[np.ndarray, "points 2 modes"]]:
    """The matrices that take the first axis from a real field to its modes, and back again.

    The second also divides by the number of points on all the axes, as an inverse FFT does.
    """
    to_modes = _fourier_matrix(grid[0], modes)[:, :, 0]  # The field has no imaginary part.
    # A mode stands for its conjugate too, unless it is its own conjugate.
    multiplicity = np.where(2 * modes % grid[0] == 0, 1, 2)
    from_modes = to_modes * (multiplicity / math.prod(grid))[:, None]
    return to_modes, from_modes.transpose(2, 0, 1)


def _transform_axis(
    matrix: Float[np.ndarray, "2 new 2 old"], spectrum: Float[Array, "2 ..."], axis: int
) -> Float[Array, "2 ..."]:
    """Applies a complex matrix along one axis, whose length goes from `old` to `new`."""
    product = jnp.tensordot(matrix, spectrum, axes=((2, 3), (0, axis)), precision=_FULL)
    return jnp.moveaxis(product, 1, axis)


def _pinned(weight: Float[Array, "*modes in out"]) -> Float[Array, "*modes in out"]:
    """The weight, unchanged. This is here only to make its gradient faster.

    For `y = v @ weight`, JAX computes the weight's gradient as the product `dy.T @ v`, and then
    transposes that small result. XLA folds the transpose into the product, which becomes `v.T @ dy`
    with both of its large operands laid out the wrong way round. On a CPU that is slower.

    Differentiation runs this function backwards. Its outer transpose cancels JAX's, and XLA cannot
    see through the barrier to the inner one. So the product is computed as JAX wrote it, and only
    an array of the weight's size is transposed. The forward pass pays for two such transposes.
    """
    return jax.lax.optimization_barrier(weight.mT).mT


def _per_sample(matrix: np.ndarray, v: Float[Array, "*grid width"]) -> Array:
    """The matrix, unchanged but for its dtype. This is here only to make batches faster.

    Under `vmap`, a constant matrix times a batch of fields becomes one large product. That needs
    the contracted axis in front of the batch axis, so XLA transposes the whole batch on the way in,
    and again on the way out. Those copies cost more than a product with so few modes.

    The `where` below chooses between two equal values, but its condition reads the sample. So
    `vmap` gives each sample its own copy of the small matrix, and the result is a batch of small
    products, which read and write the fields in the layout that they already have.
    """
    matrix = matrix.astype(v.dtype)
    first_entry = v[(0,) * v.ndim]
    return jnp.where(first_entry > 0, matrix, matrix)
