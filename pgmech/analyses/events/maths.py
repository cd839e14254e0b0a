"""What became of a set of replicas: when they learned, and how often and how long they retreated.

Times are in updates.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pgmech.observables.retreats import Retreat, find_retreats, first_reach, trained_accuracy
from pgmech.stats.by_seed import Events, Shares, Waits, jackknifed
from pgmech.stats.estimate import Array, Estimate, Mask
from pgmech.thresholds import Thresholds

WAITS = ("time_to_learn", "time_to_retreat", "duration")


def updates_at_risk(events: list[Retreat], updates: NDArray[Any], reach: int | None) -> int:
    """The updates in which a retreat could begin: those after the first reach that are not in a retreat."""
    if reach is None:
        return 0
    ends = [-1 if event.recovery is None else event.recovery for event in events]
    in_retreat = sum(updates[end] - updates[event.retreat] for event, end in zip(events, ends, strict=True))
    return int(updates[-1] - updates[reach] - in_retreat)


@dataclass(frozen=True)
class ArmRecord:
    """Of one set of replicas. Arrays are `[seed]`, over the seeds of all the sets that are compared."""

    name: str
    present: Mask
    learned: Mask
    retreats: Events
    depths: Array  # The sum over the seed's retreats.
    waits: dict[str, Waits]  # To the first reach; from there to the first retreat; and to each recovery.
    n_failed: int = 0
    updates_per_epoch: int = 1

    @classmethod
    def of(
        cls,
        name: str,
        replicas: Mapping[int, tuple[NDArray[Any], Thresholds]],
        seeds: Sequence[int],
        *,
        since: int = 0,
        n_failed: int = 0,
        updates_per_epoch: int = 1,
    ) -> "ArmRecord":
        """From each seed's history and thresholds. Retreats and risk up to `since` are a parent run's."""
        counts, exposure, depths = np.zeros((3, len(seeds)))
        learned = np.zeros(len(seeds), np.bool_)
        waits: dict[str, list[tuple[int, int, bool]]] = {kind: [] for kind in WAITS}
        for place, seed in enumerate(seeds):
            if seed not in replicas or not len(replicas[seed][0]):
                continue
            history, thresholds = replicas[seed]
            updates, accuracy = history["update"], trained_accuracy(history, thresholds.curve)
            reach, events = first_reach(accuracy, thresholds), find_retreats(accuracy, thresholds)
            waits["time_to_learn"].append((place, updates[-1 if reach is None else reach], reach is None))
            if reach is None:
                continue
            exposure[place] = updates_at_risk(events, np.maximum(updates, since), reach)
            first = updates[events[0].retreat if events else -1]
            waits["time_to_retreat"].append((place, first - updates[reach], not events))
            own = [event for event in events if updates[event.retreat] > since]
            learned[place], counts[place] = True, len(own)
            for event in own:
                depths[place] += event.depth
                length = updates[event.recovery or -1] - updates[event.retreat]
                waits["duration"].append((place, length, event.recovery is None))
        present, times = np.isin(seeds, list(replicas)), {kind: _waits(waits[kind]) for kind in WAITS}
        return cls(
            name, present, learned, Events(counts, exposure), depths, times, n_failed, updates_per_epoch
        )

    @property
    def n_replicas(self) -> int:
        return int(self.present.sum())

    @property
    def learning(self) -> Shares:
        return Shares(self.learned.astype(np.float64), self.present)

    def mean_depth(self, weights: Array) -> Array:
        return np.asarray(weights @ self.depths / (weights @ self.retreats.counts))

    @property
    def depth(self) -> Estimate:
        """The mean over retreats."""
        return jackknifed(self.mean_depth, self.retreats.counts > 0, self.retreats.n_clumps).within(0, 1)

    def shared_columns(self) -> dict[str, Any]:
        """Those that `events` and `compare` both give. One replica says nothing of the spread over seeds."""
        median = self.waits["duration"].median
        estimates = {
            "median_duration": _divided(median, self.updates_per_epoch),
            "median_duration_updates": median,
            "rate_per_update": self.retreats.rate,
        }
        columns = {"n_failed": self.n_failed, "updates_at_risk": int(self.retreats.exposure.sum())}
        for name, estimate in estimates.items():
            columns |= (estimate if self.n_replicas > 1 else Estimate(estimate.value)).columns(name, se=False)
        return columns


def _waits(rows: Sequence[tuple[int, int, bool]]) -> Waits:
    seed, times, censored = np.array(rows, np.int64).reshape(-1, 3).T
    return Waits(seed, times.astype(np.float64), censored > 0)


def _divided(estimate: Estimate, by: int) -> Estimate:
    value, low, high = (x and x / by for x in (estimate.value, *(estimate.ci or (None, None))))
    return Estimate(value, ci=estimate.ci and (low, high))
