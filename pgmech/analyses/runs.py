"""What a store holds: its runs, its ensembles, and one run in detail."""

import logging
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from typing import Any

import pandas as pd

from pgmech.analyses.options.store import RunsOptions
from pgmech.analyses.run_result import RunResult, run_result, status_of
from pgmech.errors import DamagedError
from pgmech.observables.retreats import endpoint_class
from pgmech.options import as_name
from pgmech.public import Name, public
from pgmech.recording import Setup
from pgmech.store.artifacts import bytes_of
from pgmech.store.client import Store, StoreLike, open_store
from pgmech.store.ensembles import Roster, entry_runs, labelled_runs, require_roster, roster_of
from pgmech.store.mirror.events import events_by_replica
from pgmech.store.replica_tags import CLASS_TAG, logged_by
from pgmech.store.replicas import Replica, all_replicas, find_replica, readable
from pgmech.text import spans
from pgmech.training.history import class_of, own_retreats

log = logging.getLogger("pgmech")

_RUN_COLUMNS = "run_id name seed status epochs endpoint_class block_acc heldout_block_acc retreats ensembles"
_ENSEMBLE_COLUMNS = ("name", "n_replicas", "n_complete", "seeds", "epochs", "varies", "bytes")


@public()
def show(run: Name, *, store: StoreLike = None, project: str | None = None) -> RunResult:
    """One run in detail: its curves, retreats, class and spec.

    Arguments:
        run: A run's name, its id, a unique prefix of its id, or the result of `train` or `show`.

    Example:
        >>> run = pgmech.show(pgmech.runs()["run_id"][0])
        >>> run.spec.positions, run.profiles["m_by_position"].shape
        (5, (61, 5))
    """
    run = as_name("run", run)
    replica = find_replica(open_store(store, project), run)
    return run_result(replica, replica.done)


@public(RunsOptions)
def runs(
    *, ensemble: Name | None = None, store: StoreLike = None, project: str | None = None
) -> pd.DataFrame:
    """A table with a row for each run, oldest first. Scores are blank until a run has completed its budget.

    An ensemble's runs are listed as they were at its own epoch, even if they have been trained further since.

    Example:
        >>> pgmech.runs(ensemble="small")["seed"].tolist()
        [0, 1, 2, 3, 4, 5, 6, 7]
    """
    options = RunsOptions.among(locals())
    opened = open_store(store, project)
    if options.ensemble:
        listed = list(_members(opened, options.ensemble))
    else:
        listed = [(replica, replica.done) for replica in all_replicas(opened)]
    rows = []
    for replica, update in listed:
        row: dict[str, Any] = {"run_id": replica.run_id, "name": replica.name, "seed": replica.seed}
        row |= {"status": status_of(replica), "epochs": replica.spec.epoch(max(update, 0))}
        try:
            row |= _scores(replica, update) if update in replica.endpoints else {}
        except DamagedError as error:
            log.warning("%s is listed without its scores. %s", replica.name, error)
        rows.append(row | {"ensembles": replica.tags.get("ensembles", "")})
    return pd.DataFrame(rows, columns=_RUN_COLUMNS.split()).astype({"retreats": "Int64"})


def _members(store: Store, ensemble: str) -> Iterator[tuple[Replica, int]]:
    """Each run of an ensemble, with the update at which to list it."""
    entries, absent = require_roster(store, ensemble).entries, defaultdict(list)
    for entry, replica in zip(entries, entry_runs(store, entries), strict=True):
        if isinstance(replica, str):
            absent[replica].append(entry.seed)
        else:
            yield replica, entry.observed(replica)
    for reason, seeds in absent.items():
        log.info("Not listed (%s): seeds %s.", reason, spans(seeds, 40))


def _scores(replica: Replica, update: int) -> dict[str, Any]:
    """At a completed budget. The longest one's are in the run's metrics, which saves reading a file."""
    metrics = replica.run.data.metrics.items()
    end = {name.removeprefix("end/"): value for name, value in metrics if name.startswith("end/")}
    tagged = replica.tags.get(CLASS_TAG)
    is_shown = end.get("epoch") == replica.spec.epoch(update) and not replica.unshown.ends
    is_judged_alike = logged_by(replica.tags, replica.spec) == replica.spec.thresholds
    if is_shown and is_judged_alike and tagged and tagged == _implied_class(end, replica.spec):
        return end | {"endpoint_class": tagged}
    history = replica.history(update)
    return {name: history[name][-1] for name in ("block_acc", "heldout_block_acc")} | {
        "endpoint_class": class_of(replica.spec, history),
        "retreats": len(own_retreats(replica.spec, history)),
    }


def _implied_class(end: dict[str, float], spec: Setup) -> str | None:
    """The class that the metrics imply, as a check on the tag, which anyone can edit."""
    if not {spec.thresholds.curve, "retreats"} <= end.keys() or end.get("first_reach_epoch") == 0:
        return None
    curve = []  # The shortest that has these metrics.
    if "first_reach_epoch" in end:
        curve.append(1.0)
    if end["retreats"] > 0:
        curve.append(0.0)
    return endpoint_class([*curve, end[spec.thresholds.curve]], spec.thresholds)


@public()
def ensembles(*, store: StoreLike = None, project: str | None = None) -> pd.DataFrame:
    """A table with a row for each ensemble, oldest first.

    `n_replicas` counts the replicas that have a run, and `n_complete` those that have reached the ensemble's
    epoch. `bytes` is the size of their files, so a run that two ensembles share counts in both.

    Example:
        >>> pgmech.ensembles()[["name", "n_replicas", "epochs"]].values.tolist()
        [['small', 8, 60]]
    """
    opened = open_store(store, project)
    opened.require_active("ensembles")
    events, stored = events_by_replica(opened), {run.info.run_id: run for run in opened.search("replicas")}

    @cache
    def size(run_id: str) -> int:
        return bytes_of(opened, [stored[run_id], *events[run_id]])

    rows, replicas = [], readable(opened, stored.values())
    for run in opened.search("ensembles"):
        try:
            row, run_ids = _described(opened, roster_of(opened, run), replicas)
        except DamagedError as error:
            log.warning("%s", error)
            run_ids = [one.info.run_id for one in labelled_runs(opened, run)]
            row = {"n_replicas": len(run_ids)}
        total = bytes_of(opened, [run]) + sum(map(size, stored.keys() & run_ids))
        rows.append({"name": run.info.run_name, **row, "bytes": total})
    return pd.DataFrame(rows, columns=_ENSEMBLE_COLUMNS).astype({"n_complete": "Int64"})


def _described(store: Store, roster: Roster, replicas: list[Replica]) -> tuple[dict[str, Any], list[str]]:
    """An ensemble's row, and the ids of its runs."""
    pairs = zip(roster.entries, entry_runs(store, roster.entries, replicas), strict=True)
    present = [(entry, replica) for entry, replica in pairs if not isinstance(replica, str)]
    row = {
        "n_replicas": len(present),
        "n_complete": sum(entry.update in replica.endpoints for entry, replica in present),
        "seeds": spans(entry.seed for entry, _ in present),
        "epochs": max(entry.spec.epoch(entry.update) for entry in roster.entries),
        "varies": {
            name: list(dict.fromkeys(entry.cell[name] for entry in roster.entries))
            for name in roster.entries[0].cell
        },
    }
    return row, [replica.run_id for _, replica in present]
