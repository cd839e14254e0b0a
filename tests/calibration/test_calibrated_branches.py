"""`branch` and the intervention, on branches that retreat with known chances."""

from functools import cache

import numpy as np
import pytest
from worlds import PROMISED, by_replicas, by_skew, generator, standard

from pgmech.analyses.branch.pooled import pooled_findings, pooled_rows
from pgmech.analyses.intervention import paired_difference
from pgmech.analyses.intervention.maths import Rate
from pgmech.stats.estimate import Estimate
from pgmech.stats.intervals import newcombe
from pgmech.studies.page import _findings

RESHUFFLES = 4
MORE, LESS = "retreat is more likely", "retreat is less likely"


def claims(sentences):
    return {
        claim
        for sentence in sentences
        for claim in (MORE, LESS, "is within")
        if claim in sentence and "can't tell" not in sentence
    }


@cache
def of_one_run(ours, theirs, branches):
    rates = [{"epoch": 1, "retreats": count, "branches": branches, "failed": 0} for count in (ours, theirs)]
    difference = Estimate((ours - theirs) / branches, ci=newcombe((ours, branches), (theirs, branches)))
    return difference.ci, claims(_findings(rates, difference, True, None))


@by_replicas
def test_the_branches_of_one_run(measured, replicas):
    """Here the replicas are the minibatch orders. An arm's own rate has the interval of any share."""
    rng = generator("one run", replicas)

    def outcomes(chances):
        return [of_one_run(*counts, replicas) for counts in rng.binomial(replicas, chances).tolist()]

    chances = rng.uniform(0.05, 0.95, (1000, 2))
    errors = [tuple(ci - (p - q)) for (ci, _), (p, q) in zip(outcomes(chances), chances, strict=True)]
    measured.coverage("branch of a run: difference", "any share", replicas, errors, 0)
    equal = (bool(said) for _, said in outcomes(np.full((1000, 2), 0.5)))
    measured.false_findings("branch of a run: any difference", "equal chances", replicas, equal)
    for claim, pair in [(MORE, (0.9, 0.1)), (LESS, (0.1, 0.9))]:
        found = (claim in said for _, said in outcomes(np.tile(pair, (1000, 1))))
        least = 0.8 if replicas > 5 else 0.5
        measured.power(f"branch of a run: a {claim}", "90% against 10%", replicas, found, least=least)


def chances_of(means, skew, rng, shape, spread=0.2):
    """`[arm, *shape]`: each seed's chance in each arm. Half of the seeds are equally prone in all arms."""
    traits = standard(skew, rng, (len(means), *shape))
    traits = np.where(rng.random(shape) < 0.5, traits[0], traits)
    return np.clip(np.reshape(means, (-1, *[1] * len(shape))) + spread * traits, 0, 1)


def pooled(means, skew, seeds, trials, reshuffles=RESHUFFLES, spread=0.2):
    rng = generator(means, skew, seeds, reshuffles)
    counts = rng.binomial(reshuffles, chances_of(means, skew, rng, (trials, seeds), spread))
    for trial in counts.swapaxes(0, 1).tolist():
        rows = [
            {"arm": arm, "seed": seed, "branches": reshuffles, "failed": 0, "retreats": count}
            | {"rate": count / reshuffles}
            for arm, own in zip(("chosen", "control", "unchanged"), trial, strict=False)
            for seed, count in enumerate(own)
        ]
        yield pooled_rows(rows, reshuffles)


def pooled_claims(*world, **options):
    return [claims(pooled_findings(rows, "epoch 1", 10)) for rows in pooled(*world, **options)]


@by_skew
@by_replicas
def test_the_pooled_intervals(measured, skew, replicas):
    means, promised = (0.4, 0.2), skew in PROMISED
    ours, theirs = chances_of(means, skew, generator(skew), (200_000,)).mean(1)
    controls = [rows[1] for rows in pooled(means, skew, replicas, 600)]
    for key, true in [("rate", theirs), ("difference", ours - theirs)]:
        intervals = (row[f"{key}_ci"] for row in controls)
        measured.coverage(f"branch of an ensemble: {key}", skew, replicas, intervals, true, promised=promised)


@pytest.mark.parametrize("replicas", [2, 5, 10, 30])
@pytest.mark.parametrize(("world", "spread"), [("seeds differ somewhat", 0.2), ("seeds decide all", 100)])
def test_equal_pooled_arms_are_seldom_said_to_differ(measured, world, spread, replicas):
    said = map(bool, pooled_claims((0.5, 0.5, 0.5), "normal", replicas, 400, spread=spread))
    measured.false_findings("branch of an ensemble: any difference", f"3 equal arms, {world}", replicas, said)


@by_replicas
def test_plain_pooled_differences_are_found(measured, replicas):
    for claim, means in [(MORE, (0.9, 0.1)), (LESS, (0.1, 0.9))]:
        found = (claim in said for said in pooled_claims(means, "lognormal 0.5", replicas, 100))
        least = 0.8 if replicas > 5 else 0.5
        measured.power(f"branch of an ensemble: a {claim}", "90% against 10%", replicas, found, least=least)


def test_only_a_small_pooled_difference_is_called_small(measured):
    def verdicts(means):
        return [
            "is within" in said
            for said in pooled_claims(means, "normal", 300, 100, reshuffles=100, spread=0.02)
        ]

    what = "branch of an ensemble: within 2 points"
    measured.power(what, "equal chances", 300, verdicts((0.3, 0.3)))
    measured.false_findings(what, "2 points more", 300, verdicts((0.32, 0.3)))


def interventions(means, skew, splits, trials):
    """Each data split has six pairs, as in the paper, and a chance of its own."""
    rng = generator("intervention", means, skew, splits)
    outcomes = rng.random((2, trials, splits, 6)) < chances_of(means, skew, rng, (trials, splits))[..., None]
    labels = np.repeat(np.arange(splits), 6)
    return [paired_difference(change.ravel(), labels) for change in outcomes[1] * 1.0 - outcomes[0]]


@by_skew
@by_replicas
def test_the_interventions_difference(measured, skew, replicas):
    """Here the replicas are the data splits."""
    means = (0.5, 0.3)
    constant, decayed = chances_of(means, skew, generator(skew), (200_000,)).mean(1)
    intervals = (found.ci for found in interventions(means, skew, replicas, 400))
    true, promised = decayed - constant, skew in PROMISED
    measured.coverage("intervention: difference", skew, replicas, intervals, true, promised=promised)


@pytest.mark.parametrize(("world", "spread"), [("splits alike", 0), ("splits differ", 0.2)])
@by_replicas
def test_the_interventions_bars(measured, world, spread, replicas):
    """They are the paper's, which take pairs as independent, so they promise nothing where splits differ."""
    rng, errors = generator("bars", world, replicas), []
    for mean in rng.uniform(0.3, 0.7, 1000):
        count = rng.binomial(6, mean + spread * rng.choice([-1, 1], replicas)).sum()
        errors.append(np.subtract(Rate(1, "retreats", "constant", count, 6 * replicas).share.ci, mean))
    measured.coverage("intervention: share, as in the paper", world, replicas, errors, 0, promised=not spread)
