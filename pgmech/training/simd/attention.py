"""Softmax attention between the positions of each lane's input, one head at a time.

The maps are kept unnormalized, beside each query's scale. Both passes are compiled twice: a head that is one
group wide, like the paper's, gets a copy without the loops over its channels.
"""

import math

from pgmech.training.simd.extension import inline, kernel
from pgmech.training.simd.functions import LOG2_E, exponentiate
from pgmech.training.simd.layout import GROUP, Layout
from pgmech.training.simd.vectors import Group, Pointer, as_group, as_vector, dot, fma, group, maximum


@inline
def _mix(length: int, shares: Pointer, step: int, x: Pointer, row: int) -> Group:
    """Σ_s shares[s · step] · x[s · row + j], for a group of channels j."""
    sums = as_group(0.0)
    for s in range(length):
        sums = fma(shares[s * step], group(x, s * row), sums)
    return sums


@inline
def _head(layout: Layout, width: int, head: int, tape: Pointer) -> None:
    sizes, saved = layout.sizes, layout.tape
    length, row, map_row = sizes.length, sizes.qkv_row, sizes.map_row
    queries, mixed = tape + (saved.qkv + head * width), tape + (saved.mixed + head * width)
    keys, values = queries + sizes.heads * width, queries + 2 * sizes.heads * width
    maps, scales = tape + (saved.maps + head * length * map_row), tape + (saved.map_scale + head * length)
    to_exponent = as_vector(LOG2_E / math.sqrt(sizes.true_head_width))
    for t in range(length):
        scores = maps + t * map_row
        for c in range(0, width, GROUP):
            query, top = group(queries, t * row + c) * to_exponent, as_vector(-math.inf)
            for s in range(length):
                scores[s] = score = dot(query, keys + (s * row + c), scores[s] if c else as_vector(0.0))
                top = maximum(top, score)
            scales[t] = top
    for t in range(length):
        exponentiate(length, maps + t * map_row, scales[t])
    for t in range(length):
        for c in range(0, width, GROUP):
            sums, total = as_group(0.0), as_vector(0.0)
            for s in range(length):  # The total costs nothing here, where the adders are idle.
                share = maps[t * map_row + s]
                sums, total = fma(share, group(values, s * row + c), sums), total + share
            scales[t] = scale = 1.0 / total
            mixed[t * sizes.mixed_row + c] = sums * scale


@inline
def _head_back(layout: Layout, width: int, head: int, tape: Pointer, work: Pointer) -> None:
    sizes, _, saved, scratch = layout
    length, row, map_row = sizes.length, sizes.qkv_row, sizes.map_row
    qkv, d_qkv = tape + (saved.qkv + head * width), work + (scratch.d_qkv + head * width)
    mixed, d_mixed = tape + (saved.mixed + head * width), work + (scratch.d_mixed + head * width)
    maps, scales = tape + (saved.maps + head * length * map_row), tape + (saved.map_scale + head * length)
    d_scores, key, value = work + scratch.d_scores, sizes.heads * width, 2 * sizes.heads * width
    # d_score = share · (d_share − mean), where mean = Σ share · d_share = d_mixed · mixed.
    for t in range(length):
        at, mean = t * sizes.mixed_row, as_vector(0.0)
        for c in range(0, width, GROUP):
            d_mixed[at + c] = d_output = group(d_mixed, at + c) * scales[t]
            mean = dot(d_output, mixed + (at + c), mean)
        for c in range(0, width, GROUP):
            d_output = group(d_mixed, at + c)
            for s in range(length):
                k = t * map_row + s
                d_share = dot(d_output, qkv + (s * row + value + c), d_scores[k] if c else 0.0 - mean)
                d_scores[k] = d_share * maps[k] if c + GROUP == width else d_share
    to_score = as_vector(1 / math.sqrt(sizes.true_head_width))
    for c in range(0, width, GROUP):
        for t in range(length):
            result = d_qkv + (t * row + c)
            result[0] = _mix(length, d_scores + t * map_row, 1, qkv + (key + c), row) * to_score
            result[key] = _mix(length, d_scores + t, map_row, qkv + c, row) * to_score
            result[value] = _mix(length, maps + t, map_row, d_mixed + c, sizes.mixed_row)


@kernel
def attend(layout: Layout, tape: Pointer) -> None:
    """mixed = softmax(q kᵀ / √head width) v."""
    for head in range(layout.sizes.heads):
        if layout.sizes.head_width == GROUP:
            _head(layout, GROUP, head, tape)
        else:
            _head(layout, layout.sizes.head_width, head, tape)


@kernel
def attend_back(layout: Layout, tape: Pointer, work: Pointer) -> None:
    """d_qkv from d_mixed, which is overwritten."""
    for head in range(layout.sizes.heads):
        if layout.sizes.head_width == GROUP:
            _head_back(layout, GROUP, head, tape, work)
        else:
            _head_back(layout, layout.sizes.head_width, head, tape, work)
