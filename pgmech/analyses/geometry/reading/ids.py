"""Ids: the names or numbers by which a table says which input each row is."""

import re
from typing import Any

import numpy as np
import pandas as pd

from pgmech.analyses.geometry.reading.text import has_fractions

INDEX_COLUMNS = ("", "unnamed:_0", "index")  # What pandas calls its own.
_ID = re.compile(r"(.*[_.])?(ids?|idx|index|u?uid|guid|key)|(image|img|file)?_?(id|name|path)|inputs?|file")
_OF_CLASSES = re.compile(r"class|label|pred|target|answer|top")  # As in `class_id`, which names no input.


def is_id(name: str) -> bool:
    """Whether a column's name says that it names the inputs."""
    return name in INDEX_COLUMNS or bool(_ID.fullmatch(name))


def counts_rows(ids: "pd.Index[Any] | pd.Series[Any]") -> bool:
    """Whether these are 0, 1, 2, … or 1, 2, 3, …, in that order."""
    if not pd.api.types.is_integer_dtype(ids) or ids.hasnans:
        return False
    values = np.asarray(ids)
    return bool(values[0] in (0, 1) and (np.diff(values) == 1).all())


def may_name_inputs(column: "pd.Series[Any]") -> bool:
    """Whether its name says so, or it holds text or whole numbers that differ in every row."""
    if column.hasnans or not pd.api.types.is_scalar(column.iloc[0]):
        return False
    if is_id(str(column.name)):
        return column.is_unique or (column.nunique() > 1 and not _OF_CLASSES.search(str(column.name)))
    return len(column) > 3 and not has_fractions(column) and column.is_unique


def as_ids(values: Any) -> "pd.Index[Any]":
    """Whole numbers or text, so that the id 7 of one file is the id 007 of another."""
    text: pd.Index[Any] = pd.Index(values).astype(str)
    if text.str.fullmatch(r"-?[0-9]{1,18}(?:\.0)?").all():
        whole: pd.Index[Any] = text.str.removesuffix(".0").astype(np.int64)
        if whole.nunique() == text.nunique():
            return whole
    return text


def differ_in_order(ids: "pd.Index[Any]", others: "pd.Index[Any]") -> bool:
    """Whether they are the same files but for folders and suffixes, in two orders.

    >>> differ_in_order(pd.Index(["test/1.png", "test/2.png"]), pd.Index([2, 1]))
    True
    """
    ours, theirs = (
        as_ids(one.astype(str).str.replace(r"^.*[/\\]|\.[A-Za-z]\w*$", "", regex=True))
        for one in (ids, others)
    )
    return not ours.equals(theirs) and ours.sort_values().equals(theirs.sort_values())
