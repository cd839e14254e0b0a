"""What the optimizer meets at each update before a fall, and before its control."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from pgmech.analyses.branch.maths import matched_stable_time
from pgmech.data import encode
from pgmech.observables.retreats import trained_accuracy
from pgmech.probes.stepping import Stepping
from pgmech.spec import Spec
from pgmech.stats.estimate import Array
from pgmech.training.history import History, retreats
from pgmech.training.loop import advance, trainer_for
from pgmech.training.replay import Replay
from pgmech.training.state import State

ABRUPT = 3  # The most epochs from last-high to the retreat, and how long a control stays high.
OFFSETS = range(-18, 4)  # Updates from the onset.
SIGNALS = ("curvature", "lag", "grad_norm", "loss", "error")
_DISTANCE = 1e-4  # Of a central difference. Shorter, float32's rounding shows; longer, the loss's bends do.


@dataclass(frozen=True)
class Fall:
    """Times are updates."""

    last_high: int
    retreat: int
    control: int

    @property
    def starts(self) -> tuple[int, int]:
        return self.last_high + OFFSETS[0], self.control + OFFSETS[0]


def falls_of(spec: Spec, history: History) -> list[Fall]:
    """The abrupt retreats that have a control."""
    updates, span, found = history["update"], ABRUPT * spec.updates_per_epoch, []
    for event in retreats(history, spec.thresholds):
        start, end = int(updates[event.last_high]), int(updates[event.retreat])
        accuracy = trained_accuracy(history, spec.thresholds.curve)
        control = matched_stable_time(accuracy, updates, start, span, spec.thresholds)
        if end - start <= span and control is not None and min(start, control) + OFFSETS[0] > 0:
            found.append(Fall(start, end, control))
    return found


def signals_at(spec: Spec, state: State) -> list[float]:
    """The first four `SIGNALS`, on the next minibatch, whose gradient is g and whose Hessian is H.

    With Adam's P = √v̂ + ε and d = P⁻¹g, the curvature is dᵀHd / gᵀd, given as a share of its limit. That is
    the Rayleigh quotient along the gradient of the matrix whose top eigenvalue the sharpness probe finds. The
    lag is |g|² / Σv̂.

    Hd is a central difference of the engine's gradients, which is ten times faster than an exact product.
    """
    trainer = trainer_for([spec])
    engine, batch = trainer.engine, trainer.batches[0][state.update]
    minibatch = encode(spec, batch.inputs)[None], batch.labels[None]

    def at(shift: Array | float) -> tuple[float, Array]:
        loss, gradient = engine.gradients(
            engine.place((state.weights + shift).astype(spec.dtype)[None]), *minibatch
        )
        return float(engine.fetch(loss)[0]), engine.fetch(gradient)[0].astype(np.float64)

    loss, gradient = at(0)
    second_moment = state.moments["exp_avg_sq"].astype(np.float64) / (1 - spec.beta2**state.update)
    direction = gradient / (np.sqrt(second_moment) + spec.eps)
    step = _DISTANCE / np.linalg.norm(direction)
    product = (at(step * direction)[1] - at(-step * direction)[1]) / (2 * step)
    curvature, square = float(direction @ product / (gradient @ direction)), float(gradient @ gradient)
    limit = Stepping(spec.lr, True, spec.beta1, state.update, None, 0).threshold
    assert limit
    return [curvature / limit, square / float(second_moment.sum()), square**0.5, loss]


def run_ups(order: Replay, falls: list[Fall]) -> Array:
    """`[fall, the fall or its control, offset, signal]`. `order` gives the states at the falls' `starts`."""
    spec, states = order.spec, {state.update: state for state in order.states()}

    def state_at(update: int) -> State:
        if update not in states:
            states[update] = advance(spec, state_at(update - 1), update)[0]
            order.witness.check(spec, update, states[update].digest)
        return states[update]

    @cache
    def accuracy_at(update: int) -> float:
        return float(trainer_for([spec]).evaluate([state_at(update)])[0][spec.thresholds.curve][0])

    def around(anchor: int) -> list[list[float]]:
        updates = [anchor + offset for offset in OFFSETS]
        return [[*signals_at(spec, state_at(update)), 1 - accuracy_at(update)] for update in updates]

    def pair(fall: Fall) -> list[list[list[float]]]:
        backwards = range(fall.retreat - 1, fall.last_high - 1, -1)
        onset = next(update for update in backwards if accuracy_at(update) >= spec.thresholds.reach)
        return [around(onset), around(fall.control + onset % spec.updates_per_epoch)]

    return np.array(list(map(pair, falls)))
