"""Rates, durations and shares of events that come several to a seed, with the seed as the unit.

One replica's events are not independent, and neither are two arms' replicas of one seed. So an error comes
from leaving out, or resampling, a seed with all that belongs to it. Arrays are `[seed]`, and hold 0 for a
seed that an arm lacks. A statistic is a function from weights `[draw, seed]` to its value in each draw.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import scipy

from pgmech.stats.bootstrap import bootstrap_weights, percentile_interval
from pgmech.stats.estimate import TOLERANCE, Array, Estimate, Indices, Mask, checked
from pgmech.stats.intervals import poisson_rate, student, wilson
from pgmech.stats.jackknife import jackknife_se

Statistic = Callable[[Array], Array]

FEW_SEEDS = 4  # With events from fewer seeds than this, their spread says too little.
_MOST_GROUPS = 500  # Past this many seeds, they are left out in groups.
_DRAWS = 1000


def jackknifed(statistic: Statistic, present: Mask) -> Estimate:
    """The statistic over the seeds that are `present`, with Student's interval from the jackknife."""
    groups = min(int(present.sum()), _MOST_GROUPS)
    kept = present & ((present.cumsum() - 1) % max(groups, 1) != np.arange(-1, groups)[:, None])
    with np.errstate(divide="ignore", invalid="ignore"):
        value, *deleted = statistic(kept.astype(np.float64)).tolist()
        error = jackknife_se(deleted or [np.nan])
    found = checked(value, error, no_value="there is nothing to measure", no_error="needs more seeds")
    if found.se is None:
        return found
    if found.se <= TOLERANCE * max(abs(value), 1):
        return Estimate(value, reason="the seeds do not differ")
    return Estimate(value, found.se, student(value, found.se, groups - 1))


@dataclass(frozen=True)
class Events:
    """Each seed's number of events, and its time at risk."""

    counts: Array
    exposure: Array

    def log_rate(self, weights: Array) -> Array:
        return np.asarray(np.log(weights @ self.counts / (weights @ self.exposure)))

    @property
    def is_sparse(self) -> bool:
        return bool(np.count_nonzero(self.counts) < FEW_SEEDS)

    @property
    def rate(self) -> Estimate:
        """Events per time at risk. Where they are sparse, the interval is Garwood's, for clumps of them."""
        total, exposure = float(self.counts.sum()), float(self.exposure.sum())
        if not self.is_sparse and (found := jackknifed(self.log_rate, self.exposure > 0)).se:
            return Estimate(total / exposure, ci=_exponential(found))
        size = _clump_size(self.counts)
        return poisson_rate(total / size, exposure / size)


def _exponential(log: Estimate) -> tuple[float, float]:
    assert log.ci and log.ci[0] is not None and log.ci[1] is not None
    return math.exp(log.ci[0]), math.exp(log.ci[1])


def _clump_size(counts: Array) -> float:
    """How many events a typical one's seed has. Coming in such clumps multiplies a count's variance by it."""
    return float(counts @ counts / counts.sum()) if counts.any() else 1.0


def rate_ratio(arm: Events, baseline: Events) -> tuple[Estimate, float | None]:
    """The arm's rate over the baseline's, and the two-sided p-value for equal rates."""
    for who, events in (("the arm", arm), ("the baseline", baseline)):
        if not events.exposure.any():
            return Estimate(None, reason=f"{who} has no time at risk"), None
    if not (arm.counts.any() or baseline.counts.any()):
        return Estimate(None, reason="neither has an event"), None
    if not (arm.is_sparse or baseline.is_sparse):
        present = (arm.exposure > 0) | (baseline.exposure > 0)
        found = jackknifed(lambda weights: arm.log_rate(weights) - baseline.log_rate(weights), present)
        if found.se and found.value is not None:
            freedom = min(int(present.sum()), _MOST_GROUPS) - 1
            p = 2 * scipy.stats.t.sf(abs(found.value) / found.se, freedom)
            return Estimate(math.exp(found.value), ci=_exponential(found)), float(p)
    return _conditional_ratio(arm, baseline)


def _conditional_ratio(arm: Events, baseline: Events) -> tuple[Estimate, float]:
    """Given their total, the arm's share of the clumps is binomial.

    Its interval is Jeffreys's or, where one of the two has none, Clopper and Pearson's.
    """
    size = max(_clump_size(arm.counts), _clump_size(baseline.counts))
    ours, theirs = (float(one.counts.sum()) / size for one in (arm, baseline))
    odds = float(arm.exposure.sum() / baseline.exposure.sum())  # Of a clump being the arm's, at equal rates.
    beta, lower, upper = scipy.stats.betaprime, (ours, theirs + 1), (ours + 1, theirs)
    if ours and theirs:
        lower = upper = ours + 0.5, theirs + 0.5
    interval = (
        float(beta.ppf(0.025, *lower) / odds) if ours else 0.0,
        float(beta.ppf(0.975, *upper) / odds) if theirs else None,
    )
    p = min(
        1.0, 2 * float(min(beta.cdf(odds, *lower) if ours else 1, beta.sf(odds, *upper) if theirs else 1))
    )
    if not theirs:
        return Estimate(None, ci=interval, reason="the baseline has no event"), p
    return Estimate(ours / theirs / odds, ci=interval), p


@dataclass(frozen=True)
class Waits:
    """Waiting times, any number for each seed. One that is `censored` is only known to last longer."""

    seed: Indices  # Each one's place among the seeds.
    times: Array
    censored: Mask

    def survival(self, weights: Array) -> tuple[Array, Array]:
        """The distinct times, and the Kaplan–Meier share `[draw, time]` that lasts longer than each."""
        times, place = np.unique(self.times, return_inverse=True)

        def at_each_time(which: Mask) -> Array:
            entries = np.ones(which.sum()), (self.seed[which], place[which])
            return np.asarray(weights @ scipy.sparse.csr_array(entries, (weights.shape[1], len(times))))

        waiting = at_each_time(np.ones_like(self.censored))[:, ::-1].cumsum(1)[:, ::-1]
        shares = np.cumprod(1 - at_each_time(~self.censored) / np.maximum(waiting, 1), 1)
        return times, np.where(waiting[:, :1] > 0, shares, np.nan)

    @property
    def known_until(self) -> float:
        """The time past which the share is unknown. There is none if the longest wait was seen to end."""
        longest = self.times.max()
        return float(longest) if self.censored[self.times == longest].any() else math.inf

    def restricted_mean(self, weights: Array, horizon: float) -> Array:
        """The mean wait, with any longer one cut to `horizon`: the area under the curve."""
        times, shares = self.survival(weights)
        edges = np.minimum([*times, horizon], horizon)
        return np.asarray(edges[0] + shares @ np.diff(edges))

    def median_interval(self) -> tuple[float | None, float | None] | None:
        """From resampling the seeds that have a wait. An end is None where the waits outlast the runs."""
        seeds, places = np.unique(self.seed, return_inverse=True)
        if len(seeds) < FEW_SEEDS:
            return None
        weights = bootstrap_weights(len(seeds), _DRAWS, seed=0)
        times, shares = Waits(places, self.times, self.censored).survival(weights)
        medians = np.where(shares <= 0.5 + TOLERANCE, times, np.inf).min(1)
        low, high = (end if end < math.inf else None for end in percentile_interval(medians, discrete=True))
        return low, high


def mean_share(shares: Array, trials: int) -> Estimate:
    """The mean of seeds' shares, each of so many trials.

    Its interval is Wilson's, for as many independent trials as would give the same error (Kish's design
    effect). That is at least one for each seed, and at most all.
    """
    mean, count = float(shares.mean()), len(shares)
    variance = float(shares.var(ddof=1)) if count > 1 and np.ptp(shares) else 0.0
    each = min(max(mean * (1 - mean) / variance, 1), trials) if variance else 1
    return Estimate(mean, ci=wilson(mean * count * each, count * each))
