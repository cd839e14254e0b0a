"""Listing, filtering and summarizing retreats, at any thresholds."""

import logging
import re
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pandas as pd

from pgmech.analyses.events.report import event_rows, events_report, summarize
from pgmech.analyses.events.sets import sets_of
from pgmech.analyses.failures import with_failed
from pgmech.analyses.options import Assignments, Words
from pgmech.analyses.options.retreats import COLUMNS, EventsOptions, column_named, parse_filter
from pgmech.analyses.publish import traced
from pgmech.analyses.selection import is_ensemble, observed_at, run_member, select_cells
from pgmech.analyses.upkeep import tidy
from pgmech.cells import Cell, Member, MissingEpochError, members_of
from pgmech.epochs import Epochs
from pgmech.errors import DamagedError, UsageError
from pgmech.files import PathLike, write_output
from pgmech.observables.retreats import Retreat
from pgmech.options import as_name
from pgmech.public import Name, public
from pgmech.results.display import Displayed
from pgmech.results.report import Report, to_csv
from pgmech.store.client import Store, StoreLike, open_store
from pgmech.store.mirror.events import REPLICA_TAG, UPDATE_TAG
from pgmech.store.replicas import Replica, all_replicas, find_runs
from pgmech.text import counted
from pgmech.thresholds import USUAL_THRESHOLDS, Thresholds
from pgmech.training.history import retreats

log = logging.getLogger("pgmech")


@dataclass(frozen=True)
class EventsResult(Displayed):
    events: pd.DataFrame  # After filtering and sorting.
    summary: pd.DataFrame  # A row for each set of replicas, over all its retreats.
    survival: pd.DataFrame  # The Kaplan–Meier curve of each set's durations.
    report: Report


def find_event(store: Store, text: str, thresholds: Thresholds = USUAL_THRESHOLDS) -> tuple[Member, Retreat]:
    """`RUN:K`, the K-th retreat of a run; a run alone, for its first; or the id of an event's own run."""
    if find_runs(store, "replicas", text):
        return _numbered(run_member(store, text), 1, thresholds)
    if match := re.fullmatch(r"(.+):([1-9]\d{0,8})", text):
        return _numbered(run_member(store, match[1]), int(match[2]), thresholds)
    found = find_runs(store, "events", text)
    hint = f"Give RUN:K, as `{store.location.command_line('events')}` lists them."
    if len(found) != 1 or REPLICA_TAG not in found[0].data.tags:
        problem = "is ambiguous" if len(found) > 1 else "is no event"
        raise UsageError(f"{text!r} {problem}. {hint}")
    member = run_member(store, found[0].data.tags[REPLICA_TAG])
    for event in retreats(member.history, thresholds.of(member.replica.spec)):
        if str(member.history["update"][event.retreat]) == found[0].data.tags.get(UPDATE_TAG):
            return member, event
    raise UsageError(f"{text!r} is no retreat at {thresholds}. {hint}")


def _numbered(member: Member, number: int, thresholds: Thresholds) -> tuple[Member, Retreat]:
    thresholds = thresholds.of(member.replica.spec)
    found = retreats(member.history, thresholds)
    if number > len(found):
        raise UsageError(
            f"{member.replica.name} has {counted(len(found), 'retreat')} at {thresholds}, so none "
            f"numbered {number}."
        )
    return member, found[number - 1]


@public(EventsOptions)
def events(
    subject: Name | None = None,
    *,
    reach: float | None = None,
    fall: float | None = None,
    epoch: Epochs | None = None,
    where: Assignments | None = None,
    by: Words = (),
    filters: Words = (),
    sort: str | None = None,
    descending: bool = False,
    limit: int | None = None,
    out: PathLike | None = None,
    store: StoreLike = None,
    project: str | None = None,
) -> EventsResult:
    """List retreats, with their depth and duration, and estimate how often they come and how long they last.

    Arguments:
        subject: An ensemble or a run. Without one, every run in the store.

    Example:
        >>> found = pgmech.events("small", filters="depth>0.3", sort="duration")
        >>> bool((found.events["depth"] > 0.3).all()), found.summary["replicas"].tolist()
        (True, [8])
    """
    options = EventsOptions.among(locals())
    subject = None if subject is None else as_name("subject", subject)
    thresholds, out = options.thresholds, options.out
    opened = open_store(store, project)
    with opened.one_listing():
        whole = subject is not None and is_ensemble(opened, subject)
        cells = _cells(opened, subject, whole, options)
        tidy(opened)

    tables = [
        # A varied `depth` is the model's, not the retreat's.
        event_rows(sorted(cell.members + cell.failed, key=lambda member: member.seed), thresholds).assign(
            **{
                f"model_{name}" if name in COLUMNS else name: partial(_repeated, value)
                for name, value in cell.values.items()
            }
        )
        for cell in cells
    ]
    table = pd.concat([part for part in tables if len(part)] or [event_rows([])], ignore_index=True)
    for column, test, value in map(parse_filter, options.filters):
        table = table[test(table[column], value).fillna(False).astype(bool)]
    if options.sort:
        table = table.sort_values(column_named(options.sort), ascending=not options.descending, kind="stable")
    table = table.iloc[: options.limit].reset_index(drop=True)

    whole_cells = list(map(with_failed, cells))
    summaries = [summarize(cell, thresholds) for cell in whole_cells]
    rows = [row for row, _ in summaries]
    survival = pd.DataFrame(row for _, curve in summaries for row in curve)
    ensembles = [subject] if whole and subject else []
    report = traced(
        events_report(table, rows, survival, whole_cells, thresholds), opened, members_of(cells), ensembles
    )
    if out and options.out_is_file:
        write_output(out, to_csv(table))
    elif out is not None:
        data = {"events": table, "summary": report.tables["summary"], "survival": survival}
        replace(report, tables={}, data=data, analysis=f"events {subject or ''}".strip()).write(out)
    return EventsResult(table, pd.DataFrame(rows), survival, report)


def _cells(store: Store, subject: str | None, whole: bool, options: EventsOptions) -> list[Cell]:
    """`whole` says that the subject is an ensemble."""
    where, by, epoch, thresholds = options.where, options.by, options.epoch, options.thresholds
    if subject and whole:
        return select_cells(store, subject, where=where, by=by, epoch=epoch, thresholds=thresholds)
    if where or by:
        raise UsageError("--where and --by choose among the cells of an ensemble. Name one, or use --filter.")
    if subject is not None:
        member = run_member(store, subject)
        name, spec = member.replica.name, member.replica.spec
        if epoch is None and _failed(member.replica):
            return [Cell(name, {}, spec, (), {}, (member,))]
        member = member if epoch is None else observed_at(member, epoch, thresholds)
        return [Cell(name, {}, spec, (member,), {})]

    cells = []
    for one in sets_of(all_replicas(store)):
        members, left_out, failed = [], {}, []
        if one.replaced:
            log.info("Passing over %s that --new replaced.", counted(one.replaced, "run"))
        for replica in one.replicas:
            try:
                if not replica.endpoints and not _failed(replica):
                    left_out[replica.seed] = "unfinished"
                    continue
                member = Member(replica.seed, replica, replica.history(max(replica.endpoints, default=None)))
                if epoch is None and _failed(replica):
                    failed.append(member)
                else:
                    members.append(member if epoch is None else observed_at(member, epoch, thresholds))
            except MissingEpochError:
                left_out[replica.seed] = f"no epoch {epoch}"
                if _failed(replica):
                    failed.append(member)
            except DamagedError as error:
                left_out[replica.seed] = str(error).rstrip(".")
        cells.append(Cell(one.name, {}, one.spec, tuple(members), left_out, tuple(failed)))
    return cells


def _failed(replica: Replica) -> bool:
    return replica.status == "FAILED" and not replica.endpoints


def _repeated(value: Any, table: pd.DataFrame) -> list[Any]:
    """As a column. pandas would spread a tuple over the rows."""
    return [value] * len(table)
