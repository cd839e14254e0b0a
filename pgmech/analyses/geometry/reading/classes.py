"""What a user's labels and outputs mean: how many classes there are, and which axis and value is which."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pgmech.analyses.geometry.reading.checks import names, numbers, shaped
from pgmech.analyses.options.predictions import MAX_CLASSES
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
_UNLABELLED = (-1, 255)  # Data sets mark inputs without a label so, but they may also be classes.


@dataclass(frozen=True)
class Classified:
    labels: Indices  # [input, position], from 0 to `n_classes` − 1.
    n_classes: int
    outputs: NDArray[Any]  # [replica, input, position], or [replica, input, position, class]
    notes: list[str]
    warnings: list[str]
    sorted_names: Sequence[str] = ()  # The labels, if only their sorted order says which output is for which.


def listed(values: Any, most: int = 6) -> str:
    """The first few values, and the last."""
    texts = list(map(str, values))
    return ", ".join(texts if len(texts) <= most else [*texts[: most - 2], "…", texts[-1]])


def _refuse_one_hot(key: str, marks: NDArray[Any], n_classes: int | None) -> None:
    """Scored as binary positions, answers that are wrong on every input would be mostly right."""
    ones, width = marks == 1, marks.shape[1]
    if not ((ones.sum(1) == 1).all() and ones.any(0).sum() > 1 and len(np.unique(marks)) == 2):
        return
    if n_classes != 2 or width == 2:
        other = "--classes 2" if width > 2 else "the outputs a last axis for the two answers"
        raise UsageError(
            f"`{key}` is one-hot. For {width} classes, give each input's class, as in "
            f"labels={key}.argmax(1). For {width} separate yes-or-no labels, give {other}."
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
    _refuse_one_hot("truth", truth, n_classes)
    outputs, (n_inputs, n_positions) = numbers(form, values, *_RANGES[form]), truth.shape
    if n_positions == 1 and outputs.ndim == 2:
        outputs = shaped(form, outputs, replica=None, input=n_inputs)[:, :, None]
    try:
        shaped(form, outputs, replica=None, input=n_inputs, position=n_positions)
    except UsageError as error:
        raise UsageError(f"{error} If its last axis is the class, give `labels`, not `truth`.") from None
    return Classified(labels, 2, outputs, [], [])


def _refuse_unlabelled(classes: NDArray[Any], known: Sequence[Any]) -> None:
    """`known` are the values that are classes for certain."""
    values = classes.tolist()
    for mark in _UNLABELLED:
        follows_a_class = mark - 1 in values and mark > 0
        if mark in values and mark not in known and not follows_a_class and values not in ([-1, 1], [0, 255]):
            raise UsageError(
                f"`labels` holds {mark}, which often marks an input without a label. Leave those inputs out; "
                "or, if it is a class, number the classes from 0."
            )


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


def _as_whole(text: NDArray[Any]) -> NDArray[Any]:
    """Names as whole numbers, if they spell such, and no two the same one but for a final `.0`."""
    values, places = np.unique(text, return_inverse=True)
    digits = [re.sub(r"\.0+$", "", name) for name in values.tolist()]
    if not all(re.fullmatch(r"[-+]?[0-9]{1,18}", name) for name in digits):
        return text
    whole = np.array(list(map(int, digits)))
    return whole[places].reshape(text.shape) if len(set(whole)) == len(set(digits)) else text


def same_kind(first: NDArray[Any], second: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Two arrays of classes, both as numbers if they spell such. One table may write 07 for another's 7."""
    if "U" not in (first.dtype.kind, second.dtype.kind):
        return first, second
    whole = [_as_whole(one) if one.dtype.kind == "U" else one for one in (first, second)]
    if any(one.dtype.kind == "U" for one in whole):
        return first, second
    return whole[0], whole[1]


def _hard(labels: NDArray[Any], values: Any, n_classes: int | None) -> Classified:
    labels, answers = same_kind(labels, names("predictions", values))
    if answers.ndim == 2 and labels.shape[1] == 1:
        answers = shaped("predictions", answers, replica=None, input=len(labels))[:, :, None]
    shaped("predictions", answers, replica=None, input=len(labels), position=labels.shape[1])
    if answers.dtype.kind != labels.dtype.kind:
        raise UsageError(
            f"The labels ({listed(np.unique(labels))}) and the predictions ({listed(np.unique(answers))}) "
            "must both be names, or both be whole numbers. Scores belong in `logits` or `probabilities`."
        )
    _refuse_one_hot("labels", labels, n_classes)
    given, answered = np.unique(labels), np.unique(answers)
    _refuse_unlabelled(given, answered.tolist())
    classes = np.union1d(given, answered)
    if len(classes) < 2 and not n_classes:
        raise UsageError("The labels and predictions hold one class only. Give their number as --classes K.")
    if len(classes) > (n_classes or MAX_CLASSES):
        limit = f"--classes {n_classes}" if n_classes else f"the limit of {MAX_CLASSES:,}"
        raise UsageError(f"The labels and predictions hold {len(classes):,} values, more than {limit}.")
    warnings = []
    if len(strangers := np.setdiff1d(answered, given)) and not n_classes:
        _refuse_misspelt(strangers, given)
        if len(unanswered := np.setdiff1d(given, answered)):
            raise UsageError(
                f"Some predictions are never a label ({listed(strangers)}), and some labels are never "
                f"predicted ({listed(unanswered)}). Name the classes alike in both; or, if they are, give "
                "their number as --classes K."
            )
        warnings.append(
            f"Some predictions are never a label ({listed(strangers)}), and count as further classes. Check "
            "that both name the classes alike, or confirm their number with --classes K."
        )
    indices = np.searchsorted(classes, labels), np.searchsorted(classes, answers)
    return Classified(indices[0], n_classes or len(classes), indices[1], [], warnings)


def _with_axes(form: str, outputs: NDArray[Any], labels: NDArray[Any], n_classes: int | None) -> NDArray[Any]:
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
    if outputs.ndim == 3:
        _refuse_one_hot("labels", labels, n_classes)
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
                f"on input {worst[0]} sum to {totals[worst]:.4g}, not 1. Save rounded ones with more digits, "
                "and give raw scores as `logits`."
            )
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

    outputs = _with_axes(form, numbers(form, values, *_RANGES[form]), labels, n_classes)
    count = outputs.shape[3] if outputs.ndim == 4 else 2
    if classes.dtype.kind == "U" or classes[0] < 0 or classes[-1] >= count:
        # A run of numbers from 1 to K, or from −k to k, has no value to spare for a mark.
        is_run = classes.dtype.kind != "U" and len(classes) == count and classes[0] in (1, -classes[-1])
        _refuse_unlabelled(classes, classes.tolist() if is_run else ())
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
    warnings = list(_class_warnings(form, outputs, labels)) if outputs.ndim == 4 else []
    return Classified(
        labels, count, outputs, notes, warnings, classes.tolist() if classes.dtype.kind == "U" else ()
    )
