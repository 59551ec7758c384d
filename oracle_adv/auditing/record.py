"""What it takes to repeat an audit, and to tell which model it was of."""

import dataclasses
import hashlib
import importlib.metadata
import platform
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PRNGKeyArray, PyTree

from ..core import trees
from ..oracles.error_operator import ErrorOperator, prepare_operator
from .clean import Clean
from .setup import Setup

_LISTED_ENTRIES = 64  # A larger array is recorded by its shape and its digest.


def make_record(setup: Setup, clean: Clean, key: PRNGKeyArray) -> dict[str, Any]:
    """The constraint's settings, the key, the versions and the digests, for `audit.json`."""
    return record_of_arguments(setup, key) | {
        "dtype": str(trees.dtype_of(clean.targets)),
        "model_digests": {name: _digest_model(setup, clean, name) for name in setup.models},
    }


def record_of_arguments(setup: Setup, key: PRNGKeyArray) -> dict[str, Any]:
    """The part of the record that needs no solve."""
    return {
        "constraint_settings": describe_settings(setup.constraint),
        "key": {
            "kind": str(jax.random.key_impl(key)),
            "data": np.asarray(jax.random.key_data(key)).tolist(),
        },
        "versions": {"python": platform.python_version()}
        | {name: importlib.metadata.version(name) for name in ("oracle-adv", "jax", "numpy")},
        "inputs_digest": digest(setup.xs),
    }


def _digest_model(setup: Setup, clean: Clean, name: str) -> dict[str, str | None]:
    """Not every model has weights that JAX can see, so what it predicts is recorded too."""
    # A prepared function has the arrays that it closes over as its leaves.
    model = prepare_operator(ErrorOperator(setup.models[name], setup.oracle), setup.xs).model
    weights = [leaf for leaf in jax.tree.leaves(model) if eqx.is_inexact_array(leaf)]
    return {
        "weights": digest(weights) if weights else None,
        "predictions": digest(clean.cases[name].predictions),
    }


def digest(arrays: PyTree) -> str:
    """The SHA-256 of some arrays' shapes, types and values."""
    hasher = hashlib.sha256()
    for array in map(np.asarray, jax.tree.leaves(arrays)):
        hasher.update(f"{array.dtype}{array.shape}".encode())
        hasher.update(array.tobytes())
    return hasher.hexdigest()


def describe_settings(value: Any) -> Any:
    """A module's class and fields as plain data, for JSON. Infinity is written as text."""
    if isinstance(value, eqx.Module):
        fields = {
            field.name.lstrip("_"): describe_settings(getattr(value, field.name))
            for field in dataclasses.fields(value)
        }
        return {"class": type(value).__name__} | fields
    if isinstance(value, dict):
        return {str(name): describe_settings(entry) for name, entry in value.items()}
    if isinstance(value, list | tuple):
        return list(map(describe_settings, value))
    if eqx.is_array(value) and not trees.is_key(value):
        if value.size > _LISTED_ENTRIES:
            return {"shape": list(value.shape), "digest": digest(value)}
        return describe_settings(np.asarray(value).tolist())
    if isinstance(value, float):
        return value if np.isfinite(value) else str(value)
    if value is None or isinstance(value, str | int):
        return value
    return getattr(value, "__qualname__", type(value).__name__)
