"""What a user gives `record` and `log`, as checked arrays and numbers."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pgmech.analyses.geometry.reading.checks import SLACK, as_array, names, numbers
from pgmech.analyses.geometry.reading.classes import Classified, with_labels
from pgmech.analyses.geometry.reading.groups import checked_groups
from pgmech.errors import PgmechError, SignatureError, UsageError
from pgmech.options import plain
from pgmech.training.history import TRAIN_SCORES

_OWN_CURVES = (*TRAIN_SCORES, "lr", "grad_norm", "weight_norm")  # What only the user's loop knows.


class Reader:
    """One replica's evaluation set, against which the logits of each epoch are read.

    `arrays` has copies of the `labels`, as `[input, position]`, and of any `inputs` and `groups`.
    """

    def __init__(self, labels: Any, inputs: Any, groups: Any) -> None:
        given = names("labels", labels)
        if given.ndim not in (1, 2):
            raise UsageError(
                f"`labels` must be [input] or [input, position], but its shape is {given.shape}."
            )
        count = len(given)
        self.arrays = {"labels": given.reshape(count, -1).copy()}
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
            self.arrays["groups"] = checked_groups(groups, count).copy()

    def read(self, given: Any, epoch: int, name: str, model: Any) -> tuple[NDArray[Any], NDArray[Any]]:
        """The labels as class numbers, and a copy of the logits as `[input, position]` or with the class."""
        array = as_array("logits", given)
        if array.dtype.kind == "f" and not (array < np.inf).all():
            raise PgmechError(f"The logits of epoch {epoch} hold NaN or ∞, so the training has diverged.")
        found: Classified = with_labels(self.arrays["labels"], "logits", array[None], None)
        return found.labels, np.array(found.outputs[0], np.result_type(array.dtype, np.float32))


def checked_curves(curves: dict[str, Any]) -> dict[str, float]:
    for name in curves.keys() - _OWN_CURVES:
        raise SignatureError(f"log() has no argument `{name}`. It keeps {', '.join(_OWN_CURVES)}.")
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
