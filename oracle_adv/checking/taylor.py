"""Judging a claimed derivative against finite differences at a series of step sizes."""

import numpy as np
from jaxtyping import Float

Slopes = Float[np.ndarray, "directions weights"]
Rises = Float[np.ndarray, "steps directions weights"]


def relative_gap(a: np.ndarray, b: np.ndarray, rounding: float = 0) -> float:
    """||a - b||, less what rounding explains, over the larger of their norms.

    Neither of the two is known to be right, so this is symmetric, unlike a relative error.
    """
    size = max(np.linalg.norm(a), np.linalg.norm(b))
    return float(np.maximum(np.linalg.norm(a - b) - rounding, 0) / (size or 1))


def _norms(rises: Rises) -> Float[np.ndarray, " steps"]:
    return np.linalg.norm(rises, axis=(1, 2))


class Remainder:
    """The Taylor remainder G(x + h v) - G(x) - h J v, for any claimed J v.

    Long steps h suffer from curvature, and short ones from noise. The true slope is read where two
    neighbouring central differences agree best, and the gap between them is its uncertainty.

    Args:
        steps: The step sizes h, which fall by a constant factor.
        ahead: <w, G(x + h v) - G(x)> for each step, direction v and weight w.
        behind: The same for x - h v.
        rounding: The error that rounding alone causes in those.

    Attributes:
        slope: The best estimate of <w, J v>.
        uncertainty: The norm of the error to expect in it.
    """

    def __init__(
        self, steps: Float[np.ndarray, " steps"], *, ahead: Rises, behind: Rises, rounding: float
    ):
        self._steps = steps
        self._ahead = ahead
        self._rounding = rounding

        # Each step but the first is judged against the longer one before it.
        central = (ahead - behind) / (2 * steps[:, None, None])
        uncertainties = _norms(np.diff(central, axis=0)) + rounding / steps[1:]
        uncertainties[np.isnan(uncertainties)] = np.inf
        # An output that is rounded to a few digits stops responding below some step.
        responds = _norms(ahead) + _norms(behind) != 0
        if responds.any():
            uncertainties[~responds[1:]] = np.inf

        # Steps that leap over a wiggle agree too, on a slope that is small beside the true one.
        # So the best step is the one with the least uncertainty relative to its slope.
        sizes = np.maximum(_norms(central)[1:], np.finfo(float).tiny)
        with np.errstate(over="ignore"):
            relative = np.nan_to_num(uncertainties / sizes, nan=np.inf, posinf=np.inf)
        self._best = 1 + int(np.argmin(relative))

        # At a kink the two sides differ however short the step, and a claim may be either's.
        kinks = np.nan_to_num(_norms(ahead + behind) / (2 * steps), nan=np.inf)
        self.slope: Slopes = central[self._best]
        self.uncertainty = float(uncertainties[self._best - 1] + kinks[self._best :].min())

    def matches(self, claim: Slopes, tolerance: float) -> bool | None:
        """Whether the claim is the slope. It is `None` if the uncertainty hides the answer."""
        slope_size = np.linalg.norm(self.slope)
        size = max(slope_size, np.linalg.norm(claim))
        gap = np.linalg.norm(claim - self.slope)
        allowed_gap = tolerance * size + 2 * self.uncertainty
        # A rough slope is enough to refute a claim, but it takes a sharp one to confirm it.
        if gap > allowed_gap and self.uncertainty <= 0.25 * slope_size:
            return False
        if gap <= allowed_gap and self.uncertainty <= 0.05 * size:
            return True
        return None

    def largest_slope(self, claim: Slopes) -> float:
        """The most that the norm of the claim, or of the true slope, may be."""
        is_flat = not np.any(self._ahead)  # Then not even the longest step changes the output.
        true_slope = 0.0 if is_flat else np.linalg.norm(self.slope) + self.uncertainty
        return float(np.maximum(np.linalg.norm(claim), true_slope))

    def describe_order(self, claim: Slopes) -> str:
        """How fast the remainder falls with h, at the two shortest steps that are above noise."""
        sizes = _norms(self._ahead - self._steps[:, None, None] * claim)
        noise = 10 * (self._rounding + self.uncertainty * self._steps[self._best])
        above_noise = np.flatnonzero(sizes[: self._best + 1] > noise)
        if len(above_noise) < 2:
            return "no remainder above the noise"
        longer, shorter = above_noise[-2:]
        fall = np.log(sizes[longer] / sizes[shorter])
        return f"order {fall / np.log(self._steps[longer] / self._steps[shorter]):.1f}"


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
