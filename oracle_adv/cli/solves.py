"""Keeping a command's external solves on disk until it has finished."""

import contextlib
import dataclasses
import hashlib
import itertools
import shutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import platformdirs

from ..core.batches import batch_size
from ..data.dataset import Dataset
from ..data.default_store import default_store, warn_of_no_store
from ..oracles.paid import external_solvers
from ..oracles.protocol import AbstractOracle
from ..oracles.tasks import AbstractExternalOracle
from ..storage.folders import sole_writer
from ..storage.solves import count_pairs
from .messages import OVERWRITE, Switch, spelled_as


@dataclasses.dataclass
class Kept:
    """What a command and `Keeping.until_finished` tell each other.

    Attributes:
        starts_afresh: Whether a solver has changed, so that nothing of the last run may be used.
        saved: The oracle's pairs that the results hold, if they are meant to hold all. The store
            then stays if it has more.
    """

    starts_afresh: bool = False
    saved: Dataset | None = None


@dataclasses.dataclass
class Keeping:
    """An ExternalOracle's solves stay on disk until the command ends, so that it can resume."""

    same_solver: bool = False
    """Resume with the kept solves, and do not check that the solver is unchanged."""
    no_store: bool = False
    """Keep no solves on disk, as for a solver that is cheap."""

    @contextlib.contextmanager
    def until_finished(
        self,
        oracles: Sequence[AbstractOracle | None],
        folder: Path | None,
        *,
        overwrite: bool,
        is_essential: bool = True,
    ) -> Iterator[Kept]:
        """A block whose solves are kept on disk, and deleted only if it ends without an error.

        Args:
            oracles: The command's oracle, and any others. Only solvers outside JAX that have no
                store of their own get one.
            folder: The first solver's store, beside the results that the command has claimed.
                Without one it lies in the user's cache.
            overwrite: Whether to start afresh if a solver has changed since the last run.
            is_essential: Whether the command stops if a solve cannot be written.
        """
        solvers = {} if self.no_store else _without_stores(oracles)
        kept, paths = Kept(), {}
        with contextlib.ExitStack() as stack:
            try:
                if solvers and folder is None:
                    folder = stack.enter_context(_folder_in_cache(next(iter(solvers.values()))))
                for place, solver in solvers.items():
                    assert folder is not None
                    path = folder.with_name(f"{folder.name}-{place + 1}") if place else folder
                    kept.starts_afresh |= self._lend(
                        stack, solver, path, overwrite=overwrite, is_essential=is_essential
                    )
                    paths[place] = path
            except OSError as error:
                if is_essential:
                    raise
                warn_of_no_store(error)

            try:
                yield kept
            except Exception:
                for path in paths.values():
                    _keep_if_more(path, than=0, note="The same command will use them.")
                raise
            for place, path in paths.items():
                if place == 0 and kept.saved is not None:
                    num_saved = batch_size(kept.saved.inputs, "inputs")
                    _keep_if_more(path, than=num_saved, note="The results hold only some.")
                else:
                    shutil.rmtree(path)

    def _lend(
        self,
        stack: contextlib.ExitStack,
        solver: AbstractExternalOracle,
        path: Path,
        *,
        overwrite: bool,
        is_essential: bool,
    ) -> bool:
        """Gives a solver its store until the stack closes, and says whether it has changed."""
        store = default_store(
            solver,
            path,
            same_solver=self.same_solver,
            overwrite=overwrite,
            is_essential=is_essential,
        )
        with spelled_as(same_solver=Switch("--same-solver", True), overwrite=OVERWRITE):
            has_changed = stack.enter_context(store)
        if count := count_pairs(path):
            print(f"Resuming with {_solves(count)} from {path}", file=sys.stderr)
        return has_changed


def _without_stores(oracles: Sequence[AbstractOracle | None]) -> dict[int, AbstractExternalOracle]:
    """The external solvers that have no store, by their places among all external solvers."""
    solvers = {solver.memory: solver for oracle in oracles for solver in external_solvers(oracle)}
    return {
        place: solver
        for place, (memory, solver) in enumerate(solvers.items())
        if memory is not None and memory.store_path is None and memory.store is None
    }


@contextlib.contextmanager
def _folder_in_cache(solver: AbstractExternalOracle) -> Iterator[Path]:
    """Claims a folder for this solver and this working directory, which no other command holds."""
    assert solver.memory is not None
    name, _, file = solver.memory.identity
    digest = hashlib.sha256(repr((Path.cwd(), name, file)).encode()).hexdigest()[:12]
    root = platformdirs.user_cache_path("oracle-adv", appauthor=False) / "solves"
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    for number in itertools.count(1):
        folder = root / f"{digest}.{number}"
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(sole_writer(folder))
            except FileExistsError:
                continue
            yield folder
            return


def _keep_if_more(path: Path, *, than: int, note: str) -> None:
    """Deletes a store unless it has more pairs than these, and otherwise says where it is."""
    with contextlib.suppress(OSError):  # This must not hide the error that ended the command.
        count = count_pairs(path)
        if count > than:
            print(f"Kept {_solves(count)} in {path}. {note}", file=sys.stderr)
        else:
            shutil.rmtree(path)


def _solves(count: int) -> str:
    return "1 solve" if count == 1 else f"{count} solves"
