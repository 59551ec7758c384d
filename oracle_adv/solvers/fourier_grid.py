"""A periodic grid, and the transforms between its fields and their dealiased modes.

Modes are moved by `split` and `concatenate`, which are each other's transposes. A slice transposes
to padding, which XLA does not vectorise on a CPU.
"""

import math
from collections.abc import Callable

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
            plane = (plane + _mirror(plane, self._axes[:-1])) * 0.5
            u_hat = jnp.concatenate([plane, u_hat[..., 1:]], axis=-1)
        return u_hat * (1 / self.num_points**self.num_dims)

    def pointwise(
        self, fn: Callable[[Array], Array], u_hat: Complex[Array, "... modes"]
    ) -> Complex[Array, "... modes"]:
        """`to_spectral(fn(to_physical(u_hat)))`, for an `fn` that treats all points alike.

        It is faster in one dimension on a CPU. `fn` may mix species. It gets the points in
        several groups, so it must not read their positions, their neighbours or their mean.
        """
        packs = self.num_dims == 1 and self.num_points % 2 == 0 and self.num_points > 8
        if not packs or jax.default_backend() != "cpu":
            return self.to_spectral(fn(self.to_physical(u_hat)))
        # The even and the odd points are the two parts of a complex field of half the length. Its
        # transforms are the faster kind, and `fn` needs no order among the points.
        half, kept = self.num_points // 2, self.cutoff + 1
        alone = half - self.cutoff  # Its first modes, on which no negative mode of u lands.
        turn = 1j * np.exp(2j * np.pi * np.arange(kept) / self.num_points)
        times = lambda factor, a: jnp.broadcast_to(factor.astype(a.dtype), a.shape) * a
        reflect = lambda a: jnp.conj(jnp.flip(a, -1))

        low, shared = jnp.split(times(half * (1 + turn), u_hat), [alone], -1)
        negative = reflect(times(half * (1 - turn), u_hat)[..., 1:])
        overlap, high = jnp.split(negative, [kept - alone], -1)
        z = jnp.fft.ifft(jnp.concatenate([low, shared + overlap, high], -1))

        z_hat = jnp.fft.fft(jax.lax.complex(*(fn(u).astype(u.dtype) for u in (z.real, z.imag))))
        low, shared, high = jnp.split(z_hat, [alone, kept], -1)
        positive = jnp.concatenate([low, shared], -1)
        negative = reflect(jnp.concatenate([shared, high, low[..., :1]], -1))
        weights = np.conj([1 + turn, 1 - turn]) / (2 * self.num_points)
        modes = times(weights[0], positive) + times(weights[1], negative)
        # Rounding must not give the mean an imaginary part, which would grow unchecked.
        return jax.lax.complex(modes.real, times(np.arange(kept) > 0, modes.imag))

    def widen(self, u_hat: Complex[Array, "..."], axis: int) -> Complex[Array, "..."]:
        """From the kept modes of both signs to all N, along one axis."""
        positive, negative = jnp.split(u_hat, [self.cutoff + 1], axis)
        shape = list(u_hat.shape)
        shape[axis] = self.num_points - shape[axis]
        return jnp.concatenate([positive, jnp.zeros(shape, u_hat.dtype), negative], axis)

    def narrow(self, u_hat: Complex[Array, "..."], axis: int) -> Complex[Array, "..."]:
        """The inverse of `widen`."""
        cuts = [self.cutoff + 1, self.num_points - self.cutoff]
        positive, _, negative = jnp.split(u_hat, cuts, axis)
        return jnp.concatenate([positive, negative], axis)

    @property
    def _axes(self) -> tuple[int, ...]:
        return tuple(range(-self.num_dims, 0))


def _mirror(u_hat: Complex[Array, "..."], axes: tuple[int, ...]) -> Complex[Array, "..."]:
    """The conjugate of the coefficient at -m, along axes that hold modes of both signs."""
    for axis in axes:
        zero, others = jnp.split(u_hat, [1], axis)
        u_hat = jnp.concatenate([zero, jnp.flip(others, axis)], axis)
    return jnp.conj(u_hat)
