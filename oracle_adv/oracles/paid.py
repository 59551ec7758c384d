"""What drivers and commands can ask of a solver that is paid for, through any wrappers around it.

For a solver in JAX these do nothing, and cost nothing.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator

import jax
from jaxtyping import PyTree

from ..storage.encoding import Encoded, decode, encode, leaves_of
from ..storage.solves import read_pairs
from .ledger import Ledger
from .memory import SolveMemory
from .protocol import AbstractOracle
from .tasks import AbstractExternalOracle, AbstractWrapper, model_reads_input

_SOLVES_EVERY_INPUT = contextvars.ContextVar("solves_every_input", default=False)


@contextlib.contextmanager
def keeping_solves(
    oracle: AbstractOracle | None,
    *,
    max_solves: int | None = None,
    on_solve: Callable[[int], None] | None = None,
    only_count: bool = False,
) -> Iterator[Ledger]:
    """A block in which the oracle counts its solves, and repeats none, even without a store.

    Args:
        oracle: The solver.
        max_solves: The most calls of the user's function. Any further solve fails without a call,
            and counts in the ledger's `num_refused`. So plan to stay within the limit, and look at
            that count before you trust a result.
        on_solve: Gets the ledger's `num_calls` whenever solves have finished.
        only_count: Whether to hold no solves in memory, for a caller that holds them itself.
    """
    memories = _memories(oracle)
    ledger = Ledger(
        counts=bool(memories),
        accepts_outputs=_gives_own_outputs(oracle),
        max_solves=max_solves,
        on_solve=on_solve,
    )
    # A user's task may hold several solvers. All are counted, and the first is remembered.
    lists = [
        memory.counters if index or only_count else memory.ledgers
        for index, memory in enumerate(memories)
    ]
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


def has_store(oracle: AbstractOracle | None) -> bool:
    """Whether the oracle's solves are being written to disk."""
    return any(memory.store is not None for memory in _memories(oracle))


def stored_pairs(oracle: AbstractOracle, like: tuple[PyTree, PyTree]) -> Iterator[tuple]:
    """The inputs and outputs in the oracle's store that have the shapes of this pair.

    There are none if those are not the oracle's own, as with the single steps of a `Rollout`.
    """
    if not _gives_own_outputs(oracle) or not model_reads_input(oracle):
        return

    def paths_and_shapes(encoded: Encoded) -> list[tuple]:
        return [(leaf.path, leaf.shape) for leaf in leaves_of(encoded.layout)]

    wanted = [paths_and_shapes(encode(part)) for part in like]
    for memory in _memories(oracle):
        for pair in () if memory.store is None else read_pairs(memory.store.path):
            if list(map(paths_and_shapes, pair)) == wanted:
                yield tuple(map(decode, pair, map(jax.tree.structure, like), strict=True))


def versions_of(oracle: AbstractOracle | None) -> list[str | None]:
    """The `version` that the user gave each of the oracle's solvers outside JAX."""
    return [memory.identity.version for memory in _memories(oracle)]


def _memories(oracle: AbstractOracle | None) -> list[SolveMemory]:
    memories = (solver.memory for solver in external_solvers(oracle))
    return list(dict.fromkeys(memory for memory in memories if memory is not None))


def _gives_own_outputs(oracle: AbstractOracle | None) -> bool:
    """Whether the oracle's inputs and outputs are exactly those of an external solver."""
    if isinstance(oracle, AbstractWrapper):
        passes_on = type(oracle).solve is AbstractWrapper.solve
        return passes_on and _gives_own_outputs(oracle.oracle)
    return isinstance(oracle, AbstractExternalOracle)
