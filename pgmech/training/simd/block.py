"""The two halves of a Transformer block (Sec. 2.3), each with its backward pass.

All that concerns one position is done before the next, while it is in the first-level cache.
"""

from pgmech.training.simd.attention import attend, attend_back
from pgmech.training.simd.extension import kernel
from pgmech.training.simd.functions import gelu
from pgmech.training.simd.layout import GROUP, Layout
from pgmech.training.simd.linear import collect, linear, linear_back, linear_gradient
from pgmech.training.simd.norm import norm, norm_back
from pgmech.training.simd.vectors import Pointer, group


@kernel
def attention(layout: Layout, weights: Pointer, tape: Pointer, work: Pointer) -> None:
    """hidden += out(attend(qkv(norm(hidden))))."""
    sizes, layers, saved, scratch = layout
    normed, qkv, mixed = tape + saved.attention_normed, tape + saved.qkv, tape + saved.mixed
    norm(sizes, work + scratch.hidden, normed, tape + saved.attention_scale)
    for t in range(sizes.length):
        for o in range(0, layers.qkv.n_out, GROUP):
            qkv[t * sizes.qkv_row + o] = linear(layers.qkv, weights, normed + t * sizes.width, o)
    attend(layout, tape)
    for t in range(sizes.length):
        hidden = work + (scratch.hidden + t * sizes.width)
        for o in range(0, sizes.width, GROUP):
            hidden[o] = linear(layers.out, weights, mixed + t * sizes.mixed_row, o) + group(hidden, o)


@kernel
def attention_back(layout: Layout, weights: Pointer, tape: Pointer, work: Pointer, gradient: Pointer) -> None:
    sizes, layers, saved, scratch = layout
    d_normed, d_bias, transposed = work + scratch.d_normed, work + scratch.d_bias, work + scratch.transposed
    for t in range(sizes.length):
        d_hidden = work + (scratch.d_hidden + t * sizes.width)
        mixed = tape + (saved.mixed + t * sizes.mixed_row)
        d_mixed = work + (scratch.d_mixed + t * sizes.mixed_row)
        for i in range(0, layers.out.n_in, GROUP):
            d_mixed[i] = linear_back(layers.out, weights, d_hidden, i)
        linear_gradient(layers.out, t, mixed, d_hidden, gradient, d_bias, transposed)
    collect(d_bias, layers.out.n_out, gradient + layers.out.bias)
    attend_back(layout, tape, work)
    for t in range(sizes.length):
        d_hidden = work + (scratch.d_hidden + t * sizes.width)
        normed = tape + (saved.attention_normed + t * sizes.width)
        d_qkv = work + (scratch.d_qkv + t * sizes.qkv_row)
        for i in range(0, sizes.width, GROUP):
            d_normed[i] = linear_back(layers.qkv, weights, d_qkv, i)
        linear_gradient(layers.qkv, t, normed, d_qkv, gradient, d_bias, transposed)
        norm_back(sizes, normed, tape[saved.attention_scale + t], d_normed, d_hidden)
    collect(d_bias, layers.qkv.n_out, gradient + layers.qkv.bias)


@kernel
def feed_forward(layout: Layout, weights: Pointer, tape: Pointer, work: Pointer, record: bool) -> None:
    """hidden += down(gelu(up(norm(hidden)))) (Eq. 37)."""
    sizes, layers, saved, scratch = layout
    norm(sizes, work + scratch.hidden, tape + saved.ffn_normed, tape + saved.ffn_scale)
    for t in range(sizes.length):
        hidden = work + (scratch.hidden + t * sizes.width)
        normed = tape + (saved.ffn_normed + t * sizes.width)
        row = t * sizes.ffn if record else 0
        activation = tape + (saved.activation + row)
        for unit in range(0, sizes.ffn, GROUP):
            activation[unit] = linear(layers.up, weights, normed, unit)
        gelu(sizes.ffn, activation, tape + (saved.slope + row), record)
        for o in range(0, sizes.width, GROUP):
            hidden[o] = linear(layers.down, weights, activation, o) + group(hidden, o)


@kernel
def feed_forward_back(
    layout: Layout, weights: Pointer, tape: Pointer, work: Pointer, gradient: Pointer
) -> None:
    sizes, layers, saved, scratch = layout
    d_up, d_normed, transposed = work + scratch.d_up, work + scratch.d_normed, work + scratch.transposed
    d_up_bias, d_down_bias = work + scratch.d_bias, work + scratch.d_other_bias
    for t in range(sizes.length):
        d_hidden = work + (scratch.d_hidden + t * sizes.width)
        normed = tape + (saved.ffn_normed + t * sizes.width)
        activation, slope = tape + (saved.activation + t * sizes.ffn), tape + (saved.slope + t * sizes.ffn)
        for unit in range(0, sizes.ffn, GROUP):
            d_up[unit] = linear_back(layers.down, weights, d_hidden, unit) * group(slope, unit)
        linear_gradient(layers.down, t, activation, d_hidden, gradient, d_down_bias, transposed)
        for i in range(0, sizes.width, GROUP):
            d_normed[i] = linear_back(layers.up, weights, d_up, i)
        linear_gradient(layers.up, t, normed, d_up, gradient, d_up_bias, transposed)
        norm_back(sizes, normed, tape[saved.ffn_scale + t], d_normed, d_hidden)
    collect(d_up_bias, layers.up.n_out, gradient + layers.up.bias)
    collect(d_down_bias, layers.down.n_out, gradient + layers.down.bias)
