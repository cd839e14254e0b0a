"""Several sets side by side (Figs. 6, 8 and 9), and their average over training sets (Sec. 5.4)."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from pgmech.analyses.geometry.maths.analysis import Geometry
from pgmech.analyses.geometry.maths.references import TREE_STATISTICS
from pgmech.analyses.geometry.maths.replicas import Replicas
from pgmech.analyses.geometry.maths.selection import select
from pgmech.analyses.geometry.maths.summary import within_ranges
from pgmech.analyses.options.predictions import PAPER_MATCHED, SetOptions
from pgmech.stats.estimate import Estimate, Measured, Undefined
from pgmech.stats.intervals import mean_of

# A set smaller than this does not lower the matched count of the others: a few points always fit a tree.
MIN_COMMON_COUNT = 8

# A tree's fit depends on the replica count, so it is averaged only at the matched one.
COUNT_DEPENDENT = ("r_coph", "r2_tree")


@dataclass(frozen=True)
class Average(Measured):
    """Means over n training sets, each counted once.

    The error is their standard deviation over √n, which already includes the noise from finite replicas.
    """

    name: str
    endpoint_class: str
    n_training_sets: int
    sets: list[str]


def common_count(sets: Iterable[tuple[Replicas, SetOptions]]) -> int:
    """The matched count for comparing these sets: the paper's, or the size of the smallest if less."""
    counts = [PAPER_MATCHED]
    for replicas, settings in sets:
        with suppress(Undefined):
            counts.append(len(select(replicas, settings.endpoint_class, settings.thresholds)))
    return min(count for count in counts if count >= MIN_COMMON_COUNT)


def average(name: str, sets: Sequence[Geometry]) -> Average:
    """The average of sets that differ only in their training set."""

    def over_sets(values: list[float | None]) -> Estimate:
        # Leaving out the training sets that lack a value would bias the average.
        if None in values:
            return Estimate(None, reason=f"undefined for {values.count(None)} of the training sets")
        return mean_of(np.array(values), "training sets")

    estimates = {
        key: over_sets([one.estimates[key].value for one in sets])
        for key in sets[0].estimates
        if key not in COUNT_DEPENDENT
    }
    for key in TREE_STATISTICS:
        values = [one.matched.estimates[key].value if one.matched else None for one in sets]
        estimates[f"matched_{key}"] = over_sets(values)
    return Average(
        within_ranges(estimates), name, sets[0].settings.endpoint_class, len(sets), [one.name for one in sets]
    )
