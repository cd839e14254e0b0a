"""What geometry takes as input, and how it is built from a user's arrays, with every check on them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pgmech.errors import UsageError
from pgmech.observables.classes import CLASSES
from pgmech.observables.retreats import endpoint_class, endpoint_only_class
from pgmech.observables.spins import soft_spins
from pgmech.spec import Spec
from pgmech.stats.estimate import Array, Indices, Mask, Undefined
from pgmech.tasks.prefix_parity import MAX_LENGTH, MIN_LENGTH, TASKS, Bits, PrefixParity
from pgmech.thresholds import Thresholds

# For each form of output: its lowest and highest value, and the function that turns it into spins.
OUTPUTS: dict[str, tuple[float, float, Callable[[Array], Array]]] = {
    "spins": (-1, 1, lambda spins: spins),
    "logits": (-np.inf, np.inf, soft_spins),
    "probabilities": (0, 1, lambda probabilities: 1 - 2 * probabilities),
}
EXTRAS = ("block_acc", "heldout_block_acc", "epochs", "train_acc", "seeds", "unseen", "train_inputs", "task")
KEYS = ("truth", *OUTPUTS, *EXTRAS)

# How far a value may lie outside its range, to allow for rounding in single precision.
SLACK = 1e-6


@dataclass(frozen=True)
class AccuracyHistory:
    """The accuracy curves by which replicas are put into classes (Sec. 4.2, Apps. A.2 and C.1).

    Each is `[replica, evaluation]`, and ends at the observation epoch: the one whose outputs are analysed.
    """

    epochs: Array
    block_acc: Array
    heldout_block_acc: Array | None = None
    train_acc: Array | None = None  # [replica]: bit accuracy on the training set at the observation epoch.

    def until(self, epoch: float) -> "AccuracyHistory":
        """The block accuracies alone, as they stood at an earlier epoch."""
        kept = self.epochs <= epoch
        return AccuracyHistory(self.epochs[kept], self.block_acc[:, kept])

    def members(self, name: str, thresholds: Thresholds) -> Mask:
        """Which replicas belong to a class."""
        if name == "memorization":
            if self.train_acc is None:
                raise Undefined("memorization needs train_acc, each replica's final training accuracy")
            # Prefer held-out inputs: on the others, recalling a training input looks like generalizing.
            curves = self.block_acc if self.heldout_block_acc is None else self.heldout_block_acc
            return np.asarray((self.train_acc == 1) & (curves.max(1) < thresholds.reach))
        classify = endpoint_only_class if name.startswith("endpoint-") else endpoint_class
        wanted = name.removeprefix("endpoint-")
        return np.array([classify(curve, thresholds) == wanted for curve in self.block_acc])

    def counts(self, thresholds: Thresholds) -> dict[str, int]:
        """How many replicas are in each of Table C1's five classes. Every replica is in exactly one."""
        classes = [endpoint_class(curve, thresholds) for curve in self.block_acc]
        return {name: classes.count(name) for name in CLASSES}


@dataclass(frozen=True)
class Replicas:
    """The outputs of several replicas on common inputs, and whatever is known of their training."""

    name: str
    seeds: Indices
    truth: Array  # Spins [input, position].
    spins: Callable[[Indices], Array]  # Computes the outputs of the given replicas, on demand.
    inputs: str = "given"
    history: AccuracyHistory | None = None
    unseen: Mask | None = None  # [input]: absent from the training set.
    task: PrefixParity | None = None
    train_inputs: Bits | None = None
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()  # Signs that the data may not be what the user meant.


def _without_torch(value: Any) -> Any:
    """NumPy can't read a tensor that is on a GPU, requires gradients, or has a type such as bfloat16."""
    if isinstance(value, list | tuple) and value and hasattr(value[0], "detach"):
        return list(map(_without_torch, value))
    if not hasattr(value, "detach"):
        return value
    tensor = value.detach().cpu()
    return tensor.float() if tensor.is_floating_point() and tensor.element_size() < 4 else tensor


def numbers(key: str, value: Any, low: float = -np.inf, high: float = np.inf) -> NDArray[Any]:
    """`value` as an array of real numbers from `low` to `high`. An error names it as `key`."""
    try:
        array = np.asarray(_without_torch(value))
    except (ValueError, TypeError, RuntimeError) as error:
        raise UsageError(f"`{key}` is not a rectangular array of numbers: {error}") from error
    if array.dtype.kind not in "biuf" or not array.size:
        raise UsageError(
            f"`{key}` must hold real numbers; it has type {array.dtype} and shape {array.shape}."
        )
    least, most = float(array.min()), float(array.max())
    if np.isnan(least):
        where = np.argwhere(np.isnan(array))[0].tolist()
        raise UsageError(
            f"`{key}` has a NaN at index {where}. Leave out the replicas or inputs that have one."
        )
    if least < low - SLACK or most > high + SLACK:
        hint = " Give raw scores as `logits`." if key in OUTPUTS else ""
        raise UsageError(
            f"`{key}` must lie from {low:g} to {high:g}, but runs from {least:g} to {most:g}.{hint}"
        )
    return array


def _shaped(key: str, array: NDArray[Any], **axes: int | None) -> NDArray[Any]:
    """Return the array, after checking that its axes have these lengths. None allows any length."""
    sizes = zip(array.shape, axes.values(), strict=False)
    if array.ndim != len(axes) or any(wanted not in (None, size) for size, wanted in sizes):
        expected = ", ".join(name if size is None else f"{name}={size}" for name, size in axes.items())
        raise UsageError(f"`{key}` must have the axes [{expected}], but its shape is {array.shape}.")
    return array


def _bits(key: str, value: Any, **axes: int | None) -> Bits:
    array = _shaped(key, numbers(key, value), **axes)
    if not np.isin(array, (0, 1)).all():
        raise UsageError(f"`{key}` must hold only 0 and 1.")
    return array.astype(np.uint8)


def _truth(value: Any) -> Array:
    truth = numbers("truth", value)
    if truth.ndim not in (1, 2):
        raise UsageError(f"`truth` must be [input, position] or [input], but its shape is {truth.shape}.")
    # An array of all ones could be either. It is read as spins, unless its type is boolean or unsigned.
    if truth.dtype.kind not in "bu" and np.isin(truth, (-1, 1)).all():
        return truth.astype(np.float64)
    if np.isin(truth, (0, 1)).all():
        return 1 - 2 * truth.astype(np.float64)
    raise UsageError(f"`truth` must be all ±1 or all 0/1, but it holds {np.unique(truth)[:5].tolist()}.")


def _history(arrays: Mapping[str, Any], count: int) -> AccuracyHistory | None:
    if "block_acc" not in arrays:
        return None

    def accuracies(key: str, **axes: int | None) -> Array:
        array = _shaped(key, numbers(key, arrays[key], 0, 1), replica=count, **axes)
        # Convert through text: cast directly, a single-precision 0.9 would fall below a threshold of 0.9.
        return (array.astype(str) if array.dtype in (np.float16, np.float32) else array).astype(np.float64)

    block_acc = accuracies("block_acc", epoch=None)
    length = block_acc.shape[1]
    epochs = _shaped("epochs", numbers("epochs", arrays.get("epochs", np.arange(length) + 1)), epoch=length)
    if not np.isfinite(epochs).all() or (epochs[1:] <= epochs[:-1]).any():
        raise UsageError("`epochs` must increase from each column of `block_acc` to the next.")
    return AccuracyHistory(
        epochs.astype(np.float64),
        block_acc,
        accuracies("heldout_block_acc", epoch=length) if "heldout_block_acc" in arrays else None,
        accuracies("train_acc") if "train_acc" in arrays else None,
    )


def _seeds(value: Any, count: int) -> Indices:
    seeds = _shaped("seeds", numbers("seeds", value, -(2**62), 2**62), replica=count)
    if (seeds != seeds.astype(np.intp)).any():
        raise UsageError("`seeds` must be whole numbers.")
    return seeds.astype(np.intp)


def _training(arrays: Mapping[str, Any], truth: Array) -> dict[str, Any]:
    """What is known of the training set, as fields of `Replicas`."""
    given = {"unseen": _bits("unseen", arrays["unseen"], input=len(truth)) == 1} if "unseen" in arrays else {}
    if "train_inputs" not in arrays:
        return given
    name, length, signs = str(arrays.get("task", Spec.task)), truth.shape[1], truth.astype(np.int8)
    task = TASKS[name](length) if name in TASKS and MIN_LENGTH <= length <= MAX_LENGTH else None
    if task is None or (task.truth(task.inputs_of(signs)) != signs).any():
        ignored = (
            f"`train_inputs` is ignored: `truth` is not of the task {' or '.join(TASKS)}. Give `unseen`."
        )
        return given or {"warnings": (ignored,)}
    train = _bits("train_inputs", arrays["train_inputs"], input=None, bit=task.n_bits)
    unseen = ~np.isin(task.index(task.inputs_of(signs)), task.index(train))
    return {"unseen": unseen, "task": task, "train_inputs": train} | given


def from_arrays(arrays: Mapping[str, Any], name: str = "arrays") -> Replicas:
    """Replicas from the arrays of a prediction file. A logit or probability is for bit 1, spin −1."""
    forms = [form for form in OUTPUTS if form in arrays]
    if "truth" not in arrays or len(forms) != 1:
        raise UsageError(
            f"Needs `truth` and exactly one of `spins`, `logits` and `probabilities`; found {sorted(arrays)}."
        )
    form, truth = forms[0], _truth(arrays["truth"])
    low, high, to_spins = OUTPUTS[form]
    outputs = numbers(form, arrays[form], low, high)
    if truth.ndim == 1 and outputs.ndim == 2:
        outputs = _shaped(form, outputs, replica=None, input=len(truth))[:, :, None]
    truth = truth.reshape(len(truth), -1)
    _shaped(form, outputs, replica=None, input=len(truth), position=truth.shape[1])

    def spins(replicas: Indices) -> Array:
        converted = np.empty((len(replicas), *truth.shape))
        for row, replica in zip(converted, replicas, strict=True):
            row[:] = to_spins(outputs[replica].astype(np.float64).clip(low, high))
        return converted

    count, training = len(outputs), _training(arrays, truth)
    seeds = _seeds(arrays.get("seeds", np.arange(count)), count)
    warnings = list(training.pop("warnings", ()))
    if low < 0 and outputs.min() >= 0 and outputs.max() <= 1 and truth.min() < truth.max():
        warnings.append(
            f"`{form}` lies within 0 and 1. If these are probabilities or bits, name them `probabilities`."
        )
    if len(np.unique(seeds)) < count:
        warnings.append(
            "`seeds` has repeats. Copies of one replica are not independent, and shrink every gap."
        )
    history = _history(arrays, count)
    return Replicas(name, seeds, truth, spins, history=history, warnings=tuple(warnings), **training)
