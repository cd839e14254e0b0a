"""Statistics over the pairs of replicas: distributions (Fig. 8c, Table C3) and correlations (App. C.2)."""

import math
from dataclasses import dataclass

import numpy as np

from pgmech.analyses.geometry.maths.resampling import Deletions, Resamples, resample
from pgmech.analyses.geometry.maths.tree import pair_values
from pgmech.stats.estimate import TOLERANCE, Array, Estimate, Mask, Undefined
from pgmech.stats.intervals import effective_trials, wilson
from pgmech.stats.resampling import jackknife_se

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
