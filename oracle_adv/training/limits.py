"""When a run stops, and how far along it is."""

import dataclasses

from ..core.arguments import check_count, check_positive


@dataclasses.dataclass
class Spent:
    """What a run has used so far. Checkpoints hold these fields by name.

    Attributes:
        samples: The samples that were trained on or failed, over all epochs.
        seconds: The training time.
        solves: The solver calls.
        setup_seconds: The time up to the end of the first step, which compiles.
        setup_solves: The solver calls before the first step.
        step_seconds: The time of the latest step that did not compile.
        sample_solves: The most solver calls that one draw has taken, or `None` before the first.
    """

    samples: int = 0
    seconds: float = 0.0
    solves: int = 0
    setup_seconds: float = 0.0
    setup_solves: int = 0
    step_seconds: float = 0.0
    sample_solves: int | None = None


@dataclasses.dataclass(frozen=True)
class Limits:
    """The limits of a run over `num_samples` samples. The first that is reached ends it.

    `max_draws` ends a run in the name of `max_solves` if it keeps drawing inputs that are free,
    as it must where there are fewer allowed inputs than solves.
    """

    num_samples: int
    epochs: int | None
    max_seconds: float | None
    max_solves: int | None
    max_draws: int | None = None

    def __post_init__(self):
        if self.epochs is not None:
            check_count("epochs", self.epochs)
        if self.max_solves is not None:
            check_count("max_solves", self.max_solves)
        if self.max_seconds is not None:
            check_positive("max_seconds", self.max_seconds)

    def solves_left(self, spent: Spent) -> int | None:
        """How many more solver calls there may be, or `None` if there is no limit."""
        return None if self.max_solves is None else max(0, self.max_solves - spent.solves)

    def affordable(self, spent: Spent, wanted: int) -> int:
        """How many of the wanted samples the next step may draw without passing `max_solves`."""
        left = self.solves_left(spent)
        if left is None or spent.sample_solves == 0:
            return wanted
        if spent.sample_solves is None:  # A single draw goes first, to show what one costs.
            return min(wanted, left, 1)
        return min(wanted, left // spent.sample_solves)

    def reached(self, spent: Spent) -> str | None:
        """The name of the limit that leaves no room for another step, if there is one."""
        if self.epochs is not None and spent.samples >= self.epochs * self.num_samples:
            return "epochs"
        if self.affordable(spent, wanted=1) == 0:
            return "max_solves"
        if self.max_draws is not None and spent.samples >= self.max_draws:
            return "max_solves"
        if self.max_seconds is None or spent.samples == 0:  # Time never prevents the first step.
            return None
        return "max_seconds" if spent.seconds + spent.step_seconds > self.max_seconds else None

    def progress(self, spent: Spent, ahead: int = 0) -> float:
        """The share of the nearest limit that is used: now, or after a step of `ahead` samples.

        The solves and the time of the setup are left out, so that a schedule starts at zero.
        """
        shares = [0.0]
        if self.epochs is not None:
            shares.append((spent.samples + ahead) / (self.epochs * self.num_samples))
        if self.max_draws is not None:
            shares.append((spent.samples + ahead) / self.max_draws)
        if self.max_solves is not None:
            solves = spent.solves + ahead * (spent.sample_solves or 0)
            available = max(1, self.max_solves - spent.setup_solves)
            shares.append((solves - spent.setup_solves) / available)
        if self.max_seconds is not None and spent.samples > 0:
            seconds = spent.seconds + spent.step_seconds if ahead else spent.seconds
            available = max(1e-9, self.max_seconds - spent.setup_seconds)
            shares.append((seconds - spent.setup_seconds) / available)
        return min(1.0, max(shares))
