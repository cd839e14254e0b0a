"""The observables of one replica on one set of inputs (Eqs. 8 to 11, 14 and 15), for K classes."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pgmech.data import encode, named_examples, unseen
from pgmech.observables.overlaps import overlap, soft_spins
from pgmech.spec import Spec

Weights = NDArray[np.float64]


class _Terms(NamedTuple):
    """Each is `[input, position]`."""

    correct: NDArray[np.bool_]
    loss: NDArray[np.float64]
    m: NDArray[np.float64]
    q_self: NDArray[np.float64]
    confidence: NDArray[np.float64]  # √q_self


def _of_one_logit(logits: NDArray[Any], labels: NDArray[Any]) -> _Terms:
    spins, truth = soft_spins(logits), 1 - 2 * labels.astype(np.int8)
    against = logits.astype(np.float64) * truth  # The logit of the wrong bit.
    loss = np.maximum(against, 0) + np.log1p(np.exp(-np.abs(against)))
    return _Terms(answers(logits) == labels, loss, spins * truth, spins * spins, np.abs(spins))


def _of_classes(logits: NDArray[Any], labels: NDArray[Any]) -> _Terms:
    """With K classes, m = (K p[label] − 1)/(K − 1) and q_self = (K p·p − 1)/(K − 1)."""
    count, shifted = logits.shape[-1], logits.astype(np.float64)
    shifted -= shifted.max(-1, keepdims=True)
    odds = np.exp(shifted)
    total = odds.sum(-1)
    loss = np.log(total) - np.take_along_axis(shifted, labels[..., None], -1)[..., 0]
    q_self = np.maximum(overlap(np.einsum("ipk,ipk->ip", odds, odds), count, total**2), 0)
    return _Terms(answers(logits) == labels, loss, overlap(np.exp(-loss), count), q_self, np.sqrt(q_self))


def answers(logits: NDArray[Any]) -> NDArray[Any]:
    """The predicted classes `[input, position]`. A tie goes to the lowest."""
    return np.asarray(logits > 0 if logits.ndim == 2 else logits.argmax(-1))


def scores(
    logits: NDArray[Any],
    labels: NDArray[Any],
    counts: Weights | None = None,
    unseen_counts: Weights | None = None,
) -> dict[str, Any]:
    """The observables, from logits `[input, position, class]` or, for class 1 of two, `[input, position]`.

    Each input stands for `counts` draws, of which `unseen_counts` lie outside the training set. Without any
    of those, the held-out scores are left out.
    """
    terms = (_of_one_logit if logits.ndim == 2 else _of_classes)(logits, labels)
    every = np.ones(len(labels)) if counts is None else counts
    whole = np.asarray(terms.correct.all(1))

    def mean(values: NDArray[Any], counts: Weights = every) -> Any:
        # Sum the integer counts before dividing, so that an accuracy of exactly 0.8 is not rounded below the
        # threshold.
        return np.einsum("i,i...->...", counts, values.astype(np.float64, copy=False)) / counts.sum()

    accuracy, m, q_self = mean(terms.correct), mean(terms.m), mean(terms.q_self)
    found = {
        "loss": mean(terms.loss).mean(),
        "bit_acc": accuracy.mean(),
        "block_acc": mean(whole),
        "m": m.mean(),
        "q_self": q_self.mean(),
        "delta_n": q_self.mean() - m.mean(),
        "uncertain_0.2": mean(terms.confidence < 0.2).mean(),
        "uncertain_0.5": mean(terms.confidence < 0.5).mean(),
        "acc_by_position": accuracy,
        "m_by_position": m,
        "q_self_by_position": q_self,
    }
    if unseen_counts is not None and unseen_counts.any():
        found["heldout_block_acc"] = mean(whole, unseen_counts)
        found["heldout_bit_acc"] = mean(terms.correct, unseen_counts).mean()
    return found


class InputSet:
    """A named set of examples. Each distinct one is computed once, and weighted by how often it was drawn."""

    def __init__(self, spec: Spec, name: str) -> None:
        examples = named_examples(spec, name)
        _, first, self.rows = np.unique(spec.problem.index(examples.inputs), True, True)
        if not np.array_equal(examples.labels[first][self.rows], examples.labels):  # Labels are random.
            _, first, self.rows = np.unique(np.column_stack([self.rows, examples.labels]), True, True, axis=0)
        distinct = examples[first]
        self.encoded, self.labels = encode(spec, distinct.inputs), distinct.labels
        self._counts = np.bincount(self.rows).astype(np.float64)
        self._unseen_counts = self._counts * unseen(spec, distinct.inputs)

    def scores(self, logits: NDArray[Any]) -> dict[str, Any]:
        """The observables, from the logits of `encoded`."""
        return scores(logits, self.labels, self._counts, self._unseen_counts)
