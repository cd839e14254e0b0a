"""Prediction files: the `.npz` format that `export` writes and `geometry` reads."""

import os
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike


def write_predictions(
    path: str | os.PathLike[str],
    *,
    truth: ArrayLike,
    logits: ArrayLike,
    block_acc: ArrayLike | None = None,
    seeds: ArrayLike | None = None,
    train_inputs: ArrayLike | None = None,
    epochs: ArrayLike | None = None,
    train_acc: ArrayLike | None = None,
    task: str | None = None,
) -> None:
    """Write target spins `[input, position]` and logits `[replica, input, position]` to exactly this path.

    The rest is optional. `block_acc` is `[replica, evaluation]` and ends at the logits' epoch; `epochs` are
    its columns' epochs, if not 1, 2, …; `train_acc` is each replica's bit accuracy on its training set at
    the end; `train_inputs` is `[input, bit]`, and `task` names the task that they belong to.
    """
    given = {
        "truth": truth,
        "logits": logits,
        "block_acc": block_acc,
        "seeds": seeds,
        "train_inputs": train_inputs,
        "epochs": epochs,
        "train_acc": train_acc,
        "task": task,
    }
    arrays: dict[str, Any] = {name: np.asarray(value) for name, value in given.items() if value is not None}
    # An interrupted write must not leave half a file under the real name.
    partial = Path(path).with_name(f".{Path(path).name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            np.savez(file, **arrays)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
