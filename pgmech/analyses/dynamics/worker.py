"""What a worker does for `dynamics`. Kept apart, so that workers need not import MLflow."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pgmech.observables.overlaps import class_spins
from pgmech.spec import Spec
from pgmech.training.evaluation import InputSet, answers
from pgmech.training.replay import Replay
from pgmech.training.replica import logits_of, logits_on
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
    spec, spins, memorizing = order.spec, [], candidates.copy()
    seen = InputSet(spec, "train") if candidates.any() else None
    for time, state in enumerate(order.states()):
        spins.append(class_spins(logits_of(spec, state)[inputs]).astype(np.float32))
        if seen and candidates[time]:
            memorizing[time] = _fits(spec, state, seen)
    return Replayed(np.stack(spins), memorizing, state)


def _fits(spec: Spec, state: State, seen: InputSet) -> bool:
    """Whether every training label is right. It works in batches, so that it can stop at the first error."""
    batches = (slice(start, start + _BATCH) for start in range(0, len(seen.labels), _BATCH))
    return all(
        np.array_equal(answers(logits_on(spec, state, seen.encoded[rows])), seen.labels[rows])
        for rows in batches
    )
