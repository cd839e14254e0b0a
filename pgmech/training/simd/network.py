"""The whole Transformer on one tile: up to 16 inputs, one in each lane. Python calls the entries here."""

import numpy as np
from numpy.typing import NDArray

from pgmech.task import CHANNELS
from pgmech.training.simd.block import attention, attention_back, feed_forward, feed_forward_back
from pgmech.training.simd.functions import cross_entropy
from pgmech.training.simd.layout import LANES, Layout
from pgmech.training.simd.linear import collect
from pgmech.training.simd.norm import fold, fold_back, norm, norm_back
from pgmech.training.simd.vectors import (
    Pointer,
    entry,
    fma,
    kernel,
    number,
    pointer,
    set_number,
    splat,
    total,
    transpose,
)

Floats = NDArray[np.float32]


@kernel
def _embed(layout: Layout, weights: Pointer, encoded: Pointer, count: int, work: Pointer) -> None:
    """Works with channels in the lanes, then transposes. Spare lanes repeat the last input."""
    sizes, layers, _, scratch = layout
    rows, panels = work + scratch.transposed, sizes.width // LANES
    for t in range(sizes.length):
        for panel in range(panels):
            for lane in range(LANES):
                first = (min(lane, count - 1) * sizes.length + t) * CHANNELS
                row = weights[layers.embedding_bias + panel]
                for c in range(CHANNELS):
                    row = fma(weights[layers.embedding + c * panels + panel], number(encoded, first + c), row)
                rows[lane] = row + weights[layers.positions + t * panels + panel]
            transpose(rows, work + (scratch.hidden + t * sizes.width + panel * LANES))


@kernel
def _embed_back(layout: Layout, encoded: Pointer, count: int, work: Pointer, gradient: Pointer) -> None:
    sizes, layers, _, scratch = layout
    rows, panels = work + scratch.transposed, sizes.width // LANES
    for t in range(sizes.length):
        for panel in range(panels):
            transpose(work + (scratch.d_hidden + t * sizes.width + panel * LANES), rows)
            for c in range(CHANNELS):
                d_column, at = splat(0.0), layers.embedding + c * panels + panel
                for lane in range(count):
                    d_column = fma(
                        rows[lane], number(encoded, (lane * sizes.length + t) * CHANNELS + c), d_column
                    )
                gradient[at] = gradient[at] + d_column
            d_position = splat(0.0)
            for lane in range(count):
                d_position = d_position + rows[lane]
            gradient[layers.positions + t * panels + panel] = d_position
            gradient[layers.embedding_bias + panel] = gradient[layers.embedding_bias + panel] + d_position


@kernel
def _read_out(layout: Layout, weights: Pointer, work: Pointer, logits: Pointer) -> None:
    """Leaves the last LayerNorm's result in place of the hidden state."""
    sizes, layers, _, scratch = layout
    for t in range(sizes.length):
        hidden = work + (scratch.hidden + t * sizes.width)
        work[scratch.readout_scale + t] = norm(sizes.true_width, hidden, hidden)
        logit = splat(number(weights + layers.readout.bias, 0))
        for c in range(sizes.true_width):
            logit = fma(hidden[c], number(weights + layers.readout.matrix, c), logit)
        logits[t] = logit


@kernel
def _read_out_back(
    layout: Layout, weights: Pointer, work: Pointer, d_logits: Pointer, gradient: Pointer
) -> None:
    sizes, layers, _, scratch = layout
    d_normed, d_matrix, d_bias = work + scratch.d_normed, work + scratch.d_bias, splat(0.0)
    for t in range(sizes.length):
        normed, d_hidden = (
            work + (scratch.hidden + t * sizes.width),
            work + (scratch.d_hidden + t * sizes.width),
        )
        d_bias = d_bias + d_logits[t]
        for c in range(sizes.true_width):
            d_matrix[c] = fma(d_logits[t], normed[c], d_matrix[c])
            d_normed[c], d_hidden[c] = d_logits[t] * number(weights + layers.readout.matrix, c), 0.0
        norm_back(sizes.true_width, normed, work[scratch.readout_scale + t], d_normed, d_hidden)
    collect(d_matrix, sizes.true_width, gradient + layers.readout.matrix)
    set_number(gradient + layers.readout.bias, 0, total(d_bias))


@entry
def forward(layout: Layout, folded: Floats, encoded: Floats, memory: Floats, record: bool) -> None:
    """Leaves the logits in `memory`. Unless it is to `record` for `backward`, all blocks share one tape."""
    sizes, layers, saved, scratch = layout
    weights, work = pointer(folded), pointer(memory)
    _embed(layout, weights, pointer(encoded), len(encoded), work)
    for block in range(sizes.depth):
        own, tape = (
            weights + (layers.blocks + block * layers.block_size),
            work + (scratch.size + record * block * saved.size),
        )
        attention(layout, own, tape, work)
        feed_forward(layout, own, tape, work)
    _read_out(layout, weights, work, work + scratch.logits)


@entry
def backward(
    layout: Layout, folded: Floats, encoded: Floats, targets: Floats, memory: Floats, result: Floats
) -> float:
    """After `forward`: the tile's summed loss, and in `result` its gradient by the folded weights."""
    sizes, layers, saved, scratch = layout
    weights, work, gradient = pointer(folded), pointer(memory), pointer(result)
    logits, lanes, count, loss = work + scratch.logits, work + scratch.transposed, len(encoded), splat(0.0)
    wanted, used = lanes, lanes + 1
    for t in range(sizes.length):
        for lane in range(LANES):
            set_number(wanted, lane, targets[min(lane, count - 1), t])
            set_number(used, lane, lane < count)
        value, slope = cross_entropy(logits[t], wanted[0])
        loss, logits[t] = fma(value, used[0], loss), slope * used[0]
    for k in range(layers.size):
        gradient[k] = 0.0
    _read_out_back(layout, weights, work, logits, gradient)
    for block in range(sizes.depth - 1, -1, -1):
        own, tape = layers.blocks + block * layers.block_size, work + (scratch.size + block * saved.size)
        feed_forward_back(layout, weights + own, tape, work, gradient + own)
        attention_back(layout, weights + own, tape, work, gradient + own)
    _embed_back(layout, pointer(encoded), count, work, gradient)
    return total(loss)  # type: ignore[no-any-return]


@entry
def fold_norms(layout: Layout, packed: Floats, folded: Floats) -> None:
    """Fold each LayerNorm into the layer after it. `folded` starts as a copy of `packed`."""
    layers, weights, result = layout.weights, pointer(packed), pointer(folded)
    fold(layers.readout, weights, result)
    for own in range(layers.blocks, layers.size, layers.block_size):
        fold(layers.qkv, weights + own, result + own)
        fold(layers.up, weights + own, result + own)


@entry
def fold_norms_back(layout: Layout, packed: Floats, result: Floats) -> None:
    layers, weights, gradient = layout.weights, pointer(packed), pointer(result)
    fold_back(layers.readout, weights, gradient)
    for own in range(layers.blocks, layers.size, layers.block_size):
        fold_back(layers.qkv, weights + own, gradient + own)
        fold_back(layers.up, weights + own, gradient + own)
