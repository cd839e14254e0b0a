"""What a worker returns to be stored after a stretch, which is some seconds of training."""

from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from pgmech.training.history import History
from pgmech.training.state import State


@dataclass(frozen=True)
class Endpoint:
    """The scores and logits that a run stores when it completes a budget."""

    record: History  # One row, with the training set's scores.
    logits: NDArray[Any]


@dataclass(frozen=True)
class Stretch:
    state: State  # Where it ended.
    history: History  # The whole run's, not only this stretch's.
    checkpoints: dict[int, State]  # To be stored.
    held: dict[int, State]  # Kept in memory for the next stretch, in case a retreat makes them wanted.
    endpoint: Endpoint | None
    failure: str | None
    hardware: str
