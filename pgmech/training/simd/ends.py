"""The network's two ends, the embedding and the readout, and the loss."""

from pgmech.training.simd.extension import kernel
from pgmech.training.simd.functions import cross_entropy
from pgmech.training.simd.layout import LANES, Layout
from pgmech.training.simd.linear import collect
from pgmech.training.simd.norm import norm, norm_back
from pgmech.training.simd.vectors import Pointer, as_vector, fma, number, set_number, sum_lanes, transpose


@kernel
def embed(layout: Layout, weights: Pointer, encoded: Pointer, count: int, work: Pointer) -> None:
    """Works with channels in the lanes, then transposes. Spare lanes repeat the last input."""
    sizes, layers, _, scratch = layout
    rows, panels = work + scratch.transposed, sizes.width // LANES
    for t in range(sizes.length):
        for panel in range(panels):
            for lane in range(LANES):
                first = (min(lane, count - 1) * sizes.length + t) * sizes.channels
                row = weights[layers.embedding_bias + panel]
                for c in range(sizes.channels):
                    row = fma(weights[layers.embedding + c * panels + panel], number(encoded, first + c), row)
                rows[lane] = row + weights[layers.positions + t * panels + panel]
            transpose(rows, work + (scratch.hidden + t * sizes.width + panel * LANES))


@kernel
def embed_back(layout: Layout, encoded: Pointer, count: int, work: Pointer, gradient: Pointer) -> None:
    sizes, layers, _, scratch = layout
    rows, panels = work + scratch.transposed, sizes.width // LANES
    for t in range(sizes.length):
        for panel in range(panels):
            transpose(work + (scratch.d_hidden + t * sizes.width + panel * LANES), rows)
            for c in range(sizes.channels):
                d_column, at = as_vector(0.0), layers.embedding + c * panels + panel
                for lane in range(count):
                    given = number(encoded, (lane * sizes.length + t) * sizes.channels + c)
                    d_column = fma(rows[lane], given, d_column)
                gradient[at] = gradient[at] + d_column
            d_position = as_vector(0.0)
            for lane in range(count):
                d_position = d_position + rows[lane]
            gradient[layers.positions + t * panels + panel] = d_position
            gradient[layers.embedding_bias + panel] = gradient[layers.embedding_bias + panel] + d_position


@kernel
def read_out(layout: Layout, weights: Pointer, work: Pointer) -> None:
    """Leaves the last LayerNorm's result in place of the hidden state."""
    sizes, layers, _, scratch = layout
    normed = work + scratch.hidden
    norm(sizes, normed, normed, work + scratch.readout_scale)
    for t in range(sizes.length):
        logit = as_vector(number(weights + layers.readout.bias, 0))
        for c in range(sizes.true_width):
            logit = fma(normed[t * sizes.width + c], number(weights + layers.readout.matrix, c), logit)
        work[scratch.logits + t] = logit


@kernel
def read_out_back(layout: Layout, weights: Pointer, work: Pointer, gradient: Pointer) -> None:
    sizes, layers, _, scratch = layout
    d_normed, d_matrix, d_bias = work + scratch.d_normed, work + scratch.d_bias, as_vector(0.0)
    for t in range(sizes.length):
        normed = work + (scratch.hidden + t * sizes.width)
        d_hidden, d_logit = work + (scratch.d_hidden + t * sizes.width), work[scratch.d_logits + t]
        d_bias = d_bias + d_logit
        for c in range(sizes.width):
            d_matrix[c] = fma(d_logit, normed[c], d_matrix[c])
            d_normed[c], d_hidden[c] = d_logit * number(weights + layers.readout.matrix, c), 0.0
        norm_back(sizes, normed, work[scratch.readout_scale + t], d_normed, d_hidden)
    collect(d_matrix, sizes.width, gradient + layers.readout.matrix)
    set_number(gradient + layers.readout.bias, 0, sum_lanes(d_bias))


@kernel
def summed_loss(layout: Layout, targets: Pointer, count: int, work: Pointer) -> float:
    """The cross-entropy (Eq. 15) summed over `count` inputs. Also sets d_logits, to 0 in the spare lanes."""
    length, scratch, loss = layout.sizes.length, layout.scratch, as_vector(0.0)
    target, used = work + scratch.transposed, work + (scratch.transposed + 1)
    first = length - layout.sizes.positions  # The tokens before it give no answer.
    for t in range(first):
        work[scratch.d_logits + t] = 0.0
    for t in range(first, length):
        for lane in range(LANES):
            set_number(target, lane, number(targets, min(lane, count - 1) * (length - first) + t - first))
            set_number(used, lane, lane < count)
        value, slope = cross_entropy(work[scratch.logits + t], target[0])
        loss, work[scratch.d_logits + t] = fma(value, used[0], loss), slope * used[0]
    return float(sum_lanes(loss))
