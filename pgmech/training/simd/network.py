"""The whole Transformer on one tile: up to 16 inputs, one in each lane. Python calls the entries here.

`fields` is a flattened `Layout`, and `memory` is one thread's scratch followed by the blocks' tapes.
"""

import numpy as np
from numpy.typing import NDArray

from pgmech.training.simd.block import attention, attention_back, feed_forward, feed_forward_back
from pgmech.training.simd.ends import embed, embed_back, read_out, read_out_back, summed_loss
from pgmech.training.simd.extension import entry, pointer, read_layout
from pgmech.training.simd.norm import fold, fold_back
from pgmech.training.simd.vectors import number

Floats = NDArray[np.float32]
Integers = NDArray[np.int64]
Places = NDArray[np.uint32]


@entry
def forward(
    fields: Integers, folded: Floats, encoded: Floats, memory: Floats, logits: Floats, record: bool
) -> None:
    """Fill `logits`. Unless it is to `record` for `backward`, all blocks share one tape."""
    sizes, layers, saved, scratch = layout = read_layout(fields)
    weights, work = pointer(folded), pointer(memory)
    embed(layout, weights, pointer(encoded), len(encoded), work)
    for block in range(sizes.depth):
        own = layers.blocks + block * layers.block_size
        tape = work + (scratch.size + (block * saved.size if record else 0))
        attention(layout, weights + own, tape, work)
        feed_forward(layout, weights + own, tape, work, record)
    read_out(layout, weights, work)
    for lane in range(len(encoded)):
        for t in range(sizes.length):
            logits[lane, t] = number(work + (scratch.logits + t), lane)


@entry
def backward(
    fields: Integers, folded: Floats, encoded: Floats, memory: Floats, targets: Floats, d_folded: Floats
) -> float:
    """After `forward`: return the tile's summed loss, and fill `d_folded` with its gradient."""
    sizes, layers, saved, scratch = layout = read_layout(fields)
    weights, work, gradient = pointer(folded), pointer(memory), pointer(d_folded)
    loss = summed_loss(layout, pointer(targets), len(encoded), work)
    for k in range(layers.blocks):
        gradient[k] = 0.0
    read_out_back(layout, weights, work, gradient)
    for block in range(sizes.depth - 1, -1, -1):
        own, tape = layers.blocks + block * layers.block_size, work + (scratch.size + block * saved.size)
        for k in range(layers.block_size):
            gradient[own + k] = 0.0
        feed_forward_back(layout, weights + own, tape, work, gradient + own)
        attention_back(layout, weights + own, tape, work, gradient + own)
    embed_back(layout, pointer(encoded), len(encoded), work, gradient)
    return loss


@entry
def pack(fields: Integers, flat: Floats, places: Places, packed: Floats, folded: Floats) -> None:
    """Move the flat weights to their places, and fold each LayerNorm into the layer after it."""
    layers, weights, result = read_layout(fields).weights, pointer(packed), pointer(folded)
    for k in range(len(places)):
        packed[places[k]] = flat[k]
    for k in range(layers.size):
        result[k] = weights[k]
    fold(layers.readout, weights, result)
    for own in range(layers.blocks, layers.size, layers.block_size):
        fold(layers.qkv, weights + own, result + own)
        fold(layers.up, weights + own, result + own)


@entry
def pack_back(fields: Integers, flat: Floats, places: Places, packed: Floats, d_folded: Floats) -> None:
    """Fill `flat` with the gradient by the flat weights. `d_folded` is overwritten."""
    layers, weights, gradient = read_layout(fields).weights, pointer(packed), pointer(d_folded)
    fold_back(layers.readout, weights, gradient)
    for own in range(layers.blocks, layers.size, layers.block_size):
        fold_back(layers.qkv, weights + own, gradient + own)
        fold_back(layers.up, weights + own, gradient + own)
    for k in range(len(places)):
        flat[k] = d_folded[places[k]]
