"""Fits, correlations and paired tests on per-sample figures. They run on the host, in SciPy."""

import dataclasses
from collections.abc import Mapping
from typing import TypeVar

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

Name = TypeVar("Name")
Values = Float[np.ndarray, " count"]


@dataclasses.dataclass(frozen=True)
class PowerLaw:
    """y = factor x^exponent. Call it on x for the fitted y.

    Attributes:
        exponent: The slope on log-log axes.
        factor: The value at x = 1.
        r_squared: The share of the variance of log y that the fit explains.
    """

    exponent: float
    factor: float
    r_squared: float

    def __call__(self, x: ArrayLike) -> np.ndarray:
        return self.factor * np.asarray(x, float) ** self.exponent


@dataclasses.dataclass(frozen=True)
class Agreement:
    """How well one figure tracks another.

    Attributes:
        pearson: The linear correlation.
        spearman: The correlation of ranks.
        pearson_p: Its two-sided p-value.
        spearman_p: Likewise.
        count: The pairs that were usable.
    """

    pearson: float
    spearman: float
    pearson_p: float
    spearman_p: float
    count: int


@dataclasses.dataclass(frozen=True)
class PairedTest:
    """The evidence that the first of two methods gives larger values on the same samples.

    Attributes:
        difference: The mean of first - second.
        wins: Samples on which the first is larger.
        count: The pairs that were usable.
        p: The p-value of a one-sided paired t-test.
        q: That after the Benjamini-Hochberg correction over all the comparisons of the call.
    """

    difference: float
    wins: int
    count: int
    p: float
    q: float


def _usable(first: ArrayLike, second: ArrayLike, least: int, log: bool) -> tuple[Values, Values]:
    a, b = np.asarray(first, float), np.asarray(second, float)
    if a.shape != b.shape:
        raise ValueError(f"The two must be paired, but have shapes {a.shape} and {b.shape}.")
    keep = np.isfinite(a) & np.isfinite(b) & (((a > 0) & (b > 0)) if log else True)
    if keep.sum() < least:
        kind = "finite and positive" if log else "finite"
        raise ValueError(f"This needs {least} pairs that are {kind}, but has {keep.sum()}.")
    return (np.log10(a[keep]), np.log10(b[keep])) if log else (a[keep], b[keep])


def power_law_fit(x: ArrayLike, y: ArrayLike) -> PowerLaw:
    """The least-squares line through log y against log x, over the pairs that are positive."""
    from scipy import stats  # It takes half a second to import.

    slope, intercept, r, *_ = map(float, stats.linregress(*_usable(x, y, 2, log=True)))  # pyright: ignore
    return PowerLaw(slope, 10**intercept, r**2)


def agreement(first: ArrayLike, second: ArrayLike, *, log: bool = False) -> Agreement:
    """Pearson's and Spearman's correlations, over the pairs that are finite.

    Args:
        first: One figure for each sample, such as a local metric.
        second: Another, such as an attack's `loss_increase`.
        log: Whether to correlate logarithms, leaving out pairs that are not positive.
    """
    from scipy import stats

    a, b = _usable(first, second, 3, log)
    (r, r_p), (rho, rho_p) = stats.pearsonr(a, b), stats.spearmanr(a, b)
    return Agreement(float(r), float(rho), float(r_p), float(rho_p), len(a))  # pyright: ignore


def paired_tests(pairs: Mapping[Name, tuple[ArrayLike, ArrayLike]]) -> dict[Name, PairedTest]:
    """Tests, for each named pair of per-sample figures, whether the first is larger.

    Pass a whole family of comparisons in one call, since the correction depends on their number.
    """
    from scipy import stats

    gaps = [np.subtract(*_usable(a, b, 2, log=False)) for a, b in pairs.values()]
    test = lambda gap: stats.ttest_1samp(gap, 0, alternative="greater").pvalue  # pyright: ignore
    ps = [float(test(gap) if np.ptp(gap) else gap[0] <= 0) for gap in gaps]
    return {
        name: PairedTest(float(gap.mean()), int(np.sum(gap > 0)), len(gap), p, float(q))
        for name, gap, p, q in zip(pairs, gaps, ps, stats.false_discovery_control(ps), strict=True)
    }
