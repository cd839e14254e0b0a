"""The evaluations on which arms can be compared, and how two arms differ. Times are in updates."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median_high
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pgmech.analyses.events.maths import ArmRecord
from pgmech.stats.by_seed import jackknifed, rate_ratio, share_difference
from pgmech.stats.estimate import Array, Estimate
from pgmech.stats.intervals import holm

# The adjusted p-values below which a difference is a finding. The rate is the main measure, and the share
# that learns gets little more, so that all the findings together are false about 1 time in 20.
RATE_LEVEL, SHARE_LEVEL = 0.05, 0.01


def common_grid(curves: Sequence[NDArray[Any]], budgets: Sequence[Sequence[int]]) -> NDArray[Any]:
    """The updates at which all arms are judged. One that is evaluated more often would show more retreats.

    Each is the first by which every replica that still trains has been evaluated once more. So they are
    those of the sparsest arm, if one is the sparsest throughout. They end with the shortest arm: `budgets`
    has the lengths of each arm's replicas, and an arm is as long as half of them are.

    >>> common_grid([np.arange(0, 13, 2), np.arange(0, 10, 3), np.arange(2)], [[12], [9, 1]]).tolist()
    [3, 6, 9]
    """
    updates = np.union1d(0, np.concatenate(curves)).astype(np.int64)
    horizon = min((median_high(lengths) for lengths in budgets if lengths), default=updates[-1])
    following = np.zeros_like(updates)  # After each of them, the latest next evaluation, or 0 if none comes.
    for curve in curves:
        following = np.maximum(following, np.r_[curve, 0][np.searchsorted(curve, updates, "right")])
    step, grid = dict(zip(updates.tolist(), following.tolist(), strict=True)), [0]
    while 0 < step[grid[-1]] <= horizon:
        grid.append(step[grid[-1]])
    return np.array(grid[1:], np.int64)


def on_grid(history: NDArray[Any], grid: NDArray[Any]) -> NDArray[Any]:
    """The untrained state, and the latest evaluation at each of the grid's updates that the run lasts to."""
    updates = history["update"]
    latest = np.searchsorted(updates, grid[grid <= updates[-1]], "right") - 1
    return np.asarray(history[np.union1d(np.flatnonzero(updates == 0), latest)])


@dataclass(frozen=True)
class Difference:
    """An arm against the baseline. The adjustments are Holm's, for the number of arms."""

    arm: ArmRecord
    baseline: ArmRecord
    rate_ratio: Estimate
    p: float | None
    p_adjusted: float | None
    share_learned: Estimate
    share_p_adjusted: float | None

    @property
    def n_pairs(self) -> int:
        return int((self.arm.present & self.baseline.present).sum())

    @property
    def depth(self) -> Estimate:
        ours, theirs = self.arm.retreats, self.baseline.retreats
        return jackknifed(
            lambda weights: self.arm.mean_depth(weights) - self.baseline.mean_depth(weights),
            ours.counts + theirs.counts > 0,
            min(ours.n_clumps, theirs.n_clumps),
        ).within(-1, 1)

    def wait(self, kind: str) -> tuple[Estimate, float | None]:
        """The difference of the mean waits, cut to the longest time that both arms show; and that time."""
        ours, theirs = self.arm.waits[kind], self.baseline.waits[kind]
        if not (len(ours.times) and len(theirs.times)):
            return Estimate(None), None
        horizon = float(min(ours.known_until, theirs.known_until, max(*ours.times, *theirs.times)))

        def difference(weights: Array) -> Array:
            return ours.restricted_mean(weights, horizon) - theirs.restricted_mean(weights, horizon)

        present = np.isin(np.arange(len(self.arm.present)), [*ours.seed, *theirs.seed])
        seeds = min(len(np.unique(one.seed)) for one in (ours, theirs))
        return jackknifed(difference, present, seeds).within(-horizon, horizon), horizon


def differences(arms: Sequence[ArmRecord], baseline: ArmRecord) -> list[Difference]:
    others = [arm for arm in arms if arm is not baseline]
    rates = [rate_ratio(arm.retreats, baseline.retreats) for arm in others]
    shares = [share_difference(arm.learning, baseline.learning) for arm in others]
    rate_ps, share_ps = holm([p for _, p in rates]), holm([p for _, p in shares])
    return [
        Difference(arm, baseline, *rates[i], rate_ps[i], shares[i][0], share_ps[i])
        for i, arm in enumerate(others)
    ]
