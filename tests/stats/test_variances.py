import numpy as np
import pytest
from scipy import stats

from pgmech.stats.resampling import jackknife_se
from pgmech.stats.variances import difference_interval, share_interval, variance_from_products


def variance_of(points, **options):
    return variance_from_products(points @ points.T, **options)


@pytest.mark.parametrize("seed", range(8))
def test_the_value_and_error_are_those_of_the_sample_variance(seed):
    points = np.random.default_rng(seed).lognormal(size=(4 + seed, 1 + seed % 3 * 20))
    found = variance_of(points)
    deleted = [np.delete(points, row, 0).var(0, ddof=1).sum() for row in range(len(points))]
    assert (found.value, found.se) == pytest.approx(
        (points.var(0, ddof=1).sum(), float(jackknife_se(deleted)))
    )
    assert 0 < found.ci[0] < found.value < found.ci[1]
    assert variance_of(3 * points + 5).ci == pytest.approx(9 * np.array(found.ci))


def test_a_sample_without_outliers_reaches_past_normal_theorys_upper_end():
    points = np.linspace(0, 1, 10)[:, None]
    assert variance_of(points).ci[1] > points.var(ddof=1) * 9 / stats.chi2.ppf(0.025, 9)


def test_few_or_equal_replicas_give_no_interval_and_a_far_tail_a_finite_one():
    assert variance_of(np.array([[0.0], [1.0]])).ci is None
    assert variance_of(np.eye(4)).ci is None
    assert variance_of(np.ones((5, 2))).value == 0
    for scale in (1e-6, 1, 1e6):  # Rounding is judged against the size of the vectors.
        assert variance_of(scale * (1 + 1e-7 * np.arange(5.0)[:, None])).value == 0
        assert variance_of(scale * (1 + 1e-3 * np.arange(5.0)[:, None])).ci
    assert np.isfinite(variance_of(np.array([[0.0], [0.1], [9.0]]), tail=1e-5).ci).all()


def test_a_difference_and_a_share_hold_their_estimates():
    first, second = (variance_of(np.random.default_rng(k).normal(size=(8, 5 * k))) for k in (1, 2))
    low, high = difference_interval(first, second)
    assert first.ci[0] - second.ci[1] < low < first.value - second.value < high < first.ci[1] - second.ci[0]
    low, high = share_interval(first, second, 0.5)
    assert 0 < low < first.value / (first.value + second.value) < high < 1
