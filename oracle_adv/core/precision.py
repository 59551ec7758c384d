"""Refusing float64 values whose signal would not survive in the dtype that JAX computes in.

Unless `jax_enable_x64` is on, JAX rounds float64 to float32. That is harmless for most data, but
101325 +- 0.01 keeps only three distinct values, and 1e-39 becomes zero. What matters is how the
rounding compares with the variation of each quantity, so the checks look at whole batches.
"""

import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.typing import DTypeLike
from jaxtyping import Float, PyTree

from .errors import ArgumentError
from .outputs import split_into_parts

Values = Float[np.ndarray, "batch *shape"]

_TOLERANCE = 1e-3  # The largest rounding error, as a share of the range of a quantity's values.
_FLOAT64_NOISE = 1e-10  # A quantity whose range is this share of its size counts as a constant.
_CHANCE = 0.01  # How often a few values may lie closer together than `chance_narrowing` says.
_MOST_SAMPLES = 16  # These many samples, with these many values in all, show what a batch holds.
_MOST_VALUES = 2**20


class PrecisionError(ArgumentError):
    """Rounding would destroy what is to be measured. The message names the remedy."""


def refusal(loss: str, alternative: str) -> PrecisionError:
    """The error for a loss, which advises float64 or the `alternative`."""
    if jax.config.jax_enable_x64:  # pyright: ignore
        remedy = "The inputs set the dtype of the whole computation, so pass them as float64."
    else:
        remedy = (
            'To compute in float64, call `jax.config.update("jax_enable_x64", True)` first, or on '
            "the command line set `JAX_ENABLE_X64=1`, and pass float64 inputs."
        )
    return PrecisionError(f"{loss} {remedy} Or {alternative}.")


def is_narrowed(values: Any, dtype: DTypeLike | None = None) -> bool:
    """Whether this is concrete float64, and goes to a shorter dtype: `dtype`, or else JAX's."""
    if isinstance(values, Tracer) or not isinstance(values, float | np.ndarray | jax.Array):
        return False
    own = np.dtype(float) if isinstance(values, float) else values.dtype
    return own.type is np.float64 and _jax_dtype(dtype) != np.float64


def _jax_dtype(dtype: DTypeLike | None) -> np.dtype:
    """The floating-point dtype that JAX computes in when it is given this one, or float64."""
    is_float = dtype is not None and jnp.issubdtype(dtype, jnp.floating)
    return jax.dtypes.canonicalize_dtype(dtype if is_float else np.float64)


def resolution(batch: PyTree) -> float:
    """The smallest root mean square error that can be told from rounding, in these values.

    It is the root mean square of the gaps between neighbouring numbers of their dtype. For one
    output of several, pass `part.of(targets)`. Values that are not finite are left out.
    """
    gaps = []
    for leaf in map(np.asarray, jax.tree.leaves(batch)):
        limits = jnp.finfo(leaf.dtype)
        sizes = np.abs(leaf[np.isfinite(leaf)]).astype(float)
        _, exponents = np.frexp(np.maximum(sizes, float(limits.tiny)))
        # XLA flushes subnormal numbers to zero, so no difference is smaller than `tiny`.
        gaps.append(np.maximum(np.ldexp(float(limits.eps), exponents - 1), float(limits.tiny)))
    gaps = np.concatenate(gaps)
    largest = gaps.max(initial=0)
    return float(largest * np.sqrt(np.mean((gaps / largest) ** 2))) if largest else 0.0


def chance_narrowing(count: int) -> float:
    """The share of their usual spread that so few values may cover by chance. One has none."""
    return _CHANCE ** (1 / (count - 1)) if count > 1 else 0.0


def check_batch(batch: PyTree, name: str, dtype: DTypeLike | None = None) -> None:
    """Raises if rounding a user's batch would destroy its signal.

    Args:
        batch: The arrays as they were given. Only concrete float64 ones are looked at.
        name: The argument that they were given as.
        dtype: What they are rounded to. By default it is what JAX makes of them.
    """
    for path, leaf in jax.tree.leaves_with_path(batch):
        if is_narrowed(leaf, dtype) and np.ndim(leaf) > 0:
            leaf_name = name + jax.tree_util.keystr(path)
            summary = Summary(_jax_dtype(dtype))
            summary.add(np.asarray(leaf))
            summary.check(leaf_name, num_samples=len(leaf))
            summary.check_overflow(leaf_name)


def check_sample(sample: PyTree, name: str) -> None:
    """Does what `check_batch` does, for one sample."""

    def as_batch_of_one(leaf: Any) -> np.ndarray | None:
        return np.asarray(leaf)[None] if is_narrowed(leaf) else None

    check_batch(jax.tree.map(as_batch_of_one, sample), name)


class Summary:
    """The extremes of each entry over many float64 samples of one array, and a few whole samples.

    Args:
        dtype: What the samples are rounded to.
    """

    def __init__(self, dtype: DTypeLike):
        self.dtype = np.dtype(dtype)
        self._samples: list[np.ndarray] = []
        self._extremes: list[np.ndarray] = []

    def add(self, batch: Values) -> None:
        """Takes in more samples. NaN is passed over."""
        if batch.size == 0:
            return
        most = min(_MOST_SAMPLES, _MOST_VALUES // batch[0].size)
        count = min(most - len(self._samples), len(batch))
        self._samples += list(batch[np.linspace(0, len(batch) - 1, count).astype(int)])
        extremes = [np.fmin.reduce(batch), np.fmax.reduce(batch), *self._extremes]
        self._extremes = [np.fmin.reduce(extremes), np.fmax.reduce(extremes)]

    def check(self, name: str, *, num_samples: int, noise: float = 0.0, source: str = "") -> None:
        """Raises if a quantity underflows, or if its variation is lost in its offset.

        Args:
            name: What the message calls the array.
            num_samples: How many of the samples are independent of each other.
            noise: The share of a quantity's size up to which its variation means nothing.
            source: The words that the message starts with, to say where the array came from.
        """
        for part_name, values, size in self._quantities(name):
            largest = np.abs(values).max()
            error = np.abs(self._rounded(values) - values).max()
            # A lone entry that underflows beside larger ones is a tail, or a trace of something.
            can_be_tail = size == 1 and part_name != name
            if largest * _TOLERANCE < float(jnp.finfo(self.dtype).tiny):
                if error > _TOLERANCE * largest and not can_be_tail:
                    raise refusal(
                        f"{source}`{part_name}` is at most {largest:.2g} in size, and underflows "
                        f"in {self.dtype}.",
                        alternative="rescale it",
                    )
                continue
            width = np.ptp(values)
            varies = width > max(noise, _FLOAT64_NOISE) * largest
            if varies and error * chance_narrowing(num_samples * size) > _TOLERANCE * width:
                raise refusal(
                    f"{source}`{part_name}` varies by only {width:.2g} around "
                    f"{values.mean():.7g}, and {self.dtype} rounds it by up to {error:.2g}.",
                    alternative=f"subtract the offset; or, if that variation is mere noise, "
                    f"convert it to {self.dtype} yourself",
                )

    def check_overflow(self, name: str) -> None:
        """Raises if a finite value is too large for the dtype."""
        sizes = np.abs(self._extremes)
        largest = sizes.max(where=np.isfinite(sizes), initial=0)
        if largest > float(jnp.finfo(self.dtype).max):
            loss = f"`{name}` reaches {largest:.2g}, which is infinity in {self.dtype}."
            raise refusal(loss, alternative="rescale it")

    def has_large_offset(self, times_range: float) -> bool:
        """Whether some quantity that varies is this many times larger than its range."""
        return any(
            _FLOAT64_NOISE < np.ptp(values) / np.abs(values).max() < 1 / times_range
            for _, values, _ in self._quantities("")
        )

    def _quantities(self, name: str) -> Iterator[tuple[str, np.ndarray, int]]:
        """The name, some values and the number of entries of the array, and of each part of it."""
        limit = float(jnp.finfo(self.dtype).max)
        rows = np.array([row for row in self._samples + self._extremes if _is_within(row, limit)])
        if rows.size == 0:
            return
        blocks = [(name, rows, math.prod(rows.shape[1:]))]
        parts = split_into_parts(rows, root=name)
        if len(parts) > 1:
            blocks += [(part.name, part.of(rows), part.size) for part in parts]
        yield from (block for block in blocks if block[1].any())

    def _rounded(self, values: np.ndarray) -> np.ndarray:
        """The values as XLA sees them, which flushes subnormal numbers to zero."""
        is_normal = np.abs(values) >= float(jnp.finfo(self.dtype).tiny)
        return np.where(is_normal, values.astype(self.dtype).astype(float), 0)


def _is_within(values: np.ndarray, limit: float) -> bool:
    return bool(np.all(np.abs(values) <= limit))
