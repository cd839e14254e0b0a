"""Removing an ensemble, a part of one, or a run, and freeing the disk."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import pandas as pd

from pgmech.analyses.options import Assignments, Numbers, Where
from pgmech.analyses.options.store import DeleteOptions
from pgmech.analyses.selection import matching_entries
from pgmech.analyses.upkeep import tidy
from pgmech.errors import DamagedError, PgmechError, UsageError
from pgmech.options import as_name
from pgmech.progress import Progress, as_progress
from pgmech.public import Name, public
from pgmech.results.display import Displayed
from pgmech.results.report import Report
from pgmech.runner.claim import lineage
from pgmech.store.artifacts import bytes_of, has_remains, remove
from pgmech.store.client import Run, Store, StoreLike, fingerprint, open_store
from pgmech.store.ensembles import (
    Entry,
    Roster,
    entry_runs,
    find_ensemble,
    labelled_runs,
    roster_of,
    rosters_lock,
    training_lock,
    unlabel_member,
    write_roster,
)
from pgmech.store.mirror.events import events_by_replica
from pgmech.store.replica_tags import KEY_TAG, PARENT_TAG, described, is_replica
from pgmech.store.replicas import find_runs, only_run, readable, unknown_name
from pgmech.text import counted, disk_size, spans

_NAMED = 20  # More runs than this are only counted in print.


@dataclass(frozen=True)
class DeleteResult(Displayed):
    deleted: pd.DataFrame  # A row for each run.
    kept: pd.DataFrame  # The runs that were asked for and stay, each with the `reason`.
    bytes: int  # Of the files that went.
    report: Report


@dataclass(frozen=True)
class _Plan:
    """What a `delete` will do: remove the `doomed` runs, and spare the `kept` ones."""

    doomed: list[Run]
    kept: list[tuple[Run, str]]  # Each with the reason.
    ensemble: Run | None = None  # Its own run. None if a single run is deleted.
    rest: Roster | None = None  # What stays of the ensemble; None if nothing does.
    leaving: Sequence[Run] = ()  # Kept runs that lose the ensemble's `label`.
    label: str = ""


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

    Runs that another ensemble or a branch needs stay. Runs of the ensemble that `new` replaced go too.
    An ensemble is taken only by its present name. Without `yes` it asks first, or refuses if there is no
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
        plan = _planned(opened, name, chosen, options.where)
    except UsageError:
        if options.dry_run or not opened.has_mark(due):
            raise
        _tidy_up(opened, due)
        result = _result(opened, name, _Plan([], []), dry_run=False)
        return replace(
            result, report=replace(result.report, title=f"Finished the stopped deletion of {name}")
        )
    if options.dry_run:
        return _result(opened, name, plan, dry_run=True)
    if not options.yes and (plan.doomed or plan.ensemble):
        _ask(_result(opened, name, plan, dry_run=True).report.title)
    with opened.failures(), rosters_lock(opened):  # So that no ensemble takes one of the runs up meanwhile.
        latest = _planned(opened, name, chosen, options.where)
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


def _carry_out(store: Store, name: str, plan: _Plan, due: str, progress: Progress) -> None:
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


def _result(store: Store, name: str, plan: _Plan, *, dry_run: bool) -> DeleteResult:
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
    what = runs
    if whole:
        what = f"the ensemble {name} and {runs}"
    elif plan.ensemble:
        what = f"{runs} of {name}"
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


# Which runs go, and which of them something else still needs


def _planned(store: Store, name: str, seeds: set[int] | None, where: Where) -> _Plan:
    """Plan the deletion of a run or an ensemble, or of the part of one that `seeds` and `where` choose.

    Runs that are only marked as deleted are included, since an interrupted `delete` leaves them so.
    """
    ensemble = find_ensemble(store, name)
    if ensemble is None:
        deleted = find_ensemble(store, name, deleted=True)
        ensemble = deleted if deleted and has_remains(store, deleted) else None
    if ensemble and ensemble.info.run_name != name:
        raise UsageError(f"{name} is now named {ensemble.info.run_name!r}. To delete it, give that name.")
    if ensemble:
        return _of_ensemble(store, ensemble, seeds, where)
    found = [run for run in find_runs(store, "replicas", name, deleted_too=True) if is_replica(run)]
    runs = [run for run in found if run.info.lifecycle_stage == "active"]
    runs = runs or [run for run in found if has_remains(store, run)]
    if not runs:
        raise unknown_name(store, name, or_ensemble=True)
    if seeds is not None or where:
        raise UsageError(f"--seeds and --where choose a part of an ensemble, and {name} is one run.")
    return _sorted_out([only_run(runs, name)], _needs(store, None))


def _of_ensemble(store: Store, ensemble: Run, seeds: set[int] | None, where: Where) -> _Plan:
    labelled, name = labelled_runs(store, ensemble, deleted_too=True), ensemble.info.run_name
    is_deleted = ensemble.info.lifecycle_stage != "active"
    try:
        roster = roster_of(store, ensemble)
    except DamagedError:
        if seeds is not None or where:
            if is_deleted:  # Its last part was chosen, and only its own run is left.
                return _Plan([], [], ensemble)
            raise
        plan = _sorted_out(labelled, _needs(store, ensemble))
        return replace(plan, ensemble=ensemble, leaving=_active(run for run, _ in plan.kept), label=name)

    matching = matching_entries(roster.entries, where or {})
    chosen = [entry for entry in matching if seeds is None or entry.seed in seeds]
    if not chosen:
        raise UsageError(f"{name} has none of these seeds. It has {spans(e.seed for e in matching)}.")
    going = set(map(id, chosen))
    staying = tuple(entry for entry in roster.entries if id(entry) not in going)
    if is_deleted and staying:
        raise UsageError(f"{name} was deleted in the MLflow UI. Restore it there, or delete all of it.")

    # Beside the runs in the list, those that it held before a --new, or has begun and not yet noted.
    keys = {entry.spec.key for entry in chosen}
    run_ids = {entry.run_id for entry in chosen}
    run_ids |= {run.info.run_id for run in labelled if run.data.tags.get(KEY_TAG) in keys}
    # The runs of a user's task or model may have other keys.
    lineages = {lineage(entry.spec) for entry in chosen} - keys
    if lineages:
        run_ids |= {one.run_id for one in readable(store, labelled) if lineage(one.spec) in lineages}
    stored = store.search("replicas", deleted_too=True)
    runs = [run for run in stored if run.info.run_id in run_ids and has_remains(store, run)]
    still_ours = dict.fromkeys(_run_ids(store, staying), f"the rest of {name} needs it")
    plan = _sorted_out(runs, _needs(store, ensemble) | still_ours)
    return replace(
        plan,
        ensemble=ensemble,
        rest=replace(roster, entries=staying) if staying else None,
        leaving=_active(run for run, _ in plan.kept if run.info.run_id not in still_ours),
        label=roster.name,
    )


def _active(runs: Iterable[Run]) -> list[Run]:
    return [run for run in runs if run.info.lifecycle_stage == "active"]


def _sorted_out(runs: Sequence[Run], needs: dict[str, str]) -> _Plan:
    doomed = [run for run in runs if run.info.run_id not in needs]
    return _Plan(doomed, [(run, needs[run.info.run_id]) for run in runs if run.info.run_id in needs])


def _run_ids(store: Store, entries: Sequence[Entry]) -> Iterator[str]:
    yield from (entry.run_id for entry in entries if entry.run_id)
    unpinned = [entry for entry in entries if not entry.run_id]
    if unpinned:
        yield from (found.run_id for found in entry_runs(store, unpinned) if not isinstance(found, str))


def _needs(store: Store, own: Run | None) -> dict[str, str]:
    """For each run that a branch or an ensemble other than `own` needs, the reason, by run id."""
    store.require_active("ensembles")  # Or else we can't tell which runs they need.
    runs = store.search("replicas")
    parents = {run.info.run_id: run.data.tags.get(PARENT_TAG) for run in runs}
    parents |= {one.run_id: one.parent_run_id for one in readable(store, runs) if one.parent_run_id}
    names = {run.info.run_id: run.info.run_name for run in runs}
    needs = {parent: f"the branch {names[child]} needs it" for child, parent in parents.items() if parent}
    for other in store.search("ensembles"):
        if own is None or other.info.run_id != own.info.run_id:
            try:
                run_ids = list(_run_ids(store, roster_of(store, other).entries))
            except DamagedError:
                run_ids = [run.info.run_id for run in labelled_runs(store, other)]
            needs |= dict.fromkeys(run_ids, f"the ensemble {other.info.run_name} needs it")
    return needs
