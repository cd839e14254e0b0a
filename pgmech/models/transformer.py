"""The Transformer of Sec. 2.3: pre-norm, bidirectional, no dropout."""

from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pgmech.models.network import TokenNetwork, initialize_affine
from pgmech.plugins.registry import register_model
from pgmech.plugins.seal import Shape


class Attention(nn.Module):
    """`nn.MultiheadAttention` written out, because its fused kernels have no second derivative."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.in_proj_weight = nn.Parameter(torch.zeros(3 * width, width))
        self.in_proj_bias = nn.Parameter(torch.zeros(3 * width))
        self.out_proj = nn.Linear(width, width)

    def maps_and_values(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Attention `[input, head, query, key]` and values `[input, head, key, head width]`."""
        packed = F.linear(hidden, self.in_proj_weight, self.in_proj_bias)
        query, key, value = torch.unflatten(packed, -1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        scores = (query * query.shape[-1] ** -0.5) @ key.mT
        return scores.softmax(-1), value

    def forward(self, hidden: Tensor) -> Tensor:
        maps, value = self.maps_and_values(hidden)
        mixed: Tensor = self.out_proj((maps @ value).transpose(1, 2).flatten(2))
        return mixed


class Block(nn.Module):
    def __init__(self, width: int, heads: int, ffn: int) -> None:
        super().__init__()
        self.norm_attn = nn.LayerNorm(width)
        self.attn = Attention(width, heads)
        self.norm_ffn = nn.LayerNorm(width)
        # The authors' weight files number the projections 0 and 3: an unused dropout sits between them.
        self.ffn = nn.Sequential(nn.Linear(width, ffn), nn.GELU(), nn.Identity(), nn.Linear(ffn, width))

    @property
    def up(self) -> nn.Linear:
        return cast(nn.Linear, self.ffn[0])

    @property
    def down(self) -> nn.Linear:
        return cast(nn.Linear, self.ffn[3])

    def initialize(self, generator: torch.Generator) -> None:
        initialize_affine(self.attn.out_proj, generator)
        nn.init.xavier_uniform_(self.attn.in_proj_weight, generator=generator)
        nn.init.zeros_(self.attn.out_proj.bias)
        initialize_affine(self.up, generator)
        initialize_affine(self.down, generator)

    def forward(self, hidden: Tensor) -> Tensor:
        hidden = hidden + self.attn(self.norm_attn(hidden))
        output: Tensor = hidden + self.ffn(self.norm_ffn(hidden))  # Eq. 37
        return output


@register_model("transformer")
class Transformer(TokenNetwork):
    """The paper's pre-norm Transformer. With two classes it runs on the simd engine."""

    def __init__(self, shape: Shape, depth: int = 8, width: int = 16, heads: int = 4, ffn: int = 64) -> None:
        super().__init__(shape)
        self.in_proj = nn.Linear(shape.channels, width)
        self.pos_embed = nn.Parameter(torch.zeros(1, shape.sequence, width))
        self.blocks = nn.ModuleList(Block(width, heads, ffn) for _ in range(depth))
        self.norm_out = nn.LayerNorm(width)
        self.out_proj = nn.Linear(width, shape.outputs // shape.positions)

    def initialize(self, generator: torch.Generator) -> None:
        initialize_affine(self.in_proj, generator)
        nn.init.normal_(self.pos_embed, std=0.02, generator=generator)
        for block in self.blocks:
            cast(Block, block).initialize(generator)
        initialize_affine(self.out_proj, generator)

    def embed(self, encoded: Tensor) -> Tensor:
        hidden: Tensor = self.in_proj(self.tokens(encoded)) + self.pos_embed
        return hidden

    def readout(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self.out_proj(self.norm_out(self.answering(hidden)))
        return logits.squeeze(-1)
