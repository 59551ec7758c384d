"""Checking a user's inputs together with their radii, which rounding must not outweigh."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from ..core import integers, trees
from ..core.batches import as_batch
from ..core.precision import is_narrowed, refusal
from ..execution.devices import off_other_meshes
from ..execution.tracing import call_compiled, is_transforming
from .protocol import AbstractConstraint, Region, sample_radii, split_rows, with_row

_LARGEST_STEP = 0.25  # Of the radius. Rounding an input moves it by at most half such a step.
_TRIED = 8  # The samples that are tried: those that are largest for their radius.


def inputs_and_radii(
    constraint: AbstractConstraint, xs: PyTree
) -> tuple[PyTree[Array], Float[Array, " batch"]]:
    """`as_batch` and `sample_radii` of a user's inputs, as they were given.

    If float64 inputs are rounded, it also refuses a radius that is too small for the rounded ones.
    An attack could hardly move those, and they might lie outside the ball around the user's own.
    A radius of zero stands for the clean input, and is always accepted.
    """
    is_rounded = any(map(is_narrowed, jax.tree.leaves(xs)))
    xs = as_batch(xs, "xs")
    radii = sample_radii(constraint, xs)
    if is_rounded and not constraint.discrete and not is_transforming((constraint, xs)):
        _check_radii(constraint, jax.device_get(xs), np.asarray(radii))
    return xs, radii


def _check_radii(
    constraint: AbstractConstraint, xs: PyTree[np.ndarray], radii: Float[np.ndarray, " batch"]
) -> None:
    rows = _riskiest_rows(xs, radii)
    if rows.size == 0:
        return
    shared, settings = split_rows(off_other_meshes(constraint), xs)
    tried = trees.take((xs, radii, settings), rows)
    steps = np.asarray(call_compiled(_smallest_steps, shared, *tried))
    too_small = rows[steps > _LARGEST_STEP * radii[rows]]
    if too_small.size:
        row = too_small.min()
        raise refusal(
            f"The radius {radii[row]:.3g} is too small for float32 at sample {row}, where rounding "
            "the float64 input would use up much of it.",
            alternative="subtract the inputs' offset, or use a larger radius",
        )


def _riskiest_rows(xs: PyTree[np.ndarray], radii: Float[np.ndarray, " batch"]) -> np.ndarray:
    """The samples to try. Their number is fixed, so that all batches share one compilation."""
    movable = np.flatnonzero(radii > 0)
    if movable.size == 0:
        return movable
    leaves = [leaf.reshape(len(leaf), -1) for leaf in integers.other_leaves(xs)]
    sizes = np.max([np.maximum(a.max(1, initial=0), -a.min(1, initial=0)) for a in leaves], axis=0)
    by_risk = movable.take(np.argsort(-sizes.take(movable).astype(float) / radii[movable]))
    return np.resize(by_risk[:_TRIED], _TRIED)


def _smallest_steps(
    constraint: AbstractConstraint,
    xs: PyTree[Array],
    radii: Float[Array, " batch"],
    settings: PyTree,
) -> Float[Array, " batch"]:
    """The constraint's norm of a move to the next number in every entry, up to the radius."""

    def next_numbers(leaf: Array) -> Array:
        # Half go up and half down, since a constraint may forbid a change of the mean.
        goes_up = (np.arange(leaf.size) < leaf.size / 2).reshape(leaf.shape)
        return jnp.nextafter(leaf, np.where(goes_up, np.inf, -np.inf).astype(leaf.dtype))

    def of_sample(x: PyTree[Array], radius: Array, row: PyTree) -> Array:
        region = Region(with_row(constraint, row), x, radius)
        moved = jax.tree.map(next_numbers, integers.as_floats(x))
        return region.constraint.norm(region.locate(moved))

    return jax.vmap(of_sample)(xs, radii, settings)
