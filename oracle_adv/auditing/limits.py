"""What an audit may still spend, and how far along it is."""

import math
import time
from collections.abc import Callable

from ..core.arguments import check_count, check_positive
from ..execution.devices import Devices, agree, as_mesh


class Allowance:
    """Limits on time and on solver calls. Time is turned into calls at the measured pace.

    Attributes:
        pace: Seconds for one solve and its gradient, as far as they are known.
        compilation: Seconds that a new stage is expected to take before its first solve.
        planned: The solves that the whole audit is expected to take, for the progress bar.
    """

    def __init__(self, max_seconds: float | None, max_solves: int | None, devices: Devices):
        if max_seconds is not None:
            check_positive("max_seconds", max_seconds)
        if max_solves is not None:
            check_count("max_solves", max_solves)
        self.max_seconds, self.max_solves = max_seconds or math.inf, max_solves or math.inf
        self.start, self.mesh = time.perf_counter(), as_mesh(devices)
        self.solves, self.pace, self.compilation, self.planned = 0, 0.0, 0.0, math.inf
        self.skipped: list[str] = []
        self.show: Callable[[float, str], None] = lambda share, note: None

    @property
    def seconds(self) -> float:
        """Since the start."""
        return agree(time.perf_counter() - self.start, self.mesh)

    def left(self, *, compiling: bool = False) -> float:
        """The solves that there is room for."""
        seconds = self.max_seconds - self.seconds - compiling * self.compilation
        in_time = 0 if seconds <= 0 else seconds / self.pace if self.pace else math.inf
        return min(self.max_solves - self.solves, in_time)

    def admits(self, stage: str, solves: float, *, compiling: bool = True) -> bool:
        """Whether a stage fits. If it does not, it is listed as skipped."""
        if solves > self.left(compiling=compiling):
            self.skipped.append(stage)
            return False
        self.spend(0, stage)
        return True

    def spend(self, solves: int, stage: str) -> None:
        """Counts solves that were made."""
        self.solves += int(solves)
        self.show(min(0.99, self.solves / self.planned), stage)
