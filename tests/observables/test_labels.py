"""The one reader of labels, and the one overlap of K classes."""

import numpy as np
import pytest
from scipy.special import softmax

from pgmech.errors import UsageError
from pgmech.observables.labels import as_labels, class_numbers
from pgmech.observables.overlaps import class_spins
from pgmech.predictions.decomposition import decompose
from pgmech.predictions.outputs import convert
from pgmech.training.evaluation import scores


@pytest.mark.parametrize(
    ("given", "n_classes", "numbers", "classes"),
    [
        ([2, 0, 2], 5, [2, 0, 2], []),
        ([True, False], 2, [1, 0], []),
        ([3.0, 1.0, 2.0], 3, [2, 0, 1], [1, 2, 3]),
        ([1, -1], 2, [1, 0], [-1, 1]),
        ([0, -1, 1], 3, [1, 0, 2], [-1, 0, 1]),
        ([255, 0], 2, [1, 0], [0, 255]),
        (["b", "a", "b"], 2, [1, 0, 1], ["a", "b"]),
    ],
)
def test_labels_are_numbered_as_the_outputs_are(given, n_classes, numbers, classes):
    found, named = class_numbers(as_labels(given), n_classes)
    assert (found[:, 0].tolist(), named) == (numbers, classes)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([0, 1, -100], "a loss ignores"),
        ([0, 2, -1], "holds -1"),
        ([0, 1, 255], "holds 255"),
        ([0, 0.5, 1], "whole numbers"),
        (["a", "b"], "for 3 classes, but `labels` has 2 values"),
        ([[[0]]], r"\[input, position\]"),
    ],
)
def test_labels_that_may_mean_something_else_are_refused(given, message):
    with pytest.raises(UsageError, match=message):
        class_numbers(as_labels(given), 3)


@pytest.mark.parametrize("n_classes", [2, 3, 7])
def test_training_dynamics_and_geometry_have_one_overlap(n_classes):
    rng = np.random.default_rng(n_classes)
    logits, labels = rng.normal(0, 2, (2, 20, 3, n_classes)), rng.integers(n_classes, size=(20, 3))
    p = softmax(logits, -1)
    expected = (n_classes * np.einsum("rijk,sijk->rs", p, p) / labels.size - 1) / (n_classes - 1)
    spins = np.array([class_spins(one).ravel() for one in logits])
    np.testing.assert_allclose(spins @ spins.T / spins.shape[1], expected)
    np.testing.assert_allclose(decompose(convert(logits, "logits", labels, n_classes)).raw, expected)
    assert scores(logits[0], labels)["q_self"] == pytest.approx(expected[0, 0])
