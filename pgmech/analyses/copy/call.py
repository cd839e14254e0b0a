"""Copying an ensemble or a run into another store."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import pandas as pd

from pgmech.analyses.copy.merge import merged, require_one_spec
from pgmech.analyses.copy.options import CopyOptions
from pgmech.analyses.selection import is_ensemble
from pgmech.analyses.ui.upkeep import tidy
from pgmech.errors import DamagedError, PgmechError, UsageError
from pgmech.progress import Progress
from pgmech.public import public
from pgmech.results.display import Displayed
from pgmech.results.report import Report
from pgmech.store.client import Run, Store, StoreLike, open_store
from pgmech.store.copying import ConflictError, copy_replica
from pgmech.store.ensembles import (
    UNREADABLE,
    Entry,
    Roster,
    entry_runs,
    find_ensemble,
    label_member,
    require_roster,
    roster_of,
    rosters_lock,
    was_written,
    write_roster,
)
from pgmech.store.following import link_results
from pgmech.store.replicas import Replica, all_replicas, find_replica
from pgmech.text import counted, spans


@dataclass(frozen=True)
class CopyResult(Displayed):
    """Each table has a run's `run_id` and `name` in the other store, and its `source_run_id`."""

    copied: pd.DataFrame  # The runs of which anything was missing there.
    present: pd.DataFrame
    report: Report


@public(CopyOptions)
def copy(
    name: str,
    options: CopyOptions,
    *,
    store: StoreLike = None,
    project: str | None = None,
    progress: Progress,
) -> CopyResult:
    """Copy an ensemble or a run into another store, with its events and probe results.

    Only what that store lacks is copied. An ensemble there with the same name and spec gains the replicas.

    Arguments:
        name: An ensemble or a run.

    Example:
        >>> run = pgmech.runs()["run_id"][0]
        >>> len(pgmech.copy(run, "backup").copied), len(pgmech.copy(run, "backup").present)
        (1, 1)
    """
    source = open_store(store, project)
    run = None if is_ensemble(source, name) else find_replica(source, name)
    target = open_store(
        options.to, source.location.project if options.to_project is None else options.to_project, create=True
    )
    if str(target.location) == str(source.location):
        raise UsageError(f"{name} is in {source.location} already. Give --to another store.")
    copier, notes = _Copier(target), list[str]()
    failures: list[tuple[int, PgmechError]] = []
    if run:
        copier.copy(run)
    else:
        notes, failures = _copy_ensemble(source, name, copier, progress)
    link_results(target, [copier.twins[run_id] for run_id in copier.changed])
    tidy(target)
    _require_all(name, failures)

    columns = ["run_id", "name", "source_run_id"]
    rows = [(twin.run_id, twin.name, run_id) for run_id, twin in copier.twins.items()]
    copied = pd.DataFrame([row for row in rows if row[2] in copier.changed], columns=columns)
    present = pd.DataFrame([row for row in rows if row[2] not in copier.changed], columns=columns)
    title = f"Copied {counted(len(copied), 'run')} to {target.location}"
    title += f"; {len(present):,} of {name} there already" if len(present) else ""
    if run and (twin := copier.twins[run.run_id]).name != run.name:
        notes.append(f"There the run is named {twin.name}.")
    return CopyResult(
        copied, present, Report(title, {"copied": copied, "present": present, "notes": notes}, notes=notes)
    )


@dataclass
class _Copier:
    target: Store
    twins: dict[str, Replica] = field(default_factory=dict)  # By the id of the source's run.
    changed: set[str] = field(default_factory=set)

    def copy(self, replica: Replica) -> Replica:
        """A branch is replayed from its parent, so that comes along."""
        if replica.run_id not in self.twins:
            parent = replica.parent()
            self.twins[replica.run_id], changed = copy_replica(
                replica, self.target, parent and self.copy(parent)
            )
            self.changed |= {replica.run_id} if changed else set()
        return self.twins[replica.run_id]


def _copy_ensemble(
    source: Store, name: str, copier: _Copier, progress: Progress
) -> tuple[list[str], list[tuple[int, PgmechError]]]:
    """Gives notes, and the seeds that failed. The list goes last, so that it never names an absent run."""
    roster, target = require_roster(source, name), copier.target
    _, existing = _counterpart(target, name)
    if existing:
        require_one_spec(existing, roster, target.location)
    label = existing.name if existing else name

    entries: list[Entry] = []
    absent, failures = defaultdict(list), []
    for entry, replica in zip(roster.entries, entry_runs(source, roster.entries), strict=True):
        progress(len(entries), len(roster.entries), f"{len(entries):,} of {len(roster.entries):,} replicas")
        if replica == UNREADABLE:
            failures.append((entry.seed, PgmechError(f"Of seed {entry.seed}, {UNREADABLE}.")))
        elif isinstance(replica, str):
            absent[replica].append(entry.seed)
        else:
            try:
                twin = copier.copy(replica)
                label_member(twin, label)
                if entry.update not in twin.endpoints:
                    absent["unfinished"].append(entry.seed)
                entries.append(replace(entry, run_id=twin.run_id, generation=twin.generation))
                continue
            except (DamagedError, ConflictError) as error:
                failures.append((entry.seed, error))
        entries.append(replace(entry, run_id=None, generation=1))

    with target.failures(), rosters_lock(target):
        there, existing = _counterpart(target, name)
        joined = replace(roster, name=label, entries=tuple(entries))
        if existing:
            runs = {replica.run_id: replica for replica in all_replicas(target)}
            joined = merged(existing, joined, runs, target.location)
        if joined != existing:
            write_roster(target, joined, there)
    return [
        f"Not complete in the source either ({reason}): seeds {spans(seeds, 40)}."
        for reason, seeds in absent.items()
    ], failures


def _counterpart(target: Store, name: str) -> tuple[Run | None, Roster | None]:
    """The ensemble of this name in the other store. A copy that was cut short may have left it no list."""
    run = find_ensemble(target, name)
    return run, roster_of(target, run) if run and was_written(target, run) else None


def _require_all(name: str, failures: Sequence[tuple[int, PgmechError]]) -> None:
    if failures:
        seeds = spans((seed for seed, _ in failures), 40)
        raise PgmechError(f"Copied {name}, but not its seeds {seeds}. {failures[0][1]}")
