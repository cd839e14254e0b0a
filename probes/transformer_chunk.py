"""The Transformer's loss, gradient and Hessian products on a chunk of inputs, without autograd."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from pgmech.models.build import build_model
from pgmech.models.flat import shapes_of, unflatten
from pgmech.models.networks import Transformer
from pgmech.probes.subject import Rows, Subject, bit_losses
from pgmech.probes.tangents import Affine, Gelu, Normalization, SelfAttention, Weight

# Above this many channels in a head, autograd's matrix products are the faster way.
WIDEST_HEAD = 8

Layer = Affine | Gelu | Normalization | SelfAttention


def suits(subject: Subject) -> bool:
    """Whether the subject is its spec's Transformer and loss, untouched: a hook here would be passed by."""
    spec, model = subject.spec, subject.model
    if spec is None or not subject.parity or type(model) is not Transformer or subject.loss is not None:
        return False
    if subject.smoothing or spec.width > WIDEST_HEAD * spec.heads or not subject.weight.is_cpu:
        return False
    return spec.model == "transformer" and _outline(model) == _outline(build_model(spec))


def _outline(model: nn.Module) -> list[Any]:
    """All that decides what a model computes, apart from its weights' values."""
    return [
        [(name, value.shape, value.requires_grad) for name, value in model.named_parameters()],
        *(
            (
                type(part),
                {k: v for k, v in vars(part).items() if k not in ("_parameters", "_modules", "training")},
            )
            for part in model.modules()
        ),
    ]


def _settled(layers: list[Layer], precision: torch.dtype) -> list[Layer]:
    """The layers without their outputs, which no later pass reads, and with the rest in this precision."""
    for layer in layers:
        del layer.output
        tensors = {name: value for name, value in vars(layer).items() if isinstance(value, Tensor)}
        vars(layer).update({name: value.to(precision) for name, value in tensors.items()})
    return layers


class TransformerChunk:
    """The loss of some rows, each with its share of the mean. Vectors are flat, in the model's precision.

    The forward pass is in float64: it runs once, and its rounding would be most of every product's error.
    """

    def __init__(self, subject: Subject, rows: Rows, shares: Tensor) -> None:
        model, encoded = subject.model, subject.encode(subject.inputs[rows]).double()
        self._model, self._shapes, self._count = model, shapes_of(model), len(encoded)
        self._weights = {name: Weight(value.detach().double()) for name, value in model.named_parameters()}
        self._positions, length = self._weights["pos_embed"], encoded.shape[1]
        precision = shares.dtype

        self._embed = self._affine("in_proj.", encoded.permute(2, 1, 0).flatten(1))
        hidden = self._embed.output + self._spread(self._positions.value)
        self._branches: list[list[Layer]] = []  # Each adds its output to the hidden state.
        for name, block in model.get_submodule("blocks").named_children():
            at, heads = f"blocks.{name}.", block.get_submodule("attn").heads
            assert isinstance(heads, int)
            norm = self._norm(f"{at}norm_attn", hidden)
            packed = self._affine(f"{at}attn.in_proj_", norm.output)
            attention = SelfAttention(packed.output, heads, length)
            mixed = self._affine(f"{at}attn.out_proj.", attention.output)
            hidden = hidden + mixed.output
            self._branches.append(_settled([norm, packed, attention, mixed], precision))

            norm = self._norm(f"{at}norm_ffn", hidden)
            up = self._affine(f"{at}ffn.0.", norm.output)
            gelu = Gelu(up.output)
            down = self._affine(f"{at}ffn.3.", gelu.output)
            hidden = hidden + down.output
            self._branches.append(_settled([norm, up, gelu, down], precision))
        self._last_norm = self._norm("norm_out", hidden)
        self._head = self._affine("out_proj.", self._last_norm.output)

        logits, bits = self._head.output.view(length, -1), subject.tensor(subject.labels_at(rows).T)
        spins, shares = 2 * bits - 1, shares.double() / length
        wrong = torch.sigmoid(-logits * spins)  # The probability of the wrong bit.
        self.loss = bit_losses(logits, bits).sum(0) @ shares
        self._curvature = (wrong * torch.sigmoid(logits * spins) * shares).reshape(1, -1).to(precision)
        slope = (-spins * wrong * shares).reshape(1, -1).to(precision)
        _settled([self._embed, self._last_norm, self._head], precision)
        for weight in self._weights.values():
            weight.value = weight.value.to(precision)
        self._positions.gradient = self._back(slope, lambda layer, g: layer.backward(g))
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
        g = step(self._last_norm, step(self._head, g))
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
        change = self._head.push(self._last_norm.push(change))
        self._positions.product = self._back(change * self._curvature, lambda layer, dg: layer.pull(dg))
        return torch.cat([weight.product.flatten() for weight in self._weights.values()])
