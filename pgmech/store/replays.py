"""Keeps what an analysis got from replaying an ensemble, in that ensemble's run, so it replays only once."""

import logging
from collections.abc import Mapping
from typing import Any

from numpy.typing import NDArray

from pgmech.errors import DamagedError
from pgmech.store import formats
from pgmech.store.artifacts import Artifacts
from pgmech.store.client import Store, fingerprint
from pgmech.store.ensembles import find_ensemble

log = logging.getLogger("pgmech")


class KeptReplay:
    """The arrays that answer one `question`, which must spell out all that they depend on."""

    def __init__(self, store: Store, ensemble: str, question: str) -> None:
        run = find_ensemble(store, ensemble)
        self._store, self._artifacts = store, run and Artifacts(store, run)
        self._path = f"replays/{fingerprint(question)}.npz"

    def read(self) -> dict[str, NDArray[Any]] | None:
        try:
            content = self._artifacts.read(self._path) if self._artifacts else None
            return None if content is None else formats.decode_arrays(content)
        except (*formats.DAMAGE, DamagedError):
            log.info("A stored replay is damaged, so it is made again.")
            return None

    def write(self, arrays: Mapping[str, Any]) -> None:
        if self._artifacts:
            with self._store.optional("The replay is not kept"):
                self._artifacts.write({self._path: formats.encode_arrays(**arrays)})
