"""The groups of inputs that `by_group` measures."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from pgmech.analyses.geometry.reading.checks import as_array, names, numbers, shaped
from pgmech.analyses.options.predictions import MAX_GROUPS
from pgmech.errors import UsageError


def checked_groups(value: Any, n_inputs: int) -> NDArray[Any]:
    """A name or a number for each input."""
    groups = as_array("groups", value)
    fractions = groups.dtype.kind == "f" and (numbers("groups", groups, -(2**62), 2**62) % 1).any()
    if not fractions:
        groups = names("groups", groups)
    groups = shaped("groups", groups[:, 0] if groups.shape[1:] == (1,) else groups, input=n_inputs)
    if (count := len(np.unique(groups))) > MAX_GROUPS:
        raise UsageError(f"{count:,} groups are past the limit of {MAX_GROUPS:,}. Put them into bins.")
    return groups


def task_groups(task: Any, inputs: NDArray[Any], labels: NDArray[Any], name: str) -> NDArray[Any]:
    """The task's own grouping called `name`."""
    known = task.groups(inputs, labels)
    if name not in known:
        raise UsageError(f"The task has no groups called {name!r}. It has: {', '.join(known) or 'none'}.")
    return checked_groups(known[name], len(labels))
