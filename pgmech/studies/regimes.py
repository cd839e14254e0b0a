"""The three regimes side by side: Secs. 4.3 and 5.1."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import pandas as pd

from pgmech.analysis.events import PAPER_THRESHOLDS
from pgmech.analysis.geometry.analysis import Geometry
from pgmech.analysis.geometry.controls import SplitHalf
from pgmech.analysis.geometry.selection import select
from pgmech.analysis.geometry.settings import PAPER_MATCHED
from pgmech.studies.memorization import SELECTED
from pgmech.studies.protocols import LARGE, SMALL
from pgmech.studies.sets import measure, over_pairs, similarity
from pgmech.studies.study import Ensemble, Findings, Lab, Study
from pgmech.studies.tables import everything
from pgmech.studies.values import Value, Values, difference, estimated, measured

MEMORIZATION, RETREAT, RECOVERY = "memorization", "retreat", "recovery"
Reading = Callable[[Geometry], Value | None]

_FEWEST_MATCHED = 4


def _whole(name: str) -> Reading:
    return lambda one: estimated(one.estimates[name], one.n_replicas)


def _matched(name: str) -> Reading:
    return lambda one: estimated(one.matched.estimates[name], one.n_replicas) if one.matched else None


def _first_percentile(one: Geometry) -> Value | None:
    return over_pairs(partial(np.percentile, q=1), similarity(one))


def _halves(part: Callable[[SplitHalf], float]) -> Reading:
    return lambda one: measured(part(half), one.n_replicas) if (half := one.controls.split_half) else None


class _Bands:
    """The range that each regime's sets span. An end has the error of the set that lies there."""

    def __init__(self, sets: Sequence[Geometry]) -> None:
        self.sets = sets

    def of(self, reading: Reading, *regimes: str) -> list[Value | None]:
        return [reading(one) for one in self.sets if one.settings.endpoint_class in regimes]

    def ends(self, reading: Reading, *regimes: str, skip: bool = False) -> tuple[Value | None, Value | None]:
        """Undefined if any set's value is, unless such sets are to be skipped."""
        values = self.of(reading, *regimes)
        ordered = sorted(filter(None, values), key=lambda one: one.value)
        return (ordered[0], ordered[-1]) if ordered and (skip or all(values)) else (None, None)

    def span(self, name: str, reading: Reading, *regimes: str, skip: bool = False) -> Values:
        return dict(zip((f"{name}_min", f"{name}_max"), self.ends(reading, *regimes, skip=skip), strict=True))

    def apart(self, reading: Reading, upper: Sequence[str], lower: Sequence[str]) -> Value | None:
        """The bottom of the upper band less the top of the lower."""
        return difference(self.ends(reading, *upper)[0], self.ends(reading, *lower)[1])

    def decades(self, regime: str) -> Value | None:
        """The mean log10 of the connected gap."""
        gaps = [
            (one.gap_connected, one.gap_connected_se, one.n_replicas)
            for one in self.sets
            if one.settings.endpoint_class == regime
        ]
        if not all(gap and se for gap, se, _ in gaps):
            return None
        gap, se, counts = np.array(gaps).T
        return measured(
            np.log10(gap).mean(), counts.min(), np.linalg.norm(se / gap) / len(gap) / math.log(10)
        )

    def on_either_window(self) -> Values:
        gap, obtuse = _whole("gap_connected"), _whole("obtuse_fraction")
        return {
            "gap_upper": self.apart(gap, [MEMORIZATION], [RETREAT]),
            "gap_lower": self.apart(gap, [RETREAT], [RECOVERY]),
            "share_lower": self.apart(_whole("residual_share"), [MEMORIZATION, RECOVERY], [RETREAT]),
            "ultrametric_lower": self.apart(
                _matched("near_ultrametric"), [RETREAT, RECOVERY], [MEMORIZATION]
            ),
            "obtuse_apart": self.apart(obtuse, [RETREAT], [MEMORIZATION, RECOVERY]),
            **self.span("obtuse_retreat", obtuse, RETREAT),
            **self.span("obtuse_others", obtuse, MEMORIZATION, RECOVERY),
        }


def _on_all_positions(bands: _Bands) -> Values:
    correlation, tree = _whole("corr_raw_scalar"), _matched("r2_tree")
    shorter = _Bands([one for one in bands.sets if one.settings.endpoint_class == RETREAT][:-1])
    worst, best = shorter.ends(tree, RETREAT)
    return {
        **bands.on_either_window(),
        "decades_upper": difference(bands.decades(MEMORIZATION), bands.decades(RETREAT)),
        "decades_lower": difference(bands.decades(RETREAT), bands.decades(RECOVERY)),
        "share_upper": bands.apart(_whole("residual_share"), [MEMORIZATION], [RECOVERY]),
        "tree_apart": bands.apart(tree, [RECOVERY], [MEMORIZATION]),
        "tree_longest": difference(worst, bands.of(tree, RETREAT)[-1]),
        "tree_others": difference(best, worst),
        **bands.span("p1_retreat", _first_percentile, RETREAT),
        **bands.span("p1_recovery", _first_percentile, RECOVERY),
        **bands.span("kept_retreat", _halves(lambda half: half.kept), RETREAT),
        **bands.span("kept_recovery", _halves(lambda half: half.kept), RECOVERY, skip=True),
        "ratio_retreat_min": bands.ends(_halves(lambda half: min(half.ratios)), RETREAT)[0],
        "ratio_retreat_max": bands.ends(_halves(lambda half: max(half.ratios)), RETREAT)[1],
        "ratio_recovery_max": bands.ends(_halves(lambda half: max(half.ratios)), RECOVERY, skip=True)[1],
        **bands.span("corr_memorization", correlation, MEMORIZATION),
        **bands.span("corr_others", correlation, RETREAT, RECOVERY),
    }


def _read(small: Sequence[Ensemble], large: Sequence[Ensemble], lab: Lab) -> Findings:
    # At the quick scale one stand-in serves for several ensembles.
    small, large = (list({lab.spec(one): one for one in some}.values()) for some in (small, large))
    chosen = [(one, MEMORIZATION) for one in small] + [
        (one, name) for name in (RETREAT, RECOVERY) for one in large
    ]
    sizes = [len(select(lab.replicas(ensemble), name, PAPER_THRESHOLDS)) for ensemble, name in chosen]
    count = max(min(PAPER_MATCHED, *sizes), _FEWEST_MATCHED)
    whole, tail = (
        [measure(lab, *one, window=window, matched=count, subsets=400, permutations=0) for one in chosen]
        for window in ("all", "tail")
    )
    report, tail_report, tail_bands = lab.geometry(*whole), lab.geometry(*tail), _Bands(tail)
    on_tail = tail_bands.on_either_window()
    on_tail["ultrametric_upper"] = tail_bands.apart(_matched("near_ultrametric"), [RECOVERY], [RETREAT])
    values = _on_all_positions(_Bands(whole)) | {f"tail_{name}": value for name, value in on_tail.items()}
    figures = {
        "Fig. 6": report.figures["overlaps"],
        "Fig. 8": report.figures["separation"],
        "Fig. 9": tail_report.figures["planes"],
    }
    shares = [lab.classes(one).assign(ensemble=lab.replicas(one).name) for one in large]
    table_c1 = pd.concat(shares).pivot_table("share", "ensemble", "class", sort=False).reset_index()
    tables = {"Table 3": report.tables["sets"], "Table C1": table_c1, "residuals": report.tables["residuals"]}
    return Findings(values, figures, tables, everything(report) | everything(tail_report, "tail_"))


def _study(name: str, title: str, small: Sequence[Ensemble], large: Sequence[Ensemble]) -> Study:
    gives = "Figs. 6, 8, 9; Tables 3, C1"
    return Study(name, gives, title, (*small, *large), partial(_read, small, large), departures=[SELECTED])


STUDIES = (
    _study(
        "regimes-six",
        "The three regimes in the two cheapest sets of each",
        [SMALL[12, 64], SMALL[24, 64]],
        [LARGE[12, 1280], LARGE[16, 2048]],
    ),
    _study("regimes", "The three regimes in all fourteen sets", list(SMALL.values()), list(LARGE.values())),
)
