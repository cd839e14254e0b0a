"""From a network's outputs to the overlap of two answers: the paper's soft spins, and K classes."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pgmech.stats.estimate import Array


def soft_spins(logits: ArrayLike) -> Array:
    """Eq. 14, in float64. A positive logit favours bit 1, which is spin −1."""
    return -np.tanh(np.asarray(logits, np.float64) / 2)


def softmax(logits: NDArray[Any]) -> Array:
    """The probabilities, in float64, from a logit for each class along the last axis."""
    values = logits.astype(np.float64)
    values.clip(-1e300, 1e300, out=values)  # An infinite logit must not give ∞ − ∞.
    values -= values.max(-1, keepdims=True)
    np.exp(values, out=values)
    values /= values.sum(-1, keepdims=True)
    return values


def overlap(product: NDArray[Any], n_classes: int, norm: Array | float = 1.0) -> Array:
    """The overlap (K p·p′ − 1)/(K − 1) of two answers, whose probabilities have p·p′ = `product / norm`.

    It is 0 for a uniform guess and 1 for two certain answers that agree. With p′ the label it gives m, and
    with p′ = p it gives q_self. For two classes it is the product of the spins.

    >>> overlap(np.array([1, 0.25, 0]), 4).round(3).tolist()
    [1.0, 0.0, -0.333]
    """
    return np.asarray((n_classes * product / norm - 1) / (n_classes - 1))


def class_spins(logits: NDArray[Any]) -> Array:
    """Spins `[row, position]` from logits `[input, position, class]`, or `[input, position]` for two classes.

    An input has a row for each of its K classes: its overlap with that class, times √(K − 1). The mean over
    rows of a product of two such arrays is then their `overlap`, so all that holds for spins holds for them.
    """
    if logits.ndim == 2:
        return soft_spins(logits)
    _, n_positions, n_classes = logits.shape
    spins = overlap(softmax(logits), n_classes) * np.sqrt(n_classes - 1)
    return np.asarray(spins.swapaxes(1, 2).reshape(-1, n_positions))
