"""Training and scoring one replica, as a stack of one."""

from typing import Any

from numpy.typing import NDArray

from pgmech.data import encode
from pgmech.spec import Spec
from pgmech.training.evaluation import InputSet
from pgmech.training.history import History
from pgmech.training.loop import evaluator_for, trainer_for
from pgmech.training.state import Carried, State, Vector


def evaluate(spec: Spec, state: State, *, score_training_set: bool = False) -> History:
    """The state's row of history."""
    return evaluator_for(spec).evaluate([state], score_training_set=score_training_set)[0]


def logits_on(spec: Spec, state: State, encoded: NDArray[Any]) -> NDArray[Any]:
    """`[input, position]`, with any class after that."""
    logits: NDArray[Any] = evaluator_for(spec).logits_on([state], encoded)[0]
    return logits


def logits_of(spec: Spec, state: State, inputs: str = "eval") -> NDArray[Any]:
    """The logits on a named set of inputs."""
    if inputs == "eval":
        logits: NDArray[Any] = evaluator_for(spec).logits([state])[0]
        return logits
    named = InputSet(spec, inputs)
    return logits_on(spec, state, named.encoded)[named.rows]


def minibatch_gradient(spec: Spec, state: State) -> tuple[float, Vector]:
    """The loss and the gradient that the next update would use, before any clipping."""
    trainer = trainer_for([spec])
    engine, batch = trainer.engine, trainer.batches[0][state.update]
    loss, gradient = engine.gradients(
        engine.place(state.weights[None].copy()),
        encode(spec, batch.inputs)[None],
        batch.labels[None],
        [Carried.into(spec, state.update, state.buffers)],
    )
    return float(engine.fetch(loss)[0]), engine.fetch(gradient)[0]
