"""Central differences that stand in for a JVP, with a step that suits the sample."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from ..constraints.projections import Bounds
from ..core import trees
from ..core.norms import nonzero, norm, normalise

Inputs = Float[Array, " inputs"]
Outputs = Float[Array, " outputs"]
Changes = Float[Array, "count inputs"]
Scalar = Float[Array, ""]

TRIALS = 7  # The most step sizes that are tried. One usually does.
MOST_CALIBRATION_SOLVES = 3 * TRIALS  # Both sides, and next to a bound the centre too.

# Two limits on the expected error of a derivative, as shares of that derivative.
_ACCURATE = 2e-3  # Below this, no other step size is tried.
_USABLE = 0.05  # Above this, the derivative counts as failed.


def irregular_pattern(size: int, dtype: np.dtype) -> Float[np.ndarray, " size"]:
    """A fixed vector with no zeros and no period, which serves as a random one without a key."""
    return np.cos(2.4 * np.arange(size), dtype=dtype)


class _Calibration(NamedTuple):
    """The search for a step size. A factor multiplies the first guess at the step."""

    trials: Int[Array, ""]
    solves: Int[Array, ""]
    done: Bool[Array, ""]
    next_factor: Scalar
    best_factor: Scalar
    best_error: Scalar  # The error to expect in the derivative along a unit vector.


class Differences:
    """The directional derivatives of a function at one input. It lives inside one trace.

    Rounding asks for a long step, and curvature for a short one. Making this object tries a few
    steps along one direction, each ten times longer or shorter than the last, and keeps the best.

    Where a difference would cross a bound, its centre moves inside by up to one step. It is then
    only as accurate as a one-sided difference, and the choice of the step allows for that.

    Args:
        fn: `fn(changes, wanted)` gives the output at the input plus each flat change. It solves
            only those that are wanted.
        value: The output at the input itself.
        x: The input, in the units of the change.
        free: Which entries of the input may change.
        room: How far each entry may change, down and up, or `None` if there are no bounds.
        noise: The relative noise of the output beyond rounding.
        output_size: The norm that the noise and the rounding are relative to.
    """

    def __init__(
        self,
        fn: Callable[[Changes, Bool[Array, " count"]], Float[Array, "count outputs"]],
        *,
        value: Outputs,
        x: PyTree[Array],
        free: Bool[Array, " inputs"],
        room: Bounds | None,
        noise: float,
        output_size: Scalar,
    ):
        self._fn = fn
        self._x = x
        self._free = free
        self._room = room
        self._noise = max(noise, trees.coarsest_eps(x))
        self._calibration = self._calibrate(value, output_size)

    def __call__(self, v: Inputs, active: Bool[Array, ""]) -> Outputs:
        """The derivative along v. It means nothing unless `active`."""
        step = self._step(v, self._calibration.best_factor)
        ahead, behind = self._fn(self._stencil(step * v)[:2], jnp.stack([active, active]))
        return (ahead - behind) / (2 * step)

    @property
    def calibration_solves(self) -> Int[Array, ""]:
        """The solves that it took to choose the step."""
        return self._calibration.solves

    def resolves(self, size: Scalar) -> Bool[Array, ""]:
        """Whether a derivative of this size stands clear of the error to expect in it."""
        return self._calibration.best_error <= _USABLE * size

    def _calibrate(self, value: Outputs, output_size: Scalar) -> _Calibration:
        signs = np.sign(0.5 + irregular_pattern(self._free.size, value.dtype))
        direction = normalise(jnp.where(self._free, signs, 0))

        def unfinished(state: _Calibration) -> Bool[Array, ""]:
            return ~state.done & (state.trials < TRIALS)

        def try_step(state: _Calibration) -> _Calibration:
            factor = state.next_factor
            step = self._step(direction, factor)
            changes = self._stencil(step * direction)
            shift = norm(changes[2]) / step
            wanted = unfinished(state) & jnp.stack([True, True, shift > 0])
            if self._room is None:
                ahead, behind = self._fn(changes[:2], wanted[:2])
                centre = value
            else:
                ahead, behind, centre = self._fn(changes, wanted)
                centre = jnp.where(shift > 0, centre, value)

            slope = norm(ahead - behind) / (2 * step)
            rounding_error = self._noise * output_size / step
            # The second difference gives the error of a one-sided difference. That of a central
            # one is of the next order, and so is smaller by about the same ratio again.
            bend = norm(ahead + behind - 2 * centre) / (2 * step)
            one_sided_error = jnp.maximum(bend - rounding_error, 0)
            curvature_error = one_sided_error * jnp.minimum(
                shift + one_sided_error / nonzero(slope), 1
            )
            error = jnp.where(jnp.isnan(bend), jnp.inf, rounding_error + curvature_error)
            improves = error < state.best_error
            return _Calibration(
                trials=state.trials + 1,
                solves=state.solves + wanted.sum(dtype=jnp.int32),
                done=error <= _ACCURATE * slope,
                next_factor=jnp.where(rounding_error > curvature_error, 10 * factor, factor / 10),
                best_factor=jnp.where(improves, factor, state.best_factor),
                best_error=jnp.where(improves, error, state.best_error),
            )

        start = _Calibration(
            trials=jnp.int32(0),
            solves=jnp.int32(0),
            done=~trees.all_finite(value),
            next_factor=jnp.ones((), value.dtype),
            best_factor=jnp.ones((), value.dtype),
            best_error=jnp.full((), jnp.inf, value.dtype),
        )
        return jax.lax.while_loop(unfinished, try_step, start)

    def _stencil(self, change: Inputs) -> Float[Array, "3 inputs"]:
        """The changes of the input for one difference: ahead, behind, and the centre between."""
        centre = jnp.zeros_like(change)
        if self._room is not None:
            reach = jnp.abs(jnp.where(self._free, change, 0))
            centre = jnp.clip(centre, self._room.lower + reach, self._room.upper - reach)
        return jnp.stack([centre + change, centre - change, centre])

    def _step(self, v: Inputs, factor: Scalar) -> Scalar:
        """A multiple of the first guess at the step along v, unless the bounds are closer."""
        step = factor * self._guess_step(v)
        if self._room is None:
            return step
        half_range = nonzero(self._room.upper - self._room.lower) / 2
        overshoot = jnp.max(jnp.abs(step * v) / half_range, where=self._free, initial=1)
        return step / overshoot

    def _guess_step(self, v: Inputs) -> Scalar:
        """The longest step along v that suits every leaf of the input."""

        def inverse_step(leaf: Array, change: Array) -> Scalar:
            # Noise follows the size of a leaf, and curvature follows its variation.
            size = nonzero(norm(leaf, np.inf))
            variation = jnp.clip(jnp.ptp(leaf) / size, 0.01, 1) if leaf.size > 1 else 1
            return norm(change, np.inf) / (size * (4 * self._noise * variation**2) ** (1 / 3))

        changes = trees.unflatten(jnp.where(self._free, v, 0), self._x)
        return 1 / nonzero(jnp.max(trees.flatten(jax.tree.map(inverse_step, self._x, changes))))
