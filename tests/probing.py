"""Small subjects for the probes' tests, and networks whose answers are known."""

import numpy as np
import torch
from torch import nn

from pgmech.data import named_inputs
from pgmech.models.build import build_model
from pgmech.models.flat import flat_weights
from pgmech.models.networks import Network
from pgmech.probes.subject import Subject
from pgmech.spec import Spec

SMALL = Spec(length=6, depth=2, width=4, heads=2, ffn=6, train_size=24, dtype="float64", engine="torch")


def rough_weights(spec, seed=0, noise=0.5):
    """Initial weights plus noise, so that no bias is zero and no norm is the identity."""
    weights = flat_weights(build_model(spec))
    return (weights + noise * np.random.default_rng(seed).standard_normal(weights.size)).astype(spec.dtype)


def rough_subject(spec=SMALL, inputs="all", seed=0):
    return Subject(spec, build_model(spec, rough_weights(spec, seed)), named_inputs(spec, inputs))


class Step(nn.Module):
    """Multiplies each position's spin by that of the position `shift` before it."""

    def __init__(self, shift):
        super().__init__()
        self.shift = shift

    def forward(self, hidden):
        return hidden * nn.functional.pad(hidden, (0, 0, self.shift, 0), value=1.0)[:, : hidden.shape[1]]


class ExactParity(Network):
    """A prefix product by doubling: after k blocks, positions up to 2^k hold their target spin."""

    def __init__(self, depth):
        super().__init__()
        self.blocks = nn.ModuleList(Step(2**k) for k in range(depth))
        self.gain = nn.Parameter(torch.tensor(4.0, dtype=torch.float64))

    def embed(self, encoded):
        # Each wall is read from both of the channels that carry it.
        walls = (encoded[..., 0] + encoded[..., 1].roll(1, 1)) / 2
        return (1 - 2 * walls)[..., None]

    def readout(self, hidden):
        return -self.gain * hidden[..., 0]


def exact_subject(length, depth, inputs="all"):
    spec = Spec(length=length, width=1, heads=1, train_size=1)
    return Subject(spec, ExactParity(depth), named_inputs(spec, inputs))
