"""LayerNorm. Its gain and shift are folded into the linear layer that follows, once for all inputs."""

from pgmech.training.simd.extension import inline, kernel
from pgmech.training.simd.layout import GROUP, LANES, Linear, Sizes
from pgmech.training.simd.vectors import (
    Pointer,
    Vector,
    as_group,
    as_vector,
    fma,
    group,
    number,
    set_number,
    sqrt,
    sum_lanes,
    sum_vectors,
)

EPSILON = 1e-5


@kernel
def norm(sizes: Sizes, x: Pointer, y: Pointer, scales: Pointer) -> None:
    """y = (x − mean) · scale, with scale = 1 / √(variance + ε), at every position."""
    share, whole = as_vector(1 / sizes.true_width), sizes.true_width // GROUP * GROUP
    for t in range(sizes.length):
        given, result, sums = x + t * sizes.width, y + t * sizes.width, as_group(0.0)
        for c in range(0, sizes.width, GROUP):
            sums = sums + group(given, c)
        mean, sums = sum_vectors(sums) * share, as_group(0.0)
        for c in range(0, whole, GROUP):
            sums = fma(group(given, c) - mean, group(given, c) - mean, sums)
        squares = sum_vectors(sums)
        for c in range(whole, sizes.true_width):  # The padding's zeros would count here.
            squares = fma(given[c] - mean, given[c] - mean, squares)
        # Adding 0 · squares makes an overflow NaN. It would otherwise pass for a scale of 0.
        scales[t] = scale = fma(squares, 0.0, 1.0 / sqrt(fma(squares, share, EPSILON)))
        for c in range(0, sizes.width, GROUP):
            result[c] = (group(given, c) - mean) * scale


@inline
def norm_back(sizes: Sizes, y: Pointer, scale: Vector, d_y: Pointer, d_x: Pointer) -> None:
    """d_x += scale · (d_y − mean(d_y) − y · mean(d_y · y)), at one position."""
    share, sums, products = as_vector(-1 / sizes.true_width), as_group(0.0), as_group(0.0)
    for c in range(0, sizes.width, GROUP):
        sums = sums + group(d_y, c)
    for c in range(0, sizes.width, GROUP):
        products = fma(group(d_y, c), group(y, c), products)
    mean, along = sum_vectors(sums) * share, sum_vectors(products) * share
    for c in range(0, sizes.width, GROUP):
        d_x[c] = fma(fma(group(y, c), along, group(d_y, c) + mean), scale, group(d_x, c))


@kernel
def fold(layer: Linear, weights: Pointer, folded: Pointer) -> None:
    """W (gain · y + shift) + b = W' y + b', with W' = W · gain and b' = W shift + b."""
    for o in range(layer.n_out):
        shifted = as_vector(0.0)
        for panel in range(layer.n_in // LANES):
            row = layer.matrix + panel * layer.n_out + o
            folded[row] = weights[row] * weights[layer.norm_gain + panel]
            shifted = fma(weights[row], weights[layer.norm_shift + panel], shifted)
        set_number(folded + layer.bias, o, number(weights + layer.bias, o) + sum_lanes(shifted))


@kernel
def fold_back(layer: Linear, weights: Pointer, gradient: Pointer) -> None:
    """Turn the gradient by W' and b' into that by W, b, gain and shift, in place."""
    for panel in range(layer.n_in // LANES):
        gain, shift = weights[layer.norm_gain + panel], weights[layer.norm_shift + panel]
        d_gain = d_shift = as_vector(0.0)
        for o in range(layer.n_out):
            row, d_bias = layer.matrix + panel * layer.n_out + o, number(gradient + layer.bias, o)
            d_gain, d_shift = fma(weights[row], gradient[row], d_gain), fma(weights[row], d_bias, d_shift)
            gradient[row] = fma(gradient[row], gain, d_bias * shift)
        gradient[layer.norm_gain + panel], gradient[layer.norm_shift + panel] = d_gain, d_shift
