"""Solving each input only once, by looking in the ledgers and the store first."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import PyTree

from ..storage.solves import Claim, Failed, Solved, SolveStore
from .ledger import Ledger, Outcome, key_of

Sample = PyTree[np.ndarray]
# Both go by the places of the inputs in their list.
Deliver = Callable[[dict[int, Outcome]], None]
Solve = Callable[[list[int], Deliver], None]

_PAUSE = 0.1  # Seconds between looks at the inputs that another process is solving.


class Lost(Failed):
    """A failure that says nothing about the input, such as a cancelled job. It is never kept."""


REFUSED = Lost("no call at all, since `max_solves` had been reached.")


class Identity(NamedTuple):
    """What tells one solver from another.

    Attributes:
        name: The name that a store knows it by.
        version: The user's own mark for its present behaviour.
        file: The file that defines it, if there is one.
    """

    name: str
    version: str | None
    file: Path | None


class SolveMemory:
    """All that remembers the solves of one solver outside JAX.

    Attributes:
        identity: The solver's.
        store_path: The folder of the store that the user asked for, if any.
        store: That store once it is open, or the one that a command has lent.
        ledgers: Those of the `keeping_solves` blocks that are open.
        counters: The ledgers that only count its calls, since they hold another solver's solves.
        repeats: Whether to solve even what is known.
    """

    def __init__(self, identity: Identity, store_path: Path | None, retry_failures: bool):
        self.identity = identity
        self.store_path = store_path
        self.store: SolveStore | None = None
        self.ledgers: list[Ledger] = []
        self.counters: list[Ledger] = []
        self.repeats = False
        self._retry_failures = retry_failures

    def open_store(self) -> None:
        """Opens the user's store at its first use. Workers that import the oracle never do."""
        if self.store is not None or self.store_path is None:
            return
        name, version, _ = self.identity
        self.store = SolveStore(self.store_path, solver=name, version=version)
        if self._retry_failures:
            self.store.forget_failures()

    @property
    def is_keeping(self) -> bool:
        """Whether anything remembers the solves."""
        return self.store is not None or bool(self.ledgers)

    @property
    def calls_left(self) -> int | None:
        """How many more calls the ledgers allow, or `None` if there is no limit."""
        limits = (ledger.calls_left for ledger in (*self.ledgers, *self.counters))
        return min((limit for limit in limits if limit is not None), default=None)

    def outcomes_of(
        self,
        inputs: list[Sample],
        solve: Solve,
        *,
        review: Callable[[PyTree], Outcome],
        needs_states: bool,
    ) -> list[Outcome]:
        """The outcome at each input. Each new one is kept as soon as it is delivered.

        Args:
            inputs: Single samples.
            solve: Solves some of them, and delivers their outcomes as they finish.
            review: Says whether an output that was kept earlier is fit for this call.
            needs_states: Whether an adjoint will need the states of these solves. A known output
                is then solved again, since its state was not kept.
        """
        keys = [key_of(x) for x in inputs] if self.is_keeping else []
        outcomes: dict[int, Outcome] = {}

        def deliver(finished: dict[int, Outcome]) -> None:
            outcomes.update(finished)
            if keys:
                kept = {i: found for i, found in finished.items() if not isinstance(found, Lost)}
                if self.store is not None:
                    self.store.record_all([inputs[i] for i in kept], list(kept.values()))
                for i, outcome in kept.items():
                    self._add_to_ledgers(keys[i], inputs[i], outcome)
            self.count(len(finished))

        def solve_within_limit(indices: list[int]) -> None:
            allowed = indices[: self.calls_left]
            refused = indices[len(allowed) :]
            outcomes.update(dict.fromkeys(refused, REFUSED))
            for ledger in (*self.ledgers, *self.counters):
                ledger.num_refused += len(refused)
            solve(allowed, deliver)

        def serves(found: Outcome | Claim | None) -> bool:
            return isinstance(found, Failed) or (isinstance(found, Solved) and not needs_states)

        def reviewed(found: Outcome) -> Outcome:
            return review(found.output) if isinstance(found, Solved) else found

        if self.repeats or not self.is_keeping:
            solve_within_limit(list(range(len(inputs))))
            return [outcomes[i] for i in range(len(inputs))]

        first_with_key: dict[bytes, int] = {}
        for i, key in enumerate(keys):
            first_with_key.setdefault(key, i)
        for key, i in first_with_key.items():
            found = next(filter(None, (ledger.find(key) for ledger in self.ledgers)), None)
            if found is not None and serves(found):
                outcomes[i] = reviewed(found)

        while missing := [i for i in first_with_key.values() if i not in outcomes]:
            if self.store is None:
                solve_within_limit(missing)
                continue
            with self.store.claim([inputs[i] for i in missing]) as answers:
                mine = []
                for i, answer in zip(missing, answers, strict=True):
                    if not isinstance(answer, Claim) and serves(answer):
                        outcomes[i] = reviewed(answer)
                        self._add_to_ledgers(keys[i], inputs[i], outcomes[i])
                        for ledger in (*self.ledgers, *self.counters):
                            ledger.num_recalled += 1
                    elif answer is not Claim.TAKEN:
                        mine.append(i)
                solve_within_limit(mine)
            if Claim.TAKEN in answers:
                time.sleep(_PAUSE)
        return [outcomes[first_with_key[key]] for key in keys]

    def count(self, calls: int) -> None:
        """Tells the ledgers that so many calls have finished."""
        for ledger in (*self.ledgers, *self.counters):
            ledger.count(calls)

    def _add_to_ledgers(self, key: bytes, x: Sample, outcome: Outcome) -> None:
        for ledger in self.ledgers:
            ledger.add(key, x, outcome)
