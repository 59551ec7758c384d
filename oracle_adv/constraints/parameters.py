"""The parameters of a `Box`: checking a user's, and moving along their ranges."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PyTree

from ..core import trees
from ..core.norms import nonzero
from .projections import Vector

_LARGEST_WHOLE = 2**24  # Up to here, float32 holds every whole number.


class Parameter(NamedTuple):
    """The settings of a `Box` for one array of an input. All have the same shape."""

    lower: Float[np.ndarray, " *shape"]
    upper: Float[np.ndarray, " *shape"]
    log: Bool[np.ndarray, " *shape"]
    integer: Bool[np.ndarray, " *shape"]
    categorical: Bool[np.ndarray, " *shape"]

    def entries(self, name: str, most: int) -> list[tuple[str, "Parameter"]]:
        """Each entry with its name, if this is a vector of at most so many. Otherwise the whole."""
        if self.lower.ndim != 1 or self.lower.size > most:
            return [(name, self)]
        suffix = f" of {name}" if name else ""
        return [(f"entry {i}{suffix}", trees.take(self, i)) for i in range(self.lower.size)]


def checked_limits(lower: PyTree, upper: PyTree) -> tuple[PyTree, PyTree]:
    """Both limits as arrays, with the same structure and the same shapes."""
    try:
        limits = [trees.parameters(lower), trees.parameters(upper)]
    except (TypeError, ValueError) as error:
        raise TypeError(
            "The limits of a `Box` must be numbers. Give categories the codes 0, 1, 2 and so on."
        ) from error
    fuller = max(limits, key=lambda limit: jax.tree.structure(limit).num_nodes)
    try:
        lower, upper = (jax.tree.broadcast(limit, fuller) for limit in limits)
        return jax.tree.map(_broadcast, lower, upper), jax.tree.map(_broadcast, upper, lower)
    except (TypeError, ValueError) as error:
        shapes = [trees.shapes(limit) for limit in limits]
        raise ValueError(
            f"`lower` and `upper` must fit each other, but have shapes {shapes[0]} and {shapes[1]}."
        ) from error


def _broadcast(limit: Any, other: Any) -> Any:
    numpy: Any = jnp if trees.is_traced(limit) else np
    return numpy.broadcast_to(limit, np.broadcast_shapes(limit.shape, other.shape))


def checked_flags(flags: PyTree, limits: PyTree, name: str) -> PyTree[Bool[np.ndarray, "..."]]:
    """Booleans shaped like the limits, from booleans or from the keys for which they are true."""
    if isinstance(flags, str):
        flags = [flags]
    if isinstance(flags, list | tuple | set) and all(isinstance(flag, str) for flag in flags):
        flags = dict.fromkeys(flags, True) or False
    if isinstance(flags, dict):
        keys = list(limits) if isinstance(limits, dict) else []
        if unknown := [key for key in flags if key not in keys]:
            raise ValueError(f"`{name}` names {unknown[0]!r}, but the `Box` has the keys {keys}.")
        return {key: checked_flags(flags.get(key, False), limits[key], name) for key in keys}

    mistake = (
        f"`{name}` must be a list of keys, or booleans that fit the shape {trees.shapes(limits)}, "
        f"but is {flags!r:.80}."
    )
    # Numbers are refused, since [0, 1] could be two booleans or two indices.
    if any(np.asarray(flag).dtype != bool for flag in jax.tree.leaves(flags)):
        raise TypeError(mistake)
    try:
        flags = jax.tree.broadcast(trees.parameters(flags), limits)
        return jax.tree.map(lambda own, like: np.broadcast_to(own != 0, like.shape), flags, limits)
    except ValueError as error:
        raise ValueError(mistake) from error


def check_parameter(name: str, parameter: Parameter) -> None:
    """Raises unless the limits suit each other and the kind of each entry."""
    limits = np.stack([parameter.lower, parameter.upper])
    is_whole = parameter.integer | parameter.categorical
    with np.errstate(invalid="ignore"):
        faults = {
            "must be finite": ~np.isfinite(limits),
            "must have `lower` at most `upper`": parameter.lower > parameter.upper,
            "must be positive on a logarithmic scale": parameter.log & (limits <= 0),
            "must be whole numbers for an integer or a category": is_whole & (limits % 1 != 0),
            f"must be at most {_LARGEST_WHOLE} for an integer": is_whole
            & (np.abs(limits) > _LARGEST_WHOLE),
            "are categories, which have no logarithm": parameter.log & parameter.categorical,
        }
    for fault, found in faults.items():
        if np.any(found):
            raise ValueError(
                f"The limits of {name or 'the `Box`'} {fault}. They are {parameter.lower} and "
                f"{parameter.upper}."
            )


class Ranges(NamedTuple):
    """The range of each entry of a flat input. A *share* is a signed fraction of such a range."""

    lower: Vector
    upper: Vector
    log: Bool[Array, " size"]
    whole: Bool[Array, " size"]
    categorical: Bool[Array, " size"]

    @property
    def span(self) -> Vector:
        """The length of each range, on its own scale."""
        return self._distance(self.lower, self.upper)

    def share(self, start: Vector, end: Vector) -> Vector:
        """The share that leads from `start` to `end`."""
        return jnp.where(self.span > 0, self._distance(start, end) / nonzero(self.span), 0)

    def moved(self, start: Vector, share: Vector) -> Vector:
        """The values that lie a share away from `start`."""
        distance = share * self.span
        factor = jnp.exp(jnp.where(self.log, distance, 0))
        return jnp.where(self.log, start * factor, start + distance)

    def slope(self, values: Vector) -> Vector:
        """The derivative of `moved` with respect to the share, where it gives these values."""
        return self.span * jnp.where(self.log, values, 1)

    def rounded(self, values: Vector) -> Vector:
        """The values, with the nearest whole numbers where those are needed."""
        return jnp.where(self.whole, jnp.round(values), values)

    def evenly(self, uniform: Vector) -> Vector:
        """Maps the unit cube evenly onto the ranges. Their ends get as much as other integers."""
        margin = self.whole.astype(uniform.dtype) / 2
        wider = self._replace(lower=self.lower - margin, upper=self.upper + margin)
        return jnp.clip(self.rounded(wider.moved(wider.lower, uniform)), self.lower, self.upper)

    def _distance(self, start: Vector, end: Vector) -> Vector:
        logs = [jnp.log(jnp.where(self.log, values, 1)) for values in (start, end)]
        return jnp.where(self.log, logs[1] - logs[0], end - start)


def sobol(count: int, size: int, seed: np.ndarray | int) -> Float[np.ndarray, "count size"]:
    """The first points of a scrambled Sobol sequence in the unit cube."""
    from scipy.stats import qmc  # Importing it takes half a second.

    sequence = qmc.Sobol(size, seed=np.random.default_rng(seed))  # pyright: ignore[reportCallIssue]
    return sequence.random_base2(math.ceil(math.log2(count)))[:count]
