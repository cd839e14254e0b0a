"""Where everything lies in the kernel's arrays. Offsets count vectors of `LANES` floats.

Every size is padded with zero weights to what the kernels' loops expect, so one compiled kernel runs any
architecture and has no remainder loops.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pgmech.spec import Spec
from pgmech.task import CHANNELS

LANES = 16
# How many sums a product keeps in registers. Heads are padded to a multiple of it.
GROUP = 4


class Linear(NamedTuple):
    """A matrix `[panel of 16 inputs, output]` of vectors, its bias, and the LayerNorm before it, if any."""

    n_in: int
    n_out: int
    matrix: int
    bias: int
    norm_gain: int
    norm_shift: int


class Weights(NamedTuple):
    """The packed weights, and likewise their gradient. A block's layers are counted from its own start."""

    embedding: int  # [channel, panel]
    embedding_bias: int
    positions: int  # [position, panel]
    readout: Linear
    blocks: int
    block_size: int
    qkv: Linear
    out: Linear
    up: Linear
    down: Linear
    size: int


class Tape(NamedTuple):
    """What a block's forward pass leaves for its backward pass. Lane i belongs to input i."""

    attention_normed: int  # [position, width]
    attention_scale: int  # [position]
    qkv: int  # [position, qkv_row]
    maps: int  # [head, query, key], not normalized
    map_scale: int  # [head, query]
    mixed: int  # [position, mixed_row]
    ffn_normed: int  # [position, width]
    ffn_scale: int  # [position]
    activation: int  # [position, ffn]
    slope: int  # [position, ffn]
    size: int


class Scratch(NamedTuple):
    """One thread's working memory. The blocks' tapes follow it. `d_x` is the loss's derivative by x."""

    hidden: int  # [position, width]
    d_hidden: int  # [position, width]
    readout_scale: int  # [position]
    logits: int  # [position]
    d_normed: int  # [width]
    d_activation: int  # [ffn]
    d_mixed: int  # [position, mixed_row]
    d_scores: int  # [query, key]
    d_qkv: int  # [position, qkv_row]
    transposed: int  # [16]
    d_bias: int  # [output], lane by lane
    d_other_bias: int
    size: int


class Sizes(NamedTuple):
    length: int
    depth: int
    true_width: int
    width: int
    heads: int
    true_head_width: int
    head_width: int
    ffn: int
    qkv_row: int
    mixed_row: int


class Layout(NamedTuple):
    sizes: Sizes
    weights: Weights
    tape: Tape
    scratch: Scratch


def _padded(count: int, multiple: int = LANES) -> int:
    return -(-count // multiple) * multiple


def _offsets(*counts: int) -> list[int]:
    """Where each of these consecutive parts starts, and where the last one ends."""
    return [sum(counts[:part]) for part in range(len(counts) + 1)]


def _linears(start: int, *shapes: tuple[int, int]) -> tuple[list[Linear], int]:
    layers = []
    for n_in, n_out in shapes:
        panels = n_in // LANES
        *parts, size = _offsets(panels * n_out, _padded(n_out) // LANES, panels, panels)
        layers.append(Linear(n_in, n_out, *(start + part for part in parts)))
        start += size
    return layers, start


def layout_of(spec: Spec) -> Layout:
    length, heads, width, ffn = spec.length, spec.heads, _padded(spec.width), _padded(spec.ffn)
    head_width = _padded(spec.width // heads, GROUP)
    qkv, mixed = _padded(3 * heads * head_width), _padded(heads * head_width)
    # Attention walks down columns. Rows of an odd number of groups spread those over the cache's sets.
    qkv_row, mixed_row = qkv + GROUP, mixed + GROUP
    sizes = Sizes(
        length, spec.depth, spec.width, width, heads, spec.width // heads, head_width, ffn, qkv_row, mixed_row
    )

    panels = width // LANES
    embedding, bias, positions, end = _offsets(CHANNELS * panels, panels, length * panels)
    (readout,), blocks = _linears(end, (width, 1))
    (to_qkv, out, up, down), block = _linears(0, (width, qkv), (mixed, width), (width, ffn), (ffn, width))
    weights = Weights(
        embedding, bias, positions, readout, blocks, block, to_qkv, out, up, down, blocks + spec.depth * block
    )

    by_position = (width, 1, qkv_row, heads * length, heads, mixed_row, width, 1, ffn, ffn)
    tape = Tape(*_offsets(*(length * count for count in by_position)))
    stream, widest = length * width, max(qkv, ffn, width)
    scratch = Scratch(
        *_offsets(
            stream,
            stream,
            length,
            length,
            width,
            ffn,
            length * mixed_row,
            length**2,
            length * qkv_row,
            LANES,
            widest,
            widest,
        )
    )
    return Layout(sizes, weights, tape, scratch)


def packed_places(spec: Spec) -> NDArray[np.intp]:
    """For each weight of the flat vector, its place among the packed floats."""
    sizes, weights, _, _ = layout_of(spec)
    channels, units = np.arange(spec.width), np.arange(spec.ffn)
    # The channels of queries, keys and values, each head starting at a multiple of its padded width.
    qkv = np.add.outer(np.arange(3 * spec.heads) * sizes.head_width, np.arange(sizes.true_head_width)).ravel()

    def norm(layer: Linear) -> list[NDArray[np.intp]]:
        return [LANES * layer.norm_gain + channels, LANES * layer.norm_shift + channels]

    def linear(layer: Linear, inputs: NDArray[np.intp], outputs: NDArray[np.intp]) -> list[NDArray[np.intp]]:
        panel, lane = np.divmod(inputs, LANES)
        matrix = LANES * (layer.matrix + panel * layer.n_out + outputs[:, None]) + lane
        return [matrix.ravel(), LANES * layer.bias + outputs]

    block = np.concatenate(
        norm(weights.qkv)
        + linear(weights.qkv, channels, qkv)
        + linear(weights.out, qkv[: spec.width], channels)
        + norm(weights.up)
        + linear(weights.up, channels, units)
        + linear(weights.down, units, channels)
    )
    parts = [
        LANES * weights.positions + np.add.outer(np.arange(spec.length) * sizes.width, channels),
        LANES * weights.embedding + np.add.outer(channels, np.arange(CHANNELS) * sizes.width),
        LANES * weights.embedding_bias + channels,
        np.add.outer(LANES * (weights.blocks + np.arange(spec.depth) * weights.block_size), block),
        *norm(weights.readout),
        *linear(weights.readout, channels, np.arange(1)),
    ]
    return np.concatenate([part.ravel() for part in parts])
