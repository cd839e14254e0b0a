"""Which runs a `delete` removes, and which of them something else still needs."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from pgmech.analyses.options import Where
from pgmech.analyses.selection import matching_entries
from pgmech.errors import DamagedError, UsageError
from pgmech.runner.claim import lineage
from pgmech.store.client import Run, Store
from pgmech.store.ensembles import Entry, Roster, entry_runs, find_ensemble, labelled_runs, roster_of
from pgmech.store.removal import has_remains
from pgmech.store.replica_tags import KEY_TAG, PARENT_TAG, is_replica
from pgmech.store.replicas import find_runs, only_run, readable, unknown_name
from pgmech.text import spans


@dataclass(frozen=True)
class DeletePlan:
    """What a `delete` will do: remove the `doomed` runs, and spare the `kept` ones."""

    doomed: list[Run]
    kept: list[tuple[Run, str]]  # Each with the reason.
    ensemble: Run | None = None  # Its own run. None if a single run is deleted.
    rest: Roster | None = None  # What stays of the ensemble; None if nothing does.
    leaving: Sequence[Run] = ()  # Kept runs that lose the ensemble's `label`.
    label: str = ""


def plan_deletion(store: Store, name: str, seeds: set[int] | None, where: Where) -> DeletePlan:
    """Plan the deletion of a run or an ensemble, or of the part of one that `seeds` and `where` choose.

    Runs that are only marked as deleted are included, since an interrupted `delete` leaves them so.
    """
    ensemble = find_ensemble(store, name)
    if ensemble is None and (deleted := find_ensemble(store, name, deleted=True)):
        ensemble = deleted if has_remains(store, deleted) else None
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


def _of_ensemble(store: Store, ensemble: Run, seeds: set[int] | None, where: Where) -> DeletePlan:
    labelled, name = labelled_runs(store, ensemble, deleted_too=True), ensemble.info.run_name
    is_deleted = ensemble.info.lifecycle_stage != "active"
    try:
        roster = roster_of(store, ensemble)
    except DamagedError:
        if seeds is not None or where:
            if is_deleted:  # Its last part was chosen, and only its own run is left.
                return DeletePlan([], [], ensemble)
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
    if lineages := {lineage(entry.spec) for entry in chosen} - keys:  # A plugin's runs may have other keys.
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


def _sorted_out(runs: Sequence[Run], needs: dict[str, str]) -> DeletePlan:
    doomed = [run for run in runs if run.info.run_id not in needs]
    return DeletePlan(doomed, [(run, needs[run.info.run_id]) for run in runs if run.info.run_id in needs])


def _run_ids(store: Store, entries: Sequence[Entry]) -> Iterator[str]:
    yield from (entry.run_id for entry in entries if entry.run_id)
    if unpinned := [entry for entry in entries if not entry.run_id]:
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
