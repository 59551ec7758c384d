"""What a search notes at each point, and the `AttackHistory` that is made of those notes."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from ..constraints.protocol import Region
from ..core import trees
from ..core.norms import angle, nonzero
from .result import AttackHistory

# The angle from the clean input is undefined, and users see NaN for it. A compiled program that
# returned NaN would set off `jax.debug_nans`, so the search returns this in its place.
_UNDEFINED_ANGLE = -1.0


class Record(eqx.Module):
    """The notes on one point of a search. Stacked along a leading axis, they are its path.

    Attributes:
        z: The point. It is `None` unless the history was asked for.
        value: The objective.
        error: The true error. It is `None` if the steps do not solve for the true target.
        target_norm: The norm of the target, or `None` likewise.
        status: The status of the evaluation and its gradient.
        active: Whether the point was evaluated, which it is not once the search has ended.
    """

    z: Float[Array, "*points size"] | None
    value: Float[Array, " *points"]
    error: Float[Array, " *points"] | None
    target_norm: Float[Array, " *points"] | None
    status: Int[Array, " *points"]
    active: Bool[Array, " *points"]

    def append(self, last: Record) -> Record:
        """This path, with one more point."""
        return jax.tree.map(lambda path, point: jnp.concatenate([path, point[None]]), self, last)

    def held_after(self, count: Int[Array, ""]) -> Record:
        """This path, staying at its last real point after `count` of them, and no longer active."""
        positions = jnp.arange(len(self.active), dtype=count.dtype)
        held = trees.take(self, jnp.minimum(positions, count - 1))
        return trees.replace(held, active=held.active & (positions < count))


def history_of(region: Region, path: Record, errors: Float[Array, " points"]) -> AttackHistory:
    """One sample's history. `mark_undefined_angles` completes it, outside the compiled search."""
    assert path.z is not None
    zs = jax.vmap(trees.nan_unless)(~jnp.isnan(path.value), path.z)
    previous_zs = jnp.concatenate([region.origin[None], zs[:-1]])
    has_angle = jnp.any(previous_zs != 0, axis=1) & jnp.any(zs != 0, axis=1)
    return AttackHistory(
        objective=path.value,
        error=errors,
        boundary_ratio=jax.vmap(region.constraint.norm)(zs) / nonzero(region.radius),
        step_angle=jnp.where(has_angle, jax.vmap(angle)(previous_zs, zs), _UNDEFINED_ANGLE),
    )


def mark_undefined_angles(history: AttackHistory) -> AttackHistory:
    """The history of a batch, with NaN for each angle to or from a zero perturbation."""
    angles = history.step_angle
    with jax.debug_nans(False):
        if trees.is_traced(angles):
            angles = jnp.where(angles == _UNDEFINED_ANGLE, jnp.nan, angles)
        else:  # NumPy needs no compilation.
            values = np.array(angles)
            values[values == _UNDEFINED_ANGLE] = np.nan
            angles = jax.device_put(values)
    return trees.replace(history, step_angle=angles)
