"""Weights, curves and predictions as plain files, and a checkpoint as a torch module."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from pgmech.analyses.epochs import resolve_epoch
from pgmech.analyses.options import Assignments
from pgmech.analyses.options.predictions import ExportOptions, ModelOptions
from pgmech.analyses.runs import curves
from pgmech.analyses.selection import is_ensemble, observed_at, run_member, select_cell
from pgmech.cells import Member, common_history, outputs
from pgmech.data import GROUPS, named_inputs, training_set
from pgmech.epochs import Epochs
from pgmech.errors import UsageError
from pgmech.files import PathLike, write_output
from pgmech.options import as_name
from pgmech.progress import Progress, as_progress
from pgmech.public import Name, public
from pgmech.results.report import Report, to_csv
from pgmech.spec import Spec
from pgmech.store.client import StoreLike, open_store
from pgmech.store.formats import encode_arrays
from pgmech.tasks.prefix_parity import PrefixParity
from pgmech.text import counted

if TYPE_CHECKING:
    from torch.nn import Module


@public(ExportOptions)
def export(
    subject: Name,
    out: PathLike,
    *,
    epoch: Epochs = "last",
    reach: float | None = None,
    fall: float | None = None,
    where: Assignments | None = None,
    jobs: int | None = None,
    store: StoreLike = None,
    project: str | None = None,
    progress: bool | Progress = True,
) -> Report:
    """Write a run's weights (`.pt`, `.safetensors`) or curves (`.csv`), or predictions (`.npz`).

    Arguments:
        subject: A run or, for predictions, also an ensemble.

    Example:
        >>> pgmech.export("small", "predictions.npz").values["n_replicas"]
        8
    """
    options = ExportOptions.among(locals())
    subject = as_name("subject", subject)
    progress = as_progress(progress)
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
        write_output(path, encode_arrays(**_predictions(members, options.jobs, progress)))
    elif suffix == ".csv":
        what = f"the curves of {replica.name}"
        write_output(path, to_csv(curves(replica.spec, members[0].history)))
    else:
        from pgmech.models import build_model  # The one case that needs torch.
        from pgmech.store.weights_files import write_weights

        what, values["run_id"] = f"the weights of {replica.name}", replica.run_id
        if replica.is_recorded:
            write_weights(path, replica.recorded_weights(update))
        else:
            state = replica.state(update)
            write_weights(
                path, build_model(replica.spec, state.evaluated, state.buffers).state_dict(), replica.spec
            )
            values["weights_digest"] = state.digest
    if len({member.update for member in members}) > 1:
        values["epoch"] = epoch
    return Report(f"Wrote {what} at epoch {values['epoch']} to {path}", values, notes=notes)


def _predictions(members: Sequence[Member], jobs: int | None, progress: Progress) -> dict[str, Any]:
    """The arrays of a prediction file, as `geometry` reads them."""
    replica, spec = members[0].replica, members[0].replica.spec
    logits, rows = outputs(members, jobs=jobs, progress=progress)
    arrays: dict[str, Any] = {"logits": logits, "seeds": [member.seed for member in members]}
    if spec.task != Spec.task:
        stored = replica.evaluation_set()
        arrays = {
            key.removeprefix(GROUPS): one for key, one in stored.items() if key.startswith(GROUPS)
        } | arrays
        arrays |= {name: stored[name] for name in ("labels", "unseen", "groups") if name in stored}
        if spec.positions == 1:
            arrays |= {"labels": arrays["labels"][:, 0], "logits": logits[:, :, 0]}
    else:
        truth = PrefixParity(spec.length).truth(named_inputs(spec, "eval"))
        arrays |= {"truth": truth, "train_inputs": training_set(spec), "task": spec.task}
    if not spec.is_parity:
        arrays |= spec.thresholds.keywords() | {"judged_on": spec.thresholds.curve}
    optional = {"train_acc": rows["train_bit_acc"]}
    if members[0].update and (curves := common_history(members)) is not None:
        arrays["epochs"] = curves["update"][0] / spec.updates_per_epoch
        optional |= {name: curves[name] for name in ("block_acc", "heldout_block_acc")}
    return arrays | {name: array for name, array in optional.items() if np.isfinite(array).all()}


@public(ModelOptions)
def load_model(
    run: Name,
    epoch: Epochs = "last",
    *,
    reach: float | None = None,
    fall: float | None = None,
    model: Module | None = None,
    store: StoreLike = None,
    project: str | None = None,
) -> Module:
    """A run's network as a torch module. An epoch that was not stored is replayed.

    Arguments:
        run: A run's name, its id, a unique prefix of its id, or the result of `train` or `show`.
        model: For a recorded run: your module, into a copy of which the weights are loaded.

    Example:
        >>> import torch
        >>> run = pgmech.show(pgmech.runs()["run_id"][0])
        >>> task = run.spec.problem
        >>> pgmech.load_model(run, epoch=20)(torch.tensor(task.encode(task.cube()))).shape
        torch.Size([16, 5])
    """
    options = ModelOptions.among(locals())
    run = as_name("run", run)
    from pgmech.models import build_model
    from pgmech.probes.copies import with_weights

    member = run_member(open_store(store, project), run)
    spec = member.replica.spec
    update = resolve_epoch(options.epoch, spec, member.history, options.thresholds)
    if member.replica.is_recorded != (model is not None):
        raise UsageError(
            "`model` is needed for a run that was recorded from your own loop, and for no other."
        )
    if model is not None:
        return with_weights(model, member.replica.recorded_weights(update))
    state = member.replica.state(update)
    return build_model(spec, state.evaluated, state.buffers).eval()
