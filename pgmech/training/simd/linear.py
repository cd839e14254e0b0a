"""Linear layers at one position, a group of channels at a time."""

from pgmech.training.simd.extension import inline, kernel
from pgmech.training.simd.layout import GROUP, LANES, Linear
from pgmech.training.simd.vectors import (
    Group,
    Pointer,
    add_columns,
    add_rows,
    as_group,
    group,
    set_number,
    skip_numbers,
    spread,
    sum_lanes,
    transpose,
)


@inline
def linear(layer: Linear, weights: Pointer, x: Pointer, o: int) -> Group:
    """Outputs o to o + 3 of W x + b."""
    sums = spread(weights + layer.bias, o)
    for panel in range(layer.n_in // LANES):
        sums = add_rows(sums, x + panel * LANES, weights + (layer.matrix + panel * layer.n_out + o))
    return sums


@inline
def linear_back(layer: Linear, weights: Pointer, d_y: Pointer, i: int) -> Group:
    """Inputs i to i + 3 of d_x = Wᵀ d_y."""
    columns = skip_numbers(weights + (layer.matrix + i // LANES * layer.n_out), i % LANES)
    sums = as_group(0.0)
    for panel in range(layer.n_out // LANES):
        sums = add_columns(sums, d_y + panel * LANES, columns + panel * LANES)
    return sums


@inline
def linear_gradient(
    layer: Linear, t: int, x: Pointer, d_y: Pointer, gradient: Pointer, d_bias: Pointer, transposed: Pointer
) -> None:
    """d_W += d_y xᵀ, summed over the lanes. With x transposed, that sum is an ordinary product.

    The first position, `t` = 0, starts d_W anew.
    """
    for panel in range(layer.n_in // LANES):
        transpose(x + panel * LANES, transposed)
        rows = gradient + (layer.matrix + panel * layer.n_out)
        for o in range(0, layer.n_out, GROUP):
            rows[o] = add_rows(group(rows, o) if t else as_group(0.0), transposed, d_y + o)
            if panel == 0:
                d_bias[o] = group(d_bias, o) + group(d_y, o)


@kernel
def collect(by_lane: Pointer, count: int, sums: Pointer) -> None:
    """Sum each of `count` vectors into one number, and clear it for its next use."""
    for k in range(count):
        set_number(sums, k, sum_lanes(by_lane[k]))
        by_lane[k] = 0.0
