"""The Cox-Matthews ETDRK4 scheme as a Diffrax solver."""

import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Complex, Float, Inexact, Int

# Below this |z| the closed forms cancel, and the Taylor series takes over.
_SERIES_RADIUS = 2.0


class Coefficients(NamedTuple):
    """The weights of one ETDRK4 step of size h, for each mode, as Kassam and Trefethen name them.

    Attributes:
        full: exp(hL), which carries the state over the step.
        half: exp(hL / 2), which carries it over half the step.
        q: The weight of N in the three stages.
        f1: The weight in the result of N at the start.
        f2: The weight in the result of the two values of N at the midpoint. It counts twice.
        f3: The weight in the result of N at the last stage.
    """

    full: Inexact[Array, " *shape"]
    half: Inexact[Array, " *shape"]
    q: Inexact[Array, " *shape"]
    f1: Inexact[Array, " *shape"]
    f2: Inexact[Array, " *shape"]
    f3: Inexact[Array, " *shape"]


def coefficients(z: Inexact[Array, " *shape"], h: Inexact[Array, ""] | float = 1) -> Coefficients:
    """The weights of a step of size h, at z = hL. They are accurate to a few roundings."""
    full = jnp.exp(z)
    half = jnp.exp(z / 2)
    is_small = jnp.abs(z) < _SERIES_RADIUS
    phi1, phi2, phi3 = _phi_functions(z, full, is_small)
    # This is (half - 1) / z, which cancels for a small z. But (half - 1) (half + 1) is z phi_1.
    q = jnp.where(is_small, phi1, half - 1) / jnp.where(is_small, half + 1, z)
    return Coefficients(
        full=full,
        half=half,
        q=h * q,
        f1=h * (phi1 - 3 * phi2 + 4 * phi3),
        f2=h * (phi2 - 2 * phi3),
        f3=h * (4 * phi3 - phi2),
    )


def _phi_functions(z: Array, exp_z: Array, is_small: Array) -> tuple[Array, Array, Array]:
    """phi_1, phi_2 and phi_3, where phi_0 = exp(z) and phi_{k+1} = (phi_k - 1 / k!) / z.

    That recurrence cancels for a small z. There phi_3 comes from its Taylor series, and the
    recurrence runs backwards.
    """
    # Each form gets a harmless argument where the other is used, which keeps gradients finite.
    small_z = jnp.where(is_small, z, 0)
    large_z = jnp.where(is_small, 1, z)

    num_terms = 12 if jnp.finfo(z.dtype).bits <= 32 else 22
    series = jnp.zeros_like(z)
    for n in reversed(range(num_terms)):
        series = series * small_z + 1 / math.factorial(n + 3)

    reciprocal = 1 / large_z
    large_phi1 = (exp_z - 1) * reciprocal
    large_phi2 = (large_phi1 - 1) * reciprocal
    # XLA never repeats a division, so this one keeps it from compiling the series into each weight.
    phi3 = jnp.where(is_small, series, large_phi2 - 0.5) / large_z
    phi2 = jnp.where(is_small, 0.5 + small_z * phi3, large_phi2)
    phi1 = jnp.where(is_small, 1 + small_z * phi2, large_phi1)
    return phi1, phi2, phi3


def to_real(y: Complex[Array, " *shape"]) -> Float[Array, "2 *shape"]:
    """Stacks real and imaginary parts."""
    return jnp.stack([y.real, y.imag])


def to_complex(y: Float[Array, "2 *shape"]) -> Complex[Array, " *shape"]:
    """The inverse of `to_real`."""
    return jax.lax.complex(y[0], y[1])


def _times(factor: Inexact[Array, "..."], y: Inexact[Array, "..."]) -> Inexact[Array, "..."]:
    """The product, in the dtype of y. A real y with a complex factor is as `to_real` gives it."""
    if jnp.iscomplexobj(factor) and not jnp.iscomplexobj(y):
        return to_real(_times(factor, to_complex(y)))
    if jnp.iscomplexobj(y) and not jnp.iscomplexobj(factor):  # Two products, not four.
        return jax.lax.complex(_times(factor, y.real), _times(factor, y.imag))
    return jnp.broadcast_to(factor.astype(y.dtype), y.shape) * y


class _ErrorSums(NamedTuple):
    """The two parts of the error estimate, summed over the substeps of one Diffrax step.

    Attributes:
        stage_gap: The distance between N at the last stage of a substep and N at its result.
        fourth_difference: Half the fourth difference of N over the first four substeps. It shows
            an N that varies too fast for the step, to which the stage gap is blind.
    """

    stage_gap: Float[Array, " *shape"]
    fourth_difference: Inexact[Array, " *shape"]


class _Carry(NamedTuple):
    y: Inexact[Array, " *shape"]
    n_last_stage: Inexact[Array, " *shape"]
    sums: _ErrorSums


def _substep(
    nonlinear: Callable[[Array, Array], Array],
    weights: Coefficients,
    t: Float[Array, ""],
    dt: Float[Array, ""],
    y: Array,
) -> tuple[Array, Array, Array]:
    """One ETDRK4 step. Returns the new state, N at the start, and N at the last stage."""
    n_start = nonlinear(t, y)
    carried = _times(weights.half, y)
    a = carried + _times(weights.q, n_start)
    n_a = nonlinear(t + dt / 2, a)
    b = carried + _times(weights.q, n_a)
    n_b = nonlinear(t + dt / 2, b)
    c = _times(weights.half, a) + _times(weights.q, 2 * n_b - n_start)
    n_c = nonlinear(t + dt, c)
    new_y = (
        _times(weights.full, y)
        + _times(weights.f1, n_start)
        + _times(2 * weights.f2, n_a + n_b)
        + _times(weights.f3, n_c)
    )
    return new_y, n_start, n_c


class ETDRK4(diffrax.AbstractSolver):
    """Fourth-order exponential time differencing (Cox and Matthews, 2002).

    Solves dy/dt = L y + N(t, y) for a diagonal L, which it treats exactly. Give N to
    `diffrax.diffeqsolve` as an `ODETerm`. An embedded third-order estimate, which compares the
    last stage with N at the new state, lets step size controllers adapt.

    Output between steps is interpolated linearly, which is poor for stiff modes. Step onto the
    times that you save, with `diffrax.StepTo` or `diffrax.ClipStepSizeController`.

    Example:
        ```python
        import diffrax

        solver = oa.ETDRK4(linear=jnp.array([-1000.0, -1.0]))
        term = diffrax.ODETerm(lambda t, y, args: jnp.cos(y))
        solution = diffrax.diffeqsolve(term, solver, t0=0.0, t1=1.0, dt0=0.1, y0=jnp.ones(2))
        ```

    Attributes:
        linear: The diagonal of L, real or complex, broadcastable to the state. With a complex L
            the state is either complex, or real with the real and imaginary parts stacked on a
            leading axis of length 2. Diffrax warns about the former.
        substeps: How many equal ETDRK4 steps make one Diffrax step. They share their
            coefficients, and Diffrax's work per step. The default is 1.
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
        dt = jnp.asarray((t1 - t0) / self.substeps)
        weights = coefficients(h * self.linear.astype(dtype), h)

        def nonlinear(t: Float[Array, ""], y: Array) -> Array:
            return terms.vf(t, y, args)

        def advance(carry: _Carry, index: Int[Array, ""]) -> tuple[_Carry, None]:
            t = t0 + dt * index.astype(dt.dtype)
            y, n_start, n_last_stage = _substep(nonlinear, weights, t, dt, carry.y)
            sums = self._add_to_sums(carry, n_start, index)
            return _Carry(y=y, n_last_stage=jax.lax.stop_gradient(n_last_stage), sums=sums), None

        zeros = jnp.zeros_like(y0)
        sums = _ErrorSums(stage_gap=zeros.real, fourth_difference=zeros)
        start = _Carry(y=y0, n_last_stage=zeros, sums=sums)
        last, _ = jax.lax.scan(advance, start, jnp.arange(self.substeps))

        if self.substeps >= 4:
            # The earlier gaps stand in for that of the last substep, which saves a call of N.
            sums = self._add_to_sums(last, last.n_last_stage, self.substeps)
            stage_gap = sums.stage_gap * (self.substeps / (self.substeps - 1))
        else:
            sums = self._add_to_sums(last, nonlinear(t1, last.y), self.substeps)
            stage_gap = sums.stage_gap
        error_in_n = stage_gap + jnp.abs(sums.fourth_difference)
        error = _times(jax.lax.stop_gradient(jnp.abs(weights.f3)), error_in_n)

        results: Any = diffrax.RESULTS
        result = results.where(jnp.isfinite(last.y).all(), results.successful, results.nonfinite)
        return last.y, error.astype(y0.dtype), {"y0": y0, "y1": last.y}, None, result

    def _add_to_sums(self, carry: _Carry, n: Array, index: Int[Array, ""] | int) -> _ErrorSums:
        """Adds what N at the start of substep `index` says about the error."""
        n = jax.lax.stop_gradient(n)
        gap = jnp.where(index > 0, jnp.abs(n - carry.n_last_stage), 0)
        stencil = np.zeros(self.substeps + 1, n.dtype)
        if self.substeps >= 4:
            stencil[:5] = np.array([1, -4, 6, -4, 1]) / 2
        return _ErrorSums(
            stage_gap=carry.sums.stage_gap + gap,
            fourth_difference=carry.sums.fourth_difference + jnp.asarray(stencil)[index] * n,
        )
