"""The contrasts against hand-worked cases and simulated ensembles."""

import numpy as np
import pytest
from scipy import stats

from pgmech.analyses.contrast.maths import Pairing, class_contrast, event_contrast, pairings, peak_contrast
from pgmech.analyses.contrast.plan import CellContrast
from pgmech.analyses.contrast.report import contrast_findings, effects
from pgmech.observables.retreats import find_retreats


def test_events_are_averaged_within_a_seed_first():
    result = event_contrast([(7, [1, 11, 0, 1]), (7, [2, 22, 5, 4]), (8, [0, 3, 1, 2]), (9, [0, None, 0, 0])])
    assert (result.events_by_seed, result.n_events, result.n_seeds) == ({7: 2, 8: 1}, 3, 2)
    assert (result.delta_retreat.value, result.delta_stable.value, result.delta_delta.value) == (9, 0.5, 8.5)
    assert result.delta_delta.ci is None


def test_the_interval_is_over_seeds_not_events():
    changes = [-1, 1, 2, 3, 5]  # Without skew, the interval is Student's.
    result = event_contrast([(seed, [0, x, 0, 0]) for seed, x in enumerate(changes) for _ in range(9)])
    assert result.delta_delta.se == pytest.approx(stats.sem(changes))
    assert result.delta_delta.ci == pytest.approx(tuple(stats.ttest_1samp(changes, 0).confidence_interval()))


def peaks_of(**changes):
    """A cell in which these quantities, of size 100, change from the peak to the retreat."""
    peak = {name: peak_contrast([(100, 100 + x) for x in own]) for name, own in changes.items()}
    return CellContrast(None, {name: {} for name in peak}, {}, peak, {}, list(peak), [])


def test_findings_allow_for_the_comparisons_of_all_cells():
    marginal, none = [2, 6, 9, 12, 16], [-8, -4, 0, 4, 8]
    [alone] = effects([peaks_of(a=marginal)])
    assert alone.p_adjusted == pytest.approx(stats.ttest_1samp(marginal, 0).pvalue)
    assert "a is higher" in contrast_findings([alone])[0]
    assert effects([peaks_of(a=marginal), peaks_of(a=none, b=none)])[0].p_adjusted == 3 * alone.p_adjusted

    plain = [-22, -21, -20, -19, -18]
    said = contrast_findings(effects([peaks_of(a=marginal, **dict.fromkeys("bcdef", none), g=plain)]))
    assert "g is lower" in said[0] and "can't tell whether a" in said[1] and "may be chance" in said[1]
    assert "in 1 of 7 comparisons" in said[-1]


def test_a_sure_but_tiny_difference_is_called_negligible():
    [said] = contrast_findings(effects([peaks_of(a=[0.011, 0.012, 0.013, 0.014])]))
    assert "hardly differs" in said and "under 1% of its typical size, 100" in said


def test_medians_of_counts_are_not_told_apart_by_one_step():
    result = class_contrast({"retreat": [0] * 2 + [1] * 20 + [2] * 8, "stable": [0] * 16 + [1] * 14})
    assert result.difference.value == 1 and result.difference.ci[0] < 0 < 0.05 < result.difference.p


def test_difference_of_medians():
    generator = np.random.default_rng(1)
    retreat, stable = generator.normal(3, 1, 50), generator.normal(0, 1, 66)
    result = class_contrast({"retreat": [*retreat, None], "stable": list(stable), "other": []})
    assert result.counts == {"retreat": 50, "stable": 66, "other": 0}
    assert [one.value for one in result.medians.values()] == [np.median(retreat), np.median(stable), None]
    assert result.difference.value == np.median(retreat) - np.median(stable)


def test_the_interval_of_two_medians_by_hand():
    result = class_contrast({"retreat": [1, 2, 7], "stable": [-50, 0, 1, 2, 3, 4, 5, 6, 90]})
    # The true median is below the least of 3 values with chance 1/8, and the second of 9 with 10/512.
    first, second = ((3 / stats.norm.isf(chance)) ** 2 for chance in (1 / 8, 10 / 512))
    se, welch = (first + second) ** 0.5, (first + second) ** 2 / (first**2 / 2 + second**2 / 8)
    assert result.difference.se == pytest.approx(se)
    assert result.difference.ci == pytest.approx(stats.t.interval(0.95, welch, -1, se))


def test_the_error_of_two_medians_is_that_of_bonetts_own_example():
    """From the documentation of `ci.median2` in the R package statpsych."""
    first, second = [32, 39, 26, 35, 43, 27, 40, 37, 34, 29], [36, 44, 47, 42, 49, 39, 46, 31, 33, 48]
    result = class_contrast({"retreat": first, "stable": second})
    assert (result.difference.value, result.difference.se) == pytest.approx((-8.5, 4.316291))


def test_seeds_that_tie_or_are_too_few_give_no_interval():
    assert peak_contrast([(0.1, 0.2), (0.2, 0.3), (0.7, 0.8)]).change.ci is None
    for retreat in ([1, 1, 1], [0, 2]):
        result = class_contrast({"retreat": retreat, "stable": [3, 3, 3, 3]})
        assert (result.difference.value, result.difference.se, result.difference.ci) == (-2, None, None)


def test_peak_and_retreat_are_paired():
    result = peak_contrast([(10, 8), (20, 19), (60, 60), (None, 5)])
    assert (result.n_seeds, result.peak.value, result.change.value) == (3, 30, -1)
    assert result.change.ci == pytest.approx(stats.t.interval(0.95, 2, -1, 1 / 3**0.5))
    assert result.peak.se == pytest.approx(np.std([10, 20, 60], ddof=1) / 3**0.5)


@pytest.mark.parametrize("unit", [1e-15, 1, 1e15])
def test_a_change_does_not_depend_on_the_unit_of_the_quantity(unit):
    change = peak_contrast((unit * np.array([(3, 1), (2, 1), (4, 3), (1, 1)])).tolist()).change
    expected = stats.ttest_1samp([-2, -1, -1, 0], 0)
    assert np.divide(change.ci, unit) == pytest.approx(tuple(expected.confidence_interval()))
    assert change.p == pytest.approx(expected.pvalue)


def test_nothing_to_compare_gives_a_reason_and_no_number():
    one_class = class_contrast({"retreat": [], "stable": [1.0]})
    for estimate in (event_contrast([]).delta_delta, peak_contrast([]).change, one_class.difference):
        assert estimate.value is None
        assert estimate.reason


def test_offsets_move_back_from_last_high_and_push_their_control_away():
    curve = [0, *[1] * 9, 0.6, 0]  # Last-high is at 9, and the fall takes two steps.
    found = [pairings(curve, range(12), offset)[0] for offset in (0, 1, 3, 5, 20)]
    assert found == [Pairing(9, 11, 6, 8), Pairing(7, 9, 4, 6), Pairing(5, 7, 2, 4), None, None]


@pytest.mark.parametrize("seed", range(20))
def test_pairings_are_high_disjoint_and_equally_long(seed):
    generator = np.random.default_rng(seed)
    curve = generator.choice([1, 0.6, 0], 200, p=[0.9, 0.04, 0.06])
    times = np.cumsum(generator.choice([10, 20], 200, p=[0.9, 0.1]))
    events, checked = find_retreats(curve, times=times), 0
    for offset in (1, 2, 4):
        for event, pair in zip(events, pairings(curve, times, offset), strict=True):
            if pair:
                control = set(range(pair.stable_start, pair.stable_end + 1))
                assert pair.end == event.last_high - offset + 1
                assert curve[[*control, *range(pair.start, event.last_high + 1)]].min() == 1
                assert not control & set(range(pair.start, event.retreat))
                assert not any(control & set(range(e.last_high - offset + 1, e.retreat)) for e in events)
                lag = times[event.retreat] - times[event.last_high]
                assert times[pair.end] - times[pair.start] == lag == np.ptp(times[list(control)])
                checked += 1
    assert checked
