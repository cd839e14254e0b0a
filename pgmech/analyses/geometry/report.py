"""A geometry result as it is printed, logged and written out."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import fields, is_dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from pgmech.analyses.geometry import figures as set_plots
from pgmech.analyses.geometry import set_figures as comparison_plots
from pgmech.analyses.geometry import tables
from pgmech.analyses.geometry.findings import comparison_findings, set_findings
from pgmech.analyses.geometry.maths.analysis import Geometry
from pgmech.analyses.geometry.maths.comparison import Average
from pgmech.analyses.geometry.maths.matched import Matched
from pgmech.analyses.geometry.maths.outline import outline
from pgmech.analyses.geometry.maths.references import TREE_STATISTICS
from pgmech.analyses.options.predictions import SetOptions
from pgmech.observables.overlaps import OBSERVABLES
from pgmech.results.report import Brief, Figures, Report
from pgmech.stats.estimate import Estimate
from pgmech.text import counted, spans

_RESIDUALS = ("gap_connected", "residual_share", "obtuse_fraction")
_BRIEFLY = ("m", "m_se", "q_self", "q_self_se", "chi_sg", "chi_sg_se")
_MOST_GROUPS = 12
_NO_INTERVAL = "this quantity has only an error, or the replicas do not differ in it"


def _reasons(name: str, estimate: Estimate) -> dict[str, str]:
    """Why each of the keys `NAME`, `NAME_se` and `NAME_ci` that is null is so."""
    nulls = [key for key, part in estimate.columns(name, ci=False).items() if part is None]
    reasons = dict.fromkeys(nulls, estimate.reason) if estimate.reason else {}
    if estimate.ci is None:
        reasons[f"{name}_ci"] = estimate.reason or _NO_INTERVAL
    return reasons


def document(value: Any) -> Any:
    """A result as plain values for JSON, without its large arrays.

    An estimate becomes the keys `NAME`, `NAME_se` and `NAME_ci`, and `undefined` explains each null.
    """
    if isinstance(value, dict):
        return {key: document(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [document(item) for item in value]
    if not is_dataclass(value):
        return value.tolist() if isinstance(value, np.ndarray | np.generic) else value

    own = {field.name: getattr(value, field.name) for field in fields(value) if field.repr}
    if isinstance(value, SetOptions):
        own["other_thresholds"] = value.other_thresholds
    can_be_undefined = "estimates" in own or "undefined" in own
    columns: dict[str, Any] = {}
    reasons: dict[str, str] = {}
    for name, estimate in own.pop("estimates", {}).items():
        columns |= estimate.columns(name)
        reasons |= _reasons(name, estimate)
    reasons |= own.pop("undefined", {})
    spreads = (value.sd or {}) if isinstance(value, Matched) else {}
    if no_spread := [name for name, spread in spreads.items() if spread is None]:
        own["sd"] = own["sd"] | {"undefined": {name: reasons[name] for name in no_spread}}
    return document(columns | own) | ({"undefined": reasons} if can_be_undefined else {})


def _inputs(geometry: Geometry) -> str:
    seen = 1 - (geometry.n_unseen_inputs or 0) / geometry.n_inputs
    return f"{geometry.n_inputs:,} inputs ({geometry.inputs}), {seen:.0%} of them in the training set"


def _context(geometry: Geometry) -> Iterator[str]:
    controls = geometry.controls
    if geometry.n_positions == 1:
        yield "Each input has one output, so profiles over positions, frontiers and the tail are left out."
    if geometry.memorization is None:
        yield "The GF(2) rank and Table C2 are left out: they need prefix parity and its training set."
    if geometry.classes:
        counts = ", ".join(f"{n} {name}" for name, n in geometry.classes.items())
        own = geometry.settings.thresholds
        levels = f"a {own.curve_name} of {own.reach:g} and {own.fall:g}"
        yield f"Table C1's classes, of all replicas, by {levels}: {counts}."
    if geometry.frontier_depths is not None:
        low, median, high = np.percentile(geometry.frontier_depths, [25, 50, 75])
        yield f"Frontier depth: median {median:.2f}, quartiles {low:.2f} and {high:.2f}."
    if null := controls.entry_permutation:
        yield f"The permuted columns are means over {null.n_draws} shuffles of R^W; p is one-sided."
    if found := geometry.matched:
        yield f"Matched count: {found.n_subsets:,} random subsets of {found.n_replicas} replicas."
    if controls.other_thresholds:
        other = geometry.settings.other_thresholds
        yield f"The other thresholds are {other.reach:g} and {other.fall:g}."
    for name, half in (("in order", controls.split_half), ("at random", controls.random_split_half)):
        if half:
            yield (
                f"Inputs halved {name}: {half.kept:.0%} of {half.n_obtuse:,} obtuse pairs are obtuse on both "
                f"halves, which have {half.ratios[0]:.2f} and {half.ratios[1]:.2f} times as many."
            )
    if kept := controls.persistence:
        yield (
            f"Persistence: {kept.n_still} of the {kept.n_earlier} replicas in this class at epoch "
            f"{kept.earlier_epoch:g} are in it now: {kept.share:.0%} "
            f"[{kept.share_ci[0]:.0%}, {kept.share_ci[1]:.0%}]."
        )


def _undefined(geometry: Geometry) -> Iterator[str]:
    names = defaultdict(list)
    for name, one in geometry.estimates.items():
        if one.reason:
            names[one.reason].append(name if one.value is None else f"{name}_se")
    for name, reason in (geometry.undefined | geometry.controls.undefined).items():
        names[reason].append(name)
    return (f"Undefined ({reason}): {', '.join(some)}." for reason, some in names.items())


def _brief(geometry: Geometry) -> Brief:
    shown, notes = {"observables": tables.headline(geometry)}, list(geometry.notes)
    if geometry.by_group:
        rows = tables.by_group(geometry)[["group", "n_inputs", "bit_acc", "q_self", "chi_sg", "chi_sg_se"]]
        if len(rows) > _MOST_GROUPS:
            notes.append(f"Of {len(rows):,} groups, the {_MOST_GROUPS} with the largest χ_SG are shown.")
            rows = rows.sort_values("chi_sg", ascending=False, kind="stable").head(_MOST_GROUPS)
        shown["by_group"] = rows
    return Brief(shown, notes)


def set_report(geometry: Geometry) -> Report:
    """The report of a single set. Tables C2 and C3 are printed only if it memorizes."""
    printed = {
        "observables": tables.observables(geometry),
        "by_group": tables.by_group(geometry),
        "tree": tables.tree(geometry),
        "matched_count": tables.matched(geometry),
        "pairs": tables.pairs(geometry),
        "clusters": tables.cuts(geometry),
        "controls": tables.variations(geometry),
    }
    data = {"by_position": tables.by_position(geometry), "replicas": tables.replicas(geometry)}
    notes = [*_context(geometry), *geometry.notes, *_undefined(geometry)]

    memorizing = (
        geometry.settings.endpoint_class == "memorization" or geometry.regime == "fragmented non-retrieval"
    )
    shown = printed if memorizing else data
    shown |= {"tail": tables.tail(geometry), "coverage": tables.coverage(geometry.memorization)}
    if memorizing and (found := geometry.memorization):
        notes.insert(
            0,
            f"The {found.n_distinct:,} distinct training inputs have GF(2) rank {found.gf2_rank} of "
            f"{found.n_bits}; the rule that elimination finds has block accuracy {found.rule_block_acc:g}.",
        )
    title = [geometry.label, f"Read as {geometry.reading}"]
    if geometry.n_unseen_inputs is not None:
        title.append(_inputs(geometry))
    if geometry.regime:
        title.append(f"Regime of Table 1: {geometry.regime} ({geometry.regime_rule})")
    return Report(
        "\n".join(title),
        document(geometry),
        {name: table for name, table in printed.items() if len(table)},
        {name: table for name, table in data.items() if len(table)},
        Figures({name: partial(draw, geometry) for name, draw in set_plots.figures_for(geometry).items()}),
        notes,
        findings=set_findings(geometry),
        brief=_brief(geometry),
    )


def _set_notes(sets: Sequence[Geometry]) -> Iterator[str]:
    """The sets' notes, each once."""
    numbers = defaultdict(list)
    for number, one in enumerate(sets, 1):
        for note in (f"Read as {one.reading}.", *one.notes):
            numbers[note].append(number)
    return (f"Set{'s' * (len(some) > 1)} {spans(some, len(some))}: {note}" for note, some in numbers.items())


def comparison_report(
    sets: Sequence[Geometry], averages: Sequence[Average], skipped: Sequence[str]
) -> Report:
    """The report of several sets, which its tables and figures refer to by number."""

    def table(rows: Iterator[dict[str, Any]]) -> pd.DataFrame:
        return pd.DataFrame({"set": number, **row} for number, row in enumerate(rows, 1))

    def numbered(parts: Iterator[pd.DataFrame]) -> pd.DataFrame:
        records = (part.to_dict("records") for part in parts)
        return pd.DataFrame({"set": number, **row} for number, rows in enumerate(records, 1) for row in rows)

    printed = {
        "sets": table(
            {
                "name": one.name,
                "class": one.settings.endpoint_class,
                "replicas": one.n_replicas,
                "epoch": one.epoch,
                "positions": "{}:{}".format(*one.window),
                "inputs": one.n_inputs,
                "unseen": one.n_unseen_inputs,
                "regime": one.regime,
                "rule": one.regime_rule,
            }
            for one in sets
        ),
        "overlaps": table(tables.with_errors(one.estimates, OBSERVABLES) for one in sets),
        "residuals": table(tables.with_errors(one.estimates, _RESIDUALS) for one in sets),
        "matched_count": table(
            tables.with_errors(one.matched.estimates if one.matched else {}, TREE_STATISTICS) for one in sets
        ),
        "near_ultrametric": table(tables.tree_row(one, "near_ultrametric") for one in sets),
    }
    if not any(one.matched for one in sets):
        del printed["matched_count"]
    if averages:
        names = (*OBSERVABLES, *_RESIDUALS, *(f"matched_{name}" for name in TREE_STATISTICS))
        printed["over_training_sets"] = pd.DataFrame(
            {"name": one.name, "class": one.endpoint_class, "training_sets": one.n_training_sets}
            | {"quantity": name, "mean": one.estimates[name].value, "se": one.estimates[name].se}
            for one in averages
            for name in names
        )
    data = {
        "observables": numbered(map(tables.observables, sets)),
        "by_group": numbered(map(tables.by_group, sets)),
        "tree": numbered(map(tables.tree, sets)),
        "by_position": numbered(map(tables.by_position, sets)),
        "replicas": numbered(map(tables.replicas, sets)),
        "controls": numbered(map(tables.variations, sets)),
        "tail": numbered(map(tables.tail, sets)),
    }
    count = sets[0].settings.matched
    urgent = [*_set_notes(sets), *(f"Skipped {reason}" for reason in skipped)]
    notes = [
        f"The matched count is {count} replicas. The permuted columns are means over shuffles of R^W.",
        *urgent,
    ]
    if any(one.settings.endpoint_class.endswith("stable") for one in sets):
        notes.append(
            "The class stable is Table C1's (never fell); endpoint-stable is App. A.2's (ends high)."
        )
    if any(one.matched is None or one.r2_tree_se is None for one in sets):
        notes.append(
            "Some sets are too small for some numbers: lower --matched, and see `undefined` in --json."
        )
    values = document(
        {"matched_count": count, "sets": list(sets), "averages": list(averages), "skipped": list(skipped)}
    )
    outlines = list(map(outline, sets))
    figures = Figures({name: partial(draw, outlines) for name, draw in comparison_plots.FIGURES.items()})
    data = {name: part for name, part in data.items() if len(part)}
    brief = {
        "sets": printed["sets"][["set", "name", "class", "replicas", "regime"]],
        "overlaps": printed["overlaps"][["set", *_BRIEFLY]],
    }
    return Report(
        f"Geometry of {counted(len(sets), 'set')}",
        values,
        printed,
        data,
        figures,
        notes,
        findings=comparison_findings(sets, averages),
        brief=Brief(brief, urgent),
    )
