"""Predictions in the authors' release: the parts of a large-data ensemble, and `xhat_history.npz`."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from pgmech.analyses.geometry.maths.replicas import Replicas
from pgmech.analyses.geometry.reading.arrays import from_arrays
from pgmech.analyses.geometry.reading.checks import numbers, shaped
from pgmech.analyses.geometry.reading.containers import naming
from pgmech.data import named_inputs, training_set
from pgmech.errors import UsageError
from pgmech.spec import Spec
from pgmech.tasks.prefix_parity import PrefixParity

RELEASE_KEYS = ("final_xhat", "yspin", "seeds", "block_acc")
_REVERSED = "Read as the paper's release, with both signs reversed."
_ASSUMED = "The training set is taken to be the paper's for {}."


def _part(path: Path, arrays: Mapping[str, Any]) -> dict[str, Any]:
    """One file of the release in our format. It stores +tanh(z/2) and 2·bit − 1, so both are negated."""
    if missing := [key for key in RELEASE_KEYS if key not in arrays]:
        raise UsageError(
            f"{path} is not a part of the paper's release: it lacks {', '.join(missing)}. With a file for "
            "each seed, add --labels FILE. Name other files one by one."
        )
    arrays = {key: arrays[key] for key in RELEASE_KEYS}
    with naming(path):
        part = {
            "spins": -1.0 * numbers("final_xhat", arrays["final_xhat"], -1, 1),
            "truth": -1.0 * numbers("yspin", arrays["yspin"], -1, 1),
            "seeds": arrays["seeds"],
            "block_acc": arrays["block_acc"],
        }
        from_arrays(part)  # Check it now, while an error can still name the file.
    return part


def _training_set(folder: Path, truth: Any, inputs: str) -> dict[str, Any]:
    """The paper's training set, if the folder is named for one and the inputs are the paper's draws."""
    sizes = re.fullmatch(r"L([1-5]?\d)_N([1-9]\d{0,5})(_soft_outputs)?", folder.resolve().name)
    if not sizes or int(sizes[1]) < 2:
        return {}
    spec = Spec(length=int(sizes[1]), train_size=int(sizes[2]))
    if not np.array_equal(PrefixParity(spec.length).truth(named_inputs(spec, inputs)), truth):
        return {}
    return {"train_inputs": training_set(spec), "task": spec.task}


def large_data(path: Path, loaded: Mapping[Path, Mapping[str, Any]]) -> Replicas:
    """Join files of the paper's release, each of which holds some of the seeds."""
    paths, parts = list(loaded), [_part(*item) for item in loaded.items()]
    for other, part in zip(paths, parts, strict=True):
        same_epochs = part["block_acc"].shape[1] == parts[0]["block_acc"].shape[1]
        if not np.array_equal(part["truth"], parts[0]["truth"]) or not same_epochs:
            raise UsageError(
                f"{other} and {paths[0]} differ in their inputs or epochs. "
                "Keep each ensemble in its own folder."
            )
    joined = {key: np.concatenate([part[key] for part in parts]) for key in ("spins", "seeds", "block_acc")}
    first = np.unique(joined["seeds"], return_index=True)[1]
    training = _training_set(paths[0].parent, parts[0]["truth"], "eval")
    arrays = {key: values[first] for key, values in joined.items()} | {"truth": parts[0]["truth"]} | training
    replicas = from_arrays(arrays, path.resolve().name)

    notes = [_REVERSED]
    if repeats := len(joined["seeds"]) - len(first):
        notes.append(f"{repeats} repeats of a seed are left out; the first by file name is kept.")
    if training:
        notes.append(_ASSUMED.format(paths[0].parent.resolve().name))
    return replace(replicas, notes=tuple(notes))


def output_history(path: Path, arrays: Mapping[str, Any], epoch: Any) -> Replicas:
    """The outputs at one epoch, by default the last. Those before it give the accuracy curves."""
    given = {key: arrays[key] for key in ("xhat", "yspin", "seeds") if key in arrays}
    with naming(path):
        truth = -1.0 * shaped("yspin", numbers("yspin", given["yspin"], -1, 1), input=None, position=None)
        axes = {"replica": None, "epoch": None, "input": len(truth), "position": truth.shape[1]}
        history = shaped("xhat", numbers("xhat", given["xhat"], -1, 1), **axes)
        known = {"last": history.shape[1]} | {str(one): one for one in range(1, history.shape[1] + 1)}
        if (last := known.get(epoch or "last")) is None:
            raise UsageError(f"--epoch must be last, or a whole number from 1 to {history.shape[1]}.")
        block_acc = [((one[:last] > 0) == (truth < 0)).all(2).mean(1) for one in history]
        training = _training_set(path.parent, truth, "draws:4096:777")
        ours = {"truth": truth, "spins": -1.0 * history[:, last - 1], "block_acc": block_acc} | training
        replicas = from_arrays(ours | {"seeds": given.get("seeds", np.arange(len(history)))}, path.name)
    assumed = [_ASSUMED.format(path.parent.resolve().name)] if training else []
    return replace(replicas, notes=(_REVERSED, *assumed))
