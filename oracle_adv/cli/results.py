"""A command's hold on its `--out`."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from ..storage.folders import Results, claim_results
from .messages import OVERWRITE, spelled_as


@contextlib.contextmanager
def claim_out(folder: Path, names: Iterable[str], overwrite: bool) -> Iterator[Results]:
    """Does what `claim_results` does, with errors in the command line's terms."""
    with spelled_as(overwrite=OVERWRITE), claim_results(folder, names, overwrite) as results:
        yield results
