"""Weights, curves and predictions as plain files, and a checkpoint as a torch module."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from pgmech.analyses.epochs import resolve_epoch
from pgmech.analyses.export.options import ExportOptions, ModelOptions
from pgmech.analyses.geometry.files import write_predictions
from pgmech.analyses.runs.call import curves
from pgmech.analyses.selection import Member, is_ensemble, observed_at, outputs, run_member, select_cell
from pgmech.data import named_inputs, training_set
from pgmech.errors import UsageError
from pgmech.files import write_output
from pgmech.progress import Progress
from pgmech.public import public
from pgmech.results.report import Report, to_csv
from pgmech.store.client import StoreLike, open_store
from pgmech.text import counted

if TYPE_CHECKING:
    from pgmech.models import Network


@public(ExportOptions)
def export(
    subject: str,
    options: ExportOptions,
    *,
    store: StoreLike = None,
    project: str | None = None,
    progress: Progress,
) -> Report:
    """Write a run's weights (`.pt`, `.safetensors`) or curves (`.csv`), or predictions (`.npz`).

    Arguments:
        subject: A run or, for predictions, also an ensemble.

    Example:
        >>> pgmech.export("small", "predictions.npz").values["n_replicas"]
        8
    """
    path, suffix, epoch, thresholds = (
        options.out,
        options.out.suffix.lower(),
        options.epoch,
        options.thresholds,
    )
    opened = open_store(store, project)
    notes = []
    if is_ensemble(opened, subject):
        if suffix != ".npz":
            raise UsageError(f"{subject} is an ensemble, whose predictions go into an .npz file.")
        cell = select_cell(opened, subject, where=options.where, epoch=epoch, thresholds=thresholds)
        cell.require_one_training_set()
        members, notes = cell.members, cell.notes()
    elif options.where:
        raise UsageError("--where chooses a cell of an ensemble, and this is one run.")
    else:
        members = (observed_at(run_member(opened, subject), epoch, thresholds),)

    replica, update = members[0].replica, members[0].update
    values = {
        "path": str(path),
        "n_replicas": len(members),
        "epoch": replica.spec.epoch(update),
        "notes": notes,
    }
    if suffix == ".npz":
        what = f"the predictions of {counted(len(members), 'replica')}"
        _write_predictions(path, members, options.jobs, progress)
    elif suffix == ".csv":
        what = f"the curves of {replica.name}"
        write_output(path, to_csv(curves(replica.spec, members[0].history)))
    else:
        from pgmech.store.weights_files import write_weights  # The one case that needs torch.

        what, state = f"the weights of {replica.name}", replica.state(update)
        write_weights(path, replica.spec, state)
        values |= {"run_id": replica.run_id, "weights_digest": state.digest}
    if len({member.update for member in members}) > 1:
        values["epoch"] = epoch
    return Report(f"Wrote {what} at epoch {values['epoch']} to {path}", values, notes=notes)


def _write_predictions(path: Path, members: Sequence[Member], jobs: int | None, progress: Progress) -> None:
    spec = members[0].replica.spec
    logits, rows = outputs(members, jobs=jobs, progress=progress)
    extras = {}
    if (
        len({member.update for member in members}) == 1 and members[0].update
    ):  # Else they have no common axis.
        histories = np.stack([member.history[1:] for member in members])
        extras = {
            "block_acc": histories["block_acc"],
            "epochs": histories["update"][0] / spec.updates_per_epoch,
        }
        if np.isfinite(histories["heldout_block_acc"]).all():
            extras["heldout_block_acc"] = histories["heldout_block_acc"]
    write_predictions(
        path,
        truth=spec.problem.truth(named_inputs(spec, "eval")),
        logits=logits,
        seeds=[member.seed for member in members],
        train_inputs=training_set(spec),
        train_acc=rows["train_bit_acc"],
        task=spec.task,
        **extras,
    )


@public(ModelOptions)
def load_model(
    run: str, options: ModelOptions, *, store: StoreLike = None, project: str | None = None
) -> Network:
    """A run's network as a torch module. An epoch that was not stored is replayed.

    Arguments:
        run: A run's name, its id, a unique prefix of its id, or the result of `train` or `show`.

    Example:
        >>> import torch
        >>> run = pgmech.show(pgmech.runs()["run_id"][0])
        >>> task = run.spec.problem
        >>> pgmech.load_model(run, epoch=20)(torch.tensor(task.encode(task.cube()))).shape
        torch.Size([16, 5])
    """
    from pgmech.models import build_model

    member = run_member(open_store(store, project), run)
    spec = member.replica.spec
    update = resolve_epoch(options.epoch, spec, member.history, options.thresholds)
    return build_model(spec, member.replica.state(update).weights)
