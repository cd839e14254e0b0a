"""Retreats and endpoint classes of one block-accuracy curve (Secs. 3.3, 4.2 and A.2).

A curve has one value for each evaluation, and times are indices into it. A point is high at or above the
threshold `reach` (0.8 in the paper), and low below the threshold `fall` (0.5).
"""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pgmech.observables.overlaps import frontier
from pgmech.thresholds import EVALUATED, PAPER_THRESHOLDS, Thresholds


@dataclass(frozen=True)
class Retreat:
    """One fall from high to low. The next can only begin after a recovery."""

    reach: int  # The first reach, or the recovery from the retreat before.
    peak: int  # The best point from `reach` to `retreat`; the earliest on ties.
    last_high: int
    retreat: int  # The first low point.
    trough: int  # The worst point before recovery; the earliest on ties.
    recovery: int | None  # The first high point afterwards; None if the curve ends first.
    stable: tuple[int, int] | None = None  # Start and end of the control interval, if there is one.
    depth: float = field(default=np.nan, compare=False)  # The curve at the peak, less that at the trough.

    @property
    def window(self) -> slice:
        """From 20 points before the retreat to 30 after it, as in Fig. 4."""
        return slice(max(0, self.retreat - 20), self.retreat + 31)


def trained_accuracy(history: NDArray[Any], column: str = EVALUATED) -> NDArray[np.float64]:
    """The curve on which a run's reaches, retreats and class are judged, for the column `thresholds.curve`.

    An untrained network that is right by luck has learned no rule, so its accuracy counts as 0.
    """
    return np.where(history["update"] == 0, 0.0, history[column])


def first_reach(accuracy: ArrayLike, thresholds: Thresholds = PAPER_THRESHOLDS) -> int | None:
    """The first high point, or None if there is none."""
    high = np.flatnonzero(np.asarray(accuracy) >= thresholds.reach)
    return int(high[0]) if len(high) else None


def find_retreats(
    accuracy: ArrayLike, thresholds: Thresholds = PAPER_THRESHOLDS, *, times: ArrayLike | None = None
) -> list[Retreat]:
    """Every retreat, in order. `times` are the evaluations' updates, needed where they are uneven.

    Each retreat is matched with a stable interval, as its control. That is high throughout, lasts exactly as
    long as the fall from the last high point to the retreat, and shares no point with any retreat's fall.
    The nearest such interval is taken, the earlier on ties.

    >>> [event] = find_retreats([0.1, 0.9, 1.0, 0.85, 0.3, 0.2, 0.9])
    >>> event.peak, event.last_high, event.retreat, event.recovery
    (2, 3, 4, 6)
    """
    curve = np.asarray(accuracy, np.float64)
    high, low = curve >= thresholds.reach, curve < thresholds.fall
    retreats: list[Retreat] = []
    reach = first_reach(curve, thresholds)
    while reach is not None and low[reach:].any():
        fall = reach + int(low[reach:].argmax())
        recovery = fall + int(high[fall:].argmax()) if high[fall:].any() else None
        peak = reach + int(curve[reach:fall].argmax())
        last_high = int(np.flatnonzero(high[:fall])[-1])
        trough = fall + int(curve[fall:recovery].argmin())
        depth = float(curve[peak] - curve[trough])
        retreats.append(Retreat(reach, peak, last_high, fall, trough, recovery, depth=depth))
        reach = recovery

    clock = np.arange(len(curve)) if times is None else np.asarray(times)
    calm = high.copy()
    calm[[event.last_high for event in retreats]] = False
    breaks = np.concatenate([[0], np.cumsum(~calm)])  # How many points before each index are not calm.

    def stable_interval(event: Retreat) -> tuple[int, int] | None:
        lag = clock[event.retreat] - clock[event.last_high]
        ends = np.minimum(np.searchsorted(clock, clock + lag), len(curve) - 1)
        starts = np.flatnonzero((clock[ends] == clock + lag) & (breaks[ends + 1] == breaks[:-1]))
        if not len(starts):
            return None
        start = int(starts[np.abs(clock[starts] - clock[event.last_high]).argmin()])
        return start, int(ends[start])

    return [replace(event, stable=stable_interval(event)) for event in retreats]


def endpoint_class(accuracy: ArrayLike, thresholds: Thresholds = PAPER_THRESHOLDS) -> str:
    """The class of Table C1 at the curve's last point. For an earlier epoch, pass a shorter curve."""
    curve = np.asarray(accuracy, np.float64)
    reach = first_reach(curve, thresholds)
    if reach is None:
        return "never"
    if curve[reach:].min() >= thresholds.fall:
        return "stable"
    if curve[-1] < thresholds.fall:
        return "retreat"
    return "recovery" if curve[-1] >= thresholds.reach else "neither"


def endpoint_only_class(accuracy: ArrayLike, thresholds: Thresholds = PAPER_THRESHOLDS) -> str:
    """App. A.2's class, in which `stable` means ending strictly above the upper threshold."""
    curve = np.asarray(accuracy, np.float64)
    if endpoint_class(curve, thresholds) == "retreat":
        return "retreat"
    return "stable" if curve[-1] > thresholds.reach else "other"


@dataclass(frozen=True)
class RetreatSize:
    depth: float  # Block accuracy at the peak, minus that at the trough.
    updates: int  # From the retreat to the recovery, or to the end of the run if it is still open.
    delta_n_peak: float  # The largest Δ_N from the last high point to the recovery.
    frontier_loss: float  # The truth frontier at the last high point, less its lowest; NaN for one position.


def retreat_size(event: Retreat, history: NDArray[Any]) -> RetreatSize:
    end = len(history) - 1 if event.recovery is None else event.recovery
    span = history[event.last_high : end + 1]
    frontiers = frontier(span["m_by_position"])
    return RetreatSize(
        depth=event.depth,
        updates=int(history["update"][end] - history["update"][event.retreat]),
        delta_n_peak=float(span["delta_n"].max()),
        frontier_loss=float(frontiers[0] - frontiers.min()) if span["m_by_position"].shape[1] > 1 else np.nan,
    )
