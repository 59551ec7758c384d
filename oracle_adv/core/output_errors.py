"""The error of each output on its own, in a form that does not depend on its offset or its units.

A `Measure` turns a prediction and its target into one error for each output. It is fitted to the
clean targets, which tell what the outputs are and how much each of them varies.
"""

import enum
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from . import trees
from .batches import as_row, as_rows
from .errors import Argument, ArgumentError
from .norms import nonzero, norm
from .outputs import Part, positions_by_size, split_into_parts

Choice = str | Callable | None
Choices = Choice | Mapping[str, Choice] | Sequence[Choice]
Errors = Float[Array, " outputs"]

_ROUNDING = 4  # A spread of this many units in the last place is no spread.
_DECADES = 2  # A scalar spans decades if its extremes are this many apart,
_INNER_DECADES = 1.3  # and its middle 80% this many. Values that merely come near zero do not.
_LARGEST_RELATIVE = 1e12  # The relative error against a value of zero.


class Against(enum.StrEnum):
    """What an output's root mean square error is divided by.

    Attributes:
        SPREAD: The standard deviation of its clean targets, over all samples and points.
        SIZE: Their root mean square, for an output that has no spread.
        SIBLING: The smallest of those divisors in its leaf, for an output that is always zero.
        RELATIVE: The root mean square of its target at the same input.
        ABSOLUTE: Nothing.
        FUNCTION: The error is the value of the user's own function instead.
    """

    SPREAD = "spread"
    SIZE = "size"
    SIBLING = "sibling"
    RELATIVE = "relative"
    ABSOLUTE = "absolute"
    FUNCTION = "function"


class _Group(eqx.Module):
    """Outputs of one size, as the rows of matrices."""

    numbers: tuple[int, ...] = eqx.field(static=True)
    positions: Int[np.ndarray, "outputs size"] | None  # `None` if one output is the whole sample.
    factors: Float[np.ndarray, "outputs size"]  # The root of each entry's share of its output.


class Measure(eqx.Module):
    """The error of each output of one sample. `fit_measure` makes one.

    Attributes:
        parts: The outputs. Those that a mask hides whole are left out.
        kinds: What each is judged against.
        divisors: The fixed divisor of each, or 1 where there is none.
        functions: The user's function for each, or `None`.
        whole_function: The user's function of a whole prediction and target, or `None`. If there
            is one, it gives the only error.
        scale: The `output_scale`, which divides each entry first. It may be `None`.
        counted: True for the entries of an output that count, or `None` if all do.
    """

    parts: tuple[Part, ...] = eqx.field(static=True)
    kinds: tuple[Against, ...] = eqx.field(static=True)
    divisors: Float[np.ndarray, " outputs"]
    functions: tuple[Callable | None, ...]
    whole_function: Callable | None
    scale: Float[np.ndarray, " size"] | None
    counted: PyTree[np.ndarray] | None
    _groups: tuple[_Group, ...]

    @property
    def count(self) -> int:
        """The number of errors that a call gives."""
        return len(self.parts) if self.whole_function is None else 1

    @property
    def is_share(self) -> bool:
        """Whether all its errors are shares of something, and so can be read as percentages."""
        return not {Against.ABSOLUTE, Against.FUNCTION} & set(self.kinds)

    def __call__(self, prediction: PyTree[Array], target: PyTree[Array]) -> Errors:
        """The error of each output."""
        flat_target = trees.flatten(target)
        dtype = flat_target.dtype
        if self.whole_function is not None:
            return _as_error(self.whole_function(prediction, target), dtype)[None]
        difference = trees.flatten(prediction).astype(dtype) - flat_target
        errors = self._rms(self._scaled(difference)) / trees.cast(self.divisors, dtype)
        if Against.RELATIVE in self.kinds:
            values = jnp.maximum(self._rms(self._scaled(flat_target)), errors / _LARGEST_RELATIVE)
            is_relative = np.array([kind is Against.RELATIVE for kind in self.kinds])
            errors = errors / nonzero(jnp.where(is_relative, values, 1))
        for number, (part, function) in enumerate(zip(self.parts, self.functions, strict=True)):
            if function is not None:
                value = function(part.of(prediction), part.of(target))
                errors = errors.at[number].set(_as_error(value, dtype))
        return errors

    def in_units(self, prediction: PyTree[Array], target: PyTree[Array]) -> Errors:
        """The root mean square error of each output, in its own units."""
        flat_target = trees.flatten(target)
        return self._rms(trees.flatten(prediction).astype(flat_target.dtype) - flat_target)

    def hide_masked(self, output: PyTree[np.ndarray]) -> PyTree[np.ndarray]:
        """One output with NaN in the entries that do not count, so that a plot leaves them out."""
        if self.counted is None:
            return output
        return jax.tree.map(lambda leaf, kept: np.where(kept, leaf, np.nan), output, self.counted)

    def _scaled(self, flat: Float[Array, " size"]) -> Float[Array, " size"]:
        return flat if self.scale is None else flat / trees.cast(self.scale, flat.dtype)

    def _rms(self, flat: Float[Array, " size"]) -> Errors:
        """The weighted root mean square of each output's entries."""
        by_group = []
        for group in self._groups:
            rows = flat[None] if group.positions is None else flat[group.positions]
            factors = trees.cast(group.factors, flat.dtype)
            by_group.append(jax.vmap(norm)(jnp.where(factors > 0, rows, 0) * factors))
        if len(by_group) == 1:
            return by_group[0]
        numbers = [number for group in self._groups for number in group.numbers]
        return jnp.concatenate(by_group)[np.argsort(numbers)]


def _as_error(value: Any, dtype: np.dtype) -> Float[Array, ""]:
    """What a user's function returned. A signed error counts by its size, and NaN as infinite."""
    if jnp.shape(value) != ():
        raise ArgumentError(
            "A function in ",
            Argument("measure"),
            f" must return one number, but returns shape {jnp.shape(value)}.",
        )
    value = jnp.abs(jnp.asarray(value).astype(dtype))
    return jnp.where(jnp.isnan(value), jnp.inf, value)


def fit_measure(
    targets: PyTree[np.ndarray],
    measure: Choices = None,
    *,
    weights: PyTree[np.ndarray] | None = None,
    output_scale: PyTree[np.ndarray] | None = None,
    grid_axes: int = 0,
    root: str = "output",
) -> Measure:
    """Finds the outputs in a batch of clean targets, and what to judge each of them against.

    Args:
        targets: Finite targets, with the batch on the leading axis.
        measure: `"spread"`, `"relative"`, `"absolute"` or a function of a prediction and a target;
            or one of those for each output, by name or in order. By default it is the spread,
            except for a scalar of one sign that spans decades, whose error is relative.
        weights: The weight of each entry of one target, as from `per_entry`. Zero leaves an entry
            out. By default all count alike.
        output_scale: Divides each entry of one target first, as from `per_entry`.
        grid_axes: How many of each leaf's last axes are known to be a grid.
        root: The name of a target that is one array.
    """
    targets = jax.tree.map(np.asarray, targets)
    like = trees.take(targets, 0)
    eps = max(float(jnp.finfo(leaf.dtype).eps) for leaf in jax.tree.leaves(targets))
    if weights is None:
        weights = jax.tree.map(np.ones_like, like)
    else:  # A fill value must not look like a quantity of its own.
        targets = jax.tree.map(lambda leaf, kept: np.where(kept > 0, leaf, 0), targets, weights)
    if output_scale is not None:
        targets = jax.tree.map(np.divide, targets, output_scale)

    parts = split_into_parts(targets, grid_axes=grid_axes, root=root)
    parts = tuple(part for part in parts if np.any(part.of(weights)))
    if not parts:
        raise ArgumentError(Argument("output_mask"), " leaves no output to judge.")
    choices = _choice_for_each(measure, parts)
    kinds, divisors = [], []
    for part, choice in zip(parts, choices, strict=True):
        values = as_rows(part.of(targets))
        kind, divisor = _judge_against(choice, values, np.ravel(part.of(weights)), eps)
        kinds.append(kind)
        divisors.append(divisor)
    _mend_zero_divisors(parts, kinds, divisors)

    flat_weights = as_row(weights)
    groups = []
    for numbers, positions in positions_by_size(parts, like):
        shares = flat_weights[positions] / flat_weights[positions].sum(axis=1, keepdims=True)
        is_whole = positions.shape == (1, flat_weights.size)
        groups.append(_Group(tuple(numbers), None if is_whole else positions, np.sqrt(shares)))
    is_one_function = callable(measure)
    return Measure(
        parts=parts,
        kinds=tuple(kinds),
        divisors=np.array(divisors),
        functions=tuple(
            choice if callable(choice) and not is_one_function else None for choice in choices
        ),
        whole_function=measure if is_one_function else None,
        scale=None if output_scale is None else as_row(output_scale),
        counted=None if flat_weights.all() else jax.tree.map(lambda leaf: leaf > 0, weights),
        _groups=tuple(groups),
    )


def _judge_against(
    choice: Choice,
    values: Float[np.ndarray, "batch size"],
    weights: Float[np.ndarray, " size"],
    eps: float,
) -> tuple[Against, float]:
    """What one output is judged against, and the fixed divisor that this gives, which may be 0."""
    if callable(choice):
        return Against.FUNCTION, 1.0
    if choice == Against.ABSOLUTE:
        return Against.ABSOLUTE, 1.0
    if choice == Against.RELATIVE or (choice is None and _spans_decades(values)):
        return Against.RELATIVE, 1.0
    weights = np.broadcast_to(weights, values.shape)
    mean = np.average(values, weights=weights)
    spread = float(np.sqrt(np.average((values - mean) ** 2, weights=weights)))
    if spread > _ROUNDING * eps * abs(mean):
        return Against.SPREAD, spread
    return Against.SIZE, float(abs(mean))


def _spans_decades(values: Float[np.ndarray, "batch size"]) -> bool:
    """Whether this is a scalar of one sign whose small values its spread would hide."""
    if values.shape[1] > 1 or not (np.all(values > 0) or np.all(values < 0)):
        return False
    least, low, high, most = np.quantile(np.log10(np.abs(values)), [0, 0.1, 0.9, 1])
    return bool(most - least >= _DECADES and high - low >= _INNER_DECADES)


def _mend_zero_divisors(
    parts: tuple[Part, ...], kinds: list[Against], divisors: list[float]
) -> None:
    """An output that is always zero has no scale, so it borrows the strictest one in its leaf."""
    smallest: dict[int, float] = {}
    for part, kind, divisor in zip(parts, kinds, divisors, strict=True):
        if kind in (Against.SPREAD, Against.SIZE) and divisor > 0:
            smallest[part.leaf] = min(divisor, smallest.get(part.leaf, divisor))
    for number, part in enumerate(parts):
        if divisors[number] == 0:
            kinds[number] = Against.SIBLING if part.leaf in smallest else Against.ABSOLUTE
            divisors[number] = smallest.get(part.leaf, 1.0)


def _choice_for_each(measure: Choices, parts: tuple[Part, ...]) -> list[Choice]:
    """The user's choice for each output. A leaf's choice holds for all the outputs in it."""
    check_measure(measure)
    names = [part.name for part in parts]
    leaf_names = list(dict.fromkeys(part.leaf_name for part in parts))
    if isinstance(measure, list | tuple):
        if len(measure) not in (len(names), len(leaf_names)):
            raise ArgumentError(
                Argument("measure"),
                f" has {len(measure)} entries, but the outputs are {', '.join(names)}.",
            )
        in_order = names if len(measure) == len(names) else leaf_names
        measure = dict(zip(in_order, measure, strict=True))
    if not isinstance(measure, Mapping):
        return [measure] * len(parts)  # pyright: ignore
    for name in measure:
        if name not in names and name not in leaf_names:
            raise ArgumentError(
                Argument("measure"), f" names {name!r}, but the outputs are {', '.join(names)}."
            )
    return [measure.get(part.name, measure.get(part.leaf_name)) for part in parts]


def check_measure(measure: Choices) -> None:
    """Raises if `measure` holds anything but the names of measures and functions."""
    names = (Against.SPREAD, Against.RELATIVE, Against.ABSOLUTE)
    if isinstance(measure, Mapping):
        measure = list(measure.values())
    for choice in measure if isinstance(measure, list | tuple) else [measure]:
        if not (
            choice is None or callable(choice) or (isinstance(choice, str) and choice in names)
        ):
            raise ArgumentError(
                Argument("measure"),
                f" holds {choice!r:.60}, which is not spread, relative, absolute or a function.",
            )


def per_entry(setting: PyTree, like: PyTree, name: str) -> PyTree[np.ndarray]:
    """A number, an array or a prefix tree, as float64 arrays in the shapes of one output."""

    def spread(value: Any, leaf: np.ndarray) -> np.ndarray:
        if np.ndim(value) not in (0, np.ndim(leaf)):  # Which axis it meant would be a guess.
            raise ValueError("It must be a number, or have as many axes as an output.")
        return np.broadcast_to(value, np.shape(leaf))

    setting = trees.parameters(setting)
    try:
        return jax.tree.map(spread, jax.tree.broadcast(setting, like), like)
    except (TypeError, ValueError) as error:
        raise ArgumentError(
            Argument(name),
            f" has shape {trees.shapes(setting)}, which does not fit one output of shape "
            f"{trees.shapes(like)}.",
        ) from error
