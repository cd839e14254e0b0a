"""What the optimizer meets at each update before a fall, and before its control."""

from dataclasses import dataclass

import numpy as np

from pgmech.analyses.branch.maths import matched_stable_time
from pgmech.models import build_model
from pgmech.observables.retreats import trained_accuracy
from pgmech.probes.objective import Objective
from pgmech.probes.stepping import stepping_of_state
from pgmech.probes.subject import Subject
from pgmech.spec import Spec
from pgmech.stats.estimate import Array
from pgmech.training.history import History, retreats
from pgmech.training.loop import advance, trainer_for
from pgmech.training.replay import Replay
from pgmech.training.state import State

ABRUPT = 3  # The most epochs from last-high to the retreat, and how long a control stays high.
OFFSETS = range(-18, 4)  # Updates from the onset.
SIGNALS = ("curvature", "lag", "grad_norm", "loss")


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
        control = matched_stable_time(trained_accuracy(history), updates, start, span, spec.thresholds)
        if end - start <= span and control is not None and min(start, control) + OFFSETS[0] > 0:
            found.append(Fall(start, end, control))
    return found


def signals_at(spec: Spec, state: State) -> list[float]:
    """`SIGNALS` on the next minibatch, whose gradient is g and whose Hessian is H.

    With Adam's P = √v̂ + ε and d = P⁻¹g, the curvature is dᵀHd / gᵀd, given as a share of its limit. That is
    the Rayleigh quotient along the gradient of the matrix whose top eigenvalue the sharpness probe finds. The
    lag is |g|² / Σv̂.
    """
    batch = trainer_for([spec]).batches[0][state.update]
    subject = Subject(spec, build_model(spec, state.weights), batch.inputs)
    stepping, objective = stepping_of_state(spec, state, subject.model), Objective(subject, keep_graphs=True)
    assert stepping.scale is not None and stepping.threshold
    gradient = objective.gradient
    direction = stepping.scale**2 * gradient
    curvature = float(direction @ objective.product(direction) / (gradient @ direction))
    second_moment = state.moments["exp_avg_sq"].sum(dtype=np.float64) / (1 - spec.beta2**state.update)
    square = float(gradient @ gradient)
    return [curvature / stepping.threshold, square / second_moment, square**0.5, objective.loss]


def run_ups(order: Replay, falls: list[Fall]) -> Array:
    """`[fall, the fall or its control, offset, signal]`. `order` gives the states at the falls' `starts`."""
    spec, states = order.spec, {state.update: state for state in order.states()}

    def state_at(update: int) -> State:
        if update not in states:
            states[update] = advance(spec, state_at(update - 1), update)[0]
            order.witness.check(spec, update, states[update].digest)
        return states[update]

    def is_high(update: int) -> bool:
        return bool(
            trainer_for([spec]).evaluate([state_at(update)])[0]["block_acc"][0] >= spec.thresholds.reach
        )

    def around(anchor: int) -> list[list[float]]:
        return [signals_at(spec, state_at(anchor + offset)) for offset in OFFSETS]

    onsets = [next(filter(is_high, range(fall.retreat - 1, fall.last_high - 1, -1))) for fall in falls]
    controls = {update: around(update) for update in {fall.control for fall in falls}}
    return np.array(
        [[around(onset), controls[fall.control]] for onset, fall in zip(onsets, falls, strict=True)]
    )
