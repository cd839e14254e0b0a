"""Learned decoders of the surface code, as Sec. 5.3 proposes. Each question has its measure fixed here.

- Do they memorize? Their accuracy on the training set, less that of the best possible decoder on it.
- Do they fragment? χ_SG at the end.
- Do they retreat? The share that falls, among those that reach the task's level.
- Does fragmentation lie on long strings? χ_SG by the length of the shortest correction.
- Does Δ_N tell a bad decoder? Its rank correlation with the failure rate at the end, and the worst failure
  rate that a replica has at any evaluation with |Δ_N| within `BAND`.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy import stats

import pgmech
from pgmech.analyses.classes import class_counts
from pgmech.analyses.optimum import optimum_of
from pgmech.cells import Cell
from pgmech.data import evaluation_set
from pgmech.results import style
from pgmech.results.wording import share, stated
from pgmech.stats.estimate import Array, Estimate
from pgmech.stats.intervals import mean_of
from pgmech.studies.lab import Ensemble, Lab, Runs
from pgmech.studies.protocols import BEYOND
from pgmech.studies.study import Findings, Study
from pgmech.text import counted
from pgmech.training.evaluation import answers

if TYPE_CHECKING:
    from pgmech.analyses.geometry.call import GeometryResult

BAND = 0.02
SIZES = (1024, 4096, 16384)
_LEAST_GROUP = 30  # Inputs. A longer correction is too rare to say much.
_TASK = {"task": "surface-code", "task_options": {"distance": 5}, "track_train": False, "keep": "last"}
_FULL = _TASK | {"lr": 2e-3}  # The paper's, at which parity retreats.
DECODERS = [
    Ensemble(
        Runs(f"decoders-N{size}", 32, _FULL | {"train_size": size, "updates": 4000, "eval_every": "100"}),
        Runs(
            f"decoders-N{size // 16}",
            5,
            _FULL | {"train_size": size // 16, "updates": 60, "eval_every": "20"},
        ),
    )
    for size in SIZES
]


@dataclass(frozen=True)
class Decoders:
    """The replicas of one training-set size."""

    cell: Cell
    at_the_end: GeometryResult
    best: float  # The failure rate of the best possible decoder on the evaluation set.

    @property
    def size(self) -> int:
        return self.cell.trained.train_size

    def curves(self, name: str) -> Array:
        """`[replica, evaluation]`"""
        return np.array([member.history[name] for member in self.cell.members])

    @property
    def excess(self) -> Array:
        """How much more often than the best decoder each fails, `[replica, evaluation]`."""
        return 1 - self.curves("block_acc") - self.best

    @property
    def memorized(self) -> Estimate:
        seen = evaluation_set(self.cell.trained, "train")
        fitted = [one.replica.endpoint(one.update)["train_block_acc"][0] for one in self.cell.members]
        return mean_of(np.array(fitted) - (answers(seen["posterior"]) == seen["labels"]).mean())

    @property
    def falls(self) -> tuple[int, int]:
        """How many fell, and how many reached the level."""
        counts = {name: count for name, (count, _) in class_counts(self.cell).items()}
        reached = len(self.cell.members) - counts["never"]
        return reached - counts["stable"], reached

    @property
    def worst_calibrated(self) -> Array:
        """For each replica that has a trained evaluation within the band, the largest excess at one."""
        within = np.ma.masked_where(np.abs(self.curves("delta_n")) > BAND, self.excess)[:, 1:]
        return np.asarray(within.max(1).compressed())

    def estimate(self, name: str) -> Estimate:
        return self.at_the_end.estimates[name]

    @property
    def by_length(self) -> pd.DataFrame:
        rows = [
            {"train_size": self.size, "correction": one.group, "n_inputs": one.n_inputs}
            | one.estimates["chi_sg"].columns("chi_sg", ci=False)
            for one in self.at_the_end.by_group or ()
        ]
        return pd.DataFrame(rows).query(f"n_inputs >= {_LEAST_GROUP}")


def _measure(lab: Lab, ensemble: Ensemble) -> Decoders:
    cell, progress = lab.cell(ensemble), lab.progress(ensemble)
    optimum = optimum_of(cell.members[0].replica)
    assert optimum
    at_the_end = pgmech.geometry(cell.ensemble, group_by="correction", store=lab.store, progress=progress)
    return Decoders(cell, at_the_end, 1 - optimum.sampled["block_acc"])


def _row(one: Decoders) -> dict[str, object]:
    estimates = {"excess_failure": mean_of(one.excess[:, -1]), "memorized": one.memorized}
    estimates |= {name: one.estimate(name) for name in ("m", "q_self", "delta_n", "chi_sg")}
    row: dict[str, object] = {"train_size": one.size, "replicas": len(one.cell.members)}
    row |= dict(zip(("fell", "reached"), one.falls, strict=True))
    for name, estimate in estimates.items():
        row |= estimate.columns(name, se=False)
    return row


def _rank_correlation(sets: list[Decoders]) -> str:
    """Between Δ_N and the failure rate at the end, over the replicas of these sets."""
    gaps = np.concatenate([one.curves("delta_n")[:, -1] for one in sets])
    failures = np.concatenate([one.excess[:, -1] for one in sets])
    return f"{stats.spearmanr(gaps, failures).statistic:.2f}" if np.ptp(gaps) and np.ptp(failures) else "none"


def _sentences(sets: list[Decoders]) -> list[str]:
    small, large = sets[0], sets[-1]
    count, levels = len(small.cell.members), small.cell.spec.thresholds

    def ends(first: Estimate, last: Estimate) -> str:
        return f"{stated(first)} at N = {small.size:,} and {stated(last)} at N = {large.size:,}"

    def at_length(row: pd.Series) -> str:
        error = f"standard error {row['chi_sg_se']:.2g}"
        return f"{row['chi_sg']:.3g} ({error}) at length {row['correction']:g}"

    fell, reached = map(sum, zip(*(one.falls for one in sets), strict=True))
    lengths = large.by_length.query("correction > 0")
    within = ", ".join(_rank_correlation([one]) for one in sets)
    worst = np.concatenate([one.worst_calibrated for one in sets])
    excess = ends(mean_of(small.excess[:, -1]), mean_of(large.excess[:, -1]))
    retreating = f"Retreating: {reached} of {count * len(sets)} reached an accuracy of {levels.reach:g}"
    if reached:
        retreating += f", and {fell} of these then fell below {levels.fall:g}: {share(fell, reached)}"
    of_the_gap = (
        f"At the end, Δ_N has a rank correlation with the failure rate of {_rank_correlation(sets)} over all "
        f"sizes, and within each of {within}."
    )
    if len(worst):
        of_the_gap += (
            f" While |Δ_N| ≤ {BAND:g}, a replica at its worst still fails on a further "
            f"{stated(mean_of(worst))}, over {counted(len(worst), 'replica')}."
        )
    return [
        f"The best possible decoder fails on {small.best:.4f} of the evaluation set. Learned ones, {count} "
        f"of each size N, fail on a further {excess}.",
        f"Memorizing: on its own training set, a learned decoder's accuracy less the best one's is "
        f"{ends(small.memorized, large.memorized)}.",
        f"Fragmenting: χ_SG is {ends(small.estimate('chi_sg'), large.estimate('chi_sg'))}.",
        f"{retreating}.",
        f"By the shortest correction, at N = {large.size:,}, χ_SG is {at_length(lengths.iloc[0])} and "
        f"{at_length(lengths.iloc[-1])}.",
        of_the_gap,
    ]


def _figure(sets: list[Decoders]) -> Figure:
    figure, (time, sizes, lengths, gap) = style.panels(2, 2, title="Decoders at distance 5, noise 0.1")
    for one, colour in zip(sets, style.CYCLE, strict=False):
        updates, failure = one.curves("update")[0], one.excess + one.best
        time.plot(updates, failure.mean(0), color=colour, label=f"N = {one.size:,}")
        time.fill_between(updates, failure.min(0), failure.max(0), color=colour, alpha=0.15, lw=0)
        table = one.by_length
        lengths.errorbar(table["correction"], table["chi_sg"], table["chi_sg_se"], color=colour, marker="o")
        delta_n, excess = one.curves("delta_n"), one.excess
        before = delta_n[:, 1:-1].ravel(), excess[:, 1:-1].ravel()
        gap.plot(*before, ".", color=colour, ms=1.5, alpha=0.25, rasterized=True)
        gap.plot(delta_n[:, -1], excess[:, -1], "o", color=colour, ms=3, mec="white", mew=0.3, zorder=3)
    time.axhline(sets[0].best, color=style.BLACK, lw=0.8, ls="--", label="best possible")
    time.set(
        title="(a) mean and range of the replicas", xlabel="update", ylabel="failure rate", ylim=(0.1, 0.4)
    )
    for name, marker in (("delta_n", "s"), ("chi_sg", "o")):
        found = [one.estimate(name) for one in sets]
        look = {"color": style.BLACK, "marker": marker, "mfc": "white" if marker == "s" else None}
        sizes.errorbar(
            [one.size for one in sets],
            [e.value for e in found],
            [e.se or 0 for e in found],
            label=style.SYMBOLS[name],
            **look,
        )
    sizes.set(title="(b) at the end", xscale="log", xlabel="training inputs N", ylabel="gap")
    lengths.set(
        title="(c) at the end", xlabel="length of the shortest correction", ylabel=style.SYMBOLS["chi_sg"]
    )
    gap.set(
        title="(d) at the end (large), and before",
        xlabel=style.SYMBOLS["delta_n"],
        ylabel="failure rate above the best",
    )
    style.legend(sizes)
    style.legend_below(figure, *time.get_legend_handles_labels(), ncols=5)
    return figure


def _read(lab: Lab) -> Findings:
    sets = [_measure(lab, ensemble) for ensemble in DECODERS]
    tables = {
        "by_size": pd.DataFrame(map(_row, sets)),
        "by_correction": pd.concat(one.by_length for one in sets),
    }
    return Findings({}, {"Decoders": partial(_figure, sets)}, tables, sentences=_sentences(sets))


STUDY = Study(
    "decoders", BEYOND, "Do learned quantum decoders memorize, fragment and retreat?", DECODERS, _read
)
