"""Central differences that stand in for a JVP, with a step that suits the sample."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PyTree

from ..core import trees
from ..core.norms import nonzero, norm, normalise

Vector = Float[Array, " size"]
Scalar = Float[Array, ""]

TRIALS = 7  # The most steps that are tried, at two solves each. One usually does.


class Differences:
    """The directional derivatives of a function of a flat change of one input.

    Attributes:
        doubt: The error to expect in the derivative along a unit vector.
    """

    def __init__(
        self,
        fn: Callable[[Vector], Vector],
        value: Vector,
        units: PyTree[Array],
        free: Bool[Array, " size"],
        noise: float,
        size: Scalar,
    ):
        """Takes `fn(0)`, the input in the change's units, and the size of the rounded outputs."""
        self.fn, self.units, self.free = fn, units, free
        self.noise = max(noise, *(float(jnp.finfo(a.dtype).eps) for a in jax.tree.leaves(units)))
        pattern = np.sign(0.5 + np.cos(2.4 * np.arange(free.size), dtype=value.dtype))
        probe = normalise(jnp.where(free, pattern, 0))

        # Rounding asks for a longer step and curvature for a shorter one. Walk towards the balance.
        def going(carry: tuple) -> Bool[Array, ""]:
            return ~carry[0] & (carry[1] < TRIALS)

        def trial(carry: tuple) -> tuple:
            _, count, factor, best, doubt = carry
            step = trees.nan_unless(going(carry), factor * self._step(probe))
            ahead, behind = self._sides(probe, step)
            slope = norm(ahead - behind) / (2 * step)
            bend = norm(ahead + behind - 2 * value) / (2 * step)
            rounding = self.noise * size / step
            curving = jnp.maximum(bend - rounding, 0)
            curving *= jnp.minimum(curving / nonzero(slope), 1)
            new = jnp.where(jnp.isnan(slope), jnp.inf, rounding + curving)
            best, doubt = trees.where(new < doubt, (factor, new), (best, doubt))
            factor = jnp.where(rounding > curving, 10 * factor, factor / 10)
            return new <= 2e-3 * slope, count + 1, factor, best, doubt

        one = jnp.ones((), value.dtype)
        start = (~trees.all_finite(value), jnp.int32(0), one, one, one * jnp.inf)
        *_, self.factor, self.doubt = jax.lax.while_loop(going, trial, start)

    def __call__(self, v: Vector, active: Bool[Array, ""]) -> Vector:
        """The derivative along v. Unless `active`, NaN."""
        step = trees.nan_unless(active, self.factor * self._step(v))
        ahead, behind = self._sides(v, step)
        return (ahead - behind) / (2 * step)

    def resolves(self, size: Scalar) -> Bool[Array, ""]:
        """Whether a derivative of this size stands clear of the doubt."""
        return self.doubt <= 0.05 * size

    def _sides(self, v: Vector, step: Scalar) -> Float[Array, "2 outputs"]:
        return jax.lax.map(lambda distance: self.fn(distance * v), jnp.stack([step, -step]))

    def _step(self, v: Vector) -> Scalar:
        """The first guess. Noise follows the size of each leaf, and curvature its variation."""

        def rate(x: Array, v: Array) -> Array:
            size = nonzero(norm(x, np.inf))
            variation = jnp.clip(jnp.ptp(x) / size, 0.01, 1) if x.size > 1 else 1
            return norm(v, np.inf) / (size * (4 * self.noise * variation**2) ** (1 / 3))

        change = trees.unflatten(jnp.where(self.free, v, 0), self.units)
        return 1 / nonzero(jnp.max(trees.flatten(jax.tree.map(rate, self.units, change))))
