"""The user's task and model of specs-format-1.jsonl. Their source is in its keys, so it must not change."""

import math

from torch import nn

import pgmech


@pgmech.register_task("walk")
class Walk(pgmech.Task):
    length: int = 6
    noise: float = 0.0
    reach = 0.9

    @property
    def defaults(self):
        return {"depth": 2, "lr": 0.01, "epochs": 5, "train_size": 64}

    def sample(self, count, rng):
        x = rng.integers(0, 2, (count, self.length))
        return x, x[:, 0]


@pgmech.register_model("tiny")
def tiny(shape, width: int = 8, act: str = "relu"):
    def inner():
        """doc"""
        return nn.ReLU() if act == "relu" else nn.Tanh()

    return nn.Sequential(
        nn.Flatten(), nn.Linear(math.prod(shape.inputs), width), inner(), nn.Linear(width, shape.outputs)
    )
