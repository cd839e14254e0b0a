"""What a spec keeps of its task and model: enough to read the run without them, and to notice an edit."""

import math
from dataclasses import dataclass
from typing import Any

from pgmech.options import frozen


@dataclass(frozen=True)
class Shape:
    """What a model must fit.

    >>> shape = Shape(inputs=(2, 47), positions=1, classes=47)
    >>> shape.outputs, shape.tokens, shape.channels, shape.sequence
    (47, 2, 47, 3)
    """

    inputs: tuple[int, ...]  # Of one input.
    positions: int  # Labels for each input.
    classes: int

    @property
    def outputs(self) -> int:
        """Logits for each input. Two classes take one for each position."""
        return self.positions * (1 if self.classes == 2 else self.classes)

    @property
    def logits(self) -> tuple[int, ...]:
        """The shape of one input's logits."""
        return (self.positions,) if self.classes == 2 else (self.positions, self.classes)

    @property
    def channels(self) -> int:
        """The Transformer and CNN read an input as tokens, whose channels are its last of several axes."""
        return self.inputs[-1] if len(self.inputs) > 1 else 1

    @property
    def tokens(self) -> int:
        return math.prod(self.inputs) // self.channels

    @property
    def sequence(self) -> int:
        """The tokens and, unless each has a label of its own, a blank token after them for each label."""
        return self.tokens if self.tokens == self.positions else self.tokens + self.positions


@dataclass(frozen=True)
class Seal:
    task_code: str  # Digests of the source.
    model_code: str
    shape: Shape
    reach: float
    fall: float
    data: tuple[str, ...] = ()  # Digests of the training set and of the evaluation set.

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "Seal":
        shape = Shape(**{name: frozen(value) for name, value in values["shape"].items()})
        return cls(**{**values, "shape": shape, "data": frozen(values["data"])})
