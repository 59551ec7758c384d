"""How far a claimed derivative is from the true one, and which mistake would explain that."""

import numpy as np

from ..core.taylor import Slopes


def relative_gap(a: np.ndarray, b: np.ndarray, rounding: float = 0) -> float:
    """||a - b||, less what rounding explains, over the larger of their norms.

    Neither of the two is known to be right, so this is symmetric, unlike a relative error.
    """
    size = max(np.linalg.norm(a), np.linalg.norm(b))
    return float(np.maximum(np.linalg.norm(a - b) - rounding, 0) / (size or 1))


def likely_cause(claim: Slopes, truth: Slopes, transposed: Slopes | None) -> str:
    """Names the usual mistake that turns the truth into the claim, as the end of a sentence.

    `transposed` is what the claim would be if the derivative were read as its own transpose, or
    `None` if the Jacobian is not square.
    """
    if not np.any(claim):
        return "is zero. Look for `stop_gradient`, `detach`, rounding, or an input left out."

    factor = float(np.sum(claim * truth) / (np.sum(truth**2) or 1))  # The least-squares fit.
    if relative_gap(claim, factor * truth) < 0.05 * min(1, abs(factor - 1)):
        if abs(factor + 1) < 0.02:
            return "has the wrong sign."
        return (
            f"is too large by a factor of {factor:.4g} (1 / {1 / factor:.4g}). Look for a cell "
            "size, a time step or a normalisation: the inner product must be the plain sum."
        )

    gap = relative_gap(claim, truth)
    if transposed is not None and relative_gap(transposed, truth) < 0.05 * gap:
        return "is transposed: the VJP must apply J^T, and the JVP must apply J."
    if gap < 0.05:
        return (
            "is close, as a continuous adjoint or a loosely converged one is. Tighten its "
            "tolerance, or pass a larger `tolerance` to accept it."
        )
    return (
        "is not this solver's derivative. Look for a missing term or transpose, or a stale state."
    )
