"""Each interval against a published example or its definition."""

import numpy as np
import pytest
from scipy import stats

from pgmech.stats.intervals import (
    holm,
    mean_of,
    poisson_rate,
    proportion,
    skewed_p,
    skewness,
    student,
    wilson,
)
from pgmech.stats.resampling import jackknifed


def test_a_proportion_has_wilsons_interval():
    assert (proportion(8, 10).value, proportion(8, 10).ci) == (0.8, wilson(8, 10))
    assert proportion(0, 0).value is None and proportion(0, 0).reason


def test_holm_and_wilson_are_statsmodels():
    from statsmodels.stats.multitest import multipletests
    from statsmodels.stats.proportion import proportion_confint

    values = np.random.default_rng(0).choice([0.001, 0.01, 0.02, 0.2, 0.7], 9)
    assert holm(values.tolist()) == pytest.approx(multipletests(values, method="holm")[1])
    for count in (0, 2.5, 7):
        assert wilson(count, 7) == pytest.approx(proportion_confint(count, 7, method="wilson"), abs=1e-12)


def test_the_rates_interval_inverts_the_poisson_law():
    rate = poisson_rate(7, 200)
    assert rate.value == 0.035
    assert stats.poisson.sf(6, 200 * rate.ci[0]) == pytest.approx(0.025)
    assert stats.poisson.cdf(7, 200 * rate.ci[1]) == pytest.approx(0.025)
    assert poisson_rate(0, 10).ci[0] == 0
    assert poisson_rate(0, 0).value is None and poisson_rate(0, 0).reason


def test_students_interval_is_that_of_the_t_test():
    values = np.array([1.0, 2.0, 6.0, 7.0])
    expected = tuple(stats.ttest_1samp(values, 0).confidence_interval())
    assert student(values.mean(), stats.sem(values), len(values) - 1) == pytest.approx(expected)


def test_symmetric_values_get_students_interval():
    values = np.array([1.0, 2.0, 4.0, 6.0, 7.0])
    assert mean_of(values).ci == pytest.approx(stats.ttest_1samp(values, 0).confidence_interval())


@pytest.mark.parametrize("seed", range(10))
def test_only_the_end_on_the_side_of_the_skew_moves_and_p_is_a_twentieth_at_both(seed):
    values = (-1) ** seed * np.random.default_rng(seed).lognormal(size=4 + seed)
    assert skewness(values) == pytest.approx(stats.skew(values, bias=False))
    found, plain = mean_of(values), stats.ttest_1samp(values, 0).confidence_interval()
    moved = np.subtract(found.ci, plain)
    assert sorted(np.sign(moved.round(12))) == sorted([0, np.sign(skewness(values))])
    assert [skewed_p(found.value - end, found.se, values) for end in found.ci] == pytest.approx([0.05, 0.05])
    assert skewed_p(0, found.se, values) == 1
    by_deletion = jackknifed(lambda kept: values[kept].mean(), np.arange(len(values)))
    assert by_deletion.ci == pytest.approx(found.ci)


@pytest.mark.parametrize("rounding", [1e-15, -1e-15])
@pytest.mark.parametrize("sign", [1, -1])
def test_a_skewness_that_is_only_rounding_leaves_students_p(rounding, sign):
    values = np.array([0, 1, 2, 3, 4 + rounding])
    assert skewed_p(sign * 2.5, 1, values) == pytest.approx(2 * stats.t.sf(2.5, 4))


def test_equal_values_give_no_interval():
    assert mean_of(np.full(7, 0.1)).ci is None
