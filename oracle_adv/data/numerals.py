"""Numbers as spreadsheets write them, with a decimal point or a decimal comma."""

import math
import re
import unicodedata

DECIMAL_MARKS = (".", ",")

_SPREADSHEET_ERROR = r"#nv|#n/a|#\w[\w/]*[!?]"
_MISSING = re.compile(rf"|-+|[+-]?nan|na|n/a|null|none|{_SPREADSHEET_ERROR}")
_CONSTANTS: dict[str, float] = {
    **dict.fromkeys(("true", "wahr", "vrai", "verdadero", "verdadeiro", "vero", "waar"), 1.0),
    **dict.fromkeys(("false", "falsch", "faux", "falso", "onwaar"), 0.0),
    **dict.fromkeys(("inf", "+inf", "infinity"), math.inf),
    **dict.fromkeys(("-inf", "-infinity"), -math.inf),
}
_APOSTROPHES = "'\N{RIGHT SINGLE QUOTATION MARK}"


class StoredNumber(str):
    """The text of a cell that a workbook holds as a number. No decimal mark applies to it."""


def _numeral(decimal: str, thousands: str) -> re.Pattern:
    grouped = rf"[1-9]\d{{0,2}}(?:[{thousands} {_APOSTROPHES}]\d{{3}})+"
    return re.compile(
        rf"(?P<sign>[+-]?)(?=[{decimal}]?\d)(?P<whole>\d*|{grouped})"
        rf"(?:[{decimal}](?P<fraction>\d*))?(?:e(?P<exponent>[+-]?\d+))? ?(?P<percent>%?)"
    )


_NUMERALS = {".": _numeral(".", thousands=","), ",": _numeral(",", thousands=".")}


def _plain(text: str) -> str:
    return unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-").lower()


def read_number(text: str, decimal: str) -> float | None:
    """The value of a cell. It is NaN if it is missing, and `None` if the cell holds no number."""
    if isinstance(text, StoredNumber):
        return float(text)
    text = _plain(text)
    match = _NUMERALS[decimal].fullmatch(text)
    if match is None:
        return math.nan if _MISSING.fullmatch(text) else _CONSTANTS.get(text)
    whole = re.sub(r"\D", "", match["whole"])
    exponent = int(match["exponent"] or 0) - (2 if match["percent"] else 0)
    return float(f"{match['sign']}0{whole}.{match['fraction'] or 0}e{exponent}")


def decimal_marks(text: str) -> set[str]:
    """The decimal marks with which a cell is a number."""
    if isinstance(text, StoredNumber):
        return set(DECIMAL_MARKS)
    text = _plain(text)
    return {mark for mark, numeral in _NUMERALS.items() if numeral.fullmatch(text)}


def is_number(text: str) -> bool:
    """Whether a cell is a number with either decimal mark."""
    return bool(decimal_marks(text))


def is_blank(text: str) -> bool:
    """Whether a cell is empty, or shows a spreadsheet's error. Unlike `NA`, that names nothing."""
    return not text or re.fullmatch(_SPREADSHEET_ERROR, _plain(text)) is not None


def resembles_number(text: str) -> bool:
    """Whether a cell is a number, or one with a unit or a currency, or a date."""
    return re.match(r"[-+(<>~$€£¥ ]*[.,]?\d", _plain(text)) is not None
