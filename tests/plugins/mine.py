"""A user's file: three classes, and a model with dropout, BatchNorm and a frozen layer."""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np
from torch import nn

import pgmech

DROPOUT = 0.2


@cache
def boundaries():
    return np.array([-0.5, 0.5])


@pgmech.register_task("thirds")
@dataclass(frozen=True)
class Thirds(pgmech.Task):
    """Which third of the line a sum lies in."""

    size: int = 4
    classes, reach, fall = 3, 0.7, 0.6

    @property
    def defaults(self):
        return {"model": "noisy", "train_size": 30, "batch_size": 8, "eval_inputs": "draws:60:1", "lr": 0.05}

    def sample(self, count, rng):
        inputs = rng.standard_normal((count, self.size))
        return inputs, np.searchsorted(boundaries(), inputs.sum(1))

    def groups(self, inputs, labels):
        return {"side": np.where(inputs[:, 0] > 0, "right", "left")}


@pgmech.register_model("noisy")
def noisy(shape, hidden: int = 8):
    frozen = nn.Linear(math.prod(shape.inputs), hidden).requires_grad_(False)
    layers = [nn.Linear(hidden, hidden), nn.BatchNorm1d(hidden), nn.ReLU(), nn.Dropout(DROPOUT)]
    return nn.Sequential(nn.Flatten(), frozen, *layers, nn.Linear(hidden, shape.outputs))


@pgmech.register_probe("weight-norm")
def weight_norm(subject, power: float = 2.0):
    return {"norm": float(sum(p.detach().abs().pow(power).sum() for p in subject.model.parameters()))}
