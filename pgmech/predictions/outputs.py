"""The outputs of a set of replicas, for any number of classes K.

An output is a vector p of K probabilities, and two of them overlap by q = (K p·p′ − 1)/(K − 1). That product
is split in two. One part lies along the label, where the output's *alignment* is (K p[label] − 1)/(K − 1).
The other lies across it, and says how the remaining probability is shared among the wrong classes:

    q = alignment · alignment′ + K/(K − 1) Σ_wrong (p − mean_wrong p)(p′ − mean_wrong p′)

With two classes there is one wrong class, so the second part vanishes, and the alignment is the paper's
spin × truth.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from pgmech.observables.overlaps import Overlaps, overlap, overlaps_from_means, soft_spins, softmax
from pgmech.stats.estimate import Array, Indices, Mask

Selector = slice | Indices | Mask
_ALL = slice(None)
_BLOCK = 2**21  # So many probabilities are held in float64 at a time. The outputs keep their own type.

# From one number for each output, which is for class 1, to the spin p[0] − p[1].
_SPINS: dict[str, Callable[[Array], Array]] = {
    "spins": lambda spins: spins.clip(-1, 1),
    "logits": soft_spins,
    "probabilities": lambda probabilities: 1 - 2 * probabilities.clip(0, 1),
    "log_probabilities": lambda logs: 1 - 2 * np.exp(np.minimum(logs, 0)),
}


def _probabilities(scores: NDArray[Any], form: str) -> Array:
    """From a score for each class, along the last axis."""
    if form != "probabilities":
        return softmax(scores)
    values = scores.astype(np.float64)
    values /= values.sum(-1, keepdims=True)
    return values


def _moments(probabilities: Array) -> Array:
    """`Outputs.by_input` at one position, from `[replica, input, class]`."""
    count, _, n_classes = probabilities.shape
    squares, mean = np.einsum("rbk,rbk->b", probabilities, probabilities) / count, probabilities.mean(0)
    of_label = (mean**3).sum(1) - (mean**2).sum(1) ** 2
    return np.array([overlap(squares, n_classes), (n_classes / (n_classes - 1)) ** 2 * of_label])


class Across(NamedTuple):
    """The part of the overlaps that lies across the label, as means over inputs."""

    pairs: Array  # [replica, replica], also averaged over positions.
    own: Array  # [replica, position]: each replica with itself.
    with_all: Array  # [replica, position]: each replica with the sum of all, itself included.
    by_input: Array  # The two rows of `Outputs.by_input`, if there are scores for over two classes.


@dataclass(frozen=True)
class Outputs:
    """Build it with `convert`."""

    labels: Indices  # [input, position]
    n_classes: int
    alignment: Array  # [replica, input, position]
    answers: NDArray[Any]  # [replica, input, position]: the likeliest class, and of several the lowest.
    form: str
    scores: Sequence[NDArray[Any]]  # As given: each replica's [row, position, class], if they have classes.
    rows: Indices  # Each input's row in `scores`, which are too large to copy.

    def take(self, replicas: Selector = _ALL, inputs: Selector = _ALL, positions: slice = _ALL) -> "Outputs":
        kept = np.arange(len(self.scores))[replicas] if self.scores else ()
        return replace(
            self,
            labels=self.labels[inputs, positions],
            alignment=self.alignment[replicas][:, inputs, positions],
            answers=self.answers[replicas][:, inputs, positions],
            scores=[self.scores[replica][:, positions] for replica in kept],
            rows=self.rows[inputs],
        )

    def within(self, window: tuple[int, int]) -> "Outputs":
        """On the positions of a window, both ends included."""
        whole = window == (0, self.labels.shape[1] - 1)
        return self if whole else self.take(positions=slice(window[0], window[1] + 1))

    @cached_property
    def right(self) -> Mask:
        """Which outputs are right, as in Eq. 8."""
        return np.asarray(self.answers == self.labels)

    def wrong_together(self, position: int) -> tuple[Array, Array]:
        """For each pair, on how many inputs both are wrong, and on how many of those with the same answer."""
        wrong = ~self.right[:, :, position]
        marks = wrong.astype(np.float64)
        both = marks @ marks.T
        if self.n_classes == 2:
            return both, both
        replicas, inputs = np.nonzero(wrong)
        answers = self.answers[replicas, inputs, position].astype(np.intp)
        mistakes, columns = np.unique(inputs * self.n_classes + answers, return_inverse=True)
        made = sparse.csr_array((np.ones(len(columns)), (replicas, columns)), (len(wrong), len(mistakes)))
        return both, (made @ made.T).toarray()

    def _across_at(self, position: int, by_input: Array) -> Array:
        """The module's second term for each pair, summed over inputs. It adds its part to `by_input`."""
        count, n_wrong = len(self.alignment), self.n_classes - 1
        if not self.scores:  # For hard answers it is a matter of counting, whatever K is.
            both, alike = self.wrong_together(position)
            return (alike - both / n_wrong) * self.n_classes / n_wrong
        total, step = np.zeros((count, count)), max(1, _BLOCK // (count * self.n_classes))
        for start in range(0, len(self.rows), step):
            rows, labels = self.rows[start : start + step], self.labels[start : start + step, position]
            block = _probabilities(np.stack([one[rows, position] for one in self.scores]), self.form)
            by_input[:, start : start + step] += _moments(block) / self.labels.shape[1]
            at_label = (_ALL, np.arange(len(rows)), labels)
            block[at_label] = 0
            block -= block.sum(-1, keepdims=True) / n_wrong
            block[at_label] = 0
            flat = block.reshape(count, -1)
            total += flat @ flat.T
        return total * self.n_classes / n_wrong

    @cached_property
    def across(self) -> Across:
        count, n_inputs, n_positions = self.alignment.shape
        pairs, (own, with_all) = np.zeros((count, count)), np.zeros((2, count, n_positions))
        by_input = np.zeros((2, n_inputs))
        if self.n_classes == 2:
            return Across(pairs, own, with_all, by_input)
        for position in range(n_positions):
            matrix = self._across_at(position, by_input) / n_inputs
            pairs += matrix / n_positions
            own[:, position], with_all[:, position] = matrix.diagonal(), matrix.sum(1)
        return Across(pairs, own, with_all, by_input)

    @property
    def by_input(self) -> Array:
        """`[2, input]`: q_self, and the variance of m if the label were drawn from the mean probabilities.

        Both are means over positions. Hard answers are certain, so they have 1 and 0.
        """
        count, n_inputs, n_positions = self.alignment.shape
        if self.form == "predictions":
            return np.array([np.ones(n_inputs), np.zeros(n_inputs)])
        if self.n_classes > 2:
            return self.across.by_input
        along, squares = self.alignment, self.alignment.mean(0) ** 2
        q_self = np.einsum("rbj,rbj->b", along, along) / (count * n_positions)
        return np.array([q_self, (squares * (1 - squares)).mean(1)])

    def overlaps(self) -> Overlaps:
        along, n_inputs = self.alignment, len(self.labels)
        return overlaps_from_means(
            along.mean(1),
            np.einsum("rbj,rbj->rj", along, along) / n_inputs + self.across.own,
            np.einsum("rbj,bj->rj", along, along.sum(0)) / n_inputs + self.across.with_all,
            n_inputs,
        )


def _reduced(given: NDArray[Any], form: str, labels: Indices, n_classes: int) -> tuple[Array, NDArray[Any]]:
    """One replica's alignments and answers."""
    if given.ndim == 3:
        on_label = np.take_along_axis(_probabilities(given, form), labels[..., None], 2)[..., 0]
        return overlap(on_label, n_classes), given.argmax(2)
    if form == "predictions":
        return overlap(given == labels, n_classes), given
    spins = _SPINS[form](given.astype(np.float64))
    return spins * (1 - 2 * labels), spins < 0


def convert(given: Sequence[NDArray[Any]], form: str, labels: Indices, n_classes: int) -> Outputs:
    """From each replica's outputs, `[input, position]` or `[input, position, class]`, in one of the forms.

    >>> sure_and_unsure = [np.array([[[1.0, 0, 0]]]), np.array([[[0.5, 0.5, 0]]])]
    >>> found = convert(sure_and_unsure, "probabilities", np.array([[0]]), 3).overlaps()
    >>> found.m, found.q_self, found.q_cross
    (0.625, 0.625, 0.25)
    """
    alignment = np.empty((len(given), *labels.shape))
    answers = np.empty(alignment.shape, np.min_scalar_type(n_classes))
    for replica, one in enumerate(given):
        alignment[replica], answers[replica] = _reduced(one, form, labels, n_classes)
    scores = list(given) if given[0].ndim == 3 else []
    return Outputs(labels, n_classes, alignment, answers, form, scores, np.arange(len(labels)))
