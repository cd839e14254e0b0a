"""The observables of Sec. 4.1 for one set of replicas, on one set of inputs and one window."""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from pgmech.analyses.geometry.maths.answers import SPREADS, accuracies, answer_estimates
from pgmech.analyses.geometry.maths.confidence import with_luck_of_inputs
from pgmech.analyses.geometry.maths.decomposition import Decomposition, canonical_order, decompose
from pgmech.analyses.geometry.maths.gaps import GAPS, RESIDUALS, gaps
from pgmech.analyses.geometry.maths.matched import Matched, matched
from pgmech.analyses.geometry.maths.outputs import Outputs
from pgmech.analyses.geometry.maths.pairs import (
    PAIR_STATISTICS,
    Distribution,
    distribution,
    pair_correlation,
    pair_estimates,
)
from pgmech.analyses.geometry.maths.references import TREE_STATISTICS
from pgmech.analyses.geometry.maths.tree import Cut, cluster_labels, cut_tree, fit_estimates, fit_tree
from pgmech.analyses.geometry.maths.triples import MAX_TRIPLES, Triples
from pgmech.analyses.options.predictions import SetOptions
from pgmech.observables.overlaps import OBSERVABLES, Overlaps
from pgmech.stats.estimate import Array, Estimate, Indices, Measured, Undefined, attempt

_RANGES = {
    **dict.fromkeys(("chi_sg", *GAPS, *RESIDUALS), (0.0, 1.0)),
    **dict.fromkeys(SPREADS, (0.0, 0.5)),
    **dict.fromkeys(("q_self", "bit_acc", "block_acc", "disagreement"), (0.0, 1.0)),
    **dict.fromkeys(("obtuse_fraction", "near_ultrametric", "matched_near_ultrametric"), (0.0, 1.0)),
    **dict.fromkeys(("m", "q_cross", "error_consistency", "mean_similarity"), (-1.0, 1.0)),
    **dict.fromkeys(("corr_raw_scalar", "corr_similarity_mismatch"), (-1.0, 1.0)),
    **dict.fromkeys(("matched_r_coph", "matched_r2_tree"), (-1.0, 1.0)),
}


def within_ranges(estimates: dict[str, Estimate]) -> dict[str, Estimate]:
    """With each interval cut to the values that its quantity can take."""
    return {name: one.within(*_RANGES.get(name, ())) for name, one in estimates.items()}


@dataclass(frozen=True)
class Tree:
    """Leaf i of `linkage` is the set's replica `members[i]`, which lies in cluster `labels[i]`."""

    members: Indices
    linkage: Array
    labels: Indices


@dataclass(frozen=True)
class SetSummary(Measured):
    """The numbers of one set. A part that does not exist is None, and `undefined` says why."""

    n_replicas: int
    n_inputs: int
    window: tuple[int, int]
    n_with_residual: int  # Only replicas with a non-zero residual enter R^W and its tree.
    n_triples: int
    triples_sampled: bool
    # The estimates carry the errors of Fig. 6. Those of Fig. 5 differ from them for these two.
    q_cross_jackknife_se: float | None
    chi_sg_jackknife_se: float | None
    raw_pairs: Distribution | None
    similarity_pairs: Distribution | None
    cut: Cut | None
    matched: Matched | None
    undefined: dict[str, str]
    # Too large to print or to put in JSON.
    decomposition: Decomposition = field(repr=False)
    tree: Tree | None = field(repr=False)


def amplitudes(
    found: Overlaps, outputs: Outputs, parts: Decomposition, settings: SetOptions
) -> dict[str, Estimate]:
    """The overlaps with Fig. 6's errors, the accuracies, and the gaps."""
    resampled = gaps(parts, draws=settings.bootstrap, seed=settings.seed)
    with_errors = {}
    for name in OBSERVABLES:
        # The error is the paper's formula, and not the jackknife's.
        papers = found.estimate(name)
        with_errors[name] = replace(resampled.pop(name, papers), se=papers.se, reason=papers.reason)
    return {
        **with_errors,
        "delta_n": with_luck_of_inputs(with_errors["delta_n"], outputs),
        **accuracies(outputs.right),
        **resampled,
        "corr_raw_scalar": pair_correlation(parts.raw, parts.scalar),
    }


def _too_few(needed: int, count: int) -> str:
    return f"needs at least {needed} replicas with a non-zero residual, not {count}"


def summarize(
    outputs: Outputs, seeds: Indices, window: tuple[int, int], settings: SetOptions, *, match: bool
) -> SetSummary:
    """Measure a set on the positions in `window`. `outputs` are given for every position.

    The statistics at the matched count are costly, and are only computed if `match` is true.
    """
    outputs = outputs.within(window)
    decomposition, order = decompose(outputs), canonical_order(outputs)
    parts, seed = decomposition.take(order), settings.seed
    found = outputs.overlaps()
    estimates = amplitudes(found, outputs, parts, settings)
    estimates |= answer_estimates(outputs, order, draws=settings.bootstrap, seed=seed)
    undefined = {name: reason for name, reason in found.undefined.items() if "jackknife" in name}

    members = order[parts.with_residual]
    count, similarity, m = len(members), decomposition.similarity(members), decomposition.m[members]
    if count >= 2:
        estimates |= pair_estimates(similarity, draws=settings.bootstrap, seed=seed)
    else:
        estimates |= dict.fromkeys(PAIR_STATISTICS, Estimate(None, reason=_too_few(2, count)))
    if count >= 3:
        fit = fit_tree(similarity)
        tree = Tree(members, fit.linkage, cluster_labels(fit.linkage, settings.clusters))
        estimates |= fit_estimates(similarity, fit, seed=seed)
        estimates["near_ultrametric"] = Triples(count, seed=seed).estimate(similarity)
        estimates["corr_similarity_mismatch"] = pair_correlation(similarity, np.abs(m[:, None] - m))
    else:
        tree, reason = None, _too_few(3, count)
        estimates |= dict.fromkeys(
            (*TREE_STATISTICS, "corr_similarity_mismatch"), Estimate(None, reason=reason)
        )
        undefined |= dict.fromkeys(("similarity_pairs", "cut"), reason)

    def at_matched_count() -> Matched:
        if not match:
            raise Undefined("not measured for a control")
        return matched(similarity, within_ranges(estimates), settings)

    return SetSummary(
        estimates=within_ranges(estimates),
        n_replicas=len(order),
        n_inputs=len(outputs.labels),
        window=window,
        n_with_residual=count,
        n_triples=min(math.comb(count, 3), MAX_TRIPLES),
        triples_sampled=math.comb(count, 3) > MAX_TRIPLES,
        q_cross_jackknife_se=found.q_cross_jackknife_se,
        chi_sg_jackknife_se=found.chi_sg_jackknife_se,
        raw_pairs=attempt(undefined, "raw_pairs", lambda: distribution(parts.raw)),
        similarity_pairs=distribution(similarity) if tree else None,
        cut=cut_tree(similarity, tree.labels, seeds[members]) if tree else None,
        matched=attempt(undefined, "matched", at_matched_count),
        undefined=undefined,
        decomposition=decomposition,
        tree=tree,
    )
