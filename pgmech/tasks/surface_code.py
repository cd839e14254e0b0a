"""Decoding a quantum memory, the next step that Sec. 5.3 proposes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pgmech.errors import UsageError
from pgmech.tasks.task import Pair, Task, register_task

Array = NDArray[Any]


@register_task("surface-code")
@dataclass(frozen=True)
class SurfaceCode(Task):
    """From the syndrome of a rotated surface code, whether independent bit flips flipped the logical bit."""

    distance: int = 3
    noise: float = 0.1

    def __post_init__(self) -> None:
        if self.distance not in range(3, 14, 2) or not 0 < self.noise < 0.5:
            raise UsageError("The surface code needs an odd distance from 3 to 13, and 0 < noise < 0.5.")

    @property
    def defaults(self) -> dict[str, Any]:
        data = {"train_size": 4096, "eval_inputs": "draws:8192:777", "track_train": True}
        return {"depth": 4, "lr": 1e-3, "epochs": 60, **data}

    @property
    def reach(self) -> float:
        return self._level(0.8)

    @property
    def fall(self) -> float:
        return self._level(0.5)

    def _level(self, share: float) -> float:
        """The accuracy at this share of the way from always guessing "no flip" to the best possible."""
        guessing = (1 + (1 - 2 * self.noise) ** self.distance) / 2
        best = self.posterior(np.asarray(self.seeded(4096, 0)[0])).max(1).mean()
        return round(float(guessing + share * max(best - guessing, 0)), 4)

    @property
    def checks(self) -> Array:
        """`[check, qubit]`: the qubits whose parity each Z check measures. Both are numbered row by row."""
        size = self.distance
        rows, columns = np.indices((size, size)).reshape(2, -1)
        corners = [(r, c) for r in range(size - 1) for c in range(-1, size) if (r + c) % 2 == 0]
        return np.array(
            [np.isin(rows - r, (0, 1)) & np.isin(columns - c, (0, 1)) for r, c in corners], np.uint8
        )

    def sample(self, count: int, rng: np.random.Generator) -> Pair:
        flips = (rng.random((count, self.distance**2)) < self.noise).astype(np.uint8)
        return flips @ self.checks.T % 2, flips[:, : self.distance].sum(1) % 2  # Logical Z is the first row.

    def groups(self, inputs: Array, labels: Array) -> dict[str, Array]:
        """`correction` is the fewest flips that give the syndrome. It stands for the paper's position j."""
        fewest = self._over_errors(inputs, 0.0, np.inf, lambda kept, flipped: np.minimum(kept, flipped + 1))
        return {"lit": inputs.sum(1), "correction": fewest.min(1).astype(int)}

    def posterior(self, inputs: Array) -> Array:
        joint = self._joint(inputs)
        return np.asarray(joint / joint.sum(1, keepdims=True))

    def optimum(self) -> dict[str, float]:
        if self.distance > 5:  # There are 2²⁴ syndromes or more.
            return {}
        count = len(self.checks)
        joint = self._joint(np.arange(2**count)[:, None] >> np.arange(count) & 1)
        overlap = ((joint[:, 0] - joint[:, 1]) ** 2 / joint.sum(1)).sum()
        return {"block_acc": joint.max(1).sum(), "m": overlap, "q_self": overlap}

    def _joint(self, syndromes: Array) -> Array:
        """`[input, label]`: the probability of the syndrome together with each label."""
        noise = self.noise
        return self._over_errors(
            syndromes, 1.0, 0.0, lambda kept, flipped: (1 - noise) * kept + noise * flipped
        )

    def _over_errors(
        self, syndromes: Array, one: float, zero: float, join: Callable[[Array, Array], Array]
    ) -> Array:
        """`[input, label]`: a sum or minimum over all errors, by a transfer matrix that goes qubit by qubit.

        After the input and the label, the table has an axis for the parity so far of each unfinished check.
        """
        syndromes, rows = np.unique(syndromes, axis=0, return_inverse=True)
        checks, begun = self.checks, list[int]()
        table = np.tile([one, zero], (len(syndromes), 1))
        for qubit in range(self.distance**2):
            touched = np.flatnonzero(checks[:, qubit]).tolist()
            for check in set(touched) - set(begun):
                table, begun = np.stack([table, np.full_like(table, zero)], -1), [*begun, check]
            axes = [2 + begun.index(check) for check in touched] + [1] * (qubit < self.distance)
            table = join(table, np.flip(table, tuple(axes)))
            for check in touched:
                if not checks[check, qubit + 1 :].any():
                    table = np.moveaxis(table, 2 + begun.index(check), 1)[
                        np.arange(len(table)), syndromes[:, check]
                    ]
                    begun.remove(check)
        return np.asarray(table[rows.ravel()])
