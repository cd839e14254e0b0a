"""Branches of every replica of an ensemble as one result, with the seed as the unit."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from pgmech.analyses.branch.arms import Arm, branch_row, evaluated_alike, rate_row
from pgmech.analyses.branch.figures import pooled_figure
from pgmech.analyses.branch.report import cautions_of, verdict
from pgmech.analyses.epochs import names_a_number
from pgmech.analyses.options.retreats import BranchOptions
from pgmech.cells import Cell, Member
from pgmech.options import flag
from pgmech.results.report import Brief, Figures, Report
from pgmech.results.wording import percent, stated
from pgmech.stats.by_seed import Shares, share_difference
from pgmech.stats.estimate import Estimate
from pgmech.stats.intervals import holm
from pgmech.text import counted, spans

_WORDS = {"control": "from a matched stable epoch", "unchanged": "with nothing changed"}
Row = dict[str, Any]


def _shares(rates: Sequence[float], trials: int) -> Shares:
    return Shares(np.array(rates, np.float64), np.ones(len(rates), np.bool_), trials)


def pooled_rows(seed_rows: Sequence[Row], reshuffles: int | None, uneven: Collection[str] = ()) -> list[Row]:
    """A row for each arm, from one for each seed and arm. Differences are over the seeds that have both arms.

    An arm has no rate if any branch failed: leaving those out would favour a setting that diverges. One that
    is `uneven`, so not evaluated as often as the chosen arm, has no difference.
    """
    by_arm: dict[str, dict[int, Row]] = defaultdict(dict)
    for row in seed_rows:
        by_arm[row["arm"]][row["seed"]] = row
    rows: list[Row] = []
    for name, own in by_arm.items():
        row = {"arm": name, "seeds": len(own)}
        row |= {key: sum(one[key] for one in own.values()) for key in ("branches", "failed", "retreats")}
        rate, difference, p = Estimate(None), Estimate(None), None
        if not row["failed"]:
            shares = _shares([one["rate"] for one in own.values()], reshuffles or 1)
            # Without reshuffles, the outcomes follow from how the epochs were picked.
            rate = shares.mean if reshuffles else Estimate(shares.mean.value)
            if reshuffles and name != "chosen" and name not in uneven and not rows[0]["failed"]:
                chosen = _shares([by_arm["chosen"][seed]["rate"] for seed in own], reshuffles)
                difference, p = share_difference(chosen, shares)
        rows.append(
            row | rate.columns("rate", se=False) | difference.columns("difference", se=False) | {"p": p}
        )
    return [row | {"p_adjusted": p} for row, p in zip(rows, holm([row["p"] for row in rows]), strict=True)]


def pooled_findings(rows: Sequence[Row], start: str, horizon: int) -> Iterator[str]:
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
            chosen = "with the changes" if row["arm"] == "unchanged" else f"from {start}"
            yield (
                f"{verdict(difference, row['p_adjusted'], chosen, where)}: the difference is "
                f"{stated(difference, scale=100)} percentage points, in pairs over {seeds}, with "
                f"p = {row['p_adjusted']:.2g}."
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
        own = options.thresholds.of(parent.replica.spec)
        for arm in arms:
            listed = [branch_row(branch, arm, parent, own) for branch in arm.branches]
            branch_rows += [{"seed": parent.seed, **row} for row in listed]
            seed_rows.append({"seed": parent.seed, **rate_row(arm, listed, parent, own, reshuffled)})
    uneven = {arm.name for _, arms in branched for arm in arms if not evaluated_alike(arm, arms[0])}
    seeds, rows = pd.DataFrame(seed_rows), pooled_rows(seed_rows, options.reshuffles, uneven)
    chosen, control = rows[0], next((row for row in rows if row["arm"] == "control"), {})

    start = f"epoch {options.epoch}" if names_a_number(options.epoch) else f"each replica's {options.epoch}"
    fell = seeds.loc[seeds["arm"] == "chosen", "parent_retreats"]
    notes = [
        f"A branch retreats if its {thresholds.curve_name} falls below {thresholds.fall:g}, having been at "
        f"least {thresholds.reach:g}, at an evaluation within the horizon. The runs themselves do so "
        f"in {int(fell.eq(True).sum())} of {fell.count()} cases. Intervals are 95%, over seeds.",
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
        findings=list(pooled_findings(rows, start, options.horizon)),
        brief=Brief({"rates": rates[["arm", "seeds", "branches", "retreats", "rate", "difference"]]}, notes),
    )
