"""What `probe` returns, and how one checkpoint or many are shown."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pandas as pd

from pgmech.errors import UsageError
from pgmech.probes.kinds import Probe
from pgmech.probes.result import Reading, Result
from pgmech.results.display import Displayed
from pgmech.results.panels import floats, quantity_label, whole_ticks
from pgmech.results.report import Excerpt, Figures, Report
from pgmech.results.style import CYCLE, legend, panels, plain
from pgmech.results.wording import MOST_FINDINGS
from pgmech.text import counted

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_ROWS = 24  # Of a table that is printed without --full.
_ACCURACY = "eval_block_acc"


@dataclass(frozen=True)
class ProbeResult(Displayed):
    probe: Probe
    readings: tuple[Reading, ...]
    report: Report

    @property
    def result(self) -> Any:
        """The result, where one checkpoint was probed. Its class and fields are the probe's."""
        if len(self.readings) > 1:
            raise UsageError(f"There are {len(self.readings)} results. Use `.readings` or `.table`.")
        return self.readings[0].result

    @property
    def table(self) -> pd.DataFrame:
        """A row of single numbers for each checkpoint."""
        return _summary(self.readings)


def _summary(readings: Sequence[Reading]) -> pd.DataFrame:
    rows = []
    for reading in readings:
        values = reading.values()
        numbers = [name + end for name in reading.result.SCALARS for end in ("", "_se")]
        names = ["seed", "epoch", "moment", "eval_block_acc", "n_inputs", *numbers, "converged"]
        rows.append({**reading.cell, **{name: values.get(name) for name in names}})
    table = pd.DataFrame(rows)
    return table[[name for name in table if any(row[str(name)] not in (None, "") for row in rows)]]


def _remarks(results: Sequence[Result]) -> list[str]:
    reasons: dict[str, dict[str, None]] = {}
    for result in results:
        for name, reason in result.undefined.items():
            reasons.setdefault(reason, {})[name] = None
    notes = dict.fromkeys(note for result in results for note in result.notes)
    return [
        *(f"Where {' or '.join(names)} has no value: {reason}." for reason, names in reasons.items()),
        *notes,
    ]


def single_report(probe: Probe, reading: Reading, notes: Sequence[str]) -> Report:
    result, kind = reading.result, probe.kind
    when = "" if reading.epoch is None else f" at epoch {reading.epoch:g}"
    when += f" ({reading.moment})" if reading.moment else ""
    title = f"{kind} of {reading.name}{when}, on {counted(result.n_inputs, 'input')} ({reading.inputs})"
    numbers = {
        name: value
        for name, value in result.to_dict().items()
        if name in result.SCALARS or (isinstance(value, int | float) and name != "n_inputs")
    }
    tables = {kind: pd.DataFrame(numbers.items(), columns=["quantity", "value"], dtype=object)}
    scalars = [name for name, value in result.scalars().items() if value is not None]
    main: dict[str, Excerpt] = {kind: lambda table: table.set_index("quantity").loc[scalars].reset_index()}
    for names in result.TABLES:
        columns = {name: getattr(result, name) for name in names if getattr(result, name) is not None}
        if len(columns) > 1:
            table = tables[f"by_{names[0]}"] = pd.DataFrame(columns)
            is_brief = result.BRIEF[:1] == names[:1] and len(columns.keys() & result.BRIEF) > 1
            if is_brief and len(table) <= _MOST_ROWS:
                main[f"by_{names[0]}"] = result.BRIEF
    return Report(
        title,
        {"probe": kind, "settings": probe.settings, **reading.values()},
        tables,
        figures=Figures({kind: lambda: result.figure(title)}),
        notes=[*probe.described(), *_remarks([result]), *notes],
        findings=result.findings(),
        main=main,
        cautions=[*result.notes, *notes],
    )


def sweep_report(probe: Probe, source: str, readings: Sequence[Reading], notes: Sequence[str]) -> Report:
    kind, first = probe.kind, readings[0]
    inputs = ", ".join(dict.fromkeys(reading.inputs for reading in readings))
    title = f"{kind} of {source} at {counted(len(readings), 'checkpoint')}, on the inputs {inputs}"
    data = {}
    for names in first.result.TABLES:
        parts = [_lists_of(one, names) for one in readings if getattr(one.result, names[0]) is not None]
        if parts:
            data[f"by_{names[0]}"] = pd.concat(parts)
    summary = _summary(readings)
    scalars = [name for name in first.result.SCALARS if name in summary]
    cautions = [*dict.fromkeys(note for reading in readings for note in reading.result.notes), *notes]
    if len(summary) > _MOST_ROWS:
        cautions.append(
            f"Without --full, the table has the first {_MOST_ROWS} of {len(summary):,} checkpoints."
        )
    return Report(
        title,
        {
            "probe": kind,
            "settings": probe.settings,
            "name": source,
            "results": [reading.values() for reading in readings],
            "notes": list(notes),
        },
        {kind: summary},
        data,
        Figures({kind: lambda: _sweep_figure(readings, title)}),
        [*probe.described(), *_remarks([reading.result for reading in readings]), *notes],
        findings=_sweep_findings(summary, scalars, len({reading.run_id for reading in readings})),
        main={kind: lambda table: table.drop(columns=["n_inputs"]).head(_MOST_ROWS)},
        cautions=cautions,
    )


def _lists_of(reading: Reading, names: Sequence[str]) -> pd.DataFrame:
    """These lists of a reading's result, with columns that say whose they are."""
    lists = {name: getattr(reading.result, name) for name in names}
    cell = {key: [value] * len(lists[names[0]]) for key, value in reading.cell.items()}
    return pd.DataFrame(cell | {"seed": reading.seed, "epoch": reading.epoch} | lists).dropna(
        axis=1, how="all"
    )


def _sweep_findings(table: pd.DataFrame, scalars: Sequence[str], n_runs: int) -> list[str]:
    """A sentence for each of the `scalars`, from a row for each checkpoint. Tests are `contrast`'s."""
    found = [] if scalars else ["No single number has a value. --full says why."]
    for name in scalars:
        known = table[table[name].notna()]
        values, count = known[name].astype(float), counted(len(known), "checkpoint")
        if values.min() == values.max():
            found.append(f"{name} is {values.min():.4g} at {count}.")
        elif n_runs == 1:
            low, high = (known["epoch"].iloc[int(row)] for row in (values.argmin(), values.argmax()))
            found.append(
                f"{name} ranges from {values.min():.4g} (epoch {low:g}) to {values.max():.4g} "
                f"(epoch {high:g}) over {count}."
            )
        else:
            found.append(
                f"{name} has the median {values.median():.4g}, and ranges from {values.min():.4g} to "
                f"{values.max():.4g} over {count}."
            )
    closing = []
    if "converged" in table and not table["converged"].all():
        closing.append(
            f"At {counted(int((~table['converged']).sum()), 'checkpoint')} the solver did not converge."
        )
    elif n_runs > 1:
        closing.append(f"These pool {n_runs} runs, without any test. `pgmech contrast` gives intervals.")
    return [*found[: MOST_FINDINGS - len(closing)], *closing]


def _sweep_figure(readings: Sequence[Reading], title: str) -> Figure:
    """A panel for each scalar against the epoch, or against block accuracy if runs have a point or two."""
    curves: dict[tuple[str, str | None], list[dict[str, Any]]] = {}  # By cell and run. A cell has one colour.
    for reading in sorted(readings, key=lambda reading: reading.epoch or 0):
        group = " ".join(f"{name}={value}" for name, value in reading.cell.items())
        point = {"epoch": reading.epoch, _ACCURACY: reading.eval_block_acc, **reading.result.scalars()}
        curves.setdefault((group, reading.run_id), []).append(point)
    points = [point for curve in curves.values() for point in curve]
    sparse = len(curves) > 1 and len(points) <= 2 * len(curves)
    across = _ACCURACY if sparse and all(point[_ACCURACY] is not None for point in points) else "epoch"
    names = [n for n in points[0] if n not in (across, "epoch") and any(p.get(n) is not None for p in points)]
    columns = 2 if len(names) == 4 else max(1, min(len(names), 3))
    figure, axes = panels(max(1, -(-len(names) // columns)), columns, height=2.1, title=title)
    groups = list(dict.fromkeys(group for group, _ in curves))
    for axis, name in zip(axes, names, strict=False):
        lines = {}
        for (group, _), run in curves.items():
            (lines[plain(group)],) = axis.plot(
                *(floats([point.get(key) for point in run]) for key in (across, name)),
                "o-",
                color=CYCLE[groups.index(group) % len(CYCLE)],
                alpha=1 if len(curves) == 1 else 0.6,
                markersize=3,
                linewidth=1,
            )
        axis.set(xlabel=quantity_label(across), ylabel=quantity_label(name))
        if axis is not axes[0]:
            axis.sharex(axes[0])
        if across == "epoch":
            whole_ticks(axis.xaxis)
        if len(groups) > 1 and axis is axes[0]:
            legend(axis, handles=list(lines.values()), labels=list(lines))
    for axis in axes[len(names) :]:
        axis.set_axis_off()
    return figure
