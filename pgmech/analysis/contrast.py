"""Contrasts of a diagnostic across retreats and between classes (Apps. A.2 and A.3). The unit is the seed."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

from pgmech.analysis.events import PAPER_THRESHOLDS, Thresholds, find_retreats

RESAMPLES = 20_000
# With fewer seeds, a percentile interval is little more than their range.
MIN_SEEDS = 3

Interval = tuple[float, float]


@dataclass(frozen=True)
class Pairing:
    """Two intervals of equal duration in one curve, as indices into it."""

    start: int
    end: int
    stable_start: int
    stable_end: int


@dataclass(frozen=True)
class EventContrast:
    """Eq. 36. Events are averaged within a seed first; the interval is 95%, by bootstrap over seeds."""

    n_events: int
    n_seeds: int
    delta_retreat: float | None
    delta_stable: float | None
    delta_delta: float | None
    delta_delta_ci: Interval | None


@dataclass(frozen=True)
class ClassContrast:
    """Medians by class, and retreat less stable with its 95% bootstrap interval."""

    counts: dict[str, int]
    medians: dict[str, float | None]
    difference: float | None
    difference_ci: Interval | None


@dataclass(frozen=True)
class PeakContrast:
    """Means over seeds, and retreat less peak with its paired 95% bootstrap interval."""

    n_seeds: int
    peak: float | None
    peak_se: float | None
    retreat: float | None
    retreat_se: float | None
    change: float | None
    change_ci: Interval | None


def pairings(
    accuracy: ArrayLike, times: ArrayLike, offset: int = 0, thresholds: Thresholds = PAPER_THRESHOLDS
) -> list[Pairing | None]:
    """For each retreat, the intervals of Eq. 36, or None where the curve has no room for them.

    Offset 0 is the fall itself. Offset k is an interval as long as the fall that ends k − 1 evaluations
    before last-high, so it holds none of the fall, and must be high throughout. Its control is the nearest
    high interval that stays clear of that run-up to any retreat: the usual control often is the run-up.
    """
    events = find_retreats(accuracy, thresholds, times=times)
    if not offset:
        return [event.stable and Pairing(event.last_high, event.retreat, *event.stable) for event in events]

    clock, high = np.asarray(times), np.asarray(accuracy) >= thresholds.reach
    index = {time: position for position, time in enumerate(clock.tolist())}
    calm, spans = high.copy(), []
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


def event_contrast(events: Sequence[tuple[Hashable, Sequence[float | None]]], seed: int = 0) -> EventContrast:
    """From each event's seed and its values in a `Pairing`'s order. Events with a None are left out."""
    by_seed = defaultdict(list)
    for replica, values in events:
        if None not in values:
            start, end, stable_start, stable_end = np.array(values, np.float64)
            by_seed[replica].append((end - start, stable_end - stable_start))
    if not by_seed:
        return EventContrast(0, 0, None, None, None, None)
    retreat, stable = np.array([np.mean(changes, 0) for changes in by_seed.values()]).T
    return EventContrast(
        n_events=sum(map(len, by_seed.values())),
        n_seeds=len(by_seed),
        delta_retreat=float(retreat.mean()),
        delta_stable=float(stable.mean()),
        delta_delta=float((retreat - stable).mean()),
        delta_delta_ci=_bootstrap(np.mean, [retreat - stable], seed),
    )


def class_contrast(classes: dict[str, Sequence[float | None]], seed: int = 0) -> ClassContrast:
    """From each class's values, of which `retreat` and `stable` are compared. Nones are left out."""
    values = {name: [x for x in members if x is not None] for name, members in classes.items()}
    pair = [values["retreat"], values["stable"]]

    def difference(retreat: Any, stable: Any, axis: int = -1) -> Any:
        return np.median(retreat, axis) - np.median(stable, axis)

    return ClassContrast(
        counts={name: len(members) for name, members in values.items()},
        medians={name: float(np.median(members)) if members else None for name, members in values.items()},
        difference=float(difference(pair[0], pair[1])) if all(pair) else None,
        difference_ci=_bootstrap(difference, pair, seed),
    )


def peak_contrast(pairs: Sequence[tuple[float | None, float | None]], seed: int = 0) -> PeakContrast:
    """From one (peak, retreat) pair for each seed. Pairs with a None are left out."""
    values = np.array([pair for pair in pairs if None not in pair], np.float64)
    if not len(values):
        return PeakContrast(0, None, None, None, None, None, None)
    peak, retreat = values.mean(0).tolist()
    peak_se, retreat_se = stats.sem(values).tolist() if len(values) > 1 else (None, None)
    interval = _bootstrap(np.mean, [values[:, 1] - values[:, 0]], seed)
    return PeakContrast(len(values), peak, peak_se, retreat, retreat_se, retreat - peak, interval)


def _bootstrap(statistic: Callable[..., Any], samples: Sequence[Any], seed: int) -> Interval | None:
    if min(map(len, samples)) < MIN_SEEDS:
        return None
    low, high = stats.bootstrap(
        samples, statistic, n_resamples=RESAMPLES, batch=2000, method="percentile", rng=seed
    ).confidence_interval
    return float(low), float(high)
