"""Fits, correlations and paired tests on per-sample figures. They run on the host.

`scipy.stats` takes half a second to import, so only the functions that give a p-value import it.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

Values = Float[np.ndarray, " count"]

_MIN_CORRELATED = 3  # Any two pairs are perfectly correlated.


@dataclasses.dataclass(frozen=True)
class PowerLaw:
    """The fit y = factor * x ** exponent. Call it on x for the fitted y.

    [`power_law_fit`][oracle_adv.power_law_fit] returns it.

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
    """How well one figure tracks another, as [`agreement`][oracle_adv.agreement] returns it.

    Attributes:
        pearson: The linear correlation, from -1 to 1.
        spearman: The correlation of ranks, which is 1 if both figures put the samples in the same
            order.
        pearson_p: The two-sided p-value of the linear correlation.
        spearman_p: The two-sided p-value of the correlation of ranks.
        count: The number of pairs that were usable.
    """

    pearson: float
    spearman: float
    pearson_p: float
    spearman_p: float
    count: int


@dataclasses.dataclass(frozen=True)
class PairedTest:
    """The evidence that the first of two methods gives larger values on the same samples.

    [`paired_tests`][oracle_adv.paired_tests] returns one for each comparison. A small `q`, such as
    one below 0.05, says that the difference is unlikely to be chance.

    Attributes:
        difference: The mean of first - second.
        wins: The number of samples on which the first is larger.
        count: The number of pairs that were usable.
        p: The p-value of a one-sided paired t-test.
        q: The p-value after the Benjamini-Hochberg correction over all comparisons of the call.
    """

    difference: float
    wins: int
    count: int
    p: float
    q: float


def power_law_fit(x: ArrayLike, y: ArrayLike) -> PowerLaw:
    """Fits y = factor * x ** exponent, by least squares on the logarithms of x and y.

    Example:
        ```python
        fit = oa.power_law_fit([1, 2, 4], [3, 12, 48])
        print(round(fit.factor, 6), round(fit.exponent, 6))  # -> 3.0 2.0
        ```

    Args:
        x: The values of the independent variable, such as the radii of a sweep.
        y: One value for each x. Pairs that are not both finite and positive are left out.

    Returns:
        The factor, the exponent and the quality of the fit. Call it on x for the fitted y.
    """
    log_x, log_y = _usable_pairs(x, y, least=2, log=True)
    if np.ptp(log_x) == 0:
        raise ValueError("A power law needs at least two different values of `x`.")
    (variance, covariance), _ = np.cov(log_x, log_y, bias=True)
    slope = covariance / variance
    intercept = log_y.mean() - slope * log_x.mean()
    return PowerLaw(
        exponent=float(slope),
        factor=float(10**intercept),
        r_squared=_correlation(log_x, log_y) ** 2,
    )


def agreement(first: ArrayLike, second: ArrayLike, *, log: bool = False) -> Agreement:
    """Measures how well one figure tracks another over the samples.

    Use it to see whether a cheap metric predicts what a costly attack finds. Pairs that are not
    finite are left out, and at least three must remain.

    Example:
        ```python
        result = oa.agreement([1, 2, 3, 4], [1, 4, 9, 100])
        print(round(result.spearman, 2), round(result.pearson, 2))  # -> 1.0 0.82
        ```

    Args:
        first: One figure for each sample, such as a local metric.
        second: Another, such as an attack's `loss_increase`.
        log: Whether to correlate their logarithms, leaving out pairs that are not positive. By
            default it correlates the figures themselves.

    Returns:
        Pearson's and Spearman's correlations, with their p-values.
    """
    from scipy import stats

    first, second = _usable_pairs(first, second, least=_MIN_CORRELATED, log=log)
    pearson: Any = stats.pearsonr(first, second)
    spearman: Any = stats.spearmanr(first, second)
    return Agreement(
        pearson=float(pearson.statistic),
        spearman=float(spearman.statistic),
        pearson_p=float(pearson.pvalue),
        spearman_p=float(spearman.pvalue),
        count=len(first),
    )


def mean_interval(values: ArrayLike) -> tuple[float, float] | None:
    """Student's 95% confidence interval of the mean, or `None` for fewer than two values."""
    from scipy.special import stdtrit

    values = np.asarray(values, float)
    if len(values) < 2:
        return None
    half_width = stdtrit(len(values) - 1, 0.975) * values.std(ddof=1) / math.sqrt(len(values))
    return float(values.mean() - half_width), float(values.mean() + half_width)


def rank_correlation(first: ArrayLike, second: ArrayLike) -> float:
    """Spearman's correlation alone. It is NaN if too few pairs are finite, or nothing varies."""
    first, second = _usable_pairs(first, second, least=0, log=False)
    if len(first) < _MIN_CORRELATED:
        return math.nan
    return _correlation(_ranks(first), _ranks(second))


def paired_tests[Name](pairs: Mapping[Name, tuple[ArrayLike, ArrayLike]]) -> dict[Name, PairedTest]:
    """Tests, for each of several comparisons, whether the first method gives larger values.

    Pass a whole family of comparisons in one call, since the correction depends on their number.

    Each comparison is a one-sided paired t-test. The Benjamini-Hochberg correction then limits the
    expected share of false findings among them.

    Example:
        ```python
        before = [0.9, 1.4, 1.1, 2.0, 1.6]  # The errors of two models on the same five samples.
        after = [0.5, 0.9, 0.8, 1.4, 1.2]
        test = oa.paired_tests({"training": (before, after)})["training"]
        print(test.wins, test.q < 0.01)  # -> 5 True
        ```

    Args:
        pairs: By each comparison's name, the figures of two methods on the same samples. Samples
            on which either is not finite are left out.

    Returns:
        The outcome of each comparison, under its name.
    """
    from scipy import stats

    differences = []
    for first, second in pairs.values():
        first, second = _usable_pairs(first, second, least=2, log=False)
        differences.append(first - second)
    p_values = [_p_value_of_positive_mean(difference) for difference in differences]
    q_values = stats.false_discovery_control(p_values)
    return {
        name: PairedTest(
            difference=float(difference.mean()),
            wins=int(np.count_nonzero(difference > 0)),
            count=len(difference),
            p=p,
            q=float(q),
        )
        for name, difference, p, q in zip(pairs, differences, p_values, q_values, strict=True)
    }


def _usable_pairs(
    first: ArrayLike, second: ArrayLike, *, least: int, log: bool
) -> tuple[Values, Values]:
    """The pairs that are finite. With `log`, the logarithms of those that are also positive."""
    first = np.asarray(first, float)
    second = np.asarray(second, float)
    if first.shape != second.shape:
        raise ValueError(
            f"The two must be paired, but have shapes {first.shape} and {second.shape}."
        )
    usable = np.isfinite(first) & np.isfinite(second)
    if log:
        usable &= (first > 0) & (second > 0)
    if usable.sum() < least:
        kind = "finite and positive" if log else "finite"
        raise ValueError(f"This needs {least} pairs that are {kind}, but has {usable.sum()}.")
    if log:
        return np.log10(first[usable]), np.log10(second[usable])
    return first[usable], second[usable]


def _correlation(first: Values, second: Values) -> float:
    """Pearson's correlation, or NaN if either is constant."""
    if np.ptp(first) == 0 or np.ptp(second) == 0:
        return math.nan
    (first_variance, covariance), (_, second_variance) = np.cov(first, second, bias=True)
    return float(np.clip(covariance / np.sqrt(first_variance * second_variance), -1, 1))


def _ranks(values: Values) -> Values:
    """Each value's place in increasing order, from 1. Equal values share the mean of theirs."""
    _, group, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - (counts - 1) / 2)[group]


def _p_value_of_positive_mean(differences: Values) -> float:
    from scipy import stats

    if np.ptp(differences) == 0:  # The t-test would divide by zero, but the answer is certain.
        return 0.0 if differences[0] > 0 else 1.0
    test: Any = stats.ttest_1samp(differences, 0, alternative="greater")
    return float(test.pvalue)
