"""The independent oracle: the paper's Transformer from torch's stock layers."""

import math

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from pgmech.models.build import weight_shapes


class StockBlock(nn.Module):
    def __init__(self, width, heads, ffn):
        super().__init__()
        self.norm_attn = nn.LayerNorm(width)
        self.attn = nn.MultiheadAttention(width, heads, batch_first=True)
        self.norm_ffn = nn.LayerNorm(width)
        self.ffn = nn.Sequential(nn.Linear(width, ffn), nn.GELU(), nn.Dropout(0.0), nn.Linear(ffn, width))

    def forward(self, h):
        n = self.norm_attn(h)
        h = h + self.attn(n, n, n, need_weights=True)[0]  # The unfused path has a second derivative.
        return h + self.ffn(self.norm_ffn(h))


class StockTransformer(nn.Module):
    def __init__(self, length=12, width=16, depth=8, heads=4, ffn=64):
        super().__init__()
        self.in_proj = nn.Linear(2, width)
        self.pos_embed = nn.Parameter(torch.empty(1, length, width).normal_(std=0.02))
        self.blocks = nn.Sequential(*(StockBlock(width, heads, ffn) for _ in range(depth)))
        self.norm_out = nn.LayerNorm(width)
        self.out_proj = nn.Linear(width, 1)

    def forward(self, x):
        return self.out_proj(self.norm_out(self.blocks(self.in_proj(x) + self.pos_embed))).squeeze(-1)


def stock_model(spec, weights=None, dtype=torch.float32):
    """The spec's model, seeded the stock way, or holding the flat `weights`."""
    torch.manual_seed(spec.init_seed)
    model = StockTransformer(spec.positions, **spec.model_options).to(dtype)
    if weights is not None:
        nn.utils.vector_to_parameters(torch.tensor(weights).to(dtype), model.parameters())
    return model


def stock_batch(walls, dtype=torch.float32):
    """Encoded inputs and target bits."""
    walls = torch.as_tensor(walls).to(dtype)
    return torch.stack([F.pad(walls, (1, 0)), F.pad(walls, (0, 1))], -1), F.pad(walls.cumsum(1) % 2, (1, 0))


def stock_loss(model, walls):
    x, y = stock_batch(walls, model.pos_embed.dtype)
    return F.binary_cross_entropy_with_logits(model(x), y)


def without_key_bias(spec, weights):
    """Its true gradient is zero, and Adam amplifies the rounding."""
    masks = {name: np.ones(math.prod(shape), bool) for name, shape in weight_shapes(spec).items()}
    for name, mask in masks.items():
        if name.endswith("in_proj_bias"):
            mask[len(mask) // 3 : 2 * len(mask) // 3] = False
    return weights[np.concatenate(list(masks.values()))].astype(np.float64)
