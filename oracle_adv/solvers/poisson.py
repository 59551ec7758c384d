"""A fast solver of Poisson's equation on the unit square, which preconditions the Darcy solve."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ..core.matrices import product


def inverse_laplacian(f: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """Solves -laplacian u = f at the interior points, with five points and a zero boundary.

    Sine waves diagonalise the stencil, and the sine transforms are written as matrix products.
    Odd modes are symmetric about the middle of an axis and even ones antisymmetric. So the field
    is first folded into those two parts along each axis, which halves the work of the products.
    """
    n = len(f)
    basis = _sine_basis(n)

    def along_x(parts: Array, matrices: np.ndarray) -> Array:
        return product(parts, _for_all_parts(matrices[:, None], f.dtype))

    def along_y(parts: Array, matrices: np.ndarray) -> Array:
        return product(parts, _for_all_parts(matrices[None, :], f.dtype))

    # The axes of `parts` are the parity along x, the parity along y, x and y. A product acts on
    # the last axis, so the last two are swapped between the products, and `modes` has y before x.
    parts = jnp.stack([jnp.stack(_fold(part, axis=1)) for part in _fold(f, axis=0)])
    modes = along_x(along_y(parts, basis.analysis).mT, basis.analysis)
    eigenvalues = basis.eigenvalues[:, None, None, :] + basis.eigenvalues[None, :, :, None]
    modes = modes * (1 / eigenvalues).astype(f.dtype)
    parts = along_y(along_x(modes, basis.synthesis).mT, basis.synthesis)
    symmetric, antisymmetric = (_unfold(part[0], part[1], size=n, axis=1) for part in parts)
    return _unfold(symmetric, antisymmetric, size=n, axis=0)


class _SineBasis(NamedTuple):
    """The sine waves on the first half of an axis. Parity 0 holds the odd modes."""

    analysis: Float[np.ndarray, "parity points modes"]
    synthesis: Float[np.ndarray, "parity modes points"]
    eigenvalues: Float[np.ndarray, "parity modes"]


def _sine_basis(n: int) -> _SineBasis:
    half = (n + 1) // 2
    mode_numbers = np.arange(1, 2 * half + 1).reshape(half, 2).T
    angles = np.pi * mode_numbers / (n + 1)
    points = np.arange(1, half + 1)
    synthesis = np.sin(angles[:, :, None] * points) * np.sqrt(2 / (n + 1))
    # Folding counts the middle point of an odd grid twice.
    weights = np.where(2 * points == n + 1, 0.5, 1)
    return _SineBasis(
        analysis=(synthesis * weights).swapaxes(1, 2),
        synthesis=synthesis,
        eigenvalues=(2 * (n + 1) * np.sin(angles / 2)) ** 2,
    )


def _for_all_parts(matrices: np.ndarray, dtype: np.dtype) -> Array:
    """One matrix for each of the four pairs of parities."""
    return jnp.asarray(np.broadcast_to(matrices, (2, 2, *matrices.shape[2:])).astype(dtype))


def _fold(field: Array, axis: int) -> tuple[Array, Array]:
    """Twice the symmetric and the antisymmetric part of a field, on the first half of an axis."""
    half = (field.shape[axis] + 1) // 2
    near = jax.lax.slice_in_dim(field, 0, half, axis=axis)
    far = jax.lax.slice_in_dim(jnp.flip(field, axis), 0, half, axis=axis)
    return near + far, near - far


def _unfold(symmetric: Array, antisymmetric: Array, size: int, axis: int) -> Array:
    """The field, with `size` points along the axis, that has these two parts."""
    near = symmetric + antisymmetric
    far = jax.lax.slice_in_dim(symmetric - antisymmetric, 0, size // 2, axis=axis)
    return jnp.concatenate([near, jnp.flip(far, axis)], axis)
