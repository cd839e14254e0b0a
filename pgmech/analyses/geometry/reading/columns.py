"""Which columns of a table hold the outputs, of what form, and for which class each is."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pgmech.analyses.geometry.reading.classes import listed
from pgmech.analyses.geometry.reading.text import column_name
from pgmech.errors import UsageError

INPUT_COLUMNS = ("input", "", "unnamed:_0", "index", "id", "idx")  # Those that say which input a row is.
LABEL_COLUMNS = ("label", "labels")
GROUP_COLUMNS = ("group", "groups")
_NO_OUTPUTS = (*INPUT_COLUMNS, *LABEL_COLUMNS, *GROUP_COLUMNS, "seed", "position", "epoch", "step")
_PROBABILITY, _CLASS = r"(?:probabilities|probability|probas?|probs?|p)", r"(?:[_.](.+)|(\d+))?"
_NAMES = {
    "logits": re.compile(rf"logits?{_CLASS}"),
    "log_probabilities": re.compile(rf"log_?{_PROBABILITY}{_CLASS}"),
    "probabilities": re.compile(rf"{_PROBABILITY}{_CLASS}"),
    "predictions": re.compile(r"(?:predictions?|predicted|preds?|y_pred)(?:_?(\d+))?"),
}
ASK_FORM = "Say what they hold: --outputs logits, probabilities, log-probabilities or predictions."


def natural(text: Any) -> list[Any]:
    """A key by which `p2` sorts before `p10`."""
    return [int(part) if place % 2 else part for place, part in enumerate(re.split(r"(\d+)", str(text)))]


@dataclass(frozen=True)
class OutputColumns:
    form: str
    names: list[str]

    def classes_of(self, labels: NDArray[Any]) -> NDArray[Any]:
        """Each label as the place of the column that is named after it; or unchanged, if one has none."""
        values, indices = np.unique(labels, return_inverse=True)
        if self.form == "predictions" or len(self.names) < 2:
            return labels
        stems = [re.sub(r"^[^\W\d]+?[_.]?(?=\d+$)", "", name) for name in self.names]
        matches = [_NAMES[self.form].fullmatch(name) for name in self.names]
        suffixes = [match and (match[1] or match[2]) for match in matches]
        wanted = list(map(column_name, values))
        for classes in (self.names, suffixes, stems):
            if set(wanted) <= set(classes) and len(set(wanted)) == len(wanted):
                return np.array([classes.index(name) for name in wanted])[indices].reshape(labels.shape)
        return labels

    def notes(self) -> list[str]:
        return [f"The outputs are the column{'s' * (len(self.names) > 1)} {listed(self.names)}."]


def _unnamed(names: list[str], labels: NDArray[Any]) -> list[str]:
    """Of columns whose names don't say what they hold: those named after classes, a numbered run, or all."""
    classes = set(map(column_name, np.unique(labels)))
    numbered = [name for name in names if re.fullmatch(r"\D*\d+", name)]
    if len(numbered) > 1 and len({re.sub(r"\d", "", name) for name in numbered}) == 1:
        return numbered
    return (
        [name for name in names if name in classes] if len(classes) > 1 and classes <= set(names) else names
    )


def output_columns(
    columns: Sequence[str], asked: str | None, labels: NDArray[Any], *, sort: bool = False
) -> OutputColumns:
    """`asked` is the user's `--outputs`. Numbered columns are put in natural order, and all if `sort`."""
    free = [name for name in columns if name not in _NO_OUTPUTS]
    named = {form: list(filter(pattern.fullmatch, free)) for form, pattern in _NAMES.items()}
    named = {form: names for form, names in named.items() if names}
    form = asked or next(iter(named), None)
    if not free:
        raise UsageError(f"no column holds outputs; there are only {listed(columns)}.")
    # Beside a prediction, a single probability is often the confidence in it, and not that of class 1.
    if form is None or (not asked and len(named) > 1 and len(named[form]) == 1):
        raise UsageError(f"the columns {listed(free)} can be read in several ways. {ASK_FORM}")
    if form not in named and form != "predictions":
        free = [name for name in free if name not in named.get("predictions", ())] or free
    names = named.get(form) or _unnamed(free, labels)
    numbered = all(name[-1].isdigit() for name in names)
    return OutputColumns(form, sorted(names, key=natural) if sort or numbered else names)
