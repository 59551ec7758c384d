"""A comparison of two periodic fields that forgives a shift or a smooth warp."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optimistix as optx
from jax.scipy.ndimage import map_coordinates
from jaxtyping import Array, Float

from ..core.arguments import check_count
from ..core.norms import nonzero, norm
from ..oracles.error_operator import residual

Field = Float[Array, "*channels grid"]


class AlignedLoss(eqx.Module):
    """The 2-norm of prediction - target, after moving the prediction onto the target.

    Use it as the `loss` of an objective or of training, to tell wrong features from misplaced
    ones. It never exceeds the plain norm. Its gradient holds the best alignment fixed.

    Attributes:
        num_dims: The last axes of an output that form a periodic grid. Others move together.
        max_shift: The largest translation along each axis, as a share of the period.
        warp_modes: If positive, a smooth warp with this many Fourier modes an axis follows the
            translation. It moves each point by at most `max_shift` more.
    """

    num_dims: int = eqx.field(default=1, static=True)
    max_shift: float = eqx.field(default=0.1, static=True, kw_only=True)
    warp_modes: int = eqx.field(default=0, static=True, kw_only=True)

    def __check_init__(self):
        check_count("num_dims", self.num_dims)
        check_count("warp_modes", self.warp_modes, least=0)
        if not 0 < self.max_shift <= 0.5:
            raise ValueError(f"`max_shift` must be above 0 and at most 0.5, not {self.max_shift}.")

    def __call__(self, prediction: Field, target: Field) -> Float[Array, ""]:
        return norm(self.align(prediction, target) - target)

    def align(self, prediction: Field, target: Field) -> Field:
        """The prediction, moved onto the target."""
        prediction, target = jnp.asarray(prediction), jax.lax.stop_gradient(jnp.asarray(target))
        residual(prediction, target)
        if target.ndim < self.num_dims:
            raise ValueError(f"An output of shape {target.shape} has no {self.num_dims} grid axes.")
        shape = (-1, *target.shape[-self.num_dims :])
        best, goal = prediction.astype(target.dtype).reshape(shape), target.reshape(shape)
        for move in (self._translate, self._warp)[: 1 + (self.warp_modes > 0)]:
            moved = move(best, goal)
            best = jnp.where(norm(moved - goal) < norm(best - goal), moved, best)
        return best.reshape(target.shape)

    def _translate(self, field: Array, goal: Array) -> Array:
        grid, axes = field.shape[1:], tuple(range(1, field.ndim))
        complex_ = np.promote_types(field.dtype, np.complex64)
        transform = lambda a: jnp.fft.fftn(a.astype(complex_), axes=axes)
        modes = np.stack(np.meshgrid(*(np.fft.fftfreq(n, 1 / n) for n in grid), indexing="ij"), -1)
        offsets = (modes / grid).astype(field.dtype).reshape(-1, self.num_dims)
        phase = lambda shift: jnp.exp(
            -2j * math.pi * jnp.dot(modes.astype(field.dtype), shift).astype(complex_)
        )

        # The best whole number of cells, and then Newton's method within one cell.
        unit = lambda a: jax.lax.stop_gradient(a / nonzero(norm(a)))
        cross = jnp.sum(transform(unit(field)) * transform(unit(goal)).conj(), axis=0)
        allowed = np.abs(offsets).max(axis=1) <= self.max_shift
        overlaps = jnp.where(allowed, jnp.fft.fftn(cross).real.ravel(), -jnp.inf)
        start = jnp.asarray(offsets)[overlaps.argmax()]
        overlap = lambda shift: jnp.sum(cross * phase(shift)).real
        cell = 1 / np.array(grid, field.dtype)

        def refine(_: int, shift: Array) -> Array:
            inverse = jnp.linalg.pinv(jax.hessian(overlap)(shift), hermitian=True)
            shift = jnp.clip(shift - inverse @ jax.grad(overlap)(shift), start - cell, start + cell)
            return jnp.clip(shift, -self.max_shift, self.max_shift)

        shift = jax.lax.fori_loop(0, 4, refine, start)
        return jnp.fft.ifftn(transform(field) * phase(shift)[None], axes=axes).real

    def _warp(self, field: Array, goal: Array) -> Array:
        grid = field.shape[1:]
        points = np.indices(grid).astype(field.dtype)
        reach = (self.max_shift * np.array(grid, field.dtype)).reshape(-1, *[1] * len(grid))

        def warped(weights: Array, field: Array) -> Array:
            for n in grid:  # Each pass turns the next axis of modes into a grid axis.
                angles = 2 * np.pi * np.outer(np.arange(self.warp_modes + 1), np.arange(n)) / n
                waves = np.concatenate([np.cos(angles), np.sin(angles[1:])]).astype(field.dtype)
                weights = jnp.tensordot(weights, waves, (1, 0), precision="highest")
            at = list(points - reach * jnp.tanh(weights))
            with jax.numpy_dtype_promotion("standard"):
                return jax.vmap(lambda a: map_coordinates(a, at, 1, "wrap"))(field)

        fixed = jax.lax.stop_gradient(field)
        size = nonzero(norm(fixed - goal))
        # A slight pull towards no warp settles it where the field is flat.
        misfit = lambda w, _: (
            jnp.sum(((warped(w, fixed) - goal) / size) ** 2) + 1e-6 * jnp.sum(w**2)
        )
        start = jnp.zeros((len(grid), *[2 * self.warp_modes + 1] * len(grid)), field.dtype)
        with jax.numpy_dtype_promotion("standard"):
            solver = optx.BFGS(rtol=1e-3, atol=1e-4)
            solution = optx.minimise(misfit, solver, start, max_steps=100, throw=False)
        return warped(jax.lax.stop_gradient(jnp.nan_to_num(solution.value)), field)
