"""What is measured in an arm of an experiment, and how that differs from the baseline's.

A measure holds observations, each with its `seed`, and gives an `estimate`. It is one of four kinds:

    Means     numbers, such as the depths of retreats        their mean
    Shares    successes in trials, such as learning          the mean share
    Events    counts in a time at risk                       the rate
    Waits     waiting times, some of them cut short          the median

One replica's observations are not independent, and neither are two arms' replicas of one seed. So
`difference` takes its error from leaving out each seed with all that belongs to it in both arms. That pairs
the arms as far as they share seeds, and holds whether or not a seed's replicas are alike. Shares, and events
that few seeds have, often tie in all seeds, which would leave no error. They are compared as counts instead.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import scipy

from pgmech.stats.estimate import Array, Estimate, Indices, Interval, Mask
from pgmech.stats.intervals import clump_size, effective_trials, holm, mean_of, poisson_rate, wilson
from pgmech.stats.resampling import jackknife_test
from pgmech.stats.survival import Waits

FEW_SEEDS = 4  # With events from fewer seeds than this, their spread says too little.


@dataclass(frozen=True)
class Means:
    """Numbers between `least` and `most`, any count of them for each seed."""

    seed: Indices
    values: Array
    least: float = -math.inf
    most: float = math.inf
    clumped: bool = False  # Whether chance decides how many a seed has, so that a few may have most.

    @property
    def n_seeds(self) -> float:
        """If they are clumped, how many seeds with equally many would weigh the same (Kish's number)."""
        per_seed = np.unique(self.seed, return_counts=True)[1]
        return len(self.seed) / clump_size(per_seed) if self.clumped else len(per_seed)

    @property
    def scale(self) -> float:
        return float(np.abs(self.values).max(initial=0))

    @cached_property
    def estimate(self) -> Estimate:
        def mean(kept: Mask) -> float:
            return float(self.values[kept].sum() / kept.sum())

        found, _ = jackknife_test(mean, self.seed, scale=self.scale, carried_by=self.n_seeds)
        return found.within(self.least, self.most)


@dataclass(frozen=True)
class Shares:
    """Each seed's share of successes in `trials` trials."""

    seed: Indices
    shares: Array
    trials: int = 1

    @cached_property
    def size(self) -> float:
        """How many independent trials would give the same error: at least one a seed, and at most all."""
        count, error = len(self.shares), mean_of(self.shares).se or 0.0
        return float(effective_trials(self.shares.mean(), error, count, count, count * self.trials))

    @cached_property
    def estimate(self) -> Estimate:
        """With Wilson's interval."""
        mean = float(self.shares.mean())
        return Estimate(mean, ci=wilson(mean * self.size, self.size))


@dataclass(frozen=True)
class Events:
    """The number of events and the time at risk, of each seed that was at risk."""

    seed: Indices
    counts: Array
    exposure: Array

    def log_rate(self, kept: Mask) -> float:
        """Its errors are relative ones of the rate, so their scale is 1 in any unit of time."""
        return float(np.log(kept @ self.counts / (kept @ self.exposure)))

    @property
    def least_error(self) -> float:
        """Of the log rate: that of one event. A few seeds may by luck all have equally many."""
        return 1 / float(self.counts.sum())

    @property
    def is_sparse(self) -> bool:
        return bool(np.count_nonzero(self.counts) < FEW_SEEDS)

    @cached_property
    def estimate(self) -> Estimate:
        """Where events are sparse, the interval is Garwood's, for clumps of them."""
        total, exposure = float(self.counts.sum()), float(self.exposure.sum())
        if not self.is_sparse:
            log, _ = jackknife_test(self.log_rate, self.seed, scale=1, least_error=self.least_error)
            if log.ci:
                return Estimate(total / exposure, ci=_exponential(log.ci))
        size = clump_size(self.counts)
        return poisson_rate(total / size, exposure / size)


Measure = Means | Shares | Events | Waits


@dataclass(frozen=True)
class Difference(Estimate):
    """The arm's value less the baseline's. Of two rates, it is the arm's over the baseline's."""

    p: float | None = None  # Two-sided, for equal arms.
    p_adjusted: float | None = None  # For the number of comparisons; see `adjusted`.
    n_pairs: int = 0  # The seeds that have observations in both.
    horizon: float | None = None  # Of waits: the time that they are cut to.


def difference(arm: Measure, baseline: Measure) -> Difference:
    """The paired comparison of two measures of one kind.

    >>> seeds = np.arange(4)
    >>> found = difference(Means(seeds, np.array([2.0, 5, 7, 12])), Means(seeds, np.array([1.0, 3, 5, 9])))
    >>> found.value, [round(end, 1) for end in found.ci], round(found.p, 3), found.n_pairs
    (2.0, [0.7, 3.3], 0.016, 4)
    """
    match arm, baseline:
        case Means(), Means():
            found = _of_means(arm, baseline)
        case Shares(), Shares():
            found = _of_shares(arm, baseline)
        case Events(), Events():
            found = _of_rates(arm, baseline)
        case Waits(), Waits():
            found = _of_waits(arm, baseline)
        case _:
            raise TypeError(f"{type(arm).__name__} can't be compared with {type(baseline).__name__}.")
    return replace(found, n_pairs=len(np.intersect1d(arm.seed, baseline.seed)))


def adjusted(differences: Sequence[Difference]) -> list[Difference]:
    """With `p_adjusted`, by Holm's method."""
    p_values = holm([one.p for one in differences])
    return [replace(one, p_adjusted=p) for one, p in zip(differences, p_values, strict=True)]


def _by_seed(
    statistic: Callable[[Mask, Mask], float],
    arm: Measure,
    baseline: Measure,
    *,
    scale: float,
    carried_by: float,
    least_error: float = 0.0,
) -> Difference:
    """The jackknife of a statistic that takes the observations to keep of the arm, and of the baseline."""
    count = len(arm.seed)
    if not (count and len(baseline.seed)):
        return Difference(None, reason="one of the two has nothing to measure")
    found, p = jackknife_test(
        lambda kept: statistic(kept[:count], kept[count:]),
        np.concatenate([arm.seed, baseline.seed]),
        scale=scale,
        carried_by=carried_by,
        least_error=least_error,
    )
    if found.ci is None:
        return Difference(found.value, reason=found.reason or "the seeds do not differ")
    return Difference(found.value, found.se, found.ci, p=p)


def _of_means(arm: Means, baseline: Means) -> Difference:
    def statistic(ours: Mask, theirs: Mask) -> float:
        # Over one denominator, so that whole numbers are rounded only once.
        n, m = ours.sum(), theirs.sum()
        return float((arm.values[ours].sum() * m - baseline.values[theirs].sum() * n) / (n * m))

    scale, n_seeds = max(arm.scale, baseline.scale), min(arm.n_seeds, baseline.n_seeds)
    found = _by_seed(statistic, arm, baseline, scale=scale, carried_by=n_seeds)
    return found.within(arm.least - baseline.most, arm.most - baseline.least)


def _of_waits(arm: Waits, baseline: Waits) -> Difference:
    """Of the mean waits, cut to the longest time that both arms show."""
    if not (len(arm.times) and len(baseline.times)):
        return Difference(None, reason="one of the two has no such wait")
    horizon = float(min(arm.known_until, baseline.known_until, max(arm.times.max(), baseline.times.max())))

    def statistic(ours: Mask, theirs: Mask) -> float:
        return arm.restricted_mean(ours, horizon) - baseline.restricted_mean(theirs, horizon)

    n_seeds = min(len(np.unique(one.seed)) for one in (arm, baseline))
    found = _by_seed(statistic, arm, baseline, scale=horizon, carried_by=n_seeds)
    return replace(found.within(-horizon, horizon), horizon=horizon)


def _of_rates(arm: Events, baseline: Events) -> Difference:
    for who, events in (("the arm", arm), ("the baseline", baseline)):
        if not len(events.seed):
            return Difference(None, reason=f"{who} has no time at risk")
    if not (arm.counts.any() or baseline.counts.any()):
        return Difference(None, reason="neither has an event")
    if not (arm.is_sparse or baseline.is_sparse):
        log = _by_seed(
            lambda ours, theirs: arm.log_rate(ours) - baseline.log_rate(theirs),
            arm,
            baseline,
            scale=1,
            carried_by=min(len(arm.seed), len(baseline.seed)),
            least_error=max(arm.least_error, baseline.least_error),
        )
        if log.ci and log.value is not None:
            return Difference(math.exp(log.value), ci=_exponential(log.ci), p=log.p)
    return _conditional_ratio(arm, baseline)


def _exponential(interval: Interval) -> tuple[float, float]:
    low, high = interval
    assert low is not None and high is not None
    return math.exp(low), math.exp(high)


def _conditional_ratio(arm: Events, baseline: Events) -> Difference:
    """Given their total, the arm's share of the clumps is binomial.

    Its interval is Jeffreys's or, where one of the two has none, Clopper and Pearson's.
    """
    size = max(clump_size(arm.counts), clump_size(baseline.counts))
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
        return Difference(None, ci=interval, reason="the baseline has no event", p=p)
    return Difference(ours / theirs / odds, ci=interval, p=p)


def _of_shares(arm: Shares, baseline: Shares) -> Difference:
    """The interval joins the two Wilson intervals: method 10 of Newcombe (1998), for paired data.

    It leaves out 0 too readily for a handful of seeds, so the test is the score test, with the difference
    reduced by half a trial of the smaller arm. For equal arms that is half of Yates's correction, and close
    to Barnard's exact test.
    """
    (ours, our_low, our_high), (theirs, their_low, their_high) = (
        np.array([one.value, *(one.ci or ())]).tolist() for one in (arm.estimate, baseline.estimate)
    )
    value, correlation = ours - theirs, _correlation(arm, baseline)

    def margin(first: float, second: float) -> float:
        return math.sqrt(max(first**2 + second**2 - 2 * correlation * first * second, 0))

    below, above = margin(ours - our_low, their_high - theirs), margin(our_high - ours, theirs - their_low)
    pooled = (ours * arm.size + theirs * baseline.size) / (arm.size + baseline.size)
    variance = pooled * (1 - pooled) * (1 / arm.size + 1 / baseline.size) * (1 - correlation)
    excess = abs(value) - 1 / (2 * min(arm.size, baseline.size))
    p = float(2 * scipy.special.ndtr(-excess / math.sqrt(variance))) if excess > 0 else 1.0
    return Difference(value, ci=(value - below, value + above), p=p)


def _correlation(arm: Shares, baseline: Shares) -> float:
    """Of the two mean shares, through the seeds that are in both.

    It has Newcombe's correction for continuity, which keeps equal outcomes from an interval of width 0.
    """
    both, in_arm, in_baseline = np.intersect1d(arm.seed, baseline.seed, return_indices=True)
    ours, theirs = arm.shares[in_arm], baseline.shares[in_baseline]
    if not (len(both) and np.ptp(ours) and np.ptp(theirs)):
        return 0.0
    covariance = np.mean((ours - ours.mean()) * (theirs - theirs.mean()))
    if covariance > 0:
        covariance = max(covariance - 1 / (2 * len(both)), 0)
    overlap = len(both) / math.sqrt(len(arm.seed) * len(baseline.seed))
    return float(covariance / (ours.std() * theirs.std())) * overlap
