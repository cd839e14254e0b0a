"""The convolutional network that the paper compares with the Transformer (Sec. 2.3)."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pgmech.models.network import TokenNetwork, initialize_affine
from pgmech.plugins.registry import register_model
from pgmech.plugins.seal import Shape


class ConvolutionBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv = nn.Conv1d(width, width, 3, padding=1)
        self.norm = nn.GroupNorm(1, width)

    def forward(self, hidden: Tensor) -> Tensor:
        return hidden + F.gelu(self.norm(self.conv(hidden.mT))).mT


@register_model("cnn")
class CNN(TokenNetwork):
    """The paper's residual convolutional network."""

    def __init__(self, shape: Shape, depth: int = 16, width: int = 16) -> None:
        super().__init__(shape)
        self.stem = nn.Conv1d(shape.channels, width, 3, padding=1)
        self.blocks = nn.ModuleList(ConvolutionBlock(width) for _ in range(depth))
        self.head = nn.Conv1d(width, shape.outputs // shape.positions, 1)

    def initialize(self, generator: torch.Generator) -> None:
        for layer in self.modules():
            if isinstance(layer, nn.Conv1d):
                initialize_affine(layer, generator)

    def embed(self, encoded: Tensor) -> Tensor:
        return F.gelu(self.stem(self.tokens(encoded).mT)).mT

    def readout(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self.head(self.answering(hidden).mT)
        return logits.mT.squeeze(-1)
