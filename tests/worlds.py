"""What the calibration suite's worlds share: the sizes of ensembles, and how seeds may differ."""

import zlib

import numpy as np
import pytest

REPLICAS = (5, 10, 30)
SKEWS = {"normal": 0, "lognormal 0.5": 0.5, "lognormal 1": 1}  # The σ of the logarithm.
PROMISED = ("normal", "lognormal 0.5")

by_replicas = pytest.mark.parametrize("replicas", REPLICAS)
by_skew = pytest.mark.parametrize("skew", SKEWS)


def generator(*names):
    """A random stream that depends on the world's description alone."""
    return np.random.default_rng(zlib.crc32(repr(names).encode()))


def standard(skew, rng, shape):
    """Values with mean 0 and variance 1, from one of `SKEWS`."""
    sigma, normal = SKEWS[skew], rng.normal(size=shape)
    if not sigma:
        return normal
    return np.expm1(sigma * normal - sigma**2 / 2) / np.sqrt(np.expm1(sigma**2))
