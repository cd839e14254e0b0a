"""One set of replicas from a file for each seed, and their common labels."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from pgmech.analyses.geometry.maths.replicas import Replicas
from pgmech.analyses.geometry.options import MAX_OUTPUTS, MAX_REPLICAS, GeometryOptions
from pgmech.analyses.geometry.reading.arrays import from_arrays
from pgmech.analyses.geometry.reading.checks import as_array, names
from pgmech.analyses.geometry.reading.classes import listed
from pgmech.analyses.geometry.reading.columns import LABEL_COLUMNS, natural
from pgmech.analyses.geometry.reading.containers import READERS, naming
from pgmech.analyses.geometry.reading.per_input import Rows, aligned, read_column, read_outputs
from pgmech.analyses.geometry.reading.text import TABLES
from pgmech.errors import UsageError
from pgmech.files import user_path
from pgmech.progress import Progress

_SUFFIXES = {*READERS, *TABLES} - {".txt"}  # In a folder, that is more likely a log or a README.


def given_rows(key: str, value: Any, wanted: Sequence[str]) -> Rows:
    """The argument `labels` or `groups`, which is an array or the path of a file."""
    if isinstance(value, str | os.PathLike):
        return read_column(user_path(value, f"--{key}"), wanted)
    return Rows(f"`{key}`", np.atleast_1d(as_array(key, value)))


def _in_folder(folder: Path, others: set[Path]) -> list[Path]:
    """A folder's files or, if it has folders of seeds, the one file in each."""

    def data(paths: Iterable[Path]) -> list[Path]:
        return [path for path in paths if path.suffix.lower() in _SUFFIXES and path.resolve() not in others]

    # Names that begin with a dot are the metadata that macOS leaves in archives.
    nested = data(folder.glob("[sS]eed*/[!.]*"))
    found = nested or data(folder.glob("[!.]*"))
    if not found:
        raise UsageError(f"{folder} holds no file of outputs ({', '.join(sorted(_SUFFIXES))}).")
    kinds = sorted({re.sub(r"\d+", "*", str(path.relative_to(folder))) for path in found})
    suffixes = {path.suffix.lower() for path in found}
    if len(kinds) > 1 and (nested or len(suffixes) > 1 or len(kinds) < len(found)):
        raise UsageError(
            f"{folder} holds several kinds of file ({listed(kinds)}). Name one, as in {folder / kinds[-1]}."
        )
    if lacking := sorted(
        {one for one in folder.glob("[sS]eed*") if one.is_dir()} - {p.parent for p in found}
    ):
        raise UsageError(f"{lacking[0]} holds no outputs. To go on without it, name {folder / kinds[0]}.")
    return found


def _paths(subjects: Sequence[Path], others: set[Path]) -> list[Path]:
    """The files that the user means, less `others`: a pattern may also match the labels."""
    found = []
    for subject in subjects:
        # A pattern that no shell expanded, as in Python or on Windows.
        root = Path(subject.anchor)
        matches = [] if subject.exists() else list(root.glob(str(subject.relative_to(root))))
        for path in matches or [subject]:
            found += _in_folder(path, others) if path.is_dir() else [path]
    if len(found) > 1:
        found = [path for path in found if path.resolve() not in others]
    if len({path.resolve() for path in found}) < len(found):
        raise UsageError("A file is named twice. Copies of one replica would shrink every gap.")
    if not 0 < len(found) <= MAX_REPLICAS:
        raise UsageError(f"A set needs 1 to {MAX_REPLICAS:,} files of outputs, not {len(found):,}.")
    return sorted(found, key=natural)


def _seeds(paths: Sequence[Path]) -> list[int] | None:
    """The number after `seed` in each path, or else the one number in which the paths differ."""
    after_seed = [re.findall(r"(?i)seed[-_= ]?(\d{1,18})", str(path))[-1:] for path in paths]
    every = [re.findall(r"\d{1,18}", str(path)) for path in paths]
    for numbers in (after_seed, every):
        columns = [list(map(int, column)) for column in zip(*numbers, strict=False)]
        distinct = [column for column in columns if len(set(column)) == len(paths)]
        if len(distinct) == 1:
            return distinct[0]
    return None


def _check_alike(files: Sequence[Rows], labels: Rows) -> None:
    first = files[0]
    for one in files:
        if (one.form, one.values.shape, one.columns) != (first.form, first.values.shape, first.columns):
            this, that = (
                f"{x.origin} has {x.form} {x.values.shape}"
                + (f" in {listed(x.columns.names)}" if x.columns else "")
                for x in (one, first)
            )
            raise UsageError(f"{this}, but {that}. Every seed needs the same.")
        own = None if one.labels is None else names("labels", one.labels).ravel()
        if own is not None and not np.array_equal(own, names("labels", labels.values).ravel()):
            raise UsageError(f"{one.origin} has labels of its own, which differ from {labels.origin}.")


def read_seed_files(
    subjects: Sequence[Path], labels: Any, groups: Any, options: GeometryOptions, progress: Progress
) -> Replicas:
    """`groups` is only needed to tell its file from the seeds'."""
    others = {user_path(one).resolve() for one in (labels, groups) if isinstance(one, str | os.PathLike)}
    paths, targets = _paths(subjects, others), given_rows("labels", labels, LABEL_COLUMNS)
    if targets.values.dtype.kind != "U":
        with naming(targets.origin):
            targets = replace(targets, values=names("labels", targets.values))
    files = []
    for done, path in enumerate(paths):
        progress(done, len(paths), "reading")
        one = read_outputs(path, options.outputs, targets.values)
        if (size := one.values.size * len(paths)) > 2 * MAX_OUTPUTS:  # Two classes count as one output.
            raise UsageError(f"{size:,} outputs are past the limit of {MAX_OUTPUTS:,}. Name fewer files.")
        # A row, as MATLAB saves a vector.
        is_row = one.values.shape == (1, len(targets.values))
        files.append(replace(one, values=one.values[0]) if is_row else one)

    name = subjects[0].name if len(subjects) == 1 else f"{paths[0]} and {len(paths) - 1} more"
    shape, counts = files[0].values.shape, {len(targets.values), len(targets.values) - targets.doubtful}
    given = [targets, *files]
    notes, warnings, arrays = list[str](), list[str](), dict[str, Any]()
    if len(files) == 1 and len(shape) > 1 and shape[0] not in counts and shape[1] in counts:
        [targets], outputs = aligned([targets], shape[1])[0], files[0].values
        notes.append(f"The first axis of {paths[0]} is read as the replica.")
    else:
        (targets, *files), warnings = aligned(given)
        _check_alike(files, targets)
        outputs = np.stack([one.values for one in files])
        if seeds := _seeds(paths):
            arrays["seeds"] = seeds
        else:
            notes.append(f"The seeds are numbered from 0, in this order: {listed(paths, 4)}.")
    shorter = (new.origin for old, new in zip(given, (targets, *files), strict=True) if old is not new)
    if headed := listed(shorter, 4):
        notes.append(f"The first row is read as a header in {headed}.")
    columns = files[0].columns
    arrays |= {"labels": columns.classes_of(targets.values) if columns else targets.values}
    with naming(name):
        replicas = from_arrays(arrays | {files[0].form: outputs}, name or str(subjects[0]), options.classes)
    notes += columns.notes() if columns else []
    return replace(replicas, notes=(*notes, *replicas.notes), warnings=(*warnings, *replicas.warnings))
