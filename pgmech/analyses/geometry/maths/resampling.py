"""Statistics of the pairs of replicas, with their jackknife and bootstrap (Fig. 8c, Table C3, App. C.2).

A mean over replicas or over pairs can be taken for all resamples at once from a `[replica, replica]` matrix,
so the outputs are never resampled themselves.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from pgmech.predictions.decomposition import pair_values
from pgmech.stats.estimate import TOLERANCE, Array, Estimate, Mask, Undefined
from pgmech.stats.intervals import effective_trials, wilson
from pgmech.stats.resampling import bootstrap_weights, jackknife, jackknife_se, percentile_interval

_MIN_BOOTSTRAP_REPLICAS = 5


class Weighted:
    """Resamples in which replica r occurs `weights[resample, r]` times."""

    def __init__(self, weights: Array) -> None:
        self.weights = weights

    def mean(self, values: Array) -> Array:
        return np.asarray(self.weights @ values / self.weights.sum(1))

    def pair_mean(self, matrix: Array) -> Array:
        # Two copies of one replica don't count as a pair: that would shrink every gap by a factor 1 − 1/R.
        off_diagonal = matrix - np.diag(matrix.diagonal())
        pairs = self.weights.sum(1) ** 2 - (self.weights**2).sum(1)
        return np.asarray(np.einsum("dr,dr->d", self.weights @ off_diagonal, self.weights) / pairs)


class Deletions:
    """The resamples that each leave one replica out."""

    def mean(self, values: Array) -> Array:
        return np.asarray((values.sum() - values) / (len(values) - 1))

    def pair_mean(self, matrix: Array) -> Array:
        rows, count = matrix.sum(1) - matrix.diagonal(), len(matrix)
        return np.asarray((rows.sum() - 2 * rows) / ((count - 1) * (count - 2)))


Resamples = Weighted | Deletions  # Each method of theirs gives one mean for each resample.


def resample(
    statistics: Callable[[Resamples], dict[str, Array]],
    count: int,
    *,
    no_value: str = "",
    intervals: Mapping[str, tuple[float | None, float | None] | None] | None = None,
    draws: int = 0,
    seed: int = 0,
) -> dict[str, Estimate]:
    """Statistics of `count` replicas (two or more), with the jackknife's errors and intervals.

    `statistics` computes them by name from the means that `Resamples` offers. It gives NaN where one is
    undefined, and `no_value` is the reason for that. `intervals` replaces those of some statistics. Each
    interval is then widened to span the paper's, a percentile bootstrap of `draws` resamples.
    """
    whole = statistics(Weighted(np.ones((1, count))))
    deleted = statistics(Deletions()) if count > 2 else {}
    no_error = f"with one replica left out, {no_value}" if deleted else "needs at least 3 replicas"
    estimates = {
        name: jackknife(value[0], deleted.get(name, [np.nan]), no_value=no_value, no_error=no_error)
        for name, value in whole.items()
    }
    for name, interval in (intervals or {}).items():
        if estimates[name].value is not None:
            estimates[name] = replace(estimates[name], ci=interval)
    if not draws or count < _MIN_BOOTSTRAP_REPLICAS:
        return estimates

    weights = bootstrap_weights(count, draws, seed)
    with_pairs = weights[weights.max(1) < count]  # A resample that repeats a single replica has no pair.
    for name, values in statistics(Weighted(with_pairs)).items():
        if estimates[name].ci:
            ends = np.array([estimates[name].ci, percentile_interval(values)], np.float64)
            estimates[name] = replace(estimates[name], ci=(float(ends.min()), float(ends.max())))
    return estimates


PAIR_STATISTICS = ("obtuse_fraction", "mean_similarity")


@dataclass(frozen=True)
class Distribution:
    """Of an overlap over the pairs r < s. `p25` is the 25th percentile, and so on."""

    n_pairs: int
    mean: float
    sd: float
    min: float
    p1: float
    p25: float
    median: float
    p75: float
    p99: float
    max: float


def distribution(matrix: Array) -> Distribution:
    if len(matrix) < 3:
        raise Undefined("needs at least 3 replicas")
    values = pair_values(matrix)
    percentiles = np.percentile(values, [0, 1, 25, 50, 75, 99, 100]).tolist()
    return Distribution(len(values), float(values.mean()), float(values.std(ddof=1)), *percentiles)


def obtuse(similarity: Array) -> Mask:
    """Which pairs are obtuse: their residuals point away from each other, R^W < 0 by more than rounding."""
    return similarity < -TOLERANCE


def pair_estimates(similarity: Array, *, draws: int, seed: int) -> dict[str, Estimate]:
    """The obtuse-pair fraction and the mean of R^W, for two or more replicas."""
    matrices = dict(zip(PAIR_STATISTICS, (obtuse(similarity).astype(np.float64), similarity), strict=True))
    return resample(
        lambda resamples: {name: resamples.pair_mean(matrix) for name, matrix in matrices.items()},
        len(similarity),
        intervals={"obtuse_fraction": _share_interval(matrices["obtuse_fraction"])},
        draws=draws,
        seed=seed,
    )


def _share_interval(marked: Array) -> tuple[float, float] | None:
    """Of the share of pairs that are marked 1: Wilson's, for as many trials as give the jackknife's error.

    Those are at most the pairs, and at least the disjoint ones, which also serve if the error is 0.
    """
    count = len(marked)
    if count < 3:
        return None
    share, se = float(pair_values(marked).mean()), float(jackknife_se(Deletions().pair_mean(marked)))
    trials = float(effective_trials(share, se, count, count / 2, math.comb(count, 2)))
    return wilson(share * trials, trials)


def pair_correlation(first: Array, second: Array) -> Estimate:
    """The Pearson correlation of two `[replica, replica]` matrices over the pairs r < s."""
    if len(first) < 3:
        return Estimate(None, reason="needs at least 3 replicas")
    pairs = ~np.eye(len(first), dtype=np.bool_)
    x, y = (np.where(pairs, matrix - matrix[pairs].mean(), 0) for matrix in (first, second))

    def correlation(resamples: Resamples) -> dict[str, Array]:
        mean_x, mean_y = resamples.pair_mean(x), resamples.pair_mean(y)

        def spread(values: Array, mean: Array) -> Array:
            variance = resamples.pair_mean(values**2) - mean**2
            rounding = TOLERANCE * (values**2).mean() + TOLERANCE**2
            return np.sqrt(np.where(variance > rounding, variance, np.nan))

        covariance = resamples.pair_mean(x * y) - mean_x * mean_y
        return {"r": np.clip(covariance / (spread(x, mean_x) * spread(y, mean_y)), -1, 1)}

    no_value = "one of the two quantities is the same for every pair"
    return resample(correlation, len(x), no_value=no_value, intervals={"r": None})["r"]
