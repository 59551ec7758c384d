"""What the results of all audits share: the verdict, and the ways to show and save them."""

import abc
import functools
import io
import os
from pathlib import Path
from typing import Any

from rich.console import Console, Group

from ..data.dataset import Dataset
from ..storage.atomic import write_atomically, write_json
from ..storage.folders import claim_results
from ..storage.pairs import write_arrays
from .verdict import Outcome, Verdict, combine

FILES = ("report.html", "worst.npz", "worst.csv", "solved.npz", "audit.json")


class AbstractAudit(abc.ABC):
    """The base of `Audit` and `RolloutAudit`."""

    solved: Dataset | None

    @property
    def verdict(self) -> Outcome:
        """`"pass"`, `"fail"` or `"undecided"`. Of several models, it is that of the worst."""
        return combine(self._verdicts()).outcome

    @property
    def reasons(self) -> tuple[str, ...]:
        """The reasons for the verdict, as sentences."""
        return combine(self._verdicts()).reasons

    @property
    def worst_error(self) -> float:
        """The largest error of any model, at any input that was tried, in the audit's measure.

        What was not measured cannot pass for small. So it is infinite if a model's output was not
        finite, if a solve or a search failed, or if a limit or an undecided check left a gap.
        """
        return combine(self._verdicts()).worst_error

    def save(self, folder: str | os.PathLike, *, overwrite: bool = False) -> None:
        """Writes `report.html`, `audit.json`, `worst.npz`, and any paid pairs as `solved.npz`.

        If an input is a row of a table, the worst cases are also written as `worst.csv`.

        Args:
            folder: Where to write them. It is made if needed.
            overwrite: Whether to replace an earlier audit there. By default that is an error.
        """
        with claim_results(Path(folder), FILES, overwrite) as files, files.writing() as staged:
            self.write_files(staged)

    def write_files(self, folder: Path) -> None:
        """Writes the files of `save` into a folder that the caller has claimed."""
        write_atomically(folder / "report.html", self._page(standalone=True).encode())
        self._write_cases(folder)
        if self.solved is not None:
            pairs = {"inputs": self.solved.inputs, "outputs": self.solved.outputs}
            write_arrays(folder / "solved.npz", **pairs)
        write_json(folder / "audit.json", self.figures)

    @functools.cached_property
    def figures(self) -> dict[str, Any]:
        """Every figure, as `audit.json` holds them. Errors are in the audit's measure."""
        return self._figures()

    @abc.abstractmethod
    def _figures(self) -> dict[str, Any]: ...

    @abc.abstractmethod
    def _verdicts(self) -> dict[str, Verdict]: ...

    @abc.abstractmethod
    def _write_cases(self, folder: Path) -> None: ...

    @abc.abstractmethod
    def _page(self, *, standalone: bool) -> str: ...

    @abc.abstractmethod
    def __rich__(self) -> Group: ...

    def __repr__(self) -> str:
        text = io.StringIO()
        Console(file=text, width=100, force_jupyter=False, color_system=None).print(self)
        return "\n".join(line.rstrip() for line in text.getvalue().splitlines())

    def _repr_html_(self) -> str:
        return self._page(standalone=False)
