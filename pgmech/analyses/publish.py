"""Logging an analysis's report to the store, and writing it into `--out`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pgmech.errors import PgmechError
from pgmech.results.out_folder import write_folder
from pgmech.results.report import PathLike, Report, jsonable

if TYPE_CHECKING:
    from pgmech.analyses.selection import Member
    from pgmech.store.client import Store


def traced(
    report: Report, store: Store | None, members: Iterable[Member], ensembles: Sequence[str] = ()
) -> Report:
    """The report with the runs that it was made from, and the one ensemble or run that it is about."""
    runs = list(
        {member.replica.run_id: member.origin() for member in members if len(member.history)}.values()
    )
    subjects = set(ensembles or (run["run_id"] for run in runs))
    subject = subjects.pop() if len(subjects) == 1 else None
    return replace(report, store=str(store.location) if store else None, runs=runs, subject=subject)


def publish(
    report: Report,
    store: Store | None,
    kind: str,
    subject: str,
    settings: Mapping[str, Any],
    out: PathLike | None,
    *,
    members: Iterable[Member] = (),
    ensembles: Sequence[str] = (),
) -> Report:
    """Log an analysis as a run of `store` and write it into `out`, where each is given.

    It was made from `members`, which belong to `ensembles` if any are named. A store that takes no writes,
    such as a colleague's, costs only a warning.
    """
    report = traced(report, store, members, ensembles)
    formats = ("png",) if out is None else ("png", "pdf")
    files = cache(lambda: report.files(formats))  # An analysis that is logged already needs no drawing.
    if store is not None:
        from pgmech.store.analyses import record_analysis  # Plain arrays are analysed without MLflow.

        with store.optional("The results are not logged"):
            run_id = record_analysis(store, kind, subject, jsonable(settings), report, files)
            report = replace(report, run_id=run_id)
    try:
        if out is not None:
            write_folder(Path(out), files())
    except PgmechError as error:
        kept = f" The results are in the MLflow run {report.run_id}." if report.run_id else ""
        raise PgmechError(f"{error}{kept}") from error
    return report
