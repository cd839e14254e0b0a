"""Matching the rows of the labels, the groups and each seed's outputs: by their ids, or else by place."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pgmech.analyses.geometry.reading.columns import OutputColumns
from pgmech.analyses.geometry.reading.groups import checked_groups
from pgmech.analyses.geometry.reading.ids import INDEX_COLUMNS, counts_rows, differ_in_order, is_id
from pgmech.errors import UsageError
from pgmech.stats.estimate import Indices

Ids = Mapping[str, "pd.Index[Any]"]


@dataclass(frozen=True)
class Rows:
    """What one file, data frame or array holds."""

    origin: str
    values: NDArray[Any]  # [input, …]
    doubtful: bool = False  # The first row may be a header.
    ids: Ids = field(default_factory=dict)  # Its columns that may say which input a row is.
    in_memory: bool = False  # It is no file.
    positions: Sequence[str] = ()  # For labels in several columns: their names.
    form: str = ""  # These three are for outputs.
    columns: OutputColumns | None = None
    labels: NDArray[Any] | None = None

    def take(self, rows: slice | Indices) -> "Rows":
        fits = self.labels is not None and len(self.labels) == len(self.values)
        return replace(
            self,
            values=self.values[rows],
            doubtful=False,
            ids={name: ids[rows] for name, ids in self.ids.items()},
            labels=np.asarray(self.labels)[rows] if fits else self.labels,
        )


def without_headers(files: Sequence[Rows], count: int | None = None) -> list[Rows]:
    """The files with one row for each input. Their lengths settle which begin with a header."""
    possible = {count} if count else {len(files[0].values), len(files[0].values) - 1}
    for one in files:
        possible &= {len(one.values), len(one.values) - one.doubtful}
        if not possible:
            other = (
                f"there are {count:,} inputs" if count else f"{files[0].origin} has {len(files[0].values):,}"
            )
            raise UsageError(f"{one.origin} has {len(one.values):,} rows, but {other}. Each input needs one.")
    if len(possible) > 1 and not any(one.values.dtype.kind == "U" for one in files):
        raise UsageError(
            "Every file begins with 0, which may be pandas' header or the first input. Begin "
            f"{files[0].origin} with a line that names its columns, as `label` does: in place of the 0 if "
            "that is a header, or else above it."
        )
    count = min(possible)  # A name that no row below it repeats is a header.
    return [one if len(one.values) == count else one.take(slice(1, None)) for one in files]


class _Match(NamedTuple):
    column: str
    order: Indices  # The row of each input.

    @property
    def moves_rows(self) -> bool:
        return bool((self.order != np.arange(len(self.order))).any())


def _where(column: str) -> str:
    return f"the column `{column}`" if column else "the index"


def _numbers_rows(ids: "pd.Index[Any]") -> bool:
    """Whether these are 0, 1, 2, … or 1, 2, 3, …, in any order."""
    return counts_rows(ids.sort_values())


def _telling(rows: Rows) -> Ids:
    """Its ids, less an index that only counts the rows, as pandas' does by default."""
    return {name: ids for name, ids in rows.ids.items() if not (name in INDEX_COLUMNS and counts_rows(ids))}


def _match(inputs: Rows, one: Rows) -> _Match | None:
    """The rows of `one` in the order of `inputs`, or None if no ids tie the two together."""
    ours, theirs = _telling(inputs), _telling(one)
    shared = ours.keys() & theirs.keys()
    matches, in_step, clash = list[_Match](), list[_Match](), None
    for (name, ids), (other, others) in product(ours.items(), theirs.items()):
        alike = name == other or (is_id(name) and is_id(other) and not shared)
        if not alike and _numbers_rows(ids):  # Any other column may hold these by chance, as a rank does.
            continue
        # Ids that repeat, as a patient's do, can only show that the order differs.
        if not (ids.is_unique or others.is_unique or ids.sort_values().equals(others.sort_values())):
            continue
        if ids.dtype != others.dtype:
            order = np.array([-1])
        elif ids.is_unique and others.is_unique:
            order = others.get_indexer(ids)
        else:
            order = np.arange(len(ids)) if ids.equals(others) else np.array([-1])
        if counts_rows(ids) and counts_rows(others):
            in_step.append(_Match(other, np.arange(len(ids))))
        elif order.min() >= 0:
            (matches if ids.is_unique else in_step).append(_Match(other, order))
        elif name == other and (is_id(name) or ids.dtype.kind != "i"):
            clash = name, other
        elif (alike and all(map(_names_inputs, (name, other), (ids, others)))) or differ_in_order(
            ids, others
        ):
            clash = clash or (name, other)
    for match in matches[1:]:
        if not np.array_equal(match.order, matches[0].order):
            raise UsageError(
                f"In {one.origin}, {_where(matches[0].column)} and {_where(match.column)} match its rows to "
                f"those of {inputs.origin} in two ways. Keep only the one that names the inputs."
            )
    if clash and not matches:
        raise UsageError(
            f"{one.origin} and {inputs.origin} differ in their inputs or their order, by {_where(clash[1])} "
            f"of the first and {_where(clash[0])} of the second. Give both the same ids, each once."
        )
    return next(iter(matches + in_step), None)


def _names_inputs(name: str, ids: "pd.Index[Any]") -> bool:
    return is_id(name) and name not in INDEX_COLUMNS and ids.is_unique and not counts_rows(ids)


def _refuse_shuffled(one: Rows, other: Rows) -> None:
    """Numbers of rows that are out of order may, or may not, point into a file that has no ids."""
    for name, ids in one.ids.items():
        # Beside a plain array, a data frame counts by place, as it does in NumPy and scikit-learn.
        by_place = one.in_memory and name in INDEX_COLUMNS and not other.ids
        if is_id(name) and not by_place and _numbers_rows(ids) and not counts_rows(ids):
            raise UsageError(
                f"In {one.origin}, {_where(name)} numbers the rows out of their order, and {other.origin} "
                "has no such ids. Sort it by them; or, if the two are in the same order, leave them out."
            )


def in_order_of(inputs: Rows, files: Sequence[Rows]) -> tuple[list[Rows], list[str]]:
    """The files, which have as many rows as `inputs`, with those in its order; and notes on the matching."""
    matches = [_match(inputs, one) for one in files]
    by_place = [one for one, match in zip(files, matches, strict=True) if match is None]
    moved = [(one, match) for one, match in zip(files, matches, strict=True) if match and match.moves_rows]
    for one in by_place:
        _refuse_shuffled(one, inputs)
        _refuse_shuffled(inputs, one)
        among_them = _match(by_place[0], one)
        if moved or (among_them and among_them.moves_rows):
            first, second = (moved[0][0], inputs) if moved else (one, by_place[0])
            raise UsageError(
                f"{first.origin} and {second.origin} list the inputs in different orders, and "
                f"{(one if moved else inputs).origin} has no ids to say which it follows. Add them to it."
            )
    notes = [f"Rows are matched to {inputs.origin} by {_where(match.column)}." for _, match in moved[:1]]
    for one in by_place[:1]:
        if _telling(one):
            notes.append(f"{one.origin} shares no ids with {inputs.origin}, so rows are matched by place.")
    ordered = zip(files, matches, strict=True)
    return [one.take(match.order) if match and match.moves_rows else one for one, match in ordered], notes


def groups_of(inputs: Rows, groups: Rows) -> NDArray[Any]:
    """The group of each of `inputs`."""
    count = len(inputs.values)
    [ordered], _ = in_order_of(inputs, without_headers([groups], count))
    return checked_groups(ordered.values, count)
