"""The near-ultrametric fraction P(δ_um < 0.1) of Sec. 4.1.

Three replicas have three similarities, q1 ≤ q2 ≤ q3. In an exact tree the two smallest are equal, and
δ_um = (q2 − q1) / (q3 − q1) says how far a triple is from that.
"""

import math

import numpy as np

from pgmech.stats.estimate import TOLERANCE, Array, Estimate, Mask, checked
from pgmech.stats.resampling import jackknife_se

NEAR = 0.1
MAX_TRIPLES = 5_000_000


class Triples:
    """All triples of `count` replicas or, if there are more than `limit`, that many random ones."""

    def __init__(self, count: int, *, limit: int = MAX_TRIPLES, seed: int = 0) -> None:
        self.count = count
        if math.comb(count, 3) > limit:
            rng = np.random.default_rng(seed)
            a, b, c = (rng.integers(count - taken, size=limit) for taken in range(3))
            # Skip the replicas already drawn, so that the three are distinct.
            b += b >= a
            c += c >= np.minimum(a, b)
            c += c >= np.maximum(a, b)
        else:
            before = np.triu(np.ones((count, count), np.bool_), 1)
            a, b, c = np.nonzero(before[:, :, None] & before)
        self.replicas = (a, b, c)
        self._sides = (a * count + b, a * count + c, b * count + c)

    def classify(self, similarity: Array) -> tuple[Mask, Mask]:
        """Which triples are near-ultrametric, and which are counted: δ_um is undefined where q1 = q3."""
        x, y, z = (similarity.ravel().take(side) for side in self._sides)
        low, high = np.minimum(x, y), np.maximum(x, y)
        q1, q2, q3 = np.minimum(low, z), np.maximum(low, np.minimum(high, z)), np.maximum(high, z)
        counted = q3 - q1 > TOLERANCE
        # Outputs of exactly ±1 can give δ_um = 0.1. The tolerance keeps rounding from counting that as near.
        return counted & (q2 - q1 < (NEAR - TOLERANCE) * (q3 - q1)), counted

    def fraction(self, similarity: Array) -> float:
        """The share of the counted triples that are near-ultrametric; NaN if none is counted."""
        near, counted = map(np.count_nonzero, self.classify(similarity))
        return float(near / counted) if counted else math.nan

    def estimate(self, similarity: Array) -> Estimate:
        """The fraction with its jackknife error. Leaving a replica out drops the triples that hold it."""

        def totals(chosen: Mask) -> Array:
            """The number of chosen triples with each replica left out, and last with none left out."""
            holding = sum(np.bincount(corner[chosen], minlength=self.count) for corner in self.replicas)
            return np.asarray(chosen.sum() - np.append(holding, 0), np.float64)

        near, counted = map(totals, self.classify(similarity))
        *deleted, whole = near / np.where(counted > 0, counted, np.nan)
        return checked(
            whole,
            jackknife_se(deleted),
            no_value="every triple is equilateral",
            no_error="with one replica left out, no triple has a δ_um",
        )
