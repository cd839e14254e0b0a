"""The five large-data ensembles: their classes, and the geometry of retreat (Sec. 4.2, Apps. C.1, C.2)."""

from dataclasses import asdict, replace
from functools import partial

import numpy as np

from pgmech.analysis.geometry.analysis import Geometry
from pgmech.analysis.geometry.estimate import Array, Indices
from pgmech.analysis.geometry.references import (
    TREE_STATISTICS,
    Shuffle,
    permute_centred_rows,
    permute_entries,
    reference,
)
from pgmech.analysis.geometry.summary import Summary
from pgmech.plots.geometry import tree_figure
from pgmech.studies.protocols import LARGE, MAIN
from pgmech.studies.sets import (
    BRIEFLY,
    GAPS,
    estimates,
    measure,
    outlines,
    over_replicas,
    pairs_table,
    similarity,
)
from pgmech.studies.study import Ensemble, Findings, Lab, Study
from pgmech.studies.tables import among, everything, seen_and_unseen
from pgmech.studies.values import Value, Values, cell, difference, measured, share

FIRST_400 = MAIN.first(400, 56)


def _cut(geometry: Geometry) -> Values:
    """Fig. 7 shows one tree, and a cut of one tree has no error."""
    summary = geometry.filtered
    if summary is None or summary.cut is None:
        return {}
    cut, count = summary.cut, summary.n_replicas
    values = {f"cluster_{k}": measured(size / count, count) for k, size in enumerate(cut.sizes, 1)}
    if len(cut.sizes) > 1:
        means = {"within_1": cut.means[0][0], "within_2": cut.means[1][1], "between": cut.means[0][1]}
        values |= {name: measured(mean, count) for name, mean in means.items()}
    return values


def _matched_cuts(lab: Lab, ensemble: Ensemble) -> Values:
    """The largest cluster's share in recovery, and in retreat sets of the same size."""
    recovery = measure(lab, ensemble, "recovery", **BRIEFLY)
    if recovery.cut is None:
        return {}
    count = min(recovery.n_with_residual, 200)
    matched = measure(lab, ensemble, "retreat", **BRIEFLY | {"subsets": 400, "matched": count}).matched
    values = {"recovery_cluster": measured(recovery.cut.sizes[0] / recovery.n_with_residual, count)}
    if matched and matched.cluster_sizes_sd:
        # The spread between subsets stands in for the error of their mean, which is not known.
        values["matched_cluster"] = measured(
            matched.cluster_sizes[0] / count, count, matched.cluster_sizes_sd[0] / count
        )
    return values


def _read_ensemble(ensemble: Ensemble, lab: Lab, geometry: Geometry | None = None) -> Findings:
    geometry = geometry or measure(lab, ensemble, "retreat")
    classes, report = lab.classes(ensemble), lab.geometry(geometry)
    values = {one["class"]: cell(one, "share", "of") for one in classes.to_dict("records")}
    tables = {
        "Table C1": classes,
        "seen_and_unseen": seen_and_unseen(lab.histories(ensemble), lab.spec(ensemble)),
        "observables": report.tables["observables"],
    }
    data = everything(report) | {"pair_overlaps": pairs_table(geometry, geometry.seeds)}
    return Findings(
        values | _cut(geometry) | _matched_cuts(lab, ensemble),
        {"Fig. 7": report.figures["tree"]},
        tables,
        data,
        outlines(lab, ensemble, "retreat", "recovery"),
    )


def _references(geometry: Geometry) -> Values:
    matrix, values = similarity(geometry), dict[str, Value | None]()
    for prefix, shuffle, whole in (
        ("permuted", permute_entries, geometry.controls.entry_permutation),
        ("row_centred", permute_centred_rows, geometry.controls.row_centred),
    ):
        for name in TREE_STATISTICS if whole else ():

            def mean(kept: Indices, name: str = name, shuffle: Shuffle = shuffle) -> float:
                return float(
                    asdict(reference(matrix[np.ix_(kept, kept)], shuffle, draws=20, seed=0))[name]["mean"]
                )

            # Few draws do for the error, which their noise can only enlarge.
            rough = over_replicas(mean, len(matrix))
            values[f"{prefix}_{name}"] = measured(getattr(whole, name).mean, len(matrix), rough and rough.se)
    return values


def _gap(residual: Array, kept: Indices) -> float:
    """Eq. 25."""
    own = residual[np.ix_(kept, kept)]
    return float((own.trace() - own.sum() / len(own)) / (len(own) - 1))


def _positions(lab: Lab, geometry: Geometry) -> Values:
    length, count = geometry.n_positions, geometry.n_replicas
    late = measure(
        lab, MAIN, "retreat", window=f"{length // 2}:{length - 1}", **BRIEFLY
    ).decomposition.residual
    weight, whole = (length - length // 2) / length, geometry.decomposition.residual
    assert geometry.frontier_depths is not None
    depths = np.floor(geometry.frontier_depths + 0.5)
    return {
        "late_share": over_replicas(lambda kept: weight * _gap(late, kept) / _gap(whole, kept), count),
        "peak_position": None
        if geometry.position_gaps is None
        else measured(geometry.position_gaps.argmax(), count),
        "frontiers_at_peak": share(int(np.isin(depths, (8, 9)).sum()), count),
    }


def _shift(geometry: Geometry, other: Summary | None, name: str) -> Value | None:
    """The two sets overlap, so the error of independent ones is an upper bound."""
    change = difference(estimates(other, [name]).get(name), estimates(geometry, [name])[name])
    return change and measured(abs(change.value), change.n or 0, change.se)


def _read_main(lab: Lab) -> Findings:
    geometry, first = measure(lab, MAIN, "retreat"), measure(lab, FIRST_400, "retreat", **BRIEFLY)
    findings, report, controls = (
        _read_ensemble(MAIN, lab, geometry),
        lab.geometry(geometry),
        geometry.controls,
    )
    stricter, kept = controls.other_thresholds, controls.persistence
    values = {
        **findings.values,
        **estimates(geometry, (*GAPS, *TREE_STATISTICS, "corr_raw_scalar", "corr_similarity_mismatch")),
        **estimates(controls.unseen_inputs, GAPS, "unseen_"),
        **_references(geometry),
        **_positions(lab, geometry),
        **_cut(first),
        **{f"strict_{name}": _shift(geometry, stricter, name) for name in ("residual_share", "r_coph")},
        "strict_retreat": share(stricter.n_replicas if stricter else 0, len(lab.replicas(MAIN).seeds)),
        "persistence": share(kept.n_still, kept.n_earlier) if kept else None,
    }
    figures = {
        "Fig. 7": tree_figure(first),
        "Fig. C1": report.figures["frontier"],
        "Fig. C2": report.figures["residual"],
    }
    tables = {
        **findings.tables,
        **among(report.tables, "tree", "controls"),
    }
    return replace(findings, values=values, figures=figures, tables=tables)


STUDIES = [
    Study(
        "retreat-12-1280",
        "Figs. 7a-c, C1, C2; Table C1",
        "Retreat at L = 12, N = 1280, with its controls",
        (MAIN, FIRST_400),
        _read_main,
    ),
    *(
        Study(
            f"retreat-{length}-{size}",
            "Fig. 7d-f; Table C1" if (length, size) == (16, 2048) else "Table C1",
            f"Retreat at L = {length}, N = {size}",
            (ensemble,),
            partial(_read_ensemble, ensemble),
        )
        for (length, size), ensemble in LARGE.items()
        if ensemble is not MAIN
    ),
]
