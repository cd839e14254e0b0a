"""Curves averaged over replicas, with standard errors.

The evaluations of one run are correlated, so every error comes from the spread between replicas. An undefined
entry is masked: a mean over no replica, or an error from too few.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pgmech.stats.estimate import Estimate, checked
from pgmech.stats.jackknife import jackknife, jackknife_se

Masked = Any  # A `numpy.ma.MaskedArray` of float64, most of whose functions have no types.


@dataclass(frozen=True)
class Mean:
    """The counterpart of `Estimate` for a whole curve: three arrays of one shape.

    >>> curve = replica_mean(masked([[1.0, 5.0], [3.0, np.nan]]))
    >>> first = curve[0].estimate()
    >>> first.value, first.se, [round(end, 1) for end in first.ci]
    (2.0, 1.0, [-10.7, 14.7])
    >>> curve[1].estimate()
    Estimate(value=5.0, se=None, ci=None, reason='needs more replicas')
    """

    value: Masked
    se: Masked
    n: NDArray[np.int_]  # How many replicas contribute to each value.
    deleted: Masked = None  # `[..., replica]`: the value without each of those. An interval needs it.

    def __getitem__(self, index: Any) -> "Mean":
        deleted = None if self.deleted is None else self.deleted[index]
        return Mean(self.value[index], self.se[index], self.n[index], deleted)

    def estimate(self) -> Estimate:
        """A single value as an `Estimate`. Index a curve first, to choose the point."""
        value, se = (float(np.ma.filled(part, np.nan)) for part in (self.value, self.se))
        reasons = {"no_value": "no replica has a value", "no_error": "needs more replicas"}
        if self.deleted is None or math.isnan(se):
            return checked(value, se, **reasons)
        return jackknife(value, self.deleted.compressed(), **reasons)


def masked(values: ArrayLike, defined: ArrayLike | None = None) -> Masked:
    """The values, masked except where `defined`. By default those that are not finite are masked."""
    if defined is None:
        defined = np.isfinite(values)
    return np.ma.MaskedArray(np.where(defined, values, 0.0), np.logical_not(defined))


def ratio(top: Any, bottom: Any) -> Masked:
    """`top / bottom`, masked where `bottom` is not positive."""
    return masked(top / np.where(bottom > 0, bottom, 1), bottom > 0)


def pooled_mean(sums: ArrayLike, counts: ArrayLike, *, shared_by: int = 1) -> Mean:
    """The mean of all replicas' observations together, with its jackknife error over replicas.

    `sums` and `counts` are each replica's sum and number of observations, `[replica, ...]`. For observations
    of pairs, `shared_by` is 2: each is in the sums of both replicas, and is left out with either of them.
    """
    sums, counts = np.asarray(sums, np.float64), np.asarray(counts)
    total, count, present = sums.sum(0), counts.sum(0), counts > 0
    deleted = ratio(total - shared_by * sums, count - shared_by * counts)
    by_replica = masked(np.moveaxis(deleted.filled(0), 0, -1), np.moveaxis(present, 0, -1))
    return Mean(ratio(total, count), masked(jackknife_se(deleted, present)), present.sum(0), by_replica)


def replica_mean(values: Masked) -> Mean:
    """The mean of `[replica, ...]` over replicas. Its error equals the sample deviation over √n."""
    return pooled_mean(np.ma.filled(values, 0), ~np.ma.getmaskarray(values))
