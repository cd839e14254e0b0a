"""`optimizers.adamw` in one pass. It rounds the same operations in the same order, so the bits are equal."""

import numpy as np
from numpy.typing import NDArray

from pgmech.training.simd.extension import entry

Floats = NDArray[np.float32]


@entry
def update(
    factors: Floats, rates: Floats, weights: Floats, means: Floats, squares: Floats, grads: Floats
) -> None:
    """On stacks `[replica, parameter]`. `factors`: the decay, 1 − β₁, β₂, 1 − β₂, ε, 1 − β₁ᵗ, √(1 − β₂ᵗ)."""
    decay, gain1, beta2, gain2, eps, correction1, correction2 = factors
    for i in range(len(weights)):
        kept, step = np.float32(1) - rates[i, 0] * decay, rates[i, 0] / correction1
        for k in range(weights.shape[1]):
            grad = grads[i, k]
            means[i, k] = mean = means[i, k] + (grad - means[i, k]) * gain1
            squares[i, k] = square = squares[i, k] * beta2 + grad * grad * gain2
            weights[i, k] = weights[i, k] * kept - mean / (np.sqrt(square) / correction2 + eps) * step
