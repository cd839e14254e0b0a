"""What `crossover` prints, draws and logs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from pgmech.analyses.crossover.figures import bit_block_figure, probability_figure, tail_figure
from pgmech.analyses.crossover.findings import crossover_findings, tail_findings
from pgmech.analyses.crossover.maths.curves import Curve, Probability, TailPoint
from pgmech.cells import Cell
from pgmech.observables.choices import window_of
from pgmech.results.report import Brief, Drawing, Figures, Report
from pgmech.text import counted

Row = dict[str, Any]

_DATA = ("bit_block_points", "bit_block_bins")
_MAIN_TAIL = ("train_size", "replicas", "m", "m_se", "q_self", "q_cross", "chi_sg", "chi_sg_se")


def _seen_share(cell: Cell) -> float:
    """The share of the test draws that are also training inputs, on average over the runs."""
    replicas = [member.replica for member in cell.members]
    return float(np.mean([1 - replica.evaluation_set()["unseen"].mean() for replica in replicas]))


def fit_row(curve: Probability) -> Row:
    """Without a fit, `n_c_ci` still holds any bounds."""
    row = {
        name: curve.fit and getattr(curve.fit, name) for name in ("n_c", "n_c_ci", "w", "w_ci", "inflation")
    }
    if any(curve.n_c_ci):
        row["n_c_ci"] = curve.n_c_ci
    if curve.n_seeds < 2:
        row["inflation"] = None
    return {"runs": curve.n_runs, "seeds": curve.n_seeds, **row}


def _rows(curve: Curve, cells: Sequence[Cell]) -> dict[str, list[Row]]:
    by_size, lag = {cell.spec.train_size: cell for cell in cells}, curve.lag
    bit_block: Row = {"checkpoints": len(curve.bit_block.x)}
    for name, estimate in curve.bit_block.estimates.items():
        bit_block |= estimate.columns(name, ci=False)
    drawn = (curve.bit_block.x, curve.bit_block.y), curve.bit_block.binned()
    return {
        "fit": [fit_row(curve)],
        "points": [
            {
                **asdict(point),
                "seen": _seen_share(by_size[point.train_size]) if curve.inputs == "test" else 0.0,
            }
            for point in curve.points
        ],
        "lag": [{"runs": lag.runs, **lag.mean.columns("mean"), "median": lag.median}],
        "bit_block": [bit_block],
        **{
            name: [{"bit_acc_to_the_l": x, "block_acc": y} for x, y in zip(*columns, strict=True)]
            for name, columns in zip(_DATA, drawn, strict=True)
        },
    }


def _undefined(curve: Curve) -> dict[str, str]:
    reasons = {"fit": curve.no_fit}
    for name, estimate in {"lag": curve.lag.mean, **curve.bit_block.estimates}.items():
        reasons[name if estimate.value is None else f"{name}_se"] = estimate.reason
    for name in ("n_c_ci", "w_ci"):
        if curve.fit and None in getattr(curve.fit, name):
            reasons[name] = "the data do not bound one end"
    return {name: reason for name, reason in reasons.items() if reason}


def _context(label: str, cells: Sequence[Cell], unseen_runs: int) -> Iterator[str]:
    members = [member for cell in cells for member in cell.members]
    epochs = sorted({member.replica.spec.epoch(member.update) for member in members})
    when = f"{epochs[0]:g}" + (f" to {epochs[-1]:g}" if len(epochs) > 1 else "")
    yield f"{label}: L = {cells[0].spec.positions}, {when} epochs, tested on {cells[0].spec.eval_inputs}."
    if any(len({one.replica.spec.data_seed for one in cell.members}) < len(cell.members) for cell in cells):
        yield f"{label}: the runs of a size share one training set, and the probability holds for it alone."
    if lacking := len(members) - unseen_runs:
        yield f"{label}: `unseen` leaves out {counted(lacking, 'run')} with no test draw outside training."
    yield from (note for cell in cells for note in cell.notes())


def crossover_report(
    curves: Sequence[Curve], scans: Mapping[str, Sequence[Cell]], reach: float, inputs: str
) -> Report:
    """The findings and the top of the JSON lead with the curves on these `inputs`."""
    notes = [
        f"A run succeeds if its block accuracy is ever at least {reach:g}: on all its test draws (`test`), "
        "or on those outside its training set (`unseen`). `seen` is the share of the draws inside it.",
        "Intervals are 95%: Wilson's for a probability, and profile likelihood for N_c and w, with the seed "
        "as the unit. `lag` is the first crossing less that of the training set, in epochs. Errors are by "
        "jackknife over seeds.",
    ]
    rows: dict[str, list[Row]] = {}
    documents, cautions = [], notes[:1]
    for curve in curves:
        own, undefined = _rows(curve, scans[curve.label]), _undefined(curve)
        about = {"scan": curve.label, "inputs": curve.inputs}
        for name, some in own.items():
            rows[name] = [*rows.get(name, []), *(about | row for row in some)]
        single = {name: own[name][0] for name in ("lag", "bit_block")}
        documents.append(
            {**about, **own["fit"][0], "points": own["points"], **single, "undefined": undefined}
        )
        for reason in dict.fromkeys(undefined.values()):
            names = ", ".join(name for name in undefined if undefined[name] == reason)
            notes.append(f"{curve.label}, {curve.inputs}: no {names}: {reason}.")
        if curve.inputs == "unseen":
            context = list(_context(curve.label, scans[curve.label], curve.n_runs))
            notes, cautions = notes + context, cautions + context

    tables = {name: pd.DataFrame(some) for name, some in rows.items()}
    data = {name: tables.pop(name) for name in _DATA}
    points = tables["points"].drop(columns=["seen", *["scan"] * (len(scans) == 1)], errors="ignore")
    # MLflow shows the numbers at the top as the run's metrics.
    first = next(document for document in documents if document["inputs"] == inputs)
    headline = {name: first[name] for name in ("n_c", "n_c_ci", "w", "w_ci") if len(scans) == 1}
    return Report(
        f"Learning probability against N in {', '.join(scans)}",
        {**headline, "reach": reach, "curves": documents, "notes": notes},
        tables,
        data,
        Figures(
            {
                "learning_probability": partial(probability_figure, curves),
                "bit_block": partial(bit_block_figure, curves),
            }
        ),
        notes,
        findings=crossover_findings(curves, inputs),
        brief=Brief({"points": points}, cautions),
    )


def _tail_row(point: TailPoint) -> Row:
    row: Row = {
        "scan": point.scan,
        "train_size": point.train_size,
        "replicas": point.n_replicas,
        "updates": point.updates,
        "inputs": point.n_unseen_inputs,
    }
    for name, estimate in point.unseen.items():
        row |= estimate.columns(name, ci=name in ("m", "chi_sg"))
    for name in ("bit_acc", "q_self"):
        row |= point.train[name].columns(f"train_{name}", ci=False)
    return row


def tail_report(points: Sequence[TailPoint], scans: Mapping[str, Sequence[Cell]]) -> Report:
    figures: dict[str, Drawing] = {}
    notes = [
        "All is averaged over the tail, j ≥ 2L/3: on inputs outside the training set or, for `train_`, "
        "on the training draws. Errors are by jackknife, and need 2 replicas, or 3 for q_cross and χ_SG."
    ]
    for number, (label, cells) in enumerate(scans.items(), 1):
        title = "{}: positions {} to {}".format(label, *window_of("tail", cells[0].spec.positions))
        own = [point for point in points if point.scan == label]
        figures["tail" + f"-{number}" * (len(scans) > 1)] = partial(tail_figure, own, title)
        notes += [note for cell in cells for note in cell.notes()]
    rows = list(map(_tail_row, points))
    table = pd.DataFrame(rows)
    accuracies = [name for name in rows[0] if name.startswith(("bit_acc", "train_bit", "train_q"))]
    tables = {
        "overlaps": table.drop(columns=accuracies),
        "accuracies": table[["scan", "train_size", *accuracies]],
    }
    main = table[[*["scan"] * (len(scans) > 1), *_MAIN_TAIL]]
    return Report(
        f"Tail crossover in {', '.join(scans)}",
        {"tail": rows, "notes": notes},
        tables,
        figures=Figures(figures),
        notes=notes,
        findings=tail_findings(points),
        brief=Brief({"overlaps": main}, notes),
    )
