"""How a probed quantity differs across a retreat and between classes (Apps. A.2 and A.3).

Seeds are the independent units: every error and interval comes from the spread between seeds.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from pgmech.observables.retreats import find_retreats
from pgmech.stats.estimate import TOLERANCE, Array, Estimate
from pgmech.stats.intervals import mean_of, student
from pgmech.stats.paired import Difference, Means, difference
from pgmech.thresholds import PAPER_THRESHOLDS, Thresholds

MIN_SEEDS = 3
INTERVALS_NOTE = (
    "Intervals are 95%, over seeds: for a mean, Student's t, lengthened on the side of the skew; for a "
    f"difference of medians, Bonett and Price's with Welch's t. There is none with fewer than {MIN_SEEDS} "
    "seeds, or where all of them tie. Each is one comparison's own. p_adjusted allows for the number of "
    "comparisons, by Holm's method. Among several, a finding needs it to be under 0.025."
)
_TOO_FEW, _TIED = f"needs at least {MIN_SEEDS} seeds", "the seeds all give the same value"


@dataclass(frozen=True)
class Change(Difference):
    """A difference, with what it takes to say whether it is large."""

    size: float = 0.0  # The median magnitude of the values that are compared.


@dataclass(frozen=True)
class Pairing:
    """A fall of the accuracy and its control, an equally long stable interval, as indices into the curve."""

    start: int
    end: int
    stable_start: int
    stable_end: int


@dataclass(frozen=True)
class EventContrast:
    """Eq. 36. An event is a retreat with its control. Events are averaged within each seed first."""

    events_by_seed: dict[int, int]  # The count, for the seeds that have any.
    delta_retreat: Estimate  # The change across the fall.
    delta_stable: Estimate  # The change across the control.
    delta_delta: Change  # The first less the second.

    @property
    def n_events(self) -> int:
        return sum(self.events_by_seed.values())

    @property
    def n_seeds(self) -> int:
        return len(self.events_by_seed)


@dataclass(frozen=True)
class ClassContrast:
    """A quantity's median in each of App. A.2's classes."""

    counts: dict[str, int]
    medians: dict[str, Estimate]
    difference: Change  # The median of the class retreat, less that of the class stable.


@dataclass(frozen=True)
class PeakContrast:
    """A quantity's mean over seeds at the peak of accuracy before the first retreat, and at that retreat."""

    n_seeds: int
    peak: Estimate
    retreat: Estimate
    change: Change  # Retreat less peak, with the error of paired values.


def pairings(
    accuracy: ArrayLike, times: ArrayLike, offset: int = 0, thresholds: Thresholds = PAPER_THRESHOLDS
) -> list[Pairing | None]:
    """For each retreat, the intervals of Eq. 36, or None where the curve has no room for them.

    Offset 0 is the fall itself, from the last evaluation with high accuracy to the first with low accuracy.
    Offset k looks at the run-up instead: an interval as long as the fall, which ends k − 1 evaluations before
    the last high one and must be high throughout. The fall's own control often lies in the run-up, so for
    k > 0 the control is the nearest high interval that overlaps no retreat's run-up.
    """
    events = find_retreats(accuracy, thresholds, times=times)
    if not offset:
        return [Pairing(one.last_high, one.retreat, *one.stable) if one.stable else None for one in events]

    clock, high = np.asarray(times), np.asarray(accuracy) >= thresholds.reach
    index = {time: position for position, time in enumerate(clock.tolist())}
    calm, spans = high.copy(), []  # `calm` marks the evaluations that a control may use.
    for event in events:
        end, lag = event.last_high - offset + 1, clock[event.retreat] - clock[event.last_high]
        calm[np.searchsorted(clock, clock[max(end, 0)] - lag) : event.retreat] = False
        spans.append((index.get(clock[end] - lag) if end >= 0 else None, end, lag, event.last_high))

    def pairing(start: int | None, end: int, lag: int, last_high: int) -> Pairing | None:
        if start is None or not high[start : last_high + 1].all():
            return None
        ends = {int(first): index.get(clock[first] + lag) for first in np.flatnonzero(calm)}
        free = [(first, last) for first, last in ends.items() if last and calm[first : last + 1].all()]
        if not free:
            return None
        return Pairing(start, end, *min(free, key=lambda span: abs(clock[span[0]] - clock[start])))

    return [pairing(*span) for span in spans]


def event_contrast(events: Sequence[tuple[int, Sequence[float | None]]]) -> EventContrast:
    """Takes each event's seed and its four values, in the order of `Pairing`. Skips events with a None."""
    by_seed = defaultdict(list)
    for seed, values in events:
        if None not in values:
            by_seed[seed].append(values)
    if not by_seed:
        none = Change(None, reason="no retreat has a control interval and a value")
        return EventContrast({}, none, none, none)
    own = [np.array(values, np.float64) for values in by_seed.values()]
    retreat, stable = np.array([(one[:, 1::2] - one[:, ::2]).mean(0) for one in own]).T
    size, no_change = _size(np.concatenate(own)), np.zeros(len(own))
    return EventContrast(
        {seed: len(values) for seed, values in by_seed.items()},
        _paired_change(retreat, no_change, size),
        _paired_change(stable, no_change, size),
        _paired_change(retreat, stable, size),
    )


def class_contrast(classes: Mapping[str, Sequence[float | None]]) -> ClassContrast:
    """Takes each class's values, and compares those of `retreat` and `stable`. Skips a None."""
    values = {name: [x for x in members if x is not None] for name, members in classes.items()}
    return ClassContrast(
        counts={name: len(members) for name, members in values.items()},
        medians={name: _median(members, name) for name, members in values.items()},
        difference=_median_difference(values["retreat"], values["stable"]),
    )


def peak_contrast(pairs: Sequence[Sequence[float | None]]) -> PeakContrast:
    """Takes each seed's value at the peak and at the retreat. Skips pairs with a None."""
    values = np.array([pair for pair in pairs if None not in pair], np.float64)
    if not len(values):
        none = Change(None, reason="no seed has a value at both its peak and its retreat")
        return PeakContrast(0, none, none, none)
    peak, retreat = (mean_of(column, "seeds") for column in values.T)
    change = _paired_change(values[:, 1], values[:, 0], _size(values))
    return PeakContrast(len(values), peak, retreat, change)


def _size(values: ArrayLike) -> float:
    return float(np.median(np.abs(values)))


def _paired_change(values: Array, baseline: Array, size: float) -> Change:
    """The mean of each seed's value less its own baseline."""
    seeds = np.arange(len(values))
    found = difference(Means(seeds, values), Means(seeds, baseline))
    if len(seeds) < MIN_SEEDS:
        return Change(found.value, reason=_TOO_FEW)
    if found.se is None or found.ci is None:
        return Change(found.value, reason=_TIED)
    return Change(found.value, found.se, found.ci, p=found.p, size=size)


def _median(values: Sequence[float], name: str) -> Estimate:
    if not values:
        return Estimate(None, reason=f"no replica in the class {name} has a value")
    median = float(np.median(values))
    if len(values) < MIN_SEEDS:
        return Estimate(median, reason=_TOO_FEW)
    se = _median_se(values)
    return Estimate(median, se) if se else Estimate(median, reason=_TIED)


def _median_se(values: ArrayLike) -> float:
    """Price and Bonett's standard error of a median, from two order statistics about √n ranks from it.

    Where values tie, as counts do, a median moves in steps, so each value stands for a range of one step.
    """
    ordered = np.sort(np.asarray(values, np.float64))
    count, gaps = len(ordered), np.diff(ordered)
    step = gaps[gaps > 0].min() if gaps.any() and not gaps.all() else 0
    rank = max(round((count + 1) / 2 - math.sqrt(count)), 1)
    # The chance that the true median lies below the value of this rank, as a normal deviate.
    z = -special.ndtri(special.bdtr(rank - 1, count, 0.5))
    return float((ordered[-rank] - ordered[rank - 1] + step) / (2 * z))


def _median_difference(first: Sequence[float], second: Sequence[float]) -> Change:
    """Bonett and Price's 95% interval, with Welch's t in place of z, which is too short for a small class."""
    if not first or not second:
        return Change(None, reason="one of the two classes has no value")
    value, counts = float(np.median(first) - np.median(second)), np.array([len(first), len(second)])
    if counts.min() < MIN_SEEDS:
        return Change(value, reason=_TOO_FEW)
    errors, size = np.array([_median_se(first), _median_se(second)]), _size([*first, *second])
    se = math.hypot(*errors)
    if se <= TOLERANCE * size:  # An interval of zero width would claim too much.
        return Change(value, reason=_TIED)
    degrees_of_freedom = 1 / ((errors / se) ** 4 / (counts - 1)).sum()
    p = float(2 * special.stdtr(degrees_of_freedom, -abs(value) / se))
    return Change(value, se, student(value, se, degrees_of_freedom), p=p, size=size)
