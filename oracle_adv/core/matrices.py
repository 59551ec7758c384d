"""Dense linear algebra on one sample, safe under `vmap`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.custom_batching
import jax.numpy as jnp
from jaxtyping import Array, Float


def product(a: Array, b: Array) -> Array:
    """A matrix product in full precision."""
    return jnp.matmul(a, b, precision="highest")


def _unbatched(fn: Callable, matrix: Array) -> Any:
    """A batched factorisation waits for XLA's CPU threads. If all of them do, none returns."""
    on_cpu = jax.default_backend() == "cpu"
    return (jax.custom_batching.sequential_vmap(fn) if on_cpu else fn)(matrix)


def svd(matrix: Float[Array, "m n"]) -> tuple[Array, Array, Array]:
    """The thin singular value decomposition."""
    return tuple(_unbatched(functools.partial(jnp.linalg.svd, full_matrices=False), matrix))


def orthonormal(rows: Float[Array, "k n"]) -> Float[Array, "k n"]:
    """Orthonormal rows, of which the first j span the same space as the first j given."""
    return _unbatched(lambda a: jnp.linalg.qr(a)[0], rows.T).T
