"""What `events` prints: a row for each retreat, and a summary of each set of replicas."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from pgmech.analyses.events.figures import survival_figure
from pgmech.analyses.events.findings import event_findings
from pgmech.analyses.events.maths import kaplan_meier, updates_at_risk
from pgmech.analyses.events.options import COLUMNS, SIZES
from pgmech.analyses.selection import Cell, Member
from pgmech.observables.classes import CLASSES
from pgmech.observables.retreats import first_reach, retreat_size, trained_accuracy
from pgmech.results.figures import Figures
from pgmech.results.report import Brief, Report
from pgmech.spec import RecordedSpec
from pgmech.stats.by_seed import Events, Waits
from pgmech.stats.estimate import Estimate
from pgmech.stats.intervals import poisson_rate
from pgmech.text import counted
from pgmech.thresholds import USUAL_THRESHOLDS, Thresholds
from pgmech.training.history import History, class_of, own_retreats, retreats

_SHOWN = ("event", *(f"{name}_epoch" for name in ("peak", "last_high", "retreat", "recovery")), *SIZES)
_MAIN_SUMMARY = ("set", "replicas", "retreats", "median_duration", "rate_per_update")


def event_rows(members: Iterable[Member], thresholds: Thresholds = USUAL_THRESHOLDS) -> pd.DataFrame:
    """A row for each retreat of these replicas, with the columns COLUMNS."""
    rows = []
    for member in members:
        spec, history = member.replica.spec, member.history
        for number, event in own_retreats(spec, history, thresholds):
            size = retreat_size(event, history)
            points = (event.reach, event.peak, event.last_high, event.retreat, event.recovery)
            epochs = [
                None if row is None else spec.epoch(history["update"][row])
                for row in (*points, *(event.stable or (None, None)))
            ]
            identity = (f"{member.replica.name}:{number}", member.replica.run_id, member.seed, number)
            length = (spec.epoch(size.updates), size.updates, event.recovery is None)
            rows.append((*identity, *epochs, size.depth, *length, size.delta_n_peak, size.frontier_loss))
    table = pd.DataFrame(rows, columns=COLUMNS)
    # Nullable integers, so that a missing epoch does not turn the 12 in another row into 12.0.
    whole = table.filter(like="_epoch").apply(pd.to_numeric).convert_dtypes()
    return table.assign(**{str(name): column for name, column in whole.items()})


def _exposure(history: History, thresholds: Thresholds) -> int:
    reach = first_reach(trained_accuracy(history), thresholds)
    return updates_at_risk(retreats(history, thresholds), history["update"], reach)


def summarize(
    cell: Cell, found: pd.DataFrame, thresholds: Thresholds
) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """A cell's row of the summary, and the rows of its survival curve. `found` holds its retreats."""
    histories, thresholds = [member.history for member in cell.members], thresholds.of(cell.spec)
    exposures = np.array([_exposure(history, thresholds) for history in histories], np.float64)
    if cell.spec.branch_at:  # The time before the branch point belongs to the parent.
        exposures -= [_exposure(h[h["update"] <= cell.spec.branch_at], thresholds) for h in histories]
    exposure = int(exposures.sum())
    places = pd.Index([member.replica.run_id for member in cell.members]).get_indexer(
        pd.Index(found["run_id"])
    )
    by_seed = Events(np.bincount(places, minlength=len(histories)).astype(np.float64), exposures)
    durations = Waits(places, found["duration"].to_numpy(np.float64), found["open"].to_numpy(np.bool_))
    classes = Counter(class_of(cell.spec, history, thresholds) for history in histories if len(history))
    curve = kaplan_meier(found["duration"], found["open"]) if len(found) else None
    median = curve.median if curve else Estimate(None, reason="there is no retreat")
    row = {
        "set": cell.label,
        "replicas": len(histories),
        "retreats": len(found),
        "open": int(found["open"].sum()),
        **median.columns("median_duration", se=False),
        "median_duration_seed_ci": durations.median_interval(),
        "updates_at_risk": exposure,
        **poisson_rate(len(found), exposure).columns("rate_per_update", se=False),
        "rate_per_update_seed_ci": by_seed.rate.ci if len(histories) > 1 else None,
        "replicas_retreated": int(found["run_id"].nunique()),
        "classes": {name: classes[name] for name in CLASSES},
    }
    steps = zip(curve.durations, curve.share, curve.low, curve.high, strict=True) if curve else ()
    return row, [
        {"set": cell.label, "duration": t, "longer": s, "longer_ci": (low, high)} for t, s, low, high in steps
    ]


def events_report(
    table: pd.DataFrame,
    rows: Sequence[dict[str, Any]],
    survival: pd.DataFrame,
    cells: Sequence[Cell],
    thresholds: Thresholds,
) -> Report:
    """`table` has the retreats that pass the filters, and `rows` each cell's summary."""
    summary, total = pd.DataFrame(rows), sum(row["retreats"] for row in rows)
    levels = {cell.label: thresholds.of(cell.spec) for cell in cells}
    thresholds = next(iter(levels.values()), thresholds.of(None))
    others = "".join(
        f"In {name}, from {one.reach:g} to below {one.fall:g}. "
        for name, one in levels.items()
        if one != thresholds
    )
    where = f" in {cells[0].label}" if len(cells) == 1 else ""
    unit = "epoch" if all(isinstance(cell.spec, RecordedSpec) for cell in cells) else "update"
    cautions = [
        f"A retreat falls from at least {thresholds.reach:g} to below {thresholds.fall:g}. {others}"
        "Durations are in epochs; an open one is a lower bound.",
        *(note for cell in cells for note in cell.notes()),
    ]
    notes = [
        *cautions,
        "The summary covers every retreat, whatever the filters: the Kaplan–Meier median (blank where half "
        "outlast their runs), and the rate per update spent neither before the first reach nor in retreat, "
        "with 95% intervals. A `_seed_ci` takes the replica as the unit. A plain `_ci` takes retreats as "
        "independent, also those of one replica.",
        "In the JSON and CSV, `stable_start` and `stable_end` bound the matched stable interval.",
    ]
    shown = table[[name for name in (*_SHOWN, *table.columns[len(COLUMNS) :]) if name != "duration_updates"]]
    shown = shown.rename(columns=lambda name: name.removesuffix("_epoch"))
    main = {"retreats": shown.drop(columns=["peak", "delta_n_peak", "frontier_loss"])}
    if len(rows) > 1:  # One row is all in the findings.
        main["summary"] = summary[list(_MAIN_SUMMARY)]
    return Report(
        counted(total, "retreat") + where + (f", {len(table):,} shown" if len(table) < total else ""),
        {"thresholds": vars(thresholds), "events": table, "summary": summary, "notes": notes},
        {"retreats": shown, "summary": summary.drop(columns="classes", errors="ignore")},
        figures=Figures({"durations": partial(survival_figure, survival)} if len(survival) else {}),
        notes=notes,
        findings=event_findings(rows, unit),
        brief=Brief(main, cautions),
    )
