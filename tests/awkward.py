"""Modules from 4 features to 3 classes that are awkward to copy, to store or to differentiate."""

from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

RANDOM = np.random.default_rng(0)
X, Y = torch.tensor(RANDOM.normal(size=(24, 4)), dtype=torch.float32), torch.arange(24) % 3


def made(build, seed=0):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return build()


class Plain(nn.Module):
    """`between(self, hidden)` stands between its two layers."""

    def __init__(self, between=lambda self, hidden: hidden.tanh()):
        super().__init__()
        self.first, self.last, self.between = nn.Linear(4, 4), nn.Linear(4, 3), between

    def forward(self, x):
        return self.last(self.between(self, self.first(x)))


def holding(between, **buffers):
    model = Plain(between)
    for name, value in buffers.items():
        model.register_buffer(name, value)
    return model


def rotating(dtype=torch.complex64):
    def turn(self, hidden):
        return (
            torch.view_as_real(torch.view_as_complex(hidden.view(-1, 2, 2)) * self.turns)
            .flatten(1)
            .to(hidden)
        )

    return holding(turn, turns=torch.randn(2, dtype=dtype))


def sparse(layout=torch.sparse_coo):
    links = (torch.randn(4, 4) * (torch.rand(4, 4) < 0.6)).to_sparse(layout=layout)
    return holding(lambda self, hidden: (self.links @ hidden.T).T.tanh(), links=links)


def closed():
    model = Plain()
    mix = model.mix = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    model.between = lambda self, hidden: mix(hidden).tanh()
    return model


def wrapped():
    model = Plain()
    forward = model.first.forward
    model.first.forward = lambda x: 2 * forward(x)
    return model


class Adapter(nn.Linear):
    """As LoRA's layers: `eval()` folds the two small matrices that train into the frozen weight."""

    def __init__(self):
        super().__init__(4, 4)
        self.requires_grad_(False)
        self.down, self.up, self.folded = (
            nn.Parameter(torch.randn(2, 4)),
            nn.Parameter(torch.randn(4, 2)),
            False,
        )

    def train(self, mode=True):
        if self.folded == mode:
            self.weight.data += (-1 if mode else 1) * (self.up @ self.down).data
            self.folded = not mode
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) + (0 if self.folded else x @ (self.up @ self.down).T)


class ModalAdapter(Adapter):
    def forward(self, x):
        return F.linear(x, self.weight, self.bias) + (x @ (self.up @ self.down).T if self.training else 0)


def adapted(kind=Adapter):
    return nn.Sequential(kind(), nn.Tanh(), nn.Linear(4, 3))


class Keeping(Plain):
    def forward(self, x):
        hidden = self.first(x)
        self.seen = {"all": [hidden], "law": torch.distributions.Normal(hidden, 1)}
        return self.last(hidden.tanh())


class Tempered(Plain):
    """Its outputs depend on its extra state."""

    def __init__(self):
        super().__init__()
        self.settings = {"heat": 1 + torch.rand(()).item(), "shifts": (np.ones(1), torch.randn(3))}

    def forward(self, x):
        return super().forward(x) / self.settings["heat"] + self.settings["shifts"][1]

    def get_extra_state(self):
        return self.settings

    def set_extra_state(self, state):
        self.settings = state


@dataclass
class Answer:
    hidden: torch.Tensor
    logits: torch.Tensor


class Returning(Plain):
    def __init__(self, pack):
        super().__init__()
        self.pack = pack

    def forward(self, x):
        return self.pack(super().forward(x))


class Padded(nn.Module):
    """Without a gradient it takes the fast path, which gives zeros at the padding, and so other outputs."""

    def __init__(self):
        super().__init__()
        self.embed, self.last = nn.Linear(1, 4), nn.Linear(4, 3)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 2, batch_first=True), 1)

    def forward(self, x):
        padding = (torch.arange(4) == 3) & (x[:, :1] > 0)
        return self.last(self.encoder(self.embed(x[..., None]), src_key_padding_mask=padding).mean(1))


AWKWARD = {
    "complex": rotating,
    "wide complex": lambda: rotating(torch.complex128),
    "sparse": sparse,
    "compressed": lambda: sparse(torch.sparse_csr),
    "lambda": closed,
    "wrapped forward": wrapped,
    "adapter": adapted,
    "adapter by mode": lambda: adapted(ModalAdapter),
    "kept activations": Keeping,
    "extra state": Tempered,
    "dict": lambda: Returning(lambda z: {"scores": z}),
    "dataclass": lambda: Returning(lambda z: Answer(2 * z, z)),
    "object": lambda: Returning(lambda z: SimpleNamespace(out=z)),
    "parallel": lambda: nn.DataParallel(Plain()),
}


def logits(model, x=X):
    output = model(x)
    return (
        output["scores"]
        if isinstance(output, dict)
        else getattr(output, "out", getattr(output, "logits", output))
    )


def loss_and_gradient_norm(model):
    """By stock torch, in the weights that train. `model` is in training mode, but for its BatchNorm."""
    for part in model.modules():
        part.training &= not isinstance(part, nn.BatchNorm1d)
    loss = F.cross_entropy(logits(model), Y)
    parts = torch.autograd.grad(loss, [value for value in model.parameters() if value.requires_grad])
    return loss.item(), torch.cat([part.flatten() for part in parts]).norm().item()
