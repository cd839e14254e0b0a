"""A multilayer perceptron."""

import math
from itertools import pairwise

from torch import nn

from pgmech.errors import UsageError
from pgmech.plugins.registry import register_model
from pgmech.plugins.seal import Shape


@register_model("mlp")
def mlp(shape: Shape, width: int = 256, depth: int = 1) -> nn.Module:
    """Hidden layers of ReLUs on the flattened input."""
    if not (1 <= width <= 16384 and 0 <= depth <= 256):
        raise UsageError("The mlp needs a width from 1 to 16,384 and a depth from 0 to 256.")
    sizes = [math.prod(shape.inputs), *[width] * depth]
    hidden = [layer for pair in pairwise(sizes) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(sizes[-1], shape.outputs))
