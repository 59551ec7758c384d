"""The limits on an audit's time and solves, and how much of them is used."""

import contextlib
import math
import time
from collections.abc import Iterator

from ..core.arguments import check_count, check_positive
from ..core.progress import ShowProgress, progress_bar
from ..execution.devices import Devices, agree, as_mesh
from ..oracles.paid import keeping_solves
from ..oracles.protocol import AbstractOracle
from ..training.account import Account


class Limits:
    """Counts an audit's solves and reads its clock, to tell which stages still fit.

    Stages state their cost in solves. A limit on the time is turned into one on solves, at the
    speed that earlier stages measured. This is the only state that the stages share and change.

    One solve of a `Rollout` makes several calls of the user's function. `max_solves` bounds those.

    Attributes:
        account: Counts the calls of a solver outside JAX, and keeps its pairs.
        max_seconds: The limit on the time. It is infinite if there is none.
        max_solves: The limit on the solver calls. It is infinite if there is none.
        seconds_per_solve: The time of one solve with its gradient. It is zero until measured.
        compile_seconds: The time that a new stage is expected to take before its first solve.
        planned_calls: The calls that the whole audit is expected to take, for the progress bar.
        skipped: What was left out to keep within the limits, in words.
    """

    def __init__(
        self,
        account: Account,
        *,
        max_seconds: float | None,
        max_solves: int | None,
        devices: Devices,
        show_progress: ShowProgress,
    ):
        if max_seconds is not None:
            check_positive("max_seconds", max_seconds)
        if max_solves is not None:
            check_count("max_solves", max_solves)
        self.account = account
        self.max_seconds = math.inf if max_seconds is None else max_seconds
        self.max_solves = math.inf if max_solves is None else max_solves
        self.seconds_per_solve = 0.0
        self.compile_seconds = 0.0
        self.planned_calls = math.inf
        self.skipped: list[str] = []
        self._recorded_solves = 0
        self._reference_calls = 0
        self._reserved_solves = 0
        self._has_searched = False
        self._start = time.perf_counter()
        self._mesh = as_mesh(devices)
        self._show_progress = show_progress

    @property
    def calls(self) -> int:
        """The solver calls so far. Where the account cannot count them, the stages report them."""
        if self.account.counts_calls:
            return self.account.used + self._reference_calls
        return self.calls_for(self._recorded_solves) + self._reference_calls

    def calls_for(self, solves: int) -> int:
        """The calls of the user's function that so many solves make."""
        return solves * self.account.calls_per_solve

    @property
    def seconds(self) -> float:
        """The time since the start. All processes of a distributed audit get the same answer."""
        return agree(time.perf_counter() - self._start, self._mesh)

    @property
    def is_timed(self) -> bool:
        """Whether there is a limit on the time."""
        return math.isfinite(self.max_seconds)

    def note_speed(self, seconds: float, solves: int) -> None:
        """Learns from one batch of searches. The first also compiles them, so it tells little."""
        if self._has_searched:
            self.seconds_per_solve = seconds / solves
        else:
            self.compile_seconds = max(seconds - self.seconds_per_solve * solves, 0)
            self.seconds_per_solve = min(self.seconds_per_solve, seconds / solves)
        self._has_searched = True

    def solves_within_count(self) -> float:
        """The solves that `max_solves` leaves room for."""
        return (self.max_solves - self.calls) / self.account.calls_per_solve

    def solves_left(self, *, compiles: bool = False) -> float:
        """The solves that both limits leave room for, after one compilation if `compiles`."""
        seconds_left = self.max_seconds - self.seconds
        if compiles:
            seconds_left -= self.compile_seconds
        if seconds_left <= 0:
            solves_in_time = 0
        elif self.seconds_per_solve == 0:
            solves_in_time = math.inf
        else:
            solves_in_time = seconds_left / self.seconds_per_solve
        return min(self.solves_within_count(), solves_in_time) - self._reserved_solves

    @contextlib.contextmanager
    def reserving(self, solves: int) -> Iterator[None]:
        """A block in which `solves_left` holds back so many solves, for a later stage."""
        self._reserved_solves = solves
        try:
            yield
        finally:
            self._reserved_solves = 0

    def start_stage(self, stage: str, solves: float, *, compiles: bool = True) -> bool:
        """Whether a stage of this many solves fits. If it does not, it is listed as skipped."""
        if solves > self.solves_left(compiles=compiles):
            self.skipped.append(stage)
            return False
        self.record(stage, solves=0)
        return True

    def record(self, stage: str, solves: int) -> None:
        """Counts the solves that a stage has made, and moves the progress bar."""
        self._recorded_solves += int(solves)
        self.show_progress(stage)

    def record_reference(self, calls: int) -> None:
        """Counts the calls of a more accurate solver, which the account does not see."""
        self._reference_calls += calls

    def expect(self, solves: int) -> None:
        """Tells the progress bar how many solves are still to come."""
        self.planned_calls = min(self.calls + self.calls_for(solves), self.max_solves)

    def show_progress(self, stage: str | None = None) -> None:
        """Moves the progress bar."""
        self._show_progress(min(0.99, self.calls / self.planned_calls), stage, solves=self.calls)


@contextlib.contextmanager
def within_limits(
    oracle: AbstractOracle,
    *,
    max_seconds: float | None,
    max_solves: int | None,
    devices: Devices,
    progress: bool,
) -> Iterator[Limits]:
    """A block with a progress bar, in which a solver outside JAX solves no input twice."""

    def on_solve(_: int) -> None:
        limits.show_progress()

    with (
        progress_bar("Auditing", show=progress) as show_progress,
        keeping_solves(oracle, max_solves=max_solves, on_solve=on_solve) as ledger,
    ):
        limits = Limits(
            Account(oracle, ledger, as_mesh(devices)),
            max_seconds=max_seconds,
            max_solves=max_solves,
            devices=devices,
            show_progress=show_progress,
        )
        yield limits
        show_progress(1, "")
