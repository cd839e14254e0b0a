"""Copies a replica's run into another store.

It writes in the same order as training: the history, then the rest, then the tag that says how far the run is
complete. So a copy that is cut short is an ordinary unfinished run, and repeating the copy adds what is
missing.
"""

from collections.abc import Iterable

from mlflow.entities import Run

from pgmech.errors import DamagedError, PgmechError
from pgmech.store.artifacts import Artifacts
from pgmech.store.client import Store
from pgmech.store.ensembles import EXACT_PREFIX, LABEL_TAG
from pgmech.store.events import REPLICA_TAG, SEEN_TAG, UPDATE_TAG, events_by_replica
from pgmech.store.removal import remove
from pgmech.store.replica_tags import PARENT_TAG, PROGRESS_TAG, progress_tags
from pgmech.store.replicas import HISTORY, RESUME, TRAJECTORY, Replica, find_runs, replicas_of

_GROWING = (HISTORY, RESUME, TRAJECTORY)  # Files that are written anew as a run trains on.
_STATE_TAGS = ("endpoint_class", "failure")  # Written last, together with the progress tag.


class ConflictError(PgmechError):
    """The other store holds the same replica with other weights, or is training it."""


def copy_replica(source: Replica, target: Store, parent: Replica | None) -> tuple[Replica, bool]:
    """Copy a run into `target`. Returns the run there, and whether anything was copied.

    For a branch, `parent` is its parent's run in `target`.
    """
    lock = target.lock(source.key)
    with target.failures():
        if not lock.try_acquire():
            raise ConflictError(f"Another command is training {source.name} in {target.location}.")
    try:
        found = _counterpart(source, target, parent)
        twin = found or _create(source, target, parent)
        try:
            return twin, _complete(source, twin)
        except DamagedError:
            if twin.done < 0:  # The copy holds nothing but a part of the damaged run.
                remove(target, twin.run, events_by_replica(target)[twin.run_id])
            raise
    finally:
        lock.release()


def _counterpart(source: Replica, target: Store, parent: Replica | None) -> Replica | None:
    """The run in `target` that has the same weights wherever both were evaluated."""
    ours = source.witness().digests
    runs = [
        run for run in replicas_of(target, source.spec) if run.parent_run_id == (parent and parent.run_id)
    ]
    runs.sort(key=lambda run: run.generation != source.generation)
    for run in runs:
        if all(ours.get(update, digest) == digest for update, digest in run.witness().digests.items()):
            return run
    if runs and runs[0].generation == source.generation:
        raise ConflictError(
            f"{target.location} has {runs[0].name}, with the spec of {source.name} but other weights, as "
            "from a GPU or another engine version. Delete it there, or copy into another --to-project."
        )
    return None


def _create(source: Replica, target: Store, parent: Replica | None) -> Replica:
    late = (PROGRESS_TAG, "endpoint_class", LABEL_TAG, EXACT_PREFIX, "mlflow.runName")
    tags = {name: value for name, value in source.tags.items() if not name.startswith(late)}
    if parent:
        tags[PARENT_TAG] = parent.run_id
    name = source.name
    if any(run.info.run_name == name for run in find_runs(target, "replicas", name)):
        name = f"{name}-{source.key[:6]}"
    return Replica(target, target.create_run("replicas", name, tags, source.run.info.start_time))


def _complete(source: Replica, twin: Replica) -> bool:
    """Add to the copy `twin` what it lacks of `source`, and say whether it lacked anything."""
    target, ahead = twin.store, source.done > twin.done
    done, endpoints = max(source.done, twin.done), twin.endpoints | source.endpoints
    paths = _files_to_copy(source, twin, ahead)
    if not (paths or ahead or endpoints != twin.endpoints or twin.status == "RUNNING"):
        return False

    source.require_files()
    target.set_status(twin.run_id, "RUNNING")
    _copy_files(source, twin, [path for path in paths if path == HISTORY])
    _copy_numbers(source.store, source.run, target, twin.run)
    if ahead and "events" not in target.deleted_experiments:
        _copy_events(source, twin)
    _copy_files(source, twin, [path for path in paths if path != HISTORY])
    state = {name: source.tags[name] for name in _STATE_TAGS if ahead and name in source.tags}
    target.log(twin.run_id, tags=twin.repairs | state | progress_tags(done, endpoints))
    twin.done, twin.endpoints = done, endpoints
    if done in endpoints:
        twin.artifacts.remove(RESUME)
    unfinished = "FAILED" if source.status == "FAILED" else "KILLED"
    target.set_status(twin.run_id, "FINISHED" if done in endpoints else unfinished)
    return True


def _files_to_copy(source: Replica, twin: Replica, ahead: bool) -> list[str]:
    there = twin.artifacts.sizes()

    def needed(path: str) -> bool:
        if path in _GROWING:
            return ahead or (path not in there and path != RESUME and source.done == twin.done)
        return path not in there or (
            path.startswith(("checkpoints/", "endpoints/", "logits/", "weights/")) and _is_damaged(twin, path)
        )

    return list(filter(needed, sorted(source.artifacts.sizes())))


def _is_damaged(replica: Replica, path: str) -> bool:
    try:
        replica.check_file(path, replica.artifacts.read(path) or b"")
    except DamagedError:
        return True
    return False


def _copy_files(source: Replica, twin: Replica, paths: Iterable[str]) -> None:
    for path in paths:
        if (content := source.artifacts.read(path)) is None:
            continue  # A run that is still training has removed it.
        source.check_file(path, content)
        twin.artifacts.write({path: content})
        if twin.artifacts.read(path) != content:
            twin.artifacts.remove(path)
            raise PgmechError(f"{twin.artifacts.describe(path)} did not arrive as it was sent. Try again.")


def _copy_numbers(source: Store, run: Run, target: Store, twin: Run) -> None:
    """Copy the parameters and the metric points that `twin` does not have yet."""
    points = []
    for key in run.data.metrics:
        have = target.metric_history(twin.info.run_id, key) if key in twin.data.metrics else []
        steps = {step for _, _, step, _ in have}
        points += [point for point in source.metric_history(run.info.run_id, key) if point[2] not in steps]
    params = {name: value for name, value in run.data.params.items() if name not in twin.data.params}
    target.log(twin.info.run_id, metrics=points, params=params)


def _copy_events(source: Replica, twin: Replica) -> None:
    target = twin.store
    there = target.search("events", f"tags.{REPLICA_TAG} = '{twin.run_id}'", deleted_too=True)
    by_onset = {run.data.tags.get(UPDATE_TAG): run for run in there}
    for event in source.store.search("events", f"tags.{REPLICA_TAG} = '{source.run_id}'"):
        tags = {name: value for name, value in event.data.tags.items() if name != "mlflow.runName"}
        tags[REPLICA_TAG] = twin.run_id
        name = event.info.run_name.replace(source.name, twin.name, 1)
        state = {key: tags.pop(key) for key in (SEEN_TAG, "open", "stable_epochs") if key in tags}
        copy = by_onset.get(tags.get(UPDATE_TAG)) or target.create_run(
            "events", name, tags, event.info.start_time
        )
        if copy.info.lifecycle_stage != "active":
            continue
        files = Artifacts(source.store, event)
        Artifacts(target, copy).write({path: files.read(path) or b"" for path in files.sizes()})
        _copy_numbers(source.store, event, target, copy)
        target.log(copy.info.run_id, tags=state)
        target.set_status(copy.info.run_id, "FINISHED")
