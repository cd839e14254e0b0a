"""The arrays-to-results half of `dynamics`, against the definitions written as loops."""

from itertools import combinations

import numpy as np
import pytest
from scipy import stats

from pgmech.analyses.dynamics.curves import align, first_crossings, first_retreats, gap_peaks, gap_pools
from pgmech.analyses.dynamics.findings import confidence_finding
from pgmech.analyses.dynamics.two_time import REGIMES, TwoTimeOverlaps, pooled_lags, regimes
from pgmech.observables.overlaps import frontier
from pgmech.observables.retreats import endpoint_class
from pgmech.training.history import blank_history

LOG_TIMES = [*range(20), *range(20, 50, 2), *range(50, 101, 5)]


def history(updates, seed=0, **columns):
    rng, rows = np.random.default_rng(seed), blank_history(4, len(updates))
    for name in ("block_acc", "uncertain_0.5", "acc_by_position", "m_by_position"):
        rows[name] = rng.random(rows[name].shape)
    rows["delta_n"] = rng.normal(0, 0.05, len(rows))
    for name, values in {"update": updates, **columns}.items():
        rows[name] = values
    return rows


def pooled(observations):
    """The mean of (replicas, value) pairs, with its delete-one-replica error and its replica count."""
    replicas = sorted({replica for owners, _ in observations for replica in owners})
    rests = [[value for owners, value in observations if replica not in owners] for replica in replicas]
    value = np.mean([value for _, value in observations]) if observations else None
    defined = len(rests) > 1 and all(rests)
    error = np.sqrt(len(rests) - 1) * np.std([np.mean(rest) for rest in rests]) if defined else None
    return pytest.approx((value, error, len(replicas)), abs=1e-9)


def numbers(mean):
    return tuple(np.ma.array(part).tolist() for part in (mean.value, mean.se, mean.n))


def test_windows_that_run_off_either_end_use_only_the_replicas_that_are_there():
    histories, origins = [history(range(0, 100, 10), seed) for seed in range(4)], {0: 10, 1: 50, 3: 90}
    aligned = align(histories, origins, (-60, 200))
    assert aligned.tau.tolist() == list(range(-60, 90, 10))
    assert aligned.n.tolist() == [1, 2, 2, 2, 2, 3, 3, 2, 2, 2, 2, 1, 1, 1, 1]
    formulas = {
        "acc_product": lambda row: np.prod(row["acc_by_position"]),
        "certainty_0.5": lambda row: 1 - row["uncertain_0.5"],
        "block_acc": lambda row: row["block_acc"],
    }
    for name, formula in formulas.items():
        for place, tau in enumerate(aligned.tau):
            values = [
                formula(row) for i, at in origins.items() for row in histories[i] if row["update"] == at + tau
            ]
            error = np.std(values, ddof=1) / np.sqrt(len(values)) if len(values) > 1 else None
            assert numbers(aligned.mean(name)[place]) == pytest.approx((np.mean(values), error, len(values)))
    assert aligned.mean("heldout_block_acc").value.count() == 0


def test_uneven_evaluations_are_matched_by_time_and_a_stray_last_one_adds_no_tau():
    runs = [history([0, 10, 20, 40, 47], seed) for seed in range(2)]
    aligned = align(runs, {0: 10, 1: 20}, (-100, 100), step=10)
    assert dict(zip(aligned.tau, aligned.n, strict=True)) == {-20: 1, -10: 2, 0: 2, 10: 1, 20: 1, 30: 1}
    assert aligned.values("block_acc")[1, 4] == runs[1]["block_acc"][3]
    assert align(runs, {}, (-1, 1)) is None


def test_origins_are_the_first_reach_and_the_first_fall_after_it():
    curves = [[0.1, 0.8, 0.5, 0.49, 0.9, 0.1], [0.1, 0.7, 0.1, 0.79, 0, 0], [0, 0, 0, 0, 0.9, 0.6]]
    runs = [history(range(0, 60, 10), block_acc=curve) for curve in curves]
    assert first_crossings(runs) == {0: 10, 2: 40}
    assert first_retreats(runs) == {0: 30}


def test_the_group_frontier_is_that_of_the_mean_profile():
    profiles = np.array([[1, 1, 1, 0.2], [1, 0.4, 0.9, 0], [1, 0.7, 0.2, 0.1]])
    runs = [history([0], m_by_position=profile) for profile in profiles] + [history([0, 1])]
    aligned = align(runs, {0: 0, 1: 0, 2: 0}, (-5, 5))
    deletions = [frontier(np.delete(profiles, i, 0).mean(0)) for i in range(3)]
    expected = (2 + 0.2 / 0.6, np.sqrt(2) * np.std(deletions), 3)
    assert numbers(aligned.group_frontier("m_by_position")[0]) == pytest.approx(expected)
    assert aligned.frontiers("m_by_position")[:, 0].tolist() == pytest.approx([2.625, 0.5 / 0.6, 1.4])
    alone = align(runs, {0: 0, 3: 0}, (0, 1)).group_frontier("m_by_position")[1]
    assert numbers(alone) == pytest.approx((float(frontier(runs[3]["m_by_position"][1])), None, 1))


def test_peaks_are_interior_and_at_least_the_band():
    gaps = [0, 0.3, 0, 0.05, 0, 0.049, 0, 0.2, 0.2, 0.1, 0.4]
    assert gap_peaks(history(range(11), delta_n=gaps)).tolist() == [3, 7, 8]
    assert all(len(gap_peaks(history(range(rows)))) == 0 for rows in (1, 2, 3))


def test_gap_shares_pool_observations_and_take_errors_over_replicas():
    runs = [history(range(rows), seed) for seed, rows in enumerate((30, 12, 40))]
    runs.append(history(range(30), block_acc=0.1))
    rules = {
        "after_crossing": lambda run, t: run["block_acc"][: t + 1].max() >= 0.8,
        "after_crossing_low": lambda run, t: (
            run["block_acc"][: t + 1].max() >= 0.8 and run["block_acc"][t] < 0.5
        ),
        "span": lambda run, t: 15 <= t <= 29,
    }
    for name, pool in gap_pools(runs, (15, 29)).items():
        places = [(r, t) for r, run in enumerate(runs) for t in range(len(run)) if rules[name](run, t)]
        gaps = [((r,), runs[r]["delta_n"][t]) for r, t in places]
        assert (pool.observations, pool.peaks) == (len(gaps), sum(t in gap_peaks(runs[r]) for r, t in places))
        assert numbers(pool.within) == pooled([(r, abs(gap) <= 0.05) for r, gap in gaps])
        assert numbers(pool.above) == pooled([(r, gap > 0.05) for r, gap in gaps])
        assert numbers(pool.delta_n) == pooled(gaps)
    assert numbers(gap_pools(runs[3:], (0, 1))["after_crossing"].within) == (None, None, 0)


def test_a_regime_is_the_class_of_the_curve_so_far():
    for curve in np.random.default_rng(0).choice([0.1, 0.5, 0.7, 0.8, 0.9], (50, 10)):
        assert [REGIMES[i] for i in regimes(curve)] == [endpoint_class(curve[: t + 1]) for t in range(10)]


@pytest.mark.parametrize(
    ("times", "lags"),
    [
        ([0], [0]),
        ([0, 40], [0, 40]),
        ([0, 7, 14, 21, 28, 30], [0, 7, 14, 21]),
        ([3 * epoch for epoch in LOG_TIMES], [0, 3, 6, 15, 30, 60, 150, 300]),
    ],
)
def test_pooled_lags(times, lags):
    assert pooled_lags(np.array(times), 3).tolist() == lags


def stream(spins, states, times, *, stretch, depth, waiting=(0,), window=slice(None), shared=True):
    overlaps = TwoTimeOverlaps(times, waiting, {"w": window}, replicas=len(spins), depth=depth, shared=shared)
    for start in range(0, len(times), stretch):
        overlaps.add(list(spins[:, start : start + stretch]), states[:, start : start + stretch])
        assert max(map(len, overlaps._held)) <= depth + len(waiting)
    return overlaps.result()["w"]


@pytest.mark.parametrize(("times", "stretch"), [(range(0, 60, 3), 1), (range(20), 7), (LOG_TIMES, 24)])
def test_streamed_two_time_overlaps_equal_the_definition(times, stretch):
    rng, count, depth = np.random.default_rng(1), len(times), 5
    spins, states = rng.uniform(-1, 1, (4, count, 6, 3)), rng.choice([0, 2, 5], (4, count))
    spins[1, 4, :, 1:] = 0  # Has no direction, so it is in no mean.
    result = stream(spins, states, times, stretch=stretch, depth=depth, waiting=(2, 11), window=slice(1, 3))

    def cosines(pairs):
        vectors = [({r, s}, spins[r, t, :, 1:].ravel(), spins[s, u, :, 1:].ravel()) for r, t, s, u in pairs]
        return [(who, a @ b / np.sqrt((a @ a) * (b @ b))) for who, a, b in vectors if a.any() and b.any()]

    replicas, couples = range(4), list(combinations(range(4), 2))
    for t in range(count):
        assert numbers(result.cross[t]) == pooled(cosines((r, t, s, t) for r, s in couples))
        assert numbers(result.curve(0)[t]) == pooled(cosines((r, 2, r, t) for r in replicas if t >= 2))
        chosen = [r for r in replicas if t >= 11 and states[r, 11] == states[0, 11]]
        assert numbers(result.curve(1, REGIMES[states[0, 11]])[t]) == pooled(
            cosines((r, 11, r, t) for r in chosen)
        )

    assert list(result.by_regime) == ["never", "retreat", "memorization"]
    for name, found in result.by_regime.items():
        inside = states == REGIMES.index(name)
        both = cosines(
            (r, t, s, t) for r, s in couples for t in range(count) if inside[r, t] and inside[s, t]
        )
        assert (numbers(found.cross), found.cross_pairs) == (pooled(both), len(both))
        for place, lag in enumerate(result.lags):
            pairs = [
                (r, t, r, u)
                for r, t in np.argwhere(inside)
                for u in range(t, min(t + depth + 1, count))
                if times[u] - times[t] == lag
            ]
            assert (numbers(found.overlap[place]), found.pairs[place]) == (
                pooled(cosines(pairs)),
                len(cosines(pairs)),
            )
            assert numbers(found.staying[place]) == pooled(cosines(p for p in pairs if inside[p[0], p[3]]))


def test_decay_is_told_from_persistence():
    """Replicas share one direction, and either turn in a plane of their own or stand still in it."""

    def persistence(turn, replicas=4, **options):
        angles, spins = turn * np.arange(30), np.zeros((replicas, 30, 9, 1))
        spins[:, :, 8] = 0.5
        for r in range(replicas):
            spins[r, :, 2 * r, 0], spins[r, :, 2 * r + 1, 0] = np.cos(angles), np.sin(angles)
        states = np.zeros((replicas, 30), int)
        return stream(spins, states, range(0, 300, 10), stretch=8, depth=12, **options).by_regime["never"]

    turning, frozen = persistence(0.25), persistence(0)
    assert turning.cross.value == pytest.approx(0.2)
    assert (turning.decay_lag, turning.decay_lag_ci) == (70, (70, 70))  # 7 × 0.25 is the first past π/2.
    assert frozen.overlap.value.tolist() == pytest.approx([1] * 13)
    assert (frozen.decay_lag, frozen.decay_lag_ci) == (None, (None, None))
    assert (persistence(0.25, 2).decay_lag, persistence(0.25, 2).decay_lag_ci) == (70, None)
    for lonely in (persistence(0.25, 1), persistence(0.25, shared=False)):
        assert (numbers(lonely.cross), lonely.decay_lag) == ((None, None, 0), None)


@pytest.mark.parametrize(
    ("gap", "n_inputs", "words"),
    [(0.03, 200, "can't tell"), (0.03, 20_000, "more confident"), (0.003, 10**6, "as confident as")],
)
def test_a_gap_that_all_replicas_share_may_be_the_luck_of_the_inputs(gap, n_inputs, words):
    histories = blank_history(1, 8)
    histories["update"], histories["block_acc"], histories["q_self"] = 1, 0.7, 0.5
    histories["delta_n"] = gap + 1e-4 * np.arange(8)
    assert words in confidence_finding(gap_pools(histories[:, None], (0, 1))["span"], n_inputs, "at the end")


def test_the_luck_of_the_inputs_is_exact_for_hard_answers():
    terms, histories = np.repeat([0.0, 2.0], [900, 100]), blank_history(1, 3)
    histories["update"], histories["block_acc"], histories["q_self"], histories["delta_n"] = 1, 0.9, 1, 0.2
    found = gap_pools(histories[:, None], (0, 1))["span"].overconfidence(len(terms))
    assert found.ci == pytest.approx(tuple(stats.ttest_1samp(terms, 0).confidence_interval()), abs=1e-4)
