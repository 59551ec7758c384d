"""The Diffrax solve that advances Fourier modes by ETDRK4."""

import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Inexact, Int, PyTree

from ..core import trees
from ..core.status import Status, first_failure, require
from .etdrk4 import ETDRK4, to_complex, to_real
from .fourier_grid import Spectrum
from .resolution import Crowding, CutoffWatch
from .step_control import RESULTS, STEPS_PER_BLOCK, AdaptiveSteps, Error, FixedSteps, State, Time


def fixed_step_count(time: float, dt: float) -> int:
    """The fewest equal steps that are no longer than `dt`, up to rounding."""
    return math.ceil(time / dt * (1 - 1e-7))


class Integrated(NamedTuple):
    """The result of `integrate`.

    Attributes:
        u_hat: The modes at the final time.
        status: Whether the steps reached that time.
        num_steps: The number of ETDRK4 steps that were tried.
        crowding: The record for the estimate of the grid's error, if there was a `watch`.
    """

    u_hat: Spectrum
    status: Int[Array, ""]
    num_steps: Int[Array, ""]
    crowding: Crowding | None


def integrate(
    u_hat: Spectrum,
    *,
    linear: Inexact[Array, "..."],
    nonlinear: Callable[[Spectrum], Spectrum],
    max_step: Callable[[Spectrum], Time],
    time: float,
    dt: float | None,
    tolerance: float,
    max_steps: int,
    checkpoints: int,
    forward_mode: bool,
    watch: CutoffWatch | None,
) -> Integrated:
    """Solves du/dt = linear * u + nonlinear(u), from the modes `u_hat` at time 0.

    The keywords are the methods and fields of `AbstractSpectralPDE` with the same names. Only
    adaptive steps take a `watch`.
    """
    # Under `jit` these are traced once, however often they are called. Without `inline`, a gradient
    # under `vmap` would copy the stored stages into another order of axes and back.
    nonlinear = jax.jit(nonlinear, inline=True)
    max_step = jax.jit(max_step)

    y0 = to_real(u_hat)
    finite_start = trees.all_finite(y0)
    end = jnp.asarray(time, y0.dtype)
    if dt is None:
        substeps = STEPS_PER_BLOCK
        max_blocks = math.ceil(max_steps / substeps)
        failure = Status.MAX_STEPS
        controller = AdaptiveSteps(
            end=end,
            growth_rate=jax.lax.stop_gradient(jnp.real(linear).astype(y0.dtype)),
            tolerance=tolerance,
            max_step=lambda y: max_step(to_complex(y)),
            max_steps=max_steps,
            finite_start=finite_start,
            watch=watch,
        )
    else:
        num_steps = fixed_step_count(time, dt)
        substeps = max(n for n in range(1, 2 * STEPS_PER_BLOCK + 1) if num_steps % n == 0)
        max_blocks = num_steps // substeps
        failure = Status.UNSTABLE
        controller = FixedSteps(end=end, num_blocks=max_blocks)

    def vector_field(t: Any, y: State | Spectrum, args: None) -> State | Spectrum:
        # ETDRK4 calls this with complex modes, and the controller with Diffrax's real state.
        return nonlinear(y) if jnp.iscomplexobj(y) else to_real(nonlinear(to_complex(y)))

    if forward_mode:
        adjoint = diffrax.ForwardMode()
    else:
        adjoint = diffrax.RecursiveCheckpointAdjoint(checkpoints)
    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(vector_field),
        _Blocks(ETDRK4(linear, substeps), guard_gradient=dt is None and not forward_mode),
        t0=jnp.zeros_like(end),
        t1=end,
        dt0=None,
        y0=y0,
        saveat=diffrax.SaveAt(t1=True, controller_state=watch is not None),
        stepsize_controller=controller,
        adjoint=adjoint,
        max_steps=max_blocks,
        throw=False,
    )
    assert solution.ys is not None
    status = first_failure(
        require(finite_start, Status.INVALID_INPUT),
        require(solution.result == RESULTS.successful, failure),
    )
    return Integrated(
        u_hat=to_complex(solution.ys[0]),
        status=status,
        num_steps=solution.stats["num_steps"] * substeps,
        crowding=jax.lax.stop_gradient(solution.controller_state),
    )


class _Blocks(diffrax.AbstractWrappedSolver):
    """Runs ETDRK4 on complex modes, while Diffrax holds their real and imaginary parts.

    Attributes:
        solver: The scheme, whose substeps make one block.
        guard_gradient: Whether to keep rejected blocks out of the gradient. Such a block may have
            overflowed. Its cotangent is zero, but zero times NaN would still spread the NaN.
    """

    solver: ETDRK4
    guard_gradient: bool = eqx.field(static=True)

    term_structure: ClassVar = ETDRK4.term_structure
    interpolation_cls: ClassVar = ETDRK4.interpolation_cls

    def init(self, terms: Any, t0: Any, t1: Any, y0: State, args: Any) -> None:
        return self.solver.init(terms, t0, t1, y0, args)

    def func(self, terms: Any, t0: Any, y0: State, args: Any) -> State:
        return self.solver.func(terms, t0, y0, args)

    def step(
        self, terms: Any, t0: Any, t1: Any, y0: State, args: Any, solver_state: None, made_jump: Any
    ) -> tuple[State, Error, dict[str, Any], None, diffrax.RESULTS]:
        def block(y: State) -> tuple[State, Error]:
            return self._block(terms, t0, t1, y)

        y1, error = _call_guarded(block, y0) if self.guard_gradient else block(y0)
        return y1, error, {"y0": y0, "y1": y1}, None, RESULTS.successful

    # Diffrax traces a step three times. Equinox passes `inline` on, though its types omit it.
    @eqx.filter_jit(inline=True)  # pyright: ignore[reportCallIssue]
    def _block(self, terms: Any, t0: Time, t1: Time, y0: State) -> tuple[State, Error]:
        """The state at t1, and its error estimate."""
        y1, error, *_ = self.solver.step(
            terms, t0, t1, to_complex(y0), args=None, solver_state=None, made_jump=False
        )
        return to_real(y1), error.real


def _call_guarded(block: Callable[[State], tuple[State, Error]], y: State) -> tuple[State, Error]:
    """Calls a block. Where the cotangent of its result is zero, so are all its gradients."""
    # The rule must also see what the block closes over, such as a viscosity.
    arrays, rest = eqx.partition(eqx.filter_closure_convert(block, y), eqx.is_array)

    def closed_block(arrays: PyTree, y: State) -> tuple[State, Error]:
        return eqx.combine(arrays, rest)(y)

    return _guarded(closed_block, arrays, y)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _guarded(block: Callable, arrays: PyTree, y: State) -> Any:
    return block(arrays, y)


def _guarded_forward(block: Callable, arrays: PyTree, y: State) -> tuple[tuple, Callable]:
    y1, pullback, error = eqx.filter_vjp(block, arrays, y, has_aux=True)
    return (y1, error), pullback


def _guarded_backward(block: Callable, pullback: Callable, cotangents: tuple[State, Error]):
    state_cotangent, _ = cotangents
    gradients = pullback(state_cotangent)
    is_used = jnp.any(state_cotangent != 0)
    return trees.where(is_used, gradients, jax.tree.map(jnp.zeros_like, gradients))


_guarded.defvjp(_guarded_forward, _guarded_backward)
