"""Judging a claimed derivative against finite differences over a ladder of steps."""

import numpy as np
from jaxtyping import Float

Slopes = Float[np.ndarray, "directions weights"]
Rises = Float[np.ndarray, "steps directions weights"]


def relative_gap(a: np.ndarray, b: np.ndarray, rounding: float = 0) -> float:
    """||a - b||, less what rounding explains, over the larger of their norms."""
    size = max(np.linalg.norm(a), np.linalg.norm(b))
    return float(np.maximum(np.linalg.norm(a - b) - rounding, 0) / (size or 1))


def _norms(rises: Rises) -> Float[np.ndarray, " steps"]:
    return np.linalg.norm(rises, axis=(1, 2))


class Remainder:
    """<w, G(x + h v) - G(x)> on both sides of x, at steps h that fall by a constant factor.

    Long steps suffer from curvature and short ones from noise. The slope is read where two
    neighbouring central differences agree best, and their gap is its doubt.
    """

    def __init__(self, steps: np.ndarray, ahead: Rises, behind: Rises, rounding: float):
        self.steps, self.ahead, self.rounding = steps, ahead, rounding
        central = (ahead - behind) / (2 * steps[:, None, None])
        # At a kink the two sides differ however short the step, and a claim may be either's.
        kinks = np.nan_to_num(_norms(ahead + behind) / (2 * steps), nan=np.inf)
        doubts = _norms(np.diff(central, axis=0)) + rounding / steps[1:]
        # An output that is rounded to a few digits stops responding below some step.
        responds = _norms(ahead) + _norms(behind) != 0
        doubts[np.isnan(doubts) | (responds.any() & ~responds[1:])] = np.inf
        # Steps that leap over a wiggle agree too, on a slope that is small beside the true one.
        sizes = np.maximum(_norms(central)[1:], np.finfo(float).tiny)
        with np.errstate(over="ignore"):
            self.best = int(np.argmin(np.nan_to_num(doubts / sizes, nan=np.inf, posinf=np.inf)))
        self.slope = central[self.best + 1]
        self.doubt = float(doubts[self.best] + kinks[self.best + 1 :].min())

    def verdict(self, claim: Slopes, tolerance: float) -> bool | None:
        """Whether the remainder has no first-order term. `None` if the doubt hides the answer."""
        size = max(np.linalg.norm(self.slope), np.linalg.norm(claim))
        gap = np.linalg.norm(claim - self.slope)
        if (
            self.doubt <= 0.25 * np.linalg.norm(self.slope)
            and gap > tolerance * size + 2 * self.doubt
        ):
            return False
        return (
            True if self.doubt <= 0.05 * size and gap <= tolerance * size + 2 * self.doubt else None
        )

    def order(self, claim: Slopes) -> str:
        """How fast G(x + h v) - G(x) - h J v falls with h, at the last steps above the noise."""
        sizes = _norms(self.ahead - self.steps[:, None, None] * claim)
        noise = 10 * (self.rounding + self.doubt * self.steps[self.best + 1])
        (clear,) = np.nonzero(sizes[: self.best + 2] > noise)
        if len(clear) < 2:
            return "no remainder above the noise"
        pair = clear[-2:]
        return f"order {(np.diff(np.log(sizes[pair])) / np.diff(np.log(self.steps[pair])))[0]:.1f}"


def likely_cause(claim: Slopes, truth: Slopes, transposed: Slopes | None) -> str:
    """Names the usual mistake that turns the truth into the claim, as the end of a sentence."""
    if not np.any(claim):
        return "is zero. Look for `stop_gradient`, `detach`, rounding, or an input left out."
    factor = float(np.sum(claim * truth) / (np.sum(truth**2) or 1))
    if relative_gap(claim, factor * truth) < 0.05 * min(1, abs(factor - 1)):
        if abs(factor + 1) < 0.02:
            return "has the wrong sign."
        return (
            f"is too large by a factor of {factor:.4g} (1 / {1 / factor:.4g}). Look for a cell "
            "size, a time step or a normalisation: the inner product must be the plain sum."
        )
    if transposed is not None and relative_gap(transposed, truth) < 0.05 * relative_gap(
        claim, truth
    ):
        return "is transposed: the VJP must apply J^T, and the JVP must apply J."
    if relative_gap(claim, truth) < 0.05:
        return (
            "is close, as a continuous adjoint or a loosely converged one is. Tighten its "
            "tolerance, or pass a larger `tolerance` to accept it."
        )
    return (
        "is not this solver's derivative. Look for a missing term or transpose, or a stale state."
    )
