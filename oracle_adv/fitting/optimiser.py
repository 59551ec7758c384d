"""The default optimiser and schedule."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from ..core.norms import nonzero

_MOMENTUM, _MEMORY = 0.95, 0.99  # Adam's b1 and b2.
_REFRESH = 20  # Updates between eigendecompositions.
_LONGEST = 256  # Longer axes are not rotated.


class _Axis(NamedTuple):
    covariance: Float[Array, "n n"]
    basis: Float[Array, "n n"]


class _Moments(NamedTuple):
    mean: Array
    square: Array  # In the rotated frame.
    axes: dict[int, _Axis]


@functools.cache  # Equal settings give one object, and so one compilation.
def soap(learning_rate: float, weight_decay: float = 1e-4) -> optax.GradientTransformation:
    """Adam in the eigenbasis of each weight matrix's gradients (SOAP; Vyas et al., 2024).

    The last two axes of a real weight count as a matrix, and any others share its basis. Axes
    longer than 256, vectors and complex weights get plain Adam.

    Args:
        learning_rate: The size of each entry's step, as for Adam.
        weight_decay: Decoupled, as in AdamW.
    """
    return optax.chain(
        optax.GradientTransformation(_init, _update),  # pyright: ignore
        optax.add_decayed_weights(weight_decay),
        optax.scale_by_learning_rate(learning_rate),
    )


def linear_decay(progress: Float[Array, ""]) -> Float[Array, ""]:
    """The default schedule: a warm-up over the first 4% of a run, then a straight line to zero."""
    return jnp.minimum(1, (progress + 0.002) / 0.04) * (1 - progress)


def apply(
    optimiser: optax.GradientTransformation,
    gradient: Any,
    state: Any,
    weights: Any,
    value: Array,
    loss: Callable,
) -> tuple[Any, Any]:
    """`optimiser.update`, with the loss that line searches and the like ask for."""
    update = optax.with_extra_args_support(optimiser).update
    return update(gradient, state, weights, value=value, grad=gradient, value_fn=loss)


def _init(weights: Any) -> tuple[Array, list[_Moments]]:
    def moments(weight: Array) -> _Moments:
        zeros = jnp.zeros(weight.shape, np.promote_types(weight.dtype, np.float32))
        sides = (weight.ndim - 2, weight.ndim - 1) if weight.ndim > 1 else ()
        eyes = {
            axis: jnp.eye(weight.shape[axis], dtype=zeros.dtype)
            for axis in sides
            if 1 < weight.shape[axis] <= _LONGEST and not jnp.iscomplexobj(weight)
        }
        return _Moments(
            zeros, zeros.real, {axis: _Axis(0 * eye, eye) for axis, eye in eyes.items()}
        )

    return jnp.int32(0), [moments(weight) for weight in jax.tree.leaves(weights)]


def _rotate(array: Array, axes: dict[int, _Axis], *, back: bool = False) -> Array:
    for axis, (_, basis) in axes.items():
        array = jnp.moveaxis(jnp.tensordot(array, basis, (axis, int(back))), -1, axis)
    return array


def _update(gradients: Any, state: tuple[Array, list[_Moments]], _: Any = None) -> tuple[Any, Any]:
    count, (leaves, structure) = state[0] + 1, jax.tree.flatten(gradients)
    wide = [g.astype(old.mean.dtype) for g, old in zip(leaves, state[1], strict=True)]

    def observe(g: Array, axis: int, old: _Axis) -> _Axis:
        others = [a for a in range(g.ndim) if a != axis]
        return _Axis(_MEMORY * old.covariance + jnp.tensordot(g, g, (others, others)), old.basis)

    axes = [
        {axis: observe(g, axis, side) for axis, side in old.axes.items()}
        for g, old in zip(wide, state[1], strict=True)
    ]
    refresh = lambda side: _Axis(side.covariance, jnp.linalg.eigh(side.covariance)[1])
    axes = jax.lax.cond(
        (count < 5) | (count % _REFRESH == 0),
        lambda: [{axis: refresh(side) for axis, side in sides.items()} for sides in axes],
        lambda: axes,
    )

    def step(g: Array, old: _Moments, axes: dict[int, _Axis]) -> tuple[Array, _Moments]:
        steps = count.astype(old.square.dtype)
        mean = _MOMENTUM * old.mean + (1 - _MOMENTUM) * g
        square = _MEMORY * old.square + (1 - _MEMORY) * jnp.abs(_rotate(g, axes)) ** 2
        pull, size = (
            _rotate(mean, axes) / (1 - _MOMENTUM**steps),
            jnp.sqrt(square / (1 - _MEMORY**steps)),
        )
        # The first floor keeps rounding from passing for a gradient. The second bounds the step
        # just after a new basis, which the squares have not yet caught up with.
        size = jnp.maximum(size + 1e-5 * size.max(initial=0), jnp.abs(pull) / 3)
        direction = _rotate(pull / nonzero(size).astype(pull.dtype), axes, back=True)
        return direction, _Moments(mean, square, axes)

    results = list(map(step, wide, state[1], axes))
    updates = [direction.astype(g.dtype) for (direction, _), g in zip(results, leaves, strict=True)]
    return structure.unflatten(updates), (count, [moments for _, moments in results])
