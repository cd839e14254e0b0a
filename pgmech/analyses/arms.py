"""The table of arms, and what is said of an arm against its baseline.

An arm is one of the conditions that an experiment sets side by side: a cell in `events` and `compare`, the
branches with one start and one change in `branch`, or one side of the intervention's pairs.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from pgmech.results.wording import negligible, side
from pgmech.stats.paired import Difference, Means, Measure, adjusted, difference
from pgmech.stats.survival import Waits

Verdict = Literal["lower", "higher", "small", "unsure"]


@dataclass(frozen=True)
class Arm:
    name: str
    counts: Mapping[str, Any]  # Columns of its row that have no interval.
    measures: Mapping[str, Measure]

    def row(self) -> dict[str, Any]:
        """The counts, and each measure with its interval. A mean or a median says so, as in `mean_depth`."""
        row: dict[str, Any] = dict(self.counts)
        for name, measure in self.measures.items():
            prefix = {Means: "mean_", Waits: "median_"}.get(type(measure), "")
            row |= measure.estimate.columns(prefix + name, se=False)
        return row

    def waits(self, name: str) -> Waits:
        measure = self.measures[name]
        assert isinstance(measure, Waits)
        return measure


def against(arms: Sequence[Arm], baseline: Arm, measure: str) -> list[Difference]:
    """How one measure differs from the baseline's in each arm. `p_adjusted` allows for their number."""
    return adjusted([difference(arm.measures[measure], baseline.measures[measure]) for arm in arms])


def verdict(found: Difference, *, small: float, level: float = 0.05, equal: float = 0.0) -> Verdict:
    """What the data show of a difference, which would be `equal` for equal arms.

    It is small if its whole interval lies within `small` of that. It is lower or higher if the interval says
    so and the adjusted p-value is under `level` too.
    """
    if negligible(found, small, equal):
        return "small"
    direction = side(found, equal)
    if not direction or found.p_adjusted is None or found.p_adjusted >= level:
        return "unsure"
    return "higher" if direction > 0 else "lower"
