"""Intervals for a variance over replicas, and for the difference or share of two.

The gaps, the disagreement and the spreads of accuracy are all such variances: a mean over pairs of half the
squared distance between two replicas.
"""

import math

import numpy as np
import scipy

from pgmech.stats.estimate import TOLERANCE, Array, Estimate
from pgmech.stats.intervals import margins, skewness

# Normal theory's degrees of freedom are divided by this, for tails as heavy as a lognormal's with σ = 0.5.
_HEAVY_TAILS = 1.6
# A mean square that is smaller than this is only rounding error, and counts as zero.
ZERO_RESIDUAL = 1e-24
_MOST_LOG = 100  # So that the far tail of three replicas does not overflow.


def half_distances(products: Array) -> Array:
    """|x_r − x_s|² / 2, from the products x_r·x_s."""
    return np.asarray((products.diagonal()[:, None] + products.diagonal()) / 2 - products)


def variance_from_products(products: Array, *, halves: Array | None = None, tail: float = 0.025) -> Estimate:
    """The variance of vectors x_r, from x_r·x_s. One that is only rounding error is 0, with no interval.

    `halves` are their `half_distances`, for a caller who has them already.
    """
    if halves is None:
        halves = half_distances(products)
    count = len(products)
    rounding = TOLERANCE * products.diagonal().mean() + ZERO_RESIDUAL
    if halves.sum() / (count * (count - 1)) <= rounding:
        return Estimate(0.0)
    return variance(halves, tail=tail)


def variance(halves: Array, *, tail: float = 0.025) -> Estimate:
    """The mean of `halves` over pairs, with its interval. A variance of 0 has none.

    The interval is the jackknife's, on the logarithm. Where replicas differ along few directions, a sample
    without an outlier has a low variance and a small error at once. So the upper end is at least χ²'s, for
    as many directions as Huynh and Feldt's (1976) estimate gives.
    """
    count, rows = len(halves), halves.sum(1)
    value = float(rows.sum() / (count * (count - 1)))
    if value <= 0:
        return Estimate(0.0)
    if count < 3:
        return Estimate(value)
    relative_se = float(2 * rows.std() / (value * (count - 2) * math.sqrt(count - 1)))
    if relative_se <= TOLERANCE:
        return Estimate(value)
    below, above = margins(skewness(rows), count, tail)
    low, high = value * math.exp(-below * relative_se), value * math.exp(min(above * relative_se, _MOST_LOG))

    centred = ((rows[:, None] + rows - rows.mean()) / count - halves) / value  # The products about the mean.
    seen = centred.trace() ** 2 / (centred**2).sum()  # Directions in the sample, at most count − 1.
    if seen < count - 1:
        freedom = (count * seen - 2) / (count - 1 - seen) * (count - 1) / _HEAVY_TAILS
        high = max(high, float(value * freedom / scipy.special.chdtri(freedom, 1 - tail)))
    return Estimate(value, value * relative_se, (low, high))


def _ends(estimate: Estimate) -> Array:
    """The low end, the value and the high end. Without an interval, all three are the value."""
    low, high = estimate.ci or (estimate.value, estimate.value)
    return np.array([low, estimate.value, high], np.float64)


def correlation(first: Array, second: Array) -> float:
    """Of two variances' estimates, from their `halves`. To be safe, it is one of Fisher's errors lower."""
    ours, theirs = first.sum(1), second.sum(1)
    if len(ours) < 4 or not (np.ptp(ours) and np.ptp(theirs)):
        return 0.0
    found = np.corrcoef(ours / np.ptp(ours), theirs / np.ptp(theirs))[0, 1].clip(-0.99, 0.99)
    return math.tanh(math.atanh(found) - 1 / math.sqrt(len(ours) - 3))


def _less(first: Array, second: Array, correlated: float) -> tuple[float, float]:
    """The interval of a difference, from the margins of its two terms (Zou and Donner, 2008)."""
    ours, theirs = np.diff(first), np.diff(second)[::-1]
    below, above = np.sqrt(ours**2 + theirs**2 - 2 * correlated * ours * theirs)
    return float(first[1] - second[1] - below), float(first[1] - second[1] + above)


def difference_interval(first: Estimate, second: Estimate) -> tuple[float, float] | None:
    return _less(_ends(first), _ends(second), 0) if first.ci or second.ci else None


def share_interval(part: Estimate, rest: Estimate, correlated: float) -> tuple[float, float] | None:
    """Of part / (part + rest)."""
    if not (part.ci and rest.ci):
        return None
    low, high = scipy.special.expit(_less(np.log(_ends(part)), np.log(_ends(rest)), correlated))
    return float(low), float(high)
