"""Elementary functions from exactly rounded operations alone: a system's own differ in their last bits.

These are long chains of dependent steps. GELU's loops start the next vector's chain before they finish this
one's, which keeps the processor busy, and so read one vector past their end.
"""

import math

from pgmech.training.simd import vectors as v
from pgmech.training.simd.extension import inline
from pgmech.training.simd.vectors import Pointer, Vector, fma

LOG2_E = 1.4426950408889634
# No exponential is taken below 2**_FLOOR, which is 4e-15. Saturated networks would otherwise fill the
# backward pass with denormals: slow on many processors, and flushed differently by x86 and Arm.
_FLOOR = -48.0
# Adding this rounds a float32 to a whole number, and leaves that in its lowest bits.
_ROUNDER = 1.5 * 2**23

# An exponent as n + _ROUNDER and r, with n whole and |r| ≤ 1/2.
Exponent = tuple[Vector, Vector]


@inline
def _exponent(x: Vector) -> Exponent:
    x = v.maximum(_FLOOR, x)
    whole = x + _ROUNDER
    return whole, x - (whole - _ROUNDER)


@inline
def _normal_exponent(x: Vector) -> Exponent:
    """The base-2 logarithm of exp(−x²/2)."""
    square = v.minimum(-2 * _FLOOR / LOG2_E, x * x)
    whole = fma(square, -LOG2_E / 2, _ROUNDER)
    return whole, fma(square, -LOG2_E / 2, _ROUNDER - whole)


@inline
def _power(exponent: Exponent, factor: float) -> Vector:
    """factor · 2**exponent. The series is a minimax fit, good to a relative 1e-7."""
    whole, r = exponent
    series = fma(fma(r, factor * 0.00132647365, factor * 0.00967151588), r, factor * 0.0555073375)
    series = fma(fma(fma(series, r, factor * 0.24022242), r, factor * 0.693146978), r, factor)
    return v.add_exponent(series, whole)


@inline
def _mills_ratio(x: Vector) -> Vector:
    """The normal tail beyond |x| over the density at x. A minimax fit that gives the tail to 6e-8."""
    size = v.absolute(x)
    above = fma(fma(size, 1.01747436, 5.39927575), size, 12.5214047)
    return above / fma(fma(size + 5.61314785, size, 12.279457), size, 9.99063432)


@inline
def exponentiate(count: int, x: Pointer, top: Vector) -> None:
    """Replace each x by 2**(x − top)."""
    for k in range(count):
        x[k] = _power(_exponent(x[k] - top), 1.0)


@inline
def gelu(count: int, x: Pointer, slope: Pointer, record: bool) -> None:
    """Replace each x by x Φ(x). To `record` is to leave its slope Φ(x) + x φ(x) in `slope`."""
    exponent, density = _normal_exponent(x[0]), slope
    for k in range(count):
        density[k] = _power(exponent, 1 / math.sqrt(2 * math.pi))
        exponent = _normal_exponent(x[k + 1])
    upcoming = _mills_ratio(x[0])
    for k in range(count):
        ratio, upcoming = upcoming, _mills_ratio(x[k + 1])
        cumulative = v.copysign(fma(v.negative(ratio), density[k], 0.5), x[k]) + 0.5
        x[k], derivative = x[k] * cumulative, fma(x[k], density[k], cumulative)
        if record:
            slope[k] = derivative


@inline
def cross_entropy(logit: Vector, target: Vector) -> tuple[Vector, Vector]:
    """Binary cross-entropy and its slope σ(logit) − target, neither losing digits when saturated."""
    odds = _power(_exponent(v.absolute(logit) * -LOG2_E), 1.0)
    # log(1 + odds) = 2 artanh(u), with u at most 1/3.
    u = odds / (odds + 2.0)
    w = u * u
    series = fma(fma(fma(fma(fma(fma(w, 1 / 13, 1 / 11), w, 1 / 9), w, 1 / 7), w, 1 / 5), w, 1 / 3), w, 1.0)
    error = (v.copysign(0.5, logit) + 0.5) - target
    return fma(u + u, series, error * logit), error - v.copysign(odds / (odds + 1.0), logit)
