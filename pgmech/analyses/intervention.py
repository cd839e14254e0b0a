"""The learning-rate intervention of Sec. 5.2.

Each replica trained at a constant rate is branched at t*, where it first reaches 0.8, and the branch goes on
with a decaying rate. The replica and its branch are a pair.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from numpy.typing import ArrayLike, NDArray
from scipy import stats

from pgmech.analyses.arms import Arm
from pgmech.analyses.selection import select_cells
from pgmech.cells import Member, members_of
from pgmech.errors import PgmechError
from pgmech.observables.retreats import endpoint_class, first_reach, trained_accuracy
from pgmech.progress import Progress, silent
from pgmech.results import style
from pgmech.results.report import Figures, Report
from pgmech.runner.branches import branch_requests
from pgmech.runner.coordinator import train_requests
from pgmech.runner.pool import Pool, open_pool
from pgmech.runner.request import Request
from pgmech.stats.estimate import Estimate
from pgmech.stats.paired import Means, Shares, difference
from pgmech.store.client import Store
from pgmech.store.replicas import Replica
from pgmech.text import counted, first_line
from pgmech.thresholds import PAPER_THRESHOLDS
from pgmech.training.history import retreats

ARMS = ("constant", "intervention")
OUTCOMES = ("retreats", "ends_high")
# The most permutations of `p_splits`. With up to 16 splits that is all of them, and the test is exact.
_SIGN_FLIPS = 2**16
_LOOK = {"constant": (style.GREY, "o", 3.0), "intervention": (style.BLACK, "s", 1.2)}
_COUNTS = ("pairs", "splits", "both", "constant_only", "intervention_only", "neither")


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


def _rate_rows(pairs: Sequence[Pair]) -> list[dict[str, Any]]:
    """How many pairs of each size have each outcome in each arm. As in the paper, each pair is one trial."""
    rows = []
    for size, outcome, name in product(sorted({pair.size for pair in pairs}), OUTCOMES, ARMS):
        shown = np.array([pair.shows(outcome, name) for pair in pairs if pair.size == size], np.float64)
        counts = {"count": int(shown.sum()), "of": len(shown)}
        arm = Arm(name, counts, {"share": Shares(np.arange(len(shown)), shown)})
        rows.append({"train_size": size, "outcome": outcome, "arm": name, **arm.row()})
    return rows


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


def paired_difference(constant: ArrayLike, intervention: ArrayLike, splits: ArrayLike) -> Estimate:
    """The mean of the pairs' changes. Pairs share the data of their split, so that stands for the seed."""
    arm, baseline = (
        Means(np.asarray(splits), np.asarray(shown, np.float64), least=0, most=1)
        for shown in (intervention, constant)
    )
    found = difference(arm, baseline)
    return found if found.ci else Estimate(found.value, reason="needs splits that differ")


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
        difference=paired_difference(first, second, splits),
        p_mcnemar=float(stats.binomtest(gained, gained + lost).pvalue) if gained + lost else 1.0,
        p_splits=float(p_splits),
    )


@dataclass(frozen=True)
class Outcomes:
    """As in the paper, the tests count only the pairs that reach 0.8."""

    pairs: list[Pair]
    reached: list[Pair]
    tests: dict[str, PairedTest]  # By outcome. Empty if no pair reaches 0.8.


def outcomes(pairs: Sequence[Pair]) -> Outcomes:
    reached = [pair for pair in pairs if pair.onset is not None]
    tests = {}
    for outcome in OUTCOMES if reached else ():
        constant, intervention = ([pair.shows(outcome, arm) for pair in reached] for arm in ARMS)
        tests[outcome] = paired_test(constant, intervention, [pair.split for pair in reached])
    return Outcomes(list(pairs), reached, tests)


@dataclass(frozen=True)
class InterventionResult:
    outcomes: Outcomes
    report: Report


def intervention(
    ensemble: str,
    *,
    store: Store,
    jobs: int | None = None,
    scheduler: str | None = None,
    progress: Progress = silent,
) -> InterventionResult:
    """Branch every replica of a stored ensemble, and compare the two arms."""
    cells = select_cells(store, ensemble)
    failed = [member.replica.name for cell in cells for member in cell.failed]
    if failed:
        raise PgmechError(f"{failed[0]} failed, and leaving it out would flatter the constant rate.")
    members = members_of(cells)
    with open_pool(jobs, scheduler, tasks=len(members)) as pool:
        found = outcomes(matched_pairs(store, members, pool, progress))
    return InterventionResult(found, intervention_report(found))


def _onset(member: Member) -> int | None:
    """The update t* at which the replica first reaches 0.8, if it does."""
    row = first_reach(trained_accuracy(member.history))
    return None if row is None else int(member.history["update"][row])


def _decay_request(member: Member) -> Request | None:
    """The branch to train. There is none if the replica never reaches 0.8, or only at its last evaluation."""
    onset = _onset(member)
    if onset is None or onset == member.update:
        return None
    changes = {"schedule": "cosine-after-reach"}
    return branch_requests(member.replica, onset, member.update - onset, changes, None, "last")[0]


def matched_pairs(store: Store, members: Sequence[Member], pool: Pool, progress: Progress) -> list[Pair]:
    """Train each replica's branch. A replica that has none serves as both arms of its pair."""
    requests = {i: request for i, request in enumerate(map(_decay_request, members)) if request}
    trained = train_requests(store, list(requests.values()), pool, progress=progress)
    decayed = {}
    for (i, request), outcome in zip(requests.items(), trained, strict=True):
        if outcome.error:
            raise PgmechError(f"The intervention run {request.name} failed: {first_line(outcome.error)}.")
        assert outcome.run_id
        decayed[i] = Replica(store, store.get(outcome.run_id)).history(request.budget)
    return [
        Pair(
            member.replica.trained.train_size,
            member.replica.trained.data_seed,
            member.seed,
            _onset(member),
            dict(zip(ARMS, (member.history, decayed.get(i, member.history)), strict=True)),
        )
        for i, member in enumerate(members)
    ]


def _test_row(test: PairedTest) -> dict[str, Any]:
    return {
        **{name: getattr(test, name) for name in _COUNTS},
        **test.difference.columns("difference"),
        "p_mcnemar": test.p_mcnemar,
        "p_splits": test.p_splits,
    }


def intervention_report(found: Outcomes) -> Report:
    """The example that is drawn is the first pair that reaches 0.8."""
    tests = [{"outcome": outcome, **_test_row(test)} for outcome, test in found.tests.items()]
    rates = _rate_rows(found.reached)
    pairs = [
        {"train_size": pair.size, "split": pair.split, "seed": pair.seed, "onset": pair.onset}
        | {f"{arm}_{outcome}": pair.shows(outcome, arm) for outcome in OUTCOMES for arm in ARMS}
        | {f"{arm}_final": pair.final_accuracy(arm) for arm in ARMS}
        for pair in found.pairs
    ]
    example = (found.reached or found.pairs)[0]
    curves = {arm: history["block_acc"] for arm, history in example.histories.items()}
    return Report(
        f"The intervention in {counted(len(pairs), 'pair')}, of which {len(found.reached)} reach 0.8",
        {"tests": tests, "rates": rates},
        {"tests": pd.DataFrame(tests), "rates": pd.DataFrame(rates)},
        {
            "pairs": pd.DataFrame(pairs).astype({"onset": "Int64"}),
            "example": pd.DataFrame({"update": example.histories[ARMS[0]]["update"], **curves}),
        },
        Figures({"intervention": partial(intervention_figure, example, rates)}),
        [
            "`difference` is the intervention's share less the constant rate's. `p_mcnemar` takes the pairs "
            "as independent. `p_splits` and the interval allow for pairs that share a data split."
        ],
    )


def intervention_figure(example: Pair, rates: Sequence[dict[str, Any]]) -> Figure:
    """Fig. 10: the two arms of one pair, and how often each outcome occurs. Bars are 95% Wilson intervals."""
    figure, (curves, *axes) = style.panels(1, 3, height=2.8)
    for arm, history in example.histories.items():
        colour, _, width = _LOOK[arm]
        updates, accuracy = history["update"], history["block_acc"]
        curves.plot(updates, accuracy, color=colour, lw=width, label=arm)
        for event in retreats(history)[:1]:
            curves.plot(updates[event.retreat], accuracy[event.retreat], "v", color=colour, ms=8)
        at_onset = updates == example.onset
        curves.plot(updates[at_onset], accuracy[at_onset], "o", color=colour, mfc="white", ms=7)
    for level in (PAPER_THRESHOLDS.reach, PAPER_THRESHOLDS.fall):
        curves.axhline(level, color=style.GREY, lw=0.7, ls=":", zorder=0)
    title = f"(a) N = {example.size}, split {example.split}, seed {example.seed}\n○ t*, ▼ first retreat"
    curves.set(title=title, xlabel="update", ylabel="test block accuracy")

    sizes = sorted({rate["train_size"] for rate in rates})
    for axis, outcome, title in zip(axes, OUTCOMES, ("(b) retreats", "(c) ends high"), strict=True):
        for arm, shift in zip(ARMS, (-0.18, 0.18), strict=True):
            colour, marker, _ = _LOOK[arm]
            own = [rate for rate in rates if (rate["outcome"], rate["arm"]) == (outcome, arm)]
            places = np.array([sizes.index(rate["train_size"]) for rate in own]) + shift
            axis.plot(places, [rate["share"] for rate in own], marker, color=colour, label=arm)
            for place, rate in zip(places, own, strict=True):
                low, high = rate["share_ci"]
                axis.vlines(place, low, high, color=colour)
                axis.text(place, high + 0.035, f"{rate['count']}/{rate['of']}", ha="center", size=style.SMALL)
        axis.set_xticks(range(len(sizes)), map(str, sizes))
        axis.set(title=title, xlabel="training-set size N", ylabel="share of the pairs that reach 0.8")
        axis.set_xlim(-0.5, max(len(sizes), 1) - 0.5)
    for axis in figure.axes:
        axis.set_ylim(-0.03, 1.13)
        style.legend(axis, loc="upper center", bbox_to_anchor=(0.5, -0.2), ncols=2)
    return figure
