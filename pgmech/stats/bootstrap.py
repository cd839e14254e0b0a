"""The percentile bootstrap over replicas.

A resample is a row of weights, which count how often each replica was drawn. `scipy.stats.bootstrap` does
not serve, because it passes the statistic the drawn values. A mean over pairs could then not tell two
replicas from two copies of one, and every resample would copy a `[replica, replica]` matrix. With weights,
all resamples take one matrix product.
"""

from typing import Literal

import numpy as np

from pgmech.stats.estimate import Array


def bootstrap_weights(count: int, draws: int, seed: int) -> Array:
    """`[draw, replica]`: how often each of `count` replicas occurs in each resample.

    >>> bootstrap_weights(5, draws=3, seed=0).sum(1)
    array([5., 5., 5.])
    """
    return np.random.default_rng(seed).multinomial(count, np.full(count, 1 / count), draws).astype(np.float64)


def percentile_interval(values: Array, *, discrete: bool = False) -> tuple[float, float]:
    """The 95% interval from a statistic's value on each resample. NaN values are left out.

    With `discrete`, each end is one of the values, which may be infinite, and is never interpolated.
    """
    method: Literal["inverted_cdf", "linear"] = "inverted_cdf" if discrete else "linear"
    low, high = np.nanquantile(values, [0.025, 0.975], method=method)
    return float(low), float(high)
