"""Brings all that the MLflow UI shows of a store up to date."""

from contextlib import suppress

from pgmech.analyses.classes import post_shares
from pgmech.analyses.rejudging import rejudge
from pgmech.errors import DamagedError
from pgmech.runner.figures import draw_history
from pgmech.store.client import Store
from pgmech.store.events import events_by_replica, record_events
from pgmech.store.following import follow_replicas, upkeep
from pgmech.store.replicas import all_replicas, current_runs


def tidy(store: Store) -> None:
    with store.one_listing():
        with upkeep(store):
            rejudge(current_runs(all_replicas(store)))
            _record_missing_events(store)
            store.drop_views({run.info.run_id for run in store.search("ensembles")})
        follow_replicas(store)
        post_shares(store, store.search("ensembles"))


def _record_missing_events(store: Store) -> None:
    """Such as those that `mlflow gc` purged while their replica was replaced by a run since deleted."""
    if "events" in store.deleted_experiments:
        return
    events = events_by_replica(store)
    for replica in current_runs(all_replicas(store)):
        lacks_some = replica.run.data.metrics.get("end/retreats", 0) > len(events[replica.run_id])
        lock = store.lock(replica.key)
        if lacks_some and replica.done in replica.endpoints:
            with store.failures(), suppress(DamagedError):
                if lock.try_acquire():
                    try:
                        history = replica.history()
                        record_events(
                            replica, history, draw_history(replica.spec, history, replica.name).heatmaps
                        )
                    finally:
                        lock.release()
