"""Copies a replica's run into another store.

It writes in the same order as training: the history, then the rest, then the tag that says how far the run is
complete. So a copy that is cut short is an ordinary unfinished run, and repeating the copy adds what is
missing.
"""

import json
import logging
from collections.abc import Iterable
from dataclasses import replace

from mlflow.entities import Run

from pgmech.errors import DamagedError, PgmechError
from pgmech.store.artifacts import Artifacts, remove
from pgmech.store.client import Store, fingerprint
from pgmech.store.ensembles import EXACT_PREFIX, LABEL_TAG, ROSTER_FILE, SHAPE_TAG
from pgmech.store.mirror.events import REPLICA_TAG, SEEN_TAG, UPDATE_TAG, events_by_replica, events_of
from pgmech.store.mirror.pages import LONGEST, SHARES_FIGURE, SHARES_TAG, users_part
from pgmech.store.replica_tags import (
    CLASS_TAG,
    HISTORY,
    NOTE_TAG,
    PARENT_TAG,
    PROGRESS_TAG,
    UNSHOWN_TAG,
    Unshown,
    described,
    progress_tags,
)
from pgmech.store.replicas import RESUME, TRAJECTORY, Replica, find_runs, replicas_of, run_by_id

log = logging.getLogger("pgmech")

_GROWING = (HISTORY, RESUME, TRAJECTORY)  # Files that are written anew as a run trains on.
_STATE_TAGS = (CLASS_TAG, "failure")  # Written last, together with the progress tag.

# Of a copy: a hash of each value as it was last brought over, which tells on which side it has changed since.
COPIED_TAG = "pgmech.copied"

_OWN_PREFIXES = ("pgmech.", "mlflow.", EXACT_PREFIX)
_OWN_TAGS = (
    *(LABEL_TAG, PARENT_TAG, REPLICA_TAG, SHARES_TAG, "replicas", "open", "stable_epochs"),
    *("endpoint_class", "failure", "engine_version", "versions", "hardware"),
)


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
            return twin, any([_complete(source, twin), _annotate(source, twin)])
        except DamagedError:
            if not found or twin.done < 0:  # The copy holds nothing but a part of the damaged run.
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
        theirs = run.witness().digests
        # Training is a function of the spec. Two recordings that merely share no epoch are not one run.
        is_same = not source.is_recorded or theirs == ours or _started(run) == _started(source)
        if is_same and all(ours.get(update, digest) == digest for update, digest in theirs.items()):
            return run
    if source.is_recorded:  # One that did not finish displaces nothing, and is in nothing's way.
        runs = [run for run in runs if run.endpoints and source.endpoints]
    if runs and runs[0].generation == source.generation:
        other = f"with the spec of {source.name} but other weights, as from a GPU or another engine version"
        if source.is_recorded:
            other = "another finished recording of that seed with those settings"
        removal = target.location.command_line("delete", runs[0].run_id[:8])
        raise ConflictError(
            f"{target.location} has {runs[0].name}, {other}. Remove it with `{removal}`, or copy into "
            "another --to-project."
        )
    return None


def _started(replica: Replica) -> int:
    """A copy keeps its source's start."""
    return int(replica.run.info.start_time)


def _create(source: Replica, target: Store, parent: Replica | None) -> Replica:
    late = (PROGRESS_TAG, UNSHOWN_TAG, CLASS_TAG, LABEL_TAG, EXACT_PREFIX, COPIED_TAG, "mlflow.runName")
    tags = {name: value for name, value in source.tags.items() if not name.startswith(late)}
    if parent:
        tags[PARENT_TAG] = parent.run_id
    name = source.name
    if any(run.info.run_name == name for run in find_runs(target, "replicas", name)):
        name = f"{name}-{source.key[:6]}"
    return Replica(target, target.create_run("replicas", name, tags, source.run.info.start_time))


def _complete(source: Replica, twin: Replica) -> bool:
    """Add to the copy `twin` what it lacks of `source`, and say whether it lacked anything."""
    # A recording counts as done up to where its history goes, which is the first thing to be copied.
    was_cut_short = source.is_recorded and source.done == twin.done and twin.status == "RUNNING"
    ahead = was_cut_short or (source.done, bool(source.endpoints)) > (twin.done, bool(twin.endpoints))
    target = twin.store
    done, endpoints = max(source.done, twin.done), twin.endpoints | source.endpoints
    paths = _files_to_copy(source, twin, ahead)
    if not (paths or ahead or endpoints != twin.endpoints or twin.status == "RUNNING"):
        return False

    source.require_files()
    target.set_status(twin.run_id, "RUNNING")
    _copy_files(source, twin, [path for path in paths if path == HISTORY])
    _copy_numbers(source.store, source.run, target, twin.run)
    if ahead:
        _copy_events(source, twin)
    _copy_files(source, twin, [path for path in paths if path != HISTORY])
    _require_not_deleted(source)
    state = {name: source.tags[name] for name in _STATE_TAGS if ahead and name in source.tags}
    if twin.repairs:
        target.log(twin.run_id, tags=twin.repairs)
    unshown = _unshown(source, twin, ahead)
    twin.done, twin.endpoints = done, endpoints
    twin.note(unshown, state | progress_tags(done, endpoints))
    if done in endpoints:
        twin.artifacts.remove(RESUME)
    unfinished = "FAILED" if source.status == "FAILED" else "KILLED"
    target.set_status(twin.run_id, "FINISHED" if done in endpoints else unfinished)
    return True


def _unshown(source: Replica, twin: Replica, ahead: bool) -> Unshown:
    """What the mirror lacks of `twin`, once that has what was shown of `source`."""
    both = source.unshown, twin.unshown
    ends = tuple(sorted({update for one in both for update in one.ends}))
    unshown = Unshown(max(one.curves_after for one in both), ends, rejudged=any(one.rejudged for one in both))
    is_drawn = (source if ahead and source.endpoints else twin).unshown.figures_after is None
    return unshown if is_drawn else replace(unshown, figures_after=-1)


def _require_not_deleted(source: Replica) -> None:
    """`delete` marks a run before it removes a file, so one that is not marked yet was copied whole."""
    was_deleted = source.run.info.lifecycle_stage != "active"  # A branch's parent is copied even so.
    if run_by_id(source.store, source.run_id, deleted_too=was_deleted) is None:
        raise DamagedError(
            f"{source.name} was deleted from {source.store.location} while it was being copied."
        )


def _annotate(source: Replica, twin: Replica) -> bool:
    """Bring over what a user wrote on the run and on its retreats, and say whether any of it was new."""
    changed = [copy_annotations(source.run, twin.store, twin.run)]
    if source.run.data.metrics.get("end/retreats"):
        if twin.unshown.ends and twin.done == source.done:  # The notes need the retreats' runs.
            _copy_events(source, twin)
        copies = {event.data.tags.get(UPDATE_TAG): event for event in events_of(twin)}
        for event in events_of(source):
            if copy := copies.get(event.data.tags.get(UPDATE_TAG)):
                changed.append(copy_annotations(event, twin.store, copy))
    return any(changed)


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
            continue  # A run that is still training has removed it, or else `delete`, which is checked later.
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
    if "events" in target.deleted_experiments:
        return
    by_onset = {run.data.tags.get(UPDATE_TAG): run for run in events_of(twin, deleted_too=True)}
    for event in events_of(source):
        tags = {key: one for key, one in event.data.tags.items() if key not in (COPIED_TAG, "mlflow.runName")}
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


def copy_page(source: Store, ensemble: Run, target: Store, twin: Run) -> None:
    """Copy what an ensemble's own run holds beside its list and what is derived from that."""
    copy_annotations(ensemble, target, twin)
    if SHAPE_TAG in ensemble.data.tags.keys() - twin.data.tags.keys():
        target.log(twin.info.run_id, tags={SHAPE_TAG: ensemble.data.tags[SHAPE_TAG]})
    ours, theirs = Artifacts(source, ensemble), Artifacts(target, twin)
    for path in ours.sizes().keys() - theirs.sizes().keys() - {ROSTER_FILE, SHARES_FIGURE}:
        if not path.startswith("replays/") and (content := ours.read(path)) is not None:
            theirs.write({path: content})


# What a user wrote on a run: their tags, and their part of its description


def _written(run: Run) -> dict[str, str]:
    tags = run.data.tags
    theirs = {key: tags[key] for key in tags if key not in _OWN_TAGS and not key.startswith(_OWN_PREFIXES)}
    note = users_part(tags.get(NOTE_TAG, ""))
    return theirs | ({NOTE_TAG: note} if note else {})


def copy_annotations(run: Run, target: Store, twin: Run) -> bool:
    """Say whether `twin` lacked any. What was written on `twin` itself stays: two notes are joined."""
    arriving, there = _written(run), _written(twin)
    try:
        last = dict(json.loads(twin.data.tags.get(COPIED_TAG, "{}")))
    except (ValueError, TypeError):
        last = {}
    tags, hashes = {}, dict(last)
    for key, value in arriving.items():
        old = there.get(key)
        if old != value and last.get(key) != _hash(value):
            if old is None or last.get(key) == _hash(old) or (key == NOTE_TAG and old in value):
                tags[key] = value
            elif key != NOTE_TAG or len(old) + len(value) + 2 > LONGEST:
                log.warning(
                    "In %s, %s keeps its own %s, which differs.", target.location, described(twin), key
                )
                continue
            elif value not in old:
                tags[key] = f"{old}\n\n{value}"
        hashes[key] = _hash(value)
    if hashes != last:
        written = tags | {COPIED_TAG: json.dumps(hashes)}
        target.log(twin.info.run_id, tags=written)
        twin.data.tags.update(written)
    return bool(tags)


def _hash(value: str) -> str:
    return fingerprint(value)[:8]
