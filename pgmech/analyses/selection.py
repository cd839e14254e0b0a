"""Selects the replicas of an ensemble that an analysis may use, grouped into the cells of its sweep.

The observation is the update at which the replicas are read: the ensemble's own, or an earlier `--epoch`.
"""

import shlex
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from numpy.lib.recfunctions import repack_fields

from pgmech.analyses.options import Where
from pgmech.analyses.params import BRIEF, setting_value, shortened
from pgmech.cells import Cell, Member, MissingEpochError, members_of
from pgmech.epochs import Epochs, is_number
from pgmech.errors import DamagedError, UsageError
from pgmech.options import literal, option_name
from pgmech.recording import Recording
from pgmech.settings import parse_option
from pgmech.store.client import Store
from pgmech.store.ensembles import (
    ARM,
    Entry,
    as_finished,
    entry_runs,
    find_ensemble,
    require_roster,
    varied_words,
)
from pgmech.store.replicas import Replica, find_replica, find_runs, unknown_name
from pgmech.text import counted
from pgmech.thresholds import OWN_LEVELS, Levels


def is_ensemble(store: Store, name: str) -> bool:
    """Whether a name is an ensemble's rather than a run's. An ensemble wins a tie; neither is an error."""
    if find_ensemble(store, name):
        return True
    if not find_runs(store, "replicas", name):
        store.require_active("ensembles")
        raise unknown_name(store, name, or_ensemble=True)
    return False


def run_member(store: Store, run: str) -> Member:
    """A single run as a `Member`, with all the history that it has saved."""
    replica = find_replica(store, run)
    return Member(replica.seed, replica, replica.history())


def select_cells(
    store: Store,
    ensemble: str,
    *,
    where: Where = None,
    by: Sequence[str] = (),
    epoch: Epochs | None = None,
    thresholds: Levels = OWN_LEVELS,
    columns: Sequence[str] = (),
) -> list[Cell]:
    """The cells that match `where`, ordered by the options in `by`, with their complete replicas.

    They are observed at the ensemble's own epoch, or at an earlier `epoch`. Naming the `columns` of
    history that are needed saves memory.
    """
    listed = require_roster(store, ensemble).entries
    earlier = [] if is_number(epoch) else as_finished(listed)
    entries = matching_entries(earlier or listed, where or {}, by)
    grouped: dict[tuple[Any, ...], list[tuple[Entry, Replica | str]]] = defaultdict(list)
    for entry, replica in zip(entries, entry_runs(store, entries), strict=True):
        grouped[tuple(entry.cell.items())].append((entry, replica))

    cells, too_late = [], None
    for values, pairs in grouped.items():
        members, left_out, failed = [], {}, []
        for entry, replica in pairs:
            try:
                member = _member(entry, replica, epoch)
                member = member if epoch is None else member.at(epoch, thresholds)
                if columns:
                    member = replace(member, history=repack_fields(member.history[["update", *columns]]))
                members.append(member)
            except (_LeftOutError, DamagedError) as reason:
                left_out[entry.seed] = str(reason).rstrip(".")
                if left_out[entry.seed] == "failed":
                    assert isinstance(replica, Replica)
                    with suppress(DamagedError):
                        failed.append(Member(entry.seed, replica, replica.history(entry.observed(replica))))
            except MissingEpochError as error:
                left_out[entry.seed] = f"no {epoch} epoch"
                if is_number(epoch):
                    left_out[entry.seed], too_late = f"ended before epoch {epoch}", error
        # Only a run's own spec has its thresholds.
        spec = next((one.replica.spec for one in [*members, *failed]), pairs[0][0].spec)
        cells.append(
            Cell(ensemble, dict(values), spec, tuple(members), left_out, tuple(failed), bool(earlier))
        )
    if too_late and not members_of(cells):
        raise too_late
    return cells


def select_cell(
    store: Store,
    ensemble: str,
    *,
    where: Where = None,
    epoch: Epochs | None = None,
    thresholds: Levels = OWN_LEVELS,
) -> Cell:
    """Like `select_cells`, for an analysis that needs exactly one cell. Raises if several match."""
    first, *others = select_cells(store, ensemble, where=where, epoch=epoch, thresholds=thresholds)
    if others:
        example = " ".join(f"--where {_assignment(name, value)}" for name, value in first.values.items())
        raise UsageError(
            f"{ensemble} is a sweep of {counted(1 + len(others), 'cell')}. Choose one: {example}"
        )
    first.require_members()
    return first


def _assignment(name: str, value: Any) -> str:
    """A cell's value as one word of a shell, which --where reads back."""
    return shlex.quote(f"{name}={value if value != '' else repr(value)}")


class _LeftOutError(Exception):
    pass


def _member(entry: Entry, replica: Replica | str, epoch: Epochs | None) -> Member:
    """The entry as a `Member`, if its run is complete up to the observation. A later failure is ignored."""
    if isinstance(replica, str):
        raise _LeftOutError(replica)
    if entry.update in replica.endpoints:
        return Member(entry.seed, replica, replica.history(entry.update))
    if epoch is not None and is_number(epoch):
        member = Member(entry.seed, replica, replica.history(entry.observed(replica)))
        with suppress(MissingEpochError):
            member.update_at(epoch)
            return member
    raise _LeftOutError("failed" if replica.status == "FAILED" else "unfinished")


def matching_entries(
    entries: Sequence[Entry], where: Mapping[str, Any], by: Sequence[str] = ()
) -> list[Entry]:
    """The entries in the cells that `where` chooses, ordered by the options in `by`."""
    varied = list(entries[0].cell)
    if isinstance(entries[0].spec, Recording):
        spelled = {option_name(name): name for name in varied}
        named = {spelled.get(name, name): value for name, value in where.items()}
        wanted = {name: _recorded_value(entries, name, value) for name, value in named.items()}
        order = [spelled.get(option_name(name), name) for name in by]
    else:
        wanted = dict(
            (ARM, str(value).strip()) if name == ARM else parse_option(name, value)
            for name, value in where.items()
        )
        order = list(map(option_name, by))
    for name in [*wanted, *order]:
        if name not in varied:
            raise UsageError(
                f"The ensemble does not vary {varied_words([name])}; it varies {varied_words(varied)}."
            )
    for name, value in wanted.items():
        known = list(dict.fromkeys(entry.cell[name] for entry in entries))
        if value not in known:
            raise UsageError(f"No cell has {name}={value}. There are: {', '.join(map(str, known))}.")
    chosen = [entry for entry in entries if wanted.items() <= entry.cell.items()]
    return sorted(chosen, key=lambda entry: [_sort_key(entry.cell[name]) for name in order])


def _recorded_value(entries: Sequence[Entry], name: str, asked: Any) -> Any:
    """The setting that `asked` is or spells. A list, and text such as "3.10", are recorded as text."""
    known = [entry.cell.get(name) for entry in entries]
    for value in (asked, setting_value(asked), shortened(str(asked), BRIEF), "" if asked == "''" else asked):
        if value in known:
            return value
    return literal(asked)


def _sort_key(value: Any) -> tuple[bool, Any]:
    return (False, value) if isinstance(value, int | float) else (True, str(value))
