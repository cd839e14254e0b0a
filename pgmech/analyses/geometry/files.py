"""Prediction files: choosing the reader for a file or folder."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from pgmech.analyses.geometry.maths.replicas import Replicas
from pgmech.analyses.geometry.options import GeometryOptions
from pgmech.analyses.geometry.reading import release
from pgmech.analyses.geometry.reading.arrays import EXTRAS, chosen_form, from_arrays
from pgmech.analyses.geometry.reading.containers import named_arrays, naming
from pgmech.analyses.geometry.reading.groups import checked_groups
from pgmech.analyses.geometry.reading.long_table import read_long_table
from pgmech.analyses.geometry.reading.small_data import is_small_data, read_small_data
from pgmech.analyses.geometry.reading.text import is_table
from pgmech.errors import UsageError


def _own_format(path: Path, arrays: Mapping[str, Any], options: GeometryOptions) -> Replicas:
    """Only the arrays that are used are opened, so the others may hold anything."""
    target, forms = "truth" if "truth" in arrays else "labels", chosen_form(arrays, options.outputs)
    if options.outputs and not forms:
        raise UsageError(f"{path} has no `{options.outputs}`, only {sorted(arrays)[:8]}.")
    used = {key: arrays[key] for key in (target, *forms, *EXTRAS) if key in arrays}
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


def read_predictions(path: str | os.PathLike[str], options: GeometryOptions | None = None) -> Replicas:
    """A file or folder that holds a whole set of replicas, with their labels."""
    path, options = Path(path), options or GeometryOptions()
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
    if is_table(path):
        return read_long_table(path, options)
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
