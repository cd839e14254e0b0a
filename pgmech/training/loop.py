"""The one training loop. Live curves, resuming, workers, replay, zoom and branches all call `advance`."""

import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pgmech.context import own_context
from pgmech.data import encode
from pgmech.errors import DivergedError
from pgmech.spec import Spec
from pgmech.training.batches import Batches
from pgmech.training.engines import make_engine, make_optimizer
from pgmech.training.evaluation import InputSet
from pgmech.training.history import TRAIN_SCORES, History, blank_history
from pgmech.training.optimizers import Array, moment_names
from pgmech.training.schedules import is_evaluated, learning_rate, next_evaluation
from pgmech.training.state import AVERAGE, Carried, State, Vector

DIVERGED_LOSS = 1e4  # For comparison, guessing at random gives a loss of 0.69.
_INPUTS_AHEAD = 4096  # How many inputs are encoded at once, over all replicas of a stack.


def stack_key(spec: Spec) -> Spec:
    """The spec without what may differ within a stack. Replicas with equal keys can train together."""
    data_seed = spec.data_seed if spec.eval_inputs in ("heldout", "test") else 0
    seal = replace(spec.seal, data=()) if spec.seal else None
    unseeded = spec.reseeded(init_seed=0, order_seed=0, data_seed=data_seed)
    return replace(unseeded, decay_from="", parent=None, branch_at=0, seal=seal)


def _norm(vector: Vector) -> float:
    return float(np.sqrt(np.square(vector, dtype=np.float64).sum()))


class Trainer:
    """Trains a stack: replicas that differ only in their seeds, and advance in step.

    It holds their data and the engine. Their states are passed in and returned.
    """

    def __init__(self, specs: Sequence[Spec], threads: int = 1) -> None:
        assert len({stack_key(spec) for spec in specs}) == 1
        self.specs, self.threads = tuple(specs), threads
        self.engine = make_engine(specs[0], threads)
        self._optimizer = make_optimizer(specs[0])
        self.batches = [Batches(spec) for spec in specs]
        self._evaluation_sets = [InputSet(spec, "eval") for spec in specs]

    @cached_property
    def training_sets(self) -> list[InputSet]:
        return [InputSet(spec, "train") for spec in self.specs]

    @own_context()
    def advance(self, states: Sequence[State], until: int) -> tuple[list[State], list[History]]:
        """Train to update `until`. Returns the new states, and each one's evaluations on the way."""
        spec, states = self.specs[0], list(states)
        records = [[blank_history(spec.positions)] for _ in states]
        while states[0].update < until:
            states = self._train(states, min(until, next_evaluation(spec, states[0].update)))
            if is_evaluated(spec, states[0].update):
                for i, record in enumerate(self.evaluate(states)):
                    records[i].append(record)
                    curve, level = self.specs[i].first_reach
                    if states[i].reached_at is None and record[curve][0] >= level:
                        states[i] = replace(states[i], reached_at=states[i].update)
        return states, [np.concatenate(rows) for rows in records]

    def _minibatches(self, updates: range) -> Iterator[tuple[int, NDArray[Any], NDArray[Any]]]:
        """Each update with its encoded inputs and targets, `[replica, input, ...]`.

        Several are prepared together, because computing a gradient empties the processor's caches and slows
        the NumPy calls that follow it.
        """
        step = max(1, _INPUTS_AHEAD // (len(self.specs) * self.specs[0].batch_size))
        for first in range(0, len(updates), step):
            ready = []
            for update in updates[first : first + step]:
                stack = [batches[update] for batches in self.batches]
                encoded = np.array([encode(self.specs[0], batch.inputs) for batch in stack])
                ready.append((update, encoded, np.array([batch.labels for batch in stack])))
            yield from ready

    @np.errstate(over="ignore", invalid="ignore")  # Divergence is reported below.
    def _train(self, states: list[State], until: int) -> list[State]:
        spec, engine = self.specs[0], self.engine
        zeros = np.zeros_like(states[0].weights)
        weights = engine.place(np.array([state.weights for state in states]))
        moments = {
            name: engine.place(np.array([state.moments.get(name, zeros) for state in states]))
            for name in moment_names(spec)
        }
        if spec.average:
            moments[AVERAGE] = engine.place(np.array([state.evaluated for state in states]))
        buffers = [state.buffers for state in states]
        for update, encoded, targets in self._minibatches(range(states[0].update, until)):
            carried = [Carried.into(own, update, buffers[i]) for i, own in enumerate(self.specs)]
            losses, gradients = engine.gradients(weights, encoded, targets, carried)
            buffers = [own.buffers for own in carried]
            self._check_losses(engine.fetch(losses), update)
            lanes = zip(self.specs, states, strict=True)
            rates = np.array([[learning_rate(own, update, s.reached_at)] for own, s in lanes], spec.dtype)
            self._optimizer(spec, update + 1, engine.place(rates), weights, moments, self._clipped(gradients))
            if spec.average:
                moments[AVERAGE] += (weights - moments[AVERAGE]) * (1 - spec.average)

        weights, gradients = engine.fetch(weights), engine.fetch(gradients)
        moments = {name: engine.fetch(value) for name, value in moments.items()}
        return [
            replace(
                state,
                update=until,
                weights=weights[i].copy(),
                moments={name: value[i].copy() for name, value in moments.items()},
                grad_norm=_norm(gradients[i]),
                buffers=buffers[i],
            )
            for i, state in enumerate(states)
        ]

    def _clipped(self, gradients: Array) -> Array:
        """As torch's `clip_grad_norm_`, for each replica."""
        spec = self.specs[0]
        if not spec.clip:
            return gradients
        factors = [[min(1, spec.clip / (_norm(row) + 1e-6))] for row in self.engine.fetch(gradients)]
        return gradients * self.engine.place(np.array(factors, spec.dtype))

    def _check_losses(self, losses: NDArray[Any], update: int) -> None:
        for i, loss in enumerate(losses.tolist()):
            if not loss < DIVERGED_LOSS:
                raise DivergedError(
                    f"Training diverged after update {update} (epoch {self.specs[i].epoch(update):g}): "
                    f"the loss is {loss:.3g}. Try a smaller --lr.",
                    i,
                )

    def logits_on(self, states: Sequence[State], encoded: NDArray[Any]) -> NDArray[Any]:
        weights = self.engine.place(np.array([state.evaluated for state in states]))
        return self.engine.logits(weights, encoded, [state.buffers for state in states])

    @own_context()
    def logits(self, states: Sequence[State]) -> NDArray[Any]:
        """`[replica, input, position]` on the evaluation set, with any class after that."""
        inputs = self._evaluation_sets[0]
        return self.logits_on(states, inputs.encoded)[:, inputs.rows]

    @own_context()
    @np.errstate(invalid="ignore")
    def evaluate(self, states: Sequence[State], *, score_training_set: bool = False) -> list[History]:
        """One row of history for each state."""
        spec, records = self.specs[0], []
        logits = self.logits_on(states, self._evaluation_sets[0].encoded)
        for i, state in enumerate(states):
            values = self._evaluation_sets[i].scores(logits[i])
            if score_training_set or spec.track_train:
                seen = self.training_sets[i].scores(self.logits_on([state], self.training_sets[i].encoded)[0])
                values |= {name: seen[name.removeprefix("train_")] for name in TRAIN_SCORES}
            values |= {
                "update": state.update,
                "time_ms": time.time_ns() // 10**6,
                "digest": state.digest,
                "weight_norm": _norm(state.evaluated),
                "grad_norm": np.nan if state.grad_norm is None else state.grad_norm,
                "lr": learning_rate(self.specs[i], state.update, state.reached_at),
            }
            records.append(blank_history(spec.positions, 1))
            for name, value in values.items():
                records[i][name] = value
        self._check_losses(np.concatenate(records)["loss"], states[0].update)
        return records


_recent = threading.local()


def trainer_for(specs: Sequence[Spec], threads: int = 1) -> Trainer:
    """A trainer for these specs. The thread's last one is reused, since callers train in short stretches."""
    trainer: Trainer | None = getattr(_recent, "trainer", None)
    if trainer is None or (trainer.specs, trainer.threads) != (tuple(specs), threads):
        trainer = _recent.trainer = Trainer(specs, threads)
    return trainer


def evaluator_for(spec: Spec) -> Trainer:
    """A trainer for scoring given weights. It uses the CPU, so that a GPU's checkpoints open anywhere."""
    return trainer_for([replace(spec, device="cpu")])


def advance(spec: Spec, state: State, until: int, *, threads: int = 1) -> tuple[State, History]:
    """Train one replica to update `until`, and return its new state and the evaluations on the way.

    The weights are the same, bit for bit, however the training is split into calls.
    """
    if spec.parent and state.update < spec.branch_at:
        state, inherited = advance(spec.parent, state, min(until, spec.branch_at), threads=threads)
    else:
        inherited = blank_history(spec.positions)
    if state.update >= until:
        return state, inherited
    [state], [records] = trainer_for([spec], threads).advance([state], until)
    return state, np.concatenate([inherited, records])
