"""Choosing a batch of candidates whose errors are large, and unlike each other."""

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.spatial.distance import cdist

# The batch lowers the sum of the errors to this power. With 2 it would mind only the mean square,
# and with a very large one only the worst case.
_POWER = 4
_LEAST_VARIANCE = 1e-9  # As a share of the first. Below it, a candidate is as good as solved.


def capped(errors: Float[np.ndarray, " pool"]) -> Float[np.ndarray, " pool"]:
    """Where a model is not finite, which is worst of all, they become twice the largest other."""
    return np.fmin(errors, 2 * np.max(errors, where=np.isfinite(errors), initial=0) or 1)


def would_fail(
    pool: Float[np.ndarray, "pool size"],
    solved: Float[np.ndarray, "solved size"],
    failed: Float[np.ndarray, "failed size"],
) -> Bool[np.ndarray, " pool"]:
    """Which candidates are nearer to a failed run than to any that succeeded."""
    if not len(failed):
        return np.zeros(len(pool), bool)
    return cdist(pool, failed).min(axis=1) < cdist(pool, solved).min(axis=1)


def choose_batch(
    errors: Float[np.ndarray, " pool"],
    covariance: Float[np.ndarray, "pool pool"],
    *,
    count: int,
    eligible: Bool[np.ndarray, " pool"],
    taken: Int[np.ndarray, " taken"],
) -> Int[np.ndarray, " chosen"]:
    """Picks, one after another, the candidate whose solve would remove the most error in the pool.

    A solve removes a share of each other candidate's squared error: the square of the correlation
    between the two. So a pick makes its neighbours less attractive, and the batch spreads out.

    Args:
        errors: The expected size of the model's error at each candidate.
        covariance: How the errors vary together. Only its correlations matter.
        count: How many to pick. There are fewer only if fewer are eligible.
        eligible: Which candidates may be picked.
        taken: Candidates that count as solved from the start.
    """
    deviations = np.sqrt(np.diag(covariance).clip(min=np.finfo(float).tiny))
    remaining = np.clip(covariance / deviations / deviations[:, None], -1, 1)
    weights = (errors / (errors.max() or 1)) ** _POWER
    eligible = eligible.copy()

    def take(index: int) -> None:
        eligible[index] = False
        if remaining[index, index] > _LEAST_VARIANCE:
            column = remaining[index] / np.sqrt(remaining[index, index])
            remaining[:] -= np.outer(column, column)

    for index in taken:
        take(index)
    chosen = []
    while len(chosen) < count and eligible.any():
        variances = np.diag(remaining).clip(min=_LEAST_VARIANCE)
        at_stake = weights * variances ** (_POWER / 2 - 1)
        gains = np.einsum("ij,ij,j->i", remaining, remaining, at_stake) / variances
        chosen.append(int(np.argmax(np.where(eligible, gains, -1))))
        take(chosen[-1])
    return np.array(chosen, int)
