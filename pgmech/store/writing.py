"""Writes the record of a replica, trained or recorded: its files, then the tag that says how far they go.

A write that is cut short anywhere can simply be repeated. With that tag goes a note of what the mirror has
yet to show.
"""

import json
import logging
import time
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from numpy.typing import NDArray

from pgmech.data import evaluation_set
from pgmech.origin import versions
from pgmech.recording import Recording, Setup
from pgmech.store import format1, formats, template
from pgmech.store.client import Store
from pgmech.store.replica_tags import (
    EVALUATION_SET,
    HISTORY,
    PARENT_TAG,
    Unshown,
    identity_tags,
    logged_by,
    parameters_of,
    progress_tags,
    thresholds_tags,
)
from pgmech.store.replicas import RESUME, Replica, checkpoint_path, endpoint_path, logits_path, weights_path
from pgmech.training import keep
from pgmech.training.engines import engine_version
from pgmech.training.history import Endpoint, History
from pgmech.training.state import State

log = logging.getLogger("pgmech")

_DATABASE_SECONDS = 3.0  # Between two writes of a recording to the database, which cost its loop the most.
_MOST_WAITING = 2  # Epochs whose weights wait in memory for the disk. Past that, the user's loop waits too.


def create_replica(
    store: Store, spec: Setup, *, seed: int, name: str, generation: int, parent: Replica | None
) -> Replica:
    tags = {
        **identity_tags(spec, seed, generation),
        **thresholds_tags(spec),
        template.FORMAT_TAG: str(template.FORMAT),
        "engine_version": "none" if isinstance(spec, Recording) else engine_version(spec),
        "versions": json.dumps(versions()),
    }
    if parent:
        tags[PARENT_TAG] = parent.run_id
    return Replica(store, store.create_run("replicas", name, tags))


def save_progress(
    replica: Replica,
    state: State,
    history: History,
    checkpoints: Mapping[int, State],
    endpoint: Endpoint | None,
    hardware: str,
) -> None:
    """Store what training has made up to `state`. `history` is the whole run's."""
    spec, advanced = replica.trained, state.update > replica.done
    files = {HISTORY: formats.encode_arrays(history=history)} if advanced else {}
    files |= {checkpoint_path(spec, u): formats.encode_state(spec, kept) for u, kept in checkpoints.items()}
    if advanced and not endpoint and state.update not in checkpoints:
        files[RESUME] = formats.encode_state(spec, state)
    if replica.done < 0 and format1.stores_evaluation_set(spec):
        files[EVALUATION_SET] = formats.encode_arrays(**evaluation_set(spec))
    replica.artifacts.write(files)

    if replica.done < 0:
        params = {
            "seed": replica.seed,
            "engine_version": replica.tags["engine_version"],
            **parameters_of(spec),
        }
        replica.store.log(replica.run_id, params=params, tags={"hardware": hardware})
    if endpoint:
        save_endpoint(replica, endpoint)
        if state.update == replica.done:
            replica.artifacts.remove(RESUME)
    elif advanced:
        _mark(replica, state.update, replica.endpoints, replica.unshown)


def save_endpoint(replica: Replica, endpoint: Endpoint) -> None:
    """Store the scores and logits of a completed budget."""
    update, digest = int(endpoint.record["update"][0]), endpoint.record["digest"][0].decode()
    content = formats.encode_arrays(record=endpoint.record, logits=endpoint.logits)
    replica.artifacts.write({endpoint_path(replica.spec, update): content})
    unshown = replica.unshown.with_end(update)
    longest = max(replica.endpoints, default=-1)
    if update > longest and unshown.figures_after is None:
        unshown = replace(unshown, figures_after=longest)
    _mark(replica, max(replica.done, update), replica.endpoints | {update: digest}, unshown)


def record_judgement(replica: Replica) -> None:
    """Store the thresholds of a finished run's spec, and have the mirror show its retreats anew."""
    unshown = replace(replica.unshown.with_end(max(replica.endpoints)), figures_after=-1)
    _mark(replica, replica.done, replica.endpoints, unshown)


def _mark(replica: Replica, done: int, endpoints: dict[int, str], unshown: Unshown) -> None:
    tags = progress_tags(done, endpoints)
    if max(endpoints, default=None) in unshown.ends:
        tags |= thresholds_tags(replica.spec)
        if logged_by(replica.tags, replica.spec) != replica.spec.thresholds:
            unshown = replace(unshown, figures_after=-1, rejudged=True)
    replica.done, replica.endpoints = done, endpoints
    replica.note(unshown, tags)


class EpochWriter:
    """Writes the epochs of a recording in a thread of its own, which touches no setting of torch or NumPy.

    That thread calls `saved` whenever it has told the database how far the run is.
    """

    def __init__(self, replica: Replica, policy: str, room: float, saved: Callable[[Replica], None]) -> None:
        self._replica, self._policy, self._room, self._saved = replica, policy, room, saved
        self._thread = ThreadPoolExecutor(1, "pgmech-record")
        self._waiting: deque[Future[None]] = deque()
        self._sizes: dict[int, int] = {}  # The bytes of each stored epoch's files.
        self._due = 0.0
        self._thinned = False

    def add(self, history: History, logits: NDArray[Any], weights: Mapping[str, Any] | None) -> None:
        """Store the epoch at which `history` ends. An earlier write that failed raises here."""
        while self._waiting and (self._waiting[0].done() or len(self._waiting) >= _MOST_WAITING):
            self._waiting.popleft().result()
        at_once = self._replica.artifacts.is_local
        if at_once:  # So that not even `kill -9` loses a logged point of the curves.
            self._write_history(history)
        self._waiting.append(self._thread.submit(self._write, history, logits, weights, not at_once))

    def write_evaluation_set(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        self._replica.artifacts.write({EVALUATION_SET: formats.encode_arrays(**arrays)})

    def close(self, history: History) -> None:
        """Wait for what is still being written, and mark the run as complete up to there."""
        self._thread.shutdown()
        for future in self._waiting:
            future.result()
        if len(history):
            self._mark(history)

    def _write_history(self, history: History) -> None:
        self._replica.artifacts.write({HISTORY: formats.encode_arrays(history=history)})

    def _write(
        self, history: History, logits: NDArray[Any], weights: Mapping[str, Any] | None, with_history: bool
    ) -> None:
        spec, epoch = self._replica.spec, int(history["update"][-1])
        files = {logits_path(spec, epoch): formats.encode_arrays(logits=logits)}
        if weights is not None:
            files[weights_path(spec, epoch)] = formats.encode_weights(weights)
        self._replica.artifacts.write(files)
        if with_history:
            self._write_history(history)
        self._sizes[epoch] = sum(map(len, files.values()))
        self._thin(history)
        if time.monotonic() >= self._due:
            self._mark(history)
            self._saved(self._replica)
            self._due = time.monotonic() + _DATABASE_SECONDS

    def _thin(self, history: History) -> None:
        spec = self._replica.spec
        wanted = keep.wanted(self._policy, spec, history, int(history["update"][-1]))
        wanted |= keep.candidates(self._policy, spec, history) | {int(history["update"][0])}
        sizes = {epoch: size for epoch, size in self._sizes.items() if epoch in wanted}
        kept = keep.within_room(sizes, self._room, spec, history)
        if len(kept) < len(sizes) and not self._thinned:
            log.warning(
                "%s has filled its disk_mb, so its stored epochs are thinned out.", self._replica.name
            )
            self._thinned = True
        for epoch in self._sizes.keys() - kept:
            del self._sizes[epoch]
            for path in (weights_path(spec, epoch), logits_path(spec, epoch)):
                self._replica.artifacts.remove(path)

    def _mark(self, history: History) -> None:
        _mark(self._replica, int(history["update"][-1]), {}, self._replica.unshown)
