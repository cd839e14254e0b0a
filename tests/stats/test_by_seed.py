"""Statistics with the seed as the unit, against statsmodels, SciPy and simulation."""

import numpy as np
import pytest
from scipy import stats

from pgmech.stats.by_seed import rate_ratio, share_difference
from pgmech.stats.intervals import difference_of, holm, mean_of, proportion, wilson
from pgmech.stats.paired import Events, Shares
from pgmech.stats.resampling import jackknifed
from pgmech.stats.survival import Waits


def arms(seeds, paired=True, seed=0):
    """Two arms, of which the first has half the rate. Each seed has a rate and a time at risk of its own."""
    rng = np.random.default_rng(seed)
    proneness, exposure = rng.exponential(size=(2, 1 if paired else 2, seeds)) * np.ones((2, 1))
    return list(map(Events, rng.poisson([[1], [2]] * proneness * exposure) * 1.0, exposure))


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
    # One side is the regression's, and the other is lengthened for skew.
    shorter, longer = np.sort(np.abs(np.log(ratio.ci) - fit.params[1])) / (np.ptp(fit.conf_int()[1]) / 2)
    assert shorter == pytest.approx(1, rel=0.03) and longer < 1.15 and p >= fit.pvalues[1]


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
    times, [shares] = waits.shares(weights.astype(float))
    np.testing.assert_allclose(shares, curve.evaluate(times), atol=1e-12)
    assert waits.restricted_mean(weights.astype(float), 11) == pytest.approx(curve.evaluate(range(11)).sum())


def one_each(times, censored=False):
    return Waits(np.arange(len(times)), np.array(times, float), np.zeros(len(times), bool) | censored)


def test_kaplan_meier_by_hand():
    curve = one_each([1, 2, 2, 4, 5], [False, False, True, False, True]).survival
    assert curve.times.tolist() == [0, 1, 2, 4, 5] and curve.median.value == 4
    np.testing.assert_allclose(curve.share, [1, 4 / 5, 4 / 5 * 3 / 4, 3 / 5 * 1 / 2, 3 / 10])
    assert one_each([3, 7], True).median.value is None and one_each([]).median.value is None


def test_a_band_is_the_binomials_and_a_median_lies_between_order_statistics():
    curve = one_each(range(1, 11)).survival
    longer, (low, high) = np.arange(10, -1, -1), curve.band
    above = stats.binom.sf(longer, 10, low) + stats.binom.pmf(longer, 10, low) / 2
    below = stats.binom.cdf(longer, 10, high) - stats.binom.pmf(longer, 10, high) / 2
    np.testing.assert_allclose([above[:-1], below[1:]], 0.025, rtol=1e-6)
    assert (low[-1], high[0], curve.median.ci) == (0, 1, (2, 9))
    assert one_each(range(1, 6)).median.ci == (1, 5) and one_each(range(1, 5)).median.ci == (0, None)


def test_a_seeds_repeated_waits_are_no_more_evidence():
    once = one_each(range(1, 11))
    thrice = Waits(*(np.repeat(own, 3) for own in (once.seed, once.times, once.censored)))
    np.testing.assert_allclose(thrice.survival.band, once.survival.band)


def test_the_jackknife_of_a_mean_is_that_of_the_mean_and_widens_for_fewer_seeds():
    values, present = np.random.default_rng(0).normal(size=20), np.arange(20) % 4 > 0
    found, fewer = (jackknifed(lambda kept: kept @ values / kept.sum(1), present, n) for n in (15, 4))
    assert (found.se, *found.ci) == pytest.approx((stats.sem(values[present]), *mean_of(values[present]).ci))
    assert np.ptp(fewer.ci) / np.ptp(found.ci) == pytest.approx(
        stats.t.isf(0.025, 3) / stats.t.isf(0.025, 14)
    )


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


def shares(values, trials=1):
    return Shares(np.array(values, float), np.ones(len(values), bool), trials)


def test_a_mean_of_shares_counts_between_one_trial_a_seed_and_all():
    assert shares([0] * 10, 4).mean.ci == wilson(0, 10)
    assert shares([0, 1] * 5, 4).mean.ci == wilson(5, 10)
    assert shares([0.5] * 9 + [0.75], 4).mean.ci == pytest.approx(wilson(21, 40))


@pytest.mark.parametrize(
    ("seeds", "first", "second"), [(2, 2, 0), (3, 3, 0), (5, 5, 0), (10, 8, 0), (30, 9, 0)]
)
def test_the_test_of_two_shares_is_near_barnards(seeds, first, second):
    _, p = share_difference(*(shares(np.arange(seeds) < count) for count in (first, second)))
    exact = stats.barnard_exact([[first, second], [seeds - first, seeds - second]]).pvalue
    assert exact <= p <= 6 * exact
