"""Pieces of the sentences in which constraints say what they allow."""

from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import ArrayLike, PyTree


def amount(value: ArrayLike) -> str:
    """A number, or the range of several, such as the radii of a batch."""
    smallest, largest = _number(np.min(value)), _number(np.max(value))
    return smallest if smallest == largest else f"{smallest} to {largest}"


def _number(value: float) -> str:
    return f"{value:.0f}" if 1e3 <= abs(value) < 1e6 else f"{value:.3g}"


def counted(number: ArrayLike, noun: str) -> str:
    """A number with its noun, which is in the plural unless the number is 1."""
    return f"{amount(number)} {noun}{'' if np.all(np.asarray(number) == 1) else 's'}"


def percentage(share: ArrayLike) -> str:
    """A share, or the range of several, in percent."""
    return f"{amount(100 * np.asarray(share))}%"


def listed(phrases: Sequence[str]) -> str:
    """The phrases as in "a, b and c"."""
    *others, last = phrases
    return f"{', '.join(others)} and {last}" if others else last


def sentence(start: str, clauses: Sequence[str]) -> str:
    """A sentence that ends with a list of clauses, each of which follows the word "with"."""
    return f"{start}, with {listed(clauses)}." if clauses else f"{start}."


def name_of(path: jax.tree_util.KeyPath) -> str:
    """What to call the part of an input at this path in its pytree."""
    name = jax.tree_util.keystr(path, simple=True, separator=".")
    return f"`{name}`" if name else "the input"


def limit_clauses(lower: PyTree, upper: PyTree, mask: PyTree) -> list[str]:
    """What a constraint's bounds and mask say, as clauses for `sentence`."""
    clauses = []
    if lower is not None:
        clauses.append(f"no entry below {_bound(lower, 'its lower bound')}")
    if upper is not None:
        clauses.append(f"no entry above {_bound(upper, 'its upper bound')}")
    if mask is not None:
        clauses.append("the masked entries fixed")
    return clauses


def _bound(setting: PyTree, otherwise: str) -> str:
    is_number = isinstance(setting, np.ndarray | jax.Array) and np.min(setting) == np.max(setting)
    return amount(setting) if is_number else otherwise
