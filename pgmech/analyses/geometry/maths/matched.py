"""The tree statistics at a matched replica count (Secs. 4.2 and 4.3).

A small set fits a tree more easily than a large one. So sets of different sizes are compared by their means
over random subsets of one size, the matched count.
"""

import math
from dataclasses import dataclass

import numpy as np

from pgmech.analyses.geometry.maths.resampling import obtuse
from pgmech.analyses.geometry.maths.tree import Triples, cluster_labels, cut_tree, fit_tree, with_interval
from pgmech.analyses.options.predictions import SetOptions
from pgmech.predictions.decomposition import pair_values
from pgmech.stats.estimate import Array, Estimate, Mask, Measured, Undefined, checked, parts

STATISTICS = (
    "r_coph",
    "r2_tree",
    "near_ultrametric",
    "obtuse_fraction",
    "mean_similarity",
    "sd_similarity",
    "within",
    "between",
)


@dataclass(frozen=True)
class Matched(Measured):
    """Each estimate is a mean over subsets, with that mean's error. `sd` is the spread between subsets."""

    n_replicas: int
    n_subsets: int
    sd: dict[str, float | None] | None  # None for a statistic that has no value.
    cluster_sizes: list[float]  # Largest first, padded with zeros.
    cluster_sizes_sd: list[float] | None
    undefined: dict[str, str]

    r_coph, r_coph_se, r_coph_ci = parts("r_coph")
    r2_tree, r2_tree_se, r2_tree_ci = parts("r2_tree")
    near_ultrametric, near_ultrametric_se, near_ultrametric_ci = parts("near_ultrametric")
    obtuse_fraction, obtuse_fraction_se, obtuse_fraction_ci = parts("obtuse_fraction")
    mean_similarity, mean_similarity_se, mean_similarity_ci = parts("mean_similarity")
    sd_similarity, sd_similarity_se, sd_similarity_ci = parts("sd_similarity")
    within, within_se, within_ci = parts("within")
    between, between_se, between_ci = parts("between")


def _measure(similarity: Array, triples: Triples, clusters: int) -> list[float | None]:
    """The values of STATISTICS on one subset, followed by its cluster sizes."""
    fit, pairs = fit_tree(similarity), pair_values(similarity)
    cut = cut_tree(similarity, cluster_labels(fit.linkage, clusters), np.arange(len(similarity)))
    return [
        *(fit.r_coph, fit.r2_tree, triples.fraction(similarity)),
        *(obtuse(pairs).mean(), pairs.mean(), pairs.std(ddof=1), cut.within, cut.between),
        *cut.sizes,
        *np.zeros(clusters - len(cut.sizes)),
    ]


def subset_mean_se(values: Array, holds: Mask) -> float:
    """The error of a mean over subsets. `holds[subset, replica]` says which replicas each subset contains.

    This is a jackknife that fits no new trees: the mean without a replica is estimated from the subsets that
    lack it. `jackknife_se` would magnify the sampling noise of those estimates by √R, so that noise is
    subtracted here (Wager, Hastie and Efron, 2014).
    """
    n_subsets, count = holds.shape
    centred = values - values.mean()

    def mean_and_noise(chosen: Mask) -> tuple[Array, Array]:
        size = np.maximum(chosen.sum(0), 1)
        mean = centred @ chosen / size
        variance = (centred**2 @ chosen - size * mean**2) / np.maximum(size - 1, 1)
        return mean, np.where(size > 1, variance, centred.var()) / size

    (inside, inside_noise), (outside, outside_noise) = mean_and_noise(holds), mean_and_noise(~holds)
    squared_shifts = holds.mean(0) ** 2 * ((outside - inside) ** 2 - inside_noise - outside_noise)
    jackknife = (count - 1) * squared_shifts.mean()
    return math.sqrt(max(jackknife, 0) + centred.var() / n_subsets)


def matched(similarity: Array, whole: dict[str, Estimate], settings: SetOptions) -> Matched:
    """The statistics of R^W, averaged over random subsets of `settings.matched` replicas.

    `whole` holds the estimates for the whole set. Their errors are used if it is hardly larger than a subset.
    """
    count, size = len(similarity), settings.matched
    if count < size:
        raise Undefined(f"{count} replicas are fewer than the matched count of {size}; lower --matched")
    rng, triples = np.random.default_rng(settings.seed), Triples(size)
    holds = np.zeros((settings.subsets if count > size else 1, count), np.bool_)
    for row in holds:
        row[rng.choice(count, size, replace=False)] = True
    table = np.array(
        [_measure(similarity[np.ix_(row, row)], triples, settings.clusters) for row in holds], np.float64
    )
    columns, sizes = dict(zip(STATISTICS, table.T, strict=False)), table[:, len(STATISTICS) :]

    no_value = "undefined on some subsets"
    alone = "the set has just the matched count, so there is one subset"
    if count == size:
        own = {
            name: whole.get(name) or checked(values[0], math.nan, no_value=no_value, no_error=alone)
            for name, values in columns.items()
        }
        return Matched(own, size, 1, None, sizes[0].tolist(), None, {"sd": alone, "cluster_sizes_sd": alone})
    errors = {name: subset_mean_se(values, holds) for name, values in columns.items()}
    if count < 1.5 * size:
        # With subsets of nearly the whole set, that is a delete-one jackknife, which overstates the error of
        # a tree's fit (see `fit_estimates`).
        for name in ("r_coph", "r2_tree"):
            of_the_whole = whole[name].se
            if of_the_whole is not None:
                errors[name] = of_the_whole
    spreads = {name: float(values.std(ddof=1)) for name, values in columns.items()}
    means = {
        name: checked(values.mean(), errors[name], no_value=no_value, no_error=no_value)
        for name, values in columns.items()
    }
    return Matched(
        estimates=means | {"r2_tree": with_interval(means["r2_tree"], count)},
        n_replicas=size,
        n_subsets=len(holds),
        sd={name: None if math.isnan(spread) else spread for name, spread in spreads.items()},
        cluster_sizes=sizes.mean(0).tolist(),
        cluster_sizes_sd=sizes.std(0, ddof=1).tolist(),
        undefined={},
    )
