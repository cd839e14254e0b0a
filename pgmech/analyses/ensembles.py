"""Listing the ensembles of a store."""

import logging
from functools import cache
from typing import Any

import pandas as pd

from pgmech.errors import DamagedError
from pgmech.public import public
from pgmech.store.artifacts import bytes_of
from pgmech.store.client import Store, StoreLike, open_store
from pgmech.store.ensembles import Roster, entry_runs, labelled_runs, roster_of
from pgmech.store.mirror.events import events_by_replica
from pgmech.store.replicas import Replica, readable
from pgmech.text import spans

log = logging.getLogger("pgmech")

_COLUMNS = ("name", "n_replicas", "n_complete", "seeds", "epochs", "varies", "bytes")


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
    return pd.DataFrame(rows, columns=_COLUMNS).astype({"n_complete": "Int64"})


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
