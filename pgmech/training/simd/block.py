"""The two halves of a Transformer block (Sec. 2.3), each with its backward pass.

All that concerns one position is done before the next, while it is in the first-level cache.
"""

from pgmech.training.simd.attention import attend, attend_back
from pgmech.training.simd.functions import gelu
from pgmech.training.simd.layout import Layout
from pgmech.training.simd.linear import collect, linear, linear_back, linear_gradient
from pgmech.training.simd.norm import norm, norm_back
from pgmech.training.simd.vectors import Pointer, kernel


@kernel
def attention(layout: Layout, weights: Pointer, tape: Pointer, work: Pointer) -> None:
    """hidden += out(attend(qkv(norm(hidden))))."""
    sizes, layers, saved, scratch = layout
    hidden, qkv, mixed = work + scratch.hidden, tape + saved.qkv, tape + saved.mixed
    for t in range(sizes.length):
        normed = tape + (saved.attention_normed + t * sizes.width)
        tape[saved.attention_scale + t] = norm(sizes.true_width, hidden + t * sizes.width, normed)
        linear(layers.qkv, weights, normed, qkv + t * sizes.qkv_row, False)
    attend(sizes, qkv, tape + saved.maps, tape + saved.map_scale, mixed)
    for t in range(sizes.length):
        linear(layers.out, weights, mixed + t * sizes.mixed_row, hidden + t * sizes.width, True)


@kernel
def attention_back(layout: Layout, weights: Pointer, tape: Pointer, work: Pointer, gradient: Pointer) -> None:
    sizes, layers, saved, scratch = layout
    mixed, d_mixed, d_qkv = tape + saved.mixed, work + scratch.d_mixed, work + scratch.d_qkv
    d_normed, d_bias, transposed = work + scratch.d_normed, work + scratch.d_bias, work + scratch.transposed
    for t in range(sizes.length):
        d_hidden = work + (scratch.d_hidden + t * sizes.width)
        linear_back(layers.out, weights, d_hidden, d_mixed + t * sizes.mixed_row)
        linear_gradient(layers.out, mixed + t * sizes.mixed_row, d_hidden, gradient, d_bias, transposed)
    collect(d_bias, layers.out.n_out, gradient + layers.out.bias)
    maps, map_scale = tape + saved.maps, tape + saved.map_scale
    attend_back(sizes, tape + saved.qkv, maps, map_scale, mixed, d_mixed, work + scratch.d_scores, d_qkv)
    for t in range(sizes.length):
        normed = tape + (saved.attention_normed + t * sizes.width)
        d_hidden = work + (scratch.d_hidden + t * sizes.width)
        linear_back(layers.qkv, weights, d_qkv + t * sizes.qkv_row, d_normed)
        linear_gradient(layers.qkv, normed, d_qkv + t * sizes.qkv_row, gradient, d_bias, transposed)
        norm_back(sizes.true_width, normed, tape[saved.attention_scale + t], d_normed, d_hidden)
    collect(d_bias, layers.qkv.n_out, gradient + layers.qkv.bias)


@kernel
def feed_forward(layout: Layout, weights: Pointer, tape: Pointer, work: Pointer) -> None:
    """hidden += down(gelu(up(norm(hidden)))) (Eq. 37)."""
    sizes, layers, saved, scratch = layout
    for t in range(sizes.length):
        hidden, normed = (
            work + (scratch.hidden + t * sizes.width),
            tape + (saved.ffn_normed + t * sizes.width),
        )
        activation, slope = tape + (saved.activation + t * sizes.ffn), tape + (saved.slope + t * sizes.ffn)
        tape[saved.ffn_scale + t] = norm(sizes.true_width, hidden, normed)
        linear(layers.up, weights, normed, activation, False)
        for unit in range(sizes.ffn):
            activation[unit], slope[unit] = gelu(activation[unit])
        linear(layers.down, weights, activation, hidden, True)


@kernel
def feed_forward_back(
    layout: Layout, weights: Pointer, tape: Pointer, work: Pointer, gradient: Pointer
) -> None:
    sizes, layers, saved, scratch = layout
    d_activation, d_normed = work + scratch.d_activation, work + scratch.d_normed
    d_up_bias, d_down_bias, transposed = (
        work + scratch.d_bias,
        work + scratch.d_other_bias,
        work + scratch.transposed,
    )
    for t in range(sizes.length):
        d_hidden, normed = (
            work + (scratch.d_hidden + t * sizes.width),
            tape + (saved.ffn_normed + t * sizes.width),
        )
        activation, slope = tape + (saved.activation + t * sizes.ffn), tape + (saved.slope + t * sizes.ffn)
        linear_back(layers.down, weights, d_hidden, d_activation)
        linear_gradient(layers.down, activation, d_hidden, gradient, d_down_bias, transposed)
        for unit in range(sizes.ffn):
            d_activation[unit] = d_activation[unit] * slope[unit]
        linear_back(layers.up, weights, d_activation, d_normed)
        linear_gradient(layers.up, normed, d_activation, gradient, d_up_bias, transposed)
        norm_back(sizes.true_width, normed, tape[saved.ffn_scale + t], d_normed, d_hidden)
    collect(d_up_bias, layers.up.n_out, gradient + layers.up.bias)
    collect(d_down_bias, layers.down.n_out, gradient + layers.down.bias)
