"""What a study declares: the ensembles that it needs, and a reader that makes its findings from them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from pgmech.analyses.outlines import Outline
from pgmech.cells import Member
from pgmech.errors import PgmechError
from pgmech.results.report import Drawing, Report
from pgmech.stats.estimate import Undefined
from pgmech.studies.lab import Ensemble, Lab, Scale
from pgmech.studies.summary import ANY_OTHER, Summary
from pgmech.studies.values import Value, undefined


@dataclass(frozen=True)
class Findings:
    """What a reader returns. Figures and tables go by their names in the paper."""

    values: Mapping[str, Value]  # By the keys of the study's claims in `paper_values.toml`.
    figures: Mapping[str, Drawing] = field(default_factory=dict)  # A function to draw each.
    tables: Mapping[str, pd.DataFrame] = field(default_factory=dict)  # Shown in the report.
    data: Mapping[str, pd.DataFrame] = field(default_factory=dict)  # Only written as CSV.
    sets: Sequence[Outline] = ()  # Kept in the summary, for the studies that build on this one.
    reasons: Mapping[str, str] = field(default_factory=dict)  # Filled by `not_measurable`.
    sentences: Sequence[str] = ()  # The answer of a study that goes beyond the paper.

    def __or__(self, other: "Findings") -> "Findings":
        """Both together. Where they share a name, the entry of `other` is kept."""
        return Findings(
            {**self.values, **other.values},
            {**self.figures, **other.figures},
            {**self.tables, **other.tables},
            {**self.data, **other.data},
            [*self.sets, *other.sets],
            {**self.reasons, **other.reasons},
            [*self.sentences, *other.sentences],
        )

    def explain(self, reason: str, *keys: str) -> "Findings":
        """The same findings, with this reason for those of these claims that have no value."""
        missing = [key for key in keys if key not in self.values or self.values[key].value is None]
        return self | not_measurable(reason, *missing) if missing else self

    def reasons_for(self, claims: Iterable[str]) -> dict[str, str]:
        """Why values are missing: the reader's own reasons, and failing those, the undefined values' own.

        A claim with neither a value nor a reason is a fault in the reader, and raises an error.
        """
        reasons, unexplained = dict(self.reasons), []
        for key in claims:
            found = self.values.get(key)
            if (found and found.value is not None) or key in reasons or ANY_OTHER in reasons:
                continue
            if found and found.reason:
                reasons[key] = found.reason
            else:
                unexplained.append(key)
        if unexplained:
            raise PgmechError(f"its reader gives neither a value nor a reason for {', '.join(unexplained)}")
        return reasons


def figure_of(report: Report, name: str) -> Drawing:
    """One of an analysis's figures, still to be drawn."""
    assert name in report.figures, name
    return lambda: report.figures[name]


def not_measurable(reason: str, *keys: str) -> Findings:
    """Findings that say why these claims have no value. Without keys, the reason is for all that lack one."""
    return Findings(
        dict.fromkeys(keys, undefined(reason)), reasons=dict.fromkeys(keys or [ANY_OTHER], reason)
    )


def if_defined(read: Callable[[Lab], Findings], lab: Lab, *keys: str) -> Findings:
    """What `read` finds or, if the replicas lack what it needs, such as a class, the reason for `keys`."""
    try:
        return read(lab)
    except Undefined as reason:
        return not_measurable(str(reason), *keys)


@dataclass(frozen=True)
class Work:
    """The cost of a study's analysis of one ensemble, for `--list` and the progress bar."""

    ensemble: Ensemble
    replays: float = 0  # For each replica, in multiples of the time that it takes to train.
    hessians: float = 0  # Hessian probes for each replica.


@dataclass(frozen=True)
class Study:
    name: str
    gives: str  # Its figures and tables in the paper.
    title: str
    ensembles: Sequence[Ensemble]
    read: Callable[[Lab], Findings]
    work: Sequence[Work] = ()
    departures: Sequence[str] = ()  # How it differs from the paper's protocol, even at the paper's scale.
    # If the reader needs only these numbers of each replica, its scans are trained size by size, each size as
    # an arm, and the numbers kept in its folder. It reads them with `lab.rows`.
    keeps: Callable[[Member], dict[str, Any]] | None = field(default=None, kw_only=True)
    builds_on: Sequence["Study"] = ()  # It reads their summaries, and needs none of their runs.

    def is_protocol_of(self, summary: Summary) -> bool:
        """Whether a summary comes from this study's ensembles. A folder may outlive a change of protocol."""
        scale = Scale(summary.scale, summary.cap)
        return all(scale.runs(ensemble).name in summary.ensembles for ensemble in self.ensembles)
