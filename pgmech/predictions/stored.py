"""The predictions of stored replicas: as analyses take them, and as the arrays of a file."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pgmech.arrays import checked_groups
from pgmech.cells import Cell, Member, common_history, outputs
from pgmech.data import GROUPS, evaluation_set, parities_of, training_set
from pgmech.errors import UsageError
from pgmech.observables.retreats import trained_accuracy
from pgmech.predictions.arrays import PARITY
from pgmech.predictions.forms import suspected_form
from pgmech.predictions.predictions import AccuracyHistory, ParityData, Predictions, inputs_with
from pgmech.progress import Progress, silent
from pgmech.stats.estimate import Array
from pgmech.store.replicas import Replica


class _Loader:
    """Reads or replays each replica's logits when they are first asked for."""

    def __init__(self, cell: Cell, inputs: str, labels: NDArray[Any], jobs: int | None, progress: Progress):
        self._cell, self._inputs, self._labels = cell, inputs, labels
        self._jobs, self._progress = jobs, progress
        self._logits: dict[tuple[str, int], NDArray[Any]] = {}  # By the inputs' name and the replica's place.
        self._train_acc: dict[int, float] = {}

    def _fetch(self, inputs: str, places: Sequence[int]) -> None:
        missing = [place for place in places if (inputs, place) not in self._logits]
        if not missing:
            return
        members = [self._cell.members[place] for place in missing]
        logits, rows = outputs(members, inputs=inputs, jobs=self._jobs, progress=self._progress)
        for place, member, own, row in zip(missing, members, logits, rows, strict=True):
            if member.replica.is_recorded:
                self._refuse_probabilities(own, member.seed)
            self._logits[inputs, place] = own
            if inputs == self._cell.spec.eval_inputs:
                self._train_acc[place] = row["train_bit_acc"]

    def _refuse_probabilities(self, logits: NDArray[Any], seed: int) -> None:
        form, is_certain = suspected_form(logits[None], self._labels)
        if form == "probabilities" and is_certain:
            raise UsageError(
                f"{self._cell.label}: what seed {seed} recorded as logits are probabilities. Write them to "
                "an .npz with `pgmech export`, and give that with --outputs probabilities."
            )

    def logits(self, places: Sequence[int]) -> list[NDArray[Any]]:
        self._fetch(self._inputs, places)
        return [self._logits[self._inputs, place] for place in places]

    def train_acc(self) -> Array | None:
        """A trained replica's history lacks it at most epochs. It comes with the evaluation set's logits."""
        members = self._cell.members
        if members[0].replica.is_recorded:
            found = np.array([member.history["train_bit_acc"][-1] for member in members])
        else:
            self._fetch(self._cell.spec.eval_inputs, range(len(members)))
            found = np.array([self._train_acc[place] for place in range(len(members))])
        return found if np.isfinite(found).all() else None


def _history(cell: Cell) -> AccuracyHistory | None:
    """The replicas' curves, if they share their epochs."""
    rows = common_history(cell.members)
    if rows is None:
        return None
    epochs = rows["update"][0] / cell.spec.updates_per_epoch
    heldout = trained_accuracy(rows, "heldout_block_acc")
    return AccuracyHistory(epochs, trained_accuracy(rows), heldout if np.isfinite(heldout).all() else None)


def _groups(cell: Cell, known: dict[str, NDArray[Any]], name: str | None) -> NDArray[Any] | None:
    """A recorded run's groups, or else the task's grouping of that name."""
    if name is None or (name == "groups" and name in known):
        return known.get("groups")
    if GROUPS + name not in known:
        listed = ", ".join(key.removeprefix(GROUPS) for key in known if key.startswith("groups")) or "none"
        raise UsageError(
            f"{cell.label} has no groups called {name!r}. It has: {listed}. --groups takes yours."
        )
    return checked_groups(known[GROUPS + name], len(known["labels"]))


def from_cell(
    cell: Cell,
    inputs: str = "eval",
    *,
    group_by: str | None = None,
    jobs: int | None = None,
    progress: Progress = silent,
) -> Predictions:
    """A cell's predictions on the inputs of that name. `unseen` is a part of `eval`, so it gives those."""
    cell.require_members()
    cell.require_one_training_set()
    spec, first = cell.spec, cell.members[0].replica
    if first.is_recorded and inputs != "eval":
        raise UsageError(f"{cell.label} was recorded on one set of inputs, so --inputs does not apply.")
    name = spec.eval_inputs if inputs in ("eval", "unseen") else inputs
    known = first.evaluation_set() if name == spec.eval_inputs else evaluation_set(first.trained, name)
    labels = known["labels"]
    task = None if first.is_recorded else parities_of(first.trained)
    notes = cell.notes()
    if len({member.update for member in cell.members}) > 1:
        notes.append("Each replica is observed at an epoch of its own.")
    loader = _Loader(cell, name, labels, jobs, progress)
    return Predictions(
        name=cell.label,
        seeds=np.array([member.seed for member in cell.members]),
        labels=labels,
        n_classes=first.logit_classes() or 2,
        load=loader.logits,
        inputs=name,
        history=_history(cell),
        train_acc=loader.train_acc,
        unseen=known.get("unseen"),
        groups=_groups(cell, known, group_by),
        thresholds=spec.thresholds,
        parity=ParityData(task, training_set(first.trained), inputs_with(task, labels)) if task else None,
        cell=cell,
        notes=tuple(notes),
    )


def _targets(replica: Replica) -> dict[str, Any]:
    """What a file of predictions says about the inputs, and how its replicas are judged."""
    stored, thresholds = replica.evaluation_set(), replica.spec.thresholds
    if not replica.is_recorded and replica.trained.task == PARITY:
        # Its groups, its unseen inputs and its thresholds follow from these three.
        truth = 1 - 2 * stored["labels"].astype(np.int8)
        return {"truth": truth, "train_inputs": training_set(replica.trained), "task": PARITY}
    arrays = {name: stored[name] for name in ("labels", "unseen", "groups") if name in stored}
    return arrays | thresholds.keywords() | {"judged_on": thresholds.curve}


def as_arrays(
    members: Sequence[Member], *, jobs: int | None = None, progress: Progress = silent
) -> dict[str, Any]:
    """The named arrays of a file of these replicas' predictions, which `from_arrays` reads."""
    replica = members[0].replica
    logits, rows = outputs(members, jobs=jobs, progress=progress)
    arrays = {"logits": logits, "seeds": [member.seed for member in members], **_targets(replica)}
    if "labels" in arrays:
        for key, groups in replica.evaluation_set().items():
            if key.startswith(GROUPS):
                arrays.setdefault(key.removeprefix(GROUPS), groups)
        if replica.spec.positions == 1:
            arrays |= {"labels": arrays["labels"][:, 0], "logits": logits[:, :, 0]}
    curves, optional = common_history(members), {"train_acc": rows["train_bit_acc"]}
    if members[0].update and curves is not None:
        arrays["epochs"] = curves["update"][0] / replica.spec.updates_per_epoch
        optional |= {name: curves[name] for name in ("block_acc", "heldout_block_acc")}
    return arrays | {name: array for name, array in optional.items() if np.isfinite(array).all()}
