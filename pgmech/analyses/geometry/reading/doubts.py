"""Outputs that can be read as they are called, but whose values show that they are something else."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from pgmech.analyses.geometry.maths.interpretation import better_order
from pgmech.analyses.geometry.maths.outputs import convert
from pgmech.analyses.geometry.reading.checks import SLACK
from pgmech.analyses.geometry.reading.classes import SUM_SLACK, Classified, listed
from pgmech.errors import UsageError

# True logits stay within 0 and 1 only while they are too small to tell two classes apart. So values there are
# probabilities if the classes' means lie this far apart: of one network, which may be midway through its
# training, and of several. Logits that are never positive are usual where one class is rare.
_APART_IN_ONE, _APART_IN_SEVERAL, _APART_IN_LOGS = 0.3, 0.05, 0.7
_NEAR_END = 0.02  # Nor do true logits reach this near to both 0 and 1, and pass neither.
_FEW_LABELS = 8


def _sums_to_one(outputs: NDArray[Any]) -> bool:
    """Along the last axis, for most inputs: rounding may take a few sums further from 1.

    One replica is taken at a time, to save memory.
    """
    return all(
        0 <= one.min() <= one.max() <= 1 + SLACK
        and np.quantile(np.abs(one.sum(-1, np.float64) - 1), 0.9) <= SUM_SLACK
        for one in outputs
    )


def suspected_form(found: Classified) -> tuple[str | None, bool]:
    """What else outputs that are called logits or spins may be, and whether that is beyond doubt."""
    outputs, ones = found.outputs, found.labels == 1
    if outputs.ndim == 4:
        return ("probabilities", True) if _sums_to_one(outputs) else (None, False)
    least, most = outputs.min(), outputs.max()
    if most <= 0 and least < 0:
        form, values, enough = "log_probabilities", np.exp(outputs, dtype=np.float32), _APART_IN_LOGS
    elif least >= 0 and 0 < most <= 1:
        form, values = "probabilities", outputs
        enough = _APART_IN_ONE if len(outputs) == 1 else _APART_IN_SEVERAL
    else:
        return None, False
    if ones.all() or not ones.any():
        return None, False
    means = values.mean(0, np.float64)
    apart = abs(means[ones].mean() - means[~ones].mean()) >= enough
    fills_range = form == "probabilities" and least <= _NEAR_END and most >= 1 - _NEAR_END
    return form, bool(ones.size >= _FEW_LABELS and (apart or fills_range))


def _refuse_softmax_over_positions(found: Classified) -> None:
    """As where a table's columns of 0 and 1 are one label and some other facts."""
    outputs, (n_inputs, n_positions) = found.outputs, found.labels.shape
    if outputs.ndim == 4 or n_positions == 1 or n_inputs < _FEW_LABELS or (found.labels.sum(1) == 1).all():
        return
    if _sums_to_one(outputs) and outputs.max() > outputs.min():
        raise UsageError(
            f"The labels have {n_positions} yes-or-no positions, but the probabilities sum to 1 over them, "
            "as those of classes do. Give each input's one class as its label."
        )


def refuse_other_form(form: str, found: Classified) -> list[str]:
    """Raise if the outputs are plainly not what they are called. Else, a warning if they may not be."""
    outputs = found.outputs
    if form == "probabilities":
        _refuse_softmax_over_positions(found)
    other, is_certain = suspected_form(found) if form in ("logits", "spins") else (None, False)
    if other is None or (form == "spins" and other != "probabilities"):
        return []
    seen = {"probabilities": "lies within 0 and 1", "log_probabilities": "is never positive"}[other]
    if outputs.ndim == 4:
        seen, cure = "sums to 1 over the classes", "add 1 to them all, which changes nothing"
    else:
        cure = "give two logits for each of the `labels`, of which the first is 0"
    doubt = f"`{form}` {seen}, as {other.replace('_', '-')} do. If so, name them `{other}`"
    doubt += f", or give --outputs {other.replace('_', '-')}"
    if is_certain:
        raise UsageError(f"{doubt}. If not, {cure}.")
    return [f"{doubt}."]


def refuse_other_order(form: str, found: Classified) -> None:
    """Raise if the outputs fit the classes far better in another order than the sorted one."""
    count, labels = found.n_classes, found.labels
    answers = (convert([one], form, labels, count).answers[0] for one in found.outputs)
    if better := better_order(labels, answers, count):
        accuracy, best, columns = better
        order = np.array(found.sorted_names or range(count))[np.argsort(columns)]
        raise UsageError(
            f"The outputs seem to be for the classes {listed(order)}: accuracy is {best:.0%} in that order, "
            f"and {accuracy:.0%} in sorted order. Number the labels from 0 as the outputs do, or name the "
            "outputs' columns after them."
        )
