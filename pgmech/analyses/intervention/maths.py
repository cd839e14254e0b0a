"""The learning-rate intervention of Sec. 5.2: outcomes of matched pairs, and paired tests."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import stats

from pgmech.observables.retreats import endpoint_class
from pgmech.stats.estimate import TOLERANCE, Array, Estimate
from pgmech.stats.intervals import proportion
from pgmech.stats.resampling import grouped_jackknife
from pgmech.thresholds import PAPER_THRESHOLDS

ARMS = ("constant", "intervention")
OUTCOMES = ("retreats", "ends_high")
# The most permutations of `p_splits`. With up to 16 splits that is all of them, and the test is exact.
_SIGN_FLIPS = 2**16


@dataclass(frozen=True)
class Pair:
    """Two runs, or arms, that are identical up to t*, the update at which the accuracy first reaches 0.8.

    From then on the arm `constant` keeps its learning rate, and the arm `intervention` lets it decay.
    """

    size: int  # Of the training set.
    split: int  # The data seed.
    seed: int
    onset: int | None  # t*, or None if the run never reaches 0.8.
    histories: dict[str, NDArray[Any]]  # By arm.

    def final_accuracy(self, arm: str) -> float:
        return float(self.histories[arm]["block_acc"][-1])

    def shows(self, outcome: str, arm: str) -> bool:
        """Whether an arm has one of `OUTCOMES`."""
        accuracy = self.histories[arm]["block_acc"][1:]
        if outcome == "ends_high":
            return bool(accuracy[-1] >= PAPER_THRESHOLDS.reach)
        return endpoint_class(accuracy) not in ("never", "stable")


@dataclass(frozen=True)
class Rate:
    """How many of the pairs of one training-set size have an outcome in one arm."""

    train_size: int
    outcome: str
    arm: str
    count: int
    of: int

    @property
    def share(self) -> Estimate:
        return proportion(self.count, self.of)


def _rates(pairs: Sequence[Pair]) -> list[Rate]:
    found = []
    for size, outcome, arm in product(sorted({pair.size for pair in pairs}), OUTCOMES, ARMS):
        shown = [pair.shows(outcome, arm) for pair in pairs if pair.size == size]
        found.append(Rate(size, outcome, arm, sum(shown), len(shown)))
    return found


@dataclass(frozen=True)
class PairedTest:
    """The pairs counted by which arms have an outcome, and two two-sided tests of whether the arms differ."""

    pairs: int
    splits: int
    both: int
    constant_only: int
    intervention_only: int
    neither: int
    difference: Estimate  # The intervention's share less the constant rate's, by jackknife over splits.
    p_mcnemar: float  # Exact, if the pairs were independent.
    p_splits: float  # By swapping the arms of whole splits, whose pairs share data and seeds.


def paired_difference(change: Array, splits: ArrayLike) -> Estimate:
    """The mean of the pairs' changes, with the data split as the unit."""
    found = grouped_jackknife(lambda kept: change[kept].mean(), splits, len(change)).within(-1, 1)
    if not found.se or found.se <= TOLERANCE:  # An interval of zero width would claim too much.
        return Estimate(found.value, reason="needs splits that differ")
    return found


def paired_test(constant: ArrayLike, intervention: ArrayLike, splits: ArrayLike) -> PairedTest:
    """Takes, for each pair, whether each arm has the outcome, and the split. Needs at least one pair."""
    first, second = np.asarray(constant, np.bool_), np.asarray(intervention, np.bool_)
    change = second.astype(np.float64) - first
    lost, gained = int((change < 0).sum()), int((change > 0).sum())
    totals = np.bincount(np.unique(splits, return_inverse=True)[1], change)

    p_splits = 1.0
    if len(totals) > 1:
        p_splits = stats.permutation_test(
            (totals,),
            lambda signed, axis: np.abs(signed.sum(axis)),
            permutation_type="samples",
            alternative="greater",
            n_resamples=_SIGN_FLIPS,
            rng=0,
        ).pvalue
    return PairedTest(
        pairs=len(change),
        splits=len(totals),
        both=int((first & second).sum()),
        constant_only=lost,
        intervention_only=gained,
        neither=int((~first & ~second).sum()),
        difference=paired_difference(change, splits),
        p_mcnemar=float(stats.binomtest(gained, gained + lost).pvalue) if gained + lost else 1.0,
        p_splits=float(p_splits),
    )


@dataclass(frozen=True)
class Outcomes:
    """As in the paper, the rates and tests count only the pairs that reach 0.8."""

    pairs: list[Pair]
    reached: list[Pair]
    rates: list[Rate]
    tests: dict[str, PairedTest]  # By outcome. Empty if no pair reaches 0.8.


def outcomes(pairs: Sequence[Pair]) -> Outcomes:
    reached = [pair for pair in pairs if pair.onset is not None]
    tests = {}
    for outcome in OUTCOMES if reached else ():
        constant, intervention = ([pair.shows(outcome, arm) for pair in reached] for arm in ARMS)
        tests[outcome] = paired_test(constant, intervention, [pair.split for pair in reached])
    return Outcomes(list(pairs), reached, _rates(reached), tests)
