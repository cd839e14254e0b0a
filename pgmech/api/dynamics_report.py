"""What `dynamics` prints, draws and logs, with the reason for each part that is undefined."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from pgmech.analysis.alignment import OBSERVED
from pgmech.api.dynamics_cell import CellDynamics
from pgmech.api.dynamics_tables import Tables, cell_tables
from pgmech.api.report import Report
from pgmech.plots import dynamics as plots
from pgmech.plots.two_time import overlaps_figure, two_time_figure
from pgmech.text import counted, spans


def dynamics_report(results: Sequence[CellDynamics], left_out: Sequence[str] = ()) -> Report:
    printed, data, figures, documents = defaultdict(list), defaultdict(list), {}, []
    notes = _definitions(results[0])
    for result in results:
        cell, tables, undefined = result.cell, cell_tables(result), _undefined(result)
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
        notes += [f"{cell.label}: {note}" for note in _context(result, undefined)]
        about = {
            "cell": cell.values,
            "eval_inputs": cell.spec.eval_inputs,
            "summary": summary,
            "span": _span(result),
        }
        documents.append({**about, "outputs": _outputs(result), "undefined": undefined, **tables})

    def joined(parts: dict[str, list[pd.DataFrame]]) -> Tables:
        return {name: pd.concat(tables, ignore_index=True) for name, tables in parts.items()}

    name, notes = results[0].cell.ensemble, [*notes, *left_out]
    # MLflow shows the numbers at the top as the run's metrics.
    headline = documents[0]["summary"] if len(documents) == 1 else {}
    document = {"ensemble": name, **headline, "cells": documents, "notes": notes}
    return Report(f"Dynamics of {name}", document, joined(printed), joined(data), figures, notes)


def cell_figures(result: CellDynamics) -> dict[str, Figure]:
    cell, settings, outputs = result.cell, result.settings, result.outputs
    runs = {member.seed: member.history for member in cell.members}
    scale = plots.TimeScale(cell.spec.updates_per_epoch, log=cell.spec.eval_every == "log")
    figures = {
        "hidden_progress": plots.progress_figure(
            runs, result.over_time, result.crossing, scale, settings.thresholds, cell.label
        ),
        "nishimori_gap": plots.gap_figure([(cell.label, runs, scale)], settings.band, settings.thresholds),
    }
    if result.retreat:
        figures["retreat_profiles"] = plots.retreat_figure(
            result.retreat, scale, settings.thresholds, cell.label
        )
    if outputs:
        title = f"{cell.label}, {counted(len(outputs.seeds), 'replica')}"
        if outputs.shared:
            figures["overlaps"] = overlaps_figure(outputs.times, outputs.overlaps, scale, title)
        figures["two_time"] = two_time_figure(outputs.two_time, scale, title)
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


def _span(result: CellDynamics) -> list[float] | None:
    """The first and last evaluated epoch within it."""
    updates = result.over_time.tau
    inside = updates[(result.span[0] <= updates) & (updates <= result.span[1])]
    return list(map(result.cell.spec.epoch, inside[[0, -1]])) if len(inside) else None


def _outputs(result: CellDynamics) -> dict[str, Any] | None:
    if not (outputs := result.outputs):
        return None
    windows = result.settings.positions(result.cell.spec.length)
    return {
        "seeds": outputs.seeds,
        "n_inputs": outputs.n_inputs,
        "n_times": len(outputs.times),
        "windows": {name: (window.start, window.stop - 1) for name, window in windows.items()},
    }


def _near(table: pd.DataFrame, column: str, *targets: float) -> pd.DataFrame:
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
        shown["overlap_with_the_end"] = table[table["regime"] == "any"].groupby(["window", "waiting"]).tail(1)
        shown["overlap_with_the_end"] = shown["overlap_with_the_end"].drop(columns="regime")
        # On a log grid the longest lags rest on a pair or two, so the lag shown is the one nearest to 50.
        groups = tables["two_time_by_regime"].groupby(["window", "regime"], sort=False)
        rows = [_near(group.iloc[1:] if len(group) > 1 else group, "lag", 50) for _, group in groups]
        table = pd.concat(rows or [tables["two_time_by_regime"]])[
            ["window", "regime", "lag", "n", "c", "c_se"]
        ]
        shown["persistence"] = table.merge(tables["decay"].drop(columns="cross_pairs"))
    return shown


def _undefined(result: CellDynamics) -> dict[str, str]:
    """The reason, by the table or column that is missing."""
    reach, fall = result.settings.thresholds.reach, result.settings.thresholds.fall
    reasons, outputs = {}, result.outputs
    never, no_fall = (
        f"no replica reaches {reach:g}",
        f"no replica falls below {fall:g} after reaching {reach:g}",
    )
    if not result.crossing:
        reasons |= dict.fromkeys(("crossing", "gap.after_crossing"), never)
    if not result.retreat:
        names = ("frontiers", "profiles", "replica_frontiers", "gap.after_crossing_low")
        reasons |= dict.fromkeys(names, no_fall if result.crossing else never)
    if not result.gap["span"].observations:
        reasons["gap.span"] = "no evaluation lies in --span"
    if not result.over_time.values("heldout_block_acc").count():
        reasons["heldout_block_acc"] = "every evaluation input is in the training set"
    if not outputs:
        names = ("overlaps", "two_time", "two_time_by_regime", "decay")
        return reasons | dict.fromkeys(names, "--replicas is 0")
    if not outputs.shared:
        own = "the replicas have training sets of their own"
        return reasons | dict.fromkeys(("overlaps", "cross_cosine", "decay_lag"), own)
    if len(outputs.seeds) < 2:
        return reasons | dict.fromkeys(
            ("q_cross", "chi_sg", "cross_cosine", "decay_lag"), "there is one replica"
        )
    for window, two_time in outputs.two_time.items():
        for regime, found in two_time.by_regime.items():
            if not found.cross_pairs:
                reasons[f"cross_cosine.{window}.{regime}"] = "no two replicas are in the regime at one time"
            elif not found.pairs[1:].any():
                reasons[f"decay_lag.{window}.{regime}"] = "no lag from a time in the regime was measured"
            elif found.decay_lag is None:
                reasons[f"decay_lag.{window}.{regime}"] = "c stays above cross_cosine at every lag measured"
    return reasons


def _definitions(result: CellDynamics) -> list[str]:
    settings = result.settings
    notes = [
        "Times are in epochs. n counts the replicas behind a row, and standard errors are over them: one "
        "needs 2 replicas, or 3 for a quantity of pairs.",
        f"gap: the shares of evaluations with |Δ_N| ≤ {settings.band:g} (within) and Δ_N > {settings.band:g} "
        f"(above); low is a block accuracy below {settings.thresholds.fall:g}.",
    ]
    if result.outputs:
        notes.append(
            "c is the cosine between one replica's outputs at t_w and t_w + lag, by its regime at t_w. "
            "cross_cosine is that between two replicas in the regime, and decay_lag the first lag at which "
            "c is as low, with a 95% interval."
        )
    return notes


def _context(result: CellDynamics, undefined: dict[str, str]) -> list[str]:
    spec, outputs = result.cell.spec, result.outputs
    notes = [f"evaluated on the inputs {spec.eval_inputs}."]
    if span := _span(result):
        notes[0] += f" The gap's span is epochs {span[0]:.10g} to {span[1]:.10g}."
    if spec.eval_every == "log":
        notes.append(
            "evaluations are log-spaced. Each counts once in a share, and which replicas stand behind a τ "
            "or a lag changes from row to row."
        )
    if outputs:
        windows = result.settings.positions(spec.length).items()
        notes.append(
            f"the outputs are those of seeds {spans(outputs.seeds)} "
            f"at {counted(len(outputs.times), 'time')}, on {counted(outputs.n_inputs, 'input')}; "
            + ", ".join(f"{name} is positions {w.start} to {w.stop - 1}" for name, w in windows)
            + "."
        )
        if outputs.not_replayed:
            notes.append(
                f"{outputs.not_replayed}, so outputs exist only at the epochs that all have stored, "
                f"{spans(map(spec.epoch, outputs.times))}. Train with --keep all to have every one."
            )
    names = defaultdict(list)
    for name, reason in undefined.items():
        names[reason].append(name)
    return notes + [f"undefined, since {reason}: {', '.join(some)}." for reason, some in names.items()]
