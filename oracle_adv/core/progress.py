"""The progress bar of the host loops."""

import contextlib
from collections.abc import Iterator

from rich import progress
from rich.console import Console

_ONE_WEEK = 7 * 24 * 3600


class ShowProgress:
    """Updates a bar. What a call leaves out stays as it was."""

    def __init__(self, bar: progress.Progress, title: str):
        self._bar = bar
        self._task = bar.add_task(title, total=1, solves="", note="")

    def __call__(
        self, share: float | None = None, text: str | None = None, *, solves: int | None = None
    ) -> None:
        """Sets the share that is done, from which the time left follows, a note and the solves."""
        self._bar.update(self._task, completed=share)
        if text is not None:
            self._bar.update(self._task, note=text)
        if solves is not None:
            self._bar.update(self._task, solves=f"{solves:,} solve{'' if solves == 1 else 's'}")


@contextlib.contextmanager
def progress_bar(title: str, *, show: bool) -> Iterator[ShowProgress]:
    """Yields the function that updates a new bar. It draws on stderr."""
    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        progress.TextColumn("{task.fields[solves]}", markup=False),
        progress.TextColumn("{task.fields[note]}", markup=False),
    )
    console = Console(stderr=True)
    show = show and (console.is_terminal or console.is_jupyter)
    # One solve may take hours, so the estimate of the speed must look back further than that.
    bar = progress.Progress(
        *columns, console=console, speed_estimate_period=_ONE_WEEK, disable=not show
    )
    with bar:
        yield ShowProgress(bar, title)
