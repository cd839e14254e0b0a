"""95% confidence intervals for proportions, rates and means.

`scipy.stats` is slow to import and training has no use for it. Written as `scipy.stats.NAME`, it is loaded by
SciPy on first use.
"""

import math

import scipy

from pgmech.stats.estimate import Estimate


def wilson(successes: int, trials: int) -> tuple[float, float]:
    """The Wilson score interval of a proportion."""
    interval = scipy.stats.binomtest(successes, trials).proportion_ci(0.95, method="wilson")
    return float(interval.low), float(interval.high)


def proportion(successes: int, trials: int) -> Estimate:
    """The share of trials that succeed, with Wilson's interval.

    >>> share = proportion(8, 10)
    >>> share.value, [round(end, 2) for end in share.ci]
    (0.8, [0.49, 0.94])
    """
    if not trials:
        return Estimate(None, reason="there is no trial")
    return Estimate(successes / trials, ci=wilson(successes, trials))


def newcombe(first: tuple[int, int], second: tuple[int, int]) -> tuple[float, float]:
    """The interval of the first proportion minus the second. Each is given as (successes, trials).

    It combines their two Wilson intervals: method 10 of Newcombe (1998).
    """
    p, (p_low, p_high) = first[0] / first[1], wilson(*first)
    q, (q_low, q_high) = second[0] / second[1], wilson(*second)
    return p - q - math.hypot(p - p_low, q_high - q), p - q + math.hypot(p_high - p, q - q_low)


def fisher_p(first: tuple[int, int], second: tuple[int, int]) -> float:
    """The two-sided exact p-value for two proportions being equal. Each is given as (successes, trials)."""
    return float(scipy.stats.fisher_exact([(k, n - k) for k, n in (first, second)]).pvalue)


def poisson_rate(count: int, exposure: float) -> Estimate:
    """The rate of `count` events in a time `exposure`, with the exact (Garwood) interval."""
    if not exposure:
        return Estimate(None, reason="there is no time at risk")
    low = float(scipy.stats.gamma.ppf(0.025, count)) if count else 0.0
    high = float(scipy.stats.gamma.ppf(0.975, count + 1))
    return Estimate(count / exposure, ci=(low / exposure, high / exposure))


def student(value: float, se: float, degrees_of_freedom: float) -> tuple[float, float]:
    """Student's t interval about a value. For the mean of n values there are n − 1 degrees of freedom."""
    half_width = float(scipy.stats.t.ppf(0.975, degrees_of_freedom)) * se
    return value - half_width, value + half_width
