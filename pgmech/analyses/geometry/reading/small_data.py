"""The authors' small-data ensembles. They hold weights and no predictions, so each network is evaluated."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pgmech.analyses.geometry.maths.replicas import Replicas
from pgmech.analyses.geometry.reading.containers import opening
from pgmech.data import named_inputs, training_set, unseen
from pgmech.errors import UsageError
from pgmech.spec import Spec
from pgmech.tasks.prefix_parity import PrefixParity
from pgmech.text import spans

EVALUATION_DRAWS = 4000  # The inputs behind the test scores in their metrics.json.
_BATCH = 1024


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

    from pgmech.models import build_model
    from pgmech.store.weights_files import read_weights

    spec, state = read_weights(path, **protocol)
    model = build_model(spec, state.weights).eval()
    with torch.no_grad():
        batches = torch.split(torch.tensor(encoded, dtype=getattr(torch, spec.dtype)), _BATCH)
        return torch.cat([model(batch) for batch in batches]).numpy()


def read_small_data(folder: Path, inputs: str) -> Replicas:
    """The networks in `seed<k>/model.pt`, on the inputs of that name."""
    every = _seed_folders(folder)
    folders = {seed: one for seed, one in every.items() if (one / "model.pt").exists()}
    first, *others = paths = list(folders.values())
    protocol = _protocol(first)
    for other in others:
        if _protocol(other) != protocol:
            raise UsageError(f"{other} and {first} differ in their data or model. Keep them apart.")
    spec = replace(Spec(), **protocol)
    name = spec.eval_inputs if inputs in ("eval", "unseen") else inputs
    bits, task = named_inputs(spec, name), PrefixParity(spec.length)
    encoded = task.encode(bits)

    notes = [
        f"Read as the paper's release, with {spec.train_size:,} training draws of seed {spec.data_seed}."
    ]
    if lacking := every.keys() - folders.keys():
        notes.append(f"Left out (no model.pt): seeds {spans(lacking, 40)}.")
    return Replicas(
        folder.resolve().name,
        np.array(list(folders)),
        task.targets(bits),
        2,
        lambda index: _logits(paths[index] / "model.pt", protocol, encoded),
        inputs=name,
        unseen=unseen(spec, bits),
        task=task,
        train_inputs=training_set(spec),
        notes=tuple(notes),
    )
