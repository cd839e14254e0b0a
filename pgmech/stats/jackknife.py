"""The delete-one jackknife: a standard error for any statistic of independent units, such as replicas."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from pgmech.stats.estimate import TOLERANCE, Array, Estimate, Mask, checked
from pgmech.stats.skew import skewed_interval


def jackknife_se(deleted: ArrayLike, present: Mask | None = None) -> Array:
    """The standard error of a statistic: √(n − 1) times the spread of its n delete-one values.

    `deleted[k, ...]` is the statistic with unit k left out, NaN or masked where that is undefined.
    `present`, of the same shape, says which units took part in each entry; by default all did. The result
    lacks the first axis. It is NaN where fewer than two units took part, or where one's value is undefined.

    >>> values = np.array([1.0, 2.0, 6.0])
    >>> means_without_one = (values.sum() - values) / 2
    >>> print(f"{jackknife_se(means_without_one):.4f} {values.std(ddof=1) / np.sqrt(3):.4f}")
    1.5275 1.5275
    """
    if present is None:
        present = np.ones(np.shape(deleted), np.bool_)
    count = present.sum(0)
    n = np.where(count > 1, count, np.nan)
    values = np.where(present, np.ma.filled(deleted, np.nan), 0.0)
    deviations = np.where(present, values - values.sum(0) / n, 0.0)
    spread = np.sqrt((deviations**2).sum(0) / n)
    return np.asarray(np.sqrt(n - 1) * spread)


def jackknife(value: float, deleted: ArrayLike, *, no_value: str, no_error: str) -> Estimate:
    """A statistic with the error and interval that its delete-one values give. NaN stands for undefined.

    Values that do not differ give no interval.
    """
    values = np.asarray(deleted, np.float64)
    found = checked(value, jackknife_se(values), no_value=no_value, no_error=no_error)
    if found.se is None or found.se <= TOLERANCE * abs(value):
        return found
    return replace(found, ci=skewed_interval(float(value), found.se, -values))


def grouped_jackknife(statistic: Callable[[Mask], float], units: ArrayLike, groups: int = 50) -> Estimate:
    """A statistic of some observations, with the error and interval from leaving out one unit at a time.

    `units` names the unit (a seed, say) that each observation belongs to. `statistic` takes a mask of the
    observations to keep, and returns NaN where it is undefined. If there are more units than `groups`, they
    are dealt into that many groups, and a group is left out at a time.
    """
    group = np.unique(units, return_inverse=True)[1] % groups
    if not len(group):
        return Estimate(None, reason="there is no observation")
    count = int(group.max()) + 1
    deleted = [statistic(group != k) for k in range(count)] if count > 1 else [np.nan]
    return jackknife(
        statistic(np.ones(len(group), np.bool_)),
        deleted,
        no_value="the observations do not vary",
        no_error="needs more seeds",
    )
