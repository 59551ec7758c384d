"""Central differences that stand in for a JVP, with a step that suits the sample."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from ..core import trees
from ..core.norms import nonzero, norm, normalise
from ..execution.loops import map_in_turn

Inputs = Float[Array, " inputs"]
Outputs = Float[Array, " outputs"]
Scalar = Float[Array, ""]

TRIALS = 7  # The most step sizes that are tried, at two solves each. One usually does.

# Two limits on the expected error of a derivative, as shares of that derivative.
_ACCURATE = 2e-3  # Below this, no other step size is tried.
_USABLE = 0.05  # Above this, the derivative counts as failed.


def irregular_pattern(size: int, dtype: np.dtype) -> Float[np.ndarray, " size"]:
    """A fixed vector with no zeros and no period, which serves as a random one without a key."""
    return np.cos(2.4 * np.arange(size), dtype=dtype)


class _Calibration(NamedTuple):
    """The search for a step size. A factor multiplies the first guess at the step."""

    trials: Int[Array, ""]
    done: Bool[Array, ""]
    next_factor: Scalar
    best_factor: Scalar
    best_error: Scalar  # The error to expect in the derivative along a unit vector.


class Differences:
    """The directional derivatives of a function at one input. It lives inside one trace.

    Rounding asks for a long step, and curvature for a short one. Making this object tries a few
    steps along one direction, each ten times longer or shorter than the last, and keeps the best.

    Args:
        fn: `fn(change, active)` is the output at the input plus a flat change. It solves nothing
            unless `active`.
        value: The output at the input itself.
        x: The input, in the units of the change.
        free: Which entries of the input may change.
        noise: The relative noise of the output beyond rounding.
        output_size: The norm that the noise and the rounding are relative to.
    """

    def __init__(
        self,
        fn: Callable[[Inputs, Bool[Array, ""]], Outputs],
        *,
        value: Outputs,
        x: PyTree[Array],
        free: Bool[Array, " inputs"],
        noise: float,
        output_size: Scalar,
    ):
        self._fn = fn
        self._x = x
        self._free = free
        rounding = max(float(jnp.finfo(leaf.dtype).eps) for leaf in jax.tree.leaves(x))
        self._noise = max(noise, rounding)
        self._calibration = self._calibrate(value, output_size)

    def __call__(self, v: Inputs, active: Bool[Array, ""]) -> Outputs:
        """The derivative along v. It means nothing unless `active`."""
        step = self._calibration.best_factor * self._guess_step(v)
        ahead, behind = self._both_sides(v, step, active)
        return (ahead - behind) / (2 * step)

    def resolves(self, size: Scalar) -> Bool[Array, ""]:
        """Whether a derivative of this size stands clear of the error to expect in it."""
        return self._calibration.best_error <= _USABLE * size

    def _calibrate(self, value: Outputs, output_size: Scalar) -> _Calibration:
        signs = np.sign(0.5 + irregular_pattern(self._free.size, value.dtype))
        direction = normalise(jnp.where(self._free, signs, 0))
        first_guess = self._guess_step(direction)

        def unfinished(state: _Calibration) -> Bool[Array, ""]:
            return ~state.done & (state.trials < TRIALS)

        def try_step(state: _Calibration) -> _Calibration:
            factor = state.next_factor
            step = factor * first_guess
            ahead, behind = self._both_sides(direction, step, active=unfinished(state))
            slope = norm(ahead - behind) / (2 * step)
            rounding_error = self._noise * output_size / step
            # The second difference gives the error of a one-sided difference. That of a central
            # one is of the next order, and so is smaller by about the same ratio again.
            bend = norm(ahead + behind - 2 * value) / (2 * step)
            one_sided_error = jnp.maximum(bend - rounding_error, 0)
            curvature_error = one_sided_error * jnp.minimum(one_sided_error / nonzero(slope), 1)
            error = jnp.where(jnp.isnan(slope), jnp.inf, rounding_error + curvature_error)
            improves = error < state.best_error
            return _Calibration(
                trials=state.trials + 1,
                done=error <= _ACCURATE * slope,
                next_factor=jnp.where(rounding_error > curvature_error, 10 * factor, factor / 10),
                best_factor=jnp.where(improves, factor, state.best_factor),
                best_error=jnp.where(improves, error, state.best_error),
            )

        start = _Calibration(
            trials=jnp.int32(0),
            done=~trees.all_finite(value),
            next_factor=jnp.ones((), value.dtype),
            best_factor=jnp.ones((), value.dtype),
            best_error=jnp.full((), jnp.inf, value.dtype),
        )
        return jax.lax.while_loop(unfinished, try_step, start)

    def _both_sides(
        self, v: Inputs, step: Scalar, active: Bool[Array, ""]
    ) -> Float[Array, "2 outputs"]:
        """The outputs a step ahead along v, and a step behind."""
        distances = jnp.stack([step, -step])
        return map_in_turn(lambda distance: self._fn(distance * v, active), distances)

    def _guess_step(self, v: Inputs) -> Scalar:
        """The longest step along v that suits every leaf of the input."""

        def inverse_step(leaf: Array, change: Array) -> Scalar:
            # Noise follows the size of a leaf, and curvature follows its variation.
            size = nonzero(norm(leaf, np.inf))
            variation = jnp.clip(jnp.ptp(leaf) / size, 0.01, 1) if leaf.size > 1 else 1
            return norm(change, np.inf) / (size * (4 * self._noise * variation**2) ** (1 / 3))

        changes = trees.unflatten(jnp.where(self._free, v, 0), self._x)
        return 1 / nonzero(jnp.max(trees.flatten(jax.tree.map(inverse_step, self._x, changes))))
