"""The Transformer's loss, gradient and Hessian products on a chunk of inputs, without autograd."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pgmech.models.build import build_model
from pgmech.models.flat import shapes_of, unflatten
from pgmech.models.networks import Block, Transformer
from pgmech.probes.subject import Rows, Subject
from pgmech.probes.tangents import TINY, Affine, Gelu, Normalization, SelfAttention, Weight

# Above this many channels in a head, autograd's matrix products are the faster way.
WIDEST_HEAD = 8

Layer = Affine | Gelu | Normalization | SelfAttention


def suits(subject: Subject) -> bool:
    """Whether the subject is its spec's Transformer and loss, untouched: a hook here would be passed by."""
    spec, model = subject.spec, subject.model
    if spec is None or spec.model != "transformer" or type(model) is not Transformer:
        return False
    if (
        subject.loss is not None
        or not subject.weight.is_cpu
        or _outline(model) != _outline(build_model(spec))
    ):
        return False
    return model.pos_embed.shape[-1] <= WIDEST_HEAD * _heads(model.blocks[0])


def _outline(model: nn.Module) -> list[Any]:
    """All that decides what a model computes, apart from its weights' values."""

    def holds_parts(value: Any) -> bool:
        return isinstance(value, dict) and any(isinstance(one, Tensor | nn.Module) for one in value.values())

    outline: list[Any] = [(name, one.shape, one.requires_grad) for name, one in model.named_parameters()]
    for name, part in model.named_modules(remove_duplicate=False):
        attributes = {
            key: one for key, one in vars(part).items() if key != "training" and not holds_parts(one)
        }
        outline.append((name, type(part), attributes))
    return outline


def _heads(block: nn.Module) -> int:
    assert isinstance(block, Block)
    return block.attn.heads


def _settled(layers: list[Layer], precision: torch.dtype) -> list[Layer]:
    """The layers without their outputs, which no later pass reads, and with the rest in this precision."""
    for layer in layers:
        del layer.output
        tensors = {name: value for name, value in vars(layer).items() if isinstance(value, Tensor)}
        vars(layer).update({name: value.to(precision) for name, value in tensors.items()})
    return layers


class _CrossEntropy:
    """The loss of some rows, and its derivatives in their logits `[class, position × input]`."""

    def __init__(self, subject: Subject, rows: Rows, shares: Tensor, logits: Tensor) -> None:
        with torch.enable_grad():
            free = logits.detach().requires_grad_()
            by_input = free.view(len(free), subject.n_positions, -1).permute(2, 1, 0)
            loss = subject.losses_of(by_input, rows) @ shares.double()
            self.value, self.slope = loss.detach(), torch.autograd.grad(loss, free)[0].to(shares.dtype)
        # Label smoothing adds a term that is linear in the logits, so the curvature is the same.
        column_shares = shares.double().repeat(subject.n_positions) / subject.n_positions
        if len(logits) == 1:
            self._curvature = (logits.sigmoid() * (-logits).sigmoid() * column_shares).to(shares.dtype)
        else:
            odds = logits.softmax(0).clamp(min=TINY)
            self._odds, self._curvature = odds.to(shares.dtype), (odds * column_shares).to(shares.dtype)
            self._likeliest = logits.argmax(0, keepdim=True)

    def bend(self, change: Tensor) -> Tensor:
        """The slope's change when the logits change: p(1 − p) dz for one logit, else (diag p − p pᵀ) dz."""
        if len(change) > 1:
            # Taken from the likeliest class's, so that a confident output's small curvature does not cancel.
            change = change - change.gather(0, self._likeliest)
            change -= (self._odds * change).sum(0)
        return change * self._curvature


class TransformerChunk:
    """The loss of some rows, each with its share of the mean. Vectors are flat, in the model's precision.

    The forward pass is in float64: it runs once, and its rounding would be most of every product's error.
    """

    def __init__(self, subject: Subject, rows: Rows, shares: Tensor) -> None:
        model = subject.model
        assert isinstance(model, Transformer)
        tokens = model.tokens(subject.encode(subject.inputs[rows])).double()
        self._model, self._shapes, self._count = model, shapes_of(model), len(tokens)
        self._weights = {name: Weight(value.detach().double()) for name, value in model.named_parameters()}
        self._positions, length = self._weights["pos_embed"], tokens.shape[1]
        precision = shares.dtype

        self._embed = self._affine("in_proj.", tokens.permute(2, 1, 0).flatten(1))
        hidden = self._embed.output + self._spread(self._positions.value)
        self._branches: list[list[Layer]] = []  # Each adds its output to the hidden state.
        for index, block in enumerate(model.blocks):
            at = f"blocks.{index}."
            norm = self._norm(f"{at}norm_attn", hidden)
            packed = self._affine(f"{at}attn.in_proj_", norm.output)
            attention = SelfAttention(packed.output, _heads(block), length)
            mixed = self._affine(f"{at}attn.out_proj.", attention.output)
            hidden = hidden + mixed.output
            self._branches.append(_settled([norm, packed, attention, mixed], precision))

            norm = self._norm(f"{at}norm_ffn", hidden)
            up = self._affine(f"{at}ffn.0.", norm.output)
            gelu = Gelu(up.output)
            down = self._affine(f"{at}ffn.3.", gelu.output)
            hidden = hidden + down.output
            self._branches.append(_settled([norm, up, gelu, down], precision))
        # The last tokens answer. These are the columns before theirs.
        self._unread = (length - subject.n_positions) * self._count
        self._last_norm = self._norm("norm_out", hidden[:, self._unread :])
        self._head = self._affine("out_proj.", self._last_norm.output)

        self._loss = _CrossEntropy(subject, rows, shares, self._head.output)
        self.loss = self._loss.value
        _settled([self._embed, self._last_norm, self._head], precision)
        for weight in self._weights.values():
            weight.value = weight.value.to(precision)
        self._positions.gradient = self._back(self._loss.slope, lambda layer, g: layer.backward(g))
        self.gradient = torch.cat([weight.gradient.flatten() for weight in self._weights.values()])

    def _affine(self, prefix: str, x: Tensor) -> Affine:
        return Affine(x, self._weights[f"{prefix}weight"], self._weights[f"{prefix}bias"])

    def _norm(self, name: str, x: Tensor) -> Normalization:
        norm = self._model.get_submodule(name)
        assert isinstance(norm, nn.LayerNorm)
        return Normalization(x, self._weights[f"{name}.weight"], self._weights[f"{name}.bias"], norm.eps)

    def _spread(self, positions: Tensor) -> Tensor:
        """A position embedding, for every input."""
        return positions[0].T.repeat_interleave(self._count, 1)

    def _back(self, g: Tensor, step: Callable[[Layer, Tensor], Tensor]) -> Tensor:
        """Pass `g` from the logits back through every layer, and give the position embedding's part."""
        g = F.pad(step(self._last_norm, step(self._head, g)), (self._unread, 0))
        for branch in reversed(self._branches):
            part = g
            for layer in reversed(branch):
                part = step(layer, part)
            g = g + part
        step(self._embed, g)
        return g.view(len(g), -1, self._count).sum(2).T

    def product(self, vector: Tensor) -> Tensor:
        for name, direction in unflatten(self._shapes, vector).items():
            self._weights[name].direction = direction
        change = self._embed.push(torch.zeros_like(self._embed.x)) + self._spread(self._positions.direction)
        for branch in self._branches:
            part = change
            for layer in branch:
                part = layer.push(part)
            change += part
        change = self._head.push(self._last_norm.push(change[:, self._unread :]))
        self._positions.product = self._back(self._loss.bend(change), lambda layer, dg: layer.pull(dg))
        return torch.cat([weight.product.flatten() for weight in self._weights.values()])
