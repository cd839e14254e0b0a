"""Student's 95% interval, lengthened on the side to which the units are skewed.

Student's own holds the mean of a lognormal with σ = 0.5 only 92% of the time, at 5 to 10 units: a sample that
misses the long tail has a low mean and a small error at once. The first Cornish–Fisher term of the t
statistic says how far the interval should move. A skewness from so few units is too rough to shorten the
other side by, so only one end moves.
"""

import math
from typing import Any

import numpy as np
import scipy
from numpy.typing import NDArray


def skewness(values: NDArray[Any]) -> float:
    """The sample skewness, adjusted for the count. It is 0 for two values, or equal ones."""
    count = len(values)
    if count < 3 or not np.ptp(values):
        return 0.0
    scaled = (values - values.min()) / np.ptp(values)  # So that no power of them underflows.
    deviations = scaled - scaled.mean()
    return float(count / ((count - 1) * (count - 2)) * (deviations**3).sum() / deviations.std(ddof=1) ** 3)


def margins(skew: float, count: float, tail: float = 0.025) -> tuple[float, float]:
    """How many standard errors the interval reaches below and above the value.

    >>> [round(one, 2) for one in (*margins(0, 10), *margins(1, 10))]
    [2.26, 2.26, 2.26, 2.85]
    """
    t = float(scipy.special.stdtrit(count - 1, 1 - tail))
    shift = skew * (2 * t**2 + 1) / (6 * math.sqrt(count))
    return t + max(-shift, 0), t + max(shift, 0)


def skewed_interval(value: float, se: float, units: NDArray[Any], tail: float = 0.025) -> tuple[float, float]:
    """About a mean of `units`. For another statistic they are the units' influences, on any scale."""
    below, above = margins(skewness(units), len(units), tail)
    return value - below * se, value + above * se


def skewed_p(difference: float, se: float, units: NDArray[Any]) -> float:
    """The two-sided p-value of the estimate's `difference` from a level.

    It is under 0.05 just where `skewed_interval` leaves that level out.

    >>> round(skewed_p(2.776, 1, np.arange(5.0)), 3)
    0.05
    """
    count, t = len(units), abs(difference) / se
    towards = -math.copysign(1, difference) * skewness(units) / (6 * math.sqrt(count))
    if towards > 0:  # The level lies on the lengthened side, so solve `margins` for its quantile.
        t = max((math.sqrt(max(1 + 8 * towards * (t - towards), 0)) - 1) / (4 * towards), 0)
    return float(2 * scipy.special.stdtr(count - 1, -t))
