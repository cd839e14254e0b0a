"""Removing an ensemble, a part of one, or a run, and freeing the disk."""

import sys
from dataclasses import dataclass, replace

import pandas as pd

from pgmech.analyses.delete.plan import DeletePlan, plan_deletion
from pgmech.analyses.options import Assignments, Numbers
from pgmech.analyses.options.store import DeleteOptions
from pgmech.analyses.ui.upkeep import tidy
from pgmech.errors import PgmechError, UsageError
from pgmech.options import as_name
from pgmech.progress import Progress, as_progress
from pgmech.public import Name, public
from pgmech.results.display import Displayed
from pgmech.results.report import Report
from pgmech.store.client import Store, StoreLike, fingerprint, open_store
from pgmech.store.ensembles import rosters_lock, training_lock, unlabel_member, write_roster
from pgmech.store.events import events_by_replica
from pgmech.store.removal import bytes_of, remove
from pgmech.store.replica_tags import KEY_TAG, described
from pgmech.text import counted, disk_size

_NAMED = 20  # More runs than this are only counted in print.


@dataclass(frozen=True)
class DeleteResult(Displayed):
    deleted: pd.DataFrame  # A row for each run.
    kept: pd.DataFrame  # The runs that were asked for and stay, each with the `reason`.
    bytes: int  # Of the files that went.
    report: Report


@public(DeleteOptions)
def delete(
    name: Name,
    *,
    seeds: Numbers | None = None,
    where: Assignments | None = None,
    dry_run: bool = False,
    yes: bool = False,
    store: StoreLike = None,
    project: str | None = None,
    progress: bool | Progress = True,
) -> DeleteResult:
    """Remove an ensemble, a part of one or a run for good, with its events, and free the disk.

    Runs that another ensemble or a branch needs stay. Without `yes` it asks first, or refuses if there is no
    terminal to ask on.

    Arguments:
        name: An ensemble or a run.

    Example:
        >>> len(pgmech.delete("small", seeds="6-7", dry_run=True).deleted)
        2
    """
    options = DeleteOptions.among(locals())
    name = as_name("name", name)
    progress = as_progress(progress)
    chosen = None if options.seeds is None else set(options.seeds)
    opened = open_store(store, project)
    # The last step comes when nothing is left to find by the name, so a mark tells that it is still due.
    due = "pgmech.deleting." + fingerprint(repr([name, chosen and sorted(chosen), options.where]))[:16]
    try:
        plan = plan_deletion(opened, name, chosen, options.where)
    except UsageError:
        if options.dry_run or not opened.has_mark(due):
            raise
        _tidy_up(opened, due)
        result = _result(opened, name, DeletePlan([], []), dry_run=False)
        return replace(
            result, report=replace(result.report, title=f"Finished the stopped deletion of {name}")
        )
    if options.dry_run:
        return _result(opened, name, plan, dry_run=True)
    if not options.yes and (plan.doomed or plan.ensemble):
        _ask(_result(opened, name, plan, dry_run=True).report.title)
    with opened.failures(), rosters_lock(opened):  # So that no ensemble takes one of the runs up meanwhile.
        latest = plan_deletion(opened, name, chosen, options.where)
        if not {run.info.run_id for run in latest.doomed} <= {run.info.run_id for run in plan.doomed}:
            raise PgmechError(f"{name} has gained runs meanwhile, so nothing was deleted. Ask again.")
        result = _result(opened, name, latest, dry_run=False)
        _carry_out(opened, name, latest, due, progress)
    _tidy_up(opened, due)
    return result


def _tidy_up(store: Store, due: str) -> None:
    tidy(store)
    store.shrink()
    store.unmark(due)


def _ask(summary: str) -> None:
    if not (sys.stdin and sys.stdin.isatty()):
        raise UsageError(f"{summary}. There is no terminal to ask on, so add --yes to go ahead.")
    print(f"{summary}. This can't be undone. Go ahead? [y/N] ", end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise PgmechError("Nothing was deleted.")


def _carry_out(store: Store, name: str, plan: DeletePlan, due: str, progress: Progress) -> None:
    """The ensemble's list changes last, since a repeat finds the runs by it."""
    locks = [store.lock(run.data.tags.get(KEY_TAG, run.info.run_id)) for run in plan.doomed]
    busy = [*locks, *([training_lock(store, plan.ensemble)] if plan.ensemble else [])]
    if not all(lock.is_free() for lock in busy):
        raise PgmechError(f"Another command is training {name}, so nothing was deleted. Stop it first.")
    store.mark(due)
    events = events_by_replica(store)
    for done, (run, lock) in enumerate(zip(plan.doomed, locks, strict=True)):
        progress(done, len(locks), f"{done:,} of {counted(len(locks), 'run')}")
        with lock:
            remove(store, run, events[run.info.run_id])
    for run in plan.leaving:
        unlabel_member(store, run, plan.label)
    if plan.ensemble and plan.rest:
        write_roster(store, plan.rest, plan.ensemble)
    elif plan.ensemble:
        remove(store, plan.ensemble)


def _result(store: Store, name: str, plan: DeletePlan, *, dry_run: bool) -> DeleteResult:
    events = events_by_replica(store)
    deleted = pd.DataFrame(
        [
            (run.info.run_id, run.info.run_name, bytes_of(store, [run, *events[run.info.run_id]]))
            for run in plan.doomed
        ],
        columns=["run_id", "name", "bytes"],
    )
    kept = pd.DataFrame(
        [(run.info.run_id, run.info.run_name, reason) for run, reason in plan.kept],
        columns=["run_id", "name", "reason"],
    )
    whole = [plan.ensemble] if plan.ensemble and not plan.rest else []
    total = int(deleted["bytes"].sum()) + bytes_of(store, whole)
    runs = counted(len(deleted), "run")
    if plan.ensemble is None and plan.doomed:
        runs = described(plan.doomed[0])
    what = f"the ensemble {name} and {runs}" if whole else f"{runs} of {name}" if plan.ensemble else runs
    title = f"{'Would delete' if dry_run else 'Deleted'} {what} ({disk_size(total)})"
    if len(kept):
        title += f", keeping {counted(len(kept), 'run')}"

    notes = [f"Kept {counted(count, 'run')}: {why}." for why, count in kept["reason"].value_counts().items()]
    if plan.ensemble is None and len(kept):
        part = store.location.command_line("delete", "ENSEMBLE", options=["--seeds", "N"])
        notes.append(f"Delete that first. `{part}` takes a run out of an ensemble.")
    if store.location.is_server and len(deleted):
        notes.append("A server keeps the rows of deleted runs until its administrator runs `mlflow gc`.")
    values = {"deleted": deleted, "kept": kept, "bytes": total, "dry_run": dry_run}
    tables = {"deleted": deleted} if len(deleted) <= _NAMED else {}
    return DeleteResult(deleted, kept, total, Report(title, values, tables, notes=notes))
