"""A file with one row for each input: the labels, the groups, or one seed's outputs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pgmech.analyses.geometry.reading.arrays import chosen_form
from pgmech.analyses.geometry.reading.checks import as_array
from pgmech.analyses.geometry.reading.classes import FORMS, listed
from pgmech.analyses.geometry.reading.columns import (
    ASK_FORM,
    INPUT_COLUMNS,
    LABEL_COLUMNS,
    OutputColumns,
    output_columns,
)
from pgmech.analyses.geometry.reading.containers import named_arrays, naming
from pgmech.analyses.geometry.reading.text import Sheet, cells, is_table, read_sheet
from pgmech.errors import UsageError


@dataclass(frozen=True)
class Rows:
    """What one file holds."""

    origin: str
    values: NDArray[Any]  # [input, …]
    doubtful: bool = False  # The first row may be a header.
    ids: NDArray[Any] | None = None  # Its own names for the inputs.
    form: str = ""  # These three are for outputs.
    columns: OutputColumns | None = None
    labels: NDArray[Any] | None = None

    def without_header(self) -> "Rows":
        return replace(self, values=self.values[1:], doubtful=False)


def _counts_rows(column: "pd.Series[Any]") -> bool:
    values = column.to_numpy()
    numeric = pd.api.types.is_numeric_dtype(column) and len(values) > 3
    return bool(numeric and values[0] in (0, 1) and (np.diff(values.astype(float)) == 1).all())


def _without_ids(sheet: Sheet) -> tuple[pd.DataFrame, NDArray[Any] | None]:
    """The table without the columns that only say which input a row is, such as pandas' index."""
    table, first = sheet.table, sheet.table.columns[0]
    marks = [name for name in INPUT_COLUMNS if name in table]
    if table.shape[1] > 1 and first not in marks and _counts_rows(table[first]):
        marks.append(first)
    if not marks or len(marks) == table.shape[1]:
        return table, None
    return table.drop(columns=marks), cells(table[marks[:1]])[:, 0]


def _one_of(found: Sequence[str], wanted: Sequence[str]) -> str:
    name = next((name for name in wanted if name in found), found[0] if len(found) == 1 else None)
    if name is None:
        raise UsageError(f"none of {listed(found, 8) or 'its arrays'} is called `{wanted[0]}`.")
    return name


def read_column(path: Path, wanted: Sequence[str]) -> Rows:
    """The labels or the groups: the array or column with one of the `wanted` names, or the only one."""
    if not is_table(path):
        arrays = named_arrays(path)
        with naming(path):
            key = _one_of(list(arrays), wanted)
        return Rows(str(path), np.atleast_1d(as_array(f"{key}` in `{path}", arrays[key])))
    sheet = read_sheet(path)
    with naming(path):
        table, ids = _without_ids(sheet)
        names = list(map(str, table.columns))
        if not all(name[-1:].isdigit() for name in names):  # Numbered columns are positions.
            table = table[[_one_of(names, wanted)]]
        return Rows(str(path), cells(table), sheet.doubtful, ids)


def _table_outputs(path: Path, sheet: Sheet, asked: str | None, labels: NDArray[Any]) -> Rows:
    table, ids = _without_ids(sheet)
    columns, form = None, asked
    if sheet.has_header:
        columns = output_columns(list(table.columns), asked, labels)
        form = columns.form
    if form is None:
        raise UsageError(f"no name says what its columns are. {ASK_FORM}")
    values = cells(table[columns.names] if columns else table, numeric=form != "predictions")
    if form != "predictions" and values.shape[1] == 2 and not (values % 1).any() and values[:, 1].max() > 1:
        raise UsageError(
            "its two columns of whole numbers may be one column with decimal commas. Write decimal points."
        )
    own = [name for name in LABEL_COLUMNS if name in table]
    return Rows(str(path), values, sheet.doubtful, ids, form, columns, cells(table[own[:1]]) if own else None)


def read_outputs(path: Path, asked: str | None, labels: NDArray[Any]) -> Rows:
    """One seed's outputs. `asked` is the user's `--outputs`."""
    if is_table(path):
        sheet = read_sheet(path)
        with naming(path):
            return _table_outputs(path, sheet, asked, labels)
    arrays = named_arrays(path)
    forms, others = chosen_form(arrays, asked), [key for key in arrays if key not in ("labels", "groups")]
    with naming(path):
        if len(forms) > 1 or not (forms or asked):
            raise UsageError(f"no one name says what it holds ({listed(arrays)}). {ASK_FORM}")
        form = forms[0] if forms else str(asked)
        key = _one_of(others, [form])
        if key != form and key in FORMS:
            raise UsageError(f"it holds `{key}`, but --outputs is {form.replace('_', '-')}.")
    values, own = arrays[key], arrays.get("labels")
    with naming(path):
        return Rows(str(path), np.atleast_1d(as_array(key, values)), form=form, labels=own)


def aligned(files: Sequence[Rows], count: int | None = None) -> tuple[list[Rows], list[str]]:
    """The files with one row for each input, and warnings. Their lengths settle which have a header."""
    possible = {count} if count else {len(files[0].values), len(files[0].values) - 1}
    for one in files:
        possible &= {len(one.values), len(one.values) - one.doubtful}
        if not possible:
            other = (
                f"there are {count:,} inputs" if count else f"{files[0].origin} has {len(files[0].values):,}"
            )
            raise UsageError(f"{one.origin} has {len(one.values):,} rows, but {other}. Each input needs one.")
    warnings, named = [], any(one.values.dtype.kind == "U" for one in files)
    count = min(possible) if named else max(possible)  # A name that no row below it repeats is a header.
    if len(possible) > 1 and not named:
        warnings.append(
            "Every file begins with 0, which is read as data. If that is pandas' header, save the files "
            "with header=False, or name their columns."
        )
    marked = [one for one in files if one.ids is not None and not one.doubtful]
    for one in marked[1:]:
        if not np.array_equal(np.asarray(one.ids), np.asarray(marked[0].ids)):
            raise UsageError(
                f"{one.origin} and {marked[0].origin} differ in their inputs or their order. Sort them alike."
            )
    return [one if len(one.values) == count else one.without_header() for one in files], warnings
