"""The curve and the levels that an evaluation set gives."""

import numpy as np
import pytest

from pgmech.errors import UsageError
from pgmech.observables.judging import usual_thresholds
from pgmech.observables.retreats import endpoint_class
from pgmech.runner.request import make_request
from pgmech.thresholds import EVALUATED, PAPER_THRESHOLDS, UNSEEN, Levels, Thresholds

COIN = np.arange(1000)[:, None] % 2


def first(count):
    return np.arange(1000) < count


@pytest.mark.parametrize(
    "labels, levels",
    [
        (COIN, (0.9, 0.75)),
        (np.arange(1000)[:, None] % 10, (0.82, 0.55)),
        (np.arange(1000)[:, None] % 100, (0.8, 0.5)),
        (np.where(first(10), "ill", "well")[:, None], (0.998, 0.995)),
        (np.hstack([COIN, 1 - COIN, 0 * COIN]), (0.9, 0.75)),  # Whole answers count, and not positions.
    ],
)
def test_levels_follow_the_best_constant_answer(labels, levels):
    assert usual_thresholds(labels) == Thresholds(*levels)


@pytest.mark.parametrize("common", [0, 49, 50, 300, 500, 900, 999])
def test_a_constant_answer_is_always_low(common):
    own = usual_thresholds(np.where(first(common), -1, np.arange(1000))[:, None])
    assert endpoint_class([common / 1000], own) == "never"
    assert endpoint_class([1, common / 1000], own) == "retreat"


def test_a_constant_answer_is_low_on_unseen_inputs_of_other_proportions():
    labels = np.where(first(95) | ~first(595), 0, 1)[:, None]
    assert usual_thresholds(labels, first(100)) == Thresholds(0.99, 0.975, UNSEEN)


@pytest.mark.parametrize(
    "unseen, keys, curve",
    [
        (first(20), None, UNSEEN),
        (first(19), None, EVALUATED),
        (first(0), None, EVALUATED),
        (first(60), np.arange(1000) // 20, EVALUATED),  # Three inputs of fifty, each drawn twenty times.
        (first(500), np.arange(1000) // 125, UNSEEN),  # Four of eight.
        (COIN[:, 0] == 1, None, EVALUATED),
    ],
)
def test_unseen_inputs_are_judged_unless_there_are_hardly_any(unseen, keys, curve):
    assert usual_thresholds(COIN, unseen, keys=keys).curve == curve


def test_noisy_labels_are_judged_on_unseen_inputs_unless_those_are_harder():
    even = np.where(np.eye(2)[COIN], 0.95, 0.05)
    assert usual_thresholds(COIN, first(200), even).curve == UNSEEN
    assert (
        usual_thresholds(COIN, first(200), np.where(first(200)[:, None, None], 0.5, even)).curve == EVALUATED
    )


@pytest.mark.parametrize(
    "settings, expected",
    [
        ({"length": 3, "train_size": 2, "model": "mlp"}, PAPER_THRESHOLDS),
        ({"task": "modular-addition"}, PAPER_THRESHOLDS),
        ({"task": "sparse-parity", "task_options": {"bits": 10}}, Thresholds(0.95, 0.8, UNSEEN)),
        ({"task": "surface-code"}, Thresholds(0.8539, 0.8172)),
        ({"task": "surface-code", "task_options": {"distance": 5}}, Thresholds(0.8328, 0.7694)),
    ],
)
def test_the_built_in_tasks(settings, expected):
    assert make_request(engine="torch", **settings).spec.thresholds == expected


def test_a_given_level_wins_and_the_other_makes_way():
    coin = Thresholds.above(0.5)
    assert Levels(0.8, 0.5).over(coin) == PAPER_THRESHOLDS
    assert Levels(0.8, None).over(coin) == Thresholds(0.8, 0.75)
    assert Levels(0.4, None).over(coin) == Thresholds(0.4, 0.25)
    assert Levels(None, 0.95).over(coin) == Thresholds(0.98, 0.95)
    with pytest.raises(UsageError, match="Thresholds need"):
        Levels(0.4, None).of(None)


@pytest.mark.parametrize("own, other", [((0.6, 0.3), (0.7, 0.4)), ((0.98, 0.8), (0.99, 0.81))])
def test_the_control_moves_from_the_own_levels(own, other):
    assert Thresholds(*own, UNSEEN).raised() == Thresholds(*other, UNSEEN)
