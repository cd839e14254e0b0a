"""What `events` prints: a row for each retreat, and a summary of each set of replicas."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import pandas as pd

from pgmech.analyses.events.figures import survival_figure
from pgmech.analyses.events.findings import event_findings, levels_note
from pgmech.analyses.events.maths import ArmRecord
from pgmech.analyses.failures import diverged, failure_notes
from pgmech.analyses.options.retreats import COLUMNS, SIZES
from pgmech.cells import Cell, Member
from pgmech.observables.choices import CLASSES
from pgmech.observables.retreats import retreat_size
from pgmech.recording import Recording
from pgmech.results.report import Brief, Figures, Report
from pgmech.text import counted
from pgmech.thresholds import USUAL_THRESHOLDS, Thresholds
from pgmech.training.history import class_of, own_retreats

_SHOWN = ("event", *(f"{name}_epoch" for name in ("peak", "last_high", "retreat", "recovery")), *SIZES)
_BY_SEED = ("median_duration", "rate_per_update")  # Their `_ci` is also given as `_seed_ci`.
_MAIN_SUMMARY = ("set", "replicas", "retreats", "median_duration", "rate_per_update")


def event_rows(members: Iterable[Member], thresholds: Thresholds = USUAL_THRESHOLDS) -> pd.DataFrame:
    """A row for each retreat of these replicas, with the columns COLUMNS."""
    rows = []
    for member in members:
        spec, history = member.replica.spec, member.history
        levels = thresholds.of(spec)
        for number, event in own_retreats(spec, history, thresholds):
            size = retreat_size(event, history)
            points = (event.reach, event.peak, event.last_high, event.retreat, event.recovery)
            epochs = [
                None if row is None else spec.epoch(history["update"][row])
                for row in (*points, *(event.stable or (None, None)))
            ]
            identity = (f"{member.replica.name}:{number}", member.replica.run_id, member.seed, number)
            length = (spec.epoch(size.updates), size.updates, event.recovery is None)
            sizes = (size.depth, *length, size.delta_n_peak, size.frontier_loss)
            rows.append((*identity, *epochs, *sizes, levels.reach, levels.fall))
    table = pd.DataFrame(rows, columns=COLUMNS)
    # Nullable integers, so that a missing epoch does not turn the 12 in another row into 12.0.
    whole = table.filter(like="_epoch").apply(pd.to_numeric).convert_dtypes()
    return table.assign(**{str(name): column for name, column in whole.items()})


def summarize(cell: Cell, thresholds: Thresholds) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """A cell's row of the summary, and the rows of its survival curve. Its members include the failed."""
    spec = cell.spec
    judged = [(member.history, thresholds.of(member.replica.spec)) for member in cell.members]
    record = ArmRecord.of(
        cell.label,
        dict(enumerate(judged)),  # Not by seed, which the branches of a run share.
        range(len(judged)),
        since=spec.branch_at,
        n_failed=len(cell.failed),
        updates_per_epoch=spec.updates_per_epoch,
    )
    classes = Counter(
        class_of(one.replica.spec, one.history, thresholds) for one in cell.members if len(one.history)
    )
    row = summary_row(record) | {"classes": {name: classes[name] for name in CLASSES}}
    if (curve := record.waits["duration"].survival) is None:
        return row, []
    return row, [
        {"set": cell.label, "duration": time / spec.updates_per_epoch, "longer": share, "longer_ci": (*ends,)}
        for time, share, *ends in zip(curve.times, curve.share, *curve.band, strict=True)
    ]


def summary_row(record: ArmRecord) -> dict[str, Any]:
    counts, shared = record.retreats.counts, record.shared_columns()
    return {
        "set": record.name,
        "replicas": record.n_replicas,
        "retreats": int(counts.sum()),
        "open": int(record.waits["duration"].censored.sum()),
        **shared,
        **{f"{name}_seed_ci": shared[f"{name}_ci"] for name in _BY_SEED},
        "replicas_retreated": int((counts > 0).sum()),
    }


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
    where = f" in {cells[0].label}" if len(cells) == 1 else ""
    unit = "epoch" if all(isinstance(cell.spec, Recording) for cell in cells) else "update"
    cautions = [
        f"{levels_note(levels)} Durations are in epochs; an open one is a lower bound.",
        *(note for cell in cells for note in [*cell.notes(), *failure_notes(cell)]),
    ]
    if any(diverged(member) for cell in cells for member in cell.failed):
        cautions.append("A divergence from the rule counts as a retreat, but has no row among them.")
    notes = [
        *cautions,
        "The summary covers every retreat, whatever the filters: the Kaplan–Meier median (blank where half "
        "outlast their runs), and the rate per update spent neither before the first reach nor in retreat, "
        "with 95% intervals over seeds.",
        "In the JSON and CSV, `stable_start` and `stable_end` bound the matched stable interval.",
    ]
    shown = table[[name for name in (*_SHOWN, *table.columns[len(COLUMNS) :]) if name != "duration_updates"]]
    shown = shown.rename(columns=lambda name: name.removesuffix("_epoch"))
    main = {"retreats": shown.drop(columns=["peak", "delta_n_peak", "frontier_loss"])}
    if len(rows) > 1:  # One row is all in the findings.
        main["summary"] = summary[list(_MAIN_SUMMARY)]
    repeated = ["classes", *summary.filter(regex="_seed_ci|duration_updates")]
    return Report(
        counted(total, "retreat") + where + (f", {len(table):,} shown" if len(table) < total else ""),
        {"thresholds": vars(thresholds), "events": table, "summary": summary, "notes": notes},
        {"retreats": shown, "summary": summary.drop(columns=repeated, errors="ignore")},
        figures=Figures({"durations": partial(survival_figure, survival)} if len(survival) else {}),
        notes=notes,
        findings=event_findings(rows, unit),
        brief=Brief(main, cautions),
    )
