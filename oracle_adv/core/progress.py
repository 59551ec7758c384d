"""The progress bar of the host loops."""

import contextlib
from collections.abc import Callable, Iterator

from rich import progress
from rich.console import Console


@contextlib.contextmanager
def progress_bar(title: str, *, show: bool) -> Iterator[Callable[[float, str], None]]:
    """Yields a function that sets the share that is done, and a note. It draws on stderr."""
    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        progress.TextColumn("{task.fields[note]}", markup=False),
    )
    console = Console(stderr=True)
    show = show and (console.is_terminal or console.is_jupyter)
    bar = progress.Progress(*columns, console=console, speed_estimate_period=3600, disable=not show)
    with bar:
        task = bar.add_task(title, total=1, note="")
        yield lambda share, note: bar.update(task, completed=share, note=note)
