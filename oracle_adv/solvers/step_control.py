"""Diffrax step size controllers for ETDRK4.

One Diffrax step is a *block* of several equal ETDRK4 steps. The state holds the real and the
imaginary parts of the Fourier modes on its first axis.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from ..core.norms import nonzero
from .reductions import largest_magnitude, sums
from .resolution import Crowding, CutoffWatch

State = Float[Array, "2 *modes"]
Error = Float[Array, " *modes"]  # The size of the error estimate in each mode.
Time = Float[Array, ""]

STEPS_PER_BLOCK = 4  # With adaptive steps. It is also the distance between checkpoints.
_LENGTHS_PER_OCTAVE = 8  # Block lengths to choose from in each factor of two.
_UNSTABLE_ERROR = 0.05  # A fixed step with a larger relative error has left the solution.

# Type checkers take the members of this enumeration for strings.
RESULTS: Any = diffrax.RESULTS


class _Powers(NamedTuple):
    """The squared sizes of the state before a block, after it, and of the block's error estimate.

    They are given for each mode, or summed over the modes.
    """

    before: Float[Array, " *modes"]
    after: Float[Array, " *modes"]
    error: Float[Array, " *modes"]


def _block_powers(y0: State, y1: State, y_error: Error, scale: Float[Array, ""]) -> _Powers:
    """The powers of each mode, on a common scale."""
    return _Powers(
        before=_power(scale * y0),
        after=_power(scale * y1),
        error=(scale * y_error) ** 2,
    )


def _common_scale(first: State, second: State) -> Float[Array, ""]:
    """A factor that brings two states to unit size, so that their squares do not underflow."""
    return 1 / nonzero(largest_magnitude(jnp.maximum(jnp.abs(first), jnp.abs(second))))


def _power(y: State) -> Float[Array, " *modes"]:
    real, imaginary = y
    return real**2 + imaginary**2


def _block_error(totals: _Powers) -> Float[Array, ""]:
    """The error estimate over the larger of the two states. It is infinite after a blow-up."""
    error = jnp.sqrt(totals.error / nonzero(jnp.maximum(totals.before, totals.after)))
    return jnp.where(jnp.isfinite(error), error, jnp.inf)


class AdaptiveSteps(diffrax.AbstractStepSizeController):
    """Takes the longest blocks that the error estimate and the stability limit allow.

    Lengths are rounded down to a fixed set of values, so they are piecewise constant in the input.
    The derivative with the steps held fixed is then the derivative of the whole solve.

    Its state is the record for the estimate of the grid's error, if there is a `watch`.

    Attributes:
        end: The final time.
        growth_rate: The real part of L, for each mode.
        tolerance: The largest relative error estimate of a block.
        max_step: The stability limit on one ETDRK4 step from a state.
        max_steps: The most ETDRK4 steps in the solve.
        finite_start: Whether the initial state is finite. If not, the solve stops after one block.
        watch: What measures the power near the cutoff. It has no effect on the steps.
    """

    end: Time
    growth_rate: Float[Array, "..."]
    tolerance: float
    max_step: Callable[[State], Time]
    max_steps: int
    finite_start: Bool[Array, ""]
    watch: CutoffWatch | None

    def wrap(self, direction: Any) -> Self:
        return self

    def init(
        self,
        terms: Any,
        t0: Any,
        t1: Any,
        y0: State,
        dt0: Any,
        args: Any,
        func: Any,
        error_order: Any,
    ) -> tuple[Time, Crowding | None]:
        slope = terms.vf(t0, y0, args)
        scale = _common_scale(y0, slope)
        size, rate = sums((_power(scale * y0), _power(scale * slope)))
        time_scale = jnp.sqrt(size / rate)
        length = 2 * STEPS_PER_BLOCK * self.tolerance**0.25 * time_scale
        # A forced state that starts near zero changes fast for its size, but is not hard to follow.
        shortest = self.end * (STEPS_PER_BLOCK / self.max_steps)
        length = jnp.where(length > 0, jnp.maximum(length, shortest), self.end)
        stable_step = self._stable_step(y0)
        crowding = None if self.watch is None else Crowding(jnp.zeros_like(self.end), stable_step)
        return self._end_of_block(t0, length, stable_step), crowding

    @eqx.filter_jit  # Diffrax traces a step three times.
    def adapt_step_size(
        self,
        t0: Any,
        t1: Any,
        y0: State,
        y1_candidate: State,
        args: Any,
        y_error: Any,
        error_order: Any,
        controller_state: Crowding | None,
    ) -> tuple[Array, Time, Time, bool, Crowding | None, diffrax.RESULTS]:
        length = t1 - t0
        scale = _common_scale(y0, y1_candidate)
        powers = _block_powers(y0, y1_candidate, y_error, scale)
        watched = None if self.watch is None else self.watch.powers(powers.after, scale, t1)
        # The same error would count differently in the next block, which ends later.
        totals_now, totals_later, watched = sums(
            (self._weigh(powers, t1, length), self._weigh(powers, t1 + length, length), watched)
        )
        ratio_now = _block_error(totals_now) / self.tolerance
        ratio_later = _block_error(totals_later) / self.tolerance
        accept = ratio_now <= 1
        start = jnp.where(accept, t1, t0)

        next_ratio = jnp.where(accept, ratio_later, ratio_now)
        next_length = length * jnp.clip(0.9 * next_ratio**-0.25, 0.2, 4)
        stable_step = self._stable_step(jnp.where(accept, y1_candidate, y0))
        stop = self._end_of_block(start, next_length, stable_step)

        crowding = None
        if controller_state is not None and watched is not None:
            piled_up, total = watched
            added = jnp.where(accept, length * jnp.maximum(piled_up, 0) / nonzero(total), 0)
            crowding = Crowding(controller_state.piled_up + added, stable_step)

        # Give up at once on steps so short that even a hundredfold recovery would not finish.
        reach = (stop - start) * (100.0 * self.max_steps / STEPS_PER_BLOCK)
        can_finish = (reach >= self.end - start) & self.finite_start
        result = RESULTS.where(can_finish, RESULTS.successful, RESULTS.max_steps_reached)
        made_jump = False
        return accept, start, stop, made_jump, jax.lax.stop_gradient(crowding), result

    def _weigh(self, powers: _Powers, t: Time, length: Time) -> _Powers:
        """The powers of a block that ends at t, as they would show at the final time.

        Errors in damped modes fade, except for the share that they pass to other modes. That
        share is largest in the first blocks, while a rough input is being smoothed.
        """
        passed_on = jnp.maximum(0.01, (length / t) ** 3)
        surviving = jnp.clip(jnp.exp(self.growth_rate * jnp.maximum(self.end - t, 0)), 0.01, 1)
        surviving = jnp.broadcast_to(surviving, powers.error.shape)
        return _Powers(
            before=surviving**2 * powers.before,
            after=surviving**2 * powers.after,
            error=jnp.maximum(surviving, passed_on) ** 2 * powers.error,
        )

    def _stable_step(self, y: State) -> Time:
        step = jax.lax.stop_gradient(self.max_step(jax.lax.stop_gradient(y)))
        return jnp.asarray(step, self.end.dtype)

    def _end_of_block(self, start: Time, length: Time, stable_step: Time) -> Time:
        """When a block should end, if accuracy allows it this length."""
        length = jnp.minimum(length, STEPS_PER_BLOCK * stable_step)
        level = jnp.floor(_LENGTHS_PER_OCTAVE * jnp.log2(length / self.end))
        length = self.end * jnp.exp2(level / _LENGTHS_PER_OCTAVE)
        # Equal blocks over the remaining time avoid a very short one at the end.
        remaining = self.end - start
        num_blocks = jnp.ceil(remaining / length - 0.01)
        return jnp.where(num_blocks <= 1, self.end, start + remaining / num_blocks)


class FixedSteps(diffrax.AbstractStepSizeController):
    """Takes equal blocks, and stops where they turn unstable, even if the state is still finite.

    Its state is the number of the current block. Times are computed from that, so that rounding
    does not add up.

    Attributes:
        end: The final time.
        num_blocks: The number of blocks.
    """

    end: Time
    num_blocks: int

    def wrap(self, direction: Any) -> Self:
        return self

    def init(
        self,
        terms: Any,
        t0: Any,
        t1: Any,
        y0: State,
        dt0: Any,
        args: Any,
        func: Any,
        error_order: Any,
    ) -> tuple[Time, Float[Array, ""]]:
        block = jnp.ones_like(self.end)
        return self._end_of_block(block), block

    def adapt_step_size(
        self,
        t0: Any,
        t1: Any,
        y0: State,
        y1_candidate: State,
        args: Any,
        y_error: Any,
        error_order: Any,
        controller_state: Float[Array, ""],
    ) -> tuple[bool, Time, Time, bool, Float[Array, ""], diffrax.RESULTS]:
        scale = _common_scale(y0, y1_candidate)
        totals = sums(_block_powers(y0, y1_candidate, y_error, scale))
        is_stable = _block_error(totals) < _UNSTABLE_ERROR
        result = RESULTS.where(is_stable, RESULTS.successful, RESULTS.nonfinite)
        next_block = controller_state + 1
        accept = True
        made_jump = False
        return accept, t1, self._end_of_block(next_block), made_jump, next_block, result

    def _end_of_block(self, block: Float[Array, ""]) -> Time:
        return jnp.where(block < self.num_blocks, block * (self.end / self.num_blocks), self.end)
