"""Brings the mirror up to date with the replicas, which users also delete, restore and rename in the UI.

It can be repeated at any time, and writes only what is out of date.
"""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from itertools import starmap
from typing import Any

from mlflow.entities import Run

from pgmech.errors import DamagedError
from pgmech.store.artifacts import Artifacts
from pgmech.store.client import Store
from pgmech.store.ensembles import EXACT_PREFIX, EXACT_TAG, LABEL_TAG, entry_runs, exact_tag, roster_of
from pgmech.store.mirror.events import (
    UPDATE_TAG,
    event_number,
    events_by_replica,
    events_of,
    hide,
    unhide,
)
from pgmech.store.mirror.figures import HEATMAP, RunFigures, draw_run, heatmap_files
from pgmech.store.mirror.metrics import show_progress
from pgmech.store.mirror.pages import Pages, is_described
from pgmech.store.mirror.probes import attach_probes, is_attached, was_probed
from pgmech.store.replica_tags import KEY_TAG, UNSHOWN_TAG, parameters_of
from pgmech.store.replicas import (
    LIST_ALL_FROM,
    TRAJECTORY,
    Replica,
    all_replicas,
    current_runs,
    held,
    readable,
    run_by_id,
)
from pgmech.training.history import ending_with

log = logging.getLogger("pgmech")

_IMAGES_TAG = "mlflow.loggedImages"

# Calls a function with each tuple of arguments, and yields the place and result of each call as it ends.
Map = Callable[[Callable[..., Any], Iterable[tuple[Any, ...]]], Iterable[tuple[int, Any]]]
Observed = Mapping[str, Mapping[str, int]]  # By run id and ensemble: the update at which it observes the run.


def upkeep(store: Store) -> AbstractContextManager[None]:
    """No result depends on this work, so a store that refuses it costs only a warning."""
    return store.optional("The MLflow UI is not brought up to date")


def show_replicas(store: Store, replicas: Sequence[Replica], map: Map | None = None) -> None:
    """Show these runs whole, and bring the other runs of their specs up to date.

    The figures that they lack are drawn by `map`, such as a pool's, or else in this process.
    """
    if store.mirror == "off" or not replicas:
        return
    with upkeep(store):
        related = _with_numbers_shown(_with_their_specs(store, replicas))
        links = _Links(store, related, _events_of(store, related), probed_anew=True)
        asked = {replica.run_id for replica in replicas} if store.draws else set()
        undrawn = []
        for replica in related:
            if replica.run_id in asked and replica.awaits_figures:
                undrawn.append(replica)
            else:
                links.follow(replica)
        for replica, figures in _drawn(undrawn, map or _map_here):
            # Drawing takes long. Meanwhile the user may edit the run, and another command may take it up.
            with held(replica) as fresh:
                if fresh and (fresh.unshown, fresh.endpoints) == (replica.unshown, replica.endpoints):
                    links.add_figures(fresh, figures)


def show_store(store: Store) -> None:
    """Bring all replicas and their retreats up to date, but for figures that were never drawn."""
    if store.mirror == "off":
        return
    with upkeep(store):
        replicas = _with_numbers_shown(all_replicas(store))
        events = events_by_replica(store)
        links = _Links(store, replicas, events, probed_anew=False)
        for replica in replicas:
            links.follow(replica)
        for run_id in events.keys() - {replica.run_id for replica in replicas}:
            shown = [one for one in events[run_id] if one.info.lifecycle_stage == "active"]
            # Its replica may be unreadable, or newer than the listing.
            if shown and not _is_active(store, run_id):
                for event in shown:
                    hide(store, event)


def restore_lost_retreats(store: Store) -> None:
    """Such as those that `mlflow gc` purged while their replica was replaced by a run since deleted."""
    if "events" in store.deleted_experiments:
        return
    with upkeep(store):
        events, lacking = events_by_replica(store), []
        for replica in current_runs(all_replicas(store)):
            lacks_some = replica.run.data.metrics.get("end/retreats", 0) > len(events[replica.run_id])
            if lacks_some and replica.done in replica.endpoints:
                with suppress(DamagedError), held(replica) as fresh:
                    if fresh:
                        fresh.note(replace(fresh.unshown.with_end(replica.done), figures_after=-1), {})
                        lacking.append(fresh)
        show_replicas(store, lacking)


def _with_numbers_shown(replicas: Iterable[Replica]) -> list[Replica]:
    shown = []
    for replica in replicas:
        fresh = None
        if UNSHOWN_TAG in replica.tags and replica.unshown.has_numbers(replica.done):
            with suppress(DamagedError), held(replica) as fresh:  # Whoever needs a damaged file reports it.
                if fresh:
                    show_progress(fresh)
                    fresh.note(fresh.unshown, {})
                    fresh = Replica(fresh.store, fresh.store.get(fresh.run_id))
        shown.append(fresh or replica)
    return shown


def _map_here(function: Callable[..., Any], calls: Iterable[tuple[Any, ...]]) -> Iterator[tuple[int, Any]]:
    return enumerate(starmap(function, calls))


def _drawn(replicas: Iterable[Replica], map: Map) -> Iterator[tuple[Replica, RunFigures]]:
    sent: list[Replica] = []

    def calls() -> Iterator[tuple[Any, ...]]:
        for replica in replicas:
            with suppress(DamagedError):
                history = ending_with(replica.evaluations(), replica.endpoint(max(replica.endpoints)))
                sent.append(replica)
                yield replica.spec, history, replica.name, replica.unshown.figures_after

    return ((sent[place], figures) for place, figures in map(draw_run, calls()))


def _write_figures(
    replica: Replica, events: Sequence[Run], figures: RunFigures | None
) -> dict[str, dict[str, str]]:
    """Gives the tags that then belong on its retreats, by run id, to be written with their others."""
    if figures and figures.failure:
        log.warning("A figure of a run can't be drawn: %s.", figures.failure)
    if figures and figures.trajectory:
        replica.artifacts.write({TRAJECTORY: figures.trajectory})
    tags = {}
    for event in events:
        artifacts = Artifacts(replica.store, event)
        files = figures.heatmaps.get(event.data.tags.get(UPDATE_TAG, "")) if figures else None
        if not files and not is_described(event) and _IMAGES_TAG not in event.data.tags:
            stored = artifacts.read(HEATMAP)  # An older run has only the file.
            files = heatmap_files(stored) if stored else None
        if files:
            artifacts.write(files)
            tags[event.info.run_id] = {_IMAGES_TAG: "True"}
    return tags


class _Links:
    """Ties replicas to their retreats, ensembles, probes and analyses, by tags and descriptions.

    The retreats that stay in view are those that `pgmech events` lists: of each spec's current run.
    """

    def __init__(
        self, store: Store, replicas: Sequence[Replica], events: Mapping[str, list[Run]], *, probed_anew: bool
    ) -> None:
        self._store, self._replicas, self._events, self._probed_anew = store, replicas, events, probed_anew
        self._current = {replica.run_id for replica in current_runs(replicas)}
        self._observed, self._complete = _observed(store, replicas)
        self._pages = Pages(store)

    def follow(self, replica: Replica) -> None:
        self._follow(replica, self._events.get(replica.run_id, []), None)

    def add_figures(self, replica: Replica, figures: RunFigures) -> None:
        """Store them, and follow the run as it is now. The caller holds its lock."""
        replica.unshown = replace(replica.unshown, figures_after=None)
        self._follow(replica, events_of(replica, deleted_too=True), figures)
        replica.note(replica.unshown, {})

    def _follow(self, replica: Replica, own: Sequence[Run], figures: RunFigures | None) -> None:
        store, is_current = self._store, replica.run_id in self._current
        if figures or is_current:
            own = [unhide(store, event) for event in own]
        shown = [event for event in own if event.info.lifecycle_stage == "active"]
        pictured = _write_figures(replica, shown, figures)
        if not is_current:
            for event in shown:
                _set(store, event, pictured.get(event.info.run_id, {}))
                hide(store, event)
            shown = []
        for event in shown:
            _rename_and_complete(event, replica)
        if was_probed(replica) and (self._probed_anew or not all(map(is_attached, shown))):
            attach_probes(replica, shown)

        members = self._observed.get(replica.run_id, {})
        labels = _labels(store, replica.run, members, self._complete)
        page = self._pages.of_replica(replica, shown, [*labels, *replica.run.data.tags])
        _set(store, replica.run, labels | page)
        if replica.generation > 1:
            members = {**_inherited(replica, self._replicas, self._observed), **members}
        for event in shown:
            _set(store, event, self._tags_of(event, replica, members) | pictured.get(event.info.run_id, {}))

    def _tags_of(self, event: Run, replica: Replica, members: Mapping[str, int]) -> dict[str, str]:
        """A retreat belongs to those ensembles of its replica that observe it late enough to see it."""
        onset = event.data.tags.get(UPDATE_TAG, "")
        names = [name for name, end in members.items() if onset.isdecimal() and int(onset) <= end]
        tags = _labels(self._store, event, names, self._complete) | self._pages.of_event(event, replica)
        if self._complete:
            tags[LABEL_TAG] = ", ".join(names)
        return tags


def link_results(store: Store, replicas: Sequence[Replica], *, analysed: bool = False) -> None:
    """Link these replicas' retreats to new probes and zooms, and themselves to an analysis of them."""
    if store.mirror == "off":
        return
    with upkeep(store):
        events, pages = _events_of(store, replicas), Pages(store)
        for replica in replicas:
            shown = [
                event for event in events.get(replica.run_id, []) if event.info.lifecycle_stage == "active"
            ]
            if shown:
                attach_probes(replica, shown)
            for event in shown:
                _set(store, event, pages.of_event(event, replica))
            if analysed:  # Read anew, since the user may have written in its description meanwhile.
                fresh = Replica(store, store.get(replica.run_id))
                _set(store, fresh.run, pages.of_replica(fresh, shown, fresh.tags))


def link_ensembles(store: Store, runs: Iterable[Run]) -> None:
    if store.mirror == "off":
        return
    with upkeep(store):
        pages = Pages(store)
        for run in runs:
            _set(store, run, pages.of_ensemble(run))


def _set(store: Store, run: Run, tags: Mapping[str, str]) -> None:
    changed = dict(tags.items() - run.data.tags.items())
    if changed:
        store.log(run.info.run_id, tags=changed)
        run.data.tags.update(changed)


def _with_their_specs(store: Store, replicas: Sequence[Replica]) -> list[Replica]:
    keys = {replica.key for replica in replicas}
    if len(keys) >= LIST_ALL_FROM:
        runs = [run for run in store.search("replicas") if run.data.tags.get(KEY_TAG) in keys]
    else:
        runs = [run for key in keys for run in store.search("replicas", f"tags.`{KEY_TAG}` = '{key}'")]
    return readable(store, runs)


def _events_of(store: Store, replicas: Sequence[Replica]) -> dict[str, list[Run]]:
    if len(replicas) >= LIST_ALL_FROM:
        listed = events_by_replica(store)
        return {replica.run_id: listed[replica.run_id] for replica in replicas}
    return {replica.run_id: events_of(replica, deleted_too=True) for replica in replicas}


def _is_active(store: Store, run_id: str) -> bool:
    """A retreat that names no replica is not ours, and counts as having one."""
    return not re.fullmatch("[0-9a-f]{32}", run_id) or run_by_id(store, run_id) is not None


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
    for key in run.data.tags.keys() - tags.keys():
        if complete and key.startswith(EXACT_PREFIX):
            store.remove_tag(run, key)
    return tags


def _rename_and_complete(event: Run, replica: Replica) -> None:
    """Follow the replica's name, unless the user gave the retreat its own, and add any missing parameter."""
    store, number = replica.store, event_number(event)
    if event.info.run_name.endswith(f":{number}") and event.info.run_name != f"{replica.name}:{number}":
        store.rename(event.info.run_id, f"{replica.name}:{number}")
    missing = {
        name: one for name, one in parameters_of(replica.spec).items() if name not in event.data.params
    }
    if missing:
        store.log(event.info.run_id, params=missing)
