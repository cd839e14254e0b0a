"""Fisher's z, the scale on which the error of a correlation hardly depends on its size."""

import math

import numpy as np
from numpy.typing import ArrayLike

from pgmech.stats.estimate import TOLERANCE, Array

Interval = tuple[float | None, float | None]


def to_fisher(correlations: ArrayLike, step: float = TOLERANCE) -> Array:
    """Ranks of a few values often agree perfectly, so z is kept finite by shrinking them by `step`."""
    return np.asarray(np.arctanh(np.multiply(correlations, 1 - step)))


def from_fisher(interval: Interval | None, step: float = TOLERANCE) -> Interval | None:
    """An interval of z as one of the correlation.

    >>> [round(end, 9) for end in from_fisher(tuple(to_fisher([-0.5, 1], 0.1)), 0.1)]
    [-0.5, 1.0]
    """
    if interval is None:
        return None
    low, high = (None if end is None else min(max(math.tanh(end) / (1 - step), -1), 1) for end in interval)
    return low, high
