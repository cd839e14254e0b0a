"""Turning the ensembles, files and arrays that the user names into sets of replicas.

Files and arrays need no store, so MLflow is imported only once there is one to open.
"""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pgmech.analyses.geometry.files import read_predictions
from pgmech.analyses.geometry.maths.replicas import Replicas, from_arrays
from pgmech.analyses.geometry.options import GeometryOptions
from pgmech.analyses.geometry.source import Source
from pgmech.errors import PgmechError, UsageError
from pgmech.files import user_path
from pgmech.progress import Progress
from pgmech.results.report import PathLike
from pgmech.store.location import locate

if TYPE_CHECKING:
    from pgmech.store.client import Store, StoreLike

log = logging.getLogger("pgmech")

Subject = PathLike | Mapping[str, Any]


def _may_be_ensemble(subject: Subject) -> bool:
    """True for any name but a file's. A folder may share an ensemble's name, as after `--out NAME`."""
    return (
        isinstance(subject, str)
        and not subject.lower().endswith(".npz")
        and not _exists(subject, Path.is_file)
    )


def _exists(name: str, test: Callable[[Path], bool] = Path.exists) -> bool:
    try:
        return test(user_path(name))
    except OSError:  # Too long for a path, though not for a name.
        return False


def _open(store: StoreLike, project: str | None, needed_for: Sequence[str]) -> Store | None:
    """The store, or None if there is none. That is an error only if ensembles are named in `needed_for`."""
    if store is None or isinstance(store, str | os.PathLike):
        location = locate(store, project)
        if location.database and not location.database.exists():  # This check needs no MLflow.
            if needed_for:
                raise UsageError(
                    f"There is no file or folder {needed_for[0]}, and no store at {location} that could hold "
                    "an ensemble of that name. Check the path, or pass --store."
                )
            if store is not None:
                log.warning("There is no store at %s, so nothing is logged.", location)
            return None
    from pgmech.store.client import open_store

    try:
        return open_store(store, project)
    except PgmechError as error:
        if needed_for:
            raise
        log.warning("Nothing is logged. %s", error)
        return None


def _given(replicas: Replicas, options: GeometryOptions) -> Source:
    """A source from a file or arrays, which hold one epoch and one set of inputs. Others are refused."""
    inputs, epoch = options.inputs, options.epoch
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
    project: str | None,
    options: GeometryOptions,
    progress: Progress,
) -> tuple[Store | None, list[Source], list[str]]:
    """The store to log to, a source for each file or cell, and a message for each cell that is empty."""
    if not subjects or not all(isinstance(subject, str | os.PathLike | Mapping) for subject in subjects):
        raise UsageError(
            "Name an ensemble or a file, or give arrays by keyword: geometry(truth=…, logits=…)."
        )
    ensembles = [
        str(subject) for subject in subjects if _may_be_ensemble(subject) and not _exists(str(subject))
    ]
    # Arrays are often analysed in a loop, which must not fill a store that happens to be there.
    only_arrays = all(isinstance(subject, Mapping) for subject in subjects)
    opened = None if only_arrays and store is None else _open(store, project, ensembles)

    sources, skipped, any_ensemble = list[Source](), list[str](), False
    for number, subject in enumerate(subjects, 1):
        if isinstance(subject, Mapping):
            name = "arrays" if len(subjects) == 1 else f"arrays {number}"
            sources.append(_given(from_arrays(subject, name), options))
        elif opened and _may_be_ensemble(subject) and _names_ensemble(opened, str(subject)):
            from pgmech.analyses.geometry.ensembles import cell_sources

            cells, empty = cell_sources(opened, str(subject), options, progress)
            sources, skipped, any_ensemble = sources + cells, skipped + empty, True
        else:
            replicas = read_predictions(user_path(subject))
            # Files of one name in several folders must stay apart.
            name = os.fspath(subject) if len(subjects) > 1 else replicas.name
            sources.append(_given(replace(replicas, name=name), options))
    if (options.where or options.by) and not any_ensemble:
        raise UsageError("--where and --by choose among the cells of an ensemble, and none is named.")
    return opened, sources, skipped


def _names_ensemble(store: Store, name: str) -> bool:
    """Whether to read `name` as an ensemble, which wins over a folder of the same name.

    A name that is neither is also read as an ensemble, so that the error lists the ensembles that exist.
    """
    from pgmech.store.ensembles import find_ensemble

    return not _exists(name) or find_ensemble(store, name) is not None
