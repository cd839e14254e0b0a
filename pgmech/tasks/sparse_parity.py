"""Hidden progress: Barak et al., arXiv 2207.08799."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pgmech.errors import UsageError
from pgmech.tasks.task import Pair, Task, register_task


@register_task("sparse-parity")
@dataclass(frozen=True)
class SparseParity(Task):
    """The parity of the first k of many bits, given as ±1. The rule comes after the data is fitted."""

    bits: int = 30
    k: int = 3

    reach, fall = 0.95, 0.8  # Guessing gives 0.5.

    def __post_init__(self) -> None:
        if not 1 <= self.k <= self.bits <= 10_000:
            raise UsageError(f"Sparse parity needs 1 <= k <= bits <= 10,000, not {self.k} and {self.bits}.")

    @property
    def defaults(self) -> dict[str, Any]:
        optimizer = {"lr": 0.01, "weight_decay": 1.0}
        return {"model": "mlp", "train_size": 1000, "epochs": 80, "track_train": True, **optimizer}

    def sample(self, count: int, rng: np.random.Generator) -> Pair:
        bits = rng.integers(0, 2, (count, self.bits), np.int8)
        return 1 - 2 * bits, bits[:, : self.k].sum(1) % 2

    def labels_of(self, inputs: NDArray[Any]) -> NDArray[Any]:
        return np.asarray((inputs[:, : self.k] < 0).sum(1) % 2)
