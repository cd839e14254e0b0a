"""An ensemble: a named list of replicas, each with the update at which it is observed."""

import json
from dataclasses import dataclass
from typing import Any

from mlflow.entities import Run

from pgmech.errors import StoreError, UsageError
from pgmech.spec import Spec
from pgmech.store.artifacts import Artifacts
from pgmech.store.client import Store, fingerprint
from pgmech.store.events import event_run_ids
from pgmech.store.replicas import Replica

_FILE, _NAME_TAG = "ensemble.json", "pgmech.name"


@dataclass(frozen=True)
class Entry:
    seed: int
    cell: dict[str, Any]  # The values of the varied options.
    spec: Spec
    update: int
    generation: int = 1
    run_id: str | None = None  # Until it is set, the entry stands for the current run of its spec.


@dataclass(frozen=True)
class Roster:
    name: str
    entries: tuple[Entry, ...]
    budget: dict[str, int]  # As it was asked for: `epochs` or `updates`.
    finished: bool = False  # Whether the last command for it ran to its end.


def _find(store: Store, name: str) -> Run | None:
    runs = store.search("ensembles", f"tags.`{_NAME_TAG}` = '{fingerprint(name)}'")
    return runs[0] if runs else None


def has_roster(store: Store, name: str) -> bool:
    return _find(store, name) is not None


def read_roster(store: Store, name: str) -> Roster | None:
    run = _find(store, name)
    content = run and Artifacts(store, run).read(_FILE)
    if not content:
        return None
    try:
        saved = json.loads(content)
        entries = tuple(Entry(**{**row, "spec": Spec.from_dict(row["spec"])}) for row in saved["replicas"])
        return Roster(name, entries, saved["budget"], bool(saved.get("finished")))
    except (ValueError, KeyError, TypeError) as error:
        raise StoreError(
            f"The list of the ensemble {name!r} is damaged. Delete its run in the UI and repeat the "
            "`ensemble` command, which reuses the replicas."
        ) from error


def require_roster(store: Store, name: str) -> Roster:
    roster = read_roster(store, name)
    if roster is None:
        known = ", ".join(repr(run.info.run_name) for run in store.search("ensembles")[-8:]) or "none"
        raise UsageError(f"There is no ensemble {name!r} in {store.location}. It has: {known}.")
    return roster


def write_roster(store: Store, roster: Roster) -> None:
    """The caller holds `roster_lock`."""
    run = _find(store, roster.name) or store.create_run(
        "ensembles", roster.name, {_NAME_TAG: fingerprint(roster.name)}
    )
    rows = [{**vars(entry), "spec": entry.spec.changes()} for entry in roster.entries]
    document = {"name": roster.name, "budget": roster.budget, "finished": roster.finished, "replicas": rows}
    try:
        Artifacts(store, run).write({_FILE: json.dumps(document).encode()})
        store.log(run.info.run_id, tags={"replicas": str(len(rows))})
    finally:
        store.set_status(run.info.run_id, "FINISHED")


def roster_lock(name: str) -> str:
    return f"ensemble-{fingerprint(name)}"


def label_member(replica: Replica, ensemble: str) -> None:
    """Name the ensemble in a tag of the replica and its events, by which the UI can filter."""
    names = [name for name in replica.tags.get("ensembles", "").split(", ") if name]
    if ensemble not in names:
        tags = {"ensembles": ", ".join([*names, ensemble])}
        events = event_run_ids(replica.store, replica) if replica.endpoints else []
        for run_id in [*events, replica.run_id]:
            replica.store.log(run_id, tags=tags)
        replica.tags |= tags
