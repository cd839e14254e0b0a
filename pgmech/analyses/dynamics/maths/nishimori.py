"""The peaks of the Nishimori gap Δ_N, and how often it stays near zero (Sec. 3.3)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pgmech.analyses.dynamics.options import BAND
from pgmech.observables.retreats import trained_accuracy
from pgmech.stats.estimate import Estimate
from pgmech.stats.intervals import student
from pgmech.stats.resampling import Mean, pooled_mean
from pgmech.thresholds import PAPER_THRESHOLDS, Thresholds
from pgmech.training.history import History

POOLS = ("after_crossing", "after_crossing_low", "span")


def gap_peaks(history: History, band: float = BAND) -> NDArray[np.intp]:
    """The rows where Δ_N has a local maximum of at least `band`. The untrained state is ignored."""
    rows = np.flatnonzero(history["update"] > 0)
    gap = history["delta_n"][rows]
    return np.asarray(rows[1:-1][gap[1:-1] >= np.maximum(np.maximum(gap[:-2], gap[2:]), band)])


@dataclass(frozen=True)
class GapPool:
    """Δ_N over a pool of evaluations from all replicas. Each evaluation counts once."""

    observations: int
    peaks: int
    within: Mean  # The share with |Δ_N| ≤ band.
    above: Mean  # The share with Δ_N > band.
    delta_n: Mean
    q_self: Mean

    def overconfidence(self, n_inputs: int) -> Estimate:
        """Δ_N, with an interval that adds the luck of the inputs, which all replicas share, to their own.

        A history has no term for each input, so the terms' variance is taken at its most. For calibrated
        outputs that is q_self (1 − q_self), and overconfidence adds 2 Δ_N − Δ_N².
        """
        found = self.delta_n.estimate()
        if found.value is None or found.se is None:
            return found
        gap, q_self, excess = found.value, float(self.q_self.value), max(found.value, 0)
        luck = math.sqrt(max(q_self * (1 - q_self) + 2 * excess - excess**2, 0) / n_inputs)
        _, margin = student(0, luck, max(n_inputs - 1, 1))
        below, above = (math.hypot(margin, end - gap) for end in np.array(found.ci or (gap, gap)))
        return Estimate(gap, found.se, (gap - below, gap + above))


def gap_pools(
    histories: Sequence[History],
    span: tuple[float, float],
    thresholds: Thresholds = PAPER_THRESHOLDS,
    band: float = BAND,
) -> dict[str, GapPool]:
    """Δ_N over three pools of evaluations.

    `after_crossing` has those from a replica's first crossing on, and `after_crossing_low` the ones among
    them with a low accuracy. `span` has those between the two updates of `span`, both included.
    """
    chosen: dict[str, list[NDArray[np.bool_]]] = {name: [] for name in POOLS}
    for history in histories:
        accuracy, updates = trained_accuracy(history, thresholds.curve), history["update"]
        crossed = np.logical_or.accumulate(accuracy >= thresholds.reach)
        chosen["after_crossing"].append(crossed)
        chosen["after_crossing_low"].append(crossed & (accuracy < thresholds.fall))
        chosen["span"].append((span[0] <= updates) & (updates <= span[1]))
    return {name: _pool(histories, rows, band) for name, rows in chosen.items()}


def _pool(histories: Sequence[History], chosen: Sequence[NDArray[np.bool_]], band: float) -> GapPool:
    gaps = [history["delta_n"][rows] for history, rows in zip(histories, chosen, strict=True)]
    peaks = sum(rows[gap_peaks(history, band)].sum() for history, rows in zip(histories, chosen, strict=True))
    counts = list(map(len, gaps))

    def mean(terms: Sequence[ArrayLike]) -> Mean:
        return pooled_mean([np.sum(own) for own in terms], counts)

    within, above = mean([np.abs(gap) <= band for gap in gaps]), mean([gap > band for gap in gaps])
    q_self = mean([history["q_self"][rows] for history, rows in zip(histories, chosen, strict=True)])
    return GapPool(sum(counts), int(peaks), within, above, mean(gaps), q_self)
