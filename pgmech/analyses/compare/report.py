"""What `compare` prints, draws and logs."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from pgmech.analyses.compare.figures import forest_figure, survival_figure
from pgmech.analyses.compare.findings import compare_findings
from pgmech.analyses.compare.maths import Difference
from pgmech.analyses.events.maths import WAITS, ArmRecord
from pgmech.results.report import Brief, Figures, Report
from pgmech.stats.by_seed import FEW_SEEDS
from pgmech.text import counted

_COUNTS = ["name", "n_replicas", "n_failed", "n_learned", "n_retreated", "n_events", "updates_at_risk"]
_TEST = ["arm", "rate_ratio", "rate_ratio_ci", "p", "p_adjusted"]


def arm_row(arm: ArmRecord) -> dict[str, Any]:
    events = arm.retreats
    counts = arm.present, arm.n_failed, arm.learned, events.counts > 0, events.counts, events.exposure
    row = dict(zip(_COUNTS, [arm.name, *(int(np.sum(one)) for one in counts)], strict=True))
    row |= arm.shared_columns()
    estimates = {"share_learned": arm.learning.mean}
    estimates |= {f"median_{kind}": arm.waits[kind].median for kind in ("time_to_learn", "time_to_retreat")}
    estimates["mean_depth"] = arm.depth
    for name, estimate in estimates.items():
        row |= estimate.columns(name, se=False)
    return row


def difference_row(one: Difference) -> dict[str, Any]:
    row = {"arm": one.arm.name, "against": one.baseline.name, "n_pairs": one.n_pairs}
    row |= one.rate_ratio.columns("rate_ratio", se=False) | {"p": one.p, "p_adjusted": one.p_adjusted}
    row |= one.share_learned.columns("share_learned_difference", se=False)
    row["share_learned_p_adjusted"] = one.share_p_adjusted
    row |= one.depth.columns("depth_difference", se=False)
    for kind in WAITS:
        difference, horizon = one.wait(kind)
        row |= difference.columns(f"{kind}_difference", se=False) | {f"{kind}_horizon": horizon}
    return row


def _survival_table(arms: Sequence[ArmRecord]) -> pd.DataFrame:
    return pd.DataFrame(
        {"arm": arm.name, "wait": kind, "time": time, "longer": share, "longer_ci": (low, high)}
        for arm in arms
        for kind in WAITS
        if (curve := arm.waits[kind].survival)
        for time, share, low, high in zip(curve.times, curve.share, *curve.band, strict=True)
    )


def compare_report(
    arms: Sequence[ArmRecord],
    found: Sequence[Difference],
    unit: str,
    scope: Sequence[str],
    cautions: Sequence[str],
) -> Report:
    """`scope` says on which evaluations the arms were judged, if not on all."""
    baseline = found[0].baseline
    rows, tests = pd.DataFrame(map(arm_row, arms)), pd.DataFrame(map(difference_row, found))
    sparse = [arm.name for arm in arms if arm.retreats.is_sparse and arm.retreats.exposure.any()]
    brief = [
        "A replica is at risk from when it first has the rule, except while in retreat. Intervals are 95%, "
        "with the seed as the unit, and are not widened for the number of arms.",
        *cautions,
    ]
    if sparse:
        brief.append(
            f"Fewer than {FEW_SEEDS} replicas retreat in {', '.join(sparse)}. The intervals there are "
            "cautious ones, which use no pairing."
        )
    notes = [
        *brief,
        f"Times are in {unit}s, and `median_duration` in epochs. Medians are Kaplan–Meier's: blank where "
        "half outlast their runs. The time to retreat counts from learning. A difference of times is that of "
        "their means, with each cut to the `horizon` up to which both arms show it. Only the adjusted "
        "p-values allow for the number of arms.",
    ]
    title = f"{counted(len(found), 'arm')} against {baseline.name}"
    undefined = {one.arm.name: one.rate_ratio.reason for one in found if one.rate_ratio.value is None}
    return Report(
        title,
        {"arms": rows, "differences": tests, "time_unit": unit, "undefined": undefined, "notes": notes},
        {"arms": rows, "differences": tests},
        {"survival": _survival_table(arms)},
        Figures(
            {
                "forest": partial(forest_figure, found, title),
                "survival": partial(survival_figure, arms, baseline, unit, title),
            }
        ),
        notes,
        findings=[*scope, *compare_findings(baseline, found, unit)],
        brief=Brief({"arms": rows[_COUNTS], "differences": tests[_TEST]}, brief),
    )
