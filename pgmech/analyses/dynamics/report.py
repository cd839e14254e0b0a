"""What `dynamics` prints, draws and logs."""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from pgmech.analyses.dynamics import figures as plots
from pgmech.analyses.dynamics.cell import CellDynamics
from pgmech.analyses.dynamics.findings import dynamics_findings
from pgmech.analyses.dynamics.maths.alignment import OBSERVED
from pgmech.analyses.dynamics.notes import caveats, context, definitions, evaluated_span, undefined_parts
from pgmech.analyses.dynamics.tables import Tables, cell_tables
from pgmech.results.report import Brief, Drawing, Figures, Report
from pgmech.text import counted

# The tables that a cell may lack. The JSON then has them as null.
_MAY_BE_UNDEFINED = (
    *("crossing", "frontiers", "profiles", "replica_frontiers"),
    *("overlaps", "two_time", "two_time_by_regime", "decay"),
)


def dynamics_report(results: Sequence[CellDynamics], left_out: Sequence[str] = ()) -> Report:
    """One report for all cells. Excerpts are printed, and the full tables go to JSON and CSV."""
    printed: dict[str, list[pd.DataFrame]] = defaultdict(list)
    data: dict[str, list[pd.DataFrame]] = defaultdict(list)
    figures: dict[str, Drawing] = {}
    documents: list[dict[str, Any]] = []
    notes, cautions = definitions(results[0]), list(left_out)
    for result in results:
        cell, tables, undefined = result.cell, cell_tables(result), undefined_parts(result)
        summary = _summary(result, tables["replicas"])
        shown = {"summary": pd.DataFrame([summary]), **_excerpts(result, tables)}
        values = " ".join(f"{name}={value}" for name, value in cell.values.items())
        for name, table in (shown | tables).items():
            labelled = (
                pd.concat([pd.Series(values, table.index, name="cell"), table], axis=1) if values else table
            )
            (printed if name in shown else data)[name].append(labelled)
        suffix = values and "-" + re.sub(r"[^\w.=-]", "-", values)
        figures |= {name + suffix: figure for name, figure in cell_figures(result).items()}
        notes += [f"{cell.label}: {note}" for note in context(result, undefined)]
        cautions += [f"{cell.label}: {note}" for note in caveats(result)]
        about = {
            "cell": cell.values,
            "eval_inputs": cell.spec.eval_inputs,
            "summary": summary,
            "span": evaluated_span(result),
        }
        every_table = dict.fromkeys(_MAY_BE_UNDEFINED) | tables
        documents.append({**about, "outputs": _outputs(result), "undefined": undefined, **every_table})

    def joined(parts: dict[str, list[pd.DataFrame]]) -> Tables:
        return {name: pd.concat(tables, ignore_index=True) for name, tables in parts.items()}

    name, notes = results[0].cell.ensemble, [*notes, *left_out]
    # MLflow shows the numbers at the top as the run's metrics.
    headline = documents[0]["summary"] if len(documents) == 1 else {}
    document = {"ensemble": name, **headline, "cells": documents, "notes": notes}
    tables = joined(printed)
    return Report(
        f"Dynamics of {name}",
        document,
        tables,
        joined(data),
        Figures(figures),
        notes,
        findings=dynamics_findings(results),
        brief=Brief(_main_tables(tables), cautions),
    )


def _main_tables(tables: Tables) -> Tables:
    """One table that needs no replay, and one that does."""
    main = {"summary": tables["summary"].drop(columns=["epochs", "crossing_min", "crossing_max"])}
    if "replica_overlaps" in tables:
        errors = ["m_se", "q_self_se", "q_cross_se"]
        main["replica_overlaps"] = tables["replica_overlaps"].drop(columns=errors)
    return main


def cell_figures(result: CellDynamics) -> dict[str, Drawing]:
    cell, settings, outputs = result.cell, result.settings, result.outputs
    runs = {member.seed: member.history for member in cell.members}
    scale = plots.TimeScale(cell.spec.updates_per_epoch, log=cell.spec.eval_every == "log")
    figures: dict[str, Drawing] = {
        "hidden_progress": partial(
            plots.progress_figure,
            runs,
            result.over_time,
            result.crossing,
            scale,
            settings.thresholds,
            cell.label,
        ),
        "nishimori_gap": partial(
            plots.gap_figure, [(cell.label, runs, scale)], settings.band, settings.thresholds
        ),
    }
    if result.retreat and cell.spec.positions > 1:
        figures["retreat_profiles"] = partial(
            plots.retreat_figure, result.retreat, scale, settings.thresholds, cell.label
        )
    if outputs:
        title = f"{cell.label}, {counted(len(outputs.seeds), 'replica')}"
        if outputs.shared:
            figures["overlaps"] = partial(
                plots.overlaps_figure, outputs.times, outputs.overlaps, scale, title
            )
        figures["two_time"] = partial(plots.two_time_figure, outputs.two_time, scale, title)
    return figures


def _summary(result: CellDynamics, replicas: pd.DataFrame) -> dict[str, Any]:
    crossings = replicas["crossing_epoch"].dropna()
    return {
        "n_replicas": len(replicas),
        "epochs": result.cell.spec.epoch(result.over_time.tau[-1]),
        "reached": len(crossings),
        "retreated": int((replicas["retreats"] > 0).sum()),
        "recovered": int((replicas["recoveries"] > 0).sum()),
        **{
            f"crossing_{n}": float(crossings.agg(n)) if len(crossings) else None
            for n in ("min", "median", "max")
        },
    }


def _outputs(result: CellDynamics) -> dict[str, Any] | None:
    if not (outputs := result.outputs):
        return None
    windows = result.settings.positions(result.cell.spec.positions)
    return {
        "seeds": outputs.seeds,
        "n_inputs": outputs.n_inputs,
        "n_times": len(outputs.times),
        "windows": {name: (window.start, window.stop - 1) for name, window in windows.items()},
    }


def _near(table: pd.DataFrame, column: str, *targets: float) -> pd.DataFrame:
    """The rows whose `column` is nearest to one of the targets."""
    values = table[column].to_numpy()
    return table[table[column].isin([values[np.abs(values - target).argmin()] for target in targets])]


def _excerpts(result: CellDynamics, tables: Tables) -> Tables:
    """The few rows of each long table that the paper's text quotes."""
    shown = {}
    if "crossing" in tables:
        shown["hidden_progress"] = pd.DataFrame(
            {"tau": row["tau"], "n": row["n"], "observable": name, "mean": row[name], "se": row[f"{name}_se"]}
            for row in _near(tables["crossing"], "tau", -20, 0).to_dict("records")
            for name in OBSERVED
        ).astype({"mean": "Float64", "se": "Float64"})
    shown["gap"] = tables["gap"]
    if "frontiers" in tables:
        shown["frontiers_at_retreat"] = _near(tables["frontiers"], "tau", -10, -1, 0, 1, 2, 5, 10, 20)
    if "overlaps" in tables:
        table = tables["overlaps"].drop(columns=["delta_n", "delta_n_se", "cross_cosine", "cross_cosine_se"])
        shown["replica_overlaps"] = _near(table, "epoch", *table["epoch"].max() * np.array([1, 2, 3]) / 3)
    if "two_time" in tables:
        table = tables["two_time"]
        last_lags = table[table["regime"] == "any"].groupby(["window", "waiting"]).tail(1)
        shown["overlap_with_the_end"] = last_lags.drop(columns="regime")
        # Show the lag nearest to 50 epochs. On a log grid the longest one has only a pair or two of times.
        groups = tables["two_time_by_regime"].groupby(["window", "regime"], sort=False)
        rows = [_near(group.iloc[1:] if len(group) > 1 else group, "lag", 50) for _, group in groups]
        columns = ["window", "regime", "lag", "n", "c", "c_se"]
        table = pd.concat(rows or [tables["two_time_by_regime"]])[columns]
        shown["persistence"] = table.merge(tables["decay"].drop(columns="cross_pairs"))
    return shown
