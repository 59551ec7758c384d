"""The files that one job leaves in a folder: claimed before the work, and replaced together."""

import contextlib
import dataclasses
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

import filelock

from ..core.errors import AlreadyExists, Argument


@dataclasses.dataclass(frozen=True)
class Results:
    """The claim of one job on some names in a folder. See `claim_results`."""

    folder: Path
    names: tuple[str, ...]
    overwrite: bool

    @contextlib.contextmanager
    def writing(self) -> Iterator[Path]:
        """Yields an empty, hidden folder. Its files become the results when the block ends.

        They replace all the earlier results, also any that the block did not write again. Other
        files in the folder stay. If the block raises, nothing changes, and an `OSError` names the
        file as the user knows it.
        """
        staged = self._hidden("staged")
        new = staged / "new"
        try:
            new.mkdir(parents=True)
            yield new
            unclaimed = {path.name for path in new.iterdir()} - set(self.names)
            assert not unclaimed, f"{unclaimed} were written, but not claimed."
            self._refuse_earlier_results()  # They may have come from a writer that takes no lock.
            (staged / "old").mkdir()
            for name in self.names:
                (staged / "old" / name).touch()
            ready = staged.replace(self._hidden("ready"))
        except OSError as error:
            if error.filename is not None and Path(error.filename).parent == new:
                error.filename = str(self.folder / Path(error.filename).name)
            raise
        finally:
            shutil.rmtree(staged, ignore_errors=True)
        try:
            _move_in(ready, last=self.names[-1])
        except KeyboardInterrupt:
            _move_in(ready, last=self.names[-1])
            raise

    def _hidden(self, stage: str) -> Path:
        return self.folder / f".{self.names[0]}.{stage}"

    def _clean_up_after_a_kill(self) -> None:
        """Finishes a replacement that had begun, and deletes files that were not yet all there."""
        shutil.rmtree(self._hidden("staged"), ignore_errors=True)
        for ready in self.folder.glob(".*.ready"):
            # The job that left any of our names there is dead, since we hold their locks.
            has_ours = any(path.name in self.names for path in ready.glob("*/*"))
            if has_ours or ready == self._hidden("ready"):
                _move_in(ready, last=self.names[-1])

    def _refuse_earlier_results(self) -> None:
        for name in self.names:
            if (self.folder / name).is_dir():
                raise IsADirectoryError(f"{self.folder / name} is a folder, but must be a file.")
            if (self.folder / name).exists() and not self.overwrite:
                raise AlreadyExists(
                    f"{self.folder} already holds {name}. Choose another folder, or pass ",
                    Argument("overwrite", True),
                    ".",
                )


@contextlib.contextmanager
def claim_results(folder: Path, names: Iterable[str], overwrite: bool) -> Iterator[Results]:
    """Reserves some file names in a folder for one job, until the block or the process ends.

        with claim_results(folder, ("model.safetensors", "history.json"), overwrite) as results:
            model, history = hours_of_work()
            with results.writing() as staged:
                save_model(staged / "model.safetensors", model)
                write_json(staged / "history.json", history)

    It fails at once, and not after the work, if the files cannot or must not be written. While the
    block lasts, any other claim on one of these names is refused, even with `overwrite`.

    Args:
        folder: It is made if needed.
        names: Every file that the job may write. The last is there only if the set is whole.
        overwrite: Whether earlier files of these names may be replaced.
    """
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file, but the results need a folder.")
    folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):
        raise PermissionError(f"{folder} is not writable.")
    results = Results(folder, tuple(names), overwrite)
    with contextlib.ExitStack() as locks:
        for name in sorted(results.names):
            locks.enter_context(sole_writer(folder / name))
        results._clean_up_after_a_kill()
        results._refuse_earlier_results()
        yield results


@contextlib.contextmanager
def sole_writer(path: Path) -> Iterator[None]:
    """Refuses any other job that wants to write this file, until the block or the process ends."""
    lock_file = path.with_name(f".{path.name}.lock")
    lock = filelock.FileLock(lock_file, timeout=0)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise FileExistsError(
            f"Another run is at work on {path}. Wait for it to end, or choose another place."
        ) from None
    try:
        yield
    finally:
        with contextlib.suppress(OSError):  # Windows cannot delete a file that is open.
            lock_file.unlink()
        lock.release()


def _move_in(ready: Path, last: str) -> None:
    """Replaces the results by those in `ready/new`. After a kill it can simply be run again.

    No system renames several files in one step. So all the old files go before any new one comes,
    and the folder never holds files of two runs. `ready/old` lists those that have yet to go.
    """
    folder = ready.parent
    old = sorted(ready.glob("old/*"), key=lambda path: path.name != last)
    new = sorted(ready.glob("new/*"), key=lambda path: path.name == last)
    if len(old) == 1 and [path.name for path in new] == [old[0].name]:
        old.pop().unlink()  # A single file is replaced in one step.
    for entry in old:
        (folder / entry.name).unlink(missing_ok=True)
        entry.unlink()
    for path in new:
        path.replace(folder / path.name)
    shutil.rmtree(ready, ignore_errors=True)
