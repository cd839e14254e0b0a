"""What a user's labels mean. Geometry, recordings and probes all read them here."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pgmech.arrays import listed, names
from pgmech.errors import UsageError
from pgmech.stats.estimate import Indices

_IGNORED = -100  # The label that torch's losses pass over.
_UNLABELLED = (-1, 255)  # Data sets mark inputs without a label so, but they may also be classes.


def as_labels(given: Any) -> NDArray[Any]:
    """Labels `[input, position]`, as whole numbers or text."""
    labels = names("labels", given)
    if labels.ndim not in (1, 2):
        raise UsageError(f"`labels` must be [input] or [input, position], but its shape is {labels.shape}.")
    if labels.dtype.kind != "U" and (labels == _IGNORED).any():
        raise UsageError(f"`labels` holds {_IGNORED}, which marks what a loss ignores. Leave those out.")
    return labels.reshape(len(labels), -1)


def class_numbers(labels: NDArray[Any], n_classes: int) -> tuple[Indices, list[Any]]:
    """The labels as outputs for `n_classes` number them, from 0; and the label of each class.

    Labels that are such numbers already stay as they are, and the list is empty. Any others count in sorted
    order, so that every class must occur among them.

    >>> class_numbers(np.array([["dog"], ["cat"]]), 2)[1]
    ['cat', 'dog']
    """
    values = np.unique(labels)
    are_numbers = values.dtype.kind != "U"
    if are_numbers and values[0] >= 0 and values[-1] < n_classes:
        return labels, []
    # A run of numbers from 1 to K, or from −k to k, has no value to spare for a mark.
    is_run = are_numbers and len(values) == n_classes and values[0] in (1, -values[-1])
    if not is_run:
        refuse_unlabelled(values)
    if len(values) != n_classes:
        raise UsageError(
            f"The outputs are for {n_classes} classes, but `labels` has {len(values):,} values "
            f"({listed(values)}). Number the labels from 0 to {n_classes - 1}, as the outputs do."
        )
    return np.searchsorted(values, labels), values.tolist()


def refuse_unlabelled(distinct: NDArray[Any], known: Sequence[Any] = ()) -> None:
    """Raise if one of the distinct labels may mark an input without one. `known` are classes for certain."""
    values = distinct.tolist()
    if values in ([-1, 1], [0, 255]):
        return
    for mark in _UNLABELLED:
        follows_a_class = mark > 0 and mark - 1 in values
        if mark in values and mark not in known and not follows_a_class:
            raise UsageError(
                f"`labels` holds {mark}, which often marks an input without a label. Leave those inputs out; "
                "or, if it is a class, number the classes from 0."
            )


def refuse_one_hot(labels: NDArray[Any], remedy: str, key: str = "labels") -> None:
    """For labels with one output each. Scored so, answers that are wrong on every input are mostly right.

    `remedy` says how to confirm that the columns are separate questions.
    """
    ones, width = labels == 1, labels.shape[1]
    one_in_each_row = (ones.sum(1) == 1).all() and ones.any(0).sum() > 1
    if one_in_each_row and len(np.unique(labels)) == 2:
        raise UsageError(
            f"`{key}` is one-hot. For {width} classes, give each input's class, as in "
            f"labels={key}.argmax(1). For {width} separate yes-or-no labels, {remedy}."
        )
