"""The old interface for training, until its last users have moved to `replica.py`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from pgmech.spec import Spec
from pgmech.training.batches import Batches
from pgmech.training.engines import engine_for
from pgmech.training.history import History
from pgmech.training.replica import advance, evaluate, logits_of, logits_on
from pgmech.training.state import Buffers, State


@dataclass
class Carried:
    buffers: Buffers
    update: int

    @classmethod
    def into(cls, spec: Spec, update: int, buffers: Buffers) -> "Carried":
        return cls(buffers, update)


class Trainer:
    def __init__(self, specs: Sequence[Spec]) -> None:
        [self.spec] = specs
        self.engine, self.batches = self, [Batches(self.spec)]
        engine_for(specs)

    def place(self, array: Any) -> Any:
        return array

    fetch = place

    def gradients(self, weights: Any, encoded: Any, labels: Any, carried: Sequence[Carried] = ()) -> Any:
        own = carried[0] if carried else Carried({}, 0)
        state = State(own.update, weights[0], buffers=own.buffers)
        loss, gradient = engine_for([self.spec]).gradient(state, encoded[0], labels[0])
        return [loss], gradient[None]

    def advance(self, states: Sequence[State], until: int) -> tuple[list[State], list[History]]:
        state, history = advance(self.spec, states[0], until)
        return [state], [history]

    def evaluate(self, states: Sequence[State], *, score_training_set: bool = False) -> list[History]:
        return [evaluate(self.spec, states[0], score_training_set=score_training_set)]

    def logits(self, states: Sequence[State]) -> Any:
        return logits_of(self.spec, states[0])[None]

    def logits_on(self, states: Sequence[State], encoded: Any) -> Any:
        return logits_on(self.spec, states[0], encoded)[None]


def trainer_for(specs: Sequence[Spec]) -> Trainer:
    return Trainer(specs)


def evaluator_for(spec: Spec) -> Trainer:
    return Trainer([replace(spec, device="cpu")])
