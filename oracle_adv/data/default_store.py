"""The store that a command lends to a solver, so that a run which is cut short loses no solves.

The user has not chosen this store, and may well have stopped the run in order to mend the solver.
So unlike a store of their own it tries its failures again, and makes sure that the solver is still
the one that wrote it.
"""

import contextlib
import hashlib
import itertools
import logging
import shutil
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax
import numpy as np
from jaxtyping import PyTree

from ..core.errors import Argument, ArgumentError
from ..oracles.labels import describe_failures, label
from ..oracles.memory import Identity
from ..oracles.paid import keeping_solves
from ..oracles.tasks import AbstractExternalOracle
from ..storage.encoding import UnknownContainer, decode
from ..storage.solves import (
    Claim,
    Failed,
    Solved,
    SolveStore,
    count_pairs,
    read_pairs,
    solver_of,
)

_LOG = logging.getLogger("oracle_adv")
_CANDIDATES = 64  # The stored pairs of which one is solved again.
_TOLERANCE = 1e-5


class _DefaultStore(SolveStore):
    """A store that only one command uses. If it is not essential, a failed write is no error."""

    def __init__(self, path: Path, solver: str, version: str | None, *, is_essential: bool):
        super().__init__(path, solver=solver, version=version)
        self._is_essential = is_essential
        self._has_warned = False

    @contextlib.contextmanager
    def claim(self, inputs: Sequence[PyTree]) -> Iterator[list[Solved | Failed | Claim]]:
        yield [Claim.MINE if found is None else found for found in self.lookup(inputs)]

    def record_all(self, inputs: Sequence[PyTree], outcomes: Sequence[Solved | Failed]) -> None:
        try:
            super().record_all(inputs, outcomes)
        except OSError as error:
            if self._is_essential:
                raise
            if not self._has_warned:
                warn_of_no_store(error)
            self._has_warned = True


def warn_of_no_store(error: OSError) -> None:
    """Tells the user that a run goes on although its solves cannot be written."""
    _LOG.warning("%s If this run is cut short, its solves will be lost.", error)


@contextlib.contextmanager
def default_store(
    solver: AbstractExternalOracle,
    path: Path,
    *,
    same_solver: bool = False,
    overwrite: bool = False,
    is_essential: bool = True,
) -> Iterator[bool]:
    """A block in which a solver keeps its solves at `path`. The caller deletes that folder.

    It yields whether earlier solves were moved aside because the solver has changed.

    Args:
        solver: One that has no store.
        path: A folder that no other process uses, with the solves of an earlier run or none.
        same_solver: Whether to take the user's word that the earlier solves are still right.
        overwrite: Whether to start afresh if the solver has changed, which is otherwise an error.
            The earlier solves are then moved aside.
        is_essential: Whether a solve that cannot be written ends the run.
    """
    memory = solver.memory
    assert memory is not None and memory.store is None
    change = None
    if count_pairs(path) == 0:
        shutil.rmtree(path, ignore_errors=True)
    elif not same_solver and (change := _find_change(solver, memory.identity, path)):
        _set_aside(path, change, overwrite)
    name, version = solver_of(path) or _name_and_version(memory.identity)
    store = _DefaultStore(path, name, version, is_essential=is_essential)
    store.forget_failures()
    memory.store = store
    try:
        yield change is not None
    finally:
        memory.store = None


def _name_and_version(identity: Identity) -> tuple[str, str | None]:
    """What a store knows a solver by. Without a version, the contents of its file serve as one."""
    name, version, file = identity
    if version is None and file is not None:
        version = hashlib.sha256(file.read_bytes()).hexdigest()[:12]
    return name, version


def _find_change(solver: AbstractExternalOracle, identity: Identity, path: Path) -> str | None:
    """Says how the solver has changed since it wrote a store, or returns `None` if it has not."""
    if solver_of(path) != _name_and_version(identity):
        return "the solver's name, version or file has changed"
    # A program, a mesh or another module can change unseen, unless the user marks it by a version.
    if identity.version is None and not _repeats_a_solve(solver, path):
        return "the solver's results have changed"
    return None


def _repeats_a_solve(solver: AbstractExternalOracle, path: Path) -> bool:
    """Solves one stored input again, and says whether the output is the same."""
    try:
        stored = itertools.islice(read_pairs(path), _CANDIDATES)
        pairs = [(decode(given), decode(output)) for given, output in stored]
    except UnknownContainer:
        return True
    # An output of zeros would be the same for many solvers.
    x, output = max(pairs, key=lambda pair: _magnitude(pair[1]))
    xs = jax.tree.map(lambda leaf: leaf[None], x)
    solver = solver.with_output_mask(jax.tree.map(np.isfinite, output))
    with keeping_solves(solver) as ledger:
        status = jax.device_get(label(solver, xs).status)
    if status.any():
        raise RuntimeError(
            f"The solver now fails on an input that it solved for {path}: "
            f"{describe_failures(solver, xs, status)} To start afresh, delete that folder."
        )
    ((_, found),) = ledger.entries()
    tolerance = max(_TOLERANCE, 10 * solver.noise)
    return isinstance(found, Solved) and Solved(output).is_close(found.output, tolerance)


def _magnitude(output: PyTree[np.ndarray]) -> float:
    return sum(float(np.nansum(np.abs(leaf))) for leaf in jax.tree.leaves(output))


def _set_aside(path: Path, change: str, overwrite: bool) -> None:
    problem = f"{path} holds {count_pairs(path)} solves of an earlier run, and since then {change}."
    if not overwrite:
        raise ArgumentError(
            f"{problem} If they are still right, pass ",
            Argument("same_solver", True),
            ". To start afresh, pass ",
            Argument("overwrite", True),
            ".",
        )
    aside = path.rename(path.with_name(f"{path.name}.old-{uuid.uuid4().hex[:8]}"))
    _LOG.warning("%s They are now in %s, and this run starts afresh.", problem, aside)
