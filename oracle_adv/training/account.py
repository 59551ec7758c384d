"""What a run spends on a solver that is paid for, and the pairs that it gets in return."""

import contextlib
import dataclasses
import warnings
from collections.abc import Iterator

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import PyTree

from ..core import trees
from ..core.batches import batch_size
from ..data.dataset import Dataset
from ..oracles import tasks
from ..oracles.ledger import Ledger, key_of
from ..oracles.paid import has_store
from ..oracles.protocol import AbstractOracle
from ..storage.solves import Solved


@dataclasses.dataclass
class Charge:
    """The cost of some work.

    Attributes:
        calls: The solver calls. They are `None` where the ledger cannot count them.
        is_cut_short: Whether some solves failed only because no calls were left.
    """

    calls: int | None = None
    is_cut_short: bool = False

    def or_else(self, estimate: int) -> int:
        """The calls if they were counted, and otherwise the estimate."""
        return estimate if self.calls is None else self.calls


class Account:
    """Counts a run's calls of a solver outside JAX.

    An input that the run has solved before, or whose output it was given, is free. One that a store
    answers costs a call like any other. The schedule follows the count, so a run that is repeated
    on its store thus takes the same course, and asks only for inputs that the store holds.

    Args:
        oracle: The solver.
        ledger: Its ledger, which is open for the whole run.
        mesh: The run's devices.
    """

    def __init__(self, oracle: AbstractOracle | None, ledger: Ledger, mesh: Mesh | None):
        self.oracle = oracle
        self.ledger = ledger
        self.calls_per_solve = 1 if oracle is None else tasks.calls_per_solve(oracle)
        # Each of several processes sees only its own calls, and all must stop at the same step.
        is_alone = mesh is None or not mesh.is_multi_process
        self.counts_calls = ledger.num_calls is not None and is_alone

    @contextlib.contextmanager
    def charging(self, limit: int | None) -> Iterator[Charge]:
        """A block that makes at most `limit` calls. Its charge is filled in when it ends."""
        charge, ledger = Charge(), self.ledger
        if not self.counts_calls:
            yield charge
            return
        used, refused = self.used, ledger.num_refused
        ledger.max_solves = None if limit is None else (ledger.num_calls or 0) + limit
        try:
            yield charge
        finally:
            ledger.max_solves = None
        charge.calls = self.used - used
        charge.is_cut_short = ledger.num_refused > refused

    @property
    def used(self) -> int:
        """The calls so far, with those that a store answered."""
        return (self.ledger.num_calls or 0) + self.ledger.num_recalled

    def remember(self, xs: PyTree[np.ndarray], outputs: PyTree) -> None:
        """Has the user's outputs stand in for solves, once a few of them have been checked.

        A finite difference divides by a tiny step. So without a VJP, outputs that are merely close
        to the solver's would swamp every gradient, and their inputs must be solved after all.
        """
        if self.oracle is None or self.ledger.num_calls is None:
            return
        outputs = jax.device_get(outputs)
        if self.oracle.has_vjp or self.reproduces(xs, outputs, self.oracle.noise):
            self.ledger.remember(xs, outputs)

    def knows(self, xs: PyTree[np.ndarray]) -> bool:
        """Whether all of these inputs are free, since their outputs were given or solved."""
        keys = (key_of(trees.take(xs, row)) for row in range(batch_size(xs, "xs")))
        return self.counts_calls and all(self.ledger.find(key) is not None for key in keys)

    def reproduces(self, xs: PyTree[np.ndarray], outputs: PyTree, noise: float) -> bool:
        """Whether the outputs equal the solves that were made, up to rounding and noise."""
        tolerance = max(10 * float(np.finfo(trees.dtype_of(xs)).eps), 3 * noise)
        for row in range(batch_size(xs, "xs")):
            found = self.ledger.find(key_of(trees.take(xs, row)))
            if isinstance(found, Solved) and not found.is_close(
                trees.take(outputs, row), tolerance
            ):
                return False
        return True

    def solved(self) -> Dataset | None:
        """The pairs of the run's solves. It warns if there were too many to keep them all."""
        if self.ledger.num_dropped and not has_store(self.oracle):
            warnings.warn(
                f"The run's solves passed a gibibyte, so `solved` lacks the first "
                f"{self.ledger.num_dropped}. Give the oracle a `store` to keep them all.",
                stacklevel=5,  # Past this method, `Run.finish`, `train` and its decorator.
            )
        pairs = self.ledger.pairs()
        return None if pairs is None else Dataset(*pairs, attributes={})
