"""The low modes of one field, and their combinations that leave masked entries alone."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from ..core import trees
from ..core.matrices import product, svd
from ..core.norms import nonzero, norm
from ..fields.sampler import cosine_transform, filter_field, mode_lengths

Field = Float[Array, " *grid"]
Projector = Float[Array, "modes modes"]

# A combination of modes counts as zero on the masked entries if at most this share of its squared
# norm lies there. It is well above the rounding of float32.
_LEAK = 1e-5
_MOST_MASKED_MODES = 4096  # A mask takes the SVD of a square matrix with a row for each mode.


def is_low(grid: tuple[int, ...], modes: Float[Array, ""], periodic: bool) -> Bool[Array, " *grid"]:
    """Which coefficients of a field belong to modes up to `modes`, in whose dtype they compare."""
    return jnp.asarray(mode_lengths(grid, periodic), modes.dtype) <= modes


def low_pass(field: Field, modes: Float[Array, ""], periodic: bool) -> Field:
    """The field without its modes above `modes`."""
    kept = is_low(field.shape, trees.cast(modes, field.dtype), periodic)
    if periodic:
        return filter_field(field, kept)
    return cosine_transform(jnp.where(kept, cosine_transform(field), 0), inverse=True)


def without(field: Field, direction: Field, negligible: Float[Array, ""]) -> Field:
    """The field without its part along a direction, unless that is no longer than `negligible`."""
    length = norm(direction)
    unit = jnp.where(length > negligible, direction / nonzero(length), 0)
    return field - jnp.sum(field * unit) * unit


class LowModes:
    """An orthonormal basis of the real fields on a grid that have no mode above `modes`."""

    def __init__(self, grid: tuple[int, ...], modes: float, periodic: bool):
        self.grid = grid
        self.periodic = periodic
        self.places = np.flatnonzero(mode_lengths(grid, periodic) <= modes).astype(np.int32)
        if self.places.size > _MOST_MASKED_MODES:
            raise ValueError(
                f"A `BandLimitedBall` with a `mask` can have at most {_MOST_MASKED_MODES} modes in "
                f"all, but `modes={modes:g}` gives {self.places.size} on a grid of shape {grid}."
            )

    def analyse(self, field: Field) -> Float[Array, " modes"]:
        """The coefficients of a field."""
        return (_hartley(field) if self.periodic else cosine_transform(field)).ravel()[self.places]

    def synthesise(self, coefficients: Float[Array, " modes"]) -> Field:
        """The field that has these coefficients."""
        flat = jnp.zeros(self.grid, coefficients.dtype).ravel().at[self.places].set(coefficients)
        spectrum = flat.reshape(self.grid)
        return _hartley(spectrum) if self.periodic else cosine_transform(spectrum, inverse=True)

    def projector(self, unit: Field) -> Projector:
        """Projects coefficients onto those of the fields that vanish wherever `unit` does."""

        def masked_part(coefficients: Float[Array, " modes"]) -> Float[Array, " modes"]:
            return self.analyse(jnp.where(unit == 0, self.synthesise(coefficients), 0))

        identity = jnp.eye(self.places.size, dtype=unit.dtype)
        vectors, leaks, _ = svd(jax.lax.map(masked_part, identity))
        vanishing = jnp.where(leaks[None] <= _LEAK, vectors, 0)
        return product(vanishing, vanishing.T)


def _hartley(field: Field) -> Field:
    """The real counterpart of the Fourier transform. It is orthogonal, and its own inverse."""
    spectrum = jnp.fft.fftn(field.astype(np.promote_types(field.dtype, np.complex64)))
    return (spectrum.real - spectrum.imag) / field.size**0.5
