"""A file or data frame with one row for each input: the labels, the groups, or one seed's outputs."""

import os
import shlex
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pgmech.analyses.geometry.reading.arrays import chosen_form, only_candidate
from pgmech.analyses.geometry.reading.checks import as_array, names
from pgmech.analyses.geometry.reading.classes import listed
from pgmech.analyses.geometry.reading.columns import (
    ASK_FORM,
    FEW_ROWS,
    GROUP_COLUMNS,
    LABEL_COLUMNS,
    output_columns,
    without_ids,
)
from pgmech.analyses.geometry.reading.containers import named_arrays, naming
from pgmech.analyses.geometry.reading.ids import as_ids, is_id, may_name_inputs
from pgmech.analyses.geometry.reading.rows import Ids, Rows
from pgmech.analyses.geometry.reading.text import Sheet, as_sheet, cells, column_name, is_table, read_sheet
from pgmech.errors import UsageError
from pgmech.files import user_path

Frame = pd.DataFrame | pd.Series


def _table_ids(table: pd.DataFrame, used: Collection[Any]) -> Ids:
    """Without a header, only a first column is looked at, as an index."""
    others = {name or "": column for name, column in table.items() if name not in used}
    return {
        name: as_ids(one) for name, one in others.items() if isinstance(name, str) and may_name_inputs(one)
    }


def _array_ids(arrays: Mapping[str, Any], used: str, count: int) -> Ids:
    found = {}
    for key in arrays:
        if key != used and is_id(column_name(key)):
            with suppress(UsageError):  # An array that is not needed may hold anything.
                ids = names(key, arrays[key])
                if ids.shape == (count,) and len(np.unique(ids)) == count:
                    found[column_name(key)] = as_ids(ids)
    return found


def _one_array(path: Path, wanted: Sequence[str], *, or_only: bool) -> Rows:
    arrays = named_arrays(path)
    others = [key for key in arrays if not is_id(key)] or list(arrays)
    key = next((key for key in wanted if key in arrays), others[0] if or_only and len(others) == 1 else None)
    if key is None:
        raise UsageError(f"{path}: none of {listed(arrays, 8) or 'its arrays'} is called `{wanted[0]}`.")
    values = np.atleast_1d(as_array(f"{key}` in `{path}", arrays[key]))
    return Rows(str(path), values, ids=_array_ids(arrays, key, len(values)))


def _in_memory(key: str, value: Any) -> Rows:
    rows = Rows(f"`{key}`", np.atleast_1d(as_array(key, value)), in_memory=True)
    if not isinstance(value, Frame) or value.empty:
        return rows
    columns = list(map(column_name, value.columns)) if isinstance(value, pd.DataFrame) else []
    ids = _table_ids(as_sheet(pd.DataFrame(index=value.index)).table, ())
    return replace(rows, ids=ids, positions=columns if len(columns) > 1 else ())


def _chosen(path: Path, sheet: Sheet, columns: Sequence[Any]) -> Rows:
    with naming(path):
        if is_id(str(columns[0])) and len(sheet.table) >= FEW_ROWS and sheet.table[columns[0]].is_unique:
            raise UsageError(f"`{columns[0]}` only names the inputs, and no other column is there to read.")
        values = cells(sheet.table[list(columns)])
    positions = columns if sheet.has_header and len(columns) > 1 else ()
    return Rows(str(path), values, sheet.doubtful, _table_ids(sheet.table, columns), positions=positions)


def read_labels(given: Any) -> Rows:
    """The argument `labels`, which is an array or the path of a file."""
    if not isinstance(given, str | os.PathLike):
        return _in_memory("labels", given)
    path = user_path(given, "--labels")
    if not is_table(path):
        return _one_array(path, LABEL_COLUMNS, or_only=True)
    sheet = read_sheet(path)
    table = without_ids(sheet.table)
    columns = [name for name in LABEL_COLUMNS if name in table][:1] or list(table.columns)
    # Several columns are positions if they are numbered, or if each answers a question with yes or no.
    numbered = all(str(name)[-1:].isdigit() for name in columns)
    if len(columns) > 1 and not numbered and not (table.isin([0, 1]) | table.isna()).all(axis=None):
        raise UsageError(
            f"{path}: none of {listed(columns, 8)} is called `label`, nor do they all hold only 0 and 1."
        )
    return _chosen(path, sheet, columns)


def read_groups(given: Any, column: str | None = None) -> Rows:
    """The argument `groups`, which is an array or the path of a file. `column` is the user's `--group-by`."""
    if not isinstance(given, str | os.PathLike):
        if column:
            raise UsageError("`group_by` chooses a column of a file of `groups`, but these are an array.")
        return _in_memory("groups", given)
    path = user_path(given, "--groups")
    if not is_table(path):
        return _one_array(path, [column] if column else GROUP_COLUMNS, or_only=not column)
    sheet = read_sheet(path)
    others = list(without_ids(sheet.table).columns)
    named = [name for name in ([column_name(column)] if column else GROUP_COLUMNS) if name in sheet.table]
    if not named and (column or len(others) > 1):
        raise UsageError(
            f"{path}: none of {listed(others, 8)} is called `{column or 'group'}`. Choose one, as in "
            f"--group-by {shlex.quote(str(others[-1]))}."
        )
    rows = _chosen(path, sheet, (named or others)[:1])
    with suppress(ValueError):  # Fractions count as numbers, unless that would turn 3.10 into 3.1.
        if rows.values.dtype.kind == "U" and (rows.values.astype(float).astype(str) == rows.values).all():
            return replace(rows, values=rows.values.astype(float))
    return rows


def _table_outputs(origin: str, sheet: Sheet, asked: str | None, labels: Rows, n_classes: int | None) -> Rows:
    table, columns, form = sheet.table, None, asked
    if sheet.has_header:
        # A header of the labels that is still among them is no class.
        known = labels.values[-len(table) :]
        columns = output_columns(table, asked, known, labels.positions, n_classes)
        form = columns.form
    if form is None:
        raise UsageError(f"no name says what its columns are. {ASK_FORM}")
    used = list(columns.names if columns else without_ids(table).columns)
    values = cells(table[used], numeric=form != "predictions")
    two_whole = form != "predictions" and values.shape[1] == 2 and (values == values.round()).all()
    if two_whole and not sheet.has_header and values[:, 1].max() > 1:
        raise UsageError(
            "its two columns of whole numbers may be one column with decimal commas. Write decimal points."
        )
    own = [name for name in LABEL_COLUMNS if name in table and name not in used][:1]
    ids = _table_ids(table, [*used, *own])
    return Rows(
        origin,
        values,
        sheet.doubtful,
        ids,
        form=form,
        columns=columns,
        labels=cells(table[own]) if own else None,
    )


def frame_outputs(origin: str, frame: Frame, form: str, labels: Rows, n_classes: int | None = None) -> Rows:
    """One seed's outputs from a data frame, which is read as the table in a file is."""
    with naming(origin):
        if frame.empty:
            raise UsageError("it is empty.")
        return replace(_table_outputs(origin, as_sheet(frame), form, labels, n_classes), in_memory=True)


def read_outputs(path: Path, asked: str | None, labels: Rows, n_classes: int | None) -> Rows:
    """One seed's outputs. `asked` and `n_classes` are the user's `--outputs` and `--classes`."""
    if is_table(path):
        sheet = read_sheet(path)
        with naming(path):
            return _table_outputs(str(path), sheet, asked, labels, n_classes)
    arrays = named_arrays(path)
    forms = chosen_form(arrays, asked)
    with naming(path):
        if len(forms) > 1 or not (forms or asked):
            raise UsageError(f"no one name says what it holds ({listed(arrays)}). {ASK_FORM}")
        form = forms[0] if forms else str(asked)
        others = [key for key in arrays if not is_id(key)]
        key = form if forms else only_candidate(others, form)
    given, own = arrays[key], arrays.get("labels") if key != "labels" else None
    with naming(path):
        values, own = np.atleast_1d(as_array(key, given)), None if own is None else names("labels", own)
    return Rows(str(path), values, ids=_array_ids(arrays, key, len(values)), form=form, labels=own)
