"""The cells of a CSV file or of an Excel workbook as text, under the names of their columns."""

import collections
import csv
import dataclasses
import io
import itertools
import re
import unicodedata
from pathlib import Path
from typing import Any

from ..core.errors import Argument, ArgumentError
from ..core.extras import require_extra
from ..storage.tables import unguard
from .formats import errors_name
from .numerals import StoredNumber, is_number

_TEXT_SUFFIXES = (".csv", ".tsv", ".txt")
TABLE_SUFFIXES = (*_TEXT_SUFFIXES, ".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")

# Where two separators fit equally well, the commas are decimal commas. So they come last.
_SEPARATORS = "\t;|,"
# Unicode, and the code pages in which Excel saves a CSV file on Windows.
_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"),
    *("cp874", "cp932", "cp949", "gb18030", "big5"),
    *(f"cp{page}" for page in range(1250, 1258)),
)
_ROWS_TO_JUDGE_BY = 200
_TOTALS = re.compile(
    r"((grand |sub)?total[se]?|sum|summe|gesamt|somme|suma"
    r"|average|mean|mittelwert|durchschnitt|moyenne|promedio):?",
    re.IGNORECASE,
)

Rows = dict[int, list[str]]  # By the number that an editor or a spreadsheet shows for the row.


@dataclasses.dataclass(frozen=True)
class Sheet:
    """One table.

    Attributes:
        source: Its file, and any sheet, for messages.
        cells: A pandas frame of text, whose index is each row's number in the file. A column
            that has no name has its position instead.
        usual_decimal: The decimal mark that the format suggests, or `None`.
    """

    source: str
    cells: Any
    usual_decimal: str | None

    @property
    def names(self) -> list[str]:
        return [name for name in self.cells.columns if isinstance(name, str)]


def tidy(text: str) -> str:
    """Text without spaces around it, and with one spelling for each accented letter."""
    return unicodedata.normalize("NFC", text.strip())


def read_sheet(path: Path, *, sheet: str | None, columns: set[str], encoding: str | None) -> Sheet:
    """The table in a file. Of a workbook it is the named sheet, or the one with these columns."""
    if path.suffix.lower() in _TEXT_SUFFIXES:
        if sheet is not None:
            raise ArgumentError(Argument("sheet"), f" is for workbooks, and {path} is none.")
        with errors_name(path):
            rows, separator = _read_text(path, encoding)
        return _as_sheet(str(path), rows, usual_decimal="." if separator == "," else None)

    pandas = require_extra("pandas", "data", "Reading tables")
    require_extra("python_calamine", "data", "Reading workbooks")
    with errors_name(path):
        frames = pandas.read_excel(
            path, sheet_name=None, header=None, dtype=object, na_filter=False, engine="calamine"
        )
    sheets = {name: _numbered(frame.to_numpy().tolist()) for name, frame in frames.items()}
    if sheet is None:
        tables = [name for name, rows in sheets.items() if len(rows) > 1] or list(sheets)
        if len(tables) > 1:
            tables = [name for name in tables if _has_row_with(sheets[name], columns)]
        sheet = tables[0] if len(tables) == 1 else None
    if sheet not in sheets:
        listing = ", ".join(map(repr, sheets))
        raise ArgumentError(
            f"{path} has the sheets {listing}. Choose with ", Argument("sheet"), "."
        )
    return _as_sheet(f"{path}, sheet {sheet!r}", sheets[sheet], usual_decimal=".")


def _has_row_with(rows: Rows, names: set[str]) -> bool:
    return any(names <= set(row) for row in itertools.islice(rows.values(), _ROWS_TO_JUDGE_BY))


def _numbered(rows: Any) -> Rows:
    """The rows that hold anything, as tidy text."""
    texts = ([_as_text(cell) for cell in row] for row in rows)
    return {number: row for number, row in enumerate(texts, start=1) if any(row)}


def _as_text(cell: Any) -> str:
    return StoredNumber(cell) if isinstance(cell, float) else unguard(tidy(str(cell)))


def _read_text(path: Path, encoding: str | None) -> tuple[Rows, str]:
    """The rows of a text file, and the separator between their cells."""
    chardet = require_extra("chardet", "data", "Reading CSV files")
    content = path.read_bytes()
    if encoding is None:
        found = chardet.detect(content, max_bytes=len(content) + 1, include_encodings=_ENCODINGS)
        encoding = found["encoding"]
    text = content.decode(encoding or "utf-8").removeprefix("\N{ZERO WIDTH NO-BREAK SPACE}")
    text = re.sub(r'\A"?sep=."?', "", text)  # A hint for Excel, which the rows make needless.
    if _has_spaced_columns(path, text):
        return _numbered(line.removeprefix("# ").split() for line in text.splitlines()), " "

    def split(separator: str, limit: int | None = None) -> Rows:
        rows = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
        return _numbered(itertools.islice(rows, limit))

    def count_regular_rows(separator: str) -> int:
        rows = split(separator, _ROWS_TO_JUDGE_BY).values()
        widths = collections.Counter(len(row) for row in rows if len(row) > 1)
        return max(widths.values(), default=0)

    first, *others = split(";", _ROWS_TO_JUDGE_BY).values() or [[""]]
    is_one_column = "," not in first[0] and all(len(row) == 1 for row in (first, *others))
    if is_one_column and others and all(is_number(row[0]) for row in others):
        has_commas = any("," in row[0] for row in others)
        return split(";"), ";" if has_commas else ","
    separator = max(_SEPARATORS, key=count_regular_rows)
    return split(separator), separator


def _has_spaced_columns(path: Path, text: str) -> bool:
    """Whether spaces set the columns apart, as in a file from `numpy.savetxt`."""
    lines = [line.strip() for line in text.splitlines()[:_ROWS_TO_JUDGE_BY] if line.strip()]
    rows = [line.removeprefix("# ").split() for line in lines]
    if len(set(map(len, rows))) != 1 or len(rows[0]) == 1:
        return False
    if any(separator in lines[0] for separator in _SEPARATORS):
        return False
    if not all(any(map(is_number, row)) for row in rows[1:]):
        return False
    if all(map(is_number, lines[1:] or lines)):
        raise ValueError(
            f"The spaces in {lines[-1]!r} of {path} may set off columns or thousands. Save it with "
            "commas or semicolons between the columns."
        )
    return True


def _as_sheet(source: str, rows: Rows, usual_decimal: str | None) -> Sheet:
    """Finds the header, below any title and notes."""
    pandas = require_extra("pandas", "data", "Reading tables")
    rows = {number: row for number, row in rows.items() if not _is_comment(row)}
    if not rows:
        raise ValueError(f"{source} is empty.")
    columns = itertools.zip_longest(*rows.values(), fillvalue="")
    cells = pandas.DataFrame(dict(enumerate(columns)), index=list(rows), dtype=object)
    cells = cells.loc[:, (cells != "").any()]
    header = _find_header(source, cells.head(_ROWS_TO_JUDGE_BY))
    if header is not None:
        names = cells.loc[header].tolist()
        names[0] = names[0].removeprefix("# ")  # As `numpy.savetxt` writes a header.
        cells = cells.loc[header + 1 :]
        if not cells.empty and _holds_units(cells.iloc[0].tolist()):
            cells = cells.iloc[1:]
        cells.columns = [name or position for position, name in enumerate(names)]
        _refuse_misfits(source, cells)
    return Sheet(source, cells, usual_decimal)


def _is_comment(row: list[str]) -> bool:
    return row[0].startswith("# ") and not any(row[1:])


def _holds_units(row: list[str]) -> bool:
    """Whether each cell is a unit in brackets, such as `[m/s]`, or a dash for none."""
    return all(re.fullmatch(r"-?|\[.*\]|\(\D.*\)", cell) for cell in row)


def _find_header(source: str, cells: Any) -> int | None:
    """The number of the row that names the columns, or `None` if there are only numbers."""
    is_filled, is_numeric = cells != "", cells.map(is_number)
    first_row = cells.iloc[0].tolist()
    if is_numeric.iloc[0].all():
        if len(first_row) > 1 and first_row == [str(number) for number in range(len(first_row))]:
            raise ValueError(f"{source} starts with a row that may be a header. Name its columns.")
        return None

    # A title or a note is narrower than the table. The header may lack a name for an index.
    is_used = is_filled.mean() > 0.5
    widths = is_filled.loc[:, is_used].sum(axis=1)
    lacks_first = ~is_filled.loc[:, is_used].iloc[:, :1].any(axis=1)
    header = (widths + (lacks_first & (widths > 0)) == is_used.sum()).idxmax()
    holds_numbers = is_numeric.loc[header + 1 :].mean() > 0.5
    names_numbers = holds_numbers & is_filled.loc[header] & ~is_numeric.loc[header]
    if is_numeric.loc[header].any() and not names_numbers.any():
        raise ValueError(
            f"{source} needs a name for each column, above the values that start in row {header}."
        )
    return int(header)


def _refuse_misfits(source: str, cells: Any) -> None:
    """Raises if the rows below the header are not all runs, with their cells in place."""
    if cells.empty:
        raise ValueError(f"{source} has a header, but no samples.")
    if cells.columns.has_duplicates:
        name = cells.columns[cells.columns.duplicated()][0]
        raise ValueError(f"{source} has several columns called {name!r}. Rename one.")
    last_column = cells.iloc[:, -1]
    if not isinstance(last_column.name, str) and (last_column != "").any():
        raise ValueError(
            f"Row {(last_column != '').idxmax()} of {source} has more cells than the header has "
            "names. Name the last column, or put quotes around text that holds the separator."
        )
    for name, text in cells.iloc[-1].items():
        if _TOTALS.fullmatch(text) and (cells[name] == text).sum() == 1:
            raise ValueError(
                f"Row {cells.index[-1]} of {source} says {text!r}, so it seems to sum up the "
                "others. Delete that row."
            )
