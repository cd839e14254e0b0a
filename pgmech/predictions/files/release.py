"""The files that the paper's authors released: large-data ensembles, histories, and small-data ensembles.

They store +tanh(z/2) and 2·bit − 1, so both signs are the opposite of ours.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pgmech.arrays import numbers, shaped
from pgmech.data import named_inputs, training_set
from pgmech.errors import UsageError
from pgmech.predictions.arrays import checked_accuracies, checked_seeds, from_outputs
from pgmech.predictions.files.containers import naming, opening
from pgmech.predictions.forms import labels_of_truth
from pgmech.predictions.predictions import AccuracyHistory, ParityData, Predictions
from pgmech.spec import Spec
from pgmech.stats.estimate import Array, Indices
from pgmech.tasks.prefix_parity import PrefixParity
from pgmech.text import spans
from pgmech.thresholds import PAPER_THRESHOLDS

EVALUATION_DRAWS = 4000  # The inputs behind the test scores in a small-data ensemble's metrics.json.
_PART_KEYS = ("final_xhat", "yspin", "seeds", "block_acc")
_BATCH = 1024


class _Part(NamedTuple):
    """Some of an ensemble's seeds, with our signs."""

    labels: Indices
    spins: NDArray[Any]
    seeds: Indices
    block_acc: Array


def _labels(yspin: Any) -> Indices:
    return labels_of_truth(-1.0 * shaped("yspin", numbers("yspin", yspin, -1, 1), input=None, position=None))


def _part(path: Path, arrays: Mapping[str, Any]) -> _Part:
    missing = [key for key in _PART_KEYS if key not in arrays]
    if missing:
        raise UsageError(
            f"{path} is not a part of the paper's release: it lacks {', '.join(missing)}. With a file for "
            "each seed, add --labels FILE. Name other files one by one."
        )
    xhat, yspin, seeds, block_acc = (arrays[key] for key in _PART_KEYS)
    with naming(path):
        labels = _labels(yspin)
        xhat = numbers("final_xhat", xhat, -1, 1)
        shaped("final_xhat", xhat, replica=None, input=len(labels), position=labels.shape[1])
        block_acc = checked_accuracies("block_acc", block_acc, replica=len(xhat), epoch=None)
        return _Part(labels, -1.0 * xhat, checked_seeds(seeds, len(xhat)), block_acc)


def _papers_data(folder: Path, labels: Indices, inputs: str) -> ParityData | None:
    """The paper's training set, if the folder is named for one and the inputs are the paper's draws."""
    sizes = re.fullmatch(r"L([1-5]?\d)_N([1-9]\d{0,5})(_soft_outputs)?", folder.resolve().name)
    if not sizes or int(sizes[1]) < 2:
        return None
    spec = Spec(length=int(sizes[1]), train_size=int(sizes[2]))
    task, bits = PrefixParity(int(sizes[1])), named_inputs(spec, inputs)
    return ParityData(task, training_set(spec), bits) if np.array_equal(task.targets(bits), labels) else None


def _predictions(name: str, part: _Part, folder: Path, inputs: str, remarks: list[str]) -> Predictions:
    parity = _papers_data(folder, part.labels, inputs)
    notes = ["Read as the paper's release, with both signs reversed.", *remarks]
    if parity:
        notes.append(f"The training set is taken to be the paper's for {folder.resolve().name}.")
    return replace(
        from_outputs(name, 1 - 2 * part.labels, "spins", part.spins, is_truth=True, seeds=part.seeds),
        history=AccuracyHistory(np.arange(1.0, part.block_acc.shape[1] + 1), part.block_acc),
        unseen=parity.unseen if parity else None,
        thresholds=PAPER_THRESHOLDS,
        parity=parity,
        notes=tuple(notes),
    )


def large_data(path: Path, loaded: Mapping[Path, Mapping[str, Any]]) -> Predictions:
    """Join the files of a large-data ensemble, each of which holds some of the seeds."""
    paths, parts = list(loaded), [_part(*item) for item in loaded.items()]
    for other, part in zip(paths, parts, strict=True):
        same_epochs = part.block_acc.shape[1] == parts[0].block_acc.shape[1]
        if not np.array_equal(part.labels, parts[0].labels) or not same_epochs:
            raise UsageError(
                f"{other} and {paths[0]} differ in their inputs or epochs. "
                "Keep each ensemble in its own folder."
            )
    every_seed = np.concatenate([part.seeds for part in parts])
    seeds, first = np.unique(every_seed, return_index=True)
    spins = np.concatenate([part.spins for part in parts])[first]
    block_acc = np.concatenate([part.block_acc for part in parts])[first]
    notes, repeats = [], len(every_seed) - len(seeds)
    if repeats:
        notes.append(f"{repeats} repeats of a seed are left out; the first by file name is kept.")
    with naming(path):
        whole = _Part(parts[0].labels, spins, seeds, block_acc)
        return _predictions(path.resolve().name, whole, paths[0].parent, "eval", notes)


def output_history(path: Path, arrays: Mapping[str, Any], epoch: Any) -> Predictions:
    """`xhat_history.npz` at one epoch, by default the last. Those before it give the accuracy curves."""
    xhat, yspin, seeds = arrays["xhat"], arrays["yspin"], arrays.get("seeds")
    with naming(path):
        labels = _labels(yspin)
        xhat = numbers("xhat", xhat, -1, 1)
        shaped("xhat", xhat, replica=None, epoch=None, input=len(labels), position=labels.shape[1])
        count, n_epochs = xhat.shape[:2]
        known = {"last": n_epochs} | {str(one): one for one in range(1, n_epochs + 1)}
        last = known.get(epoch or "last")
        if last is None:
            raise UsageError(f"--epoch must be last, or a whole number from 1 to {n_epochs}.")
        block_acc = np.array([((one[:last] > 0) == labels).all(2).mean(1) for one in xhat])
        part = _Part(
            labels, -1.0 * xhat[:, last - 1], np.arange(count) if seeds is None else seeds, block_acc
        )
        return _predictions(path.name, part, path.parent, "draws:4096:777", [])


def _seed_folders(folder: Path) -> dict[int, Path]:
    found = (path.parent for path in folder.glob("seed*/metrics.json"))
    return dict(sorted((int(path.name[4:]), path) for path in found if path.name[4:].isdecimal()))


def is_small_data(path: Path) -> bool:
    return path.is_dir() and any((one / "model.pt").exists() for one in _seed_folders(path).values())


def _protocol(folder: Path) -> dict[str, Any]:
    """What a seed's metrics.json says about its data and model, as settings of a spec."""
    path = folder / "metrics.json"
    with opening(path, "the release's metrics"):
        metrics = json.loads(path.read_bytes())
        config = metrics["config"]
        return {
            "length": config["L"],
            "train_size": config["N"],
            "heads": config["heads"],
            "data_seed": metrics.get("train_seed", Spec.data_seed),
            "eval_inputs": f"draws:{EVALUATION_DRAWS}:{metrics.get('evaluation_seed', 777)}",
        }


def _logits(path: Path, protocol: dict[str, Any], encoded: NDArray[np.float32]) -> NDArray[Any]:
    import torch

    from pgmech.models.build import build_model
    from pgmech.store.weights_files import read_weights

    spec, state = read_weights(path, **protocol)
    model = build_model(spec, state.weights).eval()
    with torch.no_grad():
        batches = torch.split(torch.tensor(encoded, dtype=getattr(torch, spec.dtype)), _BATCH)
        return torch.cat([model(batch) for batch in batches]).numpy()


def small_data(folder: Path, inputs: str) -> Predictions:
    """A small-data ensemble holds weights, in `seed<k>/model.pt`. They are evaluated on the named inputs."""
    every = _seed_folders(folder)
    folders = {seed: one for seed, one in every.items() if (one / "model.pt").exists()}
    first, *others = paths = list(folders.values())
    protocol = _protocol(first)
    for other in others:
        if _protocol(other) != protocol:
            raise UsageError(f"{other} and {first} differ in their data or model. Keep them apart.")
    spec = replace(Spec(), **protocol)
    name = spec.eval_inputs if inputs in ("eval", "unseen") else inputs
    task = PrefixParity(protocol["length"])
    parity = ParityData(task, training_set(spec), named_inputs(spec, name))
    encoded = task.encode(parity.inputs)

    @cache
    def logits(place: int) -> NDArray[Any]:
        return _logits(paths[place] / "model.pt", protocol, encoded)

    notes = [
        f"Read as the paper's release, with {spec.train_size:,} training draws of seed {spec.data_seed}."
    ]
    if len(folders) < len(every):
        notes.append(f"Left out (no model.pt): seeds {spans(every.keys() - folders.keys(), 40)}.")
    return Predictions(
        folder.resolve().name,
        np.array(list(folders)),
        task.targets(parity.inputs),
        2,
        lambda places: list(map(logits, places)),
        inputs=name,
        unseen=parity.unseen,
        parity=parity,
        notes=tuple(notes),
    )
