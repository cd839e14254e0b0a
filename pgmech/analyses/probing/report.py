"""What `probe` returns, and how it is shown."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pandas as pd

from pgmech.analyses.probing.figures import RunSeries, sweep_figure
from pgmech.analyses.probing.findings import sweep_findings
from pgmech.errors import UsageError
from pgmech.probes.options import ProbeOptions
from pgmech.probes.result import Result
from pgmech.results.display import Displayed
from pgmech.results.report import Brief, Figures, Report
from pgmech.text import counted

_MOST_ROWS = 24  # Of a table that is printed without --full.


@dataclass(frozen=True)
class Reading:
    """A probe's result at one checkpoint. For a file or a module, the fields that need a run are None."""

    name: str
    inputs: str
    weights_digest: str
    result: Result
    reused: bool
    run_id: str | None = None
    seed: int | None = None
    epoch: float | None = None
    moment: str = ""  # Such as `peak`, if the epoch was asked for by that word.
    cell: dict[str, Any] = field(default_factory=dict)
    eval_block_acc: float | None = None  # As the run logged it, if it was evaluated then.

    def __repr__(self) -> str:
        when = "" if self.epoch is None else f" at epoch {self.epoch:g}"
        return f"Reading({self.name}{when}: {self.result!r})"

    def values(self) -> dict[str, Any]:
        return {
            **{name: value for name, value in vars(self).items() if name != "result"},
            **self.result.to_dict(),
        }


@dataclass(frozen=True)
class ProbeResult(Displayed):
    settings: ProbeOptions
    readings: tuple[Reading, ...]
    report: Report

    @property
    def result(self) -> Result:
        """The result, where one checkpoint was probed."""
        if len(self.readings) > 1:
            raise UsageError(f"There are {len(self.readings)} results. Use `.readings` or `.table`.")
        return self.readings[0].result

    @property
    def table(self) -> pd.DataFrame:
        """A row of single numbers for each checkpoint."""
        return _summary(self.readings)


def described(settings: ProbeOptions) -> list[str]:
    """A note of the settings, if the probe has any."""
    shown = {k: ",".join(map(str, v)) if isinstance(v, tuple) else v for k, v in settings.keywords().items()}
    return [f"Settings: {' '.join(f'--{name} {value}' for name, value in shown.items())}"] if shown else []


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


def _lists(result: Result, groups: Sequence[tuple[str, ...]]) -> dict[str, pd.DataFrame]:
    """A table for each group of lists, of those that the result has."""
    tables = {}
    for names in groups:
        columns = {name: getattr(result, name) for name in names if getattr(result, name) is not None}
        if len(columns) > 1:
            tables[f"by_{names[0]}"] = pd.DataFrame(columns)
    return tables


def with_note(report: Report, note: str) -> Report:
    assert report.brief
    brief = replace(report.brief, notes=[*report.brief.notes, note])
    return replace(report, notes=[*report.notes, note], brief=brief)


def single_report(settings: ProbeOptions, reading: Reading, notes: Sequence[str]) -> Report:
    result, kind = reading.result, settings.kind
    when = "" if reading.epoch is None else f" at epoch {reading.epoch:g}"
    when += f" ({reading.moment})" if reading.moment else ""
    title = f"{kind} of {reading.name}{when}, on {counted(result.n_inputs, 'input')} ({reading.inputs})"
    numbers = {
        name: value
        for name, value in result.to_dict().items()
        if name in result.SCALARS or (isinstance(value, int | float) and name != "n_inputs")
    }
    tables = {kind: pd.DataFrame(numbers.items(), columns=["quantity", "value"], dtype=object)}
    main = [(name, value) for name, value in result.scalars().items() if value is not None]
    short = {kind: pd.DataFrame(main, columns=["quantity", "value"], dtype=object)}
    short |= {
        name: table for name, table in _lists(result, [result.BRIEF]).items() if len(table) <= _MOST_ROWS
    }
    return Report(
        title,
        {"probe": kind, "settings": settings.keywords(), **reading.values()},
        tables | _lists(result, result.TABLES),
        figures=Figures({kind: lambda: result.figure(title)}),
        notes=[*described(settings), *_remarks([result]), *notes],
        findings=result.findings(),
        brief=Brief(short, [*result.notes, *notes]),
    )


def sweep_report(
    settings: ProbeOptions, source: str, readings: Sequence[Reading], notes: Sequence[str]
) -> Report:
    kind, first = settings.kind, readings[0]
    inputs = ", ".join(dict.fromkeys(reading.inputs for reading in readings))
    title = f"{kind} of {source} at {counted(len(readings), 'checkpoint')}, on the inputs {inputs}"
    data = {}
    for names in first.result.TABLES:
        parts = [
            pd.DataFrame(
                {key: [value] * len(getattr(r.result, names[0])) for key, value in r.cell.items()}
                | {"seed": r.seed, "epoch": r.epoch, **{n: getattr(r.result, n) for n in names}}
            )
            for r in readings
            if getattr(r.result, names[0]) is not None
        ]
        if parts:
            data[f"by_{names[0]}"] = pd.concat([part.dropna(axis=1, how="all") for part in parts])
    curves: dict[str | None, RunSeries] = {}
    for reading in sorted(readings, key=lambda reading: reading.epoch or 0):
        group = " ".join(f"{name}={value}" for name, value in reading.cell.items())
        point = {"epoch": reading.epoch, "eval_block_acc": reading.eval_block_acc, **reading.result.scalars()}
        curves.setdefault(reading.run_id, RunSeries(group, [])).points.append(point)
    summary = _summary(readings)
    scalars = [name for name in first.result.SCALARS if name in summary]
    cautions = [*dict.fromkeys(note for reading in readings for note in reading.result.notes), *notes]
    short = summary.drop(columns=["n_inputs"])
    if len(short) > _MOST_ROWS:
        cautions.append(f"The table has the first {_MOST_ROWS} of {len(short):,} checkpoints.")
    return Report(
        title,
        {
            "probe": kind,
            "settings": settings.keywords(),
            "name": source,
            "results": [r.values() for r in readings],
            "notes": list(notes),
        },
        {kind: summary},
        data,
        Figures({kind: lambda: sweep_figure(list(curves.values()), title)}),
        [*described(settings), *_remarks([reading.result for reading in readings]), *notes],
        findings=sweep_findings(summary, scalars, len(curves)),
        brief=Brief({kind: short.head(_MOST_ROWS)}, cautions),
    )
