"""What `contrast` prints, draws and logs."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import pandas as pd

from pgmech.analyses.contrast.figures import contrast_figure, profile_figure
from pgmech.analyses.contrast.findings import Effect, contrast_findings, effects, effects_table
from pgmech.analyses.contrast.maths import INTERVALS_NOTE, ClassContrast, EventContrast, PeakContrast
from pgmech.analyses.contrast.plan import CellContrast
from pgmech.analyses.options.probing import COMPARISONS
from pgmech.results.report import Brief, Drawing, Figures, Report

Row = dict[str, Any]

_DATA = ("profiles", "checkpoints")
TABLES = (*COMPARISONS, *_DATA)
_LEGENDS = {
    "events": "events: Eq. 36, averaged within each seed first; delta_stable is the change across the "
    "matched stable interval. Offset 0 is the fall; offset k is an equally long interval that ends k − 1 "
    "evaluations before last-high.",
    "classes": "classes: medians at the observation by App. A.2's classes, whose class stable ends high, "
    "even after a fall; difference is class retreat − class stable.",
    "peak": "peak: means at the peak before each seed's first retreat, and at that retreat.",
}
_BRIEFLY = (
    "events: the change across a fall, less that across a matched stable interval. classes: the median in "
    "the class retreat, less that in App. A.2's class stable. peak: at the first retreat, less at its peak. "
    "Intervals are 95%. p_adjusted allows for the number of comparisons."
)


def _event_row(found: EventContrast) -> Row:
    return {
        "n_events": found.n_events,
        "n_seeds": found.n_seeds,
        "delta_retreat": found.delta_retreat.value,
        "delta_stable": found.delta_stable.value,
        **found.delta_delta.columns("delta_delta"),
    }


def _class_row(found: ClassContrast) -> Row:
    return {
        **{f"n_{name}": count for name, count in found.counts.items()},
        **{name: median.value for name, median in found.medians.items()},
        **found.difference.columns("difference"),
    }


def _peak_row(found: PeakContrast) -> Row:
    return {
        "n_seeds": found.n_seeds,
        **found.peak.columns("peak", ci=False),
        **found.retreat.columns("retreat", ci=False),
        **found.change.columns("change"),
    }


def _rows(found: CellContrast, listed: Sequence[Effect]) -> dict[str, list[Row]]:
    """One cell's rows of each table. A quantity that no checkpoint has, like a skipped trace, gets none."""
    rows: dict[str, list[Row]] = {name: [] for name in TABLES}
    for effect in listed:
        name = effect.quantity
        if effect.comparison == "events":
            row = {"offset": effect.offset, **_event_row(found.events[name][effect.offset])}
        elif effect.comparison == "classes":
            row = _class_row(found.classes[name])
        else:
            row = _peak_row(found.peak[name])
        tests = {"p": effect.difference.p, "p_adjusted": effect.p_adjusted}
        rows[effect.comparison].append({"quantity": name, **row, **tests})
    for name, profile in found.profiles.items():
        for position, peak in enumerate(profile):
            rows["profiles"].append({"quantity": name, "position": position, **_peak_row(peak)})
    for checkpoint, result in found.checkpoints:
        place = {"seed": checkpoint.member.seed, "epoch": found.cell.spec.epoch(checkpoint.update)}
        use = {"comparison": checkpoint.comparison, "offset": checkpoint.offset, "role": checkpoint.role}
        rows["checkpoints"].append(use | place | result.scalars())
    return rows


def contrast_report(
    cells: Sequence[CellContrast], question: Mapping[str, Any], notes: Sequence[str]
) -> Report:
    """`question` holds the probe, its inputs and the settings, which the JSON repeats."""
    probe, ensemble = question["probe"], cells[0].cell.ensemble
    rows: dict[str, list[Row]] = {name: [] for name in TABLES}
    figures: dict[str, Drawing] = {}
    listed = effects(cells)
    for number, found in enumerate(cells, 1):
        own = _rows(found, [effect for effect in listed if effect.found is found])
        for name in TABLES:
            rows[name] += [found.cell.values | row for row in own[name]]
        suffix, title = f"-{number}" if len(cells) > 1 else "", f"{probe} in {found.cell.label}"
        if any(own[name] for name in COMPARISONS):
            figures[f"contrast{suffix}"] = partial(
                contrast_figure, own["events"], own["classes"], own["peak"], title
            )
        if own["profiles"]:
            figures[f"profiles{suffix}"] = partial(profile_figure, own["profiles"], title)

    tables = {name: pd.DataFrame(rows[name]) for name in COMPARISONS if rows[name]}
    brief = Brief({"differences": effects_table(listed)}, [_BRIEFLY, *notes])
    notes = [*(_LEGENDS[name] for name in tables), INTERVALS_NOTE, *notes]
    return Report(
        f"{probe} across the retreats of {ensemble}, on the inputs {question['inputs']}",
        {"name": ensemble, **question, **rows, "notes": notes},
        tables,
        {name: pd.DataFrame(rows[name]) for name in _DATA if rows[name]},
        Figures(figures),
        notes,
        findings=contrast_findings(listed),
        brief=brief,
    )
