"""Jackknife and bootstrap of statistics built from means over replicas and over pairs of replicas.

Such a mean can be taken for all resamples at once from a `[replica, replica]` matrix, so the outputs are
never resampled themselves.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Protocol

import numpy as np

from pgmech.stats.estimate import Array, Estimate
from pgmech.stats.resampling import bootstrap_weights, jackknife, percentile_interval

_MIN_BOOTSTRAP_REPLICAS = 5


class Resamples(Protocol):
    """Many resamples of the replicas. Each method returns one mean for each resample."""

    def mean(self, values: Array) -> Array: ...

    def pair_mean(self, matrix: Array) -> Array: ...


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
