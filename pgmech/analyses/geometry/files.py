"""Prediction files: choosing the reader for a file or folder."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from pgmech.analyses.geometry.maths.replicas import Replicas
from pgmech.analyses.geometry.reading import release
from pgmech.analyses.geometry.reading.arrays import EXTRAS, chosen_form, from_arrays, only_candidate
from pgmech.analyses.geometry.reading.containers import named_arrays, naming
from pgmech.analyses.geometry.reading.groups import checked_groups
from pgmech.analyses.geometry.reading.ids import is_id
from pgmech.analyses.geometry.reading.long_table import read_long_table
from pgmech.analyses.geometry.reading.rows import Rows, groups_of
from pgmech.analyses.geometry.reading.small_data import is_small_data, read_small_data
from pgmech.analyses.geometry.reading.text import is_table
from pgmech.analyses.options.predictions import GeometryOptions
from pgmech.errors import UsageError


def used_arrays(arrays: Mapping[str, Any], options: GeometryOptions) -> dict[str, str]:
    """The name of each array that is used, by its part. The others are not opened, and may hold anything."""
    target, forms = "truth" if "truth" in arrays else "labels", chosen_form(arrays, options.outputs)
    used = {key: key for key in (target, *forms, *EXTRAS) if key in arrays}
    if options.outputs and not forms:
        others = [key for key in arrays if key != options.group_by and not is_id(key)]
        used[options.outputs] = only_candidate(others, options.outputs)
    return used


def with_groups(replicas: Replicas, groups: Rows | None) -> Replicas:
    """For replicas whose inputs have no ids."""
    if groups is None:
        return replicas
    return replace(replicas, groups=groups_of(Rows(replicas.name, replicas.labels), groups))


def _own_format(path: Path, arrays: Mapping[str, Any], options: GeometryOptions) -> Replicas:
    with naming(path):
        keys = used_arrays(arrays, options)
    used = {part: arrays[key] for part, key in keys.items()}
    with naming(path):
        replicas = from_arrays(used, path.name, options.classes)
    key = options.group_by or "groups"
    try:
        groups = checked_groups(arrays[key], len(replicas.labels)) if key in arrays else None
    except UsageError as error:
        if options.group_by:
            raise
        return replace(replicas, warnings=(*replicas.warnings, f"`groups` is ignored. {error}"))
    return replace(replicas, groups=groups)


def read_predictions(
    path: str | os.PathLike[str], options: GeometryOptions | None = None, groups: Rows | None = None
) -> Replicas:
    """A file or folder that holds a whole set of replicas, with their labels."""
    path, options = Path(path), options or GeometryOptions()
    if is_table(path):
        return read_long_table(path, options, groups)
    return with_groups(_arrays_or_weights(path, options), groups)


def _arrays_or_weights(path: Path, options: GeometryOptions) -> Replicas:
    if is_small_data(path):
        return read_small_data(path, options.inputs)
    if path.is_dir():
        # Names that begin with a dot are the metadata that macOS leaves in archives.
        parts = sorted(part for part in path.glob("[!.]*") if part.suffix.lower() == ".npz")
        if not parts:
            raise UsageError(
                f"{path} holds no .npz files. Name one ensemble's folder, such as L12_N1280; or, if it has a "
                "file for each seed, add --labels FILE."
            )
        return release.large_data(path, {part: named_arrays(part) for part in parts})
    arrays = named_arrays(path)
    if "truth" not in arrays and "final_xhat" in arrays:
        return release.large_data(path, {path: arrays})
    if "truth" in arrays or "labels" in arrays:
        return _own_format(path, arrays, options)
    if "xhat" in arrays and "yspin" in arrays:
        return release.output_history(path, arrays, options.epoch)
    raise UsageError(
        f"{path} has no `truth` or `labels`, only {sorted(arrays)[:8]}. Name the arrays, as in "
        "np.savez(path, labels=..., logits=...); or, with a file for each seed, add --labels FILE."
    )
