"""Listing, filtering and summarizing retreats, at any thresholds."""

import logging
import operator
import re
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from pgmech.analyses.epochs import MissingEpochError
from pgmech.analyses.events.options import EventsOptions
from pgmech.analyses.events.report import COLUMNS, SHOWN, TEXT_COLUMNS, event_rows, summarize
from pgmech.analyses.selection import Cell, Member, is_ensemble, observed_at, run_member, select_cells
from pgmech.errors import DamagedError, UsageError
from pgmech.files import write_output
from pgmech.observables.retreats import Retreat
from pgmech.options import option_name
from pgmech.public import public
from pgmech.results.display import Displayed
from pgmech.results.report import Report, to_csv
from pgmech.runner.request import name_suffix
from pgmech.store.client import Store, StoreLike, open_store
from pgmech.store.events import REPLICA_TAG, UPDATE_TAG
from pgmech.store.replicas import all_replicas, current_replicas, find_runs
from pgmech.text import counted
from pgmech.thresholds import PAPER_THRESHOLDS, Thresholds
from pgmech.training.history import retreats

log = logging.getLogger("pgmech")

_TESTS = {
    "<=": operator.le,
    ">=": operator.ge,
    "!=": operator.ne,
    "=": operator.eq,
    "<": operator.lt,
    ">": operator.gt,
}


@dataclass(frozen=True)
class EventsResult(Displayed):
    events: pd.DataFrame  # After filtering and sorting.
    summary: pd.DataFrame  # A row for each set of replicas, over all its retreats.
    survival: pd.DataFrame  # The Kaplan–Meier curve of each set's durations.
    report: Report


def find_event(store: Store, text: str, thresholds: Thresholds = PAPER_THRESHOLDS) -> tuple[Member, Retreat]:
    """`RUN:K`, the K-th retreat of a run; a run alone, for its first; or the id of an event's own run."""
    if find_runs(store, "replicas", text):
        return _numbered(run_member(store, text), 1, thresholds)
    if match := re.fullmatch(r"(.+):([1-9]\d{0,8})", text):
        return _numbered(run_member(store, match[1]), int(match[2]), thresholds)
    found = find_runs(store, "events", text)
    if len(found) != 1 or REPLICA_TAG not in found[0].data.tags:
        problem = "is ambiguous" if len(found) > 1 else "is no event"
        raise UsageError(f"{text!r} {problem}. Give RUN:K, as `pgmech events` lists them.")
    member = run_member(store, found[0].data.tags[REPLICA_TAG])
    for event in retreats(member.history, thresholds):
        if str(member.history["update"][event.retreat]) == found[0].data.tags.get(UPDATE_TAG):
            return member, event
    raise UsageError(f"{text!r} is no retreat at {thresholds}. Give RUN:K, as `pgmech events` lists them.")


def _numbered(member: Member, number: int, thresholds: Thresholds) -> tuple[Member, Retreat]:
    found = retreats(member.history, thresholds)
    if number > len(found):
        raise UsageError(
            f"{member.replica.name} has {counted(len(found), 'retreat')} at {thresholds}, so none "
            f"numbered {number}."
        )
    return member, found[number - 1]


@public(EventsOptions)
def events(
    subject: str | None = None, *, options: EventsOptions, store: StoreLike = None, project: str | None = None
) -> EventsResult:
    """List retreats, with their depth and duration, and estimate how often they come and how long they last.

    Arguments:
        subject: An ensemble or a run. Without one, every run in the store.

    Example:
        >>> found = pgmech.events("small", filters="depth>0.3", sort="duration")
        >>> bool((found.events["depth"] > 0.3).all()), found.summary["replicas"].tolist()
        (True, [8])
    """
    thresholds, out = options.thresholds, options.out
    tests, order = list(map(_parse_filter, options.filters)), options.sort and _column(options.sort)
    cells = _cells(open_store(store, project), subject, options)

    tables = [
        # A varied `depth` is the model's, not the retreat's.
        event_rows(cell.members, thresholds).assign(
            **{f"model_{name}" if name in COLUMNS else name: value for name, value in cell.values.items()}
        )
        for cell in cells
    ]
    table = pd.concat([part for part in tables if len(part)] or [event_rows([])], ignore_index=True)
    total = len(table)
    for column, test, value in tests:
        table = table[test(table[column], value).fillna(False).astype(bool)]
    if order:
        table = table.sort_values(order, ascending=not options.descending, kind="stable")
    table = table.iloc[: options.limit].reset_index(drop=True)

    summaries = [summarize(cell, part, thresholds) for cell, part in zip(cells, tables, strict=True)]
    summary = pd.DataFrame(row for row, _ in summaries)
    survival = pd.DataFrame(row for _, curve in summaries for row in curve)
    notes = [
        f"A retreat falls from at least {thresholds.reach:g} to below {thresholds.fall:g}. "
        "Durations are in epochs; an open one is a lower bound.",
        "The summary covers every retreat, whatever the filters: the Kaplan–Meier median (blank where half "
        "outlast their runs), and the rate per update spent neither before the first reach nor in retreat, "
        "with 95% intervals.",
        "In the JSON and CSV, `stable_start` and `stable_end` bound the matched stable interval.",
        *(note for cell in cells for note in cell.notes()),
    ]
    values = {"thresholds": vars(thresholds), "events": table, "summary": summary, "notes": notes}
    shown = table[[name for name in (*SHOWN, *table.columns[len(COLUMNS) :]) if name != "duration_updates"]]
    title = counted(total, "retreat") + (f", {len(table):,} shown" if len(table) < total else "")
    printed = {"retreats": shown.rename(columns=lambda name: name.removesuffix("_epoch"))}
    printed["summary"] = summary.drop(columns="classes", errors="ignore")
    if out and options.out_is_file:
        write_output(out, to_csv(table))
    elif out is not None:
        Report(
            title, values, data={"events": table, "summary": printed["summary"], "survival": survival}
        ).write(out)
    return EventsResult(table, summary, survival, Report(title, values, printed, notes=notes))


def _cells(store: Store, subject: str | None, options: EventsOptions) -> list[Cell]:
    where, by, epoch, thresholds = options.where, options.by, options.epoch, options.thresholds
    if subject is not None and is_ensemble(store, subject):
        return select_cells(store, subject, where=where, by=by, epoch=epoch, thresholds=thresholds)
    if where or by:
        raise UsageError("--where and --by choose among the cells of an ensemble. Name one, or use --filter.")
    if subject is not None:
        member = run_member(store, subject)
        member = member if epoch is None else observed_at(member, epoch, thresholds)
        return [Cell(member.replica.name, {}, member.replica.spec, (member,), {})]

    # The whole store, in sets of replicas that differ in their seeds alone.
    sets = defaultdict(list)
    for replica in all_replicas(store):
        if parent := replica.spec.parent:  # Branches from one point differ in their order alone.
            sets[replace(replica.spec, order_seed=parent.order_seed)].append(replica)
        else:
            sets[replace(replica.spec, init_seed=0, order_seed=1)].append(replica)
    cells = []
    for spec, replicas in sets.items():
        members, left_out = [], {}
        current = current_replicas(replicas)
        if copies := len(replicas) - len(current):
            log.info("Passing over %s that --new replaced.", counted(copies, "run"))
        for replica in current.values():
            try:
                if not replica.endpoints:
                    left_out[replica.seed] = "failed" if replica.status == "FAILED" else "unfinished"
                    continue
                member = Member(replica.seed, replica, replica.history(max(replica.endpoints)))
                members.append(member if epoch is None else observed_at(member, epoch, thresholds))
            except MissingEpochError:
                left_out[replica.seed] = f"no epoch {epoch}"
            except DamagedError as error:
                left_out[replica.seed] = str(error).rstrip(".")
        cells.append(Cell(name_suffix(spec, {}).lstrip("-") or "default", {}, spec, tuple(members), left_out))
    return cells


def _column(name: str) -> str:
    name = option_name(name)
    for candidate in (name, f"{name}_epoch"):
        if candidate in COLUMNS:
            return candidate
    raise UsageError(f"Events have no column {name!r}. They have: {', '.join(COLUMNS)}.")


def _parse_filter(text: str) -> tuple[str, Any, Any]:
    match = re.fullmatch(r"([\w\s-]+)(<=|>=|!=|==?|<|>)(.+)", text)
    if not match:
        raise UsageError(f"Can't read --filter {text!r}. Write a test such as 'depth>0.5' or 'open=yes'.")
    column, test, value = _column(match[1]), _TESTS[match[2].replace("==", "=")], match[3].strip()
    try:
        words = {"yes": 1, "true": 1, "no": 0, "false": 0}
        return column, test, value if column in TEXT_COLUMNS else float(words.get(value.lower(), value))
    except ValueError:
        raise UsageError(f"In --filter {text!r}, {value!r} is not a number.") from None
