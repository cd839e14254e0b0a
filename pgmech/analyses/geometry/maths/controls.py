"""The controls of Secs. 4.2 and 4.3 (shuffles, halves of the inputs, persistence), and independent noise.

Replicas that share one signal, and otherwise have independent noise of unequal size, have R^W = c_r c_s,
where c is the cosine to that signal. That fits a tree well, as a chain from the quietest replica to the
noisiest, and beats both of the paper's shuffles. So it is the null on which the tree's finding rests.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.cluster import hierarchy
from scipy.spatial.distance import squareform

from pgmech.analyses.geometry.maths.resampling import obtuse
from pgmech.analyses.geometry.maths.tree import Triples, affordable, fit_tree
from pgmech.analyses.options.predictions import SetOptions
from pgmech.predictions.decomposition import Decomposition, pair_values
from pgmech.predictions.predictions import AccuracyHistory
from pgmech.stats.estimate import TOLERANCE, Array, Mask, Undefined
from pgmech.stats.intervals import wilson

REFERENCE_TRIPLES = 100_000
_FITTING_STEPS = 100

Shuffle = Callable[[Array, np.random.Generator], Array]


def permute_entries(similarity: Array, rng: np.random.Generator) -> Array:
    """Shuffle the values of R^W among all pairs."""
    shuffled: Array = squareform(rng.permutation(pair_values(similarity)))
    np.fill_diagonal(shuffled, 1)
    return shuffled


def permute_centred_rows(similarity: Array, rng: np.random.Generator) -> Array:
    """Subtract the replicas' mean similarities, shuffle within each row, symmetrize, and add them back.

    The diagonal stays out of the shuffle, since it would put a nearly identical pair in every row.
    """
    count = len(similarity)
    pairs = ~np.eye(count, dtype=np.bool_)
    row_means = (similarity.sum(1) - 1) / (count - 1)
    base = (row_means[:, None] + row_means) / 2
    shuffled = np.zeros_like(similarity)
    shuffled[pairs] = rng.permuted((similarity - base)[pairs].reshape(count, -1), axis=1).ravel()
    symmetric: Array = (shuffled + shuffled.T) / 2 + base
    np.fill_diagonal(symmetric, 1)
    return symmetric


SHUFFLES: dict[str, Shuffle] = {"entry_permutation": permute_entries, "row_centred": permute_centred_rows}


@dataclass(frozen=True)
class Null:
    """The distribution of one statistic over the shuffles."""

    mean: float
    sd: float
    max: float
    p_value: float  # (1 + shuffles at or above the set's own value) / (1 + shuffles)


@dataclass(frozen=True)
class Reference:
    n_draws: int
    n_triples: int
    r_coph: Null
    r2_tree: Null
    near_ultrametric: Null


def reference(similarity: Array, shuffle: Shuffle, *, draws: int, seed: int) -> Reference:
    """The tree statistics of `draws` shuffles of R^W, and how R^W's own compare with them."""
    count = len(similarity)
    if draws < 2:
        raise Undefined("needs --permutations of at least 2")
    if count < 4:
        raise Undefined("needs at least 4 replicas with a residual")
    rng, triples = np.random.default_rng(seed), Triples(count, limit=REFERENCE_TRIPLES, seed=seed)

    def measure(matrix: Array) -> tuple[float, float, float]:
        fit = fit_tree(matrix)
        return fit.r_coph, fit.r2_tree, triples.fraction(matrix)

    # The set is measured on the same triples as its shuffles, so that the comparison is fair.
    observed = measure(similarity)
    table = np.array([measure(shuffle(similarity, rng)) for _ in range(affordable(draws, count))])
    if np.isnan(observed).any() or np.isnan(table).any():
        raise Undefined("too many pairs are equally far apart")
    nulls = [
        Null(
            mean=float(values.mean()),
            sd=float(values.std(ddof=1)),
            max=float(values.max()),
            p_value=float(1 + (values >= value - TOLERANCE).sum()) / (1 + len(values)),
        )
        for value, values in zip(observed, table.T, strict=True)
    ]
    return Reference(len(table), len(triples.replicas[0]), *nulls)


@dataclass(frozen=True)
class IndependentNoise:
    r2: float  # The share of the similarities' variance that c_r c_s explains, to set beside R²_tree.
    p_value: float  # For what the tree adds to that being the luck of the inputs.
    n_draws: int


def _loadings(similarity: Array) -> Array:
    """The c from 0 to 1 whose products c_r c_s fit the pairs best, by damped least squares."""
    others, found = similarity - np.eye(len(similarity)), np.full(len(similarity), 0.5)
    for _ in range(_FITTING_STEPS):
        best = others @ found / np.maximum(found @ found - found**2, TOLERANCE)
        found = (found + best.clip(0, 1)) / 2
    return found


def _explained(similarity: Array) -> Array:
    """c_r c_s for each pair."""
    fitted = _loadings(similarity)
    return pair_values(np.outer(fitted, fitted))


def independent_noise(
    similarity: Array, halves: Sequence[Decomposition], *, draws: int, seed: int
) -> IndependentNoise:
    """`similarity` is R^W on all the inputs, and `halves` are two random halves of them.

    A tree is fitted on the first half. Where it departs from c_r c_s, the second half should depart in the
    same way. The p-value comes from shuffling the second half's departures among the pairs.
    """
    members = np.intersect1d(halves[0].with_residual, halves[1].with_residual)
    if len(members) < 4:
        raise Undefined("needs at least 4 replicas with a residual on each half of the inputs")
    pairs = pair_values(similarity)
    if np.ptp(pairs) <= TOLERANCE:
        raise Undefined("every pair is equally far apart")
    first, second = (half.similarity(members) for half in halves)
    foretold = 1 - hierarchy.cophenet(fit_tree(first).linkage) - _explained(first)
    found = pair_values(second) - _explained(second)

    rng, draws = np.random.default_rng(seed), affordable(draws, len(members))
    shuffled = np.array([foretold @ rng.permutation(found) for _ in range(draws)])
    return IndependentNoise(
        r2=float(1 - np.mean((pairs - _explained(similarity)) ** 2) / pairs.var()),
        p_value=float(1 + (shuffled >= foretold @ found - TOLERANCE).sum()) / (1 + draws),
        n_draws=draws,
    )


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
    then = earlier.in_class(name, settings.thresholds)
    if not then.any():
        raise Undefined(f"the class {name} is empty at epoch {epoch:g}")
    total, still = int(then.sum()), int((then & history.in_class(name, settings.thresholds)).sum())
    return Persistence(epoch, total, still, still / total, wilson(still, total))
