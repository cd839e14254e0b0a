"""What the replicas' hard answers say, in the measures that work on training variance reports."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pgmech.analyses.geometry.maths.outputs import Outputs
from pgmech.analyses.geometry.maths.resampling import Resamples, resample
from pgmech.stats.estimate import Array, Estimate, Indices, Mask, Measured, mean_of

SPREADS = ("accuracy_sd", "accuracy_sd_independent", "accuracy_sd_real")
ANSWER_STATISTICS = ("disagreement", "error_consistency", *SPREADS)


def accuracies(right: Mask) -> dict[str, Estimate]:
    """Eqs. 8 and 9."""
    return {"bit_acc": mean_of(right.mean((1, 2))), "block_acc": mean_of(right.all(2).mean(1))}


def _distances(products: Array) -> Array:
    """|x_r − x_s|², from the products x_r·x_s."""
    return np.asarray(products.diagonal()[:, None] + products.diagonal() - 2 * products)


def _agreement(outputs: Outputs, order: Indices, draws: int, seed: int) -> dict[str, Estimate]:
    """The disagreement (churn), and Cohen's κ of right and wrong (Geirhos et al., arXiv 2006.16736)."""
    both, alike = np.zeros((2, len(order), len(order)))
    for position in range(outputs.labels.shape[1]):
        both_here, alike_here = outputs.wrong_together(position)
        both += both_here
        alike += alike_here
    both, alike, size = both[np.ix_(order, order)], alike[np.ix_(order, order)], outputs.labels.size
    one_wrong, errors = _distances(both) / size, both.diagonal() / size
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
    return resample(statistics, len(order), no_value=no_value, draws=draws, seed=seed)


def _spreads(right: Mask, order: Indices, draws: int, seed: int) -> dict[str, Estimate]:
    """The spread of accuracy and its two parts (Jordan, arXiv 2304.01910).

    A variance that divides by R − 1 is the mean over pairs of half their squared difference.
    """
    counts = right.sum(2, dtype=np.float64)[order]  # [replica, input]
    n_inputs, totals, scale = right.shape[1], counts.sum(1), 2.0 * right[0].size ** 2
    whole, by_input = (totals[:, None] - totals) ** 2, _distances(counts @ counts.T)
    correction = n_inputs / (n_inputs - 1) if n_inputs > 1 else np.nan

    def statistics(resamples: Resamples) -> dict[str, Array]:
        variance, independent = resamples.pair_mean(whole), resamples.pair_mean(by_input)
        parts = np.array([variance, independent, correction * (variance - independent)])
        return dict(zip(SPREADS, np.sqrt(np.maximum(parts, 0) / scale), strict=True))

    return resample(statistics, len(order), no_value="needs at least 2 inputs", draws=draws, seed=seed)


def answer_estimates(outputs: Outputs, order: Indices, *, draws: int, seed: int) -> dict[str, Estimate]:
    """ANSWER_STATISTICS, with the replicas resampled in this `order`."""
    if len(order) < 2:
        return dict.fromkeys(ANSWER_STATISTICS, Estimate(None, reason="needs at least 2 replicas"))
    return _agreement(outputs, order, draws, seed) | _spreads(outputs.right, order, draws, seed)


@dataclass(frozen=True)
class InputGroup(Measured):
    """The accuracies and overlaps on the inputs of one group."""

    group: int | float | str
    n_inputs: int


def by_group(outputs: Outputs, groups: NDArray[np.generic]) -> list[InputGroup]:
    """A row for each value of `groups` `[input]`, in sorted order."""
    names, indices = np.unique(groups, return_inverse=True)
    rows = []
    for index, name in enumerate(names.tolist()):
        part = outputs.take(inputs=np.flatnonzero(indices == index))
        found = part.overlaps()
        overlaps = {key: found.estimate(key) for key in ("m", "q_self", "q_cross", "chi_sg")}
        rows.append(InputGroup(accuracies(part.right) | overlaps, name, len(part.labels)))
    return rows
