"""The base class of the paper's architectures, whose stages some probes read."""

import math

import torch
from torch import Tensor, nn

from pgmech.plugins.seal import Shape


class Network(nn.Module):
    """Maps inputs to logits `[input, position]` or `[input, position, class]`: embed, blocks, readout.

    Each residual block maps a hidden state `[input, token, width]` to the next.
    """

    blocks: nn.ModuleList

    def answering(self, hidden: Tensor) -> Tensor:
        """The part of a hidden state that belongs to the output positions."""
        return hidden

    def embed(self, encoded: Tensor) -> Tensor:
        raise NotImplementedError

    def readout(self, hidden: Tensor) -> Tensor:
        raise NotImplementedError

    def initialize(self, generator: torch.Generator) -> None:
        """Draw the weights that torch's own layers would draw after `torch.manual_seed`."""
        raise NotImplementedError

    def forward(self, encoded: Tensor) -> Tensor:
        hidden = self.embed(encoded)
        for block in self.blocks:
            hidden = block(hidden)
        return self.readout(hidden)


class TokenNetwork(Network):
    """Reads the inputs of any task as tokens. The last tokens answer."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape

    def tokens(self, encoded: Tensor) -> Tensor:
        """`[input, token, channel]`, with any blank tokens."""
        tokens = encoded.reshape(len(encoded), self.shape.tokens, self.shape.channels)
        blank = self.shape.sequence - self.shape.tokens
        return nn.functional.pad(tokens, (0, 0, 0, blank)) if blank else tokens

    def answering(self, hidden: Tensor) -> Tensor:
        return hidden if self.shape.sequence == self.shape.tokens else hidden[:, self.shape.tokens :]


def initialize_affine(layer: nn.Linear | nn.Conv1d, generator: torch.Generator) -> None:
    """Torch's default: weights, then biases, from U(±1/√fan_in)."""
    assert layer.bias is not None
    bound = 1 / math.sqrt(layer.weight[0].numel())
    nn.init.kaiming_uniform_(layer.weight, a=math.sqrt(5), generator=generator)
    nn.init.uniform_(layer.bias, -bound, bound, generator=generator)
