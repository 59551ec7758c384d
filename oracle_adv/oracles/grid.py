"""A periodic grid, and the transforms between its fields and their dealiased modes."""

import equinox as eqx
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
        return 1j * self.k[axis].astype(jnp.promote_types(self.length.dtype, jnp.complex64))

    def to_physical(self, u_hat: Complex[Array, "... modes"]) -> Float[Array, "... points"]:
        """The field with these modes."""
        n, keep = self.num_points, self.cutoff + 1
        # One axis at a time, so that no transform runs over rows of zeros.
        for axis in range(-self.num_dims, -1):
            u_hat = jnp.moveaxis(u_hat, axis, -1)
            gap = jnp.zeros((*u_hat.shape[:-1], n - u_hat.shape[-1]), u_hat.dtype)
            u_hat = jnp.concatenate([u_hat[..., :keep], gap, u_hat[..., keep:]], axis=-1)
            u_hat = jnp.moveaxis(jnp.fft.ifft(u_hat), -1, axis)
        return jnp.fft.irfft(u_hat * float(n**self.num_dims), n)

    def to_spectral(self, u: Float[Array, "... points"]) -> Complex[Array, "... modes"]:
        """The kept modes of a field."""
        n, keep = self.num_points, self.cutoff + 1
        u_hat = jnp.fft.rfft(u)[..., :keep] * (1 / n**self.num_dims)
        for axis in range(-2, -self.num_dims - 1, -1):
            u_hat = jnp.fft.fft(jnp.moveaxis(u_hat, axis, -1))
            u_hat = jnp.concatenate([u_hat[..., :keep], u_hat[..., n - self.cutoff :]], axis=-1)
            u_hat = jnp.moveaxis(u_hat, -1, axis)
        return u_hat
