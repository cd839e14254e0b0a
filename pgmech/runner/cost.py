"""Rough costs of a replica: processor time from timing its engine, and disk from the model's shapes."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from pgmech.data import encode, named_inputs, task_of
from pgmech.models.build import weight_shapes
from pgmech.runner.request import Request
from pgmech.spec import Spec
from pgmech.training.engines import make_engine
from pgmech.training.evaluation import scores
from pgmech.training.history import blank_history
from pgmech.training.optimizers import moment_names
from pgmech.training.schedules import next_evaluation
from pgmech.training.stack import Stack, stack_key
from pgmech.training.state import initial_state

_FEW, _MANY = 16, 128  # Timing two batch sizes separates the cost of an update from that of its inputs.
# The store's overhead, for a store in a local folder.
_SECONDS_A_RUN, _SECONDS_AN_EVALUATION = 0.4, 0.002
_BYTES_A_RUN, _BYTES_AN_EVALUATION = 150_000, 6000
_EVENT_CHECKPOINTS = 6  # With `keep="events"`: the first, the last, and those of about one retreat.
_HESSIAN_GRADIENTS = 300  # A Hessian probe costs about as much as this many gradients on the same inputs.


@dataclass(frozen=True)
class _Speed:
    """Processor time in seconds."""

    update: float  # The part of an update that does not grow with the batch.
    trained_input: float
    scored_input: float


_speeds: dict[str, _Speed] = {}


def _speed(spec: Spec) -> _Speed:
    """Each network is timed once, whatever its data and its optimizer."""
    network = repr((spec.model, dict(spec.model_options), spec.shape, spec.engine, spec.dtype))
    if network not in _speeds:
        _speeds[network] = _measured_speed(replace(spec, device="cpu"))
    return _speeds[network]


def _measured_speed(spec: Spec) -> _Speed:
    engine, state = make_engine([spec]), initial_state(spec)
    # A model may not have room for more inputs than it trains on.
    examples = task_of(spec).drawn(min(_MANY, max(spec.batch_size, 2 * _FEW)), 0)
    encoded, labels = encode(spec, examples.inputs), examples.labels
    few = _timed(partial(engine.gradient, state, encoded[:_FEW], labels[:_FEW]))
    many = _timed(partial(engine.gradient, state, encoded, labels))
    scoring = _timed(lambda: scores(engine.logits(Stack.of([state]), encoded)[0], labels))
    slope = max(many - few, 0) / (len(labels) - _FEW)
    return _Speed(max(many - slope * len(labels), 0), slope, scoring / len(labels))


def _timed(work: Callable[[], object]) -> float:
    def once() -> float:
        start = time.process_time()
        work()
        return time.process_time() - start

    return min(once() for _ in range(3))


def _distinct(spec: Spec, inputs: str) -> int:
    return len(np.unique(spec.problem.index(named_inputs(spec, inputs))))


def _evaluations(request: Request) -> int:
    count, update = 1, 0
    while update < request.budget:
        count, update = count + 1, next_evaluation(request.spec, update)
    return count


def replica_seconds(request: Request) -> float:
    spec, speed = request.spec, _speed(request.spec)
    batch = spec.batch_size if spec.sampling == "replacement" else spec.train_size / spec.updates_per_epoch
    scored = _distinct(spec, "eval") + (_distinct(spec, "train") if spec.track_train else 0)
    training = request.budget * (speed.update + batch * speed.trained_input)
    scoring = _evaluations(request) * (scored * speed.scored_input + _SECONDS_AN_EVALUATION)
    return _SECONDS_A_RUN + training + scoring


def hessian_seconds(spec: Spec) -> float:
    return _HESSIAN_GRADIENTS * _distinct(spec, "eval") * _speed(spec).trained_input


def parameters(spec: Spec) -> int:
    return sum(map(math.prod, weight_shapes(spec).values()))


def replica_bytes(request: Request) -> float:
    spec, evaluations = request.spec, _evaluations(request)
    checkpoint = (1 + len(moment_names(spec))) * np.dtype(spec.dtype).itemsize * parameters(spec)
    kept = {"all": evaluations, "events": _EVENT_CHECKPOINTS}.get(request.keep, 2)
    if request.keep.startswith("every:"):
        kept += int(spec.epoch(request.budget) // int(request.keep.removeprefix("every:")))
    logits = 4 * spec.shape.outputs * len(named_inputs(spec, "eval"))
    row = blank_history(spec.positions).itemsize + _BYTES_AN_EVALUATION
    return float(_BYTES_A_RUN + kept * checkpoint + logits + evaluations * row)


def total_cost(missing: Sequence[tuple[Request, float]]) -> tuple[float, int]:
    """The processor seconds and the bytes for these shares of these requests."""
    costs: dict[object, tuple[float, float]] = {}
    total = np.zeros(2)
    for request, share in missing:
        kind = stack_key(request.spec), request.budget, request.keep
        if kind not in costs:
            costs[kind] = replica_seconds(request), replica_bytes(request)
        total += share * np.array(costs[kind])
    return float(total[0]), int(total[1])


def duration(seconds: float, kind: str = "core-") -> str:
    """Time in words, to two digits: `3.5 core-hours`."""
    unit, size = ("hour", 3600) if seconds >= 3600 else ("minute", 60) if seconds >= 60 else ("second", 1)
    amount = float(f"{seconds / size:.2g}")
    return f"{amount:g} {kind}{unit}{'' if amount == 1 else 's'}"
