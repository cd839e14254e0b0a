"""What geometry takes as input."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pgmech.analyses.geometry.maths.outputs import Outputs, convert
from pgmech.errors import UsageError
from pgmech.observables.classes import CLASSES
from pgmech.observables.judging import usual_thresholds
from pgmech.observables.retreats import endpoint_class, endpoint_only_class
from pgmech.stats.estimate import Array, Indices, Mask, Undefined
from pgmech.tasks.parities import Bits, Parities
from pgmech.text import counted
from pgmech.thresholds import CURVES, PAPER_THRESHOLDS, UNSEEN, Thresholds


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
        heldout = None if self.heldout_block_acc is None else self.heldout_block_acc[:, kept]
        return AccuracyHistory(self.epochs[kept], self.block_acc[:, kept], heldout)

    def judged(self, thresholds: Thresholds) -> Array:
        """The curves that the thresholds are about."""
        if thresholds.curve != UNSEEN:
            return self.block_acc
        if self.heldout_block_acc is None:
            raise Undefined("the classes are judged on unseen inputs, and need `heldout_block_acc`")
        return self.heldout_block_acc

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
        return np.array([classify(curve, thresholds) == wanted for curve in self.judged(thresholds)])

    def counts(self, thresholds: Thresholds) -> dict[str, int]:
        """How many replicas are in each of Table C1's five classes. Every replica is in exactly one."""
        classes = [endpoint_class(curve, thresholds) for curve in self.judged(thresholds)]
        return {name: classes.count(name) for name in CLASSES}


def thresholds_of(arrays: Mapping[str, Any], labels: NDArray[Any], unseen: Mask | None) -> Thresholds:
    """For a user's named arrays: their `reach`, `fall` and `judged_on`, over what their labels give."""
    reach, fall, curve, task = (
        np.ravel(arrays[key])[0] if key in arrays else None for key in ("reach", "fall", "judged_on", "task")
    )
    # Every string of two or more bits that starts with 0 is the prefix parity of some input.
    is_parity = labels.shape[1] > 1 and labels.max() < 2 and not labels[:, 0].any()
    if is_parity and (task == "prefix-parity" if task else "truth" in arrays):
        usual = PAPER_THRESHOLDS
    elif UNSEEN not in arrays:
        usual = usual_thresholds(labels)
    elif unseen is None or unseen.all():
        usual = replace(usual_thresholds(labels), curve=UNSEEN)
    else:
        usual = usual_thresholds(labels, unseen)
    if curve is not None and str(curve) not in CURVES:
        raise UsageError(f"`judged_on` must be {' or '.join(CURVES)}, not {str(curve)!r}.")
    return Thresholds.given(reach, fall).over(replace(usual, curve=str(curve or usual.curve)))


@dataclass(frozen=True)
class Replicas:
    """The outputs of several replicas on common inputs, and whatever is known of their training.

    `output_of(i)` gives the outputs of the replica `seeds[i]`, in any float type: `[input, position, class]`
    or, with two classes, also `[input, position]`, for class 1. It is called at most once for each replica,
    and only for those that are selected. If fetching many at once is faster, `prefetch` is told first which
    will be asked for.

    >>> labels, logits = np.array([[0], [2]]), np.array([[[9, 0, 0]], [[0, 9, 0]]])
    >>> replicas = Replicas("digits", np.array([3, 4]), labels, 3, lambda index: logits)
    >>> replicas.reading
    '2 replicas, 2 inputs, 3 classes, logits'
    >>> replicas.outputs(np.array([1])).answers.tolist()
    [[[0], [1]]]
    """

    name: str
    seeds: Indices
    labels: NDArray[Any]  # [input, position]: integers from 0 to `n_classes` − 1.
    n_classes: int
    output_of: Callable[[int], ArrayLike]
    _: KW_ONLY
    prefetch: Callable[[list[int]], None] | None = None
    form: str = "logits"  # Or probabilities, log_probabilities, spins, or predictions, which are classes.
    inputs: str = "given"  # Their name.
    history: AccuracyHistory | None = None
    unseen: Mask | None = None  # [input]: absent from the training set.
    groups: NDArray[Any] | None = None  # [input]: names or numbers, for `by_group`.
    thresholds: Thresholds = PAPER_THRESHOLDS  # For the classes, unless others are asked for.
    task: Parities | None = None
    train_inputs: Bits | None = None
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()  # Signs that the data may not be what the user meant.
    _fetched: dict[int, NDArray[Any]] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        labels = self.labels
        if labels.ndim != 2 or not labels.size or labels.min() < 0 or labels.max() >= self.n_classes:
            raise UsageError(
                f"{self.name}: the labels must be [input, position], from 0 to {self.n_classes - 1}."
            )

    @property
    def reading(self) -> str:
        """How the input was read."""
        n_inputs, n_positions = self.labels.shape
        positions = [counted(n_positions, "position")] if n_positions > 1 else []
        sizes = [counted(len(self.seeds), "replica"), counted(n_inputs, "input"), *positions]
        return ", ".join([*sizes, f"{self.n_classes:,} classes", self.form.replace("_", "-")])

    def outputs(self, chosen: Indices) -> Outputs:
        """The outputs of the replicas with these indices."""
        missing = [index for index in chosen.tolist() if index not in self._fetched]
        if missing and self.prefetch:
            self.prefetch(missing)
        for index in missing:
            self._fetched[index] = self._checked(index)
        given = [self._fetched[index] for index in chosen.tolist()]
        return convert(given, self.form, self.labels.astype(np.intp), self.n_classes)

    def _checked(self, index: int) -> NDArray[Any]:
        given, shape = np.asarray(self.output_of(index)), self.labels.shape
        single = given.shape == shape and (self.n_classes == 2 or self.form == "predictions")
        whose = f"{self.name}: the outputs of seed {self.seeds[index]}"
        if not single and given.shape != (*shape, self.n_classes):
            raise UsageError(f"{whose} have the shape {given.shape}, not {(*shape, self.n_classes)}.")
        if np.isnan(given.min()):
            raise UsageError(f"{whose} hold a NaN.")
        return given
