"""Layers that act on a channels-last field, as real matrix products."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

# Accelerators otherwise round products to TF32, which is as large as the errors that we measure.
_FULL = jax.lax.Precision.HIGHEST


def gelu(x: Float[Array, " *shape"]) -> Float[Array, " *shape"]:
    """The exact GELU."""
    return 0.5 * x * (1 + jax.lax.erf(x * math.sqrt(0.5)))


def _pinned(weight: Float[Array, "*modes in out"]) -> Float[Array, "*modes in out"]:
    """The weight itself. XLA may not fold the transpose of its gradient into a slower product."""
    return jax.lax.optimization_barrier(weight.mT).mT


def _per_sample(matrix: np.ndarray, v: Array) -> Array:
    """The matrix itself. Under `vmap` each sample has its own, so the batch is not transposed."""
    matrix = matrix.astype(v.dtype)
    return jnp.where(v[(0,) * v.ndim] > 0, matrix, matrix)


class Pointwise(eqx.Module):
    """One affine map of the channels, applied at every point."""

    weight: Float[Array, "in out"]
    bias: Float[Array, " out"]

    def __init__(self, in_channels: int, out_channels: int, *, key: PRNGKeyArray):
        limit = 1 / math.sqrt(in_channels)
        shape = (in_channels + 1, out_channels)
        values = jax.random.uniform(key, shape, minval=-limit, maxval=limit)
        self.weight, self.bias = values[:-1], values[-1]

    def __call__(self, v: Float[Array, "*grid in"]) -> Float[Array, "*grid out"]:
        bias = jnp.expand_dims(self.bias.astype(v.dtype), range(v.ndim - 1))
        return jnp.tensordot(v, _pinned(self.weight.astype(v.dtype)), 1, precision=_FULL) + bias


class SpectralConvolution(eqx.Module):
    """Mixes channels in each of the lowest Fourier modes, and drops the others.

    Only the kept modes are computed, as matrix products, which is faster than whole FFTs. The
    weights hold modes 0 to m - 1 on the first axis; on the others, -m to -1 follow them.
    """

    real: Float[Array, "*modes in out"]
    imag: Float[Array, "*modes in out"]

    def __init__(self, modes: tuple[int, ...], width: int, *, key: PRNGKeyArray):
        shape = (2, modes[0], *(2 * m for m in modes[1:]), width, width)
        self.real, self.imag = jax.random.normal(key, shape) * (0.5 / math.sqrt(width))

    def __call__(self, v: Float[Array, "*grid width"]) -> Float[Array, "*grid width"]:
        first, *others, _ = v.shape
        real, imag = self.real.astype(v.dtype), self.imag.astype(v.dtype)
        kept = min(len(real), first // 2 + 1)
        real, imag = real[:kept], imag[:kept]
        rotations = {}
        for axis, n in enumerate(others, start=1):
            m = real.shape[axis] // 2
            modes = np.r_[0 : min(m, (n + 1) // 2), -min(m, n // 2) : 0]
            if len(modes) < 2 * m:
                real, imag = (jnp.take(w, modes % (2 * m), axis) for w in (real, imag))
            rotations[axis] = _rotations(n, modes).astype(v.dtype)

        analysis = _rotations(first, np.arange(kept))[:, :, 0]
        # A mode stands for its conjugate too, unless it is its own conjugate.
        count = np.where(2 * np.arange(kept) % first == 0, 1, 2) / math.prod(v.shape[:-1])
        synthesis = (analysis * count[:, None]).transpose(2, 0, 1)

        # Axes of z: the real or imaginary part, the grid axes, the channel.
        z = jnp.tensordot(_per_sample(analysis, v), v, 1, precision=_FULL)
        for axis, rotation in rotations.items():
            z = _transform_axis(rotation, z, axis + 1)
        mix = lambda weight: jnp.einsum("p...i,...io->p...o", z, _pinned(weight), precision=_FULL)
        a, b = mix(real), mix(imag)
        z = jnp.stack([a[0] - b[1], a[1] + b[0]])
        for axis, rotation in rotations.items():
            z = _transform_axis(rotation.transpose(2, 3, 0, 1), z, axis + 1)
        return jnp.tensordot(_per_sample(synthesis, v), z, 2, precision=_FULL)


def _rotations(n: int, modes: np.ndarray) -> Float[np.ndarray, "2 modes 2 points"]:
    """exp(-2 pi i j m / n) as a real matrix, to (part, mode) from (part, point)."""
    angle = 2 * np.pi * np.outer(modes, np.arange(n)) / n
    cos, sin = np.cos(angle), np.sin(angle)
    return np.stack([np.stack([cos, sin], 1), np.stack([-sin, cos], 1)])


def _transform_axis(matrix: Float[np.ndarray, "2 new 2 old"], z: Array, axis: int) -> Array:
    return jnp.moveaxis(jnp.tensordot(matrix, z, ((2, 3), (0, axis)), precision=_FULL), 1, axis)
