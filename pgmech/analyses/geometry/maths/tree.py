"""The tree of R^W: its fit, its cut and its near-ultrametric triples (Sec. 4.1, Eqs. 27 and 28, Fig. 7).

Three replicas have three similarities, q1 ≤ q2 ≤ q3. In an exact tree the two smallest are equal, and
δ_um = (q2 − q1) / (q3 − q1) says how far a triple is from that. It is near-ultrametric if δ_um < 0.1.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
from scipy.cluster import hierarchy

from pgmech.predictions.decomposition import pair_values
from pgmech.stats.estimate import TOLERANCE, Array, Estimate, Indices, Mask, checked
from pgmech.stats.intervals import student
from pgmech.stats.resampling import jackknife_se

HALF_SAMPLES = 200
MIN_HALF = 4
FULL_DRAWS_REPLICAS = 600
MIN_DRAWS = 20
_ERRORS_BELOW = 3
NEAR = 0.1
MAX_TRIPLES = 5_000_000


def affordable(draws: int, count: int) -> int:
    """How many of `draws` random trees to fit on `count` replicas.

    A tree costs R², so past FULL_DRAWS_REPLICAS the number falls as 1/R², down to MIN_DRAWS.
    """
    return min(draws, max(MIN_DRAWS, int(draws * (FULL_DRAWS_REPLICAS / count) ** 2)))


@dataclass(frozen=True)
class Fit:
    """A tree, and how well its heights reproduce the distances. Both measures are NaN where undefined."""

    linkage: Array  # In SciPy's format.
    r_coph: float  # The cophenetic correlation, between distances and heights.
    r2_tree: float  # The share of the distances' variance that the heights explain.


def fit_tree(similarity: Array) -> Fit:
    """The average-linkage tree of the distances 1 − R^W, and its fit (Eq. 28)."""
    distances = np.maximum(1 - pair_values(similarity), 0)
    linkage = hierarchy.linkage(distances, "average")
    if np.ptp(distances) <= TOLERANCE:
        return Fit(linkage, math.nan, math.nan)
    heights = hierarchy.cophenet(linkage)
    x, y, misfit = distances - distances.mean(), heights - heights.mean(), distances - heights
    r_coph = x @ y / math.sqrt((x @ x) * (y @ y)) if np.ptp(linkage[:, 2]) > TOLERANCE else math.nan
    return Fit(linkage, float(np.minimum(r_coph, 1)), float(1 - misfit @ misfit / (x @ x)))


def fit_estimates(similarity: Array, fit: Fit, *, seed: int) -> dict[str, Estimate]:
    """r_coph and R²_tree, with errors from refitting on random halves of the set (a delete-half jackknife).

    The delete-one jackknife would overstate them: a tree changes in jumps, which it magnifies by √R.
    """
    count, rng = len(similarity), np.random.default_rng(seed)
    half = count // 2
    errors, no_error = np.full(2, np.nan), f"needs at least {2 * MIN_HALF} replicas"
    if half >= MIN_HALF:
        subsets = (rng.choice(count, half, replace=False) for _ in range(affordable(HALF_SAMPLES, count)))
        fits = (fit_tree(similarity[np.ix_(subset, subset)]) for subset in subsets)
        values = np.array([(one.r_coph, one.r2_tree) for one in fits])
        errors = values.std(0, ddof=1) * math.sqrt(half / (count - half))
        no_error = "the fit is undefined on some halves of the set"
    equidistant = "every pair is equally far apart"
    r2_tree = checked(fit.r2_tree, errors[1], no_value=equidistant, no_error=no_error)
    return {
        "r_coph": checked(fit.r_coph, errors[0], no_value=f"{equidistant} in the tree", no_error=no_error),
        "r2_tree": with_interval(r2_tree, count),
    }


def with_interval(fit: Estimate, count: int) -> Estimate:
    """R²_tree with an interval, from its error over `count` replicas.

    The upper end is Student's. A fit that is high by luck also has a small error, so the lower is further.
    """
    if fit.value is None or not fit.se:
        return fit
    return replace(
        fit, ci=(fit.value - _ERRORS_BELOW * fit.se, student(fit.value, fit.se, count - 1)[1])
    ).within(0, 1)


@dataclass(frozen=True)
class Cut:
    """The tree cut into at most K clusters, largest first. A mean over no pairs is None."""

    sizes: list[int]
    seeds: list[list[int]]
    means: list[list[float | None]]  # Mean R^W, [cluster, cluster].
    within: float | None  # Over all pairs that share a cluster.
    between: float | None  # Over all other pairs.
    undefined: dict[str, str]


def cluster_labels(linkage: Array, clusters: int) -> Indices:
    """Each leaf's cluster, where cluster 0 is the largest."""
    # Rounding the heights makes equal merges exactly equal, so that they are cut together or not at all.
    rounded = linkage.copy()
    rounded[:, 2] = linkage[:, 2].round(12)
    labels = hierarchy.fcluster(rounded, clusters, "maxclust") - 1
    return np.asarray(np.argsort(np.argsort(-np.bincount(labels), kind="stable"))[labels])


def cut_tree(similarity: Array, labels: Indices, seeds: Indices) -> Cut:
    member = np.eye(labels.max() + 1)[labels]
    sizes = member.sum(0)
    # Subtract the diagonal of R^W, which is 1: a replica is not paired with itself.
    sums = member.T @ similarity @ member - np.diag(sizes)
    pairs = np.outer(sizes, sizes) - np.diag(sizes)

    def mean(total: float, count: float) -> float | None:
        return float(total / count) if count else None

    undefined = {"within": "every cluster is a singleton"} if not pairs.trace() else {}
    return Cut(
        sizes=[int(size) for size in sizes],
        seeds=[sorted(seeds[labels == cluster].tolist()) for cluster in range(len(sizes))],
        means=[list(map(mean, *row)) for row in zip(sums, pairs, strict=True)],
        within=mean(sums.trace(), pairs.trace()),
        between=mean(sums.sum() - sums.trace(), pairs.sum() - pairs.trace()),
        undefined={"between": "there is one cluster"} if len(sizes) == 1 else undefined,
    )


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
