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
from jaxtyping import Array, Complex, Float, Int

Field = Float[Array, " *points"]
Spectrum = Complex[Array, " *modes"]


class FourierGrid(eqx.Module):
    """The wavenumbers of a periodic grid, and the transforms between its fields and their modes.

    The methods of an [`AbstractSpectralPDE`][oracle_adv.AbstractSpectralPDE] receive one. Its
    spectra hold only the modes m that the 2/3 rule keeps, those with |m| <= `cutoff` on each axis,
    so both transforms dealias. The last axis holds m = 0, ..., `cutoff`, since fields are real.
    The others hold 0, ..., `cutoff` and then -`cutoff`, ..., -1. Leading axes, such as species,
    pass through. Each coefficient is an amplitude, so mode 0 is the mean of the field.

    Example:
        ```python
        grid = oa.FourierGrid(num_dims=1, num_points=16, length=jnp.array(2 * jnp.pi))
        x = 2 * jnp.pi * jnp.arange(16) / 16
        slope = grid.to_physical(grid.derivative() * grid.to_spectral(jnp.sin(x)))
        print(jnp.allclose(slope, jnp.cos(x), atol=1e-5))  # -> True
        ```

    Attributes:
        num_dims: The number of axes.
        num_points: The number of points on each axis. The end point is left out.
        length: The period of each axis, as a JAX scalar. Its dtype is that of the wavenumbers.
        cutoff: The highest mode that is kept. The default is that of the 2/3 rule, 2 (`num_points`
            // 2) // 3 - 1.
        complete: Whether `k` covers every mode of a complex FFT instead. No transform then applies.
            The default is false.
        k: For each axis, the angular wavenumbers 2 pi m / `length`, shaped to broadcast against a
            spectrum.
    """

    num_dims: int = eqx.field(static=True)
    num_points: int = eqx.field(static=True)
    length: Float[Array, ""]
    cutoff: int = eqx.field(static=True)
    complete: bool = eqx.field(static=True)
    k: tuple[Float[Array, "..."], ...]

    def __init__(
        self,
        num_dims: int,
        num_points: int,
        length: Float[Array, ""],
        *,
        cutoff: int | None = None,
        complete: bool = False,
    ):
        self.num_dims = num_dims
        self.num_points = num_points
        self.length = length
        self.cutoff = 2 * (num_points // 2) // 3 - 1 if cutoff is None else cutoff
        self.complete = complete
        self.k = tuple(jnp.asarray(2 * np.pi * m, length.dtype) / length for m in self._modes())

    def _modes(self) -> tuple[np.ndarray, ...]:
        """For each axis, the numbers m of the modes, shaped to broadcast against a spectrum."""
        if self.complete:
            modes = [np.fft.fftfreq(self.num_points, 1 / self.num_points)] * self.num_dims
        else:
            non_negative = np.arange(self.cutoff + 1)
            both_signs = np.concatenate([non_negative, np.arange(-self.cutoff, 0)])
            modes = [both_signs] * (self.num_dims - 1) + [non_negative]
        return np.meshgrid(*modes, indexing="ij", sparse=True)

    @property
    def highest_mode(self) -> Int[np.ndarray, " *modes"]:
        """For each entry of a spectrum, the largest |m| over the axes."""
        return np.rint(np.abs(np.broadcast_arrays(*self._modes())).max(axis=0)).astype(int)

    @property
    def k_squared(self) -> Float[Array, " *modes"]:
        """|k|^2, the symbol of minus the Laplacian."""
        return sum((k**2 for k in self.k[1:]), self.k[0] ** 2)

    def derivative(self, axis: int = 0) -> Complex[Array, "..."]:
        """i k, the symbol of the derivative along an axis."""
        return 1j * self.k[axis].astype(np.promote_types(self.length.dtype, np.complex64))

    def to_physical(self, u_hat: Spectrum) -> Field:
        """The field with these modes."""
        u_hat = self._of_real_field(u_hat)
        for axis in self._axes[:-1]:
            u_hat = self.widen(u_hat, axis)
        shape = (self.num_points,) * self.num_dims
        return jnp.fft.irfftn(u_hat * float(math.prod(shape)), shape, self._axes)

    def to_spectral(self, u: Field) -> Spectrum:
        """The kept modes of a field."""
        u_hat = jnp.fft.rfftn(u, axes=self._axes)[..., : self.cutoff + 1]
        for axis in self._axes[:-1]:
            u_hat = self.narrow(u_hat, axis)
        return self._of_real_field(u_hat) * (1 / self.num_points**self.num_dims)

    def _of_real_field(self, u_hat: Spectrum) -> Spectrum:
        """The nearest modes that belong to a real field. In one dimension, mode 0 becomes real.

        Where the last mode number is 0, a spectrum holds each mode and also its conjugate. Rounding
        must not part them, since their difference is invisible in the field and would grow
        unchecked. An inverse real FFT on a CPU ignores that difference, but one on a GPU need not.
        The gradient of a real FFT is such an inverse, so both transforms pass through here.
        """
        plane, others = jnp.split(u_hat, [1], axis=-1)
        plane = (plane + _mirror(plane, self._axes[:-1])) * 0.5
        return jnp.concatenate([plane, others], axis=-1)

    def pointwise(self, fn: Callable[[Field], Field], u_hat: Spectrum) -> Spectrum:
        """The modes of `fn(u)`, for a function that treats all points alike.

        It equals `to_spectral(fn(to_physical(u_hat)))`, and is faster in one dimension on a CPU.

        Args:
            fn: A function of the field, which may mix species. It gets the points in several
                groups, so it must not read their positions, their neighbours or their mean.
            u_hat: The modes of u.
        """
        can_pack = self.num_dims == 1 and self.num_points % 2 == 0 and self.num_points > 8
        if not can_pack or jax.default_backend() != "cpu":
            return self.to_spectral(fn(self.to_physical(u_hat)))
        # A complex transform of half the length is faster than a real one, and `fn` does not need
        # the points to be interleaved again.
        packed = self._to_packed(u_hat)
        even = fn(packed.real).astype(packed.real.dtype)
        odd = fn(packed.imag).astype(packed.real.dtype)
        return self._from_packed(jax.lax.complex(even, odd))

    def _to_packed(self, u_hat: Spectrum) -> Complex[Array, "*species half"]:
        """The field's even points plus i times its odd points, in one dimension.

        On that grid of half the length, mode -m of the field lands on mode `half` - m. So the
        lowest modes of the packed field come from the field's positive modes, the highest from its
        negative ones, and those in the middle from both.

        The modes of both signs are weighted as one array, here and in `_from_packed`. That keeps
        XLA from merging the caller's arithmetic into each of the pieces. All four stages of a time
        step then have the same kernels, which are compiled only once.
        """
        half = self.num_points // 2
        num_kept = self.cutoff + 1
        num_low = half - self.cutoff
        both_signs = _times(half * self._packing_weights, jnp.concatenate([u_hat, u_hat], axis=-1))
        cuts = [num_low, num_kept, num_kept + 1]  # The mean counts only once.
        low, middle_positive, _, negative = jnp.split(both_signs, cuts, axis=-1)
        middle_negative, high = jnp.split(_reflect(negative), [num_kept - num_low], axis=-1)
        middle = middle_positive + middle_negative
        return jnp.fft.ifft(jnp.concatenate([low, middle, high], axis=-1))

    def _from_packed(self, packed: Complex[Array, "*species half"]) -> Spectrum:
        """The kept modes of a field that is packed as `_to_packed` returns it."""
        num_kept = self.cutoff + 1
        num_low = self.num_points // 2 - self.cutoff
        low, middle, high = jnp.split(jnp.fft.fft(packed), [num_low, num_kept], axis=-1)
        negative = _reflect(jnp.concatenate([middle, high, low[..., :1]], axis=-1))
        weights = np.conj(self._packing_weights) / (2 * self.num_points)
        both_signs = _times(weights, jnp.concatenate([low, middle, negative], axis=-1))
        from_positive, from_negative = jnp.split(both_signs, 2, axis=-1)
        modes = from_positive + from_negative
        # Rounding must not give the mean an imaginary part, which would grow unchecked.
        all_but_mean = np.where(np.arange(num_kept) == 0, 0.0, 1.0)
        return jax.lax.complex(modes.real, _times(all_but_mean, modes.imag))

    @property
    def _packing_weights(self) -> Complex[np.ndarray, " 2*modes"]:
        """The weights in the packed field of the positive modes, and then of the negative ones."""
        # A mode gains this phase from an even point to the next odd one.
        phase = np.exp(2j * np.pi * np.arange(self.cutoff + 1) / self.num_points)
        return np.concatenate([1 + 1j * phase, 1 - 1j * phase])

    def widen(self, u_hat: Complex[Array, "..."], axis: int) -> Complex[Array, "..."]:
        """Fills in zeros for the dropped modes, along an axis that holds modes of both signs."""
        positive, negative = jnp.split(u_hat, [self.cutoff + 1], axis)
        shape = list(u_hat.shape)
        shape[axis] = self.num_points - shape[axis]
        return jnp.concatenate([positive, jnp.zeros(shape, u_hat.dtype), negative], axis)

    def narrow(self, u_hat: Complex[Array, "..."], axis: int) -> Complex[Array, "..."]:
        """Removes the dropped modes along an axis. It is the inverse of `widen`."""
        cuts = [self.cutoff + 1, self.num_points - self.cutoff]
        positive, _, negative = jnp.split(u_hat, cuts, axis)
        return jnp.concatenate([positive, negative], axis)

    @property
    def _axes(self) -> tuple[int, ...]:
        return tuple(range(-self.num_dims, 0))


def _times(factor: np.ndarray, modes: Array) -> Array:
    """Multiplies along the last axis, in the dtype of the modes."""
    return jnp.broadcast_to(factor.astype(modes.dtype), modes.shape) * modes


def _reflect(modes: Spectrum) -> Spectrum:
    """The conjugates, in reverse order along the last axis."""
    return jnp.conj(jnp.flip(modes, axis=-1))


def _mirror(u_hat: Complex[Array, "..."], axes: tuple[int, ...]) -> Complex[Array, "..."]:
    """The conjugate of the coefficient at -m, along axes that hold modes of both signs."""
    for axis in axes:
        zero, others = jnp.split(u_hat, [1], axis)
        u_hat = jnp.concatenate([zero, jnp.flip(others, axis)], axis)
    return jnp.conj(u_hat)
