"""Linear layers at one position. All three products are the same loop: vectors times single numbers."""

from pgmech.training.simd.layout import GROUP, LANES, Linear
from pgmech.training.simd.vectors import (
    Pointer,
    Vector,
    fma,
    inline,
    kernel,
    number,
    set_number,
    splat,
    total,
    transpose,
)

Group = tuple[Vector, Vector, Vector, Vector]


@inline
def zeros() -> Group:
    return splat(0.0), splat(0.0), splat(0.0), splat(0.0)


@inline
def put(target: Pointer, group: Group) -> None:
    target[0], target[1], target[2], target[3] = group


@inline
def plus(group: Group, x: Pointer) -> Group:
    return group[0] + x[0], group[1] + x[1], group[2] + x[2], group[3] + x[3]


@inline
def _product(sums: Group, x: Pointer, numbers: Pointer, first: int, by_sum: int, by_term: int) -> Group:
    """sums[j] + Σ_k x[k] · numbers[first + j · by_sum + k · by_term], over 16 terms."""
    a, b, c, d = sums
    for k in range(LANES):
        vector, at = x[k], first + k * by_term
        a = fma(vector, number(numbers, at), a)
        b = fma(vector, number(numbers, at + by_sum), b)
        c = fma(vector, number(numbers, at + 2 * by_sum), c)
        d = fma(vector, number(numbers, at + 3 * by_sum), d)
    return a, b, c, d


@inline
def linear(layer: Linear, weights: Pointer, x: Pointer, y: Pointer, residual: bool) -> None:
    """y = W x + b, or y += W x + b."""
    matrix, bias = weights + layer.matrix, weights + layer.bias
    for o in range(0, layer.n_out, GROUP):
        sums = (
            splat(number(bias, o)),
            splat(number(bias, o + 1)),
            splat(number(bias, o + 2)),
            splat(number(bias, o + 3)),
        )
        for panel in range(layer.n_in // LANES):
            sums = _product(sums, x + panel * LANES, matrix + (panel * layer.n_out + o), 0, LANES, 1)
        put(y + o, plus(sums, y + o) if residual else sums)


@inline
def linear_back(layer: Linear, weights: Pointer, d_y: Pointer, d_x: Pointer) -> None:
    """d_x = Wᵀ d_y."""
    for i in range(0, layer.n_in, GROUP):
        rows, sums = weights + (layer.matrix + i // LANES * layer.n_out), zeros()
        for o in range(0, layer.n_out, LANES):
            sums = _product(sums, d_y + o, rows + o, i % LANES, 1, LANES)
        put(d_x + i, sums)


@inline
def linear_gradient(
    layer: Linear, x: Pointer, d_y: Pointer, gradient: Pointer, d_bias: Pointer, transposed: Pointer
) -> None:
    """d_W += d_y xᵀ, summed over the lanes. With x transposed, that sum is an ordinary product."""
    for panel in range(layer.n_in // LANES):
        transpose(x + panel * LANES, transposed)
        rows = gradient + (layer.matrix + panel * layer.n_out)
        for o in range(0, layer.n_out, GROUP):
            put(rows + o, plus(_product(zeros(), transposed, d_y + o, 0, LANES, 1), rows + o))
            if panel == 0:
                put(d_bias + o, plus((d_y[o], d_y[o + 1], d_y[o + 2], d_y[o + 3]), d_bias + o))


@kernel
def collect(by_lane: Pointer, count: int, sums: Pointer) -> None:
    """Sum each of `count` vectors into one number, and clear it for its next use."""
    for k in range(count):
        set_number(sums, k, total(by_lane[k]))
        by_lane[k] = 0.0
