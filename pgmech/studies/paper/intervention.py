"""Lowering the learning rate once the rule is learned: Sec. 5.2."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from pgmech.analyses.intervention import intervention
from pgmech.stats.resampling import jackknifed
from pgmech.studies.lab import Ensemble, Lab, Runs
from pgmech.studies.protocols import QUICK
from pgmech.studies.study import Findings, Study, Work, figure_of, not_measurable
from pgmech.studies.tables import everything
from pgmech.studies.values import Value, estimated, mean, share, undefined

if TYPE_CHECKING:
    from pgmech.analyses.intervention import Pair

_ARMS, _OUTCOMES = ("constant", "intervention"), ("retreats", "ends_high")
_NONE_REACHES = "no pair reaches 0.8"
_OF_THE_SMALLEST = ("onset", "constant_final", "intervention_final")
# Every evaluation is stored, so that the intervention arm starts at t* without a replay.
_PROTOCOL = {"sampling": "replacement", "seeding": "formula", "eval_every": "100", "keep": "all"}
PAIRS = Ensemble(
    Runs(
        "pairs-L12",
        2,
        {**_PROTOCOL, "split": "disjoint:512", "updates": 2400},
        {"data_seed": range(15), "train_size": (512, 768, 1024)},
    ),
    Runs(
        "pairs-L8",
        1,
        {**_PROTOCOL, **QUICK, "length": 8, "split": "disjoint:32", "updates": 1200, "eval_every": "50"},
        {"data_seed": range(4), "train_size": (64, 96)},
    ),
)


def _share(flags: ArrayLike, pairs: Sequence[Pair]) -> Value:
    """The share of the pairs that are flagged.

    Pairs that share a data split are not independent, so the error is the larger of the binomial one and the
    jackknife's over splits.
    """
    ones, splits = np.asarray(flags, np.float64), [pair.split for pair in pairs]
    binomial = share(int(ones.sum()), len(pairs))
    by_split = jackknifed(lambda kept: ones[kept].mean(), splits, groups=50)
    if binomial.se and by_split.se and by_split.se > binomial.se:
        return estimated(by_split, len(pairs), units=len(set(splits)))
    return binomial


def _read(lab: Lab) -> Findings:
    result = intervention(lab.train(PAIRS), **lab.running(PAIRS))
    found, report = result.outcomes, result.report
    constant, decayed = (
        np.array([pair.shows("retreats", arm) for pair in found.reached], bool) for arm in _ARMS
    )
    flags = {
        "both": constant & decayed,
        "constant_only": constant & ~decayed,
        "intervention_only": ~constant & decayed,
        "neither": ~constant & ~decayed,
        **{
            f"{arm}_ends_high": np.array([pair.shows("ends_high", arm) for pair in found.reached])
            for arm in _ARMS
        },
    }
    values = {
        "reached": _share([pair.onset is not None for pair in found.pairs], found.pairs),
        **{name: _share(own, found.reached) for name, own in flags.items()},
    }
    for outcome in _OUTCOMES:
        test = found.tests.get(outcome)
        values[f"{outcome}_change"] = (
            estimated(test.difference, test.pairs, test.splits) if test else undefined(_NONE_REACHES)
        )
    least = min(pair.size for pair in found.pairs)
    smallest = [pair for pair in found.reached if pair.size == least]
    values["onset"] = mean([pair.onset for pair in smallest if pair.onset is not None])
    values |= {f"{arm}_final": mean([pair.final_accuracy(arm) for pair in smallest]) for arm in _ARMS}

    findings = Findings(
        values, {"Fig. 10": figure_of(report, "intervention")}, report.tables, everything(report)
    )
    if not found.reached:
        return findings | not_measurable(_NONE_REACHES)
    return findings.explain("no pair of the smallest size reaches 0.8", *_OF_THE_SMALLEST)


STUDY = Study(
    "intervention",
    "Fig. 10",
    "A decaying learning rate against a constant one, in matched pairs",
    (PAIRS,),
    _read,
    [Work(PAIRS, replays=0.6)],
    ["The example is the first pair that reaches 0.8, whatever it does afterwards."],
)
