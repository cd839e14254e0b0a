"""Branches of every replica of an ensemble as one result, with the seed as the unit."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from pgmech.analyses.branch.arms import Arm, branch_row, rate_row
from pgmech.analyses.branch.figures import pooled_figure
from pgmech.analyses.branch.options import BranchOptions
from pgmech.analyses.branch.report import cautions_of
from pgmech.analyses.selection import Cell, Member
from pgmech.options import flag
from pgmech.results.figures import Figures
from pgmech.results.report import Brief, Report
from pgmech.results.wording import percent, side, stated
from pgmech.stats.by_seed import mean_share
from pgmech.stats.estimate import Estimate
from pgmech.stats.intervals import difference_of
from pgmech.text import counted, spans

_WORDS = {"control": "from a matched stable epoch", "unchanged": "with nothing changed"}


def _rate(rates: pd.Series[float], trials: int) -> Estimate:
    """There is none if any branch failed: leaving those out would favour a setting that diverges."""
    if rates.isna().any() or not len(rates):
        return Estimate(None, reason="some branches failed" if len(rates) else "no replica has this arm")
    return mean_share(np.asarray(rates, np.float64), trials)


def _difference(chosen: pd.Series[float], other: pd.Series[float], trials: int) -> Estimate:
    """Over the seeds that have both."""
    chosen = chosen[other.index]
    ours, theirs = _rate(chosen, trials), _rate(other, trials)
    if ours.value is None or theirs.value is None:
        return Estimate(None, reason=ours.reason or theirs.reason)
    return difference_of(ours, theirs, (chosen.to_numpy(np.float64), other.to_numpy(np.float64)))


def _findings(rows: Sequence[dict[str, Any]], start: str, horizon: int) -> Iterator[str]:
    for row in rows:
        seeds, where = counted(row["seeds"], "seed"), _WORDS.get(row["arm"], f"from {start}")
        opening = f"{where[0].upper()}{where[1:]}"
        if row["rate"] is None:
            yield f"{opening}, {row['failed']} of {row['branches']} branches failed, so there is no rate."
            continue
        if row["rate_ci"] is None:
            yield f"{opening}, {row['retreats']} of {row['branches']} branches retreat."
            continue
        yield (
            f"{opening}, {percent(Estimate(row['rate'], ci=row['rate_ci']))} of the branches retreat within "
            f"{counted(horizon, 'epoch')}: {row['retreats']} of {row['branches']}, over {seeds}."
        )
        if row["difference"] is not None:
            difference = Estimate(row["difference"], ci=row["difference_ci"])
            claim = {
                1: "A retreat is more likely",
                -1: "A retreat is less likely",
                0: "The data can't tell whether a retreat is more likely",
            }[side(difference)]
            chosen = "with the changes" if row["arm"] == "unchanged" else f"from {start}"
            yield (
                f"{claim} {chosen} than {where}: by {stated(difference, scale=100)} percentage points, "
                f"in pairs over {seeds}."
            )


def pooled_report(
    cell: Cell,
    branched: Sequence[tuple[Member, Sequence[Arm]]],
    options: BranchOptions,
    changes: Mapping[str, Any],
    left_out: Mapping[str, Sequence[int]],
) -> Report:
    """`left_out` has the seeds that lack the chosen epoch or a control, by a sentence that says so."""
    thresholds, reshuffled = options.thresholds.of(cell.spec), options.reshuffles is not None
    branch_rows, seed_rows = [], []
    for parent, arms in branched:
        for arm in arms:
            listed = [branch_row(branch, arm, parent, thresholds) for branch in arm.branches]
            branch_rows += [{"seed": parent.seed, **row} for row in listed]
            seed_rows.append({"seed": parent.seed, **rate_row(arm, listed, parent, thresholds, reshuffled)})
    seeds, trials = pd.DataFrame(seed_rows), options.reshuffles or 1
    by_arm = {str(name): own.set_index("seed") for name, own in seeds.groupby("arm", sort=False)}
    rows: list[dict[str, Any]] = []
    for name, own in by_arm.items():
        rate, paired = _rate(own["rate"], trials), Estimate(None)
        if not reshuffled:  # The outcomes follow from how the epochs were picked.
            rate = Estimate(rate.value)
        elif name != "chosen":
            paired = _difference(by_arm["chosen"]["rate"], own["rate"], trials)
        rows.append(
            {"arm": name, "seeds": len(own)}
            | {count: int(own[count].sum()) for count in ("branches", "failed", "retreats")}
            | rate.columns("rate", se=False)
            | paired.columns("difference", se=False)
        )
    chosen, control = rows[0], next((row for row in rows if row["arm"] == "control"), {})

    start = f"each replica's {options.epoch}" if str(options.epoch)[0] in "lpr" else f"epoch {options.epoch}"
    fell = by_arm["chosen"]["parent_retreats"]
    notes = [
        f"A branch retreats if its block accuracy falls below {thresholds.fall:g}, having been at least "
        f"{thresholds.reach:g}, at an evaluation within the horizon. The runs themselves do so in "
        f"{int(fell.eq(True).sum())} of {fell.count()} cases. Intervals are 95%, over seeds.",
        *(f"{why}: seeds {spans(some, 40)}." for why, some in left_out.items()),
        *cell.notes(),
    ]
    if not reshuffled:
        notes.append(
            "The epochs are picked by what the run did next, so in its own minibatch order any change looks "
            "like a remedy, and the control looks safe. So nothing is tested. --reshuffles N makes it fair."
        )
    cautions = pd.Series(
        [text for parent, arms in branched for text in cautions_of(parent, arms, thresholds, reshuffled)]
    )
    notes += [
        f"For {counted(count, 'seed')}: {text}" for text, count in cautions.value_counts(sort=False).items()
    ]

    rates, branches = pd.DataFrame(rows), pd.DataFrame(branch_rows)
    values: dict[str, Any] = {
        "ensemble": cell.label,
        "epoch": options.epoch,
        "horizon": options.horizon,
        "changes": dict(changes),
    }
    values |= {"thresholds": vars(thresholds), "n_seeds": chosen["seeds"], "n_branches": chosen["branches"]}
    values |= {key: chosen[key] for key in ("rate", "rate_ci")}
    values |= {f"control_{key}": control.get(key) for key in ("rate", "rate_ci")}
    values |= {key: control.get(key) for key in ("difference", "difference_ci")}
    words = [f"{flag(name)} {value}" for name, value in changes.items()] + ["reshuffled"] * reshuffled
    title = f"{cell.label} from {start}: {', '.join(words) or 'nothing changed'}"
    return Report(
        title,
        values | {"arms": rates, "seeds": seeds, "branches": branches, "notes": notes},
        {"rates": rates},
        {"seeds": seeds, "branches": branches},
        Figures({"branches": partial(pooled_figure, rates, seeds, title)}),
        notes,
        findings=list(_findings(rows, start, options.horizon)),
        brief=Brief({"rates": rates[["arm", "seeds", "branches", "retreats", "rate", "difference"]]}, notes),
    )
