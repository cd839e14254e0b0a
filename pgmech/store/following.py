"""Keeps what the UI shows in step with the replicas, which users delete, restore and rename there.

All of it is derived, so it can be repeated at any time, and it writes only what is out of date.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager

from mlflow.entities import Run

from pgmech.errors import DamagedError
from pgmech.store import event_probes
from pgmech.store.artifacts import Artifacts
from pgmech.store.client import Store
from pgmech.store.descriptions import is_described
from pgmech.store.ensembles import EXACT_PREFIX, EXACT_TAG, LABEL_TAG, entry_runs, exact_tag, roster_of
from pgmech.store.events import (
    HEATMAP,
    REPLICA_TAG,
    UPDATE_TAG,
    event_number,
    events_by_replica,
    hide,
    unhide,
    write_heatmap,
)
from pgmech.store.pages import Pages
from pgmech.store.replica_tags import KEY_TAG
from pgmech.store.replicas import LIST_ALL_FROM, Replica, current_runs, readable

Observed = Mapping[str, Mapping[str, int]]  # By run id and ensemble: the update at which it observes the run.


def upkeep(store: Store) -> AbstractContextManager[None]:
    """No result depends on this work, so a store that refuses it costs only a warning."""
    return store.optional("The MLflow UI is not brought up to date")


def follow_replicas(store: Store, only: Sequence[Replica] | None = None) -> None:
    """Bring the runs of all replicas and their retreats up to date, or `only` those with these specs.

    The retreats that stay in view are those that `pgmech events` lists: of each spec's current run.
    """
    with upkeep(store):
        replicas = _with_their_specs(store, only)
        events = _events_of(store, None if only is None else replicas)
        current, observed, complete = current_runs(replicas), *_observed(store, replicas)
        pages = Pages(store)
        for replica in replicas:
            is_current = replica in current
            own = [(unhide if is_current else hide)(store, event) for event in events.pop(replica.run_id, [])]
            shown = [event for event in own if event.info.lifecycle_stage == "active"]
            for event in shown:
                _rename_and_complete(event, replica)
            if event_probes.was_probed(replica) and (only or not all(map(event_probes.is_attached, shown))):
                event_probes.attach_probes(replica, shown)

            members = observed.get(replica.run_id, {})
            labels = _labels(store, replica.run, members, complete)
            _set(
                store,
                replica.run,
                labels | pages.of_replica(replica, shown, [*labels, *replica.run.data.tags]),
            )
            inherited = _inherited(replica, replicas, observed) if replica.generation > 1 else {}
            for event in shown:
                onset = event.data.tags.get(UPDATE_TAG, "")
                names = [
                    name
                    for name, end in {**inherited, **members}.items()
                    if onset.isdecimal() and int(onset) <= end
                ]
                tags = _labels(store, event, names, complete) | pages.of_event(event, replica)
                _set(store, event, tags | ({LABEL_TAG: ", ".join(names)} if complete else {}))
        for run_id, orphans in events.items():
            # Its replica may be unreadable, or newer than the listing.
            if any(one.info.lifecycle_stage == "active" for one in orphans) and not _is_active(store, run_id):
                for event in orphans:
                    hide(store, event)


def link_results(store: Store, replicas: Sequence[Replica], *, analysed: bool = False) -> None:
    """Link these replicas' retreats to new probes and zooms, and themselves to an analysis of them."""
    with upkeep(store):
        events, pages = _events_of(store, replicas), Pages(store)
        for replica in replicas:
            shown = [
                event for event in events.get(replica.run_id, []) if event.info.lifecycle_stage == "active"
            ]
            if shown:
                event_probes.attach_probes(replica, shown)
            for event in shown:
                _set(store, event, pages.of_event(event, replica))
            if analysed:  # Read anew, since the user may have written in its description meanwhile.
                fresh = Replica(store, store.get(replica.run_id))
                _set(store, fresh.run, pages.of_replica(fresh, shown, fresh.tags))


def link_ensembles(store: Store, runs: Iterable[Run]) -> None:
    with upkeep(store):
        pages = Pages(store)
        for run in runs:
            _set(store, run, pages.of_ensemble(run))


def _set(store: Store, run: Run, tags: Mapping[str, str]) -> None:
    if changed := dict(tags.items() - run.data.tags.items()):
        store.log(run.info.run_id, tags=changed)
        run.data.tags.update(changed)


def _with_their_specs(store: Store, only: Sequence[Replica] | None) -> list[Replica]:
    keys = {replica.key for replica in only or ()}
    if only is None or len(keys) >= LIST_ALL_FROM:
        runs = [run for run in store.search("replicas") if only is None or run.data.tags.get(KEY_TAG) in keys]
    else:
        runs = [run for key in keys for run in store.search("replicas", f"tags.`{KEY_TAG}` = '{key}'")]
    return readable(store, runs)


def _events_of(store: Store, replicas: Sequence[Replica] | None) -> dict[str, list[Run]]:
    if replicas is None:
        return events_by_replica(store)
    run_ids = [replica.run_id for replica in replicas]
    if len(run_ids) >= LIST_ALL_FROM:
        listed = events_by_replica(store)
        return {run_id: listed[run_id] for run_id in run_ids}
    return {one: store.search("events", f"tags.{REPLICA_TAG} = '{one}'", deleted_too=True) for one in run_ids}


def _is_active(store: Store, run_id: str) -> bool:
    """A retreat that names no replica is not ours, and counts as having one."""
    return not re.fullmatch("[0-9a-f]{32}", run_id) or bool(
        store.search("replicas", f"attributes.run_id = '{run_id}'")
    )


def _observed(store: Store, replicas: Sequence[Replica]) -> tuple[Observed, bool]:
    """Which ensembles list each of these runs, and whether every ensemble's list could be read."""
    observed: dict[str, dict[str, int]] = defaultdict(dict)
    complete = "ensembles" not in store.deleted_experiments
    for run in store.search("ensembles"):
        try:
            roster = roster_of(store, run)
        except DamagedError:
            complete = False
            continue
        _set(store, run, {EXACT_TAG: exact_tag(roster.name)})
        for entry, found in zip(roster.entries, entry_runs(store, roster.entries, replicas), strict=True):
            if not isinstance(found, str):
                own = observed[found.run_id]
                own[roster.name] = max(entry.update, own.get(roster.name, 0))
    return observed, complete


def _inherited(replica: Replica, replicas: Sequence[Replica], observed: Observed) -> dict[str, int]:
    """The ensembles that list a run which this one replaced with the same weights, and so retreats."""
    return {
        name: update
        for older in replicas
        if older.key == replica.key
        for name, update in observed.get(older.run_id, {}).items()
        if update in older.endpoints and replica.witness().digests.get(update) == older.endpoints[update]
    }


def _labels(store: Store, run: Run, ensembles: Iterable[str], complete: bool) -> dict[str, str]:
    """The tag of each of a run's ensembles. Those of others are removed, unless a list is unreadable."""
    tags = dict.fromkeys(map(exact_tag, ensembles), "yes")
    for key in [
        key for key in run.data.tags if complete and key.startswith(EXACT_PREFIX) and key not in tags
    ]:
        store.remove_tag(run, key)
    return tags


def _rename_and_complete(event: Run, replica: Replica) -> None:
    """Follow the replica's name, unless the user gave the retreat its own, and add what older runs lack."""
    store, number = replica.store, event_number(event)
    if event.info.run_name.endswith(f":{number}") and event.info.run_name != f"{replica.name}:{number}":
        store.rename(event.info.run_id, f"{replica.name}:{number}")
    if missing := {
        name: value for name, value in replica.spec.used().items() if name not in event.data.params
    }:
        store.log(event.info.run_id, params=missing)
    if not is_described(event) and "mlflow.loggedImages" not in event.data.tags:
        write_heatmap(store, event, Artifacts(store, event).read(HEATMAP))
