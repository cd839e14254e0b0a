"""Softmax attention between the positions of each lane's input."""

import math

from pgmech.training.simd.functions import FLOOR, LOG2_E, exp2
from pgmech.training.simd.layout import GROUP, Sizes
from pgmech.training.simd.linear import Group, put, zeros
from pgmech.training.simd.vectors import Pointer, Vector, fma, inline, kernel, maximum, splat


@inline
def _scaled(x: Pointer, factor: Vector) -> Group:
    return x[0] * factor, x[1] * factor, x[2] * factor, x[3] * factor


@inline
def _dot(x: Group, y: Pointer, start: Vector) -> Vector:
    return fma(x[3], y[3], fma(x[2], y[2], fma(x[1], y[1], fma(x[0], y[0], start))))


@inline
def _mix(length: int, shares: Pointer, step: int, x: Pointer, row: int, factor: Vector, y: Pointer) -> None:
    """y[j] = factor · Σ_s shares[s · step] · x[s, j], for one group of channels j."""
    a, b, c, d = zeros()
    for s in range(length):
        share, at = shares[s * step], x + s * row
        a, b, c, d = fma(share, at[0], a), fma(share, at[1], b), fma(share, at[2], c), fma(share, at[3], d)
    put(y, (a * factor, b * factor, c * factor, d * factor))


@kernel
def attend(sizes: Sizes, qkv: Pointer, maps: Pointer, map_scale: Pointer, mixed: Pointer) -> None:
    """mixed = softmax(q kᵀ / √head width) v, head by head."""
    length, width, row = sizes.length, sizes.head_width, sizes.qkv_row
    to_exponent = splat(LOG2_E / math.sqrt(sizes.true_head_width))
    for head in range(sizes.heads):
        queries = qkv + head * width
        keys, values = queries + sizes.heads * width, queries + 2 * sizes.heads * width
        for t in range(length):
            scores = maps + (head * length + t) * length
            top = splat(0.0)
            for c in range(0, width, GROUP):
                query, top = _scaled(queries + (t * row + c), to_exponent), splat(-math.inf)
                for s in range(length):
                    score = _dot(query, keys + (s * row + c), scores[s] if c else splat(0.0))
                    scores[s], top = score, maximum(top, score)
            weight = splat(0.0)
            for s in range(length):
                scores[s] = share = exp2(maximum(FLOOR, scores[s] - top))
                weight = weight + share
            map_scale[head * length + t] = scale = 1.0 / weight
            for c in range(0, width, GROUP):
                _mix(
                    length,
                    scores,
                    1,
                    values + c,
                    row,
                    scale,
                    mixed + (t * sizes.mixed_row + head * width + c),
                )


@kernel
def attend_back(
    sizes: Sizes,
    qkv: Pointer,
    maps: Pointer,
    map_scale: Pointer,
    mixed: Pointer,
    d_mixed: Pointer,
    d_scores: Pointer,
    d_qkv: Pointer,
) -> None:
    """d_qkv from d_mixed, which is overwritten."""
    length, width, row = sizes.length, sizes.head_width, sizes.qkv_row
    to_score = splat(1 / math.sqrt(sizes.true_head_width))
    for head in range(sizes.heads):
        query = head * width
        key, value = query + sizes.heads * width, query + 2 * sizes.heads * width
        shares = maps + head * length * length
        for t in range(length):
            at = t * sizes.mixed_row + query
            mean = splat(0.0)
            for c in range(0, width, GROUP):
                d_output = _scaled(d_mixed + (at + c), map_scale[head * length + t])
                put(d_mixed + (at + c), d_output)
                mean = _dot(d_output, mixed + (at + c), mean)
            for c in range(0, width, GROUP):
                d_output = d_mixed[at + c], d_mixed[at + c + 1], d_mixed[at + c + 2], d_mixed[at + c + 3]
                for s in range(length):
                    k = t * length + s
                    d_share = _dot(d_output, qkv + (s * row + value + c), d_scores[k] if c else splat(0.0))
                    d_scores[k] = (d_share - mean) * shares[k] if c + GROUP == width else d_share
        for c in range(0, width, GROUP):
            for t in range(length):
                target = d_qkv + (t * row + c)
                _mix(length, d_scores + t * length, 1, qkv + (key + c), row, to_score, target + query)
                _mix(length, d_scores + t, length, qkv + (query + c), row, to_score, target + key)
                _mix(
                    length,
                    shares + t,
                    length,
                    d_mixed + (query + c),
                    sizes.mixed_row,
                    splat(1.0),
                    target + value,
                )
