"""The split-half and persistence controls (Secs. 4.2 and 4.3)."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pgmech.analyses.geometry.maths.decomposition import Decomposition
from pgmech.analyses.geometry.maths.pairs import obtuse
from pgmech.analyses.geometry.maths.replicas import AccuracyHistory
from pgmech.analyses.options.predictions import SetOptions
from pgmech.stats.estimate import Mask, Undefined
from pgmech.stats.intervals import wilson


@dataclass(frozen=True)
class SplitHalf:
    n_obtuse: int  # Pairs with R^W < 0 on all the inputs.
    kept: float  # The share of them that are obtuse on both halves.
    ratios: tuple[float, float]  # Each half's count of obtuse pairs, over `n_obtuse`.


def split_half(whole: Decomposition, halves: Callable[[], list[Decomposition]]) -> SplitHalf:
    """Whether obtuse pairs are also obtuse on each half of the inputs. Those are costly, and come on call."""

    def obtuse_pairs(parts: Decomposition) -> Mask:
        found, members = np.zeros(parts.residual.shape, np.bool_), parts.with_residual
        found[np.ix_(members, members)] = obtuse(parts.similarity(members))
        return np.triu(found, 1)

    pairs = obtuse_pairs(whole)
    total = int(pairs.sum())
    if not total:
        raise Undefined("no pair is obtuse")
    first, second = map(obtuse_pairs, halves())
    kept = int((pairs & first & second).sum())
    return SplitHalf(total, kept / total, (int(first.sum()) / total, int(second.sum()) / total))


@dataclass(frozen=True)
class Persistence:
    earlier_epoch: float
    n_earlier: int  # In the class at the earlier epoch.
    n_still: int  # Of those, in it at the observation epoch, even if they left it in between.
    share: float
    share_ci: tuple[float, float]


def persistence(history: AccuracyHistory, settings: SetOptions) -> Persistence:
    """Whether replicas stay in their class, from an earlier epoch: by default, two thirds of the way."""
    name, wanted = settings.endpoint_class, settings.earlier_epoch
    if name == "memorization":
        raise Undefined("the training accuracy is known only at the observation epoch")
    if wanted is not None and wanted >= history.epochs[-1]:
        raise Undefined(f"--earlier-epoch {wanted:g} is not before epoch {history.epochs[-1]:g}")
    earlier = history.until(2 * history.epochs[-1] / 3 if wanted is None else wanted)
    if not len(earlier.epochs):
        raise Undefined("there is no evaluation that early")
    epoch = float(earlier.epochs[-1])
    then = earlier.members(name, settings.thresholds)
    if not then.any():
        raise Undefined(f"the class {name} is empty at epoch {epoch:g}")
    total, still = int(then.sum()), int((then & history.members(name, settings.thresholds)).sum())
    return Persistence(epoch, total, still, still / total, wilson(still, total))
