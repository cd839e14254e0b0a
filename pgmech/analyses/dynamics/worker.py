"""What a worker does for `dynamics`. Kept apart, so that workers need not import MLflow."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pgmech.observables.spins import class_spins
from pgmech.training.evaluation import answers
from pgmech.training.loop import Trainer, evaluator_for
from pgmech.training.replay import Replay
from pgmech.training.state import State

_BATCH = 256


@dataclass(frozen=True)
class Replayed:
    spins: NDArray[np.float32]  # `[time, row, position]`, as `class_spins` lays them out.
    memorizing: NDArray[np.bool_]  # `[time]`
    last: State


def replay_stretch(order: Replay, inputs: NDArray[np.intp], candidates: NDArray[np.bool_]) -> Replayed:
    """Replay one replica through some evaluations, and take its spins on these rows of the evaluation set.

    `candidates` marks the times by which it has never generalized. At those it is memorizing if it gets the
    whole training set right.
    """
    trainer, spins, memorizing = evaluator_for(order.spec), [], candidates.copy()
    for time, state in enumerate(order.states()):
        spins.append(class_spins(trainer.logits([state])[0, inputs]).astype(np.float32))
        memorizing[time] = candidates[time] and _interpolates(trainer, state)
    return Replayed(np.stack(spins), memorizing, state)


def _interpolates(trainer: Trainer, state: State) -> bool:
    """Whether every training bit is right. It works in batches, so that it can stop at the first error."""
    [seen] = trainer.training_sets
    batches = (slice(start, start + _BATCH) for start in range(0, len(seen.labels), _BATCH))
    return all(
        np.array_equal(answers(trainer.logits_on([state], seen.encoded[rows])[0]), seen.labels[rows])
        for rows in batches
    )
