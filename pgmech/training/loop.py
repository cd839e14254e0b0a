"""`Engine`: trains a stack from one evaluation to the next, and scores it. Subclasses do the arithmetic."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pgmech.errors import DivergedError
from pgmech.spec import Spec
from pgmech.tasks.examples import Examples
from pgmech.training.batches import Rows, Shuffler, TrainingTable, batch_bounds
from pgmech.training.evaluation import InputSet
from pgmech.training.history import TRAIN_SCORES, History, blank_history
from pgmech.training.optimizers import factor_table, moment_names
from pgmech.training.schedules import is_evaluated, learning_rate, next_evaluation
from pgmech.training.stack import DIVERGED_LOSS, Leg, Stack, stack_key
from pgmech.training.state import State, Vector


def norm(vector: Vector) -> float:
    return float(np.sqrt(np.square(vector, dtype=np.float64).sum()))


class Engine(ABC):
    """Trains and scores stacks of these specs, whose `stack_key` must be equal. It holds their data.

    On a CPU, a replica's bits depend neither on the rest of its stack nor on where training stops.
    """

    def __init__(self, specs: Sequence[Spec], shuffler: Shuffler) -> None:
        assert len(specs) == 1 or len(set(map(stack_key, specs))) == 1
        self.specs, self._shuffler = tuple(specs), shuffler
        self._input_sets: dict[tuple[str, int], InputSet] = {}
        # Replicas that differ only in their seeds share their factors. Each names the first of its kind.
        kinds: dict[Spec, int] = {}
        unseeded = (spec.reseeded(init_seed=0, order_seed=0, data_seed=0) for spec in specs)
        self._kinds = [kinds.setdefault(spec, replica) for replica, spec in enumerate(unseeded)]

    @abstractmethod
    def logits(self, stack: Stack, encoded: NDArray[Any]) -> NDArray[Any]:
        """`[replica, input, position]`, with any class after that, on inputs that the replicas share."""

    @abstractmethod
    def gradient(self, state: State, encoded: NDArray[Any], labels: NDArray[Any]) -> tuple[float, Vector]:
        """The first spec's loss (Eq. 15) and gradient on a minibatch, as its next update would have them."""

    @abstractmethod
    def _train(self, stack: Stack, leg: Leg, table: Examples) -> None:
        """Apply the leg's updates, on rows of the table, to the stack's weights, moments and buffers."""

    @cached_property
    def _table(self) -> TrainingTable:
        return TrainingTable(self.specs, self._shuffler)

    def minibatch(self, replica: int, update: int) -> tuple[NDArray[Any], NDArray[Any]]:
        """The encoded inputs and the labels that a replica trains on after `update` updates."""
        table, [rows] = self._table.draws([replica], batch_bounds(self.specs[0], range(update, update + 1)))
        return table.inputs[rows], table.labels[rows]

    def input_set(self, replica: int, name: str) -> InputSet:
        spec = self.specs[replica]
        if (name, spec.data_seed) not in self._input_sets:
            self._input_sets[name, spec.data_seed] = InputSet(spec, name)
        return self._input_sets[name, spec.data_seed]

    @np.errstate(over="ignore", invalid="ignore")  # Divergence is noted in the stack.
    def advance(self, stack: Stack, until: int) -> History:
        """Train the stack to update `until`. Returns the evaluations on the way, `[replica, evaluation]`."""
        spec = self.specs[0]
        longest = max(1, self._table.most_draws // (len(self.specs) * max(spec.batch_size, 16)))
        evaluations = []
        while stack.update < until and stack.live:
            stop = min(until, next_evaluation(spec, stack.update), stack.update + longest)
            self._run_leg(stack, range(stack.update, stop))
            if is_evaluated(spec, stop) and stack.live:
                evaluations.append(self.evaluate(stack))
                self._note_first_reach(stack, evaluations[-1])
        history = blank_history(spec.positions, len(self.specs) * len(evaluations))
        history = history.reshape(len(self.specs), len(evaluations))
        for column, rows in enumerate(evaluations):
            history[:, column] = rows
        return history

    def _run_leg(self, stack: Stack, updates: range) -> None:
        stack.carry(moment_names(self.specs[0]))
        bounds = batch_bounds(self.specs[0], updates)
        table, rows = self._table.draws(stack.live, bounds)
        leg = self._leg(stack, updates, rows, bounds - bounds[0])
        self._train(stack, leg, table)
        stack.update = updates.stop
        for replica, grad_norm in zip(stack.live, leg.grad_norms.tolist(), strict=True):
            stack.grad_norms[replica] = grad_norm
        diverged = ~(leg.losses < DIVERGED_LOSS)
        for place in np.flatnonzero(diverged.any(1)):
            first = int(diverged[place].argmax())
            self._freeze(stack, int(leg.replicas[place]), updates[first], leg.losses[place, first])

    def _leg(self, stack: Stack, updates: range, rows: Rows, bounds: Rows) -> Leg:
        live = stack.live
        kinds = [(self._kinds[replica], stack.reached_at[replica]) for replica in live]
        tables = {(kind, at): factor_table(self.specs[kind], updates, at) for kind, at in set(kinds)}
        return Leg(
            replicas=np.array(live),
            rows=rows,
            bounds=bounds,
            factors=np.array([tables[kind] for kind in kinds]),
            clips=np.array([self.specs[replica].clip or math.inf for replica in live], np.float64),
            smoothings=np.array([self.specs[replica].label_smoothing for replica in live], np.float64),
            losses=np.zeros((len(live), len(updates))),
            grad_norms=np.zeros(len(live)),
        )

    def _freeze(self, stack: Stack, replica: int, update: int, loss: float) -> None:
        stack.failures[replica] = DivergedError(
            f"Training diverged after update {update} (epoch {self.specs[replica].epoch(update):g}): "
            f"the loss is {loss:.3g}. Try a smaller --lr."
        )

    def _note_first_reach(self, stack: Stack, rows: History) -> None:
        for replica in stack.live:
            if stack.reached_at[replica] is None:
                curve, level = self.specs[replica].first_reach
                if rows[curve][replica] >= level:
                    stack.reached_at[replica] = stack.update

    @np.errstate(invalid="ignore")
    def evaluate(self, stack: Stack, *, score_training_set: bool = False) -> History:
        """One row of history for each replica. That of a frozen one means nothing."""
        rows = blank_history(self.specs[0].positions, len(self.specs))
        logits = self.logits(stack, self.input_set(0, "eval").encoded)
        for replica in stack.live:
            spec, state = self.specs[replica], stack.state(replica)
            values = self.input_set(replica, "eval").scores(logits[replica])
            if score_training_set or spec.track_train:
                training_set = self.input_set(replica, "train")
                seen = training_set.scores(self.logits(Stack.of([state]), training_set.encoded)[0])
                values |= {name: seen[name.removeprefix("train_")] for name in TRAIN_SCORES}
            values |= {
                "update": state.update,
                "time_ms": time.time_ns() // 10**6,
                "digest": state.digest,
                "weight_norm": norm(state.evaluated),
                "grad_norm": np.nan if state.grad_norm is None else state.grad_norm,
                "lr": learning_rate(spec, state.update, state.reached_at),
            }
            for name, value in values.items():
                rows[name][replica] = value
            if not values["loss"] < DIVERGED_LOSS:
                self._freeze(stack, replica, stack.update, values["loss"])
        return rows
