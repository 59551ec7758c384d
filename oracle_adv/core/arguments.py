"""Checks of scalar arguments, with errors that name the argument."""

import numbers

import numpy as np
from jaxtyping import ArrayLike

from . import trees
from .errors import Argument, ArgumentError, ArgumentTypeError


def check_count(name: str, value: int, least: int = 1) -> None:
    """Raises unless the value is an integer of at least `least`."""
    is_integer = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not is_integer or value < least:
        raise ArgumentError(
            Argument(name), f" must be an integer of at least {least}, but is {value!r}."
        )


def check_positive(name: str, value: ArrayLike, *, or_zero: bool = False) -> None:
    """Raises unless every entry is finite and positive, or also zero. Traced values pass."""
    if trees.is_traced(value):
        return
    array = np.asarray(value, float)
    in_range = array >= 0 if or_zero else array > 0
    invalid = array[~(np.isfinite(array) & in_range)]
    if invalid.size:
        rule = "not negative" if or_zero else "positive"
        raise ArgumentError(
            Argument(name), f" must be finite and {rule}, but has the value {invalid[0]}."
        )


def check_share(name: str, value: float) -> None:
    """Raises unless the value is from 0 to 1."""
    if not 0 <= value <= 1:
        raise ArgumentError(Argument(name), f" must be from 0 to 1, but is {value}.")


def check_exponent(name: str, value: float) -> None:
    """Raises unless the value is the exponent of a norm."""
    if not isinstance(value, numbers.Real) or not value >= 1:
        raise ArgumentError(
            Argument(name), f" must be a number from 1 to infinity, but is {value!r}."
        )


def check_type(name: str, value: object, kind: type, example: str) -> None:
    """Raises unless the value is an instance of `kind`. The message shows the code `example`."""
    if not isinstance(value, kind):
        raise ArgumentTypeError(
            Argument(name),
            f" must be an {kind.__name__}, such as `{example}`, but is {value!r:.80}.",
        )
