"""A periodic grid, and the transforms between its fields and their dealiased modes."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Complex, Float


class FourierGrid(eqx.Module):
    """What a spectral equation needs: wavenumbers and transforms.

    Spectra hold only the modes that the 2/3 rule keeps, |m| <= 2 (N // 2) / 3 - 1 on each axis,
    so both transforms dealias. The last axis holds m >= 0. Leading axes, such as species, pass
    through. A coefficient is an amplitude: mode 0 is the mean.

    Attributes:
        num_dims: The number of axes.
        num_points: N, the points on each axis. The end point is left out.
        length: The period.
        cutoff: The highest mode that is kept.
        k: For each axis, the angular wavenumbers 2 pi m / length, shaped to broadcast.
    """

    num_dims: int = eqx.field(static=True)
    num_points: int = eqx.field(static=True)
    length: Float[Array, ""]
    cutoff: int = eqx.field(static=True)
    k: tuple[Float[Array, "..."], ...]

    def __init__(
        self, num_dims: int, num_points: int, length: Float[Array, ""], *, complete: bool = False
    ):
        """With `complete`, `k` covers every mode of a complex FFT and there are no transforms."""
        self.num_dims, self.num_points, self.length = num_dims, num_points, length
        self.cutoff = cutoff = 2 * (num_points // 2) // 3 - 1
        if complete:
            modes = [np.fft.fftfreq(num_points, 1 / num_points)] * num_dims
        else:
            modes = [np.r_[0 : cutoff + 1, -cutoff:0]] * (num_dims - 1) + [np.arange(cutoff + 1)]
        mesh = np.meshgrid(*modes, indexing="ij", sparse=True)
        self.k = tuple(jnp.asarray(2 * np.pi * m, length.dtype) / length for m in mesh)

    @property
    def k_squared(self) -> Float[Array, " *modes"]:
        """|k|^2, the symbol of minus the Laplacian."""
        return sum((k**2 for k in self.k[1:]), self.k[0] ** 2)

    def derivative(self, axis: int = 0) -> Complex[Array, "..."]:
        """i k, the symbol of the derivative along an axis."""
        return 1j * self.k[axis].astype(np.promote_types(self.length.dtype, np.complex64))

    def to_physical(self, u_hat: Complex[Array, "... modes"]) -> Float[Array, "... points"]:
        """The field with these modes."""
        for axis in self._axes[:-1]:
            u_hat = self.widen(u_hat, axis)
        shape = (self.num_points,) * self.num_dims
        return jnp.fft.irfftn(u_hat * float(math.prod(shape)), shape, self._axes)

    def to_spectral(self, u: Float[Array, "... points"]) -> Complex[Array, "... modes"]:
        """The kept modes of a field."""
        u_hat = jnp.fft.rfftn(u, axes=self._axes)[..., : self.cutoff + 1]
        for axis in self._axes[:-1]:
            u_hat = self.narrow(u_hat, axis)
        if self.num_dims > 1:
            # This plane holds each mode and its conjugate. Rounding must not part them, since
            # their difference is invisible in the field and would grow unchecked.
            plane = u_hat[..., :1]
            plane = (plane + mirror(plane, self._axes[:-1])) * 0.5
            u_hat = jnp.concatenate([plane, u_hat[..., 1:]], axis=-1)
        return u_hat * (1 / self.num_points**self.num_dims)

    def widen(self, u_hat: Complex[Array, "..."], axis: int) -> Complex[Array, "..."]:
        """From the kept modes of both signs to all N, along one axis."""
        positive, negative = jnp.split(u_hat, [self.cutoff + 1], axis)
        shape = list(u_hat.shape)
        shape[axis] = self.num_points - shape[axis]
        return jnp.concatenate([positive, jnp.zeros(shape, u_hat.dtype), negative], axis)

    def narrow(self, u_hat: Complex[Array, "..."], axis: int) -> Complex[Array, "..."]:
        """The inverse of `widen`."""
        cut = lambda start, stop: jax.lax.slice_in_dim(u_hat, start, stop, axis=axis % u_hat.ndim)
        kept = [cut(0, self.cutoff + 1), cut(self.num_points - self.cutoff, None)]
        return jnp.concatenate(kept, axis)

    @property
    def _axes(self) -> tuple[int, ...]:
        return tuple(range(-self.num_dims, 0))


def mirror(u_hat: Complex[Array, "..."], axes: tuple[int, ...]) -> Complex[Array, "..."]:
    """The conjugate of the coefficient at -m, along axes that hold modes of both signs."""
    return jnp.conj(jnp.roll(jnp.flip(u_hat, axes), 1, axes))
