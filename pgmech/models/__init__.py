"""The built-in models, which are registered as a user's are.

Each imports torch only when it is built, since making a spec asks for its options.
"""

from __future__ import annotations

import math
from itertools import pairwise
from typing import TYPE_CHECKING

from pgmech.errors import UsageError
from pgmech.options import option, whole
from pgmech.plugins.registry import register_model
from pgmech.plugins.seal import Shape

if TYPE_CHECKING:
    from torch import nn

_DEPTH, _WIDTH = whole(1, 256), whole(1, 16384)


def _check_heads(*, width: int, heads: int, **_: int) -> None:
    if width % heads:
        raise UsageError(f"--heads {heads} does not divide --width {width}. Change one of them.")


@register_model("transformer", check=_check_heads)
def transformer(
    shape: Shape,
    depth: int = option(8, _DEPTH, "Blocks."),
    width: int = option(16, _WIDTH, "Channels at each position."),
    heads: int = option(4, _WIDTH, "Attention heads."),
    ffn: int = option(64, whole(1, 65536), "Width of the feed-forward layer."),
) -> nn.Module:
    """The paper's pre-norm Transformer. With two classes it runs on the simd engine."""
    from pgmech.models.networks import Transformer

    return Transformer(shape, depth, width, heads, ffn)


@register_model("cnn")
def cnn(
    shape: Shape,
    depth: int = option(16, _DEPTH, "Blocks."),
    width: int = option(16, _WIDTH, "Channels at each position."),
) -> nn.Module:
    """The paper's residual convolutional network."""
    from pgmech.models.networks import CNN

    return CNN(shape, depth, width)


@register_model("mlp")
def mlp(
    shape: Shape,
    width: int = option(256, _WIDTH, "Units in each hidden layer."),
    depth: int = option(1, whole(0, 256), "Hidden layers."),
) -> nn.Module:
    """Hidden layers of ReLUs on the flattened input."""
    from torch import nn

    sizes = [math.prod(shape.inputs), *[width] * depth]
    hidden = [layer for pair in pairwise(sizes) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(sizes[-1], shape.outputs))
