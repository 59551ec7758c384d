"""Turning what a user's function returned into arrays, and finding what is wrong with it."""

from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, PyTree

from ..core import trees
from ..core.errors import Argument, ArgumentError
from ..oracles.ledger import Outcome, key_of
from ..storage.solves import Failed, Solved

# This failure has the status `NONFINITE`, and all others have `FAILED`.
NONFINITE = Failed("NaN or infinity in its output.")
_MASKED = Failed(
    "an output that has masked entries, or `None` among its numbers. If they are meant to be "
    "missing, pass an `output_mask` that is False there."
)


class WrongShape(Failed):
    """An output of the wrong shape, for which any sample of a batched call may be to blame."""


class OutputMask:
    """The entries of an output that count. Equal masks compare equal, so they share a trace."""

    def __init__(self, mask: PyTree):
        self.value = jax.tree.map(np.array, mask, is_leaf=_is_list_of_entries)
        if any(leaf.dtype != bool for leaf in jax.tree.leaves(self.value)):
            raise ArgumentError(
                Argument("output_mask"),
                " must hold booleans, which are True where an entry counts.",
            )
        self._key = key_of(self.value)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, OutputMask) and self._key == other._key

    def spread_over(self, output: PyTree) -> list[Bool[np.ndarray, "..."]]:
        """The mask of each leaf of one output."""
        try:
            masks = jax.tree.leaves(jax.tree.broadcast(self.value, output))
            pairs = list(zip(masks, jax.tree.leaves(output), strict=True))
            if any(mask.ndim not in (0, len(leaf.shape)) for mask, leaf in pairs):
                raise ValueError("Which axis it meant would be a guess.")
            return [np.broadcast_to(mask, leaf.shape) for mask, leaf in pairs]
        except ValueError as error:
            raise ArgumentError(
                Argument("output_mask"),
                f" has shape {trees.shapes(self.value)}, which does not fit one output of shape "
                f"{trees.shapes(output)}.",
            ) from error


def split_result(result: Any, count: int, *, batched: bool) -> list[PyTree[np.ndarray]]:
    """The output for each of the samples of one call. It raises if there are no such arrays."""
    if result is None:
        raise TypeError("It returned `None` and no real numbers. Does it lack a `return`?")
    output = jax.tree.map(_as_array, result, is_leaf=lambda n: n is None or _is_list_of_entries(n))
    if not batched:
        return [output]
    leaves, structure = jax.tree.flatten(output)
    if any(leaf.shape[:1] != (count,) for leaf in leaves):
        raise ValueError(f"The result has shape {trees.shapes(output)} for a batch of {count}.")
    return [structure.unflatten([leaf[row, ...] for leaf in leaves]) for row in range(count)]


def review(output: PyTree[np.ndarray], like: PyTree, mask: OutputMask | None) -> Outcome:
    """One output with NaN for its masked entries, or why it is a failure.

    Args:
        output: From `split_result`, or from an earlier review.
        like: Has the shapes that it must have, or is `None` if they are not known yet.
        mask: The entries that must be there. By default all must.
    """
    leaves, structure = jax.tree.flatten(output)
    if like is not None:
        expected, expected_structure = jax.tree.flatten(like)
        if structure != expected_structure or _shapes(leaves) != _shapes(expected):
            found, needed = trees.shapes(output), trees.shapes(like)
            return WrongShape(f"ValueError: The result has shape {found}, but must have {needed}.")

    masks = [None] * len(leaves) if mask is None else mask.spread_over(output)
    filled = []
    for leaf, counts in zip(leaves, masks, strict=True):
        if isinstance(leaf, np.ma.MaskedArray):
            if np.any(leaf.mask if counts is None else leaf.mask & counts):
                return _MASKED
            leaf = np.where(leaf.mask, np.nan, leaf.data)
        if not np.isfinite(leaf if counts is None else leaf[counts]).all():
            return NONFINITE
        filled.append(leaf)
    return Solved(structure.unflatten(filled))


def review_gradient(gradient: PyTree[np.ndarray], like: PyTree) -> Outcome:
    """`review` for an adjoint, which may give NaN for an input that the constraint pins.

    Only the caller knows which those are, so it must check the others.
    """
    return review(gradient, like, OutputMask(np.False_))


def stack_outputs(
    outputs: dict[int, PyTree], size: int, like: PyTree, *, missing: float = 0.0
) -> PyTree[np.ndarray]:
    """A batch in the dtypes of `like` with these reviewed outputs in their rows, and NaN elsewhere.

    This is the one place where a solver's results take the precision that JAX computes in.
    Entries that were allowed to be missing become `missing`.
    """

    def stack(like: jax.ShapeDtypeStruct, *rows: np.ndarray) -> np.ndarray:
        batch = np.full((size, *like.shape), np.nan, like.dtype)
        if rows:
            values = np.array(rows)
            with np.errstate(over="ignore"):  # What overflows fails as infinite.
                batch[list(outputs)] = np.where(np.isfinite(values), values, missing)
        return batch

    return jax.tree.map(stack, like, *outputs.values())


def _shapes(leaves: list[Any]) -> list[tuple[int, ...]]:
    return [leaf.shape for leaf in leaves]


def _is_list_of_entries(node: Any) -> bool:
    return isinstance(node, list) and all(entry is None or np.isscalar(entry) for entry in node)


def _as_array(leaf: Any) -> np.ndarray:
    if isinstance(leaf, list) and None in leaf:
        numbers = [0.0 if entry is None else entry for entry in leaf]
        leaf = np.ma.masked_array(numbers, [entry is None for entry in leaf])
    array = leaf if isinstance(leaf, np.ma.MaskedArray) else np.asarray(leaf)
    if array.dtype.kind not in "fiu":
        raise TypeError(f"The result must hold real numbers, but is {leaf!r:.80}.")
    return array
