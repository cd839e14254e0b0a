"""What a user's labels and outputs mean: how many classes there are, and which axis and value is which."""

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pgmech.analyses.geometry.options import MAX_CLASSES
from pgmech.analyses.geometry.reading.checks import names, numbers, shaped
from pgmech.errors import UsageError
from pgmech.stats.estimate import Indices

_RANGES = {
    "spins": (-1, 1),
    "logits": (-np.inf, np.inf),
    "probabilities": (0, 1),
    "log_probabilities": (-np.inf, 0),
}
FORMS = (*_RANGES, "predictions")
SUM_SLACK = 0.02  # Probabilities in half precision, or rounded in a table, miss 1 by up to about this.
_IGNORED = -100  # The label that torch's losses pass over.


@dataclass(frozen=True)
class Classified:
    labels: Indices  # [input, position], from 0 to `n_classes` − 1.
    n_classes: int
    outputs: NDArray[Any]  # [replica, input, position], or [replica, input, position, class]
    notes: list[str]
    warnings: list[str]


def listed(values: Any, most: int = 6) -> str:
    """The first few values, and the last."""
    texts = list(map(str, values))
    return ", ".join(texts if len(texts) <= most else [*texts[: most - 2], "…", texts[-1]])


def _is_one_hot(marks: NDArray[Any]) -> bool:
    ones = marks == 1
    return bool((ones.sum(1) == 1).all() and ones.any(0).sum() > 1 and len(np.unique(marks)) == 2)


def _single_warnings(form: str, outputs: NDArray[Any], labels: Indices) -> Iterator[str]:
    """Signs that one number for each output is not what it is called."""
    if form not in ("spins", "logits") or labels.min() == labels.max():
        return
    if outputs.min() >= 0 and outputs.max() <= 1:
        yield f"`{form}` lies within 0 and 1. If these are probabilities or bits, name them `probabilities`."
    elif form == "logits" and outputs.max() <= 0:
        yield (
            "No logit is positive, so every answer is 0. If these are log-probabilities, name them "
            "`log_probabilities`."
        )


def with_truth(given: Any, form: str, values: Any, n_classes: int | None) -> Classified:
    """Binary targets as bits or spins, and one output for each, which is for bit 1."""
    truth = numbers("truth", given)
    if truth.ndim not in (1, 2):
        raise UsageError(f"`truth` must be [input, position] or [input], but its shape is {truth.shape}.")
    truth = truth.reshape(len(truth), -1)
    # An array of all ones could be either. It is read as spins, unless its type is boolean or unsigned.
    if truth.dtype.kind not in "bu" and np.isin(truth, (-1, 1)).all():
        labels = (truth < 0).astype(np.intp)
    elif np.isin(truth, (0, 1)).all():
        labels = truth.astype(np.intp)
    else:
        raise UsageError(
            f"`truth` must be all ±1 or all 0/1, but it holds {np.unique(truth)[:5].tolist()}. Give other "
            "classes as `labels`."
        )
    outputs, (n_inputs, n_positions) = numbers(form, values, *_RANGES[form]), truth.shape
    if n_positions == 1 and outputs.ndim == 2:
        outputs = shaped(form, outputs, replica=None, input=n_inputs)[:, :, None]
    try:
        shaped(form, outputs, replica=None, input=n_inputs, position=n_positions)
    except UsageError as error:
        raise UsageError(f"{error} If its last axis is the class, give `labels`, not `truth`.") from None
    warnings = list(_single_warnings(form, outputs, labels))
    if _is_one_hot(truth):
        warnings.append(
            f"`truth` is one-hot, and is read as {n_positions} binary positions. If these are {n_positions} "
            "classes, give labels=truth.argmax(1) in place of `truth`."
        )
    return Classified(labels, 2, outputs, [], warnings)


def _refuse_misspelt(strangers: NDArray[Any], classes: NDArray[Any]) -> None:
    """A prediction `Cat.` beside the label `cat` would count as a wrong answer, and as a class of its own."""

    def bare(name: str) -> str:
        return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).casefold())

    known = {bare(name): name for name in classes.tolist() if isinstance(name, str)}
    for name in strangers.tolist() if known else ():
        if bare(name) in known:
            raise UsageError(
                f"The prediction {name!r} is not spelt as the label {known[bare(name)]!r}. Spell them alike "
                "or, if they are two classes, give the number of classes as --classes K."
            )


def _hard(labels: NDArray[Any], values: Any, n_classes: int | None) -> Classified:
    answers = names("predictions", values)
    if answers.ndim == 2 and labels.shape[1] == 1:
        answers = shaped("predictions", answers, replica=None, input=len(labels))[:, :, None]
    shaped("predictions", answers, replica=None, input=len(labels), position=labels.shape[1])
    if answers.dtype.kind != labels.dtype.kind:
        raise UsageError(
            f"The labels ({listed(np.unique(labels))}) and the predictions ({listed(np.unique(answers))}) "
            "must both be names, or both be numbers."
        )
    classes = np.union1d(labels, answers)
    if len(classes) < 2 and not n_classes:
        raise UsageError("The labels and predictions hold one class only. Give their number as --classes K.")
    if len(classes) > (n_classes or MAX_CLASSES):
        limit = f"--classes {n_classes}" if n_classes else f"the limit of {MAX_CLASSES:,}"
        raise UsageError(f"The labels and predictions hold {len(classes):,} values, more than {limit}.")
    warnings = []
    if len(strangers := np.setdiff1d(classes, labels)) and not n_classes:
        _refuse_misspelt(strangers, np.unique(labels))
        warnings.append(
            f"Some predictions are never a label ({listed(strangers)}), and count as further classes. Check "
            "that both name the classes alike, or confirm their number with --classes K."
        )
    indices = np.searchsorted(classes, labels), np.searchsorted(classes, answers)
    return Classified(indices[0], n_classes or len(classes), indices[1], [], warnings)


def _with_axes(form: str, outputs: NDArray[Any], labels: NDArray[Any]) -> NDArray[Any]:
    """The outputs with a position axis, and with a class axis unless there is one number for each label."""
    given, (n_inputs, n_positions) = outputs.shape, labels.shape
    if n_positions == 1 and outputs.ndim in (2, 3):
        outputs = outputs[:, :, None]
    if outputs.ndim not in (3, 4) or outputs.shape[1:3] != labels.shape:
        position = f", position={n_positions}" if n_positions > 1 else ""
        raise UsageError(
            f"`{form}` must have the axes [replica, input={n_inputs}{position}, class], but its shape is "
            f"{given}."
        )
    if outputs.ndim == 3 and _is_one_hot(labels):
        raise UsageError(
            "`labels` is one-hot. Give each input's class, as labels.argmax(1); or, if its columns are "
            "binary positions, give it as `truth`."
        )
    return outputs[..., 0] if outputs.shape[3:] == (1,) else outputs


def _class_warnings(form: str, outputs: NDArray[Any], labels: Indices) -> Iterator[str]:
    """Check a score for each class. One replica is taken at a time, to save memory."""
    for replica, one in enumerate(outputs):
        if form == "logits":
            if one.dtype.kind == "f" and one.max(-1).min() == -np.inf:
                raise UsageError(f"Replica {replica} has an input whose logits are all −∞.")
            continue
        totals = (one if form == "probabilities" else np.exp(one, dtype=np.float64)).sum(-1, np.float64)
        worst = np.unravel_index(np.abs(totals - 1).argmax(), totals.shape)
        if abs(totals[worst] - 1) > SUM_SLACK:
            raise UsageError(
                f"The last axis of `{form}` is read as the class, but the probabilities of replica {replica} "
                f"on input {worst[0]} sum to {totals[worst]:.4g}, not 1. Give raw scores as `logits`."
            )
    if form == "logits" and outputs.min() >= 0 and np.abs(outputs[0].sum(-1) - 1).max() <= SUM_SLACK:
        yield "`logits` sums to 1 over the classes. If these are probabilities, name them `probabilities`."
    n_classes, used = outputs.shape[3], np.unique(labels)
    if len(used) < n_classes and (len(used) <= 2 or labels.size >= 10 * n_classes):
        yield (
            f"The last axis of `{form}` is read as {n_classes} classes, but the labels use only {len(used)} "
            f"({listed(used)}). Check that it is the class, and that the labels count from 0."
        )


def with_labels(given: Any, form: str, values: Any, n_classes: int | None) -> Classified:
    """Labels of any number of classes, and hard answers, a score for each class, or one for two classes."""
    if form == "spins":
        raise UsageError("`spins` go with `truth`. With `labels`, give logits, probabilities or predictions.")
    labels = names("labels", given)
    if labels.ndim not in (1, 2):
        raise UsageError(f"`labels` must be [input] or [input, position], but its shape is {labels.shape}.")
    labels = labels.reshape(len(labels), -1)
    classes, notes = np.unique(labels), []
    if _IGNORED in classes.tolist():
        raise UsageError(f"`labels` holds {_IGNORED}, which marks what a loss ignores. Leave those out.")
    if form == "predictions":
        return _hard(labels, values, n_classes)

    outputs = _with_axes(form, numbers(form, values, *_RANGES[form]), labels)
    count = outputs.shape[3] if outputs.ndim == 4 else 2
    if classes.dtype.kind == "U" or classes[0] < 0 or classes[-1] >= count:
        if len(classes) != count:
            held = f"{count} classes" if outputs.ndim == 4 else "one number for each label, so 2 classes"
            raise UsageError(
                f"`{form}` has {held}, but `labels` has {len(classes):,} values ({listed(classes)}). Number "
                f"the labels from 0 to {count - 1}, as the outputs do."
            )
        labels = np.searchsorted(classes, labels)
        which = f"Each output is for {classes[1]}." if outputs.ndim == 3 else ""
        notes.append(f"The classes are the labels in sorted order: {listed(classes)}. {which}".strip())
    if outputs.ndim == 4 and count == labels.shape[1]:
        notes.append(
            f"There are as many positions as classes. The last axis of `{form}` is read as the class."
        )
    doubts = _class_warnings if outputs.ndim == 4 else _single_warnings
    return Classified(labels, count, outputs, notes, list(doubts(form, outputs, labels)))
