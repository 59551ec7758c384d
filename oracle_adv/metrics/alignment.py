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
from ..core.matrices import product
from ..core.norms import nonzero, norm
from ..oracles.error_operator import residual

Field = Float[Array, "*channels grid"]
Channels = Float[Array, "channels *grid"]  # A field, with exactly one axis of channels.
Shift = Float[Array, " num_dims"]  # A translation along each axis, as a share of the period.
Scalar = Float[Array, ""]

_NEWTON_STEPS = 4
_WARP_PENALTY = 1e-6  # A slight pull towards no warp settles it where the field is flat.


class AlignedLoss(eqx.Module):
    """The 2-norm of prediction - target, after moving the prediction onto the target.

    Use it as the `loss` of an objective or of training, to tell wrong features from misplaced
    ones. It never exceeds the plain norm. Its gradient holds the best alignment fixed.

    Example:
        ```python
        target = jnp.sin(2 * jnp.pi * jnp.arange(32) / 32)
        prediction = jnp.roll(target, 2)  # The right wave, in the wrong place.
        print(jnp.linalg.norm(prediction - target) > 1)  # -> True
        print(oa.AlignedLoss(max_shift=0.1)(prediction, target) < 1e-3)  # -> True
        ```

    Attributes:
        num_dims: How many of an output's last axes form a periodic grid, 1 by default. Any axes
            before them are channels, which move together.
        max_shift: The largest translation along each axis, as a share of the period. The default
            is 0.1.
        warp_modes: If positive, a smooth warp with this many Fourier modes an axis follows the
            translation. It moves each point by at most `max_shift` more. By default there is none.
    """

    num_dims: int = eqx.field(default=1, static=True)
    max_shift: float = eqx.field(default=0.1, static=True, kw_only=True)
    warp_modes: int = eqx.field(default=0, static=True, kw_only=True)

    def __check_init__(self):
        check_count("num_dims", self.num_dims)
        check_count("warp_modes", self.warp_modes, least=0)
        if not 0 < self.max_shift <= 0.5:
            raise ValueError(f"`max_shift` must be above 0 and at most 0.5, not {self.max_shift}.")

    def __call__(self, prediction: Field, target: Field) -> Scalar:
        return norm(self.align(prediction, target) - target)

    def align(self, prediction: Field, target: Field) -> Field:
        """The prediction, moved onto the target."""
        prediction = jnp.asarray(prediction)
        target = jax.lax.stop_gradient(jnp.asarray(target))
        residual(prediction, target)  # It raises if their shapes differ.
        if target.ndim < self.num_dims:
            raise ValueError(f"An output of shape {target.shape} has no {self.num_dims} grid axes.")
        shape = (-1, *target.shape[-self.num_dims :])
        goal = target.reshape(shape)
        field = prediction.astype(target.dtype).reshape(shape)
        field = _closer(_translate(field, goal, self.max_shift), field, goal)
        if self.warp_modes > 0:
            field = _closer(_warp(field, goal, self.max_shift, self.warp_modes), field, goal)
        return field.reshape(target.shape)


def _closer(moved: Channels, field: Channels, goal: Channels) -> Channels:
    """The moved field, unless moving it did not help."""
    return jnp.where(norm(moved - goal) < norm(field - goal), moved, field)


def _translate(field: Channels, goal: Channels, max_shift: float) -> Channels:
    """The field after the translation that makes it overlap the goal most.

    A translation multiplies each Fourier mode by a phase, so it can be any fraction of a cell. One
    FFT of the cross spectrum gives the overlap at every whole number of cells. Newton's method
    then refines the best of those, within one cell of it.
    """
    grid = field.shape[1:]
    grid_axes = tuple(range(1, field.ndim))
    complex_dtype = np.promote_types(field.dtype, np.complex64)
    modes_by_axis = [np.fft.fftfreq(size, 1 / size) for size in grid]
    modes = np.stack(np.meshgrid(*modes_by_axis, indexing="ij"), axis=-1)

    def transform(values: Channels) -> Array:
        return jnp.fft.fftn(values.astype(complex_dtype), axes=grid_axes)

    def phases(shift: Shift) -> Array:
        turns = product(jnp.asarray(modes, field.dtype), shift)
        return jnp.exp(-2j * math.pi * turns.astype(complex_dtype))

    def unit_spectrum(values: Channels) -> Array:
        return transform(jax.lax.stop_gradient(values / nonzero(norm(values))))

    cross_spectrum = jnp.sum(unit_spectrum(field) * unit_spectrum(goal).conj(), axis=0)
    whole_shifts = (modes / grid).astype(field.dtype).reshape(-1, len(grid))
    allowed = np.abs(whole_shifts).max(axis=1) <= max_shift
    overlaps = jnp.where(allowed, jnp.fft.fftn(cross_spectrum).real.ravel(), -jnp.inf)
    start = jnp.asarray(whole_shifts)[overlaps.argmax()]
    cell = 1 / np.array(grid, field.dtype)

    def overlap(shift: Shift) -> Scalar:
        return jnp.sum(cross_spectrum * phases(shift)).real

    def newton_step(_: int, shift: Shift) -> Shift:
        # The Hessian is singular for a field that is constant along an axis.
        inverse = jnp.linalg.pinv(jax.hessian(overlap)(shift), hermitian=True)
        step = product(inverse, jax.grad(overlap)(shift))
        shift = jnp.clip(shift - step, start - cell, start + cell)
        return jnp.clip(shift, -max_shift, max_shift)

    shift = jax.lax.fori_loop(0, _NEWTON_STEPS, newton_step, start)
    return jnp.fft.ifftn(transform(field) * phases(shift)[None], axes=grid_axes).real


def _warp(field: Channels, goal: Channels, max_shift: float, num_modes: int) -> Channels:
    """The field after the smooth warp that brings it nearest to the goal, as BFGS finds it."""
    num_dims = field.ndim - 1
    fixed = jax.lax.stop_gradient(field)
    distance = nonzero(norm(fixed - goal))

    def misfit(weights: Array, _: None) -> Scalar:
        remainder = (_apply_warp(fixed, weights, max_shift) - goal) / distance
        return jnp.sum(remainder**2) + _WARP_PENALTY * jnp.sum(weights**2)

    start = jnp.zeros((num_dims, *[2 * num_modes + 1] * num_dims), field.dtype)
    with jax.numpy_dtype_promotion("standard"):
        solver = optx.BFGS(rtol=1e-3, atol=1e-4)
        solution = optx.minimise(misfit, solver, start, max_steps=100, throw=False)
    weights = jax.lax.stop_gradient(jnp.nan_to_num(solution.value))
    return _apply_warp(field, weights, max_shift)


def _apply_warp(
    field: Channels, weights: Float[Array, "num_dims *waves"], max_shift: float
) -> Channels:
    """Moves each point of a field by a Fourier series, which `tanh` keeps within `max_shift`."""
    grid = field.shape[1:]
    num_modes = weights.shape[-1] // 2
    series = weights
    for size in grid:  # Each pass turns the next axis of waves into a grid axis.
        angles = 2 * np.pi * np.outer(np.arange(num_modes + 1), np.arange(size)) / size
        waves = np.concatenate([np.cos(angles), np.sin(angles[1:])]).astype(field.dtype)
        series = jnp.tensordot(series, waves, (1, 0), precision="highest")
    max_cells = (max_shift * np.array(grid, field.dtype)).reshape(-1, *[1] * len(grid))
    sources = list(np.indices(grid).astype(field.dtype) - max_cells * jnp.tanh(series))

    def interpolate(channel: Array) -> Array:
        return map_coordinates(channel, sources, order=1, mode="wrap")

    with jax.numpy_dtype_promotion("standard"):
        return jax.vmap(interpolate)(field)
