"""Checks of scalar arguments, with messages that name the argument."""

import numbers

import numpy as np
from jaxtyping import ArrayLike

from . import trees


def check_count(name: str, value: int, least: int = 1) -> None:
    """Raises unless the value is an integer of at least `least`."""
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or value < least:
        raise ValueError(f"`{name}` must be an integer of at least {least}, but is {value!r}.")


def check_positive(name: str, value: ArrayLike, *, or_zero: bool = False) -> None:
    """Raises unless every entry is finite and positive. Traced values pass."""
    if trees.is_traced(value):
        return
    array = np.asarray(value, float)
    bad = ~(np.isfinite(array) & (array >= 0 if or_zero else array > 0))
    if bad.any():
        rule = "not negative" if or_zero else "positive"
        raise ValueError(f"`{name}` must be finite and {rule}, but has the value {array[bad][0]}.")


def check_share(name: str, value: float) -> None:
    """Raises unless the value is from 0 to 1."""
    if not 0 <= value <= 1:
        raise ValueError(f"`{name}` must be from 0 to 1, but is {value}.")


def check_exponent(name: str, value: float) -> None:
    """Raises unless the value is the exponent of a norm."""
    if not isinstance(value, numbers.Real) or not value >= 1:
        raise ValueError(f"`{name}` must be a number from 1 to infinity, but is {value!r}.")


def check_type(name: str, value: object, kind: type, example: str) -> None:
    """Raises unless the value is an instance, and shows one."""
    if not isinstance(value, kind):
        raise TypeError(
            f"`{name}` must be an {kind.__name__}, such as `{example}`, but is {value!r:.80}."
        )
