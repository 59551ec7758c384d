"""The limits on an audit's time and solves, and how much of them is used."""

import math
import time
from collections.abc import Callable

from ..core.arguments import check_count, check_positive
from ..execution.devices import Devices, agree, as_mesh


class Limits:
    """Counts an audit's solves and reads its clock, to tell which stages still fit.

    Stages state their cost in solves. A limit on the time is turned into one on solves, at the
    speed that earlier stages measured. This is the only state that the stages share and change.

    Attributes:
        max_seconds: The limit on the time. It is infinite if there is none.
        max_solves: The limit on the solver calls. It is infinite if there is none.
        solves: The solver calls so far.
        seconds_per_solve: The time of one solve with its gradient. It is zero until measured.
        compile_seconds: The time that a new stage is expected to take before its first solve.
        planned_solves: The solves that the whole audit is expected to take, for the progress bar.
        skipped: What was left out to keep within the limits, in words.
    """

    def __init__(
        self,
        *,
        max_seconds: float | None,
        max_solves: int | None,
        devices: Devices,
        show_progress: Callable[[float, str], None],
    ):
        if max_seconds is not None:
            check_positive("max_seconds", max_seconds)
        if max_solves is not None:
            check_count("max_solves", max_solves)
        self.max_seconds = math.inf if max_seconds is None else max_seconds
        self.max_solves = math.inf if max_solves is None else max_solves
        self.solves = 0
        self.seconds_per_solve = 0.0
        self.compile_seconds = 0.0
        self.planned_solves = math.inf
        self.skipped: list[str] = []
        self._has_searched = False
        self._start = time.perf_counter()
        self._mesh = as_mesh(devices)
        self._show_progress = show_progress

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
        return min(self.max_solves - self.solves, solves_in_time)

    def start_stage(self, stage: str, solves: float, *, compiles: bool = True) -> bool:
        """Whether a stage of this many solves fits. If it does not, it is listed as skipped."""
        if solves > self.solves_left(compiles=compiles):
            self.skipped.append(stage)
            return False
        self.record(stage, solves=0)
        return True

    def record(self, stage: str, solves: int) -> None:
        """Counts the solves that a stage has made, and moves the progress bar."""
        self.solves += int(solves)
        self._show_progress(min(0.99, self.solves / self.planned_solves), stage)
