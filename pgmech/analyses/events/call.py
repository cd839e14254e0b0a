"""Listing, filtering and summarizing the retreats of an ensemble, a run or a whole store."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import pandas as pd

from pgmech.analyses.events.report import events_report, summarize
from pgmech.analyses.failures import with_failed
from pgmech.analyses.options import Assignments, Words
from pgmech.analyses.options.retreats import COLUMNS, EventsOptions, column_named, parse_filter
from pgmech.analyses.publish import traced
from pgmech.analyses.retreats import event_rows
from pgmech.analyses.selection import is_ensemble, run_member, select_cells
from pgmech.analyses.upkeep import tidy
from pgmech.cells import Cell, Member, MissingEpochError, members_of
from pgmech.epochs import Epochs
from pgmech.errors import DamagedError, UsageError
from pgmech.files import PathLike, write_output
from pgmech.options import as_name
from pgmech.public import Name, public
from pgmech.recording import Recording
from pgmech.results.display import Displayed
from pgmech.results.report import Report, to_csv
from pgmech.runner.claim import lineage
from pgmech.spec import Spec
from pgmech.store.client import Store, StoreLike, open_store
from pgmech.store.ensembles import LABEL_TAG, has_label, shared_settings
from pgmech.store.format1 import set_name
from pgmech.store.replicas import Replica, all_replicas, standing
from pgmech.text import counted
from pgmech.thresholds import Levels

log = logging.getLogger("pgmech")


@dataclass(frozen=True)
class EventsResult(Displayed):
    events: pd.DataFrame  # After filtering and sorting.
    summary: pd.DataFrame  # A row for each set of replicas, over all its retreats.
    survival: pd.DataFrame  # The Kaplan–Meier curve of each set's durations.
    report: Report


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

    tables = [_rows_of(cell, thresholds) for cell in cells]
    table = pd.concat([part for part in tables if len(part)] or [event_rows([])], ignore_index=True)
    for column, test, value in map(parse_filter, options.filters):
        table = table[test(table[column], value).fillna(False).astype(bool)]
    if options.sort:
        table = table.sort_values(column_named(options.sort), ascending=not options.descending, kind="stable")
    table = table.iloc[: options.limit].reset_index(drop=True)

    whole_cells = list(map(with_failed, cells))
    summaries = [summarize(cell, thresholds) for cell in whole_cells]
    rows = [row for row, _ in summaries]
    survival = pd.concat([curve for _, curve in summaries] or [pd.DataFrame()], ignore_index=True)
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
        member = member if epoch is None else member.at(epoch, thresholds)
        return [Cell(name, {}, spec, (member,), {})]
    return [_cell_of(name, runs, options) for name, runs in _sets_of(all_replicas(store)).items()]


def _rows_of(cell: Cell, thresholds: Levels) -> pd.DataFrame:
    """Its retreats, with a column for each varied option. A varied `depth` is `model_depth`."""
    table = event_rows(sorted(cell.members + cell.failed, key=lambda member: member.seed), thresholds)
    for name, value in cell.values.items():
        table[f"model_{name}" if name in COLUMNS else name] = [value] * len(table)
    return table


def _failed(replica: Replica) -> bool:
    return replica.status == "FAILED" and not replica.endpoints


def _cell_of(name: str, runs: Sequence[Replica], options: EventsOptions) -> Cell:
    """Of runs that differ in their seeds alone. Where a seed has several, the current one counts."""
    by_seeds = defaultdict(list)
    for run in runs:
        by_seeds[run.spec.init_seed, None if run.is_recorded else run.trained.order_seed].append(run)
    current = [max(repeats, key=standing) for repeats in by_seeds.values()]
    if len(current) < len(runs):
        log.info("Passing over %s that --new replaced.", counted(len(runs) - len(current), "run"))

    members, left_out, failed, epoch = [], {}, [], options.epoch
    for replica in current:
        if not replica.endpoints and not _failed(replica):
            left_out[replica.seed] = "unfinished"
            continue
        try:
            member = Member(replica.seed, replica, replica.history(max(replica.endpoints, default=None)))
            if epoch is not None:
                members.append(member.at(epoch, options.thresholds))
            elif _failed(replica):
                failed.append(member)
            else:
                members.append(member)
        except MissingEpochError:
            left_out[replica.seed] = f"no epoch {epoch}"
            if _failed(replica):
                failed.append(member)
        except DamagedError as error:
            left_out[replica.seed] = str(error).rstrip(".")
    return Cell(name, {}, current[0].spec, tuple(members), left_out, tuple(failed))


def _sets_of(replicas: Sequence[Replica]) -> dict[str, list[Replica]]:
    """Runs that differ in their seeds alone, in the order of the oldest of each set.

    The sets of a plugin that has changed are numbered, as `--new` numbers runs.
    """
    named = [*_recorded_sets(replicas), *_trained_sets(replicas)]
    named.sort(key=lambda one: one[1][0].run.info.start_time)
    sets, seen = {}, Counter[str]()
    for name, runs in named:
        seen[name] += 1
        sets[name if seen[name] == 1 else f"{name}-v{seen[name]}"] = runs
    return sets


def _unseeded(spec: Spec) -> Spec:
    if spec.parent:  # Branches from one point differ in their order alone.
        return spec.reseeded(order_seed=spec.parent.order_seed)
    return spec.reseeded(init_seed=0, order_seed=1)


def _recorded_sets(replicas: Sequence[Replica]) -> Iterator[tuple[str, list[Replica]]]:
    ensembles = defaultdict(list)
    for replica in replicas:
        if isinstance(replica.spec, Recording):
            ensembles[replace(replica.spec, params=(), init_seed=0)].append(replica)
    for spec, runs in ensembles.items():
        cells = defaultdict(list)
        for run, settings in zip(runs, shared_settings([run.spec for run in runs]), strict=True):
            cells[tuple(settings.items())].append(run)
        for pairs, cell in cells.items():
            yield " ".join([spec.ensemble, *(f"{name}={value}" for name, value in pairs)]), cell


def _trained_sets(replicas: Sequence[Replica]) -> Iterator[tuple[str, list[Replica]]]:
    lineages = defaultdict[str, list[list[Replica]]](list)
    for replica in replicas:
        if not replica.is_recorded:
            versions = lineages[lineage(_unseeded(replica.trained))]
            own = next((runs for runs in versions if _joins(replica, runs)), None)
            if own:
                own.append(replica)
            else:
                versions.append([replica])
    for versions in lineages.values():
        for runs in versions:
            yield set_name(_unseeded(runs[0].trained)), runs


def _joins(replica: Replica, runs: Sequence[Replica]) -> bool:
    """Whether a run's plugins are known to have done what they did for some others of its settings."""
    seal, seals = replica.trained.seal, [run.trained.seal for run in runs if run.trained.seal]
    if not seal:
        return True
    if seal.differences(min(seals, key=lambda other: other.is_untried != seal.is_untried)):
        return False
    if any(bool(seal.behaviour) == bool(other.behaviour) for other in seals):
        return True
    # Only one side notes what its model did, but `ensemble` has checked all its replicas against each other.
    ensembles = filter(None, replica.tags.get(LABEL_TAG, "").split(", "))
    return any(has_label(run.tags.get(LABEL_TAG, ""), name) for name in ensembles for run in runs)
