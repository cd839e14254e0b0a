"""Measures a run's disk use, and removes a run so that an interrupted removal can be repeated."""

from collections.abc import Sequence

from mlflow.entities import Run

from pgmech.store.artifacts import Artifacts
from pgmech.store.client import Store


def bytes_of(store: Store, runs: Sequence[Run]) -> int:
    """The total size of these runs' files. Their rows in the database are not counted."""
    return sum(sum(Artifacts(store, run).sizes().values()) for run in runs)


def has_remains(store: Store, run: Run) -> bool:
    """Whether `remove` has anything to do. On a server, a deleted run's rows stay until `mlflow gc`."""
    return run.info.lifecycle_stage == "active" or store.location.is_database or bytes_of(store, [run]) > 0


def remove(store: Store, run: Run, events: Sequence[Run] = ()) -> None:
    """Remove a run with its events and files.

    It is marked as deleted first, so that nothing uses it while it is half gone. Its database rows go last,
    since a repeat needs them to find the rest.
    """
    if run.info.lifecycle_stage == "active":
        store.delete(run.info.run_id)
    for event in events:
        remove(store, event)
    Artifacts(store, run).remove_all()
    store.purge(run.info.run_id)
