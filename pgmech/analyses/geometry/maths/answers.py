"""What the replicas' hard answers say, in the measures that work on training variance reports."""

import math
from dataclasses import replace

import numpy as np

from pgmech.analyses.geometry.maths.outputs import Outputs
from pgmech.analyses.geometry.maths.resampling import Resamples, resample
from pgmech.stats.estimate import Array, Estimate, Indices, Mask
from pgmech.stats.intervals import mean_of
from pgmech.stats.variances import difference_interval, half_distances, variance

SPREADS = ("accuracy_sd", "accuracy_sd_independent", "accuracy_sd_real")
ANSWER_STATISTICS = ("disagreement", "error_consistency", *SPREADS)
_MOST_UNSEEN = -math.log(0.025)  # The upper end of a Poisson mean, where the count is 0.


def accuracies(right: Mask) -> dict[str, Estimate]:
    """Eqs. 8 and 9."""
    each = {"bit_acc": right.mean((1, 2)), "block_acc": right.all(2).mean(1)}
    return {name: mean_of(values).within(0, 1) for name, values in each.items()}


def _agreement(outputs: Outputs, order: Indices, draws: int, seed: int) -> dict[str, Estimate]:
    """The disagreement (churn), and Cohen's κ of right and wrong (Geirhos et al., arXiv 2006.16736)."""
    both, alike = np.zeros((2, len(order), len(order)))
    for position in range(outputs.labels.shape[1]):
        both_here, alike_here = outputs.wrong_together(position)
        both += both_here
        alike += alike_here
    both, alike, size = both[np.ix_(order, order)], alike[np.ix_(order, order)], outputs.labels.size
    one_wrong, errors = 2 * half_distances(both) / size, both.diagonal() / size
    differing = one_wrong + (both - alike) / size
    by_chance = np.outer(errors, 1 - errors) + np.outer(1 - errors, errors)
    # κ is 0/0 for two replicas that are both always right, or both always wrong. Such pairs are left out.
    has_kappa = (by_chance > 0).astype(np.float64)
    kappa = has_kappa - one_wrong / np.where(by_chance > 0, by_chance, 1)

    def statistics(resamples: Resamples) -> dict[str, Array]:
        counted = resamples.pair_mean(has_kappa)
        return {
            "disagreement": resamples.pair_mean(differing),
            "error_consistency": resamples.pair_mean(kappa) / np.where(counted > 0, counted, np.nan),
        }

    no_value = "all replicas are always right, or all always wrong"
    intervals = {"disagreement": variance(differing).ci}
    found = resample(statistics, len(order), no_value=no_value, intervals=intervals, draws=draws, seed=seed)
    if found["error_consistency"].ci:
        chances = by_chance[np.triu(by_chance, 1) > 0]
        one_more = float(np.mean(2 / (size * chances))) / len(chances)
        found["error_consistency"] = _with_unseen_errors(found["error_consistency"], one_more)
    return found


def _with_unseen_errors(kappa: Estimate, one_more: float) -> Estimate:
    """Where errors are rare, the replicas may by luck share none, and then every pair's κ is alike.

    So the interval reaches at least as high as a count of 0 allows. One more shared error adds `one_more`.
    """
    assert kappa.value is not None and kappa.ci and kappa.ci[1] is not None
    return replace(kappa, ci=(kappa.ci[0], max(kappa.ci[1], kappa.value + _MOST_UNSEEN * one_more)))


def _spreads(right: Mask, order: Indices, draws: int, seed: int) -> dict[str, Estimate]:
    """The spread of accuracy and its two parts (Jordan, arXiv 2304.01910).

    A variance that divides by R − 1 is the mean over pairs of half their squared difference.
    """
    counts = right.sum(2, dtype=np.float64)[order]  # [replica, input]
    n_inputs, totals, scale = right.shape[1], counts.sum(1), 2.0 * right[0].size ** 2
    whole, by_input = (totals[:, None] - totals) ** 2, 2 * half_distances(counts @ counts.T)
    correction = n_inputs / (n_inputs - 1) if n_inputs > 1 else np.nan

    def statistics(resamples: Resamples) -> dict[str, Array]:
        total, independent = resamples.pair_mean(whole), resamples.pair_mean(by_input)
        parts = np.array([total, independent, correction * (total - independent)])
        return dict(zip(SPREADS, np.sqrt(np.maximum(parts, 0) / scale), strict=True))

    total, independent = variance(whole), variance(by_input)
    of_variances = total.ci, independent.ci, difference_interval(total, independent)
    intervals = {
        name: ends and tuple(np.sqrt(np.maximum(factor * np.array(ends), 0) / scale).tolist())
        for name, ends, factor in zip(SPREADS, of_variances, (1, 1, correction), strict=True)
    }
    no_value = "needs at least 2 inputs"
    return resample(statistics, len(order), no_value=no_value, intervals=intervals, draws=draws, seed=seed)


def answer_estimates(outputs: Outputs, order: Indices, *, draws: int, seed: int) -> dict[str, Estimate]:
    """ANSWER_STATISTICS, with the replicas resampled in this `order`."""
    if len(order) < 2:
        return dict.fromkeys(ANSWER_STATISTICS, Estimate(None, reason="needs at least 2 replicas"))
    return _agreement(outputs, order, draws, seed) | _spreads(outputs.right, order, draws, seed)
