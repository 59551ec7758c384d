"""Judging a claimed derivative against finite differences at a series of step sizes."""

import numpy as np
from jaxtyping import Float

Slopes = Float[np.ndarray, "directions weights"]
Rises = Float[np.ndarray, "steps directions weights"]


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
