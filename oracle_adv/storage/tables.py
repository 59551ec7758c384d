"""Tables as CSV files that a spreadsheet opens safely, and that `load_dataset` reads back."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from .atomic import write_atomically

# A spreadsheet runs text that starts like a formula, even in quotes, unless an apostrophe comes
# first. Text that already has such apostrophes gets one more, so that it can be read back.
_FORMULA = r"'*[=+\-@\t\r]"


def write_table(path: Path, columns: Mapping[str, Sequence | np.ndarray]) -> None:
    """Writes a header, and a row for each entry of the columns."""
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_STRINGS)
    for row in (columns, *zip(*columns.values(), strict=True)):
        writer.writerow(_guard(cell) if isinstance(cell, str) else cell for cell in row)
    # Excel takes a file for UTF-8 only if it starts with a byte-order mark.
    write_atomically(path, text.getvalue().encode("utf-8-sig"))


def category_text(code: float, texts: Sequence[str]) -> str:
    """The text that a code stands for. A value that is no code is shown as the number it is."""
    return texts[int(code)] if code in range(len(texts)) else f"{code:g}"


def _guard(text: str) -> str:
    return f"'{text}" if re.match(_FORMULA, text) else str(text)


def unguard(text: str) -> str:
    """Takes off the apostrophe that keeps a spreadsheet from running text as a formula."""
    return text[1:] if text.startswith("'") and re.match(_FORMULA, text) else text
