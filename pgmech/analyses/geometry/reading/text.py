"""Tables in files, as programs and spreadsheets save them."""

import csv
import io
import re
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from charset_normalizer import from_bytes
from numpy.typing import NDArray

from pgmech.analyses.geometry.reading.containers import check_size, opening
from pgmech.errors import UsageError

TABLES = (".csv", ".tsv", ".txt", ".parquet")
MAX_TEXT_BYTES = 2**30
_SAMPLE = 50  # Rows that are looked at to find the separator and the header.
_NUMBER = re.compile(r"[-+−]?((\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?|inf|nan)", re.IGNORECASE)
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
    if width == 1 and (named := [place for place in kept if _USUAL_HEADER.fullmatch(rows[place][0])]):
        return named[0]  # Nothing else tells a title or a header from a column of names.
    numeric = [place for place in kept if any(map(_NUMBER.fullmatch, rows[place]))]
    above = [place for place in kept if numeric and place < numeric[0]]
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
    if all(map(_NUMBER.fullmatch, filled)):
        return False
    if any(map(_USUAL_HEADER.fullmatch, filled)):
        return True
    for name, *column in zip(first, *below, strict=False):
        if column and not _NUMBER.fullmatch(name) and all(map(_NUMBER.fullmatch, column)):
            return True
    recurs = any(name and name in column for name, *column in zip(first, *below, strict=False))
    return False if recurs or any(map(_NUMBER.fullmatch, filled)) else (len(filled) > 1 or None)


def _typed(column: "pd.Series[Any]") -> "pd.Series[Any]":
    """Text without its padding, and as numbers if all of it is, with a decimal point or comma."""
    if pd.api.types.is_numeric_dtype(column):
        return column
    text = column.astype("string").str.normalize("NFC").str.strip().replace("", None)
    with suppress(ValueError):
        return text.str.replace(",", ".").str.replace("−", "-").astype(object).fillna(np.nan).astype(float)
    return text


def _delimited(path: Path) -> Sheet:
    decoded = from_bytes(path.read_bytes(), threshold=1, cp_isolation=["utf_8", "utf_16", "cp1252"]).best()
    text = "\n".join(str(decoded or "").lstrip("\ufeff").replace("\r\r", "\r").splitlines()) + "\n"
    if not re.search(r"\w", text):
        raise UsageError(f"{path} is empty, or is not text.")
    separator = _separator(text)
    top = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    found = (([cell.strip() for cell in row], top.line_num) for row in top)
    rows, ends = zip(*islice(((row, end) for row, end in found if any(row)), _SAMPLE), strict=True)
    start = _first_row(list(rows))
    header = _header(rows[start], list(rows[start + 1 :]))
    skipped = ends[start] - (not header)
    width = max(map(len, rows[start:]))
    table = pd.read_csv(
        io.StringIO(text.split("\n", skipped)[-1]),
        sep=separator,
        names=range(width),
        skip_blank_lines=False,
        skipinitialspace=True,
        low_memory=False,
    )
    table.index += skipped + 1
    table = table.apply(_typed).dropna(how="all")
    titles = [*rows[start], *[""] * width][:width] if header else [""] * width
    kept = [place for place in range(width) if titles[place] or table[place].notna().any()]
    table = table[kept].set_axis([titles[place] for place in kept] if header else range(len(kept)), axis=1)
    if header is None and len(table) and isinstance(first := table.iloc[0, 0], str):
        header = False if first in set(table.iloc[1:, 0]) else None  # A class's name recurs.
    return Sheet(table, bool(header), doubtful=header is None)


def read_sheet(path: Path) -> Sheet:
    parquet = path.suffix.lower() == ".parquet"
    with opening(path, "a Parquet" if parquet else "a CSV"):
        check_size(path, path.stat().st_size, MAX_TEXT_BYTES)
        if parquet:
            table = pd.read_parquet(path)
            table = table.reset_index(drop=not any(table.index.names))
            sheet = Sheet(table.set_axis(table.index + 1), has_header=True)
        else:
            sheet = _delimited(path)
    if sheet.table.empty:
        raise UsageError(f"{path} has no rows of data.")
    if sheet.has_header:
        sheet.table.columns = pd.Index(map(column_name, sheet.table.columns))
        if (twice := sheet.table.columns.duplicated()).any():
            raise UsageError(f"{path} has two columns called {sheet.table.columns[twice][0]!r}.")
    return sheet


def cells(table: pd.DataFrame, *, numeric: bool = False) -> NDArray[Any]:
    """`[row, column]`. An error names the line of a cell that is empty or, if `numeric`, not a number."""
    for name, column in table.items():
        where = f"column {name + 1}" if isinstance(name, int) else f"the column `{name}`"
        if column.isna().any():
            raise UsageError(f"line {column.index[column.isna()][0]} has no value in {where}.")
        if numeric and not pd.api.types.is_numeric_dtype(column):
            row = int(column.astype(str).map(_NUMBER.fullmatch).isna().argmax())
            raise UsageError(
                f"line {column.index[row]} has {column.iloc[row]!r} in {where}, which is not a number."
            )
    if all(map(pd.api.types.is_numeric_dtype, table.dtypes)):
        return np.stack([np.asarray(column) for _, column in table.items()], axis=1)
    return np.asarray(table.to_numpy(str))
