"""The contrasts against hand-worked cases and a plain bootstrap."""

import numpy as np
import pytest

from pgmech.analysis.contrast import Pairing, class_contrast, event_contrast, pairings, peak_contrast
from pgmech.analysis.events import find_retreats


def test_events_are_averaged_within_a_seed_first():
    result = event_contrast(
        [("a", [1, 11, 0, 1]), ("a", [2, 22, 5, 4]), ("b", [0, 3, 1, 2]), ("c", [0, None, 0, 0])]
    )
    assert (result.n_events, result.n_seeds) == (3, 2)
    assert (result.delta_retreat, result.delta_stable, result.delta_delta) == (9, 0.5, 8.5)
    assert result.delta_delta_ci is None


def test_the_bootstrap_resamples_seeds_not_events():
    generator = np.random.default_rng(0)
    effects = generator.normal(2, 1, 25)
    result = event_contrast([(seed, [0, x, 0, 0]) for seed, x in enumerate(effects) for _ in range(9)])
    means = generator.choice(effects, (20_000, 25)).mean(1)
    assert result.delta_delta_ci == pytest.approx(np.percentile(means, [2.5, 97.5]), abs=0.02)


def test_difference_of_medians():
    generator = np.random.default_rng(1)
    retreat, stable = generator.normal(3, 1, 50), generator.normal(0, 1, 66)
    result = class_contrast({"retreat": [*retreat, None], "stable": list(stable), "other": []})
    assert result.counts == {"retreat": 50, "stable": 66, "other": 0}
    assert result.medians == {"retreat": np.median(retreat), "stable": np.median(stable), "other": None}
    first, second = (np.median(generator.choice(x, (20_000, len(x))), 1) for x in (retreat, stable))
    assert result.difference == np.median(retreat) - np.median(stable)
    assert result.difference_ci == pytest.approx(np.percentile(first - second, [2.5, 97.5]), abs=0.03)


def test_peak_and_retreat_are_paired():
    result = peak_contrast([(10, 9), (20, 19), (60, 59), (None, 5)])
    assert (result.n_seeds, result.peak, result.change, result.change_ci) == (3, 30, -1, (-1, -1))
    assert result.peak_se == pytest.approx(np.std([10, 20, 60], ddof=1) / 3**0.5)


def test_nothing_to_compare_gives_no_numbers():
    assert event_contrast([]).delta_delta is None
    assert peak_contrast([]).change is None
    assert class_contrast({"retreat": [], "stable": [1.0]}).difference is None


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
