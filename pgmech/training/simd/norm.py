"""LayerNorm. Its gain and shift are folded into the linear layer that follows, once for all inputs."""

from pgmech.training.simd.layout import LANES, Linear
from pgmech.training.simd.vectors import (
    Pointer,
    Vector,
    fma,
    inline,
    kernel,
    negative,
    number,
    set_number,
    splat,
    sqrt,
    total,
)

EPSILON = 1e-5


@inline
def norm(width: int, x: Pointer, y: Pointer) -> Vector:
    """y = (x − mean) · scale at one position. Returns the scale, 1 / √(variance + ε)."""
    mean = variance = splat(0.0)
    for c in range(width):
        mean = mean + x[c]
    mean = mean / width
    for c in range(width):
        variance = fma(x[c] - mean, x[c] - mean, variance)
    # Adding 0 · variance makes an overflow NaN. It would otherwise pass for a scale of 0.
    scale = fma(variance, 0.0, 1.0 / sqrt(variance / width + EPSILON))
    for c in range(width):
        y[c] = (x[c] - mean) * scale
    return scale


@inline
def norm_back(width: int, y: Pointer, scale: Vector, d_y: Pointer, d_x: Pointer) -> None:
    """d_x += scale · (d_y − mean(d_y) − y · mean(d_y · y))."""
    mean = along = splat(0.0)
    for c in range(width):
        mean, along = mean + d_y[c], fma(d_y[c], y[c], along)
    mean, along = mean / width, negative(along / width)
    for c in range(width):
        d_x[c] = fma(fma(y[c], along, d_y[c] - mean), scale, d_x[c])


@kernel
def fold(layer: Linear, weights: Pointer, folded: Pointer) -> None:
    """W (gain · y + shift) + b = W' y + b', with W' = W · gain and b' = W shift + b."""
    for o in range(layer.n_out):
        shifted = splat(0.0)
        for panel in range(layer.n_in // LANES):
            row = layer.matrix + panel * layer.n_out + o
            folded[row] = weights[row] * weights[layer.norm_gain + panel]
            shifted = fma(weights[row], weights[layer.norm_shift + panel], shifted)
        set_number(folded + layer.bias, o, number(weights + layer.bias, o) + total(shifted))


@kernel
def fold_back(layer: Linear, weights: Pointer, gradient: Pointer) -> None:
    """Turn the gradient by W' and b' into that by W, b, gain and shift, in place."""
    for panel in range(layer.n_in // LANES):
        gain, shift = weights[layer.norm_gain + panel], weights[layer.norm_shift + panel]
        d_gain = d_shift = splat(0.0)
        for o in range(layer.n_out):
            row, d_bias = layer.matrix + panel * layer.n_out + o, number(gradient + layer.bias, o)
            d_gain, d_shift = fma(weights[row], gradient[row], d_gain), fma(weights[row], d_bias, d_shift)
            gradient[row] = fma(gradient[row], gain, d_bias * shift)
        gradient[layer.norm_gain + panel], gradient[layer.norm_shift + panel] = d_gain, d_shift
