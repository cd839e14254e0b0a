"""Waiting times, of which some outlast their runs: Kaplan–Meier curves, with the seed as the unit."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import scipy

from pgmech.stats.estimate import TOLERANCE, Array, Estimate, Indices, Mask
from pgmech.stats.intervals import clump_size, effective_trials
from pgmech.stats.resampling import jackknife_se, leaving_out

_TAIL = 0.025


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
            """It is 0 without a success, where a search would take a thousand steps to say so."""
            ends, some = np.zeros(len(successes)), successes > 0
            counts = successes[some], failures[some]
            ends[some] = find_root(lambda *given: _mid_p(*given) - _TAIL, (0.0, 1.0), args=counts).x
            return ends

        longer, shorter = self._counts
        return least(longer, shorter), 1 - least(shorter, longer)

    def columns(self) -> dict[str, Any]:
        """Of a table with a row for each time."""
        return {"longer": self.share, "longer_ci": list(zip(*self.band, strict=True))}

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

    seed: Indices
    times: Array
    censored: Mask

    @cached_property
    def _steps(self) -> tuple[Array, Indices]:
        """The distinct times and 0, and each wait's place among them."""
        times = np.union1d(0, self.times)
        return times, np.searchsorted(times, self.times)

    def _life_table(self, kept: Mask) -> tuple[Indices, Indices]:
        """At each of the distinct times, how many of the `kept` waits last that long, and how many end."""
        times, place = self._steps
        leaving = np.bincount(place[kept], minlength=len(times))
        ended = np.bincount(place[kept & ~self.censored], minlength=len(times))
        return leaving[::-1].cumsum()[::-1], ended

    def shares(self, kept: Mask) -> Array:
        """The Kaplan–Meier share of the `kept` waits that last longer than each of the distinct times."""
        waiting, ended = self._life_table(kept)
        if not waiting[0]:
            return np.full(len(waiting), np.nan)
        return np.cumprod(1 - ended / np.maximum(waiting, 1), dtype=np.float64)

    def restricted_mean(self, kept: Mask, horizon: float) -> float:
        """The mean of the `kept` waits, with any longer one cut to `horizon`: the area under their curve."""
        ends = np.minimum(np.append(self._steps[0], horizon), horizon)
        return float(self.shares(kept) @ (ends[1:] - ends[:-1]))

    @property
    def known_until(self) -> float:
        """The time past which the share is unknown. There is none if the longest wait was seen to end."""
        longest = self.times.max()
        return float(longest) if self.censored[self.times == longest].any() else math.inf

    @cached_property
    def survival(self) -> Survival | None:
        """None if there is no wait.

        Independent waits would count as the number of trials that gives Greenwood's variance. Several from
        one seed count as fewer: as many as give the jackknife's error over seeds, and at least one a clump.
        """
        if not len(self.times):
            return None
        times, everything = self._steps[0], np.ones(len(self.times), np.bool_)
        (waiting, ended), share = self._life_table(everything), self.shares(everything)
        with np.errstate(divide="ignore", invalid="ignore"):
            greenwood = (1 - share) / (share * np.cumsum(ended / (waiting * (waiting - ended))))
        trials = np.where((share > 0) & (share < 1), greenwood, waiting / np.r_[1, share[:-1]])
        per_seed = np.unique(self.seed, return_counts=True)[1]
        if per_seed.max() == 1:
            return Survival(times, share, trials)
        _, deleted = leaving_out(self.shares, self.seed)
        error, least = jackknife_se(deleted), trials / clump_size(per_seed)
        return Survival(times, share, effective_trials(share, error, len(deleted), least, trials))

    @property
    def estimate(self) -> Estimate:
        """The median."""
        return self.survival.median if self.survival else Estimate(None, reason="there is none")
