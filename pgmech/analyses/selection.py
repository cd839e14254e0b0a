"""Selects the replicas of an ensemble that an analysis may use, grouped into the cells of its sweep.

The observation is the update at which the replicas are read: the ensemble's own, or an earlier `--epoch`.
"""

import shlex
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.lib.recfunctions import repack_fields
from numpy.typing import NDArray

from pgmech.analyses.epochs import MissingEpochError, names_a_number, resolve_epoch
from pgmech.analyses.options import Epochs, Where
from pgmech.analyses.params import BRIEF, setting_value, shortened
from pgmech.errors import DamagedError, UsageError
from pgmech.options import literal, option_name
from pgmech.progress import Progress, silent
from pgmech.runner.local import open_pool
from pgmech.settings import parse_option
from pgmech.spec import RecordedSpec, Spec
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
from pgmech.text import counted, spans
from pgmech.thresholds import USUAL_THRESHOLDS, Thresholds
from pgmech.training.history import History, ending_with
from pgmech.training.loop import evaluator_for
from pgmech.training.replay import Replay


@dataclass(frozen=True)
class Member:
    """One replica of an ensemble, with its history up to the observation."""

    seed: int
    replica: Replica
    history: History  # Ends at the observation.

    @property
    def update(self) -> int:
        return int(self.history["update"][-1])

    def origin(self) -> dict[str, Any]:
        """Which run this is and how far it was read, for a result's provenance."""
        replica = self.replica
        named = {"run_id": replica.run_id, "name": replica.name, "seed": self.seed}
        known = "digest" in (self.history.dtype.names or ())
        digest = self.history["digest"][-1].decode() if known else replica.endpoints.get(self.update)
        return named | {"epoch": replica.spec.epoch(self.update), "weights_digest": digest}


@dataclass(frozen=True)
class Cell:
    """The replicas of an ensemble that share the values of its varied options, in seed order."""

    ensemble: str
    values: dict[str, Any]
    spec: Spec  # The first replica's.
    members: tuple[Member, ...]
    left_out: dict[int, str]  # The reason, by seed.
    failed: tuple[Member, ...] = ()  # Those of `left_out` whose training failed, as far as they got.
    extending: bool = False  # Whether it is observed as it was before an extension that has not ended.

    @property
    def label(self) -> str:
        return " ".join([self.ensemble, *(f"{name}={value}" for name, value in self.values.items())])

    def notes(self) -> list[str]:
        """Notes for the report: which seeds are left out or ended early, and if evaluations are sparse."""
        seeds = defaultdict(list)
        for seed, reason in self.left_out.items():
            seeds[reason].append(seed)
        notes = [f"Left out of {self.label} ({why}): seeds {spans(some, 40)}." for why, some in seeds.items()]
        last = max((member.update for member in self.members if len(member.history)), default=0)
        recorded = [one for one in self.members if one.replica.is_recorded and len(one.history)]
        if early := [one for one in recorded if one.update == one.replica.done < last]:
            notes.append(
                f"In {self.label}, seeds {spans((one.seed for one in early), 40)} ended before epoch {last}, "
                f"at {spans(one.update for one in early)}, and are observed there."
            )
        if self.extending:
            notes.append(
                f"The extension of {self.ensemble} to more epochs has not finished, so {self.label} is "
                "observed as it was before. Repeat that `ensemble` command to finish it."
            )
        return notes + cadence_notes(self.label, self.spec)

    def require_members(self) -> None:
        if not self.members:
            raise UsageError(" ".join([f"{self.label} has no replica to analyse.", *self.notes()]))

    def require_one_training_set(self) -> None:
        """Raise unless the replicas differ only in initial weights and minibatch order, as overlaps need."""
        trained = [member.replica.spec for member in self.members if not member.replica.is_recorded]
        # Not by the whole spec: a plugin's seal may differ by rounding, or between releases.
        if len({spec.data_seed for spec in trained}) > 1:
            raise UsageError(
                f"The replicas of {self.label} have training sets of their own, so there are no overlaps "
                "between them. Train an ensemble without --own-data, or sweep --vary data-seed=…."
            )


def members_of(cells: Iterable[Cell]) -> list[Member]:
    return [member for cell in cells for member in cell.members]


def common_history(members: Sequence[Member]) -> History | None:
    """`[replica, evaluation]`, if all were evaluated at the same updates; without update 0 if it can."""
    curves = [one.history[one.history["update"] > 0] if one.update else one.history for one in members]
    alike = all(np.array_equal(curve["update"], curves[0]["update"]) for curve in curves)
    return np.stack(curves) if alike else None


def cadence_notes(label: str, spec: Spec) -> list[str]:
    """A note for a run that was not evaluated at every epoch, since that changes which retreats are seen."""
    if isinstance(spec, RecordedSpec):
        return [
            f"{label} is recorded: its retreats are those seen at the logged epochs, each of which counts "
            "as one update."
        ]
    if spec.eval_every == "epoch":
        return []
    when = "at log-spaced epochs" if spec.eval_every == "log" else f"every {spec.eval_every} updates"
    return [f"{label} was evaluated {when}, and its retreats and classes are those seen there."]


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
    thresholds: Thresholds = USUAL_THRESHOLDS,
    columns: Sequence[str] = (),
) -> list[Cell]:
    """The cells that match `where`, ordered by the options in `by`, with their complete replicas.

    They are observed at the ensemble's own epoch, or at an earlier `epoch`. Naming the `columns` of
    history that are needed saves memory.
    """
    listed = require_roster(store, ensemble).entries
    earlier = [] if epoch is not None and names_a_number(epoch) else as_finished(listed)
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
                member = member if epoch is None else observed_at(member, epoch, thresholds)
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
                if names_a_number(epoch):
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
    thresholds: Thresholds = USUAL_THRESHOLDS,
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
    if epoch is not None and names_a_number(epoch):
        history = replica.history(entry.observed(replica))
        with suppress(MissingEpochError):
            resolve_epoch(epoch, entry.spec, history)
            return Member(entry.seed, replica, history)
    raise _LeftOutError("failed" if replica.status == "FAILED" else "unfinished")


def matching_entries(
    entries: Sequence[Entry], where: Mapping[str, Any], by: Sequence[str] = ()
) -> list[Entry]:
    """The entries in the cells that `where` chooses, ordered by the options in `by`."""
    varied = list(entries[0].cell)
    if isinstance(entries[0].spec, RecordedSpec):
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


def observed_at(member: Member, epoch: Epochs, thresholds: Thresholds = USUAL_THRESHOLDS) -> Member:
    """The member as it was at an earlier epoch. One that was not evaluated is replayed and evaluated now."""
    update = resolve_epoch(epoch, member.replica.spec, member.history, thresholds)
    last = member.history[member.history["update"] == update]
    if not len(last):
        last = _outputs(member.replica.replay([update]))[1]
    return replace(member, history=ending_with(member.history, last))


def _outputs(order: Replay) -> tuple[NDArray[Any], History]:
    states = list(order.states())
    trainer = evaluator_for(order.spec)
    return trainer.logits(states)[0], trainer.evaluate(states, score_training_set=True)[0]


def outputs(
    members: Sequence[Member], *, jobs: int | None = None, progress: Progress = silent
) -> tuple[NDArray[Any], History]:
    """Logits `[replica, input, position]` at the observation, and each replica's row of history there.

    The rows include the training set's scores. Both are stored at every completed budget, and replayed at any
    other epoch. With more than two classes, the logits end in a class axis.
    """
    found = {
        i: (member.replica.endpoint_logits(member.update), member.replica.endpoint(member.update))
        for i, member in enumerate(members)
        if member.update in member.replica.endpoints
    }
    for i, member in enumerate(members):
        if member.replica.is_recorded and i not in found:
            found[i] = member.replica.recorded_logits(member.update), member.history[-1:]
    missing = [i for i in range(len(members)) if i not in found]
    with open_pool(jobs, tasks=len(missing) // 8 + 1) as pool:
        orders = ((members[i].replica.replay([members[i].update]),) for i in missing)
        for place, result in pool.map(_outputs, orders):
            found[missing[place]] = result
            progress(len(found), len(members), "replaying")
    logits, rows = zip(*(found[i] for i in range(len(members))), strict=True)
    return np.stack(logits), np.concatenate(rows)
