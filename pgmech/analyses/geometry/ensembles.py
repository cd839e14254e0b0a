"""The cells of a stored ensemble as replicas, whose outputs are fetched only once they are selected."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pgmech.analyses.geometry.maths.replicas import AccuracyHistory, Replicas
from pgmech.analyses.geometry.reading.groups import checked_groups
from pgmech.analyses.geometry.source import Source
from pgmech.analyses.options.predictions import GeometryOptions
from pgmech.analyses.selection import select_cells
from pgmech.cells import Cell, Member, common_history, outputs
from pgmech.data import GROUPS, evaluation_set, parities_of, training_set
from pgmech.errors import UsageError
from pgmech.observables.retreats import trained_accuracy
from pgmech.progress import Progress
from pgmech.runner.local import open_pool
from pgmech.stats.estimate import Array
from pgmech.store.client import Store
from pgmech.training.evaluation import InputSet
from pgmech.training.loop import evaluator_for
from pgmech.training.replay import Replay


def _evaluate(order: Replay, name: str) -> NDArray[Any]:
    """In a worker: the logits of one checkpoint on the inputs called `name`."""
    [state], inputs = order.states(), InputSet(order.spec, name)
    return np.asarray(evaluator_for(order.spec).logits_on([state], inputs.encoded)[0, inputs.rows])


def _logits(
    members: Sequence[Member], name: str, options: GeometryOptions, progress: Progress
) -> list[NDArray[Any]]:
    if name == members[0].replica.spec.eval_inputs:
        return list(outputs(members, jobs=options.jobs, progress=progress)[0])
    found = {}
    with open_pool(options.jobs, tasks=len(members) // 64 + 1) as pool:
        calls = ((one.replica.replay([one.update]), name) for one in members)
        for index, logits in pool.map(_evaluate, calls):
            found[index] = logits
            progress(len(found), len(members), f"evaluating on {name}")
    return [found[index] for index in range(len(members))]


def _history(cell: Cell, options: GeometryOptions, train_acc: Array | None) -> AccuracyHistory | None:
    """The replicas' curves, if they share their epochs."""
    rows = common_history(cell.members)
    if rows is None:
        if set(options.endpoint_class) != {"all"}:
            raise UsageError("A class needs the same epochs for all replicas. Give --epoch a number.")
        return None
    heldout = trained_accuracy(rows, "heldout_block_acc")
    epochs = rows["update"][0] / cell.spec.updates_per_epoch
    return AccuracyHistory(
        epochs, trained_accuracy(rows), heldout if np.isfinite(heldout).all() else None, train_acc
    )


def _notes(cell: Cell) -> tuple[str, ...]:
    apart = len({member.update for member in cell.members}) > 1
    return (*cell.notes(), *["Each replica is observed at an epoch of its own."] * apart)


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


def _replicas(cell: Cell, options: GeometryOptions, progress: Progress) -> Replicas:
    spec, members, first = cell.spec, cell.members, cell.members[0].replica
    cell.require_one_training_set()
    if first.is_recorded and options.inputs != "eval":
        raise UsageError(f"{cell.label} was recorded on one set of inputs, so --inputs does not apply.")
    name = spec.eval_inputs if options.inputs in ("eval", "unseen") else options.inputs
    known = first.evaluation_set() if name == spec.eval_inputs else evaluation_set(spec, name)
    fetched: dict[int, NDArray[Any]] = {}

    train_acc = np.array([member.history["train_bit_acc"][-1] for member in members])
    if "memorization" in options.endpoint_class and not first.is_recorded:
        logits, rows = outputs(members, jobs=options.jobs, progress=progress)
        fetched.update(enumerate(logits) if name == spec.eval_inputs else ())
        train_acc = rows["train_bit_acc"]

    def prefetch(chosen: list[int]) -> None:
        if missing := [index for index in chosen if index not in fetched]:
            fetched.update(
                zip(missing, _logits([members[i] for i in missing], name, options, progress), strict=True)
            )

    task = None if first.is_recorded else parities_of(spec)
    return Replicas(
        name=cell.label,
        seeds=np.array([member.seed for member in members]),
        labels=known["labels"],
        n_classes=first.logit_classes() or 2,
        output_of=fetched.pop,
        prefetch=prefetch,
        groups=_groups(cell, known, options.group_by),
        inputs=name,
        history=_history(cell, options, train_acc if np.isfinite(train_acc).all() else None),
        unseen=known.get("unseen"),
        thresholds=spec.thresholds,
        task=task,
        train_inputs=training_set(spec) if task else None,
        notes=_notes(cell),
    )


def cell_sources(
    store: Store, ensemble: str, options: GeometryOptions, progress: Progress
) -> tuple[list[Source], list[str]]:
    """A source for each cell of an ensemble, and a message for each cell that has no replica."""
    cells = select_cells(
        store,
        ensemble,
        where=options.where,
        by=options.by,
        epoch=options.epoch,
        thresholds=options.each_set.thresholds,
    )
    sources, skipped = [], []
    for cell in cells:
        if not cell.members:
            skipped.append(" ".join([f"{cell.label} has no replica to analyse.", *cell.notes()]))
            continue
        others = [f"{name}={value}" for name, value in cell.values.items() if name != "data_seed"]
        family = " ".join([ensemble, *others]) if "data_seed" in cell.values else None
        sources.append(Source(_replicas(cell, options, progress), options.inputs == "unseen", family, cell))
    return sources, skipped
