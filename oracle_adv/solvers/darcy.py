"""Steady Darcy flow on the unit square."""

import dataclasses
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ..core import trees
from ..core.arguments import check_count, check_positive
from ..core.norms import norm, relative
from ..core.status import Solution, Status, first_failure, require
from ..fields.resampling import resample
from ..oracles.protocol import AbstractJaxOracle, GridLayout, check_input_shape
from .linear_solves import solve_definite

Field = Float[Array, "points points"]
Interior = Float[Array, "points-2 points-2"]


def _diffusion(a: Field, u: Field) -> Interior:
    """-div(a grad u) at the interior points, with a averaged onto the faces between them."""
    flux_x = (a[1:, 1:-1] + a[:-1, 1:-1]) * (u[1:, 1:-1] - u[:-1, 1:-1])
    flux_y = (a[1:-1, 1:] + a[1:-1, :-1]) * (u[1:-1, 1:] - u[1:-1, :-1])
    outflow = (flux_x[:-1] - flux_x[1:]) + (flux_y[:, :-1] - flux_y[:, 1:])
    return outflow * (0.5 * (len(u) - 1) ** 2)


def _inverse_laplacian(f: Interior) -> Interior:
    """Solves the problem with a = 1, by sine transforms written as matrix products.

    Odd modes are symmetric about the middle and even ones antisymmetric. Folding the field into
    those parts first halves the products' work.
    """
    n, half = len(f), (len(f) + 1) // 2
    angles = np.pi * np.arange(1, 2 * half + 1).reshape(half, 2).T / (n + 1)  # (parity, mode)
    points = np.arange(1, half + 1)
    synthesis = np.sin(angles[:, :, None] * points) * np.sqrt(2 / (n + 1))
    analysis = (synthesis * np.where(2 * points == n + 1, 0.5, 1)).swapaxes(1, 2)
    eigenvalues = (2 * (n + 1) * np.sin(angles / 2)) ** 2
    inverse = 1 / (eigenvalues[:, None, :, None] + eigenvalues[None, :, None, :])

    def fold(v: Array, axis: int) -> list[Array]:
        near, far = (jax.lax.slice_in_dim(a, 0, half, axis=axis) for a in (v, jnp.flip(v, axis)))
        return [near + far, near - far]

    def unfold(symmetric: Array, antisymmetric: Array, axis: int) -> Array:
        far = jax.lax.slice_in_dim(symmetric - antisymmetric, 0, n - half, axis=axis)
        return jnp.concatenate([symmetric + antisymmetric, jnp.flip(far, axis)], axis)

    def along_rows(parts: Array, matrices: np.ndarray) -> Array:
        return jnp.matmul(parts, matrices.astype(f.dtype), precision="highest")

    # Axes: the parity along x, the parity along y, and the two halves of the grid.
    parts = jnp.stack([jnp.stack(fold(row, 1)) for row in fold(f, 0)])
    for_x = lambda m: np.broadcast_to(m[:, None], (2, *m.shape))
    for_y = lambda m: np.broadcast_to(m[None], (2, *m.shape))
    modes = along_rows(along_rows(parts, for_y(analysis)).mT, for_x(analysis))
    modes = modes * inverse.swapaxes(2, 3).astype(f.dtype)
    parts = along_rows(along_rows(modes, for_x(synthesis)).mT, for_y(synthesis))
    return unfold(*(unfold(*row, axis=1) for row in parts), axis=0)


def _most_contrast(a: Field) -> float:
    """1e8 in float32. Rounding leaves an error of about eps sqrt(contrast) / 8."""
    return (1.2e-3 / float(jnp.finfo(a.dtype).eps)) ** 2


class Darcy(AbstractJaxOracle):
    """-div(a grad u) = source on the unit square, with u = 0 on its boundary: from a to u.

    The stencil has five points, with arithmetic means of a on the faces. Conjugate gradients
    solve it, preconditioned by the constant-coefficient problem, so the iterations depend on the
    contrast of a and not on the grid. Derivatives are implicit, in both modes. A coefficient that
    is not positive everywhere, or whose contrast is beyond its dtype, gets `INVALID_INPUT`.

    Attributes:
        num_points: Points on each axis, the boundary included.
        source: A number, or a field on the grid whose boundary values are not used.
        tolerance: The relative error to stay within. The default is 1e-5 in float32 and 1e-12 in
            float64. Rounding adds up to 2e-4 at float32's highest contrast, 1e8.
        max_steps: The most iterations in one solve.
    """

    has_vjp: ClassVar[bool] = True
    has_jvp: ClassVar[bool] = True
    skips_nan: ClassVar[bool] = True

    num_points: int = eqx.field(default=85, static=True)
    source: Float[Array, "..."] = eqx.field(default=1.0, converter=trees.parameter)
    _: dataclasses.KW_ONLY
    tolerance: float | None = eqx.field(default=None, static=True)
    max_steps: int = eqx.field(default=2000, static=True)

    def __check_init__(self):
        check_count("num_points", self.num_points, least=3)
        check_count("max_steps", self.max_steps)
        if self.tolerance is not None:
            check_positive("tolerance", self.tolerance)
        if self.source.shape not in ((), self.shape):
            raise ValueError(
                f"`source` must be a number or have shape {self.shape}, not {self.source.shape}."
            )
        if not trees.is_traced(self.source) and not np.isfinite(self.source).all():
            raise ValueError("`source` contains NaN or infinity.")

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of one input, and of one output."""
        return (self.num_points, self.num_points)

    @property
    def grid(self) -> GridLayout:
        return GridLayout(2, self.num_points, periodic=False)

    def finer(self) -> "Darcy":
        n = 2 * self.num_points - 1
        source = resample(self.source, (n, n), periodic=False) if self.source.ndim else self.source
        return dataclasses.replace(self, num_points=n, source=source)

    def _interior_source(self, like: Field) -> Interior:
        return trees.broadcast_like(self.source, like, "source")[1:-1, 1:-1]

    def evaluate(self, x: Field, *, forward_mode: bool) -> Solution:
        check_input_shape(self, x, self.shape)
        valid = jnp.all((x > 0) & jnp.isfinite(x)) & (x.max() / x.min() <= _most_contrast(x))
        source = jnp.where(valid, self._interior_source(x), 0)
        a = jnp.where(valid, x, 1)
        scale = jax.lax.stop_gradient(a.min())
        a = a / scale
        tolerance = self.tolerance or (1e-5 if jnp.finfo(x.dtype).bits <= 32 else 1e-12)
        # At a high contrast convergence is slow, and the error is many updates' worth.
        tolerance *= jnp.clip(2 / jnp.sqrt(jax.lax.stop_gradient(a.max())), 0.01, 1)
        operator = lambda u: _diffusion(a, jnp.pad(u, 1))
        u = solve_definite(operator, source, _inverse_laplacian, tolerance, self.max_steps)
        status = first_failure(
            require(valid, Status.INVALID_INPUT), require(trees.all_finite(u), Status.NOT_CONVERGED)
        )
        return Solution(jnp.pad(u / scale, 1), status)

    def residual(self, a: Field, u: Field) -> Interior:
        """-div(a grad u) - source at the interior points, by the solver's own stencil."""
        check_input_shape(self, a, self.shape)
        check_input_shape(self, u, self.shape)
        return _diffusion(jnp.asarray(a), jnp.asarray(u)) - self._interior_source(jnp.asarray(u))

    def physics_loss(self, a: Field, u: Field) -> Float[Array, ""]:
        """The residual's norm over the source's, plus the RMS of u on the boundary."""
        boundary = jnp.concatenate([u[0], u[-1], u[1:-1, 0], u[1:-1, -1]])
        equation = relative(norm(self.residual(a, u)), norm(self._interior_source(jnp.asarray(u))))
        return equation + norm(boundary) / boundary.size**0.5

    def advice(self, x: Field, status: Status) -> str:
        if status == Status.INVALID_INPUT:
            return (
                "The coefficient must be finite and positive everywhere, with a contrast of at "
                f"most {_most_contrast(x):.0e} in {x.dtype}."
            )
        if status == Status.NOT_CONVERGED:
            contrast = float(np.max(x) / np.min(x))
            return f"A contrast of {contrast:.3g} needs more than `max_steps={self.max_steps}`."
        return ""
