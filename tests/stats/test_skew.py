import numpy as np
import pytest
from scipy import stats

from pgmech.stats.intervals import mean_of, skewed_p, skewness
from pgmech.stats.resampling import grouped_jackknife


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
    by_deletion = grouped_jackknife(lambda kept: values[kept].mean(), np.arange(len(values)))
    assert by_deletion.ci == pytest.approx(found.ci)


def test_equal_values_give_no_interval():
    assert mean_of(np.full(7, 0.1)).ci is None
