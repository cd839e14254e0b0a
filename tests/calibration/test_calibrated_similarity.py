"""`similarity`, on pairs whose likeness is the sum of a part from each replica and a part of their own."""

import numpy as np
from scipy import stats
from worlds import PROMISED, by_replicas, by_skew, generator, standard

from pgmech.analyses.similarity.maths import Similarity, chosen_pairs
from pgmech.analyses.similarity.report import similarity_findings


def of_pairs(rng, skew, pairs, tie):
    """CKA and agreement. `tie` is the weight of the first in the second."""
    replicas = standard(skew, rng, (2, pairs.max() + 1))
    first, other = replicas[:, pairs].sum(2) + 0.5 * rng.normal(size=(2, len(pairs)))
    return 0.7 - 0.02 * first, 0.7 - 0.02 * (tie * first + np.sqrt(1 - tie**2) * other)


def measured_set(rng, replicas, tie, skew="normal"):
    pairs = chosen_pairs(replicas, 300)
    cka, agreement = of_pairs(rng, skew, np.array(pairs), tie)
    return Similarity("set", "all", range(replicas), ["last"], pairs, cka[:, None], cka[:, None], agreement)


@by_skew
@by_replicas
def test_the_intervals(measured, skew, replicas):
    rng, promised = generator("similarity", skew, replicas), skew in PROMISED
    truth = stats.spearmanr(*of_pairs(rng, skew, np.arange(100_000).reshape(-1, 2), 0.6)).statistic
    sets = [measured_set(rng, replicas, 0.6, skew) for _ in range(300)]
    means = [one.mean(one.cka[:, 0]).ci for one in sets]
    measured.coverage("similarity: mean over pairs", skew, replicas, means, 0.7, promised=promised)
    correlations = [one.with_agreement(one.cka[:, 0]).ci for one in sets[:100]]
    measured.coverage("similarity: rank correlation", skew, replicas, correlations, truth, promised=promised)


@by_replicas
def test_the_verdict(measured, replicas):
    rng, what = generator("similarity verdict", replicas), "similarity: alike inside if alike in answers"

    def said(tie, sets=1):
        return " ".join(similarity_findings([measured_set(rng, replicas, tie) for _ in range(sets)]))

    measured.false_findings(
        what, "unrelated, 2 sets", replicas, ["The pairs in" in said(0, 2) for _ in range(300)]
    )
    signs = {0.95: "have more similar", -0.95: "have less similar"}
    texts = [(said(tie), words) for tie, words in signs.items() for _ in range(20)]
    found = ["The pairs in" in text and words in text for text, words in texts]
    measured.power(
        what, "a correlation of ±0.95", replicas, found, least=0.8 if replicas > 5 else 0
    )  # Or only reported.
