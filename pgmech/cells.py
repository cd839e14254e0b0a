"""Stored replicas as analyses read them: a `Member` is one replica, and a `Cell` a set of like ones.

The observation is the update at which a replica is read: its ensemble's own, or an earlier `--epoch`.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pgmech.epochs import AtEpoch, AtUpdate, Epoch, EpochRange, Epochs, InRetreat, Last, Number, parse_epochs
from pgmech.errors import UsageError
from pgmech.progress import Progress, silent
from pgmech.recording import Recording, Setup, trained
from pgmech.runner.pool import open_pool
from pgmech.spec import Spec
from pgmech.store.replicas import Replica
from pgmech.text import counted, spans
from pgmech.thresholds import OWN_LEVELS, Levels
from pgmech.training.history import History, ending_with, retreats
from pgmech.training.replay import Replay
from pgmech.training.replica import evaluate, logits_of
from pgmech.training.schedules import next_evaluation


class MissingEpochError(UsageError):
    """An epoch expression is well formed, but this run has no such point."""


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

    def updates_at(self, epochs: Epochs, thresholds: Levels = OWN_LEVELS) -> dict[int, str]:
        """The updates that an epoch expression names in this history, in the order given.

        Each maps to the word that named it, such as `peak`, or to "" if a number did.
        """
        parts = parse_epochs(epochs)
        if not len(self.history):
            raise MissingEpochError("The run has no epoch yet.")
        words: dict[int, list[str]] = {}
        for text, epoch in parts.items():
            for update in self._updates_of(text, epoch, thresholds):
                words.setdefault(update, [])
                if not isinstance(epoch, Number):
                    words[update].append(text)
        return {update: ", ".join(named) for update, named in words.items()}

    def update_at(self, epoch: Epochs, thresholds: Levels = OWN_LEVELS) -> int:
        """The one update that an epoch expression names. Raises if it names several."""
        updates = list(self.updates_at(epoch, thresholds))
        if len(updates) > 1:
            raise UsageError(f"--epoch {epoch} names {len(updates)} epochs, and one is needed here.")
        return updates[0]

    def at(self, epoch: Epochs, thresholds: Levels = OWN_LEVELS) -> Member:
        """This member as it was at an earlier epoch. One that was not evaluated is replayed and evaluated."""
        update = self.update_at(epoch, thresholds)
        last = self.history[self.history["update"] == update]
        if not len(last):
            last = evaluate(self.replica.trained, self.replica.state(update), score_training_set=True)
        return replace(self, history=ending_with(self.history, last))

    def _updates_of(self, text: str, epoch: Epoch, thresholds: Levels) -> Iterable[int]:
        per_epoch = self.replica.spec.updates_per_epoch
        match epoch:
            case Last():
                return [self.update]
            case InRetreat():
                return [self._update_in_retreat(text, epoch, thresholds)]
            case AtUpdate(update):
                return [self._reached(update)]
            case AtEpoch(number):
                update = round(number * per_epoch)
                if abs(number * per_epoch - update) > 1e-6:
                    raise UsageError(
                        f"Epoch {text} falls between two updates. Name the update, as in u{update}."
                    )
                return [self._reached(update)]
            case EpochRange(span):
                last = self._reached(span[-1] * per_epoch)
                return range(span[0] * per_epoch, last + 1, span.step * per_epoch)

    def _reached(self, update: int) -> int:
        epoch = self.replica.spec.epoch
        if update > self.update:
            raise MissingEpochError(
                f"There is no epoch {epoch(update):.10g}: the epochs are 0 to {epoch(self.update):.10g}."
            )
        return update

    def _update_in_retreat(self, text: str, wanted: InRetreat, thresholds: Levels) -> int:
        spec = self.replica.spec
        events, by_then = retreats(self.history, thresholds.of(spec)), f"by epoch {spec.epoch(self.update):g}"
        if wanted.number > len(events):
            raise MissingEpochError(
                f"There is no epoch {text!r}: the run has {counted(len(events), 'retreat')} {by_then}."
            )
        row = getattr(events[wanted.number - 1], wanted.moment)
        if row is None:
            raise MissingEpochError(f"Retreat {wanted.number} has no recovery {by_then}.")
        return int(self.history["update"][row])


@dataclass(frozen=True)
class Cell:
    """The replicas of an ensemble that share the values of its varied options, in seed order."""

    ensemble: str
    values: dict[str, Any]
    spec: Setup
    members: tuple[Member, ...]
    left_out: dict[int, str]  # The reason, by seed.
    failed: tuple[Member, ...] = ()  # Those of `left_out` whose training failed, as far as they got.
    extending: bool = False  # Whether it is observed as it was before an extension that has not ended.

    @property
    def label(self) -> str:
        return " ".join([self.ensemble, *(f"{name}={value}" for name, value in self.values.items())])

    @property
    def trained(self) -> Spec:
        """Its spec, for what only replicas that pgmech trained can do. Raises if they were recorded."""
        return trained(self.spec)

    @property
    def stride(self) -> int:
        """The updates before the first evaluation, which are the fewest between two regular ones."""
        return next_evaluation(self.spec, 0) if isinstance(self.spec, Spec) else 1

    @property
    def has_one_training_set(self) -> bool:
        """Whether the replicas differ only in initial weights and minibatch order, as overlaps need."""
        specs = (member.replica.spec for member in self.members)
        # Not by the whole spec: the digests of a user's code may differ by rounding, or between releases.
        return len({spec.data_seed for spec in specs if isinstance(spec, Spec)}) <= 1

    def notes(self) -> list[str]:
        """Notes for the report: which seeds are left out or ended early, and if evaluations are sparse."""
        seeds = defaultdict(list)
        for seed, reason in self.left_out.items():
            seeds[reason].append(seed)
        notes = [f"Left out of {self.label} ({why}): seeds {spans(some, 40)}." for why, some in seeds.items()]
        last = max((member.update for member in self.members if len(member.history)), default=0)
        recorded = [one for one in self.members if one.replica.is_recorded and len(one.history)]
        early = [one for one in recorded if one.update == one.replica.done < last]
        if early:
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
        if not self.has_one_training_set:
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


def cadence_notes(label: str, spec: Setup) -> list[str]:
    """A note for a run that was not evaluated at every epoch, since that changes which retreats are seen."""
    if isinstance(spec, Recording):
        return [f"{label} is recorded: its retreats are those seen at the logged epochs."]
    if spec.eval_every == "epoch":
        return []
    when = "at log-spaced epochs" if spec.eval_every == "log" else f"every {spec.eval_every} updates"
    return [f"{label} was evaluated {when}, and its retreats and classes are those seen there."]


def outputs(
    members: Sequence[Member],
    *,
    inputs: str | None = None,
    jobs: int | None = None,
    progress: Progress = silent,
) -> tuple[NDArray[Any], History]:
    """Logits `[replica, input, position]` at the observation, and each replica's row of history there.

    With more than two classes, the logits end in a class axis. They are those of the evaluation set, unless
    `inputs` names another. Those of the evaluation set come with rows that include the training set's scores.
    Both are stored at every completed budget, and replayed at any other epoch.
    """
    if inputs is not None and inputs != members[0].replica.spec.eval_inputs:
        rows = np.concatenate([member.history[-1:] for member in members])
        return _logits_on(members, inputs, jobs, progress), rows
    found = {}
    for i, member in enumerate(members):
        replica, stored = member.replica, member.replica.stored_logits(member.update)
        if stored is not None:
            is_endpoint = member.update in replica.endpoints
            found[i] = stored, replica.endpoint(member.update) if is_endpoint else member.history[-1:]
    missing = [i for i in range(len(members)) if i not in found]
    with open_pool(jobs, tasks=len(missing) // 8 + 1) as pool:
        orders = ((members[i].replica.replay([members[i].update]),) for i in missing)
        for place, result in pool.map(_replayed_outputs, orders):
            found[missing[place]] = result
            progress(len(found), len(members), "replaying")
    logits, last_rows = zip(*(found[i] for i in range(len(members))), strict=True)
    return np.stack(logits), np.concatenate(last_rows)


def _logits_on(members: Sequence[Member], inputs: str, jobs: int | None, progress: Progress) -> NDArray[Any]:
    found = {}
    with open_pool(jobs, tasks=len(members) // 64 + 1) as pool:
        orders = ((member.replica.replay([member.update]), inputs) for member in members)
        for place, logits in pool.map(_replayed_logits, orders):
            found[place] = logits
            progress(len(found), len(members), f"evaluating on {inputs}")
    return np.stack([found[place] for place in range(len(members))])


def _replayed_outputs(order: Replay) -> tuple[NDArray[Any], History]:
    [state] = order.states()
    return logits_of(order.spec, state), evaluate(order.spec, state, score_training_set=True)


def _replayed_logits(order: Replay, inputs: str) -> NDArray[Any]:
    [state] = order.states()
    return logits_of(order.spec, state, inputs)
