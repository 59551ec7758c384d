"""When a guided search has seen enough, and what margin its pass needs.

`benchmarks/guided_audit.py` measures how much of the true worst error such a search has found by
the time that it levels off. The margins rest on that.
"""

import dataclasses

import numpy as np
from jaxtyping import Float

FEWEST_ROUNDS = 32  # The solves at each attacked input before a model can pass.
ROUNDS_WITHOUT_LIMIT = 64  # The most that are spent where there is no verdict to reach.

FEW_DIRECTIONS = 24
MARGIN_IN_FEW_DIRECTIONS = 1.25
MARGIN = 2.0

_LEVEL_RISE = 0.1  # Over the second half of a search that has levelled off, as a share.
_SMALL_ERROR = 0.5  # An error under this share of the limit may rise as much as one of that size.


@dataclasses.dataclass(frozen=True)
class Stopping:
    """The rule that ends one model's guided search.

    Attributes:
        max_error: The limit on the error, or `None`.
        resolution: For each output, the error that the last digit of a target stands for.
        margin: A pass needs the worst error to be this many times smaller than the limit.
        most_rounds: The most solves at each input.
    """

    max_error: float | None
    resolution: Float[np.ndarray, " errors"]
    margin: float
    most_rounds: int

    def has_failed(self, errors: Float[np.ndarray, "inputs errors"]) -> bool:
        """Whether any error is above the limit, and is more than rounding."""
        if self.max_error is None:
            return False
        return bool(np.any(errors > np.maximum(self.max_error, self.resolution)))

    def has_levelled_off(self, errors: Float[np.ndarray, "inputs rounds"]) -> bool:
        """Whether the second half of the rounds added little to the worst error and to the mean.

        The worst error rises in rare jumps, so a lull says little. The mean over the inputs shows
        whether the stand-in is still learning.
        """
        rounds = errors.shape[1]
        if rounds < (FEWEST_ROUNDS // 2 if self.max_error is None else FEWEST_ROUNDS):
            return False
        so_far = np.fmax.accumulate(errors, axis=1)
        halfway, now = so_far[:, rounds // 2 - 1], so_far[:, -1]
        small = _SMALL_ERROR * (self.max_error or 0)
        return all(
            summary(now) - summary(halfway) <= _LEVEL_RISE * max(summary(now), small)
            for summary in (np.max, np.mean)
        )

    def can_still_fail(self, largest: float) -> bool:
        """Whether an error is too near the limit to pass, so that only a failure can decide."""
        if self.max_error is None or self.max_error < self.resolution.max():
            return False
        return self.margin * largest > self.max_error
