"""The whole Transformer, by tiles of up to 16 inputs, one in each lane.

`fields` is a flattened `Layout`, and `memory` is one thread's scratch followed by the blocks' tapes.
"""

import numpy as np
from numpy.typing import NDArray

from pgmech.training.simd.block import attention, attention_back, feed_forward, feed_forward_back
from pgmech.training.simd.ends import embed, embed_back, read_out, read_out_back, summed_loss
from pgmech.training.simd.extension import atomic_add, entry, paste, pointer, read_layout
from pgmech.training.simd.layout import DONE, INPUTS, LANES, WAITING, Layout
from pgmech.training.simd.norm import fold, fold_back
from pgmech.training.simd.vectors import Pointer, as_vector, number, sum_lanes

Floats = NDArray[np.float32]
Integers = NDArray[np.int64]
Places = NDArray[np.uint32]


@paste
def _forward(layout: Layout, weights: Pointer, encoded: Floats, work: Pointer, record: bool) -> None:
    """Unless it is to `record` for the backward pass, all blocks share one tape."""
    sizes, layers, saved, scratch = layout
    embed(layout, weights, pointer(encoded), len(encoded), work)
    for block in range(sizes.depth):
        own = layers.blocks + block * layers.block_size
        tape = work + (scratch.size + (block * saved.size if record else 0))
        attention(layout, weights + own, tape, work)
        feed_forward(layout, weights + own, tape, work, record)
    read_out(layout, weights, work)


@paste
def _backward(layout: Layout, weights: Pointer, encoded: Floats, work: Pointer, gradient: Pointer) -> None:
    sizes, layers, saved, scratch = layout
    for k in range(layers.blocks):
        gradient[k] = 0.0
    read_out_back(layout, weights, work, gradient)
    for block in range(sizes.depth - 1, -1, -1):
        own, tape = layers.blocks + block * layers.block_size, work + (scratch.size + block * saved.size)
        feed_forward_back(layout, weights + own, tape, work, gradient + own)
        attention_back(layout, weights + own, tape, work, gradient + own)
    embed_back(layout, pointer(encoded), len(encoded), work, gradient)


@entry
def run_tiles(
    fields: Integers,
    folded: Floats,
    encoded: Floats,
    targets: Floats,
    results: Floats,
    parts: Floats,
    board: Integers,
    memory: Floats,
) -> None:
    """Work on tiles until none is left. Threads that share a `board` share the tiles.

    Without targets, `results` gets the logits `[input, position]`. With them it gets each tile's summed loss
    `[tile, 0]`, and `parts` the gradient of that.
    """
    layout, weights, work, record = read_layout(fields), pointer(folded), pointer(memory), len(targets) > 0
    while True:
        tile = atomic_add(board, WAITING, -1) - 1
        if tile < 0:
            return
        first = tile * LANES
        inputs = encoded[first : min(first + LANES, board[INPUTS])]
        _forward(layout, weights, inputs, work, record)
        if record:
            results[tile, 0] = summed_loss(layout, pointer(targets[first:]), len(inputs), work)
            _backward(layout, weights, inputs, work, pointer(parts) + tile * layout.weights.size)
        else:
            for lane in range(len(inputs)):
                answers = layout.scratch.logits + layout.sizes.length - layout.sizes.positions
                for t in range(layout.sizes.positions):
                    results[first + lane, t] = number(work + (answers + t), lane)
        atomic_add(board, DONE, 1)


@paste
def add_parts(parts: Floats, count: int, d_folded: Floats) -> None:
    """In the tiles' order, whichever thread computed them."""
    tiles, total, size = pointer(parts), pointer(d_folded), len(d_folded) // LANES
    for k in range(size):
        value = total[k]
        for tile in range(count):
            value = value + tiles[tile * size + k]
        total[k] = value


@entry
def pack(fields: Integers, flat: Floats, places: Places, packed: Floats, folded: Floats) -> bool:
    """Move the flat weights to their places, and fold each LayerNorm into the layer after it.

    Returns whether all of them are finite.
    """
    layers, weights, result = read_layout(fields).weights, pointer(packed), pointer(folded)
    for k in range(len(places)):
        packed[places[k]] = flat[k]
    zero = as_vector(0.0)
    for k in range(layers.size):
        result[k], zero = weights[k], zero + weights[k] * 0.0  # Infinity times 0 is NaN.
    fold(layers.readout, weights, result)
    for own in range(layers.blocks, layers.size, layers.block_size):
        fold(layers.qkv, weights + own, result + own)
        fold(layers.up, weights + own, result + own)
    return bool(sum_lanes(zero) == 0)


@paste
def pack_back(
    fields: Integers, flat: Floats, places: Places, packed: Floats, d_folded: Floats, terms: int
) -> None:
    """Fill `flat` with the gradient by the flat weights, averaged over `terms`. `d_folded` is overwritten."""
    layers, weights, gradient = read_layout(fields).weights, pointer(packed), pointer(d_folded)
    fold_back(layers.readout, weights, gradient)
    for own in range(layers.blocks, layers.size, layers.block_size):
        fold_back(layers.qkv, weights + own, gradient + own)
        fold_back(layers.up, weights + own, gradient + own)
    for k in range(layers.size):
        gradient[k] = gradient[k] / terms
    for k in range(len(places)):
        flat[k] = d_folded[places[k]]
