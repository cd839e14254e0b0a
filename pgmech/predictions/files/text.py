"""Tables in files, as programs and spreadsheets save them."""

import csv
import io
import re
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from charset_normalizer import from_bytes
from numpy.typing import NDArray

from pgmech.errors import UsageError
from pgmech.predictions.files.containers import check_size, naming, opening

TABLES = (".csv", ".tsv", ".txt", ".parquet")
MAX_TEXT_BYTES = 2**30
_SAMPLE = 50  # Rows that are looked at to find the separator and the header.
_NUMBER = re.compile(r"[-+−]?((\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?|inf|nan)", re.IGNORECASE)
_WHOLE = re.compile(r"[-+]?\d+(\.0)?")
_SCORE = re.compile(r"-?\d+\.\d{6,}(e[-+]?\d+)?")  # No name has so many decimals.
_ID_HEADER = re.compile(r"([a-z]+_)?id|(file_?)?name|file|path|input|index", re.IGNORECASE)
_USUAL_HEADER = re.compile(r"(label|group|prediction)s?", re.IGNORECASE)


@dataclass(frozen=True)
class Sheet:
    """A table whose index is each row's line in the file. Without a header, its columns are 0, 1, …"""

    table: pd.DataFrame
    has_header: bool
    # Its first row, which is kept, may be a header all the same: 0 above whole numbers, or text above text.
    doubtful: bool = False


def is_table(path: Path) -> bool:
    return path.suffix.lower() in TABLES and not path.is_dir()


def column_name(text: Any) -> str:
    return re.sub(r"[\s-]+", "_", str(text).strip().lstrip("#").strip().lower())


def _separator(text: str) -> str:
    """The last lines are looked at, since the first may be a title."""
    lines = [line.strip(" ") for line in text.rstrip().rsplit("\n", _SAMPLE)[-_SAMPLE:] if line.strip()]
    sample, sniffer = "\n".join(lines[len(lines) // 2 :]), csv.Sniffer()
    sniffer.preferred = ["\t", ";", "|", ",", " "]  # Beside any other, a comma is a decimal one.
    has_words = re.search(r"[^\W\deE]", sample)  # Names may hold spaces.
    try:
        return sniffer.sniff(sample, "\t;|," if has_words else "\t;|, ").delimiter
    except csv.Error:  # One column, or rows of several lengths.
        return ","


def _is_title(row: list[str], width: int) -> bool:
    """Whether a row above the table is empty, or has fewer cells than a header or a row of data."""
    filled = [cell for cell in row if cell]
    if filled and all(map(_NUMBER.fullmatch, filled)):
        return False
    return not filled or len(filled) + (not row[0]) < width - (width > 3)


def _first_row(rows: list[list[str]]) -> int:
    """The place of the header, or else of the first row of data."""
    width = max(sum(map(bool, row)) for row in rows[len(rows) // 2 :])
    kept = [place for place, row in enumerate(rows) if not _is_title(row, width)]
    named = [place for place in kept if any(map(_USUAL_HEADER.fullmatch, rows[place]))]
    if width <= 2 and named:
        return named[0]  # Nothing else tells a title or a header from a column of names.
    numeric = [place for place in kept if any(map(_NUMBER.fullmatch, rows[place]))]
    values = {cell for place in numeric for cell in rows[place] if cell}
    above = [place for place in kept if numeric and place < numeric[0] and values.isdisjoint(rows[place])]
    # In a narrow table a title is as wide as a row. The last line of text above numbers is then the header,
    # unless pandas' own follows.
    mostly_numbers = len(numeric) > len(kept) / 2
    return above[-1] if width <= 2 and above and mostly_numbers and rows[numeric[0]][0] else kept[0]


def _header(first: list[str], below: list[list[str]]) -> bool | None:
    """Whether the first row is a header, or None if it could be either."""
    cells = [cell for row in below for cell in row if cell]
    filled = [cell for cell in first if cell]
    if filled == [str(place) for place in range(len(filled))] and cells:  # What pandas calls unnamed columns.
        has_index = not first[0] and below[0][0]
        return True if has_index or not any(cell.isdigit() for cell in cells) else None
    # Whole numbers above nothing but fractions are classes, as in pandas' `columns=model.classes_`.
    numbers = list(filter(_NUMBER.fullmatch, filled))
    scores = (
        cell for name, *column in zip(first, *below, strict=False) if name in numbers for cell in column
    )
    classes = len(set(numbers)) == len(numbers) > 1 and all(map(_WHOLE.fullmatch, numbers))
    if classes and len(below) > 3 and not any(map(_WHOLE.fullmatch, scores)):
        return True
    if numbers == filled:
        return False
    begins_with_id = _ID_HEADER.fullmatch(filled[0]) and (len(filled) > 1 or "_" in filled[0])
    if begins_with_id or any(map(_USUAL_HEADER.fullmatch, filled)):
        return True
    for name, *column in zip(first, *below, strict=False):
        if column and not _NUMBER.fullmatch(name) and all(map(_NUMBER.fullmatch, column)):
            return True
    recurs = any(name and name in column for name, *column in zip(first, *below, strict=False))
    if recurs or numbers:
        return False
    return True if len(filled) > 1 else None


def as_numbers(column: "pd.Series[Any]") -> NDArray[np.float64] | None:
    """The column as numbers, with a decimal point or comma; or None if a cell is no number."""
    if pd.api.types.is_numeric_dtype(column):
        return column.to_numpy(np.float64)
    text = column.astype("string[pyarrow]")
    if text.str.contains("[,−]").any():
        text = text.str.replace(",", ".").str.replace("−", "-")
    try:
        values = text.astype("float64[pyarrow]").to_numpy(np.float64, na_value=np.nan)
    except ValueError:
        return None
    return None if np.isnan(values).any() else np.asarray(values, np.float64)


def has_fractions(column: "pd.Series[Any]") -> bool:
    """Whether it holds scores, even if a cell among them is no number."""
    filled = column.dropna()
    if len(filled) > _SAMPLE and has_fractions(filled.iloc[:_SAMPLE]):
        return True
    values = as_numbers(filled)
    if values is None:
        top = filled.iloc[:_SAMPLE].astype(str)
        numbers = top[top.map(_NUMBER.fullmatch).notna() & (top.str.lower() != "nan")]
        values = as_numbers(numbers) if len(numbers) > len(top) / 2 else None
    return values is not None and bool((values != values.round()).any())


def _typed(column: "pd.Series[Any]") -> "pd.Series[Any]":
    """Text without its padding, or whole numbers if that keeps all its values apart.

    Fractions stay text until they are asked for as numbers, since 3.1 and 3.10 may be two names.
    """
    if pd.api.types.is_float_dtype(column):
        return column
    text = column.str.strip().replace("", None)
    filled = text.dropna()
    if has_fractions(filled.iloc[:_SAMPLE]):
        return text
    values = as_numbers(filled)
    if values is None:
        truths = filled.str.lower().isin(["true", "false"]).all()
        return (text.str.lower() == "true").astype("Int64") if truths else text.str.normalize("NFC")
    if (values != values.round()).any() or (np.abs(values) >= 2**53).any():
        return text
    if filled.str.match(r"[-+]?0\d").any() or len(pd.unique(values)) < filled.nunique():
        return text
    return pd.Series(values, filled.index).astype("Int64").reindex(text.index)


def _text(path: Path) -> str:
    decoded = from_bytes(path.read_bytes(), threshold=1, cp_isolation=["utf_8", "utf_16", "cp1252"]).best()
    text = re.sub(r"\r\r*\n?", "\n", str(decoded or "").lstrip("\ufeff"))
    if decoded is None or "\0" in text:
        raise UsageError(
            f"{path} is not text in an encoding that pgmech reads: UTF-8, UTF-16 with its byte order mark, "
            'or Windows-1252. Save it as UTF-8, which a spreadsheet calls "CSV UTF-8".'
        )
    if not re.search(r"\w", text):
        raise UsageError(f"{path} is empty.")
    return text + "\n"


def _read(text: str, separator: str, width: int, scores: set[int]) -> pd.DataFrame:
    return pd.read_csv(
        io.StringIO(text),
        sep=separator,
        names=range(width),
        skip_blank_lines=False,
        skipinitialspace=True,
        dtype={place: "float64" if place in scores else "string[pyarrow]" for place in range(width)},
        keep_default_na=False,  # `None` and `NA` are names like any other.
        na_values=[""],
    )


def _delimited(path: Path) -> Sheet:
    text = _text(path)
    separator = _separator(text)
    top = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    found = (([cell.strip() for cell in row], top.line_num) for row in top)
    rows, ends = zip(*islice(((row, end) for row, end in found if any(row)), _SAMPLE), strict=True)
    start = _first_row(list(rows))
    header = _header(rows[start], list(rows[start + 1 :]))
    skipped = ends[start] if header else ends[start] - 1
    width = max(map(len, rows[start:]))
    read = partial(_read, text.split("\n", skipped)[-1], separator, width)
    columns = enumerate(zip(*rows[start + 1 :], strict=False))
    try:  # Cells are read several times faster as numbers than as text.
        table = read({place for place, column in columns if any(map(_SCORE.fullmatch, column))})
    except ValueError:  # As text, a cell that is no number can be named.
        table = read(set())
    table.index += skipped + 1
    table = table.apply(_typed).dropna(how="all")
    titles = [*rows[start], *[""] * width][:width] if header else [""] * width
    kept = [place for place in range(width) if titles[place] or table[place].notna().any()]
    table = table[kept].set_axis([titles[place] for place in kept] if header else range(len(kept)), axis=1)
    if header is None and len(table):
        first = str(table.iloc[0, 0])
        if not _NUMBER.fullmatch(first) and first in set(table.iloc[1:, 0]):
            header = False  # A class's name recurs.
    return Sheet(table, bool(header), doubtful=header is None)


def _with_header(table: pd.DataFrame) -> Sheet:
    table = table.set_axis(list(map(column_name, table.columns)), axis=1)
    twice = table.columns.duplicated()
    if twice.any():
        raise UsageError(f"it has two columns called {table.columns[twice][0]!r}, in any letter case.")
    return Sheet(table, has_header=True)


def as_sheet(frame: "pd.DataFrame | pd.Series[Any]") -> Sheet:
    """A data frame, with its index as its first column. Its lines count from 1."""
    table = pd.DataFrame(frame)
    levels = [place for place, name in enumerate(table.index.names) if name is None or name not in table]
    if (table.index.nlevels > 1 and not all(table.index.names)) or table.index.dtype.kind == "f":
        levels = []
    index = {table.index.names[place] or "": table.index.get_level_values(place) for place in levels}
    table = pd.concat([pd.DataFrame(index), table.reset_index(drop=True)], axis=1)
    plain = {name: kind.categories.dtype for name, kind in table.dtypes.items() if kind == "category"}
    return _with_header(table.astype(plain, errors="ignore").set_axis(table.index + 1))


def read_sheet(path: Path) -> Sheet:
    parquet = path.suffix.lower() == ".parquet"
    with opening(path, "a Parquet" if parquet else "a CSV"):
        check_size(path, path.stat().st_size, MAX_TEXT_BYTES)
        sheet = Sheet(pd.read_parquet(path), has_header=True) if parquet else _delimited(path)
    if sheet.table.empty:
        raise UsageError(f"{path} has no rows of data.")
    with naming(path):
        if parquet:
            return as_sheet(sheet.table)
        return _with_header(sheet.table) if sheet.has_header else sheet


def cells(table: pd.DataFrame, *, numeric: bool = False) -> NDArray[Any]:
    """`[row, column]`. An error names the line of a cell that is empty or, if `numeric`, not a number."""
    columns = []
    for name, column in table.items():
        where = f"column {name + 1}" if isinstance(name, int) else f"the column `{name}`"
        if column.isna().any():
            raise UsageError(f"line {column.index[column.isna()][0]} has no value in {where}.")
        if pd.api.types.is_numeric_dtype(column):
            columns.append(np.asarray(column))
        elif not numeric:
            columns.append(column.to_numpy(str))
        elif (values := as_numbers(column)) is not None:
            columns.append(values)
        else:
            text = column.astype(str)
            row = int((text.map(_NUMBER.fullmatch).isna() | (text.str.lower() == "nan")).argmax())
            raise UsageError(
                f"line {column.index[row]} has {column.iloc[row]!r} in {where}, which is not a number."
            )
    return np.stack(columns, axis=1)
