"""From logits to the paper's soft spins."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray


def soft_spins(logits: ArrayLike) -> NDArray[np.float64]:
    """Eq. 14, in float64. A positive logit favours bit 1, which is spin −1."""
    return -np.tanh(np.asarray(logits, np.float64) / 2)


def class_spins(logits: NDArray[Any]) -> NDArray[np.float64]:
    """Spins `[row, position]` from logits `[input, position, class]`, or `[input, position]` for two classes.

    An input has a row K (p − 1/K)/√(K − 1) for each of its K classes. The mean over rows of a product of two
    such arrays is then the overlap (K p·p′ − 1)/(K − 1), so all that holds for spins holds for them.
    """
    if logits.ndim == 2:
        return soft_spins(logits)
    count, odds = logits.shape[2], np.exp(logits.astype(np.float64) - logits.max(2, keepdims=True))
    spins = (count * odds / odds.sum(2, keepdims=True) - 1) / np.sqrt(count - 1)
    return np.asarray(spins.swapaxes(1, 2).reshape(-1, logits.shape[1]))
