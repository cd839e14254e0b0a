"""Replicas from a user's named arrays."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from pgmech.analyses.geometry.maths.replicas import AccuracyHistory, Replicas, thresholds_of
from pgmech.analyses.geometry.reading.checks import bits, numbers, shaped
from pgmech.analyses.geometry.reading.classes import FORMS, listed, with_labels, with_truth
from pgmech.analyses.geometry.reading.columns import OutputColumns
from pgmech.analyses.geometry.reading.doubts import refuse_other_form, refuse_other_order
from pgmech.analyses.geometry.reading.groups import checked_groups
from pgmech.errors import UsageError
from pgmech.spec import Spec
from pgmech.stats.estimate import Array, Indices
from pgmech.tasks.prefix_parity import MAX_LENGTH, MIN_LENGTH, PrefixParity

EXTRAS = (
    "reach",
    "fall",
    "judged_on",
    "block_acc",
    "heldout_block_acc",
    "epochs",
    "train_acc",
    "seeds",
    "unseen",
    "train_inputs",
    "task",
)
KEYS = ("truth", "labels", *FORMS, "groups", *EXTRAS)


def _history(arrays: Mapping[str, Any], count: int) -> AccuracyHistory | None:
    if "block_acc" not in arrays:
        return None

    def accuracies(key: str, **axes: int | None) -> Array:
        array = shaped(key, numbers(key, arrays[key], 0, 1), replica=count, **axes)
        # Convert through text: cast directly, a single-precision 0.9 would fall below a threshold of 0.9.
        return (array.astype(str) if array.dtype in (np.float16, np.float32) else array).astype(np.float64)

    block_acc = accuracies("block_acc", epoch=None)
    length = block_acc.shape[1]
    epochs = shaped("epochs", numbers("epochs", arrays.get("epochs", np.arange(length) + 1)), epoch=length)
    if not np.isfinite(epochs).all() or (epochs[1:] <= epochs[:-1]).any():
        raise UsageError("`epochs` must increase from each column of `block_acc` to the next.")
    return AccuracyHistory(
        epochs.astype(np.float64),
        block_acc,
        accuracies("heldout_block_acc", epoch=length) if "heldout_block_acc" in arrays else None,
        accuracies("train_acc") if "train_acc" in arrays else None,
    )


def _seeds(value: Any, count: int) -> Indices:
    seeds = shaped("seeds", numbers("seeds", value, -(2**62), 2**62), replica=count)
    if (seeds != seeds.astype(np.intp)).any():
        raise UsageError("`seeds` must be whole numbers.")
    return seeds.astype(np.intp)


def _training(arrays: Mapping[str, Any], labels: Indices) -> dict[str, Any]:
    """What is known of the training set, as fields of `Replicas`."""
    given = {"unseen": bits("unseen", arrays["unseen"], input=len(labels)) == 1} if "unseen" in arrays else {}
    if "train_inputs" not in arrays:
        return given
    name, length, signs = (
        str(arrays.get("task", Spec.task)),
        labels.shape[1],
        np.where(labels, -1, 1).astype(np.int8),
    )
    task = PrefixParity(length) if name == Spec.task and MIN_LENGTH <= length <= MAX_LENGTH else None
    if task is None or (task.targets(task.inputs_of(signs)) != labels).any():
        ignored = f"`train_inputs` is ignored: `truth` is not of the task {Spec.task}. Give `unseen`."
        return given or {"warnings": (ignored,)}
    train = bits("train_inputs", arrays["train_inputs"], input=None, bit=task.n_bits)
    unseen = ~np.isin(task.index(task.inputs_of(signs)), task.index(train))
    return {"unseen": unseen, "task": task, "train_inputs": train} | given


def chosen_form(keys: Collection[str], asked: str | None) -> list[str]:
    """The outputs among a file's arrays. Those that only repeat another with less detail are passed over."""
    if asked:
        return [asked] if asked in keys else []
    for forms in (("spins", "logits", "probabilities"), ("log_probabilities",), ("predictions",)):
        if found := [form for form in forms if form in keys]:
            return found
    return []


def only_candidate(keys: Collection[str], asked: str) -> str:
    """Where no array has the name that `--outputs` gives: the only one that may hold the outputs."""
    others = [key for key in keys if key in FORMS or len(keys) == 1]
    others = others or [key for key in keys if key not in (*KEYS, "label", "classes")]
    if len(others) != 1:
        raise UsageError(f"it has no `{asked}`, only {listed(keys, 8)}. Give the outputs that name.")
    [key] = others
    # People call any outputs predictions, and a model's last layer its logits, even if that is a softmax.
    if key in FORMS and key != "predictions" and (key != "logits" or asked == "predictions"):
        raise UsageError(f"it has no `{asked}`, but `{key}`. Leave --outputs out, or rename the array.")
    return key


def from_arrays(
    arrays: Mapping[str, Any],
    name: str = "arrays",
    n_classes: int | None = None,
    columns: OutputColumns | None = None,
) -> Replicas:
    """Replicas from arrays with the names in KEYS.

    `n_classes` is the user's `--classes`, and `columns` are those of a table that held the outputs.
    """
    forms, targets = [key for key in FORMS if key in arrays], {"truth", "labels"} & arrays.keys()
    if len(targets) != 1 or len(forms) != 1:
        raise UsageError(
            "Needs `labels` or `truth`, and exactly one of `logits`, `probabilities`, `log_probabilities`, "
            f"`predictions` and `spins`; found {sorted(arrays)}."
        )
    [form], [target] = forms, targets
    read = with_truth if target == "truth" and form != "predictions" else with_labels
    found = read(arrays[target], form, arrays[form], n_classes)
    if n_classes not in (None, found.n_classes):
        raise UsageError(f"--classes is {n_classes}, but `{form}` is for {found.n_classes} classes.")
    doubts = refuse_other_form(form, found)
    if found.sorted_names or (columns and columns.assumed):
        refuse_other_order(form, found)

    count, training = len(found.outputs), _training(arrays, found.labels)
    seeds = _seeds(arrays.get("seeds", np.arange(count)), count)
    warnings = [*training.pop("warnings", ()), *doubts, *found.warnings]
    if len(np.unique(seeds)) < count:
        warnings.append(
            "`seeds` has repeats. Copies of one replica are not independent, and shrink every gap."
        )
    return Replicas(
        name,
        seeds,
        found.labels,
        found.n_classes,
        found.outputs.__getitem__,
        form=form,
        history=_history(arrays, count),
        groups=checked_groups(arrays["groups"], len(found.labels)) if "groups" in arrays else None,
        thresholds=thresholds_of(arrays, found.labels, training.get("unseen")),
        notes=tuple(found.notes),
        warnings=tuple(warnings),
        **training,
    )
