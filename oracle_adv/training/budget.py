"""When a run stops, and how far along it is."""

import dataclasses

from ..core.arguments import check_count, check_positive


@dataclasses.dataclass
class Spent:
    """What a run has used. Checkpoints hold it."""

    samples: int = 0
    seconds: float = 0.0
    solves: int = 0
    setup_seconds: float = 0.0  # Up to the end of the first step, which compiles.
    setup_solves: int = 0
    step_seconds: float = 0.0  # Of the last step that did not compile.
    sample_solves: int | None = None  # The most that one draw has taken.


@dataclasses.dataclass(frozen=True)
class Budget:
    """The limits of a run over `size` samples. The first that is reached ends it."""

    size: int
    epochs: int | None
    max_seconds: float | None
    max_solves: int | None

    def __post_init__(self):
        for name in ("epochs", "max_solves"):
            if (value := getattr(self, name)) is not None:
                check_count(name, value)
        if self.max_seconds is not None:
            check_positive("max_seconds", self.max_seconds)

    def affordable(self, spent: Spent, wanted: int) -> int:
        """How many samples the next step may draw. Until their price is known, one."""
        if self.max_solves is None or spent.sample_solves == 0:
            return wanted
        left = max(0, self.max_solves - spent.solves)
        return min(wanted, left // spent.sample_solves if spent.sample_solves else min(left, 1))

    def reached(self, spent: Spent) -> str | None:
        """The name of the limit that leaves no room for another step."""
        if self.epochs is not None and spent.samples >= self.epochs * self.size:
            return "epochs"
        if not self.affordable(spent, 1):
            return "max_solves"
        late = self.max_seconds and spent.seconds + spent.step_seconds > self.max_seconds
        return "max_seconds" if late and spent.samples else None

    def progress(self, spent: Spent, ahead: int = 0) -> float:
        """From 0 to 1: now, or as expected after a step of `ahead` samples."""
        shares = [0.0]
        if self.epochs is not None:
            shares.append((spent.samples + ahead) / (self.epochs * self.size))
        if self.max_solves is not None:
            solves = spent.solves + ahead * (spent.sample_solves or 0) - spent.setup_solves
            shares.append(solves / max(1, self.max_solves - spent.setup_solves))
        if self.max_seconds is not None and spent.samples:
            seconds = spent.seconds + bool(ahead) * spent.step_seconds - spent.setup_seconds
            shares.append(seconds / max(1e-9, self.max_seconds - spent.setup_seconds))
        return min(1.0, max(shares))
