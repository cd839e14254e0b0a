"""Linear readouts of the labels from hidden states, fitted on some inputs and scored on others."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from pgmech.errors import UsageError
from pgmech.models.networks import Block
from pgmech.probes.sites import hidden_states
from pgmech.probes.subject import Subject, array

Values = NDArray[np.float64]

MIN_INPUTS = 16
RIDGE = 1e-8  # Relative to the features' mean variance: enough to invert, too little to hide a direction.
MAX_COVARIANCE_BYTES = 2**29


@dataclass
class Readout:
    """A least-squares map from a stage's state to the label: to the bit for two classes, else to one-hot.

    The normal equations are summed chunk by chunk, so the hidden states are never all in memory. Arrays run
    position, width, class.
    """

    origin: Values  # A typical state, so that sums do not cancel.
    classes: int

    def __post_init__(self) -> None:
        self._count = 0
        self._sums: list[Values] = []

    def add(self, states: Values, labels: NDArray[np.integer]) -> None:
        features = (states - self.origin).swapaxes(0, 1)
        targets = labels.T[..., None] == (1 if self.classes == 2 else np.arange(self.classes))
        sums = [features.sum(1), targets.sum(1, float), features.mT @ targets, features.mT @ features]
        self._sums = [a + b for a, b in zip(self._sums, sums, strict=True)] if self._sums else sums
        self._count += len(states)

    def solve(self) -> None:
        mean, rate, cross, square = (total / self._count for total in self._sums)
        square -= mean[:, :, None] * mean[:, None]
        spread = np.einsum("pww->p", square) / mean.shape[1]
        square += (RIDGE * np.where(spread > 0, spread, 1))[:, None, None] * np.eye(mean.shape[1])
        self._weights = np.linalg.solve(square, cross - mean[:, :, None] * rate[:, None])
        self._biases = rate[:, None] - (mean + self.origin)[:, None] @ self._weights
        self._sums = []

    def answers(self, states: Values) -> NDArray[np.integer]:
        scores = (states.swapaxes(0, 1) @ self._weights + self._biases).swapaxes(0, 1)
        return np.asarray(scores[..., 0] > 0.5 if self.classes == 2 else scores.argmax(-1))


def halves(subject: Subject, seed: int) -> list[NDArray[np.intp]]:
    """The rows to fit and to score. Repeats are dropped, or a copy of a fitted input could be scored."""
    rows = subject.distinct_rows()
    if len(rows) < MIN_INPUTS:
        raise UsageError(f"The lens needs {MIN_INPUTS} distinct inputs, not {len(rows)}. Widen --inputs.")
    return np.array_split(np.random.default_rng(seed).permutation(rows), 2)


@torch.no_grad()
def fitted_readouts(subject: Subject, fitted: NDArray[np.intp]) -> tuple[dict[str, Readout], list[str]]:
    """Each stage's fitted readout, and notes on what limits them."""
    # Two sizes of batch, so that another axis can't pass for that of the inputs.
    first, other = (hidden_states(subject, subject.inputs[fitted[:size]]) for size in (1, 2))
    sizes = {name: 8 * state.shape[1] * state.shape[2] ** 2 for name, state in first.items() if name in other}
    if not sizes:
        raise UsageError(
            "The lens reads a module's children, and none gives a tensor with a row for each input."
        )
    wide: list[str] = []
    while sum(sizes.values()) > MAX_COVARIANCE_BYTES:
        wide.append(max(sizes, key=sizes.__getitem__))
        del sizes[wide[-1]]
        if subject.network or not sizes:
            raise UsageError("This model is too wide for the lens: stages × positions × width² exceeds 2²⁶.")
    readouts = {
        name: Readout(_answering(subject, first[name])[0], subject.require_classes("lens")) for name in sizes
    }
    for rows in subject.chunks(fitted):
        states = hidden_states(subject, subject.inputs[rows])
        for name, readout in readouts.items():
            readout.add(_answering(subject, states[name]), subject.labels_at(rows))
    for readout in readouts.values():
        readout.solve()

    width = max(first[name].shape[2] for name in readouts)
    notes = [f"Too wide to fit a readout to, and left out: {', '.join(wide)}."] if wide else []
    if len(fitted) < 10 * width:
        notes.append(
            f"Only {len(fitted)} inputs fit {width + 1} coefficients, so accuracies are underestimates."
        )
    return readouts, notes


@torch.no_grad()
def read_out(
    subject: Subject, readouts: dict[str, Readout], scored: NDArray[np.intp]
) -> tuple[Values, Values | None, list[Values]]:
    """The readouts' accuracy `[stage, position]` on these rows, and two things that only a `Network` has.

    Those are its own head's accuracy, applied early, and each block's mean attention `[head, query, key]`.
    """
    network = subject.network
    accuracy, head = np.zeros((2, len(readouts), subject.n_positions))
    attention: dict[int, Values] = {}
    for rows in subject.chunks(scored):
        labels, states = subject.labels_at(rows), hidden_states(subject, subject.inputs[rows])
        for index, (stage, readout) in enumerate(readouts.items()):
            hidden = states[stage]
            accuracy[index] += (readout.answers(_answering(subject, hidden)) == labels).sum(0)
            if network is None:
                continue
            head[index] += (subject.answers(network.readout(hidden)) == labels).sum(0)
            block = network.blocks[index] if index < len(network.blocks) else None  # The one that reads it.
            if isinstance(block, Block):
                maps, _ = block.attn.maps_and_values(block.norm_attn(hidden))
                attention[index] = attention.get(index, 0) + array(maps).sum(0) / len(scored)
    return accuracy / len(scored), head / len(scored) if network else None, list(attention.values())


def _answering(subject: Subject, state: torch.Tensor) -> Values:
    return array(subject.network.answering(state) if subject.network else state)
