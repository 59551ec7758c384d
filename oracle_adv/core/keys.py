"""Random keys, as users pass them in."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Key, PRNGKeyArray


def as_key(key: PRNGKeyArray) -> PRNGKeyArray:
    """A typed key, from either `jax.random.key` or the older `jax.random.PRNGKey`."""
    if not isinstance(key, jax.Array | np.ndarray):
        raise TypeError(f"`key` must be a key such as `jax.random.key(0)`, but is {key!r}.")
    is_typed = jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
    return key if is_typed else jax.random.wrap_key_data(key)


def sample_keys(key: PRNGKeyArray, size: int) -> Key[Array, " batch"]:
    """One key per sample: those given, or a single key folded with each sample's index."""
    key = as_key(key)
    if key.shape == ():
        return _fold_in_each(key, np.arange(size, dtype=np.uint32))
    if key.shape != (size,):
        raise ValueError(f"`key` must be one key or {size} keys, but has shape {key.shape}.")
    return key


def numpy_generator(key: PRNGKeyArray) -> np.random.Generator:
    """Random numbers on the host, which the key decides."""
    return np.random.default_rng(np.asarray(jax.random.key_data(key)))


_fold_in_each = jax.jit(jax.vmap(jax.random.fold_in, in_axes=(None, 0)))
