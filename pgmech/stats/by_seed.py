"""Rates, durations and shares of events that come several to a seed, with the seed as the unit.

One replica's events are not independent, and neither are two arms' replicas of one seed. So an error comes
from leaving out a seed with all that belongs to it. Arrays are `[seed]`, and hold 0 for a
seed that an arm lacks. A statistic is a function from weights `[draw, seed]` to its value in each draw.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import scipy

from pgmech.stats.estimate import TOLERANCE, Array, Estimate, Indices, Mask, checked
from pgmech.stats.intervals import (
    difference_of,
    effective_trials,
    mean_of,
    paired_correlation,
    poisson_rate,
    skewed_interval,
    skewed_p,
    student_over_normal,
    wilson,
)
from pgmech.stats.resampling import jackknife_se

Statistic = Callable[[Array], Array]

FEW_SEEDS = 4  # With events from fewer seeds than this, their spread says too little.
_MOST_GROUPS = 500  # Past this many seeds, they are left out in groups.
_TAIL = 0.025


def _leaving_out(statistic: Statistic, present: Mask) -> tuple[Any, Array]:
    """The statistic over the seeds that are `present`, and its values without each of them."""
    n_groups = max(min(int(present.sum()), _MOST_GROUPS), 1)
    group = (present.cumsum() - 1) % n_groups
    without = present & (group != np.arange(n_groups)[:, None])  # [group left out, seed]
    with np.errstate(divide="ignore", invalid="ignore"):
        values = statistic(np.vstack([present, without]).astype(np.float64))
    return values[0], values[1:]


def _tested(
    statistic: Statistic, present: Mask, seeds: float, least_error: float = 0.0
) -> tuple[Estimate, float | None]:
    """As `jackknifed`, and the two-sided p-value for the statistic being 0."""
    value, deleted = _leaving_out(statistic, present)
    with np.errstate(invalid="ignore"):
        error = jackknife_se(deleted) if seeds > 1 else np.nan
    found = checked(value, error, no_value="there is nothing to measure", no_error="needs more seeds")
    if found.value is None or found.se is None:
        return found, None
    if found.se <= TOLERANCE * max(abs(value), 1):
        return Estimate(found.value, reason="the seeds do not differ"), None
    longer = max(student_over_normal(max(seeds, 2)) / student_over_normal(len(deleted)), 1)
    widened = max(found.se, least_error) * longer
    interval = skewed_interval(found.value, widened, -deleted)
    return Estimate(found.value, found.se, interval), skewed_p(found.value, widened, -deleted)


def jackknifed(statistic: Statistic, present: Mask, seeds: float = math.inf) -> Estimate:
    """The statistic over the seeds that are `present`, with the jackknife's interval.

    If its error rests mostly on fewer `seeds`, such as the smaller of two arms, Student's t is theirs.
    """
    return _tested(statistic, present, seeds)[0]


@dataclass(frozen=True)
class Events:
    """Each seed's number of events, and its time at risk."""

    counts: Array
    exposure: Array

    def log_rate(self, weights: Array) -> Array:
        return np.asarray(np.log(weights @ self.counts / (weights @ self.exposure)))

    @property
    def n_clumps(self) -> float:
        """How many seeds with equally many events would weigh as these do (Kish's effective number)."""
        return float(self.counts.sum()) / _clump_size(self.counts)

    @property
    def least_error(self) -> float:
        """Of the log rate: that of one event. A few seeds may by luck all have equally many."""
        return 1 / float(self.counts.sum())

    @property
    def is_sparse(self) -> bool:
        return bool(np.count_nonzero(self.counts) < FEW_SEEDS)

    @property
    def rate(self) -> Estimate:
        """Events per time at risk. Where they are sparse, the interval is Garwood's, for clumps of them."""
        total, exposure = float(self.counts.sum()), float(self.exposure.sum())
        if not self.is_sparse:
            found, _ = _tested(self.log_rate, self.exposure > 0, math.inf, self.least_error)
            if found.ci:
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
        seeds = min(int(np.count_nonzero(one.exposure)) for one in (arm, baseline))
        least = max(arm.least_error, baseline.least_error)
        found, p = _tested(lambda kept: arm.log_rate(kept) - baseline.log_rate(kept), present, seeds, least)
        if found.ci and found.value is not None:
            return Estimate(math.exp(found.value), ci=_exponential(found)), p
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


def _mid_p(level: Any, successes: Array, failures: Array) -> Array:
    """The chance of more successes if each trial succeeds with chance `level`, and half that of as many.

    The counts need not be whole.
    """
    as_many = scipy.special.betainc(np.maximum(successes, TOLERANCE), failures + 1, level)
    more = scipy.special.betainc(successes + 1, np.maximum(failures, TOLERANCE), level)
    return np.asarray((as_many + more) / 2)


@dataclass(frozen=True)
class Survival:
    """The Kaplan–Meier share of waits that last longer than each time, from 0 on.

    Each share is as certain as one out of so many independent `trials`, and has that one's mid-p interval.
    """

    times: Array
    share: Array
    trials: Array

    @property
    def _counts(self) -> tuple[Array, Array]:
        return self.share * self.trials, (1 - self.share) * self.trials

    @cached_property
    def band(self) -> tuple[Array, Array]:
        """The lower and the upper ends of the shares' intervals."""
        from scipy.optimize.elementwise import find_root  # A slow import, which training does without.

        def least(successes: Array, failures: Array) -> Array:
            root = find_root(lambda *given: _mid_p(*given) - _TAIL, (0.0, 1.0), args=(successes, failures))
            return np.where(successes > 0, root.x, 0)

        longer, shorter = self._counts
        return least(longer, shorter), 1 - least(shorter, longer)

    @property
    def median(self) -> Estimate:
        """The time at which the share falls to one half. The interval is where the band's edges do."""

        def first(chosen: Mask) -> float | None:
            return float(self.times[chosen][0]) if chosen.any() else None

        tail, value = _mid_p(0.5, *self._counts), first(self.share <= 0.5 + TOLERANCE)
        low = first(tail >= _TAIL)
        interval = float(self.times[-1]) if low is None else low, first(tail > 1 - _TAIL)
        return Estimate(value, ci=interval, reason="most outlast their runs" if value is None else None)


@dataclass(frozen=True)
class Waits:
    """Waiting times, any number for each seed. One that is `censored` is only known to last longer."""

    seed: Indices  # Each one's place among the seeds.
    times: Array
    censored: Mask

    def _life_table(self, weights: Array) -> tuple[Array, Array, Array]:
        """The distinct times and 0; and `[draw, time]`, how many waits last that long, and how many end."""
        times = np.union1d(0, self.times)
        column = np.searchsorted(times, self.times) + len(times) * self.censored
        entries = np.ones(len(column)), (column, self.seed)
        counts = (scipy.sparse.coo_array(entries, (2 * len(times), weights.shape[1])) @ weights.T).T
        ended, censored = np.split(counts, 2, axis=1)
        return times, (ended + censored)[:, ::-1].cumsum(1)[:, ::-1], ended

    def shares(self, weights: Array) -> tuple[Array, Array]:
        """The distinct times and 0, and the Kaplan–Meier share `[draw, time]` that lasts longer than each."""
        times, waiting, ended = self._life_table(weights)
        shares = np.cumprod(1 - ended / np.maximum(waiting, 1), 1)
        return times, np.where(waiting[:, :1] > 0, shares, np.nan)

    @cached_property
    def survival(self) -> Survival | None:
        """None if there is no wait.

        Independent waits would count as the number of trials that gives Greenwood's variance. Several from
        one seed count as fewer: as many as give the jackknife's error over seeds, and at least one a clump.
        """
        if not len(self.times):
            return None
        per_seed = np.bincount(self.seed).astype(np.float64)
        times, [waiting], [ended] = self._life_table(np.ones((1, len(per_seed))))
        share = np.cumprod(1 - ended / waiting)
        with np.errstate(divide="ignore", invalid="ignore"):
            greenwood = (1 - share) / (share * np.cumsum(ended / (waiting * (waiting - ended))))
        trials = np.where((share > 0) & (share < 1), greenwood, waiting / np.r_[1, share[:-1]])
        if per_seed.max() == 1:
            return Survival(times, share, trials)
        _, deleted = _leaving_out(lambda weights: self.shares(weights)[1], per_seed > 0)
        error, least = jackknife_se(deleted), trials / _clump_size(per_seed)
        return Survival(times, share, effective_trials(share, error, len(deleted), least, trials))

    @property
    def median(self) -> Estimate:
        return self.survival.median if self.survival else Estimate(None, reason="there is none")

    @property
    def known_until(self) -> float:
        """The time past which the share is unknown. There is none if the longest wait was seen to end."""
        longest = self.times.max()
        return float(longest) if self.censored[self.times == longest].any() else math.inf

    def restricted_mean(self, weights: Array, horizon: float) -> Array:
        """The mean wait, with any longer one cut to `horizon`: the area under the curve."""
        times, shares = self.shares(weights)
        return np.asarray(shares @ np.diff(np.minimum(np.r_[times, horizon], horizon)))


@dataclass(frozen=True)
class Shares:
    """Each seed's share of successes in `trials` trials."""

    shares: Array
    present: Mask
    trials: int = 1

    @cached_property
    def size(self) -> float:
        """How many independent trials would give the same error: at least one a seed, and at most all."""
        own = self.shares[self.present]
        error = mean_of(own).se or 0.0
        return float(effective_trials(own.mean(), error, len(own), len(own), len(own) * self.trials))

    @cached_property
    def mean(self) -> Estimate:
        """With Wilson's interval."""
        mean = float(self.shares[self.present].mean())
        return Estimate(mean, ci=wilson(mean * self.size, self.size))


def share_difference(arm: Shares, baseline: Shares) -> tuple[Estimate, float]:
    """The arm's mean share less the baseline's, and the two-sided p-value for equal shares.

    The interval is Newcombe's for pairs. It leaves out 0 too readily for a handful of seeds, so the test is
    the score test, with half of Yates's correction. That is close to Barnard's exact one. Both allow for the
    correlation between the two shares of a seed.
    """
    both = arm.present & baseline.present
    pairs = arm.shares[both], baseline.shares[both]
    overlap = both.sum() / math.sqrt(arm.present.sum() * baseline.present.sum())
    found = difference_of(arm.mean, baseline.mean, pairs, overlap)
    assert found.value is not None and arm.mean.value is not None and baseline.mean.value is not None
    pooled = (arm.mean.value * arm.size + baseline.mean.value * baseline.size) / (arm.size + baseline.size)
    step = 1 / arm.size + 1 / baseline.size
    variance = pooled * (1 - pooled) * step * (1 - overlap * paired_correlation(*pairs))
    excess = abs(found.value) - step / 4
    return found, float(2 * scipy.special.ndtr(-excess / math.sqrt(variance))) if excess > 0 else 1.0
