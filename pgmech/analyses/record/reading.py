"""What a user gives `record` and `log`, as checked arrays and numbers."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pgmech.arrays import SLACK, as_array, numbers
from pgmech.errors import PgmechError, SignatureError, UsageError
from pgmech.observables.labels import as_labels
from pgmech.options import plain
from pgmech.predictions.files.rows import (
    Frame,
    frame_outputs,
    groups_of,
    in_order_of,
    read_groups,
    read_labels,
    without_headers,
)
from pgmech.predictions.forms import Classified, classify, suspected_form
from pgmech.text import counted
from pgmech.training.history import TRAIN_SCORES

log = logging.getLogger("pgmech")

_OWN_CURVES = (*TRAIN_SCORES, "lr", "grad_norm", "weight_norm")  # What only the user's loop knows.
# Whether the module that gave the logits keeps them within two bounds, whatever its weights.
Bounded = Callable[[float, float], bool]


class Reader:
    """One replica's evaluation set, against which the logits of each epoch are read.

    `arrays` has copies of the `labels`, as `[input, position]`, and of any `inputs` and `groups`.
    """

    def __init__(self, labels: Any, inputs: Any, groups: Any) -> None:
        self.arrays = {"labels": as_labels(labels).copy()}
        count = len(self.arrays["labels"])
        self._labels = replace(read_labels(labels), values=self.arrays["labels"])
        self._numbered: NDArray[Any] | None = None  # The labels as class numbers, once logits are read.
        self._may_be_probabilities = True  # Until one epoch's values show that they are not.
        if isinstance(inputs, Mapping):
            raise UsageError(
                "`inputs` must be one array or tensor, not a dict. Leave it out, run the model yourself, and "
                "give log(epoch, model, logits=...)."
            )
        if inputs is not None:
            self.arrays["inputs"] = numbers("inputs", inputs).copy()
            if self.arrays["inputs"].shape[:1] != (count,):
                raise UsageError(
                    f"There are {count:,} `labels`, but `inputs` has the shape {self.arrays['inputs'].shape}."
                )
        if groups is not None:
            self.arrays["groups"] = groups_of(self._labels, read_groups(groups)).copy()

    def read(
        self, given: Any, epoch: int, name: str, bounded: Bounded | None
    ) -> tuple[NDArray[Any], NDArray[Any]]:
        """The labels as class numbers, and a copy of the logits as `[input, position]` or with the class."""
        labels, notes = self.arrays["labels"], list[str]()
        if isinstance(given, Frame) and not given.isna().to_numpy().any():
            rows = frame_outputs("`logits`", given, "logits", self._labels)
            [rows], notes = in_order_of(self._labels, without_headers([rows], len(labels)))
            assert rows.columns
            given, labels = rows.values, rows.columns.classes_of(labels)
        array = as_array("logits", given)
        if array.dtype.kind == "f" and not (array < np.inf).all():
            raise PgmechError(f"The logits of epoch {epoch} hold NaN or ∞, so the training has diverged.")
        found = classify(labels, "logits", array[None])
        doubts = []
        if self._may_be_probabilities and _is_one_hot(found.outputs):
            notes.append("The logits are one-hot, so they are read as hard answers, which count as certain.")
            found = replace(found, outputs=np.where(found.outputs == 1, 0.0, -np.inf))
        elif self._may_be_probabilities:
            doubts = self._refuse_probabilities(found, bounded)
        if self._numbered is None:
            log.info("%s: The logits are read as %s.", name, _axes(found))
            # As warnings, which a script shows by default: nothing else says what was assumed.
            for remark in (*notes, *found.notes, *doubts, *found.warnings):
                log.warning("%s: %s", name, remark)
        elif not np.array_equal(found.labels, self._numbered):
            raise UsageError(f"The `logits` of epoch {epoch} number the classes otherwise than the earlier.")
        self._numbered = found.labels
        return found.labels, np.array(found.outputs[0], np.result_type(array.dtype, np.float32))

    def _refuse_probabilities(self, found: Classified, bounded: Bounded | None) -> list[str]:
        """Raise if the logits are plainly something else. Else, a warning if they may be."""
        form, is_certain = suspected_form(found.outputs, found.labels)
        self._may_be_probabilities = form is not None
        if form is None:
            return []
        if bounded and not is_certain:
            is_certain = bounded(0, 1) if form == "probabilities" else bounded(-np.inf, 0)
        if not is_certain and (bounded or form == "log_probabilities"):
            return []
        if found.outputs.ndim == 4:
            seen, cure = "sum to 1 over the classes, as a softmax's probabilities do", "p.log()"
        elif form == "probabilities":
            seen, cure = "lie within 0 and 1, as a sigmoid's probabilities do", "p.logit(eps=1e-7)"
        else:
            seen, cure = "are never positive, as log-probabilities are", "p.exp().logit(eps=1e-7)"
        doubt = f"The logits {seen}. If so, log the model without that last step, or give logits={cure}."
        if is_certain:
            raise UsageError(f"{doubt} If not, give a logit for each class, and add 1 to them all.")
        return [doubt]


def _is_one_hot(outputs: NDArray[Any]) -> bool:
    return bool(outputs.ndim == 4 and (outputs.sum(-1) == 1).all() and np.isin(outputs, (0, 1)).all())


def _axes(found: Classified) -> str:
    n_inputs, n_positions = found.labels.shape
    axes = [counted(n_inputs, "input")]
    if n_positions > 1:
        axes.append(counted(n_positions, "position"))
    classes = f"{found.n_classes:,} classes" if found.outputs.ndim == 4 else "one logit, for class 1 of two"
    return ", ".join([*axes, classes])


def checked_curves(curves: dict[str, Any]) -> dict[str, float]:
    unknown = [name for name in curves if name not in _OWN_CURVES]
    if unknown:
        raise SignatureError(f"log() has no argument `{unknown[0]}`. It keeps {', '.join(_OWN_CURVES)}.")
    values = {name: plain(value) for name, value in curves.items()}
    for name, value in values.items():
        if not isinstance(value, Real):
            raise UsageError(f"`{name}` must be one number, not {value!r}.")
        if name.endswith("_acc"):
            if float(value) < 0 or float(value) > 1 + SLACK:  # NaN passes, as not measured.
                raise UsageError(
                    f"`{name}` is a share from 0 to 1, not {value:g}. Divide a percentage by 100."
                )
            values[name] = min(float(value), 1.0)
    return values
