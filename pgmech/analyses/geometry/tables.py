"""The tables of a geometry result."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from itertools import zip_longest
from typing import Any

import numpy as np
import pandas as pd

from pgmech.analyses.geometry.maths.analysis import Geometry
from pgmech.analyses.geometry.maths.answers import ANSWER_STATISTICS
from pgmech.analyses.geometry.maths.memorization import Memorization
from pgmech.analyses.geometry.maths.references import TREE_STATISTICS, Null
from pgmech.observables.overlaps import OBSERVABLES
from pgmech.stats.estimate import Estimate

HEADLINE = ("gap_connected", "gap_residual", "residual_share", *TREE_STATISTICS, "obtuse_fraction")
_FIRST = (*OBSERVABLES, "bit_acc", "gap_residual", *ANSWER_STATISTICS)


def with_errors(estimates: Mapping[str, Estimate], names: Sequence[str]) -> dict[str, Any]:
    """The columns `NAME` and `NAME_se` for each name. They are empty where there is no such estimate."""
    columns: dict[str, Any] = {}
    for name in names:
        columns |= estimates.get(name, Estimate(None)).columns(name, ci=False)
    return columns


def observables(geometry: Geometry) -> pd.DataFrame:
    return pd.DataFrame(
        {"quantity": name, "value": one.value, "se": one.se, "ci_95": one.ci}
        for name, one in geometry.estimates.items()
        if name not in TREE_STATISTICS
    )


def headline(geometry: Geometry) -> pd.DataFrame:
    """The rows of `observables` that a reader wants first."""
    table = observables(geometry)
    return table[table["quantity"].isin(_FIRST) & table["value"].notna()]


def tree_row(geometry: Geometry, name: str) -> dict[str, Any]:
    """A tree statistic beside its mean and p-value under each of the two permutation references."""
    own = geometry.estimates[name]
    row: dict[str, Any] = {"value": own.value, "se": own.se}
    for kind, label in (("entry_permutation", "entries"), ("row_centred", "rows")):
        null: Null | None = getattr(getattr(geometry.controls, kind), name, None)
        row |= {f"{label}_permuted": null and null.mean, f"{label}_p": null and null.p_value}
    return row


def tree(geometry: Geometry) -> pd.DataFrame:
    return pd.DataFrame({"quantity": name, **tree_row(geometry, name)} for name in TREE_STATISTICS)


def matched(geometry: Geometry) -> pd.DataFrame:
    if not (found := geometry.matched):
        return pd.DataFrame()
    sd = found.sd or {}
    rows = [(name, one.value, one.se, sd.get(name)) for name, one in found.estimates.items()]
    sizes = enumerate(zip_longest(found.cluster_sizes, found.cluster_sizes_sd or ()), 1)
    rows += [(f"cluster_{k}_size", size, None, spread) for k, (size, spread) in sizes]
    return pd.DataFrame(rows, columns=["quantity", "mean", "se", "sd_over_subsets"])


def pairs(geometry: Geometry) -> pd.DataFrame:
    found = {"Q_raw": geometry.raw_pairs, "R^W": geometry.similarity_pairs}
    return pd.DataFrame({"matrix": name, **asdict(one)} for name, one in found.items() if one)


def cuts(geometry: Geometry) -> pd.DataFrame:
    found = {"selected": geometry.cut, "norm filter": geometry.filtered and geometry.filtered.cut}
    return pd.DataFrame(
        {"set": name, "sizes": "/".join(map(str, cut.sizes)), "within": cut.within, "between": cut.between}
        for name, cut in found.items()
        if cut
    )


def variations(geometry: Geometry) -> pd.DataFrame:
    """The headline numbers again, with the replicas or inputs selected in other ways."""
    found = {
        "norm_filter": geometry.filtered,
        "other_thresholds": geometry.controls.other_thresholds,
        "unseen": geometry.controls.unseen_inputs,
    }
    columns: dict[str, list[Any]] = {}
    for name, one in found.items():
        if one:
            estimates = [one.estimates[quantity] for quantity in HEADLINE]
            columns[name] = [one.n_replicas, one.n_inputs, *(estimate.value for estimate in estimates)]
            columns[f"{name}_se"] = [None, None, *(estimate.se for estimate in estimates)]
    return pd.DataFrame({"quantity": ["replicas", "inputs", *HEADLINE], **columns} if columns else {})


def tail(geometry: Geometry) -> pd.DataFrame:
    """Table C3."""
    if not (found := geometry.tail):
        return pd.DataFrame()
    row = {
        "positions": "{}:{}".format(*found.window),
        **with_errors(found.estimates, ("bit_acc", "q_self", "q_cross")),
        "pair_sd": found.raw_pairs and found.raw_pairs.sd,
        **with_errors(found.estimates, ("r2_tree", "near_ultrametric")),
    }
    return pd.DataFrame([row])


def coverage(memorization: Memorization | None) -> pd.DataFrame:
    """Table C2."""
    return pd.DataFrame(
        {
            "position": row.position,
            "covered": row.covered,
            "possible": row.possible,
            **with_errors(row.estimates, list(row.estimates)),
        }
        for row in (memorization.coverage if memorization else ())
    )


def by_group(geometry: Geometry) -> pd.DataFrame:
    return pd.DataFrame(
        {"group": row.group, "n_inputs": row.n_inputs, **with_errors(row.estimates, list(row.estimates))}
        for row in geometry.by_group or ()
    )


def by_position(geometry: Geometry) -> pd.DataFrame:
    names = [f"{name}{suffix}" for name in OBSERVABLES for suffix in ("", "_se")]
    names += ["q_cross_jackknife_se", "chi_sg_jackknife_se"]
    columns = {name: getattr(geometry.by_position, name) for name in names}
    return pd.DataFrame({"position": range(geometry.n_positions), **columns, "g_j": geometry.position_gaps})


def replicas(geometry: Geometry) -> pd.DataFrame:
    clusters = np.full(geometry.n_replicas, None)
    if geometry.tree:
        clusters[geometry.tree.members] = geometry.tree.labels + 1
    parts = geometry.decomposition
    return pd.DataFrame(
        {
            "seed": geometry.seeds,
            "m": parts.m,
            "q_self": parts.raw.diagonal(),
            "w_rr": parts.residual.diagonal(),
            "frontier_depth": geometry.frontier_depths,
            "cluster": clusters,
        }
    )
