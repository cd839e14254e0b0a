"""Whether a tree says more about the replicas than independent noise would.

Replicas that share one signal, and otherwise have independent noise of unequal size, have R^W = c_r c_s,
where c is the cosine to that signal. That fits a tree well, as a chain from the quietest replica to the
noisiest, and beats both of the paper's references. So it is the null on which the tree's finding rests.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.cluster import hierarchy

from pgmech.analyses.geometry.maths.decomposition import Decomposition
from pgmech.analyses.geometry.maths.tree import affordable, fit_tree, pair_values
from pgmech.stats.estimate import TOLERANCE, Array, Undefined

_FITTING_STEPS = 100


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
