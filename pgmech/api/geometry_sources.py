"""From what the user names to sets of replicas. Files and arrays need no store, and don't import MLflow."""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pgmech.analysis.geometry.replicas import Replicas, from_arrays
from pgmech.analysis.geometry.settings import Settings
from pgmech.api.report import PathLike
from pgmech.errors import PgmechError, UsageError
from pgmech.progress import Progress
from pgmech.store.location import locate
from pgmech.store.predictions import read_predictions

if TYPE_CHECKING:
    from pgmech.api.epochs import Epochs
    from pgmech.api.selection import Where
    from pgmech.store.client import Store, StoreLike

log = logging.getLogger("pgmech")

Subject = PathLike | Mapping[str, Any]


@dataclass(frozen=True)
class Source:
    replicas: Replicas
    unseen_only: bool
    family: str | None = None  # Shared by the cells of a sweep that differ only in their training set.


def _is_path(subject: PathLike) -> bool:
    """A folder's name may be an ensemble's too, as after `--out NAME`, so it is not a path for certain."""
    return not isinstance(subject, str) or os.path.isfile(subject) or subject.lower().endswith(".npz")  # noqa: PTH113


def _store_if_any(store: StoreLike) -> Store | None:
    if store is None or isinstance(store, str | os.PathLike):
        database = locate(store).database
        if database and not database.exists():
            if store is not None:
                log.warning("There is no store at %s, so nothing is logged.", locate(store))
            return None
    from pgmech.store.client import open_store

    try:
        return open_store(store)
    except PgmechError as error:
        log.warning("Nothing is logged. %s", error)
        return None


def _given(replicas: Replicas, inputs: str, epoch: Epochs | None) -> Source:
    if inputs not in ("eval", "unseen", "heldout"):
        raise UsageError(
            f"{replicas.name} holds outputs on its own inputs only. Use --inputs eval or unseen."
        )
    last = replicas.history and f"{replicas.history.epochs[-1]:.10g}"
    if epoch is not None and str(epoch) not in ("last", last):
        raise UsageError(f"{replicas.name} holds outputs at its last epoch only. Leave --epoch out.")
    return Source(replicas, unseen_only=inputs != "eval")


def gather(
    subjects: Sequence[Subject],
    store: StoreLike,
    selections: Sequence[Settings],
    inputs: str,
    epoch: Epochs | None,
    where: Where,
    by: Sequence[str],
    jobs: int | None,
    progress: Progress,
) -> tuple[Store | None, list[Source], list[str]]:
    """The store to log to, a source for each file or cell, and why any cell has none."""
    if not subjects or not all(isinstance(subject, str | os.PathLike | Mapping) for subject in subjects):
        raise UsageError(
            "Name an ensemble or a file, or give arrays by keyword: geometry(truth=…, logits=…)."
        )
    named = [subject for subject in subjects if not isinstance(subject, Mapping)]
    if any(not _is_path(subject) and not os.path.isdir(subject) for subject in named):  # noqa: PTH112
        from pgmech.store.client import open_store

        opened: Store | None = open_store(store)
    else:
        opened = _store_if_any(store) if named or store is not None else None

    sources, skipped, any_ensemble = [], [], False
    for number, subject in enumerate(subjects, 1):
        if isinstance(subject, Mapping):
            name = "arrays" if len(subjects) == 1 else f"arrays {number}"
            sources.append(_given(from_arrays(subject, name), inputs, epoch))
        elif opened and not _is_path(subject) and _names_ensemble(opened, str(subject)):
            from pgmech.api.geometry_ensembles import cell_sources

            cells, empty = cell_sources(
                opened, str(subject), selections, inputs, epoch, where, by, jobs, progress
            )
            sources, skipped, any_ensemble = sources + cells, skipped + empty, True
        else:
            replicas = read_predictions(Path(subject).expanduser())
            # Files of one name in several folders must stay apart.
            name = os.fspath(subject) if len(subjects) > 1 else replicas.name
            sources.append(_given(replace(replicas, name=name), inputs, epoch))
    if (where or by) and not any_ensemble:
        raise UsageError("--where and --by choose among the cells of an ensemble, and none is named.")
    return opened, sources, skipped


def _names_ensemble(store: Store, name: str) -> bool:
    """An ensemble comes before a folder. A name that is neither gets the error that lists the ensembles."""
    from pgmech.store.ensembles import read_roster

    return not os.path.isdir(name) or read_roster(store, name) is not None  # noqa: PTH112
