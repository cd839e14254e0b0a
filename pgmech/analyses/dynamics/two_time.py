"""Two-time overlaps (Sec. 4.2): the cosine between a replica's soft spins at t_w and at t_w + t.

t_w is the waiting time and t the lag. The outputs arrive a few evaluations at a time. To save memory, only
those that a later output will be compared with are kept.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pgmech.observables.choices import CLASSES
from pgmech.stats.estimate import TOLERANCE
from pgmech.stats.intervals import holm, skewed_p
from pgmech.stats.resampling import Masked, Mean, jackknife_se, masked, pooled_mean, replica_mean
from pgmech.thresholds import PAPER_THRESHOLDS, Thresholds

REGIMES = (*CLASSES, "memorization")


def regimes(accuracy: ArrayLike, thresholds: Thresholds = PAPER_THRESHOLDS) -> NDArray[np.intp]:
    """The endpoint class that the curve would have if it ended at each point, as an index into `REGIMES`."""
    high, low = np.asarray(accuracy) >= thresholds.reach, np.asarray(accuracy) < thresholds.fall
    reached = np.logical_or.accumulate(high)
    fell = np.logical_or.accumulate(reached & low)
    rules = {"never": ~reached, "stable": ~fell, "retreat": low, "recovery": high}
    return np.select(list(rules.values()), list(map(REGIMES.index, rules)), REGIMES.index("neither"))


def pooled_lags(times: NDArray[np.int64], depth: int) -> NDArray[np.int64]:
    """The lags at which C is averaged over waiting times.

    For evenly spaced times they are 0 to `depth` steps; otherwise 0, 1, 2, 5, 10, … steps. The last time is
    ignored in judging the spacing, since training may end between two regular evaluations.
    """
    steps = np.diff(times[:-1] if len(times) > 2 else times)
    step = int(np.gcd.reduce(steps)) or 1
    multiples = np.arange(depth + 1) if (steps == step).all() else np.array([0, *round_numbers()])
    return np.asarray(step * multiples[multiples <= (times[-1] - times[0]) // step], np.int64)


def round_numbers() -> list[int]:
    """1, 2, 5, 10, 20, 50, …"""
    return [digit * 10**power for power in range(10) for digit in (1, 2, 5)]


@dataclass(frozen=True)
class RegimeMemory:
    """C(t_w, t_w + t) by lag, pooled over every replica and t_w at which the replica is in one regime."""

    overlap: Mean
    pairs: NDArray[np.int_]  # How many pairs of times enter the mean at each lag.
    staying: Mean  # Only the pairs that are in the regime at t_w + t too.
    staying_pairs: NDArray[np.int_]
    cross: Mean  # One value: the cosine between two replicas that are in the regime at the same time.
    cross_pairs: int
    decay_lag: int | None  # The first lag at which `overlap` is at or below `cross`.
    decay_lag_ci: tuple[int | None, int | None] | None  # 95%; an end past the measured lags is None.


@dataclass(frozen=True)
class TwoTime:
    """The two-time overlaps on one window of positions. Times and lags are in updates."""

    times: NDArray[np.int64]
    waiting: NDArray[np.intp]  # Indices into `times`: the t_w that are compared with every later time.
    regimes: NDArray[np.intp]  # `[replica, time]`
    curves: Masked  # `[replica, waiting time, time]`
    cross: Mean  # `[time]`: the cosine between two replicas, whatever their regimes.
    lags: NDArray[np.int64]
    by_regime: dict[str, RegimeMemory]  # The regimes that occur.

    def curve(self, which: int, regime: str | None = None) -> Mean:
        """The mean C at each time, for t_w = `waiting[which]`. `regime` keeps the replicas in it at t_w."""
        then = self.regimes[:, self.waiting[which]]
        chosen = slice(None) if regime is None else then == REGIMES.index(regime)
        return replica_mean(self.curves[chosen, which])


class TwoTimeOverlaps:
    """Accumulates two-time overlaps. Call `add` until every time has been given, in order, then `result`.

    Each time is compared with the `depth` times before it, and with those whose indices are in `waiting`.
    `shared` says that the replicas have one training set, and only then are they compared with each other.
    """

    def __init__(
        self,
        times: ArrayLike,
        waiting: Sequence[int],
        windows: Mapping[str, slice],
        *,
        replicas: int,
        depth: int,
        shared: bool,
    ) -> None:
        self._times = np.asarray(times, np.int64)
        self._waiting, self._windows, self._depth, self._shared = list(waiting), windows, depth, shared
        self._lags = pooled_lags(self._times, depth)
        self._done = 0
        self._held: list[dict[int, NDArray[Any]]] = [{} for _ in range(replicas)]
        self._regimes = np.zeros((replicas, len(self._times)), np.intp)
        self._curves = np.full((len(windows), replicas, len(waiting), len(self._times)), np.nan)
        # The last axis of these three holds a sum of cosines and their count. Their other axes are:
        #   _own          [window, regime at t_w, all or only staying, replica, lag]
        #   _pairs        [window, regime, replica, replica]
        #   _with_others  [window, replica, time]
        self._own = np.zeros((len(windows), len(REGIMES), 2, replicas, len(self._lags), 2))
        self._pairs = np.zeros((len(windows), len(REGIMES), replicas, replicas, 2))
        self._with_others = np.zeros((len(windows), replicas, len(self._times), 2))

    def add(self, spins: Sequence[NDArray[Any]], regimes: ArrayLike) -> None:
        """Take the next times: each replica's spins `[time, input, position]`, regimes `[replica, time]`."""
        new = np.arange(self._done, self._done + len(spins[0]))
        self._regimes[:, new], self._done = regimes, self._done + len(new)
        for replica, (held, own) in enumerate(zip(self._held, spins, strict=True)):
            held |= {int(time): output.T.copy() for time, output in zip(new, own, strict=True)}
            self._add_own(replica, new)
        if self._shared:
            for time in new:
                self._add_pairs(int(time))
        for held in self._held:
            for stale in [old for old in held if old < self._done - self._depth and old not in self._waiting]:
                del held[stale]

    def _add_own(self, replica: int, new: NDArray[np.intp]) -> None:
        """Compare one replica's outputs at the `new` times with those that are kept from earlier."""
        held, states = self._held[replica], self._regimes[replica]
        old = np.array(list(held))
        lag = self._times[new] - self._times[old, None]
        pooled = np.isin(lag, self._lags) & (new - old[:, None] <= self._depth)
        for w, window in enumerate(self._windows.values()):
            cosines = _cosines([output[window] for output in held.values()], len(new))
            for which, time in enumerate(self._waiting):
                if time in held:
                    row = cosines[old == time][0]
                    self._curves[w, replica, which, new] = np.where(new >= time, row, np.nan)
            first, second = np.nonzero(pooled & np.isfinite(cosines))
            regime, place = states[old[first]], np.searchsorted(self._lags, lag[first, second])
            terms = np.stack([cosines[first, second], np.ones(len(first))], -1)
            stays = regime == states[new[second]]
            np.add.at(self._own[w, :, 0, replica], (regime, place), terms)
            np.add.at(self._own[w, :, 1, replica], (regime, place), terms * stays[:, None])

    def _add_pairs(self, time: int) -> None:
        """Compare all replicas with each other at one time."""
        states = self._regimes[:, time]
        for w, window in enumerate(self._windows.values()):
            cosines = _cosines([held[time][window] for held in self._held], len(self._held))
            np.fill_diagonal(cosines, np.nan)
            terms = np.stack([np.nan_to_num(cosines), np.isfinite(cosines)], -1)
            self._with_others[w, :, time] = terms.sum(1)
            for regime in np.unique(states):
                self._pairs[w, regime] += terms * np.outer(states == regime, states == regime)[..., None]

    def sums(self) -> dict[str, NDArray[Any]]:
        """All that `result` reads. Filling these arrays in place stands for having called `add`."""
        names = ("regimes", "curves", "own", "pairs", "with_others")
        return {name: getattr(self, f"_{name}") for name in names}

    def result(self) -> dict[str, TwoTime]:
        return {
            name: TwoTime(
                self._times,
                np.array(self._waiting, np.intp),
                self._regimes,
                masked(self._curves[w]),
                _mean(self._with_others[w], shared_by=2),
                self._lags,
                {
                    REGIMES[regime]: regime_memory(self._lags, self._own[w, regime], self._pairs[w, regime])
                    for regime in np.unique(self._regimes)
                },
            )
            for w, name in enumerate(self._windows)
        }


def _cosines(outputs: Sequence[NDArray[Any]], last: int) -> NDArray[np.float64]:
    """The cosine of every output with each of the `last` outputs. NaN where an output is all zeros."""
    vectors = np.stack(outputs, dtype=np.float64).reshape(len(outputs), -1)
    norms = np.sqrt(np.einsum("ij,ij->i", vectors, vectors))
    with np.errstate(invalid="ignore"):
        return np.asarray(np.clip(vectors @ vectors[-last:].T / np.outer(norms, norms[-last:]), -1, 1))


def _mean(terms: NDArray[np.float64], shared_by: int = 1) -> Mean:
    return pooled_mean(terms[..., 0], terms[..., 1], shared_by=shared_by)


def regime_memory(
    lags: NDArray[np.int64], own: NDArray[np.float64], pairs: NDArray[np.float64]
) -> RegimeMemory:
    """From sums of cosines and their counts, laid out as in `TwoTimeOverlaps`."""
    counts, overlap, cross = own[..., 1].sum(1).astype(int), _mean(own[0]), _mean(pairs.sum(1), shared_by=2)
    return RegimeMemory(
        overlap,
        counts[0],
        _mean(own[1]),
        counts[1],
        cross,
        int(pairs[..., 1].sum()) // 2,
        *_decay(lags, overlap, cross),
    )


def _decay(
    lags: NDArray[np.int64], overlap: Mean, cross: Mean
) -> tuple[int | None, tuple[int | None, int | None] | None]:
    """The first lag at which a replica overlaps with its past no more than with others, and its interval.

    That lag changes in jumps, so the two overlaps are compared lag by lag. The interval starts at the first
    lag where the one with the past is not shown to be higher. It ends at the first where that is shown to be
    lower, allowing for the number of lags.
    """
    if not cross.n:
        return None, None
    measured = (lags > 0) & (overlap.n > 0)
    lags, overlap = lags[measured], overlap[measured]
    excess = overlap.value.filled(0) - float(cross.value)

    def first(found: NDArray[np.bool_]) -> int | None:
        return int(lags[found][0]) if found.any() else None

    if np.ma.is_masked(cross.se):
        return first(excess <= 0), None
    # `[lag, replica]`: how far leaving out a replica moves the excess.
    moves = (overlap.deleted - overlap.value[:, None]).filled(0) - (cross.deleted - cross.value).filled(0)
    in_own, in_cross = ~np.ma.getmaskarray(overlap.deleted), ~np.ma.getmaskarray(cross.deleted)
    errors = np.maximum(jackknife_se(moves.T, (in_own | in_cross).T), TOLERANCE)
    p = np.ones(len(lags))
    for lag in np.flatnonzero(overlap.n >= 3):
        fewer = min(in_own[lag], in_cross, key=np.count_nonzero)  # They set the degrees of freedom.
        p[lag] = skewed_p(excess[lag], errors[lag], -moves[lag, fewer])
    higher, lower = (excess > 0) & (p < 0.05), (excess < 0) & (np.array(holm(p.tolist())) < 0.05)
    return first(excess <= 0), (first(~higher), first(lower))
