"""The default optimiser and schedule."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Inexact, Int, PyTree

from ..core.norms import nonzero

Schedule = Callable[[Float[Array, ""]], Float[Array, ""]]

_B1 = 0.95  # As in Adam: the decay of the gradients' mean,
_B2 = 0.99  # and that of their squares and covariances.
_REFRESH_EVERY = 20  # Updates between eigendecompositions.
_LONGEST_AXIS = 256  # Longer axes are not rotated.


class _Axis(NamedTuple):
    """The covariance of a weight's gradients along one axis, and its recent eigenvectors."""

    covariance: Float[Array, "n n"]
    basis: Float[Array, "n n"]


class _Moments(NamedTuple):
    """What is remembered of one weight's gradients.

    Attributes:
        mean: Their running mean.
        square: The running mean of their squares, in the eigenbases.
        axes: The axes that are rotated, by their number.
    """

    mean: Inexact[Array, " *shape"]
    square: Float[Array, " *shape"]
    axes: dict[int, _Axis]


# The count of updates, and each weight's moments. Checkpoints name these two by their position,
# so this stays a plain tuple.
_State = tuple[Int[Array, ""], list[_Moments]]


@functools.cache  # Equal settings give one object, and so one compilation.
def soap(learning_rate: float, weight_decay: float = 1e-4) -> optax.GradientTransformation:
    """Adam in the eigenbasis of each weight matrix's gradients (SOAP; Vyas et al., 2024).

    It is the default optimiser of [`train`][oracle_adv.train], and a plain Optax transformation.
    To change its settings, pass `optimiser=soap(1e-3, weight_decay=0)` and `schedule=linear_decay`.

    The last two axes of a real weight count as a matrix, and any others share its basis. Axes
    longer than 256, vectors and complex weights get plain Adam.

    Args:
        learning_rate: The size of each entry's step, as for Adam. `train` uses 0.004.
        weight_decay: The rate of decoupled weight decay, as in AdamW. The default is 1e-4.

    Returns:
        An Optax gradient transformation.
    """
    return optax.chain(
        optax.GradientTransformation(_init, _update),
        optax.add_decayed_weights(weight_decay),
        optax.scale_by_learning_rate(learning_rate),
    )


def linear_decay(progress: Float[Array, ""]) -> Float[Array, ""]:
    """The default schedule: a warm-up over the first 4% of a run, then a straight line to zero.

    An optimiser of your own gets it only if you pass `schedule=linear_decay`.

    Args:
        progress: How far along the run is, from 0 to 1.

    Returns:
        The factor, from 0 to 1, by which [`train`][oracle_adv.train] multiplies each update.
    """
    return jnp.minimum(1, (progress + 0.002) / 0.04) * (1 - progress)


def compute_updates(
    optimiser: optax.GradientTransformation,
    gradient: PyTree,
    state: optax.OptState,
    weights: PyTree,
    *,
    value: Float[Array, ""],
    value_fn: Callable[[PyTree], Float[Array, ""]],
) -> tuple[PyTree, optax.OptState]:
    """Calls `optimiser.update`, and offers the loss and its function, which line searches need."""
    update = optax.with_extra_args_support(optimiser).update
    return update(gradient, state, weights, value=value, grad=gradient, value_fn=value_fn)


def trial_steps(
    optimiser: optax.GradientTransformation, weights: PyTree
) -> Float[Array, "2 counts"]:
    """The sizes of an optimiser's updates for some made-up gradients, by which it can be known.

    Its step counters are set far apart, to sample any schedule inside it. Checkpoints hold the
    result, so the trial must never change.
    """

    def loss(weights: PyTree) -> Float[Array, ""]:
        return optax.tree.norm(jax.tree.map(jnp.cos, weights))

    def update(gradient: PyTree, state: optax.OptState) -> tuple[PyTree, optax.OptState]:
        return compute_updates(
            optimiser, gradient, state, weights, value=loss(weights), value_fn=loss
        )

    def step(state: optax.OptState, count: Int[Array, ""]) -> tuple[optax.OptState, Array]:
        state = jax.tree.map(lambda a: jnp.full_like(a, count) if _is_counter(a) else a, state)
        gradient = jax.tree.map(lambda w: jnp.cos(w + count.astype(w.dtype)), weights)
        updates, state = update(gradient, state)
        # Weight decay is a tiny part of a step, but all of a step that has no gradient.
        decay, _ = update(jax.tree.map(jnp.zeros_like, weights), initial)
        return state, jnp.stack([optax.tree.norm(updates), optax.tree.norm(decay)])

    with jax.numpy_dtype_promotion("standard"):
        initial = optimiser.init(weights)
        _, sizes = jax.lax.scan(step, initial, 4 ** jnp.arange(10))
    return sizes.T


def _is_counter(leaf: Any) -> bool:
    return jnp.shape(leaf) == () and jnp.issubdtype(jnp.result_type(leaf), jnp.integer)


def _init(params: PyTree) -> _State:
    return jnp.int32(0), [_initial_moments(weight) for weight in jax.tree.leaves(params)]


def _initial_moments(weight: Inexact[Array, " *shape"]) -> _Moments:
    dtype = np.promote_types(weight.dtype, np.float32)
    axes = {}
    if weight.ndim > 1 and not jnp.iscomplexobj(weight):
        for axis in (weight.ndim - 2, weight.ndim - 1):
            n = weight.shape[axis]
            if 1 < n <= _LONGEST_AXIS:
                axes[axis] = _Axis(jnp.zeros((n, n), dtype), basis=jnp.eye(n, dtype=dtype))
    zeros = jnp.zeros(weight.shape, dtype)
    return _Moments(mean=zeros, square=zeros.real, axes=axes)


def _update(updates: PyTree, state: Any, params: PyTree = None) -> tuple[PyTree, _State]:
    count, moments = state
    count = count + 1
    leaves, structure = jax.tree.flatten(updates)
    # Weights in half precision have their moments in single precision.
    gradients = [leaf.astype(old.mean.dtype) for leaf, old in zip(leaves, moments, strict=True)]

    axes = [_accumulate(g, old.axes) for g, old in zip(gradients, moments, strict=True)]
    axes = jax.lax.cond(
        (count < 5) | (count % _REFRESH_EVERY == 0),
        lambda: [_refresh_bases(of_weight) for of_weight in axes],
        lambda: axes,
    )

    directions, new_moments = [], []
    for leaf, gradient, old, of_weight in zip(leaves, gradients, moments, axes, strict=True):
        direction, new = _adam_step(gradient, old._replace(axes=of_weight), count)
        directions.append(direction.astype(leaf.dtype))
        new_moments.append(new)
    return structure.unflatten(directions), (count, new_moments)


def _accumulate(gradient: Float[Array, " *shape"], axes: dict[int, _Axis]) -> dict[int, _Axis]:
    """Adds a gradient to the covariance along each rotated axis."""
    accumulated = {}
    for axis, old in axes.items():
        others = [other for other in range(gradient.ndim) if other != axis]
        outer = jnp.tensordot(gradient, gradient, (others, others), precision="highest")
        accumulated[axis] = old._replace(covariance=_B2 * old.covariance + outer)
    return accumulated


def _refresh_bases(axes: dict[int, _Axis]) -> dict[int, _Axis]:
    return {
        axis: old._replace(basis=jnp.linalg.eigh(old.covariance).eigenvectors)
        for axis, old in axes.items()
    }


def _adam_step(
    gradient: Inexact[Array, " *shape"], old: _Moments, count: Int[Array, ""]
) -> tuple[Inexact[Array, " *shape"], _Moments]:
    """Adam's direction for one weight, taken in the eigenbases, and the new moments."""
    axes = old.axes
    steps = count.astype(old.square.dtype)
    mean = _B1 * old.mean + (1 - _B1) * gradient
    square = _B2 * old.square + (1 - _B2) * jnp.abs(_rotate(gradient, axes)) ** 2
    unbiased_mean = _rotate(mean, axes) / (1 - _B1**steps)
    rms = jnp.sqrt(square / (1 - _B2**steps))
    # The first floor keeps rounding from passing for a gradient. The second bounds the step just
    # after a new basis, which the squares have not yet caught up with.
    rms = jnp.maximum(rms + 1e-5 * rms.max(initial=0), jnp.abs(unbiased_mean) / 3)
    direction = unbiased_mean / nonzero(rms).astype(unbiased_mean.dtype)
    return _rotate(direction, axes, back=True), _Moments(mean=mean, square=square, axes=axes)


def _rotate(
    array: Inexact[Array, " *shape"], axes: dict[int, _Axis], *, back: bool = False
) -> Inexact[Array, " *shape"]:
    """Expresses an array in the eigenbases of its axes, or with `back` undoes that."""
    for axis, (_, basis) in axes.items():
        rotated = jnp.tensordot(array, basis, (axis, 1 if back else 0), precision="highest")
        array = jnp.moveaxis(rotated, -1, axis)
    return array
