"""The Cox-Matthews ETDRK4 scheme as a Diffrax solver."""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Complex, Float, Inexact

# Below this |z| the closed forms cancel, and the Taylor series takes over.
_SERIES_RADIUS = 2.0


def coefficients(z: Inexact[Array, " *shape"]) -> tuple[Inexact[Array, " *shape"], ...]:
    """E, E2, and Q, f1, f2, f3 divided by the step h, at z = hL, accurate to a few roundings."""
    small = jnp.abs(z) < _SERIES_RADIUS
    near, r = jnp.where(small, z, 0), 1 / jnp.where(small, 1, z)
    terms = 14 if jnp.finfo(z.dtype).bits <= 32 else 25

    def series(weight: Callable[[int], float]) -> Array:
        total = jnp.zeros_like(near)
        for n in reversed(range(terms)):
            total = total * near + weight(n)
        return total

    full, half = jnp.exp(z), jnp.exp(z / 2)
    fact = math.factorial
    # Written in r = 1/z, so that a very stiff mode cannot overflow.
    pairs = [
        (series(lambda n: 0.5 ** (n + 1) / fact(n + 1)), (half - 1) * r),
        (
            series(lambda n: (n + 1) ** 2 / fact(n + 3)),
            r * (full * (1 + r * (4 * r - 3)) - r * (4 * r + 1)),
        ),
        (series(lambda n: (n + 1) / fact(n + 3)), r * r * (1 + 2 * r + full * (1 - 2 * r))),
        (
            series(lambda n: (1 - n) / fact(n + 3)),
            r * (full * r * (4 * r - 1) - 1 - r * (4 * r + 3)),
        ),
    ]
    return full, half, *(jnp.where(small, a, b) for a, b in pairs)


def to_real(y: Complex[Array, " *shape"]) -> Float[Array, "2 *shape"]:
    """Stacks real and imaginary parts."""
    return jnp.stack([y.real, y.imag])


def to_complex(y: Float[Array, "2 *shape"]) -> Complex[Array, " *shape"]:
    """The inverse of `to_real`."""
    return jax.lax.complex(y[0], y[1])


def _times(factor: Inexact[Array, "..."], y: Inexact[Array, "..."]) -> Inexact[Array, "..."]:
    if jnp.iscomplexobj(factor) and not jnp.iscomplexobj(y):
        return to_real(_times(factor, to_complex(y)))
    if jnp.iscomplexobj(y) and not jnp.iscomplexobj(factor):  # Two products, not four.
        return jax.lax.complex(_times(factor, y.real), _times(factor, y.imag))
    return jnp.broadcast_to(factor.astype(y.dtype), y.shape) * y


class ETDRK4(diffrax.AbstractSolver):
    """Fourth-order exponential time differencing (Cox and Matthews, 2002).

    Solves dy/dt = L y + N(t, y) for a diagonal L, which it treats exactly. Give N to
    `diffrax.diffeqsolve` as an `ODETerm`. An embedded third-order estimate, which compares the
    last stage with N at the new state, lets step size controllers adapt.

    Output between steps is interpolated linearly, which is poor for stiff modes. Step onto the
    times that you save, with `diffrax.StepTo` or `diffrax.ClipStepSizeController`.

    Attributes:
        linear: The diagonal of L, real or complex, broadcastable to the state. With a complex L
            the state is either complex, or real with the real and imaginary parts stacked on a
            leading axis of length 2. Diffrax warns about the former.
        substeps: How many equal ETDRK4 steps make one Diffrax step. They share their
            coefficients, and Diffrax's work per step.
    """

    linear: Inexact[Array, "..."] = eqx.field(converter=jnp.asarray)
    substeps: int = eqx.field(default=1, static=True)

    term_structure: ClassVar = diffrax.AbstractTerm
    interpolation_cls: ClassVar = diffrax.LocalLinearInterpolation

    def __check_init__(self):
        if self.substeps < 1:
            raise ValueError(f"`substeps` must be at least 1, but is {self.substeps}.")

    def order(self, terms: Any) -> int:
        return 4

    def init(self, terms: Any, t0: Any, t1: Any, y0: Array, args: Any) -> None:
        if jnp.iscomplexobj(self.linear) and not jnp.iscomplexobj(y0) and y0.shape[:1] != (2,):
            raise ValueError(
                "With a complex `linear`, the state must be complex, or real with a leading axis "
                f"of length 2 for its two parts. It is real with shape {y0.shape}."
            )

    def func(self, terms: Any, t0: Any, y0: Array, args: Any) -> Array:
        return _times(self.linear, y0) + terms.vf(t0, y0, args)

    def step(
        self, terms: Any, t0: Any, t1: Any, y0: Array, args: Any, solver_state: None, made_jump: Any
    ) -> tuple[Array, Array, dict[str, Any], None, diffrax.RESULTS]:
        complex_dtype = np.promote_types(y0.dtype, np.complex64)
        dtype = complex_dtype if jnp.iscomplexobj(self.linear) else y0.real.dtype
        # Diffrax's clock always runs forwards; the control carries the direction.
        h = jnp.asarray(terms.contr(t0, t1) / self.substeps).astype(dtype)
        tick = jnp.asarray((t1 - t0) / self.substeps)
        e, e2, *weights = coefficients(h * self.linear.astype(dtype))
        q, f1, f2, f3 = (h * weight for weight in weights)

        # Two parts make the error estimate. The gap between the last stage and N at the new state
        # is blind to an N that varies too fast for the step, which its fourth difference shows.
        stencil = np.zeros(self.substeps + 1, y0.dtype)
        if self.substeps >= 4:
            stencil[:5] = np.array([1, -4, 6, -4, 1]) / 2

        def observe(n_y: Array, n_c: Array, sums: tuple[Array, Array], index: Any):
            n_y, n_c = jax.lax.stop_gradient((n_y, n_c))
            gap = jnp.where(index > 0, jnp.abs(n_y - n_c), 0)
            return sums[0] + gap, sums[1] + jnp.asarray(stencil)[index] * n_y

        def substep(carry: tuple[Array, Array, tuple[Array, Array]], index: Array):
            y, n_c, sums = carry
            t = t0 + tick * index.astype(tick.dtype)
            n_y = terms.vf(t, y, args)
            sums = observe(n_y, n_c, sums, index)
            decayed = _times(e2, y)
            a = decayed + _times(q, n_y)
            n_a = terms.vf(t + tick / 2, a, args)
            n_b = terms.vf(t + tick / 2, decayed + _times(q, n_a), args)
            n_c = terms.vf(t + tick, _times(e2, a) + _times(q, 2 * n_b - n_y), args)
            y = _times(e, y) + _times(f1, n_y) + _times(2 * f2, n_a + n_b) + _times(f3, n_c)
            return (y, jax.lax.stop_gradient(n_c), sums), None

        zero = jnp.zeros_like(y0)
        start = (y0, zero, (zero.real, zero))
        (y1, n_c, sums), _ = jax.lax.scan(substep, start, jnp.arange(self.substeps))
        if self.substeps >= 4:  # The gaps so far stand for the last one, which saves a call of N.
            gap, difference = observe(n_c, n_c, sums, self.substeps)
            gap = gap * (self.substeps / (self.substeps - 1))
        else:
            gap, difference = observe(terms.vf(t1, y1, args), n_c, sums, self.substeps)
        error = _times(jax.lax.stop_gradient(jnp.abs(f3)), gap + jnp.abs(difference))
        results: Any = diffrax.RESULTS
        result = results.where(jnp.isfinite(y1).all(), results.successful, results.nonfinite)
        return y1, error.astype(y0.dtype), {"y0": y0, "y1": y1}, None, result
