"""Reading tables, in which each row is a run and each column a parameter or a result."""

import dataclasses
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float, PyTree

from ..core.errors import Argument, ArgumentError
from .names import Choice, each_name
from .numerals import (
    DECIMAL_MARKS,
    StoredNumber,
    decimal_marks,
    is_blank,
    read_number,
    resembles_number,
)
from .selection import Samples, choose_rows
from .sheets import Sheet, read_sheet, tidy

Column = Float[np.ndarray, " rows"]
Name = str | int  # A column without a name goes by its position.

_ROWS_TO_TELL_A_LABEL = 8


class Table(NamedTuple):
    """What was read from a table. The fields are those of a `Dataset`."""

    inputs: PyTree[np.ndarray]
    outputs: PyTree[np.ndarray] | None
    categories: dict[str, tuple[str, ...]]


@dataclasses.dataclass(frozen=True)
class TableReader:
    """The caller's choices, which hold for every file. See `load_dataset` for their meaning."""

    inputs: Choice | None
    outputs: Choice | None
    categories: Mapping[str, Sequence[str]]
    decimal: str | None
    sheet: str | None
    encoding: str | None

    def read(self, paths: list[Path], samples: Samples) -> Table:
        """Reads the chosen rows, which are counted through all the files."""
        if self.decimal not in (None, *DECIMAL_MARKS):
            raise ArgumentError(Argument("decimal", self.decimal), " must be '.' or ','.")
        named = {tidy(name) for name in (*each_name(self.inputs), *each_name(self.outputs))}
        sheets = [
            read_sheet(path, sheet=self.sheet, columns=named, encoding=self.encoding)
            for path in paths
        ]
        for sheet in sheets:
            self._check_names(sheet, like=sheets[0])
        rows = choose_rows(samples, sum(len(sheet.cells) for sheet in sheets))
        categories = {}

        def read(name: Name) -> Column:
            key = tidy(name) if isinstance(name, str) else name
            texts = self._texts(sheets, key)
            if texts is None:
                return np.concatenate([self._numbers(sheet, key) for sheet in sheets])[rows]
            categories[name] = texts
            return np.concatenate([_codes(sheet, key, texts) for sheet in sheets])[rows]

        def read_choice(choice: Choice | None) -> PyTree[Column]:
            tree = {name: name for name in choice} if isinstance(choice, tuple) else choice
            return jax.tree.map(read, tree)

        if not sheets[0].names:
            return Table(np.stack(list(map(read, sheets[0].cells.columns)), axis=1), None, {})
        inputs = self.inputs or self._other_columns(sheets[0])
        return Table(read_choice(inputs), read_choice(self.outputs), categories)

    def _other_columns(self, sheet: Sheet) -> tuple[str, ...]:
        """The default inputs: all columns but the outputs."""
        outputs = set(map(tidy, each_name(self.outputs)))
        names = tuple(name for name in sheet.names if name not in outputs)
        if not names:
            raise ValueError(f"{sheet.source} has no columns for inputs beside the outputs.")
        for name in names:
            texts = self._texts([sheet], name) or ()
            is_label = len(texts) == len(sheet.cells) >= _ROWS_TO_TELL_A_LABEL
            if is_label and name not in self.categories:
                raise ArgumentError(
                    f"Each row of {sheet.source} has another text in {name!r}, so that seems to "
                    "be a label. Choose the columns with ",
                    Argument("inputs"),
                    ".",
                )
        return names

    def _check_names(self, sheet: Sheet, like: Sheet) -> None:
        chosen = {
            "inputs": each_name(self.inputs),
            "outputs": each_name(self.outputs),
            "categories": self.categories,
        }
        listing = ", ".join(map(repr, sheet.names)) or "no header"
        for keyword, names in chosen.items():
            for name in names:
                if tidy(name) not in sheet.names:
                    raise ArgumentError(
                        Argument(keyword),
                        f" has {name!r}, which names no column. {sheet.source} has {listing}.",
                    )
        if self.inputs is None and set(sheet.cells.columns) != set(like.cells.columns):
            raise ArgumentError(
                f"{sheet.source} has other columns than {like.source}. Choose some with ",
                Argument("inputs"),
                ".",
            )

    def _texts(self, sheets: list[Sheet], name: Name) -> tuple[str, ...] | None:
        """The categories of a column in the order of their codes, or `None` if it has numbers."""
        if isinstance(name, str) and name in self.categories:
            given = self.categories[name]
            texts = tuple(tidy(str(text)) for text in given)
            if isinstance(given, str) or len(set(texts)) < len(texts):
                raise ArgumentError(Argument("categories"), f" needs distinct texts for {name!r}.")
            return texts
        distinct = {text for sheet in sheets for text in sheet.cells[name] if not is_blank(text)}
        if any(map(resembles_number, distinct)):
            return None
        if all(read_number(text, ".") is not None for text in distinct):
            return None  # It holds only true and false, or missing values.
        texts = tuple(sorted(distinct))
        spellings = {}
        for text in texts:
            plain = unicodedata.normalize("NFKC", text).casefold().rstrip(".")
            if (other := spellings.setdefault(plain, text)) != text:
                raise ArgumentError(
                    f"The column {name!r} has both {other!r} and {text!r}. Spell them alike, or "
                    "list both in ",
                    Argument("categories"),
                    ".",
                )
        return texts

    def _numbers(self, sheet: Sheet, name: Name) -> Column:
        cells = sheet.cells[name]
        decimal = self.decimal or _find_decimal(sheet, name)
        values = [read_number(text, decimal) for text in cells]
        if None in values:
            row = cells.index[values.index(None)]
            raise ArgumentError(
                f"{_describe_cell(sheet, name, row)}, which is not a number with the decimal mark "
                f"{decimal!r}. Correct it or delete the row, or leave the column out. If the "
                "column holds text, list its texts in ",
                Argument("categories"),
                ".",
            )
        return np.array(values, float)


def _codes(sheet: Sheet, name: Name, texts: tuple[str, ...]) -> Column:
    """The position of each cell's text among the categories. A blank cell is NaN."""
    codes = {text: code for code, text in enumerate(texts)}
    for row, text in sheet.cells[name].items():
        if text not in codes and not is_blank(text):
            raise ArgumentError(
                f"{_describe_cell(sheet, name, row)}, which is not among its ",
                Argument("categories"),
                ".",
            )
    return np.array([codes.get(text, np.nan) for text in sheet.cells[name]], float)


def _find_decimal(sheet: Sheet, name: Name) -> str:
    """The decimal mark of a column: from its own cells, or else from those of the whole table."""
    cells = sheet.cells[name]
    own = _certain_marks(cells.tolist())
    if own:
        return max(sorted(set(own)), key=own.count)
    is_typed = np.array([not isinstance(text, StoredNumber) for text in cells])
    doubtful = cells[is_typed & cells.str.contains("[.,]")]
    if doubtful.empty:
        return "."
    others = set(_certain_marks(sheet.cells.to_numpy().ravel().tolist()))
    if len(others) == 1:
        return others.pop()
    text = doubtful.iloc[0]
    if not decimal_marks(text) or (sheet.usual_decimal == "." and "," not in "".join(doubtful)):
        return "."
    raise ArgumentError(
        f"{_describe_cell(sheet, name, doubtful.index[0])}, whose mark may set off decimals or "
        "thousands. Give the decimal mark, as ",
        Argument("decimal", "."),
        " or ",
        Argument("decimal", ","),
        ".",
    )


def _certain_marks(texts: list[str]) -> list[str]:
    """The decimal mark of each cell that is a number with only one of them."""
    return [marks.pop() for marks in map(decimal_marks, texts) if len(marks) == 1]


def _describe_cell(sheet: Sheet, name: Name, row: int) -> str:
    column = repr(name) if isinstance(name, str) else name + 1
    return f"Row {row} of {sheet.source} has {sheet.cells.at[row, name]!r} in the column {column}"
