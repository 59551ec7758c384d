"""Diffrax step size controllers for ETDRK4.

One Diffrax step is a *block* of several equal ETDRK4 steps. The state holds the real and the
imaginary parts of the Fourier modes on its first axis.
"""

from collections.abc import Callable
from typing import Any, Self

import diffrax
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ..core import trees
from ..core.norms import nonzero, norm

State = Float[Array, "2 *modes"]
Time = Float[Array, ""]
Powers = Float[Array, "3 *modes"]

STEPS_PER_BLOCK = 4  # With adaptive steps. It is also the distance between checkpoints.
_LENGTHS_PER_OCTAVE = 8  # Block lengths to choose from in each factor of two.
_UNSTABLE_ERROR = 0.05  # A fixed step with a larger relative error has left the solution.

# Type checkers take the members of this enumeration for strings.
RESULTS: Any = diffrax.RESULTS


def _powers(y0: State, y1: State, y_error: State) -> Powers:
    """The squared size of each mode before a block, after it, and in its error estimate.

    All three are on one scale, which keeps the squares from underflowing.
    """
    y0, y1, y_error = jax.lax.stop_gradient((y0, y1, y_error))
    scale = 1 / nonzero(jnp.max(jnp.maximum(jnp.abs(y0), jnp.abs(y1))))
    return jnp.stack([(y[0] * scale) ** 2 + (y[1] * scale) ** 2 for y in (y0, y1, y_error)])


def _block_error(powers: Powers) -> Float[Array, ""]:
    """The error estimate over the larger of the two states. It is infinite after a blow-up."""
    before, after, error = powers.reshape(3, -1).sum(axis=1)
    error = jnp.sqrt(error / nonzero(jnp.maximum(before, after)))
    return jnp.where(jnp.isfinite(error), error, jnp.inf)


class AdaptiveSteps(diffrax.AbstractStepSizeController):
    """Takes the longest blocks that the error estimate and the stability limit allow.

    Lengths are rounded down to a fixed set of values, so they are piecewise constant in the input.
    The derivative with the steps held fixed is then the derivative of the whole solve.

    Attributes:
        end: The final time.
        growth_rate: The real part of L, for each mode.
        tolerance: The largest relative error estimate of a block.
        max_step: The stability limit on one ETDRK4 step from a state.
        max_steps: The most ETDRK4 steps in the solve.
    """

    end: Time
    growth_rate: Float[Array, "..."]
    tolerance: float
    max_step: Callable[[State], Time]
    max_steps: int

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
    ) -> tuple[Time, None]:
        y0, slope = jax.lax.stop_gradient((y0, terms.vf(t0, y0, args)))
        time_scale = norm(y0) / norm(slope)
        length = 2 * STEPS_PER_BLOCK * self.tolerance**0.25 * time_scale
        length = jnp.where(length > 0, length, self.end)
        return self._end_of_block(t0, length, y0), None

    def adapt_step_size(
        self,
        t0: Any,
        t1: Any,
        y0: State,
        y1_candidate: State,
        args: Any,
        y_error: Any,
        error_order: Any,
        controller_state: None,
    ) -> tuple[Array, Time, Time, bool, None, diffrax.RESULTS]:
        length = t1 - t0
        powers = _powers(y0, y1_candidate, y_error)
        accept = self._error_ratio(t1, length, powers) <= 1
        start = jnp.where(accept, t1, t0)

        # The same error counts differently in the next block, which ends later.
        next_ratio = self._error_ratio(start + length, length, powers)
        next_length = length * jnp.clip(0.9 * next_ratio**-0.25, 0.2, 4)
        stop = self._end_of_block(start, next_length, jnp.where(accept, y1_candidate, y0))

        # Give up at once on steps so short that even a hundredfold recovery would not finish.
        reach = (stop - start) * (100.0 * self.max_steps / STEPS_PER_BLOCK)
        can_finish = (reach >= self.end - start) & trees.all_finite(y0)
        result = RESULTS.where(can_finish, RESULTS.successful, RESULTS.max_steps_reached)
        made_jump = False
        return accept, start, stop, made_jump, None, result

    def _error_ratio(self, t: Time, length: Time, powers: Powers) -> Float[Array, ""]:
        """The error of a block that ends at t, as it would show at the end, over the tolerance.

        Errors in damped modes fade, except for the share that they pass to other modes. That
        share is largest in the first blocks, while a rough input is being smoothed.
        """
        passed_on = jnp.maximum(0.01, (length / t) ** 3)
        surviving = jnp.clip(jnp.exp(self.growth_rate * jnp.maximum(self.end - t, 0)), 0.01, 1)
        surviving = jnp.broadcast_to(surviving, powers.shape[1:])
        weights = jnp.stack([surviving, surviving, jnp.maximum(surviving, passed_on)]) ** 2
        return _block_error(weights * powers) / self.tolerance

    def _end_of_block(self, start: Time, length: Time, y: State) -> Time:
        """When a block from the state y should end, if accuracy allows it this length."""
        stable_step = jax.lax.stop_gradient(self.max_step(jax.lax.stop_gradient(y)))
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
        is_stable = _block_error(_powers(y0, y1_candidate, y_error)) < _UNSTABLE_ERROR
        result = RESULTS.where(is_stable, RESULTS.successful, RESULTS.nonfinite)
        next_block = controller_state + 1
        accept = True
        made_jump = False
        return accept, t1, self._end_of_block(next_block), made_jump, next_block, result

    def _end_of_block(self, block: Float[Array, ""]) -> Time:
        return jnp.where(block < self.num_blocks, block * (self.end / self.num_blocks), self.end)
