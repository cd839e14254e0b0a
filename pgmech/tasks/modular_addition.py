"""Grokking: Power et al., arXiv 2201.02177."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pgmech.errors import UsageError
from pgmech.tasks.task import Pair, Task, register_task


@register_task("modular-addition")
@dataclass(frozen=True)
class ModularAddition(Task):
    """a + b modulo a number, trained on a share of the pairs. The rule comes long after those are fitted."""

    modulus: int = 47
    share: float = 0.6

    def __post_init__(self) -> None:
        if not (3 <= self.modulus <= 1000 and 1 <= self.share * self.modulus**2 <= self.modulus**2 - 1):
            raise UsageError("Modular addition needs a modulus from 3 to 1,000, and a share between 0 and 1.")

    @property
    def classes(self) -> int:
        return self.modulus

    @property
    def defaults(self) -> dict[str, Any]:
        pairs = self.modulus**2
        seen = round(self.share * pairs)
        data = {"train_size": seen, "split": f"disjoint:{pairs - seen}", "batch_size": pairs}
        optimizer = {"lr": 0.01, "weight_decay": 1.0, "beta2": 0.98}
        watching = {"epochs": 700, "eval_every": "10", "track_train": True, "keep": "every:50"}
        return {"model": "mlp", **data, **optimizer, **watching}

    def sample(self, count: int, rng: np.random.Generator) -> Pair:
        pairs = rng.integers(0, self.modulus, (count, 2))
        return pairs, pairs.sum(1) % self.modulus

    def all(self) -> Pair:
        pairs = np.indices((self.modulus, self.modulus)).reshape(2, -1).T
        return pairs, pairs.sum(1) % self.modulus

    def encode(self, inputs: NDArray[Any]) -> NDArray[np.float32]:
        return np.take(np.eye(self.modulus, dtype=np.float32), inputs, 0)

    def groups(self, inputs: NDArray[Any], labels: NDArray[Any]) -> dict[str, NDArray[Any]]:
        return {"sum": labels, "wraps": inputs.sum(1) >= self.modulus}
