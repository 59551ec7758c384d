"""What drivers and commands can ask of a solver that is paid for, through any wrappers around it.

For a solver in JAX these do nothing, and cost nothing.
"""

import contextlib
import contextvars
import hashlib
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

import jax

from ..core.errors import ArgumentError
from ..storage.solves import SolveStore, is_store, read_pairs
from .ledger import Ledger
from .memory import Identity, SolveMemory
from .protocol import AbstractOracle
from .tasks import AbstractExternalOracle, AbstractWrapper

_SOLVES_EVERY_INPUT = contextvars.ContextVar("solves_every_input", default=False)


@contextlib.contextmanager
def keeping_solves(
    oracle: AbstractOracle | None,
    *,
    max_solves: int | None = None,
    on_solve: Callable[[int], None] | None = None,
) -> Iterator[Ledger]:
    """A block in which the oracle counts its solves, and repeats none, even without a store.

    Args:
        oracle: The solver.
        max_solves: The most calls of the user's function. Any further solve fails without a call,
            and counts in the ledger's `num_refused`. So plan to stay within the limit, and look at
            that count before you trust a result.
        on_solve: Gets the ledger's `num_calls` whenever solves have finished.
    """
    memories = _memories(oracle)
    ledger = Ledger(
        counts=bool(memories),
        accepts_outputs=_gives_own_outputs(oracle),
        max_solves=max_solves,
        on_solve=on_solve,
    )
    # A user's task may hold several solvers. All are counted, and the first is remembered.
    lists = [memory.counters if index else memory.ledgers for index, memory in enumerate(memories)]
    with contextlib.ExitStack() as stack:
        for ledgers in lists:
            ledgers.append(ledger)
            stack.callback(ledgers.remove, ledger)
        yield ledger


@contextlib.contextmanager
def solving_again(oracle: AbstractOracle) -> Iterator[None]:
    """A block in which every solve is really made, whatever a store or a ledger knows.

    The first output of an input is still the one that is kept.
    """
    with contextlib.ExitStack() as stack:
        for memory in _memories(oracle):
            stack.callback(setattr, memory, "repeats", memory.repeats)
            memory.repeats = True
        yield


@contextlib.contextmanager
def default_store(oracle: AbstractOracle | None, path: str | os.PathLike) -> Iterator[bool]:
    """A block in which an external solver without a store of its own keeps its solves at `path`.

    It yields whether that is so, and leaves the folder for the caller to delete. The user has not
    chosen this store. So its failures are tried again, and its outputs are refused once the
    solver's file has changed.
    """
    memories = _memories(oracle)
    if not memories or memories[0].store_path is not None or memories[0].store is not None:
        yield False
        return
    memories[0].store = _open_default_store(Path(path), memories[0].identity)
    try:
        yield True
    finally:
        memories[0].store = None


@contextlib.contextmanager
def solving_every_input() -> Iterator[None]:
    """Promises that the batch that is prepared in this block will be solved as it is.

    A solver whose output's shape is unknown must solve ahead to find it. With this promise it does
    so on all its workers, where it would otherwise leave all but one idle for a round.
    """
    token = _SOLVES_EVERY_INPUT.set(True)
    try:
        yield
    finally:
        _SOLVES_EVERY_INPUT.reset(token)


def solves_every_input() -> bool:
    """Whether the caller is inside `solving_every_input`."""
    return _SOLVES_EVERY_INPUT.get()


def external_solvers(oracle: AbstractOracle | None) -> list[AbstractExternalOracle]:
    """The solvers outside JAX that make an oracle's values. A lender of gradients is not one."""

    def is_oracle(node: object) -> bool:
        return isinstance(node, AbstractExternalOracle | AbstractWrapper)

    found = []
    for node in jax.tree.leaves(oracle, is_leaf=is_oracle):
        if isinstance(node, AbstractWrapper):
            found += external_solvers(node.oracle)
        elif isinstance(node, AbstractExternalOracle):
            found.append(node)
    return found


def _memories(oracle: AbstractOracle | None) -> list[SolveMemory]:
    memories = (solver.memory for solver in external_solvers(oracle))
    return list(dict.fromkeys(memory for memory in memories if memory is not None))


def _gives_own_outputs(oracle: AbstractOracle | None) -> bool:
    """Whether the oracle's inputs and outputs are exactly those of an external solver."""
    if isinstance(oracle, AbstractWrapper):
        passes_on = type(oracle).solve is AbstractWrapper.solve
        return passes_on and _gives_own_outputs(oracle.oracle)
    return isinstance(oracle, AbstractExternalOracle)


def _open_default_store(path: Path, identity: Identity) -> SolveStore:
    name, version, file = identity
    if version is None and file is not None:
        version = hashlib.sha256(file.read_bytes()).hexdigest()[:12]
    try:
        store = SolveStore(path, solver=name, version=version)
    except ArgumentError as error:
        if is_store(path) and next(read_pairs(path), None) is None:
            shutil.rmtree(path)  # It holds only the failures of a solver that has been mended.
            return SolveStore(path, solver=name, version=version)
        raise ValueError(
            f"{path} holds the solves of an unfinished run, and since then the solver or its file "
            "has changed. Delete that folder to start afresh. If the solver still gives the same "
            "results, undo the change until this run has finished."
        ) from error
    store.forget_failures()
    return store
