"""What became of each arm's replicas, and how two arms differ. Times are in updates."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pgmech.analyses.events.maths import Survival, kaplan_meier, updates_at_risk
from pgmech.observables.retreats import find_retreats, first_reach, trained_accuracy
from pgmech.stats.by_seed import Events, Waits, jackknifed, rate_ratio
from pgmech.stats.estimate import Array, Estimate, Mask
from pgmech.stats.intervals import difference_of, holm, proportion
from pgmech.thresholds import Thresholds

WAITS = ("time_to_learn", "time_to_retreat", "duration")


@dataclass(frozen=True)
class ArmRecord:
    """Of one arm. Arrays are `[seed]`, over the seeds of all the arms that are compared."""

    name: str
    present: Mask
    learned: Mask
    retreats: Events
    depths: Array  # The sum over the seed's retreats.
    waits: dict[str, Waits]  # To the first reach; from there to the first retreat; and to each recovery.

    @classmethod
    def of(
        cls, name: str, histories: Mapping[int, NDArray[Any]], seeds: Sequence[int], thresholds: Thresholds
    ) -> "ArmRecord":
        """From each replica's `update` and `block_acc`, by its seed."""
        counts, exposure, depths = np.zeros((3, len(seeds)))
        learned = np.zeros(len(seeds), np.bool_)
        waits: dict[str, list[tuple[int, int, bool]]] = {kind: [] for kind in WAITS}
        for place, seed in enumerate(seeds):
            if seed not in histories:
                continue
            updates, accuracy = histories[seed]["update"], trained_accuracy(histories[seed])
            reach, events = first_reach(accuracy, thresholds), find_retreats(accuracy, thresholds)
            waits["time_to_learn"].append((place, updates[-1 if reach is None else reach], reach is None))
            if reach is None:
                continue
            learned[place], counts[place] = True, len(events)
            exposure[place] = updates_at_risk(events, updates, reach)
            first = updates[events[0].retreat if events else -1]
            waits["time_to_retreat"].append((place, first - updates[reach], not events))
            for event in events:
                depths[place] += accuracy[event.peak] - accuracy[event.trough]
                length = updates[event.recovery or -1] - updates[event.retreat]
                waits["duration"].append((place, length, event.recovery is None))
        present = np.isin(seeds, list(histories))
        return cls(
            name, present, learned, Events(counts, exposure), depths, {k: _waits(waits[k]) for k in WAITS}
        )

    @property
    def share_learned(self) -> Estimate:
        return proportion(int(self.learned.sum()), int(self.present.sum()))

    def mean_depth(self, weights: Array) -> Array:
        return np.asarray(weights @ self.depths / (weights @ self.retreats.counts))

    def survival(self, kind: str) -> Survival | None:
        waits = self.waits[kind]
        return kaplan_meier(waits.times, waits.censored) if len(waits.times) else None

    def median(self, kind: str) -> Estimate:
        """A seed has at most one wait of the first two kinds, so Greenwood's band holds for those."""
        curve = self.survival(kind)
        if curve is None:
            return Estimate(None)
        interval = self.waits[kind].median_interval() if kind == "duration" else curve.median.ci
        return Estimate(curve.median.value, ci=interval)


def _waits(rows: Sequence[tuple[int, int, bool]]) -> Waits:
    seed, times, censored = np.array(rows, np.int64).reshape(-1, 3).T
    return Waits(seed, times.astype(np.float64), censored > 0)


@dataclass(frozen=True)
class Difference:
    """An arm against the baseline. Only the rate's test is adjusted for the number of arms."""

    arm: ArmRecord
    baseline: ArmRecord
    rate_ratio: Estimate
    p: float | None
    p_adjusted: float | None

    @property
    def n_pairs(self) -> int:
        return int((self.arm.present & self.baseline.present).sum())

    @property
    def share_learned(self) -> Estimate:
        """Newcombe's interval for paired shares. Seeds that only one arm has add no correlation."""
        both = self.arm.present & self.baseline.present
        overlap = both.sum() / np.sqrt(self.arm.present.sum() * self.baseline.present.sum())
        pairs = self.arm.learned[both], self.baseline.learned[both]
        return difference_of(self.arm.share_learned, self.baseline.share_learned, pairs, overlap)

    @property
    def depth(self) -> Estimate:
        fell = self.arm.retreats.counts + self.baseline.retreats.counts > 0
        return jackknifed(
            lambda weights: self.arm.mean_depth(weights) - self.baseline.mean_depth(weights), fell
        )

    def wait(self, kind: str) -> tuple[Estimate, float | None]:
        """The difference of the mean waits, cut to the longest time that both arms show; and that time."""
        ours, theirs = self.arm.waits[kind], self.baseline.waits[kind]
        if not (len(ours.times) and len(theirs.times)):
            return Estimate(None), None
        horizon = float(min(ours.known_until, theirs.known_until, max(*ours.times, *theirs.times)))

        def difference(weights: Array) -> Array:
            return ours.restricted_mean(weights, horizon) - theirs.restricted_mean(weights, horizon)

        present = np.isin(np.arange(len(self.arm.present)), [*ours.seed, *theirs.seed])
        return jackknifed(difference, present), horizon


def differences(arms: Sequence[ArmRecord], baseline: ArmRecord) -> list[Difference]:
    others = [arm for arm in arms if arm is not baseline]
    tests = [rate_ratio(arm.retreats, baseline.retreats) for arm in others]
    adjusted = holm([p for _, p in tests])
    return [Difference(arm, baseline, *test, p) for arm, test, p in zip(others, tests, adjusted, strict=True)]
