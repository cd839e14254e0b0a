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

import numpy as np
from numpy.typing import NDArray

from pgmech.analyses.geometry.files import read_predictions, used_arrays, with_groups
from pgmech.analyses.geometry.maths.replicas import Replicas
from pgmech.analyses.geometry.reading.arrays import from_arrays
from pgmech.analyses.geometry.reading.classes import FORMS, Classified
from pgmech.analyses.geometry.reading.containers import READERS, naming
from pgmech.analyses.geometry.reading.doubts import suspected_form
from pgmech.analyses.geometry.reading.groups import task_groups
from pgmech.analyses.geometry.reading.per_input import Frame, read_groups, read_labels
from pgmech.analyses.geometry.reading.rows import Rows, groups_of
from pgmech.analyses.geometry.reading.seed_files import read_seed_files, read_seed_frames
from pgmech.analyses.geometry.reading.text import TABLES, is_table
from pgmech.analyses.geometry.source import Source
from pgmech.analyses.options.predictions import GeometryOptions
from pgmech.errors import PgmechError, UsageError
from pgmech.files import PathLike, user_path
from pgmech.progress import Progress
from pgmech.store.location import locate

if TYPE_CHECKING:
    from pgmech.store.client import Store, StoreLike

log = logging.getLogger("pgmech")

Subject = PathLike | Mapping[str, Any]


def _may_be_ensemble(subject: Subject) -> bool:
    """True for any name but a file's. A folder may share an ensemble's name, as after `--out NAME`."""
    return isinstance(subject, str) and not _exists(subject, Path.is_file)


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
    """A source from files or arrays. They hold one epoch and, unless they are weights, fixed inputs."""
    inputs, epoch, fixed = options.inputs, options.epoch, replicas.inputs == Replicas.inputs
    if fixed and inputs not in ("eval", "unseen", "heldout"):
        raise UsageError(
            f"{replicas.name} holds outputs on its own inputs only. Use --inputs eval or unseen."
        )
    last = replicas.history and f"{replicas.history.epochs[-1]:.10g}"
    if epoch is not None and str(epoch) not in ("last", last):
        raise UsageError(
            f"{replicas.name} holds outputs at its last epoch only. Leave --epoch out; in a long table, "
            "choose rows with --where."
        )
    if options.group_by and replicas.groups is None:
        if replicas.task is None:
            raise UsageError(
                f"{replicas.name} gives no groups called {options.group_by!r}, and its task is not known. "
                "Give --groups FILE."
            )
        bits = replicas.task.inputs_of(np.where(replicas.labels, -1, 1).astype(np.int8))
        replicas = replace(
            replicas, groups=task_groups(replicas.task, bits, replicas.labels, options.group_by)
        )
    return Source(replicas, unseen_only=inputs == "unseen" or (fixed and inputs == "heldout"))


def _stored(source: Source, groups: Rows | None) -> Source:
    """A cell of an ensemble. If it was recorded, its logits may be a model's probabilities."""
    replicas = with_groups(source.replicas, groups)

    def checked(index: int) -> NDArray[Any]:
        outputs = np.asarray(replicas.output_of(index))
        found = Classified(replicas.labels, replicas.n_classes, outputs[None], [], [])
        if suspected_form(found) == ("probabilities", True):
            raise UsageError(
                f"{replicas.name}: what seed {replicas.seeds[index]} recorded as logits are probabilities. "
                "Write them to an .npz with `pgmech export`, and give that with --outputs probabilities."
            )
        return outputs

    is_recorded = source.cell is not None and source.cell.members[0].replica.is_recorded
    return replace(source, replicas=replace(replicas, output_of=checked) if is_recorded else replicas)


def _from_mapping(
    arrays: Mapping[str, Any], name: str, options: GeometryOptions, groups: Rows | None
) -> Replicas:
    with naming(name):
        used = {part: arrays[key] for part, key in used_arrays(arrays, options).items()}
    if groups is None and (key := options.group_by or "groups") in arrays:
        groups = read_groups(arrays[key])
    labels = used.get("truth", used.get("labels"))
    for form in FORMS if labels is not None else ():
        seeds = used.get(form)
        if isinstance(seeds, list | tuple) and seeds and all(isinstance(one, Frame) for one in seeds):
            return read_seed_frames(used, form, name, groups, options.classes)
    replicas = from_arrays(used, name, options.classes)
    return replace(replicas, groups=groups_of(read_labels(labels), groups)) if groups else replicas


def _check_options_apply(
    sources: Sequence[Source], options: GeometryOptions, *, cells: bool, rows: bool
) -> None:
    """An option that nothing reads would be ignored in silence."""
    if not cells and (options.by or (options.where and not rows)):
        raise UsageError(
            "--where and --by choose among the cells of an ensemble, and none is named. --where also chooses "
            "rows of a long table."
        )
    for replicas in (source.replicas for source in sources):
        if options.outputs not in (None, replicas.form) or options.classes not in (None, replicas.n_classes):
            raise UsageError(f"--outputs or --classes does not fit {replicas.name}: {replicas.reading}.")


def gather(
    subjects: Sequence[Subject],
    store: StoreLike,
    project: str | None,
    options: GeometryOptions,
    progress: Progress,
    *,
    labels: Any = None,
    groups: Any = None,
) -> tuple[Store | None, list[Source], list[str]]:
    """The store to log to, a source for each file or cell, and a message for each cell that is empty.

    With `labels`, the subjects are the files of one set. It and `groups` are each an array or a path.
    """
    kinds = str | os.PathLike | Mapping if labels is None else str | os.PathLike
    if not subjects or not all(isinstance(subject, kinds) for subject in subjects):
        raise UsageError(
            "Name an ensemble or a file, or give arrays by keyword: geometry(labels=…, logits=…)."
        )
    grouping = None
    if groups is not None:
        grouping, options = read_groups(groups, options.group_by), replace(options, group_by=None)
    paths = [subject for subject in subjects if not isinstance(subject, Mapping)]
    ensembles = [
        str(one) for one in paths if labels is None and _may_be_ensemble(one) and not _exists(str(one))
    ]
    # Arrays are often analysed in a loop, which must not fill a store that happens to be there.
    opened = None if not paths and store is None else _open(store, project, ensembles)

    sources, skipped, any_ensemble = list[Source](), list[str](), False
    if labels is not None:
        replicas = read_seed_files(list(map(user_path, paths)), labels, grouping, options, progress)
        sources.append(_given(replicas, options))
    for number, subject in enumerate(subjects if labels is None else (), 1):
        if isinstance(subject, Mapping):
            name = "arrays" if len(subjects) == 1 else f"arrays {number}"
            sources.append(_given(_from_mapping(subject, name, options, grouping), options))
        elif opened and _may_be_ensemble(subject) and _names_ensemble(opened, str(subject)):
            from pgmech.analyses.geometry.ensembles import cell_sources

            cells, empty = cell_sources(opened, str(subject), options, progress)
            cells = [_stored(cell, grouping) for cell in cells]
            sources, skipped, any_ensemble = sources + cells, skipped + empty, True
        else:
            replicas = read_predictions(user_path(subject), options, grouping)
            # Files of one name in several folders must stay apart.
            name = os.fspath(subject) if len(subjects) > 1 else replicas.name
            sources.append(_given(replace(replicas, name=name), options))
    any_table = labels is None and any(_exists(str(one), is_table) for one in paths)
    _check_options_apply(sources, options, cells=any_ensemble, rows=any_table)
    return opened, sources, skipped


def _names_ensemble(store: Store, name: str) -> bool:
    """Whether to read `name` as an ensemble, which wins over a folder of the same name.

    A name that is neither is also read as an ensemble, so that the error lists the ensembles that exist,
    unless it ends as a file's does.
    """
    from pgmech.store.ensembles import find_ensemble

    is_like_file = name.lower().endswith((*READERS, *TABLES))
    return not (_exists(name) or is_like_file) or find_ensemble(store, name) is not None
