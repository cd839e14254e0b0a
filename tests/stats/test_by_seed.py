"""Statistics with the seed as the unit, against statsmodels, SciPy and simulation."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from pgmech.stats.by_seed import Events, Waits, jackknifed, mean_share, rate_ratio
from pgmech.stats.intervals import difference_of, holm, proportion, wilson

World = runpy.run_path(Path(__file__).parents[2] / "benchmarks" / "comparisons.py")["World"]


def arms(seeds, paired=True, factor=0.5, seed=0):
    return [Events(*one) for one in World(1, paired).arms([factor, 1], (seeds,), np.random.default_rng(seed))]


@pytest.mark.parametrize("paired", [False, True])
def test_the_rate_ratio_is_that_of_a_poisson_regression_with_errors_clustered_by_seed(paired):
    from statsmodels.discrete.discrete_model import Poisson

    arm, baseline = arms(400, paired)
    counts, exposure = np.r_[arm.counts, baseline.counts], np.r_[arm.exposure, baseline.exposure]
    design, seeds, kept = np.c_[np.ones(800), np.arange(800) < 400], np.arange(800) % 400, exposure > 0
    model = Poisson(counts[kept], design[kept], exposure=exposure[kept])
    fit = model.fit(disp=0, cov_type="cluster", cov_kwds={"groups": seeds[kept]})
    ratio, p = rate_ratio(arm, baseline)
    assert np.log(ratio.value) == pytest.approx(fit.params[1], abs=1e-7)
    assert np.ptp(np.log(ratio.ci)) == pytest.approx(np.ptp(fit.conf_int()[1]), rel=0.03)
    assert stats.norm.isf(p / 2) == pytest.approx(abs(fit.tvalues[1]), rel=0.05)


@pytest.mark.parametrize(("seeds", "paired"), [(30, False), (100, True)])
def test_intervals_cover_and_false_alarms_are_few_among_unequal_replicas(seeds, paired):
    world, rng = World(1, paired), np.random.default_rng(0)
    assert 0.93 <= world.coverage(0.5, 1500, seeds, rng) <= 0.97
    assert world.false_alarms(3, 600, seeds, rng) <= 0.06


@pytest.mark.parametrize("seed", range(12))
def test_a_ratio_inverts_scales_and_agrees_with_its_test(seed):
    arm, baseline = arms(6 + 3 * seed, seed=seed)
    (ratio, p), (inverse, same_p) = rate_ratio(arm, baseline), rate_ratio(baseline, arm)
    low, high = ratio.ci
    assert p == pytest.approx(same_p) and (p < 0.05) == (not low <= 1 <= (high or np.inf))
    assert low == pytest.approx(1 / (inverse.ci[1] or np.inf))
    assert rate_ratio(Events(arm.counts, 2 * arm.exposure), baseline)[0].ci[0] == pytest.approx(low / 2)


def test_an_arm_without_events_gets_a_bound_and_one_without_risk_gets_none():
    from statsmodels.stats.proportion import proportion_confint

    baseline, none = Events(np.ones(12), np.full(12, 10.0)), Events(np.zeros(12), np.full(12, 5.0))
    ratio, p = rate_ratio(none, baseline)
    most = proportion_confint(0, 12, method="beta")[1]
    assert (ratio.value, ratio.ci) == (0, pytest.approx((0, 2 * most / (1 - most))))
    assert p == pytest.approx(2 * (2 / 3) ** 12)
    tripled = Events(3 * baseline.counts, baseline.exposure)
    assert rate_ratio(none, tripled)[1] == pytest.approx(p)  # Three from one replica are no more evidence.
    assert rate_ratio(baseline, none)[0].value is None and rate_ratio(baseline, none)[0].ci[1] is None
    assert rate_ratio(Events(np.zeros(12), np.zeros(12)), baseline)[1] is None
    one_seed = Events(np.eye(12)[0] * 6, np.eye(12)[0] * 10)
    assert rate_ratio(one_seed, baseline)[1] > 0.05
    assert rate_ratio(baseline, baseline)[0].ci[0] < 0.6  # Equal seeds don't make the ratio certain.


@pytest.mark.parametrize("seed", range(5))
def test_weighted_survival_is_scipys_of_the_repeated_seeds(seed):
    rng = np.random.default_rng(seed)
    waits = Waits(rng.integers(0, 9, 40), rng.integers(0, 15, 40).astype(float), rng.random(40) < 0.3)
    weights = rng.integers(0, 3, (1, 9))
    rows = np.repeat(np.arange(40), weights[0][waits.seed])
    curve = stats.ecdf(stats.CensoredData.right_censored(waits.times[rows], waits.censored[rows])).sf
    times, [shares] = waits.survival(weights.astype(float))
    np.testing.assert_allclose(shares, curve.evaluate(times), atol=1e-12)
    assert waits.restricted_mean(weights.astype(float), 11) == pytest.approx(curve.evaluate(range(11)).sum())


def test_the_jackknife_of_a_mean_is_students_interval():
    values, present = np.random.default_rng(0).normal(size=20), np.arange(20) % 4 > 0
    found = jackknifed(lambda weights: weights @ values / weights.sum(1), present)
    assert found.ci == pytest.approx(tuple(stats.ttest_1samp(values[present], 0).confidence_interval()))


def test_holm_and_wilson_are_statsmodels():
    from statsmodels.stats.multitest import multipletests
    from statsmodels.stats.proportion import proportion_confint

    values = np.random.default_rng(0).choice([0.001, 0.01, 0.02, 0.2, 0.7], 9)
    assert holm(values.tolist()) == pytest.approx(multipletests(values, method="holm")[1])
    for count in (0, 2.5, 7):
        assert wilson(count, 7) == pytest.approx(proportion_confint(count, 7, method="wilson"), abs=1e-12)


def test_paired_shares_have_newcombes_published_interval():
    """His example of 50 pairs: 36 with both, 12 and 2 with one, and none with neither."""
    first, second = np.repeat([1, 1, 0], [36, 12, 2]), np.repeat([1, 0, 1], [36, 12, 2])
    found = difference_of(proportion(48, 50), proportion(38, 50), (first, second))
    assert found.ci == pytest.approx((0.0569, 0.3404), abs=1e-4)
    low, high = difference_of(proportion(38, 50), proportion(38, 50), (second, second)).ci
    assert low < 0 < high < 0.08


def test_a_mean_of_shares_covers_when_seeds_differ():
    rng = np.random.default_rng(0)
    shares = rng.binomial(4, rng.beta(0.6, 1.4, (2000, 30))) / 4
    covered = [low <= 0.3 <= high for low, high in (mean_share(row, 4).ci for row in shares)]
    assert 0.93 <= np.mean(covered) <= 0.97
    assert mean_share(np.zeros(10), 4).ci == wilson(0, 10)
