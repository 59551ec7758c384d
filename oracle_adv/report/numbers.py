"""Numbers as a report writes them. What was not measured reads "unknown"."""

import math

import numpy as np


def percent(share: float | None) -> str:
    """A share as a percentage with two digits, or three from 100% up."""
    if share is None or not math.isfinite(share):
        return "unknown"
    if 0 < share < 1e-6:
        return "under 0.0001%"
    if share >= 1e4:
        return "over 1,000,000%"
    digits = 3 if share >= 1 else 2
    return np.format_float_positional(100 * share, digits, fractional=False, trim="-") + "%"


def number(value: float | None, digits: int = 3) -> str:
    """A number with a few significant digits."""
    if value is None or not math.isfinite(value):
        return "unknown"
    return f"{value:.{digits}g}"


def error_text(error: float | None, *, is_share: bool) -> str:
    """An error in the audit's measure, which is a percentage unless it has units."""
    return percent(error) if is_share else number(error)


def two_values(first: float, second: float) -> tuple[str, str]:
    """Two numbers with enough digits to show how they differ, as 101325.4 and 101326.1 need."""
    gap, size = abs(second - first), max(abs(first), abs(second))
    digits = 2 + math.ceil(math.log10(size / gap)) if 0 < gap < math.inf else 6
    digits = min(max(digits, 4), 12)
    return number(first, digits), number(second, digits) if math.isfinite(second) else "overflow"
