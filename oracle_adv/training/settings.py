"""A fingerprint of a run's settings, so that a checkpoint never resumes another run."""

import dataclasses
import hashlib
from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

from ..core import trees
from ..core.frameworks import inference
from ..core.norms import norm
from ..execution.callables import reachable_floats
from ..fitting.optimiser import apply
from ..oracles.error_operator import residual
from ..oracles.labels import Labelled
from ..storage.tensors import as_numpy
from .step import Trainer

# Text must match exactly. Numbers show how a function behaves, and may differ by rounding.
Fingerprint = dict[str, str | list[float]]
PROBED = 3  # Samples on which the oracle and the model are tried.


def describe(name: str, value: Any) -> Iterator[tuple[str, str]]:
    """Each part of a value by its path: numbers as text, arrays as digests, the rest by name."""
    value = getattr(value, "__wrapped__", value)
    if value is None or isinstance(value, bool | int | float | str):
        yield name, repr(value).removesuffix(".0")
    elif eqx.is_array(value):
        array = as_numpy(value)
        digest = hashlib.sha256(array.tobytes()).hexdigest()[:16]
        yield name, repr(array.item()) if array.size == 1 else f"{array.shape} array {digest}"
    elif isinstance(value, frozenset):
        yield name, repr(sorted(value))
    elif dataclasses.is_dataclass(value):
        yield name, type(value).__name__
        for field in dataclasses.fields(value):
            yield from describe(f"{name}.{field.name}", getattr(value, field.name, None))
    elif parts := jax.tree.leaves_with_path(value, is_leaf=lambda node: node is not value):
        yield name, getattr(value, "__name__", f"{type(value).__name__} of {len(parts)}")
        if name.startswith("source") and callable(value):  # It cannot be tried out alone.
            yield f"{name}.numbers", repr(reachable_floats(value))
        for path, part in parts if parts[0][0] else ():
            yield from describe(name + jax.tree_util.keystr(path), part)


def behaviour(trainer: Trainer, model: Any, clean: Labelled, own_optimiser: bool) -> Fingerprint:
    """What the run's functions do. Their names say little, and their closures cannot be read."""
    first = trees.take(clean, int(np.argmax(clean.ok)))
    target, (weights, _) = first.labels, trainer.partition(model)
    shifted = [jax.tree.map(lambda a, by=by: a * by, target) for by in (0.99, 0.5, -3)]
    numbers = {
        "model's predictions": _predictions(
            model, trees.take(clean, np.flatnonzero(clean.ok)[:PROBED])
        ),
        "loss's values": [trainer.loss(prediction, target) for prediction in shifted],
        "trainable's weights": [weight.size for weight in jax.tree.leaves(weights)],
    }
    if trainer.schedule is not None:
        numbers["schedule's values"] = [trainer.schedule(jnp.float32(p)) for p in (0.01, 0.3, 0.9)]
    if own_optimiser:
        numbers["optimiser's steps"] = _steps(trainer.optimiser, weights)
    return {name: np.asarray(value, float).ravel().tolist() for name, value in numbers.items()}


@eqx.filter_jit
def _predictions(model: Any, pairs: Labelled) -> jax.Array:
    return jax.vmap(lambda x: norm(inference(model)(x)))(pairs.model_inputs)


def same_labels(saved: Labelled, fresh: Labelled, noise: float) -> bool:
    """Whether new solves of the first inputs match the saved ones, where both succeeded."""
    saved = trees.take(saved, slice(len(fresh.status)))
    if not (both := saved.ok & fresh.ok).any():
        return True
    old, new = trees.take((saved.labels, fresh.labels), both)
    return bool(norm(residual(new, old)) <= max(1e-3, 10 * noise) * norm(old))


@eqx.filter_jit
def _steps(optimiser: optax.GradientTransformation, weights: Any) -> jax.Array:
    """The sizes of some updates, with the optimiser's step counters set far apart."""

    loss = lambda weights: optax.tree.norm(jax.tree.map(jnp.cos, weights))

    def update(state: Any, count: jax.Array) -> tuple[Any, jax.Array]:
        is_count = lambda a: jnp.shape(a) == () and jnp.issubdtype(jnp.result_type(a), jnp.integer)
        state = jax.tree.map(lambda a: jnp.full_like(a, count) if is_count(a) else a, state)
        gradient = jax.tree.map(lambda w: jnp.cos(w + count.astype(w.dtype)), weights)
        updates, state = apply(optimiser, gradient, state, weights, loss(weights), loss)
        # Weight decay is a tiny part of a step, but all of a step at rest.
        rest, _ = apply(
            optimiser, jax.tree.map(jnp.zeros_like, weights), start, weights, loss(weights), loss
        )
        return state, jnp.stack([optax.tree.norm(updates), optax.tree.norm(rest)])

    with jax.numpy_dtype_promotion("standard"):
        start = optimiser.init(weights)
        return jax.lax.scan(update, start, 4 ** jnp.arange(10))[1].T


def first_difference(saved: Fingerprint, current: Fingerprint) -> str | None:
    """Says which setting has changed. Those that an older release did not record are passed."""
    for name, old in saved.items():
        new = current.get(name)
        if isinstance(old, str):
            if old != new:
                return f"`{name}` was {old}, and is now {new}"
        elif np.shape(new) != np.shape(old) or not np.allclose(old, new, 1e-3, 0, equal_nan=True):  # pyright: ignore
            return f"the {name} differ"
    return None
