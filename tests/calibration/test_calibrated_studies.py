"""The scorecard's verdicts, and the intervals and tests that only a study makes.

A study's other intervals are those of any mean or share, or come from `compare` and `geometry`.
"""

import numpy as np
from scipy import special
from scipy.cluster import hierarchy
from worlds import PROMISED, by_replicas, by_skew, generator, standard

from pgmech.studies.further import limits
from pgmech.studies.further.foresight import RunUps
from pgmech.studies.further.training_sets import variance_components
from pgmech.studies.paper.scans import probability_of_runs
from pgmech.studies.scorecard import AGREES, DIFFERS, PaperClaim, judge
from pgmech.studies.values import mean

SEEDS = 32  # On each training set, as in the study.


def crossed(rng, skew, sets, of_set, of_seed):
    """Values of variance 1, of which these shares are the training set's and the seed's."""
    parts = {(sets, 1): of_set, (1, SEEDS): of_seed, (sets, SEEDS): 1 - of_set - of_seed}
    return sum(np.sqrt(share) * standard(skew, rng, shape) for shape, share in parts.items())


@by_skew
@by_replicas
def test_the_shares_of_the_variance(measured, skew, replicas):
    """Here the replicas are the training sets."""
    rng = generator("components", skew, replicas)
    truths = rng.uniform(0, 0.4, (1000, 2))
    found = [variance_components(crossed(rng, skew, replicas, *truth)) for truth in truths]
    for k, whose in enumerate(("set", "seed")):
        errors = [np.subtract(one[k].share.ci, truth[k]) for one, truth in zip(found, truths, strict=True)]
        what = f"training-sets: the {whose}'s share"
        measured.coverage(what, skew, replicas, errors, 0, promised=skew in PROMISED)


@by_replicas
def test_whether_the_set_matters_to_a_yes_or_no(measured, replicas):
    rng, what = generator("set matters", replicas), "training-sets: the set explains some"

    def said(of_set, trials):
        grids = (crossed(rng, "normal", replicas, of_set, 0.1) < 0.7 for _ in range(trials))
        return [variance_components(grid * 1.0)[0].share.ci[0] > 0 for grid in grids]

    measured.false_findings(what, "it explains none", replicas, said(0, 200))
    measured.power(what, "it explains half", replicas, said(0.5, 60))


@by_skew
@by_replicas
def test_the_areas_under_the_roc_curve(measured, skew, replicas):
    """A seed has 1 to 3 falls. It shifts the scores of all of them, and of their controls."""
    rng = generator("foresight", skew, replicas)

    def wins(count):
        seeds = np.repeat(np.arange(count), rng.integers(1, 4, count))
        shared = 0.5 * standard(skew, rng, (count, 1))[seeds]
        scores = shared + standard(skew, rng, (2, len(seeds), 2)) + np.array([[[1, 0]], [[0.5, 0]]])
        return RunUps(seeds, scores), *(1.0 * (own[:, :1] > own[:, 1]) for own in scores)

    ours, theirs = np.mean([[one.mean() for one in wins(500)[1:]] for _ in range(20)], 0)
    trials, promised = [wins(replicas) for _ in range(400)], skew in PROMISED
    areas = (found.over_seeds(first).ci for found, first, _ in trials)
    measured.coverage("foresight: AUC", skew, replicas, areas, ours, promised=promised)
    gains = (found.over_seeds(first - second).ci for found, first, second in trials)
    measured.coverage(
        "foresight: difference of AUCs", skew, replicas, gains, ours - theirs, promised=promised
    )


@by_replicas
def test_the_correlation_of_a_tree_with_the_cuts(measured, monkeypatch, replicas):
    monkeypatch.setattr(limits, "PERMUTATIONS", 19)  # The test is exact for any number.
    rng, what = generator("mantel", replicas), "limits: p of the tree and the cuts is at most 0.05"

    def said(noise):
        cuts = special.expit(rng.normal(size=replicas))
        tree = hierarchy.linkage(cuts[:, None] + rng.normal(0, noise, (replicas, 2)), "average")
        return limits.tree_correlation(tree, cuts)[1] <= 0.05

    measured.false_findings(what, "unrelated", replicas, [said(1000) for _ in range(400)])
    found = [said(0.01) for _ in range(30)]
    measured.power(what, "a tree of the cuts", replicas, found, least=0.8 if replicas > 5 else 0)


@by_replicas
def test_the_fit_to_independent_runs(measured, replicas):
    """Each run learns by Eq. 16. Here the replicas are the runs at each size."""
    rng, n_c, w = generator("lengths", replicas), 1000, 0.4
    sizes = np.geomspace(250, 4000, 8).round().astype(int)

    def scan():
        learns = rng.random((replicas, len(sizes))) < special.expit(np.log(sizes / n_c) / w)
        rows = [{seed: {"test": float(one)} for seed, one in enumerate(own)} for own in learns.T]
        return probability_of_runs(dict(zip(sizes, rows, strict=True)), "test", 12)

    curves = [scan() for _ in range(400)]
    measured.coverage("lengths: N_c", "logistic", replicas, [one.n_c_ci for one in curves], n_c)
    measured.coverage("lengths: w", "logistic", replicas, [one.fit and one.fit.w_ci for one in curves], w)


@by_replicas
def test_the_scorecard(measured, replicas):
    """The paper has as many replicas as we do, and states no error. Its values are near 0.5."""
    rng = generator("scorecard", replicas)

    def verdicts(ours, spread, bound=None):
        values = spread * standard("lognormal 0.5", rng, (300, 2, replicas))
        claims = (PaperClaim("", "", bound or f"{0.5 + one.mean():.4f}", replicas) for one in values[:, 0])
        return np.array(
            [judge(claim, mean(ours + one)).verdict for claim, one in zip(claims, values[:, 1], strict=True)]
        )

    same = verdicts(0.5, 0.03)
    measured.false_findings("scorecard: differs", "equal values", replicas, same == DIFFERS)
    measured.power("scorecard: agrees", "equal values", replicas, same == AGREES)
    measured.power("scorecard: differs", "twice the margin apart", replicas, verdicts(0.8, 0.03) == DIFFERS)
    spread = 0.03 * np.sqrt(replicas)  # So that the comparison can just resolve the margin.
    measured.false_findings(
        "scorecard: agrees", "twice the margin apart", replicas, verdicts(0.8, spread) == AGREES
    )
    beyond = verdicts(0.16, 0.3 * spread, "< 0.1") == AGREES
    measured.false_findings("scorecard: agrees", "a bound, passed by 60%", replicas, beyond)
