"""Where everything lies in the kernel's arrays. Offsets count vectors of `LANES` floats.

Every size is padded with zero weights to what the kernels' loops expect, so one compiled kernel runs any
architecture and has no remainder loops.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pgmech.spec import Spec

LANES = 16
# How many sums a product keeps in registers. Heads are padded to a multiple of it.
GROUP = 4
# Tiles whose gradients are held at once, unless there are more threads. It has no effect on the bits.
ROUND = 8
# The places on the board through which threads share a round of tiles.
WAITING = 0  # Tiles that no thread has taken. A thread that finds none makes it negative.
DONE = 1  # Tiles that are finished.
INPUTS = 2  # Inputs in this round.
STOP = 3  # 1 once the threads are to return.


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
    maps: int  # [head, query, map_row]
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
    d_logits: int  # [position]
    d_normed: int  # [width]
    d_up: int  # [ffn]
    d_mixed: int  # [position, mixed_row]
    d_scores: int  # [query, map_row]
    d_qkv: int  # [position, qkv_row]
    transposed: int  # [16]
    d_bias: int  # [output], lane by lane
    d_other_bias: int  # [output], lane by lane
    size: int


class Sizes(NamedTuple):
    """Padded, unless called true."""

    length: int  # Tokens, of which the last `positions` answer.
    positions: int
    channels: int
    depth: int
    true_width: int
    width: int
    heads: int
    true_head_width: int
    head_width: int
    ffn: int
    qkv_row: int
    mixed_row: int
    map_row: int


class Layout(NamedTuple):
    sizes: Sizes
    weights: Weights
    tape: Tape
    scratch: Scratch


class Workspace(NamedTuple):
    """The memory that all threads of one kernel share."""

    fields: NDArray[np.int64]  # The flattened `Layout`.
    places: NDArray[np.uint32]  # See `packed_places`.
    packed: NDArray[np.float32]  # The weights, padded.
    folded: NDArray[np.float32]  # Those with each LayerNorm folded into the next layer.
    parts: NDArray[np.float32]  # Each tile's gradient by the folded weights.
    total: NDArray[np.float32]  # The sum of those.
    gradient: NDArray[np.float32]  # By the flat weights.
    encoded: NDArray[np.float32]  # One round's inputs, `[input, token, channel]`.
    targets: NDArray[np.float32]  # `[input, position]`
    losses: NDArray[np.float32]  # `[tile, 1]`
    board: NDArray[np.int64]
    run_tiles: int  # The address of that function.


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


def _sizes(spec: Spec) -> Sizes:
    depth, width, heads, ffn = (spec.model_options[name] for name in ("depth", "width", "heads", "ffn"))
    head_width = _padded(width // heads, GROUP)
    return Sizes(
        length=spec.shape.sequence,
        positions=spec.positions,
        channels=spec.shape.channels,
        depth=depth,
        true_width=width,
        width=_padded(width),
        heads=heads,
        true_head_width=width // heads,
        head_width=head_width,
        ffn=_padded(ffn),
        # Attention walks down columns. Rows of an odd length spread those over the cache's sets.
        qkv_row=_padded(3 * heads * head_width) + GROUP,
        mixed_row=_padded(heads * head_width) + GROUP,
        map_row=spec.shape.sequence | 1,
    )


def _weights(sizes: Sizes) -> Weights:
    width, panels, attended = sizes.width, sizes.width // LANES, sizes.heads * sizes.head_width
    embedding, bias, positions, end = _offsets(sizes.channels * panels, panels, sizes.length * panels)
    (readout,), blocks = _linears(end, (width, 1))
    (qkv, out, up, down), block_size = _linears(
        0, (width, _padded(3 * attended)), (_padded(attended), width), (width, sizes.ffn), (sizes.ffn, width)
    )
    size = blocks + sizes.depth * block_size
    return Weights(embedding, bias, positions, readout, blocks, block_size, qkv, out, up, down, size)


def layout_of(spec: Spec) -> Layout:
    sizes = _sizes(spec)
    length, heads, widest = sizes.length, sizes.heads, max(sizes.qkv_row, sizes.ffn)
    stream, qkv, mixed, scores, units = (
        length * row for row in (sizes.width, sizes.qkv_row, sizes.mixed_row, sizes.map_row, sizes.ffn)
    )
    tape = _offsets(stream, length, qkv, heads * scores, heads * length, mixed, stream, length, units, units)
    scratch = _offsets(
        stream,
        stream,
        length,
        length,
        length,
        sizes.width,
        sizes.ffn,
        mixed,
        scores,
        qkv,
        LANES,
        widest,
        widest,
    )
    return Layout(sizes, _weights(sizes), Tape(*tape), Scratch(*scratch))


def flattened(parts: tuple[Any, ...]) -> NDArray[np.int64]:
    """All the numbers of nested tuples, in order."""
    return np.hstack([flattened(part) if isinstance(part, tuple) else part for part in parts], dtype=np.int64)


def packed_places(spec: Spec) -> NDArray[np.uint32]:
    """For each weight of the flat vector, its place among the packed floats."""
    sizes, weights, _, _ = layout_of(spec)
    channels, units = np.arange(sizes.true_width), np.arange(spec.model_options["ffn"])
    # The channels of queries, keys and values, each head starting at a multiple of its padded width.
    qkv = np.add.outer(
        np.arange(3 * sizes.heads) * sizes.head_width, np.arange(sizes.true_head_width)
    ).ravel()

    def norm(layer: Linear) -> list[NDArray[np.intp]]:
        return [LANES * layer.norm_gain + channels, LANES * layer.norm_shift + channels]

    def linear(layer: Linear, inputs: NDArray[np.intp], outputs: NDArray[np.intp]) -> list[NDArray[np.intp]]:
        panel, lane = np.divmod(inputs, LANES)
        matrix = LANES * (layer.matrix + panel * layer.n_out + outputs[:, None]) + lane
        return [matrix.ravel(), LANES * layer.bias + outputs]

    block = np.concatenate(
        norm(weights.qkv)
        + linear(weights.qkv, channels, qkv)
        + linear(weights.out, qkv[: sizes.true_width], channels)
        + norm(weights.up)
        + linear(weights.up, channels, units)
        + linear(weights.down, units, channels)
    )
    parts = [
        LANES * weights.positions + np.add.outer(np.arange(sizes.length) * sizes.width, channels),
        LANES * weights.embedding + np.add.outer(channels, np.arange(sizes.channels) * sizes.width),
        LANES * weights.embedding_bias + channels,
        np.add.outer(LANES * (weights.blocks + np.arange(sizes.depth) * weights.block_size), block),
        *norm(weights.readout),
        *linear(weights.readout, channels, np.arange(1)),
    ]
    return np.concatenate([part.ravel() for part in parts]).astype(np.uint32)
