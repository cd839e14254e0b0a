"""The files of a run that is recorded from a user's own loop, and the writing of them beside that loop."""

import hashlib
import logging
import time
from collections import deque
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pgmech.store import formats
from pgmech.store.recording import curves
from pgmech.store.replica_tags import progress_tags
from pgmech.store.replicas import EVALUATION_SET, HISTORY, Replica, logits_path, weights_path
from pgmech.training import keep
from pgmech.training.history import History

log = logging.getLogger("pgmech")

_METRICS_SECONDS = 3.0  # Between two writes to the database, which cost the user's loop the most.
_MOST_WAITING = 2  # Epochs whose weights wait in memory for the disk. Past that, `add` waits too.


class Writer:
    """Writes one recorded run in a thread of its own, which never touches a setting of torch or NumPy."""

    def __init__(self, replica: Replica, policy: str, room: float) -> None:
        self._replica, self._policy, self._room = replica, policy, room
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
        """Wait for what is still being written, and log the rest of the curves."""
        self._thread.shutdown()
        for future in self._waiting:
            future.result()
        if len(history):
            self._log_curves(history)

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
            self._log_curves(history)
            self._due = time.monotonic() + _METRICS_SECONDS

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

    def _log_curves(self, history: History) -> None:
        replica, done = self._replica, int(history["update"][-1])
        new = history[history["update"] > replica.done]
        replica.store.log(replica.run_id, metrics=curves(replica.spec, new), tags=progress_tags(done, {}))
        replica.done = done


def logits_digest(logits: NDArray[Any]) -> str:
    """Stands where a trained run has the hash of its weights, which a recorded one may lack."""
    return hashlib.sha256(np.ascontiguousarray(logits).data).hexdigest()[:32]
