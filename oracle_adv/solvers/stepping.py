"""Step size control for ETDRK4, and the Diffrax solve that uses it."""

import functools
import math
from collections.abc import Callable
from typing import Any

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
from diffrax import RESULTS
from jaxtyping import Array, Complex, Float, Inexact

from ..core import trees
from ..core.norms import nonzero, norm
from ..core.status import Solution, Status, first_failure, require
from .etdrk4 import ETDRK4, to_complex, to_real

Modes = Complex[Array, " *modes"]
State = Float[Array, "2 *modes"]
Time = Float[Array, ""]

BLOCK = 4  # ETDRK4 steps in one Diffrax step, which is also the distance between checkpoints.
_RUNGS = 8  # Step sizes to choose from in each factor of two.
_UNSTABLE_ERROR = 0.05  # A fixed step with a larger relative error has left the solution.


def _powers(y0: State, y1: State, y_error: State) -> Float[Array, "3 *modes"]:
    """The squared size of each mode of the three, on a common scale that avoids underflow."""
    y0, y1, y_error = jax.lax.stop_gradient((y0, y1, y_error))
    scale = 1 / nonzero(jnp.max(jnp.maximum(jnp.abs(y0), jnp.abs(y1))))
    return jnp.stack([(y[0] * scale) ** 2 + (y[1] * scale) ** 2 for y in (y0, y1, y_error)])


def _relative_error(powers: Float[Array, "3 *modes"]) -> Float[Array, ""]:
    before, after, error = powers.reshape(3, -1).sum(axis=1)
    error = jnp.sqrt(error / nonzero(jnp.maximum(before, after)))
    return jnp.where(jnp.isfinite(error), error, jnp.inf)


class _AdaptiveSteps(diffrax.AbstractStepSizeController):
    """Takes the longest blocks that the error estimate and the stability limit allow.

    Lengths come from a fixed ladder, so they are piecewise constant in the input. That makes the
    derivative at fixed steps the derivative of the whole solve.
    """

    end: Time
    growth: Float[Array, "..."]
    tolerance: float
    max_step: Callable[[State], Time]
    max_steps: int

    def wrap(self, direction: Any) -> "_AdaptiveSteps":
        return self

    def _error_ratio(
        self, t: Time, span: Time, powers: Float[Array, "3 *modes"]
    ) -> Float[Array, ""]:
        """The error of the block that ends at t, as it would show at the end, over the tolerance.

        Errors in damped modes fade, except for the share that they pass to other modes. That
        share is largest in the first blocks, while a rough input is being smoothed.
        """
        share = jnp.maximum(0.01, (span / t) ** 3)
        left = jnp.clip(jnp.exp(self.growth * jnp.maximum(self.end - t, 0)), 0.01, 1)
        left = jnp.broadcast_to(left, powers.shape[1:])
        weights = jnp.stack([left, left, jnp.maximum(left, share)]) ** 2
        return _relative_error(weights * powers) / self.tolerance

    def _next_time(self, t: Time, wanted: Time, y: State) -> Time:
        wanted = jnp.minimum(
            wanted, BLOCK * jax.lax.stop_gradient(self.max_step(jax.lax.stop_gradient(y)))
        )
        rung = self.end * jnp.exp2(jnp.floor(_RUNGS * jnp.log2(wanted / self.end)) / _RUNGS)
        blocks = jnp.ceil((self.end - t) / rung - 0.01)
        return jnp.where(blocks <= 1, self.end, t + (self.end - t) / blocks)

    def init(self, terms, t0, t1, y0, dt0, args, func, error_order):  # pyright: ignore
        y0, slope = jax.lax.stop_gradient((y0, terms.vf(t0, y0, args)))
        turnover = norm(y0) / norm(slope)
        wanted = 2 * BLOCK * self.tolerance**0.25 * turnover
        return self._next_time(t0, jnp.where(wanted > 0, wanted, self.end), y0), None  # pyright: ignore

    def adapt_step_size(self, t0, t1, y0, y1, args, y_error, error_order, state):  # pyright: ignore
        powers = _powers(y0, y1, y_error)  # pyright: ignore
        keep = self._error_ratio(t1, t1 - t0, powers) <= 1  # pyright: ignore
        start = jnp.where(keep, t1, t0)
        ratio = self._error_ratio(start + (t1 - t0), t1 - t0, powers)  # pyright: ignore
        wanted = (t1 - t0) * jnp.clip(0.9 * ratio**-0.25, 0.2, 4)
        stop = self._next_time(start, wanted, jnp.where(keep, y1, y0))
        # Give up at once on steps so short that even a hundredfold recovery would not finish.
        feasible = (stop - start) * (100.0 * self.max_steps / BLOCK) >= self.end - start
        feasible &= trees.all_finite(y0)
        result = RESULTS.where(feasible, RESULTS.successful, RESULTS.max_steps_reached)
        return keep, start, stop, False, None, result


class _FixedSteps(diffrax.AbstractStepSizeController):
    """Takes equal blocks, and stops where they turn unstable while still finite."""

    end: Time
    blocks: int

    def wrap(self, direction: Any) -> "_FixedSteps":
        return self

    def _time(self, block: Array) -> Time:
        return jnp.where(block < self.blocks, block * (self.end / self.blocks), self.end)

    def init(self, terms, t0, t1, y0, dt0, args, func, error_order):  # pyright: ignore
        block = jnp.ones_like(self.end)
        return self._time(block), block

    def adapt_step_size(self, t0, t1, y0, y1, args, y_error, error_order, block):  # pyright: ignore
        error = _relative_error(_powers(y0, y1, y_error))  # pyright: ignore
        result = RESULTS.where(error < _UNSTABLE_ERROR, RESULTS.successful, RESULTS.nonfinite)  # pyright: ignore
        return True, t1, self._time(block + 1), False, block + 1, result


class _Blocks(diffrax.AbstractWrappedSolver):
    """Steps on complex modes, while Diffrax holds their two parts.

    Attributes:
        guard: Whether to keep the NaN of a rejected step out of the gradient, where 0 * NaN would
            spread it.
    """

    solver: ETDRK4
    guard: bool = eqx.field(static=True)

    @property
    def term_structure(self):  # pyright: ignore
        return self.solver.term_structure

    @property
    def interpolation_cls(self):  # pyright: ignore
        return self.solver.interpolation_cls

    def init(self, *args: Any) -> None:  # pyright: ignore
        return self.solver.init(*args)

    def func(self, *args: Any) -> Array:  # pyright: ignore
        return self.solver.func(*args)

    def step(self, terms, t0, t1, y0, args, solver_state, made_jump):
        def block(y: State) -> tuple[State, State]:
            y1, error, *_ = self.solver.step(terms, t0, t1, to_complex(y), args, None, made_jump)
            return to_real(y1), to_real(error)

        if self.guard:
            arrays, rest = eqx.partition(eqx.filter_closure_convert(block, y0), eqx.is_array)
            y1, error = _call_block(lambda arrays, y: eqx.combine(arrays, rest)(y), arrays, y0)  # pyright: ignore
        else:
            y1, error = block(y0)
        return y1, error, {"y0": y0, "y1": y1}, None, RESULTS.successful


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _call_block(block: Callable, *args: Any) -> tuple[State, State]:
    return block(*args)


def _call_block_forward(block: Callable, *args: Any):
    y1, pullback, error = eqx.filter_vjp(block, *args, has_aux=True)
    return (y1, error), pullback


def _call_block_backward(_: Callable, pullback: Callable, cotangents: tuple[State, State]):
    gradients = pullback(cotangents[0])
    used = jnp.any(cotangents[0] != 0)
    return trees.where(used, gradients, jax.tree.map(jnp.zeros_like, gradients))


_call_block.defvjp(_call_block_forward, _call_block_backward)


def fixed_step_count(time: float, dt: float) -> int:
    """The fewest equal steps that are no longer than `dt`, up to rounding."""
    return math.ceil(time / dt * (1 - 1e-7))


def integrate(
    linear: Inexact[Array, "..."],
    nonlinear: Callable[[Modes], Modes],
    max_step: Callable[[State], Time],
    y0: State,
    *,
    time: float,
    dt: float | None,
    tolerance: float,
    max_steps: int,
    checkpoints: int,
    forward_mode: bool,
) -> tuple[Solution, Array]:
    """Solves dy/dt = linear * y + nonlinear(y). Returns y(time) and the number of steps tried."""
    end = jnp.asarray(time, y0.dtype)
    if dt is None:
        substeps, blocks = BLOCK, -(-max_steps // BLOCK)
        growth = jax.lax.stop_gradient(jnp.real(linear).astype(y0.dtype))
        controller = _AdaptiveSteps(end, growth, tolerance, max_step, max_steps)
    else:
        steps = fixed_step_count(time, dt)
        substeps = max(n for n in range(1, 2 * BLOCK + 1) if steps % n == 0)
        blocks = steps // substeps
        controller = _FixedSteps(end, blocks)

    def field(t: Time, y: State | Modes, args: None) -> State | Modes:
        return nonlinear(y) if jnp.iscomplexobj(y) else to_real(nonlinear(to_complex(y)))

    reverse = diffrax.RecursiveCheckpointAdjoint(checkpoints)
    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(field),  # pyright: ignore
        _Blocks(ETDRK4(linear, substeps), guard=dt is None and not forward_mode),
        jnp.zeros_like(end),
        end,
        None,
        y0,
        stepsize_controller=controller,
        adjoint=diffrax.ForwardMode() if forward_mode else reverse,
        max_steps=blocks,
        throw=False,
    )
    status = first_failure(
        require(trees.all_finite(y0), Status.INVALID_INPUT),
        require(
            solution.result == RESULTS.successful,
            Status.MAX_STEPS if dt is None else Status.UNSTABLE,
        ),
    )
    return Solution(solution.ys[0], status), solution.stats["num_steps"] * substeps  # pyright: ignore
