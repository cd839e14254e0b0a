"""Elementary functions from exactly rounded operations alone: a system's own differ in their last bits."""

import math

from pgmech.training.simd.vectors import (
    Vector,
    absolute,
    add_exponent,
    copysign,
    fma,
    inline,
    maximum,
    minimum,
    negative,
)

LOG2_E = math.log2(math.e)
# No exponential is taken below 2**FLOOR, which is 4e-15. Saturated networks would otherwise fill the backward
# pass with denormals: slow on many processors, and flushed differently by x86 and Arm.
FLOOR = -48.0
_GELU_LIMIT = math.sqrt(-2 * FLOOR / LOG2_E)
_ROUNDER = 1.5 * 2**23


@inline
def exp2(x: Vector) -> Vector:
    """2**x for x from FLOOR to 0. The polynomial is the minimax fit on [−1/2, 1/2], good to 1e-7."""
    shifted = x + _ROUNDER
    r = x - (shifted - _ROUNDER)
    series = fma(fma(fma(r, 0.00132647365, 0.00967151588), r, 0.0555073375), r, 0.24022242)
    return add_exponent(fma(fma(series, r, 0.693146978), r, 1.0), shifted)


@inline
def gelu(x: Vector) -> tuple[Vector, Vector]:
    """x Φ(x) and its slope. The normal tail is Abramowitz and Stegun's 26.2.17, good to 8e-8."""
    size = minimum(_GELU_LIMIT, absolute(x))
    bell = exp2(size * size * (-0.5 * LOG2_E))
    t = 1.0 / fma(size, 0.2316419, 1.0)
    ratio = (
        fma(fma(fma(fma(t, 0.530702714, -0.726576013), t, 0.710706871), t, -0.142248368), t, 0.127414796) * t
    )
    value = fma(negative(size), ratio * bell, maximum(0.0, x))
    slope = copysign(fma(fma(size, 0.398942280, negative(ratio)), bell, 0.5), x) + 0.5
    return value, slope


@inline
def cross_entropy(logit: Vector, target: Vector) -> tuple[Vector, Vector]:
    """Binary cross-entropy and its slope σ(logit) − target, neither losing digits when saturated."""
    odds = exp2(maximum(FLOOR, absolute(logit) * -LOG2_E))
    # log(1 + odds) = 2 artanh(u), with u at most 1/3.
    u = odds / (odds + 2.0)
    v = u * u
    series = fma(fma(fma(fma(fma(fma(v, 1 / 13, 1 / 11), v, 1 / 9), v, 1 / 7), v, 1 / 5), v, 1 / 3), v, 1.0)
    error = (copysign(0.5, logit) + 0.5) - target
    return fma(u + u, series, error * logit), error - copysign(odds / (odds + 1.0), logit)
